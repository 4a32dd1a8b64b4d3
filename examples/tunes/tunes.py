"""In which mode is a tune? A data set with a file format of its own, which expt can read and write through it."""

import random
import sys
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

import expt

NOTES = ["C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B"]
MODES = {"major": [0, 2, 4, 5, 7, 9, 11], "minor": [0, 2, 3, 5, 7, 8, 10], "phrygian": [0, 1, 3, 5, 7, 8, 10]}


def parse(path: Path) -> tuple[dict[str, str], list[int]]:
    """A tune's header, from its lines `NAME: VALUE`, and its pitches, from the notes on the other lines."""
    lines = path.read_text(errors="replace").splitlines()
    header = {name.strip(): value.strip() for name, colon, value in (line.partition(":") for line in lines) if colon}
    notes = [note for line in lines if ":" not in line for note in line.split()]
    if not notes or not set(notes) <= set(NOTES):
        raise expt.DataError(f"{path}: a tune needs notes from {' '.join(NOTES)}")
    return header, [NOTES.index(note) for note in notes]


class TuneReader(expt.FileReader):
    """Makes a sample of a file. For `expt predict` it gets the `length` that the run's data had."""

    suffixes = (".tune",)
    prediction_suffix = ".predicted.tune"

    def __init__(self, length: int) -> None:
        self.length = length

    def __call__(self, path: Path) -> NDArray[np.float32]:
        """The last notes as (length, 12), each by its interval to the final one, with zeros before a short tune."""
        pitches = np.array(parse(path)[1][-self.length :])
        intervals = np.eye(12, dtype=np.float32)[(pitches - pitches[-1]) % 12]
        return np.pad(intervals, ((self.length - len(pitches), 0), (0, 0)))

    def write_prediction(self, prediction: expt.Prediction, source: Path, target: Path) -> None:
        """Write the tune again, with the predicted mode in its header."""
        header, pitches = parse(source)
        header |= {"mode": str(prediction.class_name), "confidence": f"{prediction.score:.2f}"}
        lines = [f"{name}: {value}" for name, value in header.items()]
        target.write_text("\n".join([*lines, " ".join(NOTES[pitch] for pitch in pitches), ""]))


class TuneFiles:
    """One split. expt names each sample by its entry in `files`."""

    def __init__(self, folder: Path, files: list[str], reader: TuneReader) -> None:
        self.files = files
        self.samples = [(reader(folder / file), list(MODES).index(parse(folder / file)[0]["mode"])) for file in files]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.samples[index]


class Tunes(expt.Splits):
    """A folder of tunes, of which every fifth is held out. `length=auto` is that of the longest training tune."""

    file_reader = TuneReader
    location_argument = "path"
    draws_splits = True

    def __init__(self, path: str, length: int | Literal["auto"] = "auto") -> None:
        folder = Path(path)
        files = sorted(file.name for file in folder.glob("*.tune"))
        if not files:
            raise expt.DataError(f"{folder} holds no tune. Write some with `python tunes.py {folder} 600`.")
        val = files[4::5]
        train = sorted(set(files) - set(val))
        if length == "auto":
            length = max(len(parse(folder / file)[1]) for file in train)
        reader = TuneReader(length)
        splits = [TuneFiles(folder, each, reader) for each in (train, val) if each]
        super().__init__(*splits, class_names=list(MODES), description=f"tunes from {folder}")
        self.settings["length"] = length


class Listener(nn.Module):
    """From (tunes, notes, 12) to a score for each mode."""

    def __init__(self, in_channels: int, num_classes: int, width: int = 32) -> None:
        super().__init__()
        self.each_note = nn.Sequential(nn.Linear(in_channels, width), nn.ReLU())
        self.head = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.each_note(x).amax(dim=1))


def compose(folder: Path, count: int) -> None:
    """Write random tunes, each of which ends on its keynote."""
    folder.mkdir(parents=True, exist_ok=True)
    draw = random.Random(folder.name)
    for number in range(count):
        mode, keynote = draw.choice(list(MODES)), draw.randrange(12)
        intervals = [*draw.choices(MODES[mode], k=draw.randint(16, 48)), 0]
        notes = " ".join(NOTES[(keynote + interval) % 12] for interval in intervals)
        (folder / f"{folder.name}-{number:03}.tune").write_text(f"title: No. {number}\nmode: {mode}\n{notes}\n")


if __name__ == "__main__":
    compose(Path(sys.argv[1]), int(sys.argv[2]))

"""An evaluation's rows for each sample and class, and its tables, pictures and files."""

import contextlib
import io
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from expt._base.files import short_path
from expt._base.terminal import aligned, write_csv
from expt.data.batches import named_fields
from expt.errors import ConfigError
from expt.log.media import confusion_picture
from expt.log.reporter import class_labels
from expt.log.results import shown_scores
from expt.runs.outputs import OutputGuard, output_writer
from expt.runs.records import to_json
from expt.tasks.classification import Classification
from expt.tasks.metrics import Labelling, Overlap, class_counts, confusion_cells, sparse_confusion
from expt.tasks.protocols import Output, Task
from expt.tasks.segmentation import PartSegmentation, Segmentation, part_counts

SCORES_FILE = "scores.json"
FORMAT = 1
Row = dict[str, Any]
MOST_NUMBERS = 64  # in a row: of a prediction that is no class, or the IoUs of classes
_MOST_FILES_SHOWN = 20
_COUNTS = "the number of classes, those that occur, and their right, true and predicted points"


def _classified(scores: Tensor, target: Tensor, class_names: Sequence[str], ignored: int) -> list[Row]:
    names = class_labels(class_names, scores.shape[1])
    labels = target.argmax(dim=1) if target.is_floating_point() else target
    chosen = scores.argmax(dim=1)
    shares = scores.double().softmax(dim=1).take_along_dim(chosen[:, None], dim=1)[:, 0]
    return [
        {
            "label": None if label == ignored else names[label],
            "class": names[own],
            "score": share,
            "correct": None if label == ignored else int(own == label),
        }
        for label, own, share in zip(labels.long().tolist(), chosen.tolist(), shares.tolist(), strict=True)
    ]


def _segmented(scores: Tensor, target: Tensor, ignored: int) -> Row:
    """One sample's counts by class, which add up over the pieces of a file. `scored_rows` makes scores of them."""
    distinct, times = confusion_cells(scores, target, ignored).unique(return_counts=True)
    counts = torch.stack(class_counts(sparse_confusion(distinct, times, scores.shape[1])))
    present = counts.any(dim=0).nonzero()[:, 0]
    return {_COUNTS: (scores.shape[1], present.tolist(), counts[:, present].tolist())}


def overlap_of(task: Task, absent_iou: float) -> Overlap:
    """The definition of mIoU that a task has on some data."""
    parts = part_counts(task.categories) if isinstance(task, PartSegmentation) else ()
    return Overlap(task.ignore_index if isinstance(task, Classification) else -1, absent_iou, parts)


def _as_one(rows: Sequence[Row], class_names: Sequence[str], overlap: Overlap) -> Row:
    """Join the rows of one file's pieces."""
    if _COUNTS not in rows[0]:
        return rows[0]
    counts = torch.zeros(3, rows[0][_COUNTS][0], dtype=torch.float64)
    for _, present, own in (row[_COUNTS] for row in rows):
        counts[:, present] += torch.tensor(own, dtype=torch.float64)
    right, points, _ = counts.sum(dim=1).tolist()
    if not points:
        return {"points": 0, "acc": None, "miou": None}
    row = {"points": int(points), "acc": right / points, "miou": float(overlap.mean(*counts))}
    names = class_labels(class_names, len(class_names)) if len(class_names) <= MOST_NUMBERS else []
    ious = dict(enumerate(_or_none(overlap.of_each_class(*counts)[: len(names)])))
    return row | {f"iou/{name}": ious.get(number) for number, name in enumerate(names)}


def _or_none(shares: Tensor) -> list[float | None]:
    return [None if math.isnan(share) else share for share in shares.tolist()]


def scored_rows(
    rows: Mapping[int, Row],
    files: Sequence[str] | None,
    joins_samples: bool,
    class_names: Sequence[str],
    overlap: Overlap,
) -> list[Row]:
    """Finish the `sample_rows`, given by number. With `joins_samples`, a file's segmented samples make one row."""
    groups: defaultdict[Any, list[int]] = defaultdict(list)
    for index in sorted(rows):
        groups[files[index] if files and joins_samples and _COUNTS in rows[index] else index].append(index)
    scored = []
    for place, numbers in enumerate(groups.values()):
        row: Row = {"sample": place if joins_samples else numbers[0]}
        if files:
            row["file"] = files[numbers[0]]
        scored.append(row | _as_one([rows[number] for number in numbers], class_names, overlap))
    return scored


def _numbers(name: str, values: Any, count: int) -> list[Row]:
    if not isinstance(values, Tensor) or values.shape[:1] != (count,) or values.numel() > MOST_NUMBERS * count:
        return [{}] * count
    return [
        {name if len(row) == 1 else f"{name}_{index}": value for index, value in enumerate(row)}
        for row in values.reshape(count, -1).tolist()
    ]


def sample_rows(task: Task, batch: Any, output: Output, count: int, class_names: Sequence[str]) -> list[Row]:
    """A row for each of the `count` samples in `batch`."""
    if not isinstance(task, Classification):
        if (labelling := Labelling.of(output.target)) and labelling.sizes is not None:  # rows of tokens, not of samples
            return [{}] * count
        sides = _numbers("target", output.target, count), _numbers("prediction", output.prediction, count)
        return [target | prediction for target, prediction in zip(*sides, strict=True)]
    scores, target = output.prediction.cpu(), output.target.cpu()
    if scores.ndim == 2 and len(scores) == count and not isinstance(task, Segmentation):
        return _classified(scores, target, class_names, task.ignore_index)
    fields = named_fields(batch) or {}
    ends = fields.get("original_offsets", fields.get("offsets", fields["ptr"][1:] if "ptr" in fields else None))
    cuts = count if ends is None else ends[:-1].tolist()
    parts = zip(torch.tensor_split(scores, cuts), torch.tensor_split(target, cuts), strict=True)
    return [_segmented(*part, task.ignore_index) for part in parts]


@dataclass(frozen=True)
class SplitScores:
    metrics: dict[str, float]  # named as in result.json
    samples: list[Row]
    confusion: Tensor | None  # sparse beyond 1,024 classes
    class_names: Sequence[str]
    overlap: Overlap

    @property
    def classes(self) -> list[Row]:
        """A row for each class. A share that has nothing to divide by is None."""
        if self.confusion is None:
            return []
        right, true, predicted = class_counts(self.confusion)
        shares = right / true, right / predicted, self.overlap.of_each_class(right, true, predicted)
        columns = zip(class_labels(self.class_names, len(true)), true.tolist(), *map(_or_none, shares), strict=True)
        return [
            {"class": name, "count": int(count), "recall": recall, "precision": precision, "iou": iou}
            for name, count, recall, precision, iou in columns
        ]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The scores that `evaluate` and `probe` return. Printing it shows them as tables.

    Attributes:
        folder: Holds `scores.json` and, for each split, its predictions, its classes and its confusion matrix.
        splits: The details of each split, by its name. Each has its `metrics`, a dict for each sample in `samples`, a
            dict for each class in `classes`, and the `confusion` matrix or None.
    """

    folder: Path
    splits: dict[str, SplitScores]
    facts: dict[str, Any]  # what was scored, and how
    monitor: str | None = None  # the score that chose the checkpoint

    @property
    def metrics(self) -> dict[str, float]:
        """The scores of all splits, by names such as `test/acc`."""
        return {name: value for split in self.splits.values() for name, value in split.metrics.items()}

    def as_json(self) -> str:
        samples = {name: len(split.samples) for name, split in self.splits.items()}
        scores = {"samples": samples, "metrics": self.metrics, "folder": str(self.folder)}
        return to_json({"format": FORMAT, **self.facts, **scores}, 2)

    def __str__(self) -> str:
        parts = []
        for name, split in self.splits.items():
            if rows := [row for row in split.classes if row["iou"] is not None]:
                header = [f"{name}: class", *list(rows[0])[1:]]
                parts.append(aligned(header, ([as_cell(value) for value in row.values()] for row in rows)))
            if 1 < len(rows := split.samples) <= _MOST_FILES_SHOWN and {"file", "miou"} <= rows[0].keys():
                cells = ([as_cell(row[key]) for key in ("file", "points", "acc", "miou")] for row in rows)
                parts.append(aligned([f"{name}: file", "points", "acc", "miou"], cells))
        counts = " and ".join(f"{len(split.samples):,} samples of {name}" for name, split in self.splits.items())
        scores = [f"  {name} {text}" for name, text in shown_scores(self.metrics, self.monitor).items()]
        if "code" in self.facts:
            parts.append("These scores are of the code as it is now, and not the run's own.")
        for fact, title in {"changed": "Changed since training", "accepted": "Accepted"}.items():
            if fact in self.facts:
                scores.append(f"{title}: {', '.join(self.facts[fact])}")
        parts.append("\n".join([f"Scores on {counts}:", *scores, f"Files: {short_path(self.folder)}"]))
        return "\n\n".join(parts)


def as_cell(value: Any) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def _refusal(folder: Path, cause: str | None) -> ConfigError:
    return ConfigError(f"Cannot write into {folder}: {cause}. Choose a folder with --out.")


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written, before the work is done and without making it."""
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise _refusal(folder, f"{nearest} is no folder that you may write to")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder of `path`, and explain a failure to write it within the block."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error


def _write_text(path: Path, text: str) -> None:
    with output_writer(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _write_rows(path: Path, rows: list[Row]) -> None:
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(header, ([row.get(name) for name in header] for row in rows), text := io.StringIO())
    _write_text(path, text.getvalue())


def _files_of(folder: Path, split: str) -> list[Path]:
    return [folder / f"{split.replace('/', '-')}-{end}" for end in ("predictions.csv", "classes.csv", "confusion.png")]


def check_files(folder: Path, splits: Iterable[str], checkpoint: Path, is_default: bool) -> None:
    """Refuse an evaluation whose files cannot or must not be written. The default folder is expt's own."""
    check_writable(folder)
    guard = OutputGuard(checkpoint)
    for path in (folder / SCORES_FILE, *(path for split in splits for path in _files_of(folder, split))):
        guard.check(path, looks_own=is_default)


def write_files(evaluation: Evaluation) -> None:
    folder = evaluation.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for key, split in evaluation.splits.items():
            predictions, classes, confusion = _files_of(folder, key)
            _write_rows(predictions, split.samples)
            if split.confusion is not None:
                _write_rows(classes, split.classes)
                with output_writer(confusion) as file:
                    names = class_labels(split.class_names, len(split.confusion))
                    confusion_picture(split.confusion, names).save(file, "PNG")
        _write_text(folder / SCORES_FILE, evaluation.as_json())
    except OSError as error:
        raise _refusal(folder, error.strerror) from error

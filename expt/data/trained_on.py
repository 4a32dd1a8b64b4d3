"""What weights were trained on, in their run and in all that they come from, and the refusal to score them on it."""

import json
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from expt._base.files import expanded
from expt.accepting import refuse
from expt.data.contents import Ids
from expt.data.folds import Rows
from expt.data.identities import BYTES, NAME, OBJECT, VALUES, Marks, marks_of
from expt.data.splits import Splits, files_of, length_of
from expt.errors import DataError
from expt.runs.records import SPLITS_FILE

TRAINED_ON = "trained_on"  # in a checkpoint
# A run's id, and for each kind of identity the sorted ids of its training samples, with the share that they cover.
Training = tuple[str, dict[str, tuple[bytes, float]]]
_STORED = 2**15  # of each kind the lowest ids, which are a fair sample that any other run can draw too
_LEAST_BITS, _UNIQUE_BITS = 20, 200  # content that says less is no sample's own; from there on, it never is another's
_MOST_COPIES = 4  # content that is trained on more often is a blank or a constant
_USUAL_DUPLICATES = 0.05  # of a split; published benchmarks have a few
_HOW = {BYTES: "are copies of files", VALUES: "have the content of samples"}


class _Overlap(NamedTuple):
    at: Rows  # of the samples that were found in a split
    kind: str
    is_whole: bool  # else only some samples were compared


def listed_splits(checkpoint: Path) -> dict[str, str]:
    """The split of each of a run's files. It is empty unless the run folder lists them, each in one split."""
    path = checkpoint.parent.parent / SPLITS_FILE
    if checkpoint.parent.name != "checkpoints" or not path.is_file():
        return {}
    try:
        pairs = {(str(file), split) for split, files in json.loads(path.read_bytes()).items() for file in files}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is damaged. Restore it, or move it away.") from error
    return splits if len(splits := dict(sorted(pairs))) == len(pairs) else {}


def folder_in(node: Mapping[str, Any], argument: str) -> Path | None:
    """The real folder that the config of some data names, by a path that may also be one file's."""
    if not isinstance(path := node.get(argument, node.get("path")), str | Path):
        return None
    real = expanded(path).resolve()
    return real.parent if real.is_file() and real.suffix.lower() != ".zip" else real


def _as_training(run: str, marks: Mapping[str, Marks], most: int | None = _STORED) -> Training:
    kept = {kind: each for kind, each in marks.items() if len(each.ids) and (kind != OBJECT or most is None)}
    return run, {
        kind: (np.sort(each.ids)[:most].astype("<u8").tobytes(), len(each.ids) / each.stand_for)
        for kind, each in kept.items()
    }


def history_of(checkpoint: Mapping[str, Any], path: Path, data: Splits | None = None) -> list[Training]:
    """What a checkpoint was trained on. Where it does not say, the list of its run's files may."""
    if (history := checkpoint.get(TRAINED_ON)) is not None:
        try:
            return [(str(run), {k: (_ids(ids).tobytes(), float(n)) for k, (ids, n) in m.items()}) for run, m in history]
        except (ValueError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is not a whole checkpoint of an expt run ({error!r:.80}).") from error
    folder = folder_in(checkpoint["config"].get("data", {}), "root") or Path()
    files = [str(folder / file) for file, split in listed_splits(path).items() if split == "train"]
    return (
        [_as_training(str(checkpoint.get("id")), marks_of(files, data or Splits(files), None, False))] if files else []
    )


def _ids(stored: bytes) -> Ids:
    return np.frombuffer(stored, "<u8")


def _are_copies(counts: Rows, bits: Any, trained: Ids, coverage: float) -> Rows:
    """Which samples copy training samples, if more do than chance and a benchmark's usual duplicates explain.

    `counts` says how often each one's content is among the ids of `trained`, which are `coverage` of the split's.
    """
    is_unique, may_repeat = bits >= _UNIQUE_BITS, (bits >= _LEAST_BITS) & (bits < _UNIQUE_BITS)
    copies = is_unique & (counts > 0) & (counts <= _MOST_COPIES)
    # A new sample is as likely to be in the training split as a training sample is to be among the others.
    chance = 1 - np.count_nonzero(np.unique(trained, return_counts=True)[1] == 1) / len(trained)
    expected = chance * (tried := np.count_nonzero(may_repeat))
    spread = 4 * math.sqrt(expected * (1 - chance) * (1 + 2 * tried / len(trained)))
    repeats = max(0, np.count_nonzero(may_repeat & (counts > 0)) - expected - spread)
    found = np.count_nonzero(copies) + repeats
    if found <= _USUAL_DUPLICATES * coverage * len(counts) or found < min(3, len(counts) / 4):
        return np.zeros(0, np.intp)
    return np.flatnonzero(copies | (may_repeat & (counts > 0) & (repeats > 0)))


def _overlap(scored: Mapping[str, Marks], training: Training) -> _Overlap | None:
    """The samples of a split that were trained on, by the kind of identity that finds the most."""
    found = []
    for kind in (kind for kind in scored if kind in training[1]):
        marks, trained, coverage = scored[kind], _ids(training[1][kind][0]), training[1][kind][1]
        is_thinned = len(trained) == _STORED
        known = np.flatnonzero(marks.ids <= trained[-1]) if is_thinned else np.arange(len(marks.ids))
        counts = trained.searchsorted(marks.ids[known], "right") - trained.searchsorted(marks.ids[known])
        shared = _are_copies(counts, marks.bits[known], trained, coverage) if kind in _HOW else np.flatnonzero(counts)
        is_whole = not is_thinned and min(coverage, len(marks.ids) / marks.stand_for) > 0.9999
        if len(shared):
            found.append(_Overlap(marks.at[known[shared]], kind, is_whole))
    return max(found, key=lambda each: len(each.at), default=None)


def _refuse(split: str, dataset: Any, found: _Overlap, trainer: str, remedy: str) -> None:
    first, files = int(found.at.min()), files_of(dataset)
    refuse(
        "trained_on",
        f"{'' if found.is_whole else 'At least '}{len(found.at):,} of the {length_of(dataset):,} samples of the "
        f"{split} split, such as {files[first] if files else f'sample {first}'}, {_HOW.get(found.kind, 'are samples')} "
        f"that {trainer}, so its scores would be too high. {remedy}",
    )


class HeldOut:
    """The data sets that are to be scored, by the names of their splits. Files may be named relative to `folder`."""

    def __init__(self, data: Splits, datasets: Mapping[str, Any], folder: Path | None) -> None:
        self._data, self._folder = data, folder
        self._datasets = {split: each for split, each in datasets.items() if split not in data.repeating_train}
        self._marks = {split: marks_of(each, data, folder, is_scored=True) for split, each in self._datasets.items()}

    def apart_from_train(self, run: str, rows: Rows | None = None) -> Training:
        """Refuse samples that are also in the data's train split, or in its `rows`. Returns that split's marks."""
        marks = marks_of(self._data.datasets["train"], self._data, self._folder, False, rows)
        # Within one data set, the files that a benchmark gives one name are several samples of it.
        whole = _as_training(run, {kind: each for kind, each in marks.items() if kind != NAME}, most=None)
        remedy = "Take them out of one of the splits. To score the training data itself, give the same object as both."
        self.apart_from([whole], "are in the train split", remedy)
        return _as_training(run, marks)

    def can_be_told_from(self, history: Iterable[Training]) -> bool:
        """Whether a training sample would be known by its content, wherever it lay."""
        kinds = {kind for _, marks in history for kind in marks} & _HOW.keys()
        return all(
            any((each[k].bits >= _LEAST_BITS).any() for k in kinds & each.keys()) for each in self._marks.values()
        )

    def found_in(self, history: Sequence[Training]) -> dict[str, Rows]:
        """The places of the samples that any of `history` trained on, for each split that has some."""
        found = {s: [each.at for t in history if (each := _overlap(marks, t))] for s, marks in self._marks.items()}
        return {split: np.unique(np.concatenate(places)) for split, places in found.items() if places}

    def apart_from(self, history: Iterable[Training], trainer: str, remedy: str) -> None:
        """Refuse samples that any of `history` trained on. `trainer` ends a sentence, and may hold the run's `{id}`."""
        for training in history:
            for split, marks in self._marks.items():
                if found := _overlap(marks, training):
                    _refuse(split, self._datasets[split], found, trainer.format(id=training[0]), remedy)


def joined(history: Iterable[Training]) -> list[Training]:
    """A history without the runs that trained on the same samples as an earlier one."""
    distinct: list[Training] = []
    for training in history:
        if training[1] and all(training[1] != other[1] for other in distinct):
            distinct.append(training)
    return distinct


_layers: weakref.WeakKeyDictionary[nn.Module, tuple[list[float], Sequence[Training]]] = weakref.WeakKeyDictionary()


def _first_weights(layer: nn.Module) -> list[float]:
    weight = next(layer.parameters(recurse=False), None)
    is_whole = type(weight) is nn.Parameter and weight.is_floating_point() and not (weight.is_meta or weight.is_sparse)
    return weight.detach().flatten()[:16].tolist() if weight is not None and is_whole and weight.ndim > 1 else []


def remember(model: nn.Module, history: Sequence[Training], only_trained: bool = False) -> None:
    """Note what the weights in a model were trained on, for a run in this process that goes on from them."""
    for layer in model.modules() if history else ():
        is_frozen = not any(each.requires_grad for each in layer.parameters(recurse=False))
        if not (only_trained and is_frozen) and any(weights := _first_weights(layer)):
            _layers[layer] = weights, history


def remembered(model: nn.Module) -> list[Training]:
    """The history of the layers that still have the weights with which they were noted."""
    noted = ((layer, *_layers[layer]) for layer in model.modules() if layer in _layers)
    histories = {id(history): history for layer, weights, history in noted if weights == _first_weights(layer)}
    return joined(training for history in histories.values() for training in history)

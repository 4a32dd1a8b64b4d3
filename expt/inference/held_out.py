"""Keeps a run's training files out of its held-out splits, when the data has changed since it trained."""

import copy
import json
import logging
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from expt.data.folders.listing import SPLIT_NAMES
from expt.data.splits import Splits, files_of, is_stream, role_of
from expt.errors import DataError
from expt.runs.records import SPLITS_FILE

log = logging.getLogger(__name__)


def stored_splits(checkpoint: Path) -> dict[str, str] | None:
    """The split of each file, if the checkpoint lies in a run folder that lists them and no two have one name."""
    path = checkpoint.parent.parent / SPLITS_FILE
    if checkpoint.parent.name != "checkpoints" or not path.is_file():
        return None
    try:
        pairs = [(str(file), split) for split, files in json.loads(path.read_bytes()).items() for file in files]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is damaged. Restore it, or move it away.") from error
    return splits if len(splits := dict(pairs)) == len(pairs) else None


def _all_files(data: Splits) -> list[str] | None:
    return None if any(map(is_stream, data.datasets.values())) else files_of(ConcatDataset(data.datasets.values()))


def _lies_in_folder_of(split: str, file: str) -> bool:
    return role_of(split) in {SPLIT_NAMES.get(part.lower()) for part in PurePosixPath(file).parts[:-1]}


def _is_drawn(split: str, dataset: Any, data: Splits) -> bool:
    is_built_in = type(data).__module__.startswith("expt.data.folders")
    return isinstance(dataset, Subset) or (
        is_built_in and not _lies_in_folder_of(split, (files_of(dataset) or [""])[0])
    )


def _as_stored(data: Splits, files: list[str], then: dict[str, str]) -> Splits:
    """A new file counts only where its folder names its split."""
    now = [split for split, dataset in data.datasets.items() for _ in range(len(dataset))]
    members: dict[str, list[int]] = {split: [] for split in (*data.datasets, *then.values())}
    for index in sorted(range(len(files)), key=files.__getitem__):
        if split := then.get(files[index], now[index] if _lies_in_folder_of(now[index], files[index]) else None):
            members[split].append(index)
    kept, everything = copy.copy(data), ConcatDataset[Any](data.datasets.values())
    kept.datasets = {split: Subset(everything, indices) for split, indices in members.items() if indices}
    placed, known = sum(map(len, members.values())), len(then.keys() & set(files))
    log.warning(
        "The data is not as it was in training, so the scores may differ from the run's. Each file keeps the split "
        "that it had then; %d are gone, %d new ones count by their folder, and %d new ones are left out. To score "
        "every file, add --split all.",
        len(then) - known,
        placed - known,
        len(files) - placed,
    )
    return kept


def own_data_as_trained(data: Splits, changes: dict[str, str], then: dict[str, str] | None) -> Splits:
    """`data` is the run's own, with `changes` to its fingerprint."""
    files = _all_files(data)
    if then and files and len(set(files)) == len(files) and not then.keys().isdisjoint(files):
        return _as_stored(data, files, then)
    drawn = [split for split, dataset in data.datasets.items() if split != "train" and _is_drawn(split, dataset, data)]
    shown = ", ".join(changes.values())
    if drawn and any(key.endswith("size") for key in changes):
        raise DataError(
            f"The data has changed since training ({shown}), so the {drawn[0]} split would be drawn anew and hold "
            "training samples. Restore the data, put the new samples in a folder of their own and name that, or "
            "score everything with --split all."
        )
    log.warning(
        "The data is not as it was in training (%s), so the scores may differ from the run's. If its splits are drawn "
        "from one list, training samples may now be among those scored.",
        shown,
    )
    return data


def draws_from_known_files(data: Splits, chosen: Iterable[str], then: dict[str, str] | None) -> bool:
    """Whether a split that is drawn from other data holds files with names that the run's own data had."""
    held_out = {split: data.datasets[split] for split in chosen if split in data.datasets and split != "train"}
    drawn = (dataset for split, dataset in held_out.items() if _is_drawn(split, dataset, data))
    return any(file in (then or {}) for dataset in drawn for file in files_of(dataset) or ())


def mention_training_files(chosen: dict[str, Any], then: dict[str, str] | None) -> None:
    """In other data, which may be the run's own after it has moved and grown."""
    files = [file for split, dataset in chosen.items() if split != "train" for file in files_of(dataset) or ()]
    if trained := [file for file in files if (then or {}).get(file) == "train"]:
        log.warning(
            "%d of the %d files have the names of the run's training files, such as %s. If they are the same files, "
            "the scores are too high.",
            len(trained),
            len(files),
            trained[0],
        )

"""Keeps a run's training files out of its held-out splits, when the data has changed since it trained."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from expt.data.splits import Splits, files_of, is_stream, role_of
from expt.datasets.benchmarks.splits import Benchmark
from expt.datasets.folders.listing import SPLIT_NAMES
from expt.errors import DataError
from expt.inference.run_files import RunFiles, folder_of
from expt.inference.views import ALL, NewFolder

log = logging.getLogger(__name__)
_NEW = "test/new"  # the files of another folder that the run has never seen, where that folder also holds its own


def stored_splits(checkpoint: Path) -> RunFiles:
    return RunFiles(checkpoint)


def _all_files(data: Splits) -> list[str] | None:
    return None if any(map(is_stream, data.datasets.values())) else files_of(ConcatDataset(data.datasets.values()))


def _lies_in_folder_of(split: str, file: str) -> bool:
    return role_of(split) in {SPLIT_NAMES.get(part.lower()) for part in PurePosixPath(file).parts[:-1]}


def _is_drawn(split: str, dataset: Any, data: Splits) -> bool:
    is_built_in = type(data).__module__.startswith(("expt.datasets.folders", "expt.surveys.folder"))
    return isinstance(dataset, Subset) or (
        is_built_in and not _lies_in_folder_of(split, (files_of(dataset) or [""])[0])
    )


def _as_stored(data: Splits, files: list[str], then: RunFiles, known: Mapping[str, str]) -> Splits:
    """A file may have many samples. A new one counts where its folder names its split, or in a wider folder."""
    now = [split for split, dataset in data.datasets.items() for _ in range(len(dataset))]
    is_wider = bool(then.same_files(data, files)) and folder_of(data) != then.folder
    members: dict[str, list[int]] = {split: [] for split in (*data.datasets, *known.values(), _NEW)}
    for index in sorted(range(len(files)), key=files.__getitem__):
        if_new = now[index] if _lies_in_folder_of(now[index], files[index]) else _NEW if is_wider else None
        if split := known.get(files[index], if_new):
            members[split].append(index)
    kept, everything = copy.copy(data), ConcatDataset[Any](data.datasets.values())
    kept.datasets = {split: Subset(everything, indices) for split, indices in members.items() if indices}
    placed = len({files[index] for indices in members.values() for index in indices})
    apart = len({files[index] for index in members[_NEW]}) if is_wider else 0
    log.warning(
        "The data is not as it was in training, so the scores may differ from the run's. Each file keeps the split "
        "that it had then; %d are gone, %d new ones count by their folder, and %d new ones are %s. To score "
        "every file, add --split all.",
        max(0, len(then.splits) - len(known)),
        placed - apart - len(known),
        apart or len(set(files)) - placed,
        f"scored as {_NEW}" if apart else "left out",
    )
    return kept


def _without_training_samples(data: Benchmark, then: RunFiles) -> Splits:
    """A benchmark's own split is scored whole or not at all: the score of a part of it would pass for the whole's."""
    if not then.splits:
        data.refuse_unless_held_out_of(then.data)
        log.warning(
            "The data is not as it was in training, and no list of the run's files lies beside the checkpoint. "
            "If it was trained on any sample that is scored here, the scores are too high."
        )
        return data
    kept = copy.copy(data)
    kept.datasets = dict(data.datasets)
    for split in sorted(data.datasets.keys() - {"train"}):
        known = then.same_files(data, files := files_of(data.datasets[split]) or [])
        trained = [file for file in files if known.get(file) == "train"]
        if trained and split not in data.drawn:
            data.refuse_unless_held_out_of(then.data)
            raise DataError(
                f"The run was trained on {len(trained)} of the {len(files)} samples of this {split} split, such as "
                f"{trained[0]}, so they cannot test it. Train without them, or score everything with --split all."
            )
        if trained:
            rest = [index for index, file in enumerate(files) if known.get(file) != "train"]
            kept.datasets[split] = Subset(data.datasets[split], rest)
            log.warning("Left out %d sample(s) of the %s split, on which the run was trained.", len(trained), split)
        if split == "test" and (chosen := sum(role_of(each) == "val" for each in known.values())):
            log.warning("The checkpoint was chosen on %d of the test samples, so the scores are too high.", chosen)
    kept.datasets = {split: dataset for split, dataset in kept.datasets.items() if len(dataset)}
    return kept


def own_data_as_trained(data: Splits, changes: dict[str, str], then: RunFiles) -> Splits:
    """`data` is the run's own, or holds some of it, with `changes` to its fingerprint."""
    shown = ", ".join(changes.values())
    if isinstance(data, Benchmark):
        kept = _without_training_samples(data, then)
        log.info("The data is not as it was in training (%s), so the scores may differ from the run's.", shown)
        return kept
    if (files := _all_files(data)) and (known := then.named_files(data, files)):
        return _as_stored(data, files, then, known)
    drawn = [split for split, dataset in data.datasets.items() if split != "train" and _is_drawn(split, dataset, data)]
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


def draws_from_known_files(data: Splits, chosen: Mapping[str, Any], then: RunFiles) -> bool:
    """Whether what would pass for held-out samples of other data may hold the run's own."""
    for split, dataset in chosen.items():
        if split == "train" or (split == ALL and not isinstance(dataset, NewFolder)):  # asked for by name
            continue
        files = files_of(dataset) or []
        if isinstance(data, Benchmark) or "train" in then.same_files(data, files).values():
            return True
        if split != ALL and _is_drawn(split, dataset, data) and then.named_files(data, files):
            return True
    return False


def mention_training_files(chosen: dict[str, Any], then: RunFiles) -> None:
    """In other data, which may be the run's own after it has moved and grown."""
    named = (file for split, dataset in chosen.items() if split != "train" for file in files_of(dataset) or ())
    files = list(dict.fromkeys(named))
    if trained := [file for file in files if then.splits.get(file) == "train"]:
        log.warning(
            "%d of the %d files have the names of the run's training files, such as %s. If they are the same files, "
            "the scores are too high.",
            len(trained),
            len(files),
            trained[0],
        )

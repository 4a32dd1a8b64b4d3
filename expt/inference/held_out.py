"""Which samples an evaluation scores. A run's training files stay out of the held-out splits of changed data."""

import copy
import functools
import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from expt._base.files import expanded
from expt.config.stored import Overrides
from expt.data.files import splits_in_path
from expt.data.splits import Splits, files_of, is_stream, role_of
from expt.errors import ConfigError, DataError
from expt.inference.stored_run import StoredRun
from expt.runs.identity import is_location, settings_in_id
from expt.runs.records import SPLITS_FILE

log = logging.getLogger(__name__)
ALL = "all"
_NEW = "test/new"  # the files of another folder that the run has never seen, where that folder also holds its own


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


def _real(path: Any) -> Path | None:
    """The real path of the folder that a data set's location stands for, which may also name one file."""
    if not isinstance(path, str | Path):
        return None
    real = Path(os.path.realpath(expanded(path)))
    return real.parent if real.is_file() and real.suffix.lower() != ".zip" else real


class _RunFiles:
    """The files that a run was trained and scored on, and which of them are among those of `data`."""

    def __init__(self, stored: StoredRun, data: Splits) -> None:
        self.splits, self.config = listed_splits(stored.path), stored.trained_config["data"]
        self._identity_of, self._folder = data.identity_of, _real(data.folder)
        self._run_folder = _real(self.config.get(data.location_argument))
        self.are_in_other_folder = self._folder != self._run_folder

    def _identity(self, folder: Path, file: str) -> str:
        return self._identity_of((folder / file).as_posix()) or os.path.realpath(folder / file)

    @functools.cached_property
    def _by_identity(self) -> dict[str, str]:
        """The split of each identity. If several files share one, a file that was trained on counts."""
        pairs = sorted(self.splits.items(), key=lambda pair: {"val": 1, "train": 2}.get(role_of(pair[1]), 0))
        return {self._identity(self._run_folder or Path(os.sep), file): split for file, split in pairs}

    def same_files(self, files: Iterable[str]) -> dict[str, str]:
        """The split of the files that are surely the run's: the same file, or one that shows the same."""
        if not self.splits or self._folder is None:
            return {}
        found = {file: self._by_identity.get(self._identity(self._folder, file)) for file in set(files)}
        return {file: split for file, split in found.items() if split}

    def named_files(self, files: Iterable[str]) -> dict[str, str]:
        """The split of the `same_files`, and of those that have the name of one and are not known to be another."""

        def is_another(file: str) -> bool:
            folders = filter(None, (self._folder, self._run_folder))
            identities = {self._identity_of((folder / file).as_posix()) for folder in folders}
            return None not in identities and len(identities) > 1

        names = set(files)
        named = {file: self.splits[file] for file in names & self.splits.keys() if not is_another(file)}
        return self.same_files(names - named.keys()) | named


class _NewFolder(ConcatDataset[Any]):
    """All samples of a folder that is taken to be held out, though its user has not said so."""


def choose_splits(data: Splits, asked: str | None, is_new: bool) -> dict[str, Any]:
    """The data sets to score, by default the held-out ones. A new folder without split folders is all held out."""
    datasets = data.datasets
    if asked is None and is_new and not (data.published_splits or any(map(is_stream, datasets.values()))):
        files = files_of(everything := _NewFolder(datasets.values()))
        if files and not any(map(splits_in_path, files)):
            return {ALL: everything}
    if asked is None:
        if held_out := {split: dataset for split, dataset in datasets.items() if split != "train"}:
            return held_out
        raise ConfigError("The data has no val or test split. To score the training data, add --split train.")
    if asked == ALL:
        if any(map(is_stream, datasets.values())):
            raise ConfigError("Streams cannot be joined into one split. Choose one with --split.")
        return {ALL: ConcatDataset(datasets.values())}
    if named := data.named(asked):
        return {split: datasets[split] for split in named}
    if asked not in datasets:
        raise ConfigError(f"The data has no {asked} split. Choose from: {', '.join([*datasets, ALL])}.")
    return {asked: datasets[asked]}


def _all_files(data: Splits) -> list[str] | None:
    return None if any(map(is_stream, data.datasets.values())) else files_of(ConcatDataset(data.datasets.values()))


def _lies_in_folder_of(split: str, file: str) -> bool:
    return role_of(split) in splits_in_path(file)


def _is_drawn(split: str, dataset: Any, data: Splits) -> bool:
    if isinstance(dataset, Subset):
        return True
    return data.draws_splits and not _lies_in_folder_of(split, (files_of(dataset) or [""])[0])


def _as_stored(data: Splits, files: list[str], then: _RunFiles, known: Mapping[str, str]) -> Splits:
    """The data with each file in the split that it had. A new one counts by its split folder, or in a wider folder."""
    now = [split for split, dataset in data.datasets.items() for _ in range(len(dataset))]
    is_wider = bool(then.same_files(files)) and then.are_in_other_folder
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


def _without_training_samples(data: Splits, then: _RunFiles) -> Splits:
    """The data without the run's training files. A published split with any is refused: a part would pass for it."""
    if not then.splits:
        data.refuse_unless_held_out_of(then.config)
        log.warning(
            "The data is not as it was in training, and no list of the run's files lies beside the checkpoint. "
            "If it was trained on any sample that is scored here, the scores are too high."
        )
        return data
    kept = copy.copy(data)
    kept.datasets = dict(data.datasets)
    for split in sorted(data.datasets.keys() - {"train"}):
        known = then.same_files(files := files_of(data.datasets[split]) or [])
        trained = [file for file in files if known.get(file) == "train"]
        if trained and split in data.published_splits:
            data.refuse_unless_held_out_of(then.config)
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


def _as_trained(data: Splits, changes: dict[str, str], then: _RunFiles) -> Splits:
    """Split data as the run's was, of which it holds all or some, with `changes` to its fingerprint."""
    shown = ", ".join(changes.values())
    if data.published_splits:
        kept = _without_training_samples(data, then)
        log.info("The data is not as it was in training (%s), so the scores may differ from the run's.", shown)
        return kept
    if (files := _all_files(data)) and (known := then.named_files(files)):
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


def _draws_from_known_files(data: Splits, chosen: Mapping[str, Any], then: _RunFiles) -> bool:
    """Whether what would pass for held-out samples of other data may hold the run's own."""
    for split, dataset in chosen.items():
        if split == "train" or (split == ALL and not isinstance(dataset, _NewFolder)):  # asked for by name
            continue
        files = files_of(dataset) or []
        if data.published_splits or "train" in then.same_files(files).values():
            return True
        if split != ALL and _is_drawn(split, dataset, data) and then.named_files(files):
            return True
    return False


def mention_training_files(chosen: dict[str, Any], splits: Mapping[str, str]) -> None:
    """Warn of the names of a run's training files in other data, which may be its own, moved and grown."""
    named = (file for split, dataset in chosen.items() if split != "train" for file in files_of(dataset) or ())
    files = list(dict.fromkeys(named))
    if trained := [file for file in files if splits.get(file) == "train"]:
        cause = f"{len(trained)} of the {len(files)} files have the names of the run's training files"
        log.warning("%s, such as %s. If they are the same files, the scores are too high.", cause, trained[0])


def _source_of(node: dict[str, Any], data: Splits) -> dict[str, Any]:
    """Which samples a data config names, however it then splits and reads them."""
    if (data.draws_splits or data.published_splits) and (location := node.get(data.location_argument)):
        return {"target": node["_target_"], "path": expanded(str(location)).resolve(), "pattern": node.get("pattern")}
    settings = settings_in_id({"data": node | {"transforms": None}}, [f"data.{n}" for n in data.arguments_outside_id])
    return settings | {key: expanded(str(each)).resolve() for key, each in settings.items() if is_location(key)}


def splits_of_changed_data(
    stored: StoredRun, data: Splits, changes: dict[str, str], asked: str | None, overrides: Overrides
) -> tuple[Splits, dict[str, Any]]:
    """The data and the data sets to score, where the fingerprint has `changes` from the run's."""
    then = _RunFiles(stored, data)
    if _source_of(stored.config["data"], data) != _source_of(then.config, data):
        location = data.location_argument if data.draws_splits else "path"
        chosen = choose_splits(data, asked, is_new=overrides.sets(f"data.{location}"))
        if not _draws_from_known_files(data, chosen, then):
            mention_training_files(chosen, then.splits)
            return data, chosen
    if asked != ALL:
        data = _as_trained(data, changes, then)
    return data, choose_splits(data, asked, is_new=False)

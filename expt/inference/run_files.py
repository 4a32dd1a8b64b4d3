"""The files that a run was trained and scored on, and how to know them again in another folder."""

import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from expt._base.files import expanded
from expt.ckpt.pretrained.files import read_file
from expt.data.splits import Splits, role_of
from expt.datasets.benchmarks.identity import benchmark_identity
from expt.errors import DataError
from expt.runs.describe import buildable_config
from expt.runs.records import SPLITS_FILE


def _listed_splits(checkpoint: Path) -> dict[str, str]:
    """Empty unless the checkpoint lies in a run folder that lists them, and no name is in two splits."""
    path = checkpoint.parent.parent / SPLITS_FILE
    if checkpoint.parent.name != "checkpoints" or not path.is_file():
        return {}
    try:
        pairs = {(str(file), split) for split, files in json.loads(path.read_bytes()).items() for file in files}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is damaged. Restore it, or move it away.") from error
    return splits if len(splits := dict(sorted(pairs))) == len(pairs) else {}


def _real(path: Any) -> Path | None:
    """Of the folder that a data.path stands for. It may also name one cloud."""
    if not isinstance(path, str | Path):
        return None
    real = Path(os.path.realpath(expanded(path)))
    return real.parent if real.is_file() and real.suffix.lower() != ".zip" else real


def folder_of(data: Splits) -> Path | None:
    """The one within which it names its files, if it tells."""
    return (
        _real(getattr(data, "folder", None))
        if type(data).__module__.startswith(("expt.datasets.", "expt.surveys."))
        else None
    )


def _identity(folder: Path, file: str) -> str:
    return benchmark_identity((folder / file).as_posix()) or os.path.realpath(folder / file)


class RunFiles:
    """`splits` has the split of each file, by its name within the run's data.path."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint, self.splits = checkpoint, _listed_splits(checkpoint)

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        """The config of the run's data."""
        checkpoint = read_file(self._checkpoint)
        return dict(buildable_config(checkpoint["config"], checkpoint.get("constructors"))["data"])

    @functools.cached_property
    def folder(self) -> Path | None:
        return _real(self.data.get("path"))

    @functools.cached_property
    def _by_identity(self) -> dict[str, str]:
        """Of the scans of one scene, one that was trained on counts."""
        pairs = sorted(self.splits.items(), key=lambda pair: {"val": 1, "train": 2}.get(role_of(pair[1]), 0))
        return {_identity(self.folder or Path(os.sep), file): split for file, split in pairs}

    def same_files(self, data: Splits, files: Iterable[str]) -> dict[str, str]:
        """The split of those that are surely the run's: the same file, or the same room or scene of a benchmark."""
        if not self.splits or (folder := folder_of(data)) is None:
            return {}
        return {file: split for file in set(files) if (split := self._by_identity.get(_identity(folder, file)))}

    def named_files(self, data: Splits, files: Iterable[str]) -> dict[str, str]:
        """The same, with those that only have the name of one. Area_2's office_1 is not Area_1's."""
        folder, names = folder_of(data), set(files)

        def is_another(file: str) -> bool:
            rooms = [benchmark_identity((each / file).as_posix()) for each in (folder, self.folder) if each]
            return None not in rooms and len(set(rooms)) > 1

        named = {file: self.splits[file] for file in names & self.splits.keys() if not (folder and is_another(file))}
        return self.same_files(data, names - named.keys()) | named

"""The versions of a run: the one in its folder, and the earlier ones in `previous/N`, each a run folder of its own."""

from pathlib import Path

CURRENT = "current"


def run_of(folder: Path) -> Path:
    """The folder of the run that `folder` is a version of."""
    return folder.parent.parent if folder.parent.name == "previous" and folder.name.isdecimal() else folder


def version_of(folder: Path) -> str:
    return CURRENT if run_of(folder) == folder else f"previous/{folder.name}"


def name_of(folder: Path) -> str:
    """The name of a run's folder, followed for an earlier version by the way to that."""
    return folder.relative_to(run_of(folder).parent).as_posix()


def earlier_versions(run: Path) -> list[Path]:
    """The folders of a run's earlier versions, in the order in which they were set aside."""
    folders = [each for each in run.glob("previous/*") if each.name.isdecimal() and each.is_dir()]
    return sorted(folders, key=lambda folder: int(folder.name))

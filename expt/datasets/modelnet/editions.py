"""The two editions of ModelNet: what is published about them, and finding or fetching a copy."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from expt.datasets.download import Archive, download
from expt.errors import DataError
from expt.formats.tree import FileTree


@dataclass(frozen=True)
class Edition:
    name: str
    train_size: int
    test_size: int
    archive: Archive


EDITIONS = {
    40: Edition(
        "ModelNet40",
        9843,
        2468,
        Archive(
            "modelnet40_ply_hdf5_2048.zip",
            "https://huggingface.co/datasets/Msun/modelnet40/resolve/"
            "d5dc795541800feeb7a4b3bd3142729a0d2adf7a/modelnet40_ply_hdf5_2048.zip",
            435_335_111,
            "f01b8189281fae5790e39deb9f3eca86e446b771bdc665c6ad05f28d039b20e7",
        ),
    ),
    10: Edition(
        "ModelNet10",
        3991,
        908,
        Archive(
            "ModelNet10.zip",
            "https://3dvision.princeton.edu/projects/2014/3DShapeNets/ModelNet10.zip",
            473_402_300,
            "9d8679435fc07d1d26f13009878db164a7aa8ea5e7ea3c8880e42794b7307d51",
        ),
    ),
}

MODELNET40_MESHES = Archive(
    "ModelNet40.zip",
    "https://modelnet.cs.princeton.edu/ModelNet40.zip",
    2_039_180_837,
    "42dc3e656932e387f554e25a4eb2cc0e1a1bd3ab54606e2a9eae444c60e536ac",
)

# In ModelNet40 these classes hold exactly the shapes of ModelNet10, in the same splits.
TEN_CLASSES = ["bathtub", "bed", "chair", "desk", "dresser", "monitor", "night_stand", "sofa", "table", "toilet"]


_OTHER_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")


def _names(classes: int) -> list[tuple[str, str]]:
    """Each packaging with a name that it goes by, the preferred first."""
    own = [
        ("hdf5", f"modelnet{classes}_ply_hdf5_2048"),
        ("hdf5", f"modelnet{classes}_hdf5_2048"),
        ("resampled", f"modelnet{classes}_normal_resampled"),
        ("folders", EDITIONS[classes].name),
    ]
    if classes == 40:
        return own
    return [*own, ("resampled", "modelnet40_normal_resampled"), ("hdf5", "modelnet40_ply_hdf5_2048")]


def _entries(root: Path) -> dict[str, Path]:
    """What `root` holds, by lower-case name, and `root` itself, which may be the data set."""
    try:
        return {path.name.lower(): path for path in [root, *(root.iterdir() if root.is_dir() else ())]}
    except OSError as error:
        raise DataError(f"Cannot list data.root, {root}: {error.strerror}.") from error


def _archive(classes: int, packaging: str) -> Archive | None:
    if packaging == "auto":
        return EDITIONS[classes].archive
    if packaging == "folders":
        return MODELNET40_MESHES if classes == 40 else EDITIONS[10].archive
    return EDITIONS[40].archive if packaging == "hdf5" else None


def find_or_download(
    root: Path, classes: int, packaging: str, may_download: bool, url: str | None, sha256: str | None
) -> tuple[str, FileTree]:
    """The packaging found, and its files."""
    entries = _entries(root)
    names = [(kind, name) for kind, name in _names(classes) if packaging in ("auto", kind)]
    for kind, name in names:
        for path in filter(None, (entries.get(name.lower()), entries.get(f"{name.lower()}.zip"))):
            # An empty folder is where someone wants the download to go.
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                return kind, FileTree(path)
    for _, name in names:
        for path in filter(None, (entries.get(name.lower() + suffix) for suffix in _OTHER_ARCHIVES)):
            raise DataError(f"Only zip archives are read in place. Unpack {path} beside itself.")
    archive = _archive(classes, packaging)
    if archive is None or not may_download:
        raise DataError(
            f"{EDITIONS[classes].name} is not in {root}, and "
            f"{'data.download is false' if archive else 'that packaging cannot be downloaded'}. Put one of these "
            f"there, as a folder or a .zip file, or change data.root: {', '.join(name for _, name in names)}."
        )
    archive = dataclasses.replace(archive, url=url or archive.url, sha256=sha256 or archive.sha256)
    return "hdf5" if "hdf5" in archive.name else "folders", FileTree(download(archive, root))

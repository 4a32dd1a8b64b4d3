"""Which files a folder holds, and what their paths say about class and split."""

import fnmatch
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from expt._base.files import expanded
from expt._base.text import is_garbled
from expt.data.files import SPLIT_NAMES
from expt.errors import DataError
from expt.formats import EXPORT_SUFFIXES
from expt.formats.arrays import field_files
from expt.formats.text import read_names
from expt.formats.tree import FileTree

log = logging.getLogger(__name__)
_CLASS_LISTS = ("classes.txt", "shape_names.txt")
_NOTES = re.compile(
    r"(readme|licen[cs]e|classes|shape_names|synsetoffset2category|(train|val|test)_files)\.txt", re.IGNORECASE
)


def _composed(name: str) -> str:
    """Join each accent to its letter, as macOS stores them apart."""
    return unicodedata.normalize("NFC", name)


@dataclass(frozen=True)
class Place:
    split: str | None
    class_name: str | None


class Listing:
    """The files of a folder or a zip archive that end in one of `suffixes` and match `pattern`, in order of name."""

    def __init__(self, path: str, suffixes: Collection[str], pattern: str, companions: Collection[str] = ()) -> None:
        root, only = expanded(path).absolute(), None
        if not root.exists():
            raise DataError(f"data.path is {root}, which does not exist. Name the folder that holds the data.")
        if root.is_file() and root.suffix.lower() in suffixes:
            root, only = root.parent, root.name
        elif root.is_file() and root.suffix.lower() != ".zip":
            raise DataError(f"data.path is {root}. Name a folder or a .zip file; unpack any other archive.")
        self.tree = FileTree(root)
        self.selection = only, pattern
        self._stamps = self.tree.stamps(top_only=only is not None)
        self.stamps = {
            name: stamp for name, stamp in self._stamps.items() if suffix_of(name) in (*suffixes, *companions)
        }
        fields = set(field_files(self._stamps)) - {only}
        names = [name for name in self._stamps if name not in fields and not _NOTES.fullmatch(PurePosixPath(name).name)]
        names = [name for name in names if name == only or (only is None and fnmatch.fnmatchcase(name, pattern))]
        self.files = sorted((name for name in names if suffix_of(name) in suffixes), key=_composed)
        if not self.files:
            matching = "" if pattern == "*" else f" and matches data.pattern={pattern}"
            raise DataError(f"{root} holds no file that ends in {', '.join(suffixes)}{matching}. Check data.path.")
        if others := [name for name in names if name not in self.stamps]:
            log.warning("Left out %d file(s) of other kinds, such as %s", len(others), _composed(others[0]))

    def leave_out_exports(self) -> None:
        """Leave out likely copies of the clouds in other formats, unless all files are asked for."""
        exports = [name for name in self.files if suffix_of(name) in EXPORT_SUFFIXES]
        if 0 < len(exports) < len(self.files) and self.selection[1] != "*.*":
            self.files = [name for name in self.files if suffix_of(name) not in EXPORT_SUFFIXES]
            log.warning(
                "Left out %d file(s) such as %s, which may be copies of the clouds in other formats. To use them too, "
                "add 'data.pattern=\"*.*\"'",
                *(len(exports), _composed(exports[0])),
            )

    def listed_classes(self) -> list[str] | None:
        """Read the topmost classes.txt, if there is one. Several that lie equally high must agree."""
        found = [name for name in self._stamps if PurePosixPath(name).name.lower() in _CLASS_LISTS]
        depth = min((name.count("/") for name in found), default=0)
        lists = {}
        for name in (name for name in found if name.count("/") == depth):
            try:
                lists[tuple(read_names(self.tree.read(name)))] = name
            except DataError as error:
                raise DataError(f"{self.tree.path / name}: {error}. Write one class name a line.") from error
        if len(lists) > 1:
            raise DataError(
                f"In {self.tree.path}, {' and '.join(list(lists.values())[:2])} name different classes. "
                "Keep one list, or set data.class_names."
            )
        return next(map(list, lists), None)

    def keep_files_in_classes(self, labelled: bool = True) -> dict[str, Place]:
        """Keep and place the files that are in a class folder, or all files if no class is wanted."""
        places = places_of(self.files)
        if not labelled:
            return {name: Place(place.split, None) for name, place in places.items()}
        if {place for place in places.values() if place.split} == {Place("train", None)}:  # the vehicle
            places = {name: Place(None, "train") if place.split else place for name, place in places.items()}
        places = {name: place for name, place in places.items() if place.class_name is not None}
        check_folder_names(self.tree, {place.class_name or "" for place in places.values()})
        if len({place.class_name for place in places.values()}) < 2:
            raise DataError(
                f"{self.tree.path} needs a folder for each of two or more classes: <class>/, <class>/<split>/ or "
                f"<split>/<class>/. Its files are like {_composed(self.files[0])}. To pretrain on files without "
                "labels, add data.labelled=false."
            )
        if loose := [name for name in self.files if name not in places]:
            log.warning("Left out %d file(s) that are in no class folder, such as %s", len(loose), _composed(loose[0]))
        self.files = list(places)
        return places


def check_folder_names(tree: FileTree, names: Iterable[str]) -> None:
    """Refuse a class folder whose name is in another encoding than UTF-8."""
    if garbled := min(filter(is_garbled, names), default=None):
        shown = garbled.encode(errors="surrogateescape").decode(errors="replace")
        remedy = "Unpack the archive, or pack it again with names in UTF-8" if tree.is_archive else "Rename it in UTF-8"
        raise DataError(f"In {tree.path}, the name of the class folder {shown!r} is not UTF-8. {remedy}.")


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def places_of(files: Sequence[str]) -> dict[str, Place]:
    """Place each file: a level of folders all named like splits gives the split, and the first other the class."""
    folders = {name: [_composed(part) for part in name.split("/")[:-1] if part] for name in files}

    def names_at(level: int) -> set[str]:
        return {parts[level] for parts in folders.values() if len(parts) > level}

    def are_splits(names: set[str]) -> bool:
        return bool(names) and all(name.lower() in SPLIT_NAMES for name in names)

    while len(names_at(0)) == 1 and not are_splits(names_at(0)):  # a folder around everything, as archives have
        folders = {name: parts[1:] for name, parts in folders.items()}
    level = next((level for level in (0, 1) if are_splits(names_at(level))), None)

    def place(parts: list[str]) -> Place:
        # Without such a level, a stray split folder still counts, so that the mixture is noticed.
        at = next((i for i, part in enumerate(parts) if level in (None, i) and are_splits({part})), None)
        others = (part for i, part in enumerate(parts) if i != at)
        return Place(None if at is None else SPLIT_NAMES[parts[at].lower()], next(others, None))

    return {name: place(parts) for name, parts in folders.items()}


def check_splits(tree: FileTree, splits: dict[str, str | None]) -> None:
    examples = {split: _composed(name) for name, split in reversed(splits.items())}
    if None in examples and len(examples) > 1:
        outside = examples.pop(None)
        raise DataError(
            f"In {tree.path}, {next(iter(examples.values()))} belongs to a split but {outside} to none. "
            "Put every file under train, val or test, or none."
        )
    if not examples.keys() & {None, "train"}:
        raise DataError(f"{tree.path} has a {next(iter(examples))} split but no train split. Check data.path.")

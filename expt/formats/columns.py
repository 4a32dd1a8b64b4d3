"""What a file's columns are called: by the file, by data.columns, by its format, or else by their values."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.errors import ConfigError, DataError
from expt.formats.geometry import Coordinates

ReadColumns = Callable[[Sequence[int]], NDArray[Any]]
# A name for each column; or for some names, what the file calls that field.
Columns = Sequence[str] | Mapping[str, str]

AXES, NORMAL, COLOUR = ("x", "y", "z"), ("nx", "ny", "nz"), ("r", "g", "b")
TRIPLES: dict[str, list[tuple[str, ...]]] = {
    "normal": [NORMAL, ("normal_x", "normal_y", "normal_z")],
    "colour": [COLOUR, ("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue")],
}
# In order of preference.
LABEL_NAMES = ("label", "labels", "class", "classification", "seg", "segment", "part", "scalar_label")
_MEANINGS = {
    **{axis: axis for axis in AXES},
    **{name: all_[0][at] for all_ in TRIPLES.values() for triple in all_ for at, name in enumerate(triple)},
    **dict.fromkeys(LABEL_NAMES, "label"),
}


def field_name(title: str) -> str:
    """Spell a title as it can be typed in an override, without CloudCompare's prefix. A garbled one stays so."""
    return re.sub(r"[^\w\ufffd]+", "_", title.lower()).strip("_").removeprefix("scalar_") or "_"


def as_word(name: str) -> str:
    """Quote a field's name if Hydra would refuse it, or take it for something else than text."""
    is_plain = name.isascii() and not name[0].isdigit() and name not in ("null", "true", "false", "inf", "nan")
    return name if is_plain else f'"{name}"'


def override(key: str, names: Sequence[str]) -> str:
    """Write the override that sets a key of `data` to a list, in the quotes that a shell needs."""
    return f"'data.{key}=[{','.join(map(as_word, names))}]'"


def check_columns(columns: Columns | None) -> None:
    if isinstance(columns, Mapping):
        if wrong := [name for name in columns if name in AXES or name != field_name(str(name))]:
            raise ConfigError(
                f"data.columns cannot say where {wrong[0]} is. As a mapping, it names the file's field for label or "
                "for a feature, such as 'data.columns={label:segment20}'. Otherwise give a list of all columns."
            )
    elif columns is not None:
        named = [field_name(name) for name in columns if name != "_"]
        if not set(AXES) <= set(named) or len(set(named)) < len(named) or "_" in named:
            raise ConfigError(
                f"data.columns must name x, y and z, and each column once, but it is {list(columns)}. Write it like "
                "'data.columns=[_,x,y,z,intensity,r,g,b,nx,ny,nz,label]', where _ skips a column."
            )


def check_not_transposed(shape: tuple[int, ...]) -> None:
    if shape[1] > 16 and shape[0] in (3, 4, 6, 7, 9, 10):
        raise DataError(f"its shape {shape} has a column for each point; save it transposed")


def fitting_names(columns: Sequence[str], least: int, most: int) -> list[str] | None:
    """Return `columns`, if they suit a file with `least` to `most` of them. Its label may be missing."""
    choices = list(map(field_name, columns)), [name for name in map(field_name, columns) if name != "label"]
    return next((names for names in choices if least <= len(names) <= most), None)


def misfit_error(columns: Sequence[str], width: int) -> DataError:
    example = override("columns", [*columns, *["_"] * (width - len(columns))]) if len(columns) < width < 40 else None
    return DataError(
        f"it has {width} columns, but data.columns names {len(columns)}; name each of them, with _ for one to skip"
        + (f", as in {example}" if example else "")
    )


def renamed(names: Sequence[str], columns: Sequence[str]) -> tuple[list[str], bool]:
    """Apply `columns` where a file's own names have no meaning, and say whether it has been followed in full."""
    given = fitting_names(columns, len(names), len(names))
    if given is None or any(given.index(axis) != names.index(axis) for axis in AXES):
        return list(names), given is None and len(columns) - 1 <= len(names) == 3
    pairs = list(zip(names, given, strict=True))
    is_label_chosen = any(new == "label" and _MEANINGS.get(own, new) == new for own, new in pairs)

    def choose(own: str, new: str) -> str:
        if is_label_chosen and _MEANINGS.get(own) == "label":
            return new
        return own if own in _MEANINGS else new

    found = [choose(own, new) for own, new in pairs]
    return found, [_MEANINGS.get(name, name) for name in found] == [_MEANINGS.get(name, name) for name in given]


def _is_whole(values: Coordinates) -> bool:
    return bool((values == values.round()).all())


def _is_normal(triple: Coordinates) -> bool:
    if np.abs(triple).max() > 1.02:
        return False
    lengths = np.linalg.norm(triple, axis=1)
    return bool(lengths.any() and ((np.abs(lengths - 1) < 0.02) | (lengths == 0)).all())


def _is_colour(triple: Coordinates) -> bool:
    return bool(triple.min() >= 0 and triple.max() <= 65535 and (triple.max() <= 1 or _is_whole(triple)))


def _levels(values: Coordinates) -> int:
    return len(np.unique(values[:: 1 + len(values) // 4096]))


def _is_lopsided(triple: Coordinates) -> bool:
    """Whether the columns differ in depth as no colour's channels do, such as an intensity, a return and a class."""
    tops = triple.max(axis=0)
    least = tops[tops > 0].min(initial=np.inf)
    is_faint = least < 16 or 0 < 6 * np.median(tops) < tops.max()
    is_varied = tops.max() > 63 and _levels(triple[:, tops.argmax()]) > 16
    return bool(least <= 255 < tops.max() or (is_faint and is_varied))


def _may_end_in_blue(four: Coordinates) -> bool:
    """Whether r g b label may also be intensity r g b. Labels take far fewer values than a channel, or lower ones."""
    if not _is_colour(four[:, 1:]):
        return False
    (first, red, green, last), tops = map(_levels, four.T), four.max(axis=0)
    if tops[1:].max() > 63 and (not _is_colour(four[:, :3]) or first > 8 * max(red, green, last)):
        return True  # the first is not like the channels beside it
    is_as_high = 4 * tops[3] > tops[1 if max(first, last) > 16 else 0 : 3].max()
    return 2 * last > min(red, green) and bool(is_as_high or last == 1)


def _triple_names(triple: Coordinates) -> tuple[str, ...]:
    return NORMAL if _is_normal(triple) else COLOUR if _is_colour(triple) else ("",) * 3


def readings(extra: Coordinates) -> list[list[str]]:
    """List the plausible names of the columns after x, y and z: up to two triples, and one more. "" is unknown."""
    width = extra.shape[1]
    if width > 1 and not np.isfinite(extra).all():
        extra = extra[np.isfinite(extra).all(axis=1)]
    extra = np.asfortranarray(extra)  # as it is judged column by column
    if width % 3 == 2 or width > 7 or not len(extra):
        return [[""] * width]

    def names_with(single: str, at: int) -> list[str]:
        starts = (start + (start >= at) for start in range(0, width - 2, 3))
        names = [name for start in starts for name in _triple_names(extra[:, start : start + 3])]
        if names.count("r") > 1 or names.count("nx") > 1:
            names = [""] * len(names)
        return [*names[:at], single, *names[at:]][:width]

    usual = names_with("label", width - width % 3)
    is_lopsided = "r" in usual and _is_lopsided(extra[:, usual.index("r") :][:, :3])
    if width % 3 == 1 and width > 1 and usual[-2] != "nz":
        tail = extra[:, -3:]
        if _is_normal(tail) or _may_end_in_blue(extra[:, -4:]) or (is_lopsided and _is_colour(tail)):
            places = (3, 0) if width == 7 else (0,)
            return [min((names_with("intensity", at) for at in places), key=lambda names: names.count("")), usual]
    if is_lopsided:
        other = dict(zip(COLOUR, ("intensity", "", "" if "label" in usual else "label"), strict=True))
        return [[other.get(name, name) for name in usual], usual]
    return [usual]


def _describe(values: Coordinates) -> str:
    if not len(values := values[np.isfinite(values)]):
        return "no number"
    return f"{values.min():g}" if values.min() == values.max() else f"{values.min():g} to {values.max():g}"


def ambiguity_error(extra: Coordinates, choices: Sequence[Sequence[str]]) -> DataError:
    found = ", ".join(_describe(column) for column in extra.T)
    if "intensity" not in (usual := choices[-1]) and "label" in usual and _levels(extra[:, -1]) > 16:
        choices = [*choices, [*usual[:-1], "intensity"]]
    examples = " or ".join(override("columns", [*AXES, *(name or "_" for name in names)]) for names in choices)
    return DataError(
        f"its columns 4 to {3 + extra.shape[1]} have no names, and what they hold ({found}) can be read in more than "
        f"one way; name them, such as with {examples}"
    )

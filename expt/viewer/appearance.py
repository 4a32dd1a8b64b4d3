"""The colours of classes, and the measures of a cloud that make its first view a good one."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.clouds.label_files import palette

# The first pattern that matches a name gives its colour. A second class of one kind takes the next shade.
_NATURAL = {
    r"low ?veg\w*|grass\w*|lawns?": ["#b4dc5a", "#d3e88f"],
    r"(med|mid)\w* ?veg\w*|shrubs?|bush(es)?|hedges?": ["#6fc04f", "#8fb35c"],
    r"(high ?)?veg\w*|trees?|forests?|canopy": ["#2f9e55", "#1f7a5c"],
    r"ground|terrain|soil|floor": ["#c2a67c", "#94795a"],
    r"buildings?|roofs?|houses?": ["#e8604c", "#f2a08a"],
    r"water|rivers?|lakes?|sea": ["#3f97e8", "#86c5f2"],
    r"roads?|streets?|asphalt": ["#8f95a8"],
    r"bridges?": ["#b583e0"],
}
_TOO_ALIKE = 60  # as a distance between colours from 0 to 255
_PROBES, _CANDIDATES, _NEIGHBOURS = 128, 16_384, 8


def class_colours(names: Sequence[str]) -> list[str]:
    """Natural ones for ground, vegetation and the like; for the rest, those of the PLY files unless they look alike."""
    shades = {pattern: iter(each) for pattern, each in _NATURAL.items()}

    def natural(name: str) -> str | None:
        words = re.sub(r"[\W_]+", " ", name.lower())
        if re.search(r"\b(non|not|no|off|above)\b", words):
            return None
        return next((next(each, None) for kind, each in shades.items() if re.search(rf"\b({kind})\b", words)), None)

    chosen = [natural(name) for name in names]
    taken = np.array([list(bytes.fromhex(each[1:])) for each in chosen if each], float).reshape(-1, 3)
    colours = palette(4 * len(names) + 16)
    is_clear = (np.linalg.norm(colours[:, None] - taken, axis=2) > _TOO_ALIKE).all(axis=1)
    spare = iter(sorted(range(len(names), len(colours)), key=lambda at: not is_clear[at]))
    return [each or f"#{bytes(colours[at if is_clear[at] else next(spare)]).hex()}" for at, each in enumerate(chosen)]


def without_strays(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Birds, clouds and echoes from below the ground lie many times farther out than the bulk of the points."""
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return points.compress(distances <= 3 * np.quantile(distances, 0.9, method="higher"), axis=0)


def usual_range(values: NDArray[Any], tail: float = 0.02) -> tuple[float, float]:
    """Without the `tail` at each end, unless that leaves one value, as it does of a flag that is seldom set."""
    finite = values[np.isfinite(values)]
    if not len(finite):
        return 0.0, 0.0
    low, high = np.quantile(finite, [tail, 1 - tail], method="nearest")
    return (float(low), float(high)) if low < high else (float(finite.min()), float(finite.max()))


def spacing(points: NDArray[np.float64]) -> float:
    """The usual distance between neighbours, were the points spread over surfaces; 0 if they are all in one place."""
    some = points[np.random.default_rng(0).choice(len(points), min(len(points), _CANDIDATES), replace=False)]
    if (rank := min(_NEIGHBOURS, len(some) - 1)) == 0:
        return 0.0
    squares = [np.partition(np.square(some - probe).sum(axis=1), rank)[rank] for probe in some[:_PROBES]]
    return float(np.sqrt(np.pi * np.median(squares) / rank * len(some) / len(points)))

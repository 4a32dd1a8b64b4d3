"""Clouds as one HTML file, with their colours, their first view and the code that draws them.

Users' text goes into the page only as JSON, and the scripts put it on the screen only as text. The page's content
security policy lets nothing run but those scripts, and nothing be fetched.
"""

import base64
import hashlib
import json
import re
import string
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from expt._base.terminal import printable
from expt.clouds.label_files import palette
from expt.viewer.cloud import Cloud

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
_SCRIPTS = "camera.js", "controls.js", "renderer.js", "panel.js", "main.js"
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def class_colours(names: Sequence[str]) -> list[str]:
    """A colour for each class: a natural one for ground and the like, or else the PLY files' if that is distinct."""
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
    """The bulk of the points. Birds, clouds and echoes from below the ground lie many times farther out."""
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return points.compress(distances <= 3 * np.quantile(distances, 0.9, method="higher"), axis=0)


def usual_range(values: NDArray[Any], tail: float = 0.02) -> tuple[float, float]:
    """The range without the `tail` at each end, unless that leaves one value, as of a flag that is seldom set."""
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


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def _digest(code: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"


def _packed(values: NDArray[Any]) -> bytes:
    """Deflate the first byte of every row, then the second, and so on, as neighbours agree in most."""
    planes = np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 3))


def _local(values: NDArray[Any], origin: Any) -> NDArray[np.float32]:
    """Values from an origin, as float32 has steps of half a metre at a survey's coordinates."""
    with np.errstate(over="ignore", invalid="ignore"):  # a field may hold anything
        return np.asarray((values.astype(np.float64) - origin).clip(-_FLOAT32_MAX, _FLOAT32_MAX), "<f4")


def _described(cloud: Cloud, ignore_index: int, store: Callable[[NDArray[Any]], str]) -> dict[str, Any]:
    """What the page's scripts need of a cloud. `store` writes an array into the page, and returns its id."""
    columns, counts = cloud.kept.columns(), cloud.counts()
    own = {name: values for (kind, name), values in columns.items() if kind == "own"}
    bulk = without_strays(own["pos"])
    box = np.array([usual_range(axis, 0.005) for axis in bulk.T]).T
    origin = box.mean(axis=0)

    def ramp(values: NDArray[Any], usual: tuple[float, float]) -> dict[str, Any]:
        return {"array": store(_local(values, usual[0])), "origin": usual[0], "range": usual}

    ramps = {"height": {"array": None, "origin": origin[2], "range": usual_range(bulk[:, 2], 0.01)}}
    if "confidence" in own:
        ramps["confidence"] = ramp(own["confidence"], (min(usual_range(own["confidence"])[0], 0.9), 1.0))
    fields = {name: values for (kind, name), values in columns.items() if kind == "field"}
    return {
        "name": printable(cloud.name),
        "total": cloud.total,
        "shown": len(cloud.kept),
        "counts": counts,
        "scores": cloud.scores(ignore_index),
        "verdict": cloud.verdict and {"name": printable(cloud.verdict[0]), "score": cloud.verdict[1]},
        "halfSize": (box[1] - origin).tolist(),
        "spacing": spacing(bulk),
        "pos": store(_local(own["pos"], origin)),
        # Many LAS files have room for colours, and leave it black.
        "colour": store(own["colour"]) if "colour" in own and own["colour"].any() else None,
        **{name: store(_local(own[name], -1)) if name in counts else None for name in ("label", "prediction")},
        "ramps": ramps,
        "fields": [
            {"name": printable(name), **ramp(values, usual_range(values.astype(np.float64)))}
            for name, values in fields.items()
        ],
    }


def write_page(
    file: BinaryIO,
    clouds: Sequence[Cloud],
    class_names: Sequence[str],
    *,
    title: str,
    notes: Sequence[str] = (),
    ignore_index: int = -1,
) -> None:
    """Write the page, with `notes` as sentences about the whole of it."""
    style, script = _static("page.css"), "\n".join(['"use strict";', *map(_static, _SCRIPTS)])
    policy = f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}"
    page = string.Template(_static("page.html"))
    head, tail = page.substitute(policy=policy, style=style, script=script).split("<!-- data -->")
    file.write(head.encode())

    def store(values: NDArray[Any]) -> str:
        name = f"array-{file.tell()}"
        file.writelines([f'<script type="text/plain" id="{name}">'.encode(), _packed(values), b"</script>\n"])
        return name

    names = [*class_names, *map(str, range(len(class_names), max(cloud.classes for cloud in clouds)))]
    content = {
        "title": printable(title),
        "notes": list(map(printable, notes)),
        "classes": [
            {"name": printable(name), "colour": colour}
            for name, colour in zip(names, class_colours(names), strict=True)
        ],
        "clouds": [_described(cloud, ignore_index, store) for cloud in clouds],
    }
    text = json.dumps(content, allow_nan=False).replace("<", "\\u003c")  # so that no name can end the element
    file.write(f'<script type="application/json" id="content">{text}</script>{tail}'.encode())

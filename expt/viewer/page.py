"""Clouds as one HTML file, with the code that draws them.

Users' text goes into the page only as JSON, and the scripts put it on the screen only as text. The page's content
security policy lets nothing run but those scripts, and nothing be fetched.
"""

import base64
import hashlib
import json
import string
import zlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from expt._base.tables import printable
from expt.viewer.appearance import class_colours, spacing, usual_range, without_strays
from expt.viewer.cloud import Cloud

_SCRIPTS = "camera.js", "controls.js", "renderer.js", "panel.js", "main.js"
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def _digest(code: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"


def _packed(values: NDArray[Any]) -> bytes:
    """The first byte of every row, then the second, and so on: neighbours agree in most, so that deflates well."""
    planes = np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 3))


def _local(values: NDArray[Any], origin: Any) -> NDArray[np.float32]:
    """float32 has steps of half a metre at a survey's coordinates, and of half a minute at its GPS times."""
    with np.errstate(over="ignore", invalid="ignore"):  # a field may hold anything
        return np.asarray((values.astype(np.float64) - origin).clip(-_FLOAT32_MAX, _FLOAT32_MAX), "<f4")


def _described(cloud: Cloud, ignore_index: int, store: Callable[[NDArray[Any]], str]) -> dict[str, Any]:
    """`store` writes an array into the page, and returns its id."""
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
    """`notes` are sentences about the whole page."""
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

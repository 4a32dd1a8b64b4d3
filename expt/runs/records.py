"""Reading and writing `result.json`, `config.yaml` and `metrics.jsonl`."""

import functools
import json
import math
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import yaml

from expt._base.files import write_atomically
from expt._base.yaml_limits import FAST_LOADER, check_yaml
from expt.errors import ConfigError

FORMAT = 1
CONFIG_FILE = "config.yaml"
SPLITS_FILE = "splits.json"
RESULT_FILE = "result.json"
METRICS_FILE = "metrics.jsonl"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent) + "\n"


def is_summary(name: str, names: Container[str]) -> bool:
    """False for one class's score, `val/iou/chair`. A named set or a phase shows by its loss: `val/clean/loss`."""
    return name.count("/") < 2 or f"{name.rpartition('/')[0]}/loss" in names


def check_format(stored: Any, path: Path, newest: int) -> None:
    if not isinstance(stored, int) or stored > newest:
        raise ConfigError(f"{path} has format {stored!r}, but this expt reads up to {newest}. Upgrade expt to use it.")


def read_result(folder: Path) -> dict[str, Any] | None:
    path = folder / RESULT_FILE
    if not path.exists():
        return None
    try:
        result = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        result = None
    if isinstance(result, dict) and "format" in result:
        check_format(result["format"], path, FORMAT)
        if result.keys() >= {"id", "status", "step", "metrics", "seed", "sources", "attempts"}:
            return result
    raise ConfigError(
        f"{path} is damaged, or was not written by expt. Move {folder} away; "
        "a checkpoint in it can then be continued with ckpt.resume=PATH."
    )


@functools.cache
def _scalar(text: str) -> Any:
    return yaml.safe_load(f"key: {text}")["key"]


def _plain(node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _plain(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    return node.value if node.style else _scalar(node.value)


def read_config(folder: Path) -> Any:
    """Several times as fast as `safe_load`, because runs share nearly all their values."""
    check_yaml(content := (folder / CONFIG_FILE).read_bytes(), f"its {CONFIG_FILE}")
    node = yaml.compose(content, FAST_LOADER)
    return node and _plain(node)


class MetricsFile:
    """One line for each logged step."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS_FILE

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):  # cut off by a kill
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                rows.append(row)
        return rows

    def append(self, row: Mapping[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(to_json(row))

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`, which the run is about to write again."""
        write_atomically(self.path, "".join(to_json(row) for row in self.rows() if row["step"] <= step))

    def add_to_step(self, row: Mapping[str, Any]) -> None:
        """Merge `row` into the last line, if that is of the same step."""
        rows = self.rows()
        earlier = rows.pop() if rows and rows[-1]["step"] == row["step"] else {}
        write_atomically(self.path, "".join(map(to_json, [*rows, {**earlier, **row}])))

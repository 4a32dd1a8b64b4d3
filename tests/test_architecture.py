"""Imports go one way."""

import ast
from pathlib import Path

import expt

PACKAGE = Path(expt.__file__).parent
LAYERS = [
    {"errors", "lazy", "atomic", "processes", "seeding", "stateful", "terminal", "timeline", "paths", "tables"},
    {"constraints", "failure", "samples", "extras", "patterns"},
    {"ops"},
    {"runs", "dist", "tasks", "transforms", "data"},
    {"models", "monitor", "ckpt", "log", "compare"},
    {"sched", "weights"},
    {"engine"},
    {"config"},
    {"job", "inference"},
    {"supervisor"},
    {"sweep"},
    {"cli"},
    {"run", "__main__", "__init__"},
]


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((part, f"{node.module}.{alias.name}") for alias in node.names)


def test_a_part_imports_only_from_lower_layers():
    height = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    pairs = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("expt.")}
    assert {(part, other) for part, other in pairs if part != other and height[other] >= height[part]} == set()


def test_the_engine_knows_no_data_set_or_model():
    used = {name for part, name in imports() if part == "engine" and name.startswith(("expt.data", "expt.models"))}
    assert {name.split(".")[2] for name in used} == {"splits", "fingerprint"}


def test_hydra_stops_at_config():
    assert {part for part, name in imports() if name.split(".")[0] in ("hydra", "omegaconf")} == {
        "config",
        "sweep",
        "run",
    }

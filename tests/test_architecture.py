"""Imports go one way."""

import ast
from pathlib import Path

import expt

PACKAGE = Path(expt.__file__).parent
LAYERS = [
    {"_base"},  # with errors.py
    {"ops", "dist", "runs"},
    {"data", "formats", "datasets", "nn"},
    {"tasks", "transforms", "models"},
    {"sched", "log"},
    {"ckpt"},
    {"engine"},
    {"config"},
    {"inference", "surveys", "viewer", "launch", "clouds"},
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
    pairs = {tuple("_base" if each in ("errors", "upgrades") else each for each in pair) for pair in pairs}
    assert {(part, other) for part, other in pairs if height[other] > height[part]} == set()


def test_the_engine_knows_no_data_set_or_model():
    used = {name for part, name in imports() if part == "engine" and name.startswith(("expt.data", "expt.models"))}
    general = {"splits", "fingerprint", "generators", "loader", "order", "batches", "hangs"}
    assert {name.split(".")[2] for name in used} == general


def test_hydra_stops_at_config():
    assert {part for part, name in imports() if name.split(".")[0] in ("hydra", "omegaconf")} == {
        "cli",  # for completion
        "config",
        "launch",
        "run",
    }

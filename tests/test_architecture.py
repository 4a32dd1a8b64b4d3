"""Imports go one way, and the framework knows nothing of the toolkit."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import expt

PACKAGE = Path(expt.__file__).parent
FRAMEWORK = [
    {"_base", "errors", "accepting"},
    {"upgrades"},
    {"dist", "runs"},
    {"data"},
    {"tasks"},
    {"sched", "log"},
    {"ckpt"},
    {"engine"},
    {"config"},
    {"inference", "launch"},
]
TOOLKIT = [{"formats", "ops"}, {"datasets", "nn"}, {"surveys", "transforms", "models"}, {"clouds"}, {"viewer"}]
ENTRIES = [{"cli"}, {"run", "__main__", "__init__"}]  # which join the two
HEIGHTS = {part: height for height, layer in enumerate([*FRAMEWORK, *TOOLKIT, *ENTRIES]) for part in layer}
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text() for path in PACKAGE.rglob("*.py")
}

# The toolkit's packages as text that could be imported, its data sets, and its words, also within a longer name.
OF_TOOLKIT = re.compile(
    rf"[\"']expt\.({'|'.join(part for layer in TOOLKIT for part in layer)})\b|expt\.data\.[A-Z]\w*|"
    r"(?<![a-zA-Z])(([lL]a[sz]|ply|pcd)(?![a-z])|(LA[SZ]|PLY|PCD)(?![A-Z]))|"
    r"(?i:cloud|voxel|lidar|survey|modelnet|mnist|s3dis|scannet|kitti|shapenet|pointne|dgcnn|spunet|ptv3|terrain)"
)
MAY_NAME_TOOLKIT = {
    "expt.upgrades": "stored runs name built-in targets",
    "expt.config.trust": "it lists the packages that someone else's checkpoint may name",
    "expt.runs.describe": "it gives the transforms of a run from Python their public names",
    "expt.data.samples": "it defines the fields of samples, `pos` among them",
}


def part_of(module):
    return module.split(".")[1]


def imported(nodes):
    """The full names that some statements import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {module: set(imported(ast.walk(ast.parse(text)))) for module, text in SOURCES.items()}  # lazy ones too


def test_a_part_imports_only_from_lower_layers():
    pairs = {(module, name) for module, names in IMPORTS.items() for name in names if name.startswith("expt.")}
    assert {(module, name) for module, name in pairs if HEIGHTS[part_of(name)] > HEIGHTS[part_of(module)]} == set()


@pytest.mark.parametrize("part", sorted(set().union(*FRAMEWORK) - {"tasks"}))  # of which some are for clouds
def test_the_framework_names_nothing_of_the_toolkit(part):
    modules = [module for module in SOURCES.keys() - MAY_NAME_TOOLKIT.keys() if part_of(module) == part]
    lines = [(module, line.strip()) for module in modules for line in SOURCES[module].splitlines()]
    assert [each for each in lines if OF_TOOLKIT.search(each[1])] == []


def test_no_modules_import_each_other_in_a_circle():
    def module_of(name):
        return next((each for each in (name, name.rpartition(".")[0]) if each in SOURCES), None)

    graph = {module: set(filter(None, map(module_of, names))) for module, names in IMPORTS.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_hydra_stops_at_config():
    users = {module for module, names in IMPORTS.items() for name in names if re.match(r"(hydra|omegaconf)\b", name)}
    assert set(map(part_of, users)) == {"cli", "config", "launch", "run"}  # cli, for completion

"""The engine's modules import each other without a circle, counting imports within functions and for types."""

import ast
import graphlib
from pathlib import Path

import expt.engine


def test_the_engine_has_no_circle_of_imports():
    graph = {}
    for path in Path(expt.engine.__file__).parent.glob("*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
        graph[path.stem] = {name.split(".")[2] for name in names if name.startswith("expt.engine.")}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("callbacks") < order.index("experiment") < order.index("loop")

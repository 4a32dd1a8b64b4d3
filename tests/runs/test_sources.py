"""Which of the user's code a run watches, and what it notes of libraries."""

import ast
import sys

import pytest
import yaml

from expt.runs import sources
from tests.harness import result

RUN = "experiment=mine", "engine.epochs=1", "log.tensorboard=false"
INDIRECT = """
import importlib, hydra.utils, torch

def build(num_classes, in_channels, **unused):
    return torch.nn.Sequential(torch.nn.Linear(in_channels, num_classes), {})
"""


@pytest.mark.parametrize(
    "call", ["hydra.utils.get_class('far.act.Act')()", "importlib.import_module('far.' + 'act').Act()"]
)
def test_an_edit_to_code_that_no_import_statement_names_is_noticed(project, call):
    (project.folder / "indirect.py").write_text(INDIRECT.format(call))
    (project.folder / "far").mkdir()
    (project.folder / "far/__init__.py").touch()
    (act := project.folder / "far/act.py").write_text("from torch.nn import Tanh as Act")
    project.run(*RUN, "model._target_=indirect.build")
    assert "already finished" in project.run(*RUN, "model._target_=indirect.build").out
    act.write_text("from torch.nn import Sigmoid as Act")
    assert "far/act.py. Training again" in project.run(*RUN, "model._target_=indirect.build").err


@pytest.mark.parametrize(
    ("edited", "is_same"),
    [
        (b"# a remark\r\ndef f( x ):\r\n\t'Other words.'\r\n\treturn (x+ u'a')  # why\r\n", True),
        (b"def f(x):\n    return x + 'b'", False),
        (b"def f(x):\n    return x + 'a' +", False),
    ],
)
def test_code_counts_by_its_syntax_tree(edited, is_same):
    first = b'def f(x):\n    """Words."""\n    return x + "a"\n'
    assert (sources.syntax_digest(first) == sources.syntax_digest(edited)) == is_same


def test_a_docstring_counts_in_a_file_that_reads_one():
    assert len({sources.syntax_digest(b"'%b'\nprompt = __doc__" % text) for text in (b"Ask", b"Tell")}) == 2


def test_a_large_editable_library_is_watched_without_being_parsed_whole(project, tmp_path, monkeypatch):
    (library := tmp_path / "editable" / "large").mkdir(parents=True)
    for number in range(60):
        (library / f"part{number}.py").write_text(f"# {'x' * 50_000}\n")
    (library / "__init__.py").write_text("".join(f"from . import part{number}\n" for number in range(60)))
    (project.folder / "activations.py").write_text("import large\nfrom torch.nn import Tanh as activation")
    monkeypatch.syspath_prepend(library.parent)
    parsed, parse = [], ast.parse
    with monkeypatch.context() as patch:
        patch.setattr(sources.ast, "parse", lambda source: parsed.append(len(source)) or parse(source))
        sources.source_hashes(["large"])
    assert sum(parsed) < 1_000_000
    try:
        project.run(*RUN)
        (library / "part59.py").write_text("edited = True")
        assert "large/part59.py. Training again" in project.run(*RUN).err
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "large"]:
            del sys.modules[name]


def test_the_versions_of_imported_libraries_are_recorded(project):
    project.run(*RUN)
    versions = result(project.latest)["attempts"][0]["versions"]
    assert versions["yaml"] == yaml.__version__
    assert not versions.keys() & {"mine", "os"}

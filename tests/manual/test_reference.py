"""The generated reference, the docstrings behind it, and the site."""

import inspect
import re
import subprocess
import sys

import pytest

from expt.engine.settings import Settings
from tests.manual.pages import ROOT
from tests.promises.surface import SURFACE, read
from tools.reference import FOLDER, pages
from tools.reference.api import Entry, entries, starred

EVERYTHING = [each for entry in entries().values() for each in (entry, *entry.members())]


def test_the_committed_pages_are_current():
    committed, made = {path.name: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.md")}, pages()
    stale = sorted(name for name in committed.keys() | made.keys() if committed.get(name) != made.get(name))
    assert not stale, f"docs/reference is out of date ({', '.join(stale)}). Renew it with: python -m tools.reference"


def test_every_public_name_has_a_docstring():
    assert [entry.name for entry in EVERYTHING if not entry.summary.endswith(".")] == []


def test_args_match_the_signature():
    wrong = {}
    for entry in [*EVERYTHING, Entry("Settings", Settings)]:
        described, taken = entry.described("param"), list(map(starred, entry.parameters or ()))
        if list(described) != taken or not all(described.values()):
            wrong[entry.name] = f"Args has {list(described)}, but it takes {taken}"
    assert wrong == {}


def test_a_function_that_returns_something_says_what():
    functions = [entry for entry in EVERYTHING if entry.parameters is not None and not inspect.isclass(entry.value)]
    returning = [entry for entry in functions if inspect.signature(entry.value).return_annotation is not None]
    assert {entry.name for entry in returning if not entry.doc.returns} <= {"expt.Stateful.load_state_dict"}


def test_the_examples_are_python():
    for entry in EVERYTHING:
        compile(entry.example, entry.name, "exec")


def test_every_promised_name_is_described():
    described = {entry.name for entry in EVERYTHING}
    described |= {f"{entry.name}.{name}" for entry in EVERYTHING for name in entry.described("attribute")}
    promised = {name for name in read(SURFACE) if name.startswith("expt.")}
    promised |= {f"{entry.name}.{name}" for entry in entries().values() for name in entry.member_names}
    assert promised - described == set()


def test_every_key_of_the_run_itself_has_a_meaning():
    """Recipes, the steps of transforms and Hydra's keys only set what is explained elsewhere."""
    text = pages()["config.md"].partition("## Group `experiment`")[0]
    bare = re.findall(r"^- `\+?([\w.]+)` (?:= `[^`]*`|\(required\))$", text, re.MULTILINE)
    assert [key for key in bare if not re.match(r"hydra\.|data\.transforms\.|.*\._partial_", key)] == []


def test_every_promised_key_is_listed():
    text = pages()["config.md"]
    for name, keys in read(SURFACE).items():
        if name.startswith("config ") and not name.startswith(("config hydra/h", "config experiment")):
            group, _, option = name.removeprefix("config ").partition("=")
            assert not option or f"### `{group}={option}`" in text
            section = group.replace("/", ".")
            named = [f"{section}.{key}" for key in keys.split() if "transforms" not in f"{section}.{key}"]
            assert [key for key in named if not re.search(rf"`\+?{re.escape(key)}[`.]", text)] == []


@pytest.mark.slow
def test_the_site_builds_and_loads_nothing_from_elsewhere(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    for name in ("index.html", "CONTRIBUTING.html", "docs/reference/config.html", "examples/cones/index.html"):
        assert (tmp_path / name).is_file(), name
    assert "expt.Predictor" in (tmp_path / "search" / "search_index.json").read_text(encoding="utf-8")
    remote = re.compile(r"""<(script|link|img)[^>]* (src|href)="(https?:)?//|url\(["']?(https?:)?//""")
    files = [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]
    assert [path.name for path in files if remote.search(path.read_text(encoding="utf-8"))] == []

"""What can be checked without running the pages."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch

from expt import Splits, transforms
from tests.configs import OPTIONS
from tests.manual.pages import PAGES, ROOT, File, shown, tokens
from tests.promises.surface import SURFACE, read


def anchors(page):
    found = list(tokens(page))
    headings = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    return [target for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = Path(page).parent / name if name else page
        assert (ROOT / target).exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES)
def test_a_file_that_is_shown_is_used_further_down(page):
    """Running the page would not try a file that nothing uses."""
    blocks = list(shown(page))
    for index, block in enumerate(blocks):
        if isinstance(block, File) and block.name:
            assert Path(block.name).stem in str(blocks[index + 1 :]), block.name


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


def test_every_transform_and_option_is_in_the_manual():
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    options = [option.partition("=")[2] for option in OPTIONS]
    assert [name for name in (*transforms.__all__, *options) if not re.search(rf"[`=]{name}\b", manual)] == []


def keys_in_no_file(page):
    """The keys that only a signature gives: AdamW's, those of `Splits`, and those of the page's own data sets."""
    data = set(inspect.signature(Splits).parameters)
    for token in tokens(page):
        if token.type == "fence" and token.info == "python":
            data |= {node.arg for node in ast.walk(ast.parse(token.content)) if isinstance(node, ast.arg)}
    optim = inspect.signature(torch.optim.AdamW).parameters
    return {f"data.{name}" for name in data} | {f"optim.{name}" for name in optim}


@pytest.mark.parametrize("page", PAGES)
def test_the_names_and_keys_on_a_page_are_public_ones(page):
    listed = read(SURFACE)
    known = {"expt.run", *listed, *(name.rpartition(".")[0] for name in listed), *keys_in_no_file(page)}
    inherited = [name.removeprefix("expt.Splits") for name in listed if name.startswith("expt.Splits.")]
    known |= {name + member for name in listed if name.startswith("expt.data.") for member in inherited}
    for name, keys in listed.items():
        section = name.removeprefix("config ").partition("=")[0].replace("/", ".")
        known |= {f"{section}.{key}" for key in [*keys.split(), "_target_"]}
    code = " ".join(token.content for token in tokens(page) if token.type == "code_inline")
    named = re.findall(r"(?<![\w./+])(?:expt|engine|ckpt|dist|log|sched|sweep|task|data|optim)(?:\.\w+)+", code)
    assert {name for name in named if not name.endswith(".py") and ".NAME" not in name} - known == set()

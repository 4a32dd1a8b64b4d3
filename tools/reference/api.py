"""The pages of the public modules, from signatures and Google-style docstrings."""

import dataclasses
import functools
import importlib
import inspect
import textwrap
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import docstring_parser

from tests.promises.surface import MEMBERS, NOT_CONSTRUCTED, exports
from tools.reference.text import WIDTH, anchor, bullet, fenced, paragraph

_NOTES = {
    "expt": "Start with `train` to run a config, `Engine` to train your own objects, and `Predictor` to use a run.",
    "data": "Each class here is an `expt.Splits`. In a config, its arguments are the keys under `data`.",
    "transforms": "A step for clouds is called with a dict that has `pos` (points, 3) and perhaps `normal`, `colour`, "
    "`x` and `y`, or with an array whose first three columns are coordinates. z is up. A step for images is called "
    "with a floating-point array (channels, height, width), alone or as a dict's `x`. Each returns a sample of the "
    "same kind, and raises `DataError` if it is given another.",
}


@dataclasses.dataclass
class Entry:
    """A public function, class, method or property."""

    name: str
    value: Any

    @functools.cached_property
    def text(self) -> str:
        """The entry's own docstring: not an inherited one, nor the signature that a dataclass makes up."""
        text = inspect.cleandoc(self.value.__doc__ or "")
        return "" if text.startswith(f"{self.name.rpartition('.')[2]}(") else text

    @functools.cached_property
    def doc(self) -> docstring_parser.Docstring:
        return docstring_parser.parse(self.text, docstring_parser.DocstringStyle.GOOGLE)

    @functools.cached_property
    def bases(self) -> list["Entry"]:
        """A class's bases in expt, the nearest first."""
        bases = getattr(self.value, "__mro__", ())[1:]
        return [Entry(base.__name__, base) for base in bases if base.__module__.startswith("expt.")]

    @property
    def raises(self) -> dict[str, str]:
        """The section `Raises`. A class without one has that of its nearest base that is not public itself."""
        hidden = [base for base in self.bases if all(base.value is not each.value for each in entries().values())]
        found = next((each.doc.raises for each in (self, *hidden) if each.doc.raises), [])
        return {each.type_name or "": each.description or "" for each in found}

    @property
    def summary(self) -> str:
        return " ".join(self.text.partition("\n\n")[0].split())

    @property
    def example(self) -> str:
        """The last section, as it is written. The parser would lose the indentation of a block."""
        return textwrap.dedent(self.text.partition("\nExample:\n")[2])

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter] | None:
        """The parameters, or None for what users never call."""
        if inspect.isclass(self.value):
            if self.value.__name__ in NOT_CONSTRUCTED.split() or issubclass(self.value, Exception):
                return None
        elif not inspect.isroutine(self.value) or isinstance(self.value, functools.cached_property):
            return None
        return [each for each in inspect.signature(self.value).parameters.values() if each.name != "self"]

    def described(self, kind: str) -> dict[str, str]:
        """The section `Args` for the kind `param`, and `Attributes` for `attribute`.

        An argument that a class leaves undescribed has the text of its nearest base in expt that describes it.
        """
        own, *others = (
            {each.arg_name: each.description or "" for each in entry.doc.params if each.args[0] == kind}
            for entry in (self, *self.bases)
        )
        if kind != "param":
            return own
        known = ChainMap(own, *others)
        return {name: known[name] for name in map(starred, self.parameters or ()) if name in known} | own

    @property
    def member_names(self) -> list[str]:
        own = self.name.rpartition(".")[2]
        return MEMBERS.get(own, "").split() if inspect.isclass(self.value) else []

    def members(self) -> Iterator["Entry"]:
        """The entry's methods and properties. Plain attributes are in its docstring."""
        has_forward = getattr(getattr(self.value, "forward", None), "__module__", "").startswith("expt.")
        names = ["forward", *self.member_names] if has_forward else self.member_names
        for name in names:
            found = getattr(self.value, name, None)
            if inspect.isroutine(found) or isinstance(found, property | functools.cached_property):
                yield Entry(f"{self.name}.{name}", found)

    def default_of(self, parameter: inspect.Parameter) -> Any:
        if dataclasses.is_dataclass(self.value):
            for field in dataclasses.fields(self.value):
                if field.name == parameter.name and field.default_factory is not dataclasses.MISSING:
                    return field.default_factory()
        return parameter.default


@functools.cache
def entries() -> dict[str, Entry]:
    return {name: Entry(name, value) for name, value in sorted(exports(), key=lambda pair: pair[0].lower())}


def _page_of(name: str) -> str:
    return name.split(".")[1] if name.count(".") > 1 else "expt"


def by_page() -> dict[str, list[Entry]]:
    pages: dict[str, list[Entry]] = {"expt": []}
    for entry in entries().values():
        pages.setdefault(_page_of(entry.name), []).append(entry)
    return pages


def link(name: str) -> str:
    """Link to a public name. Any other is only shown."""
    return f"[`{name}`]({_page_of(name)}.md#{anchor(name)})" if name in entries() else f"`{name}`"


def _module_doc(page: str) -> list[str]:
    module = importlib.import_module("expt" if page == "expt" else f"expt.{page}")
    return inspect.cleandoc(module.__doc__ or "").split("\n\n")


def module_summary(page: str) -> str:
    if page == "expt":
        return "Training, evaluation, prediction and export, the settings that they take, and the errors."
    return _module_doc(page)[0]


def _source(value: Any) -> str:
    """Write a default as source. It never holds an address, or the repr of another library's object."""
    if callable(value):
        return str(value.__name__)
    return f"{type(value).__name__}()" if dataclasses.is_dataclass(value) else repr(value).replace("'", '"')


def starred(parameter: inspect.Parameter) -> str:
    return {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + parameter.name


def _signature(entry: Entry, called: str) -> str:
    """Write a call without annotations, which name private aliases and print differently in each Python."""
    words: list[str] = []
    for each in entry.parameters or ():
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(starred(each) + ("" if each.default is each.empty else f"={_source(entry.default_of(each))}"))
    line = f"{called}({', '.join(words)})"
    return line if len(line) <= WIDTH - 30 else "\n".join([f"{called}(", *(f"    {word}," for word in words), ")"])


def _listed(title: str, items: dict[str, str]) -> list[str]:
    lines = [bullet(f"`{name}`: {text}") for name, text in items.items()]
    return [f"**{title}**", "\n".join(lines)] if lines else []


def _blocks_of(entry: Entry, heading: str, called: str) -> Iterator[str]:
    doc = entry.doc
    yield heading
    if entry.parameters is not None:
        yield fenced(_signature(entry, called), "text")
    yield from map(paragraph, (doc.description or "").split("\n\n"))
    yield from _listed("Arguments", entry.described("param"))
    yield from _listed("Attributes", entry.described("attribute"))
    if doc.returns:  # the parser takes whatever stands before a colon for a type
        yield paragraph("**Returns:** " + ": ".join(filter(None, [doc.returns.type_name, doc.returns.description])))
    yield from _listed("Raises", entry.raises)
    if entry.example:
        yield from ["**Example**", fenced(entry.example, "python")]


def blocks(page: str) -> list[str]:
    found = by_page()[page]
    module = "expt" if page == "expt" else f"expt.{page}"
    text = [f"# {module}", *map(paragraph, [module_summary(page)] if page == "expt" else _module_doc(page))]
    text.append(paragraph(_NOTES.get(page, "")))
    if any(entry.example for entry in found):
        text.append("The examples assume `import expt`, `import numpy as np` and `import torch`.")
    text.append(paragraph(", ".join(f"[`{e.name.removeprefix(f'{module}.')}`](#{anchor(e.name)})" for e in found)))
    for entry in found:
        text += _blocks_of(entry, f"## `{entry.name}`", entry.name)
        for member in entry.members():
            short = ".".join(member.name.split(".")[-2:])
            text += _blocks_of(member, f"### `{short}`", short)
    return text

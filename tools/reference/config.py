"""The page of the config keys. A key's meaning is its target's entry under `Args`, or else its comment in conf/."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from expt.config.compose import BUILT_IN, ROOT_CONFIG
from expt.engine.settings import Settings
from tools.reference.api import Entry, entries, link
from tools.reference.text import anchor, bullet, paragraph, sentence

_GROUPS = {
    "data": "What the run trains on. A data option also chooses a model, a task and transforms that suit it.",
    "data/transforms": "The steps that each sample goes through. A step's arguments are keys too, such as "
    "`data.transforms.train.jitter.sigma`. Follow its link for their meanings.",
    "model": "The network. It gets `num_classes` and `in_channels` from the data, unless you add them.",
    "task": "The loss and the scores.",
    "optim": "The optimizer. Any other argument of torch's class can be added, as in `optim.betas=[0.9,0.95]`.",
    "sched": "The learning rate over the run.",
    "ckpt": "Checkpoints, resuming and pretrained weights.",
    "dist": "Devices, ranks and clusters.",
    "log": "What is logged, and where.",
    "callbacks": "Objects that watch the run. Choose several as `callbacks=[a,b]`.",
    "experiment": "Whole recipes, which choose options and set keys of the other groups.",
    "hydra/sweeper": "Searches with Optuna, for use with `-m`.",
    "hydra/sweeper/sampler": "How a search draws its trials. The keys are the arguments of Optuna's class.",
}
_NOT_FOR_USERS = ("hydra/help", "hydra/hydra_logging")
_INTRODUCTION = [
    "`GROUP=OPTION` chooses a file of `conf/`, and `KEY=VALUE` sets one key, as in "
    "`python -m expt.run data=modelnet optim.lr=0.01`. This page gives each key with its default and its meaning.",
    "A `+` before a key [is rarely needed](../configuration.md). Python's None is `null` in a config.",
    "A default such as "
    "`${oc.select:data.window,64.0}` follows another key, here `data.window`, and takes the value after the comma if "
    "there is no such key. `${oc.env:NAME}` reads an environment variable.",
]


@dataclasses.dataclass
class Key:
    value: Any
    comment: str = ""


@dataclasses.dataclass
class Option:
    """One YAML file. Its keys have their whole dotted names."""

    about: str
    parents: list[str]  # the options of its own group that it starts from
    chosen: dict[str, Any]  # of other groups
    keys: dict[str, Key]


def _is_step(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("_target_")).startswith("expt.transforms.")


def _keys(node: Any, values: dict[str, Any], lines: list[str], prefix: str) -> Iterator[tuple[str, Key]]:
    for name, inner in node.value:
        if (value := values[name.value]) and isinstance(value, dict) and not _is_step(value):
            yield from _keys(inner, value, lines, f"{prefix}{name.value}.")
        elif name.value != "defaults":
            yield prefix + name.value, Key(value, lines[name.start_mark.line].partition("  # ")[2])


def _whole(group: str, other: str) -> str:
    """The name of a group that a file of `group` chooses from."""
    return other.lstrip("/") if other.startswith("/") or not group else f"{group}/{other}"


@functools.cache
def _option(group: str, name: str) -> Option:
    text = (BUILT_IN / group / f"{name}.yaml").read_text(encoding="utf-8")
    lines, values = text.splitlines(), yaml.safe_load(text)
    header = [line[2:] for line in itertools.takewhile(lambda line: line.startswith("# "), lines)]
    prefix = "" if not group or "@package _global_" in header else f"{group.replace('/', '.')}."
    defaults = values.get("defaults", [])
    return Option(
        about=" ".join(line for line in header if not line.startswith("@package")),
        parents=[each.partition("@")[0] for each in defaults if isinstance(each, str) and each != "_self_"],
        chosen={
            _whole(group, key.removeprefix("override ")): value
            for each in defaults
            if isinstance(each, dict)
            for key, value in each.items()
        },
        keys=dict(_keys(yaml.compose(text), values, lines, prefix)),
    )


def _inherited(group: str, name: str) -> dict[str, Key]:
    """An option's own keys and its parents'. A key without a comment keeps its parent's."""
    option, keys = _option(group, name), {}
    for each in [*(_inherited(group, parent) for parent in option.parents), option.keys]:
        keys |= {k: Key(key.value, key.comment or keys.get(k, key).comment) for k, key in each.items()}
    return keys


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {_flow(each)}' for name, each in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _step(step: dict[str, Any]) -> str:
    arguments = [
        f"`{name}` as ({_step(value)})" if _is_step(value) else f"`{name}={_flow(value)}`"
        for name, value in step.items()
        if name != "_target_"
    ]
    return link(step["_target_"]) + (f" with {', '.join(arguments)}" if arguments else "")


def _targets(keys: dict[str, Key]) -> dict[str, Entry]:
    """What documents the keys of each section."""
    found = {"engine": Entry("Settings", Settings), "optim.groups": entries()["expt.ParamGroups"]}
    found |= {"data.transforms": entries()["expt.Transforms"], "ckpt": entries()["expt.Checkpoints"]}
    return found | {
        name.removesuffix("._target_"): entries()[key.value]
        for name, key in keys.items()
        if name.endswith("._target_") and key.value in entries()
    }


def _in_yaml_words(text: str) -> str:
    words = {"None": "`null`", "True": "`true`", "False": "`false`"}
    return re.sub(r"`[^`]*`|\b(?:None|True|False)\b", lambda found: words.get(found[0], found[0]), text)


def _line(name: str, key: Key, targets: dict[str, Entry]) -> str:
    if _is_step(key.value):
        return bullet(f"`{name}`: {_step(key.value)}. {sentence(key.comment)}")
    section, _, last = name.rpartition(".")
    meaning = targets[section].described("param").get(last) if section in targets else None
    shown = link(key.value) if last == "_target_" else f"`{_flow(key.value)}`"
    value = "(required)" if key.value == "???" else f"= {shown}"
    text = _in_yaml_words(meaning) if meaning else sentence(key.comment)
    return bullet(f"`{name}` {value}{': ' + text if text else ''}")


def _option_blocks(group: str, name: str) -> Iterator[str]:
    option, keys, section = _option(group, name), _inherited(group, name), group.replace("/", ".")
    targets = {} if group == "experiment" else _targets(keys)
    built = [key.value for key_name, key in option.keys.items() if key_name == f"{section}._target_"]
    shown = dict(keys if built else option.keys)
    shown.pop(f"{section}._target_", None)
    notes = [option.about, *(f"It builds {link(target)}." for target in built)]
    notes += [f"It starts from [`{group}={each}`](#{anchor(group + each)})." for each in option.parents]
    if option.chosen:
        notes.append(f"It chooses {', '.join(f'`{key}={value}`' for key, value in option.chosen.items())}.")
    yield f"### `{group}={name}`"
    yield paragraph(" ".join(notes)) or ("" if shown else "It sets no key.")
    yield "\n".join(_line(key, keys.get(key, each), targets) for key, each in shown.items())


@functools.cache
def _groups() -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {group: [] for group in _GROUPS}
    for group, name in sorted(
        (p.parent.relative_to(BUILT_IN).as_posix(), p.stem) for p in BUILT_IN.glob("*/**/*.yaml")
    ):
        if group not in _NOT_FOR_USERS:
            groups.setdefault(group, []).append(name)
    return groups


def _root_blocks(root: Option) -> Iterator[str]:
    sections = {
        "": ("The run", ""),
        "engine": ("The engine", "From Python, these are the further keyword arguments of `expt.Engine`."),
        "optim": (
            "Parameter groups",
            "These go with every option of `optim`. An entry of `optim.extra` takes its "
            f"optimizer's own arguments, and the settings of {link('expt.ExtraOptim')}.",
        ),
        "sweep": ("Sweeps", "These apply with `-m`, and are no part of any run."),
    }
    lines: dict[str, list[str]] = {}
    for name, key in root.keys.items():
        if (section := name.partition(".")[0] if "." in name else "") != "hydra":
            lines.setdefault(section, []).append(_line(name, key, _targets({})))
    for section, found in lines.items():
        title, about = sections.get(section, (section, ""))
        yield from [f"## {title}", paragraph(about), "\n".join(found)]


def blocks() -> list[str]:
    root = _option("", ROOT_CONFIG)
    text = ["# Config keys", *map(paragraph, _INTRODUCTION)]
    text.append(paragraph("Groups: " + ", ".join(f"[`{group}`](#group-{anchor(group)})" for group in _groups())))
    text += _root_blocks(root)
    for group, names in _groups().items():
        default = f" Unless another option chooses one, it is `{root.chosen[group]}`." if root.chosen.get(group) else ""
        text += [f"## Group `{group}`", paragraph(_GROUPS.get(group, "") + default)]
        text.append(paragraph("Options: " + ", ".join(f"[`{name}`](#{anchor(group + name)})" for name in names)))
        for name in names:
            text += _option_blocks(group, name)
    return text

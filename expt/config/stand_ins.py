"""Converts between a config with its secrets, which is built, and the one with stand-ins, which is stored."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override
from omegaconf import OmegaConf

from expt._base.masking import STAND_IN, hidden, is_distinctive, secret_variables, stand_in_for, with_texts
from expt._base.trees import dotted_texts
from expt.errors import ConfigError


def stand_ins_between(real: Any, shown: Any) -> dict[str, str]:
    """Map each text of a config to the text in its place in another form of that config, if that has a stand-in."""
    others = dict(dotted_texts(shown))
    return {text: others[key] for key, text in dotted_texts(real) if STAND_IN.search(others.get(key, ""))}


def trace_variables(real: Any, resolve: Callable[[], Any]) -> dict[str, str]:
    """Find the texts of a resolved config that came from secret variables, by resolving it again with stand-ins."""
    texts = [text for _, text in dotted_texts(real)]
    used = [name for name, value in secret_variables().items() if any(value in text for text in texts)]
    if not used:
        return {}
    with env_override({name: stand_in_for(name) for name in used}):
        return stand_ins_between(real, resolve())


def find_variables(stored: Any) -> dict[str, str]:
    """Find the texts of a stored config that hold the present value of a secret variable, and their stand-ins."""
    found: dict[str, str] = {}
    for name, value in secret_variables().items():
        for _, text in dotted_texts(stored):
            if value in text and is_distinctive(value):
                found[text] = found.get(text, text).replace(value, stand_in_for(name))
    return found


def refuse_stand_ins(config: Any) -> None:
    """Refuse a command or a file that was copied from what expt has shown or stored."""
    for key, text in dotted_texts(config):
        if found := STAND_IN.search(text):
            raise ConfigError(f"{key} has {found[0]}, which expt shows in place of a secret. Put the secret there.")


@contextlib.contextmanager
def hidden_from_hydra(prints_config: bool) -> Iterator[None]:
    """Keep secrets out of the `multirun.yaml` that Hydra saves within a block, and out of a config that it prints."""
    to_yaml, save = OmegaConf.to_yaml, OmegaConf.save

    def shown(config: Any, resolve: bool = False) -> Any:
        if OmegaConf.is_config(config):
            config = OmegaConf.to_container(config, resolve=resolve, enum_to_str=True)
        return hidden(config)

    def print_hidden(config: Any, *, resolve: bool = False, **options: Any) -> str:
        return to_yaml(shown(config, resolve), **options)

    def save_hidden(config: Any, f: Any, resolve: bool = False) -> None:
        save(shown(config) if isinstance(f, Path) and f.name == "multirun.yaml" else config, f, resolve)

    functions: dict[str, Any] = {"save": save_hidden, "to_yaml": print_hidden if prints_config else to_yaml}
    with contextlib.ExitStack() as undo:
        for name, function in functions.items():
            undo.callback(setattr, OmegaConf, name, vars(OmegaConf)[name])
            setattr(OmegaConf, name, staticmethod(function))
        yield


def filled(node: Any, key: str = "") -> Any:
    """A stored run's config, or its part at `key`, with the secrets from the environment in place of the stand-ins."""

    def value_of(key: str, found: re.Match[str]) -> str:
        own = "EXPT_SECRET_" + re.sub(r"[^A-Z0-9]", "_", key.upper())
        if value := os.environ.get(own) or os.environ.get(found[1] or own):
            return value
        remedy = f"Set the environment variable {found[1] or own} to it."
        if not found[1] and key.startswith(("data.", "model.", "task.")):
            remedy += f" evaluate, probe and rerun also take the override {key}=..."
        raise ConfigError(f"{key} needs a secret, which the run has not stored. {remedy}")

    return with_texts(lambda key, text: STAND_IN.sub(lambda found: value_of(key, found), text), node, key)

"""A checkpoint of an expt run, and the objects that can be rebuilt from it."""

import contextlib
import copy
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from expt.ckpt.files import FORMAT
from expt.ckpt.locating import checkpoint_path
from expt.ckpt.store import BEST, LAST
from expt.config.build import build, wanted_from_data
from expt.config.check import check_targets
from expt.config.stored import Overrides
from expt.config.targets import import_from, target_nodes
from expt.config.trust import foreign_targets, is_own, refusal
from expt.constraints import check_value
from expt.data.splits import Transforms
from expt.engine.state import load_model as load_state
from expt.errors import ConfigError, DataError
from expt.paths import short_path
from expt.runs.records import check_format
from expt.weights.entries import monitors_ema
from expt.weights.files import read_file

Weights = Literal["auto", "raw", "ema"]
_KINDS = {"config": dict, "model": dict, "class_names": list, "step": int, "inputs": dict, "scored_with": dict}


@contextlib.contextmanager
def own_random_state(device: torch.device | None = None) -> Iterator[None]:
    """The caller's generators are afterwards as they were, that of `device` too."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


def _read(run: str | Path) -> tuple[Path, dict[str, Any]]:
    path = checkpoint_path(run, (BEST, LAST))
    if not path.is_file():
        cause = "holds no checkpoint" if Path(run).expanduser().is_dir() else "does not exist"
        raise ConfigError(f"{run} {cause}. Give a run folder, such as outputs/latest, or a checkpoint file.")
    content = read_file(path)
    checkpoint = content if isinstance(content, dict) else {}
    check_format(checkpoint.get("format", FORMAT), path, FORMAT)
    if wrong := [name for name, kind in _KINDS.items() if not isinstance(checkpoint.get(name), kind)]:
        raise DataError(
            f"{path} is not a checkpoint of an expt run: it has no {wrong[0]!r}. To use other weights, give them to a "
            "run with ckpt.init.path, or to expt.load_weights."
        )
    config = checkpoint["config"]
    if not all(isinstance(config.get(name), dict) and "_target_" in config[name] for name in ("data", "model", "task")):
        raise ConfigError(
            f"{path} has no config to rebuild its model from, as with a run of expt.Engine. Build the model "
            "yourself, and call expt.load_weights(model, RUN)."
        )
    return path, checkpoint


class StoredRun:
    """`run` is a checkpoint, or a run folder, of which the best checkpoint is taken."""

    def __init__(self, run: str | Path, trust: bool, weights: Weights, overrides: Overrides | None = None) -> None:
        check_value("weights", weights, Weights)
        self.path, self.checkpoint = _read(run)
        self.class_names = [str(name) for name in self.checkpoint["class_names"]]
        self.weights = ("ema" if monitors_ema(self.checkpoint) else "raw") if weights == "auto" else weights
        if self.weights == "ema" and "ema" not in self.checkpoint:
            raise ConfigError(f"{self.path} has no averaged weights: its run had no engine.ema. Use the raw ones.")
        stored = self.checkpoint["config"]
        is_at_home = is_own(stored)
        self._suspects = [] if trust or is_at_home else list(foreign_targets(stored))
        if not is_at_home:
            _forget_other_machine(stored)
        stored["data"] |= _settled(stored["data"], self.checkpoint.get("data_settings", {}))
        self.config = (overrides or Overrides()).applied_to(stored)

    def __str__(self) -> str:
        return f"{short_path(self.path)} (step {self.checkpoint['step']}, {self.weights} weights)"

    def vet(self, nodes: dict[str, Any]) -> None:
        """Nothing of the config may be imported or built before it has passed here. `nodes` are by their keys."""
        foreign = [found for key, node in nodes.items() for found in foreign_targets(node, key)]
        if refused := [found for found in foreign if found in self._suspects]:
            raise refusal(self.path, refused)
        if foreign:
            import_from(Path.cwd())
        for key, node in nodes.items():
            check_targets(node, key, self.config)

    def build(self, key: str, node: Any) -> Any:
        self.vet({key: node})
        return build(node, key)

    def pipelines(self, *splits: str) -> dict[str, Any]:
        """The config of these transforms alone."""
        stored = self.config["data"].get("transforms") or {}
        wanted = {*splits, *(["val"] if "test" in splits and stored.get("test") is None else [])}
        return {split: steps for split, steps in stored.items() if split in wanted}

    def transforms(self, *splits: str) -> Transforms:
        return Transforms(**self.build("data.transforms", self.pipelines(*splits)))

    def model(self) -> nn.Module:
        """On the CPU, in evaluation mode."""
        self.vet({"model": (node := self.config["model"])})
        known = {"num_classes": len(self.class_names), "in_channels": self.checkpoint["inputs"].get("in_channels")}
        with own_random_state():
            model = build(node | {name: int(known[name]) for name in wanted_from_data(node) if known[name]}, "model")
        if not isinstance(model, nn.Module):
            raise ConfigError(f"The model of {self.path} is a {type(model).__name__}, not a torch.nn.Module.")
        state = copy.copy(self.checkpoint["model"])  # the average has only its tensors
        state.update(self.checkpoint["ema"]["model"] if self.weights == "ema" else {})
        load_state(model, {"model": state}, "Use the model's code and config as they were when it was trained.")
        return model.eval()


def _settled(data: dict[str, Any], settings: dict[str, Any]) -> dict[str, list[str]]:
    """What the data's `auto` turned out to be. It lies outside the config that was vetted, so it can only be words."""
    return {name: list(map(str, words)) for name, words in settings.items() if data.get(name) == "auto"}


def _forget_other_machine(config: dict[str, Any]) -> None:
    """Someone else's config does not say where this machine keeps standard data sets, or what it downloads."""
    for _, node in target_nodes(config["data"]):
        if str(node["_target_"]).startswith("expt.data."):
            for name in ("root", "url", "sha256"):
                node.pop(name, None)


def load_model(run: str | Path, *, weights: Weights = "auto", trust: bool = False) -> nn.Module:
    """The model of a run folder or a checkpoint, with its weights, on the CPU and in evaluation mode."""
    return StoredRun(run, trust, weights).model()

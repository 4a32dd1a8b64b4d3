"""Loading weights into a model and freezing parts of it, for `ckpt.init` and from Python."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from expt._base.files import short_path
from expt._base.patterns import matches, select
from expt._base.terminal import console, is_interactive
from expt._base.timeline import Timeline
from expt.ckpt.frozen import LEFT_OUT, completed
from expt.ckpt.initial import InitialWeights, as_list
from expt.ckpt.pretrained.entries import finished_epochs, stored_epoch, stored_metrics
from expt.ckpt.pretrained.files import download, read_weights
from expt.ckpt.pretrained.optimizer_state import States, check_kind, give_states, optimizer_states
from expt.ckpt.pretrained.plan import Planner
from expt.ckpt.pretrained.report import WeightsReport
from expt.dist.collectives import from_rank_zero
from expt.errors import ConfigError, suggest
from expt.log.messages import FILE_ONLY, messages_to_console

log = logging.getLogger(__name__)


def _stay_in_eval(norm: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(norm, False)


def release_statistics(module: nn.Module) -> None:
    """Let a norm that `freeze` has kept in evaluation mode train again."""
    if getattr(vars(module).get("train"), "func", None) is _stay_in_eval:
        del vars(module)["train"]
        module.train()


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Freeze the parameters that match, and return their names. A norm whose statistics match keeps those too."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = select(parameters, patterns, "ckpt.init.freeze")
    for name in frozen:
        parameters[name].requires_grad_(False)
    for name, module in model.named_modules():
        has_statistics = getattr(module, "track_running_stats", False)
        if has_statistics and any(matches(f"{name}.running_mean", pattern) for pattern in patterns):
            vars(module)["train"] = functools.partial(_stay_in_eval, module)  # survives copying, unlike a closure
            module.eval()
    return frozen


@dataclass
class Loaded:
    report: WeightsReport
    optimizer_states: States  # empty unless asked for
    finished_epochs: int  # 0 unless asked for


def _read_source(settings: InitialWeights) -> tuple[str, Any]:
    """How to call the source, and its content."""
    file = settings.file
    if file is None:
        return str(settings.path), read_weights(download(str(settings.path)))
    if not file.is_file():
        raise ConfigError(f"{file} does not exist. Give a weights file, a run folder or hf://owner/name.")
    return str(short_path(file)), read_weights(file)


def _epochs_to_skip(settings: InitialWeights, content: Any, source: str) -> int:
    if not isinstance(settings.epoch, bool):
        return settings.epoch
    epochs = finished_epochs(content) if settings.epoch else 0
    if epochs is None:
        raise ConfigError(f"{source} does not tell its epoch. Set ckpt.init.epoch to the number of finished epochs.")
    return epochs


def _load_into(
    model: nn.Module, settings: InitialWeights, source: str, content: Any, optimizer: torch.optim.Optimizer | None
) -> Loaded:
    """Load the weights, without freezing any. The stored optimizer state must be of `optimizer`'s kind."""
    plan = Planner(model, settings, source).plan(content := completed(content, model))
    report = plan.report
    parameters = dict(model.named_parameters(remove_duplicate=False))
    report.frozen = select(parameters, as_list(settings.freeze), "ckpt.init.freeze")
    report.epoch, report.metrics = stored_epoch(content), stored_metrics(content, {*plan.values, *report.unexpected})
    states = {}
    if settings.optimizer and optimizer is not None:
        states = optimizer_states(content, model, plan)
        check_kind(optimizer, states)
    loaded = Loaded(report, states, _epochs_to_skip(settings, content, source))
    _write(model, plan.values)
    return loaded


def _write(model: nn.Module, values: dict[str, Any]) -> None:
    state = model.state_dict()  # kept for the layers' versions, which it carries as an attribute
    # Checked tensors cannot fail to load, but a module's own set_extra_state can.
    before = copy.deepcopy(state) if any(key.endswith("_extra_state") for key in values) else None
    state.clear()
    state.update(values)
    try:
        model.load_state_dict(state, strict=False)
    except Exception:
        if before is not None:
            model.load_state_dict(before)
        raise


def _show_report(report: WeightsReport) -> None:
    log.info("%s", report, extra=FILE_ONLY if is_interactive() else None)
    if is_interactive() and log.isEnabledFor(logging.INFO):
        console.print(report, soft_wrap=True)
    for warning in report.warnings:
        log.warning("%s", warning)


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(inner) if (inner := dict(model.named_children()).get("_orig_mod")) is not None else model


def load_weights(
    model: nn.Module,
    source: str | Path | Mapping[str, Any],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    verbose: bool = True,
    **settings: Any,
) -> WeightsReport:
    """Load pretrained weights into a model, and print a report of what fitted.

    After an error, the model and the optimizer are as they were.

    Args:
        model: The network that receives the weights.
        source: A run folder, a torch or safetensors file, `hf://owner/name`, or a dict of tensors.
        optimizer: Receives the file's optimizer state.
        verbose: Whether to print the report. Warnings are printed either way.
        **settings: Any of `entry`, `submodule`, `into`, `rule_sets`, `rules`, `heads`, `input_layer`, `strict` and
            `freeze`, as `InitialWeights` describes them.

    Returns:
        What was loaded, renamed, missing and left out.

    Raises:
        ConfigError: A setting is not valid, the source does not exist, or the weights do not fit the model.
        DataError: The file cannot be read as weights, or holds values that cannot be used.

    Example:
        model = expt.models.ResNet(num_classes=10)
        report = expt.load_weights(model, "hf://timm/resnet18.a1_in1k", freeze="layer1")
        print(report.share, report.mismatched)
    """
    known = {field.name for field in dataclasses.fields(InitialWeights)} - {"path", "epoch"}
    if name := min(settings.keys() - known, default=None):
        raise ConfigError(f"load_weights takes no {name!r}. {suggest(name, known)}")
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ConfigError("optimizer must be the torch optimizer that is to receive the file's state.")
    path = None if isinstance(source, Mapping) else str(source)
    chosen, model = InitialWeights(path, optimizer=optimizer is not None, **settings), _unwrapped(model)
    name, content = ("the given dict", source) if path is None else _read_source(chosen)
    loaded = _load_into(model, chosen, name, content, optimizer)
    if optimizer is not None:
        give_states(optimizer, model, loaded.optimizer_states)
    freeze(model, as_list(chosen.freeze))
    with messages_to_console("info" if verbose else "warning"):
        _show_report(loaded.report)
    return loaded.report


def load_initial(
    model: nn.Module, settings: InitialWeights, optimizer: torch.optim.Optimizer, timeline: Timeline
) -> Loaded:
    """Apply `ckpt.init` at the start of a run, on every rank, before the model is spread over them."""
    loaded = _load_into(model, settings, *from_rank_zero(lambda: _read_source(settings)), optimizer)
    if loaded.finished_epochs * timeline.steps_per_epoch >= timeline.total_steps:
        raise ConfigError(
            f"ckpt.init.epoch puts the start after epoch {loaded.finished_epochs}, but the run ends with epoch "
            f"{timeline.epochs}. Raise engine.epochs."
        )
    return loaded


def with_base(checkpoint: dict[str, Any], model: nn.Module, settings: InitialWeights) -> dict[str, Any]:
    """A checkpoint with the frozen weights that it leaves out. `model` is newly built; `settings` are its run's."""
    if LEFT_OUT in checkpoint and settings.path is not None:
        _load_into(model, dataclasses.replace(settings, optimizer=False, epoch=False), *_read_source(settings), None)
    whole: dict[str, Any] = completed(checkpoint, model)
    return whole


def show_initial(settings: InitialWeights, loaded: Loaded | None) -> None:
    if loaded is not None:
        _show_report(loaded.report)
        if loaded.optimizer_states:
            log.info("The optimizer goes on with the file's state for %d tensors.", len(loaded.optimizer_states))
        if loaded.finished_epochs:
            log.info("Counting %d epochs as done, the run begins with the next.", loaded.finished_epochs)
    elif settings.path is None:
        defaults = dataclasses.asdict(InitialWeights(freeze=settings.freeze))
        if idle := [name for name, value in dataclasses.asdict(settings).items() if value and value != defaults[name]]:
            log.warning("ckpt.init.%s has no effect without ckpt.init.path.", idle[0])

"""What a run is made of, checked as a whole."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from expt._base.timeline import Timeline, count_chunks
from expt.ckpt.initial import as_list
from expt.ckpt.pretrained.loading import freeze
from expt.ckpt.settings import Checkpoints
from expt.data.loader import Loader
from expt.data.splits import Splits, Transforms, is_stream, length_of
from expt.dist.collectives import all_gather_objects
from expt.dist.environment import world_size
from expt.dist.settings import Dist
from expt.engine.backend import check_can_compile
from expt.engine.callbacks import HOOKS, EarlyStopping
from expt.engine.optimizers import OptimizerFactory, needs_closure, try_optimizer
from expt.engine.param_groups import ParamGroups
from expt.engine.settings import Settings
from expt.errors import ConfigError, DataError, suggest
from expt.log.settings import Log
from expt.runs.describe import describe
from expt.sched import Cosine, Schedule
from expt.tasks.classification import Classification
from expt.tasks.monitor import Monitor
from expt.tasks.protocols import Task


@dataclass
class Components:
    """All but the model and the data, so that it can be checked before those load."""

    settings: Settings = field(default_factory=Settings)
    transforms: Transforms = field(default_factory=Transforms)
    task: Task = field(default_factory=Classification)
    optim: OptimizerFactory = field(
        default_factory=lambda: functools.partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.05)
    )
    groups: ParamGroups = field(default_factory=ParamGroups)
    sched: Schedule = field(default_factory=Cosine)
    dist: Dist = field(default_factory=Dist)
    ckpt: Checkpoints = field(default_factory=Checkpoints)
    log: Log = field(default_factory=Log)
    callbacks: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._check_kinds()
        for name, callback in self.callbacks.items():
            _check_callback(name, callback)
        self.monitor = Monitor.find(self.ckpt.monitor, self.task, has_ema=self.settings.ema is not None)
        self.device = self.dist.pick_device()
        optimizer = try_optimizer(self.optim)
        self.create_graph = self.settings.create_graph or bool(getattr(optimizer, "is_second_order", False))
        self.needs_closure = needs_closure(optimizer)
        self.has_weight_decay = "weight_decay" in optimizer.param_groups[0]
        self.is_fp32_only = self.create_graph or self.needs_closure
        if self.settings.precision == "fp16" and self.is_fp32_only:
            raise ConfigError(
                "This optimizer cannot work with fp16's loss scaling. Set engine.precision to bf16 or fp32."
            )
        self.check_for_ranks(world_size())
        if self.settings.compile:
            if self.create_graph:
                raise ConfigError("torch.compile gives no gradients of gradients. Set engine.compile=false.")
            check_can_compile(self.device)

    def check_for_ranks(self, ranks: int) -> None:
        if ranks > 1 and self.create_graph:
            raise ConfigError("Gradients lose their graph when ranks add them up. Run this optimizer in one process.")
        if ranks > 1 and self.needs_closure and self.dist.strategy == "fsdp":
            raise ConfigError("This optimizer needs whole parameters. Set dist.strategy=ddp.")

    def as_config(self) -> dict[str, Any]:
        """For a run made from Python, whose id is hashed from this."""
        config = {name: describe(getattr(self, name)) for name in ("task", "sched", "dist", "ckpt", "log", "callbacks")}
        self.ckpt.resolve_paths(config["ckpt"])
        return {
            "data": {"transforms": describe(self.transforms.pipelines)},
            "optim": describe(self.optim) | {"groups": describe(asdict(self.groups))},
            "engine": describe(asdict(self.settings)),
            **config,
        }

    def _check_kinds(self) -> None:
        kinds = {"transforms": Transforms, "groups": ParamGroups, "dist": Dist, "ckpt": Checkpoints, "log": Log}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise ConfigError(
                    f"{name} must be an expt.{kind.__name__}, not a {type(getattr(self, name)).__name__}."
                )
        calls = {
            "task": "task(model, batch)",
            "sched": "sched(peak, step, timeline)",
            "optim": "optim(parameter_groups)",
        }
        for name, call in calls.items():
            if not callable(getattr(self, name)):
                raise ConfigError(
                    f"{name} is called as {call}, which a {type(getattr(self, name)).__name__} cannot be."
                )
        if isinstance(self.task, nn.Module) and any(p.requires_grad for p in self.task.parameters()):
            raise ConfigError("The task has trainable parameters, but only the model's are trained. Move them there.")


def _check_callback(name: str, callback: Any) -> None:
    hooks = [method for method in dir(callback) if method.startswith("on_") and callable(getattr(callback, method))]
    if not hooks:
        raise ConfigError(f"callbacks.{name} is not a callback: it needs one of the methods {', '.join(HOOKS)}.")
    for hook in set(hooks) - set(HOOKS):
        raise ConfigError(f"callbacks.{name} has a method {hook}, which would never be called. {suggest(hook, HOOKS)}")


class Experiment:
    """The model, the data and the components of one run. All ranks must make it."""

    def __init__(self, model: nn.Module, data: Splits, components: Components, seed: int) -> None:
        self.model, self.data, self.components, self.seed = model, data, components, seed
        self.settings = components.settings
        self.timeline = _plan_timeline(data, self.settings)
        stops_early = any(isinstance(callback, EarlyStopping) for callback in components.callbacks.values())
        if (stops_early or hasattr(components.sched, "observe")) and "val" not in data.datasets:
            raise ConfigError(
                "Early stopping and the plateau schedule need a val split, which this data does not have."
            )

    def freeze(self) -> None:
        freeze(self.model, as_list(self.components.ckpt.init.freeze))

    def loader(self) -> Loader:
        components, settings = self.components, self.settings
        options = settings.workers, components.device, components.dist.timeout
        return Loader(self.data, components.transforms, settings.batching, self.seed, *options)

    def stateful(self) -> dict[str, Any]:
        """What a checkpoint may hold beside the train module, by its keys there."""
        train = self.data.datasets["train"]
        callbacks = {f"callbacks.{name}": callback for name, callback in self.components.callbacks.items()}
        return {"stream": train if is_stream(train) else None, **callbacks}


def _plan_timeline(data: Splits, settings: Settings) -> Timeline:
    """A stream without a length is one epoch, as long as the run."""
    sizes = all_gather_objects({split: length_of(each) for split, each in data.datasets.items()})
    for split, dataset in data.datasets.items():
        if not is_stream(dataset) and len({each.get(split) for each in sizes}) > 1:
            raise DataError(
                f"The {split} split has other sizes on other ranks: {[each.get(split) for each in sizes]}. "
                "Give every rank the whole data set; expt shares it out."
            )
    lengths = [each["train"] for each in sizes]
    samples = lengths[0] if len(set(lengths)) == 1 else sum(filter(None, lengths))  # of a stream that splits itself
    if samples is None and settings.max_steps is None:
        raise ConfigError("The train split is a stream without a length, so it has no epochs. Set engine.max_steps.")
    samples = samples or (settings.max_steps or 0) * settings.batch_size
    steps = settings.max_steps or (settings.epochs or 0) * count_chunks(samples, settings.batch_size)
    return Timeline(samples, settings.batch_size, steps)

"""How a model is spread over the ranks.

What is wrapped is the task's whole pass, not the model. So a task sees the bare model on any number of ranks, and
may call its methods, or call it twice.
"""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as c10d
from torch import Tensor, nn

from expt._base.compat import ddp_synced_all
from expt._base.transfers import scalar_on
from expt._base.trees import walk
from expt.dist.collectives import SumOverRanks, all_mean, all_reduce_max, all_sum, broadcast_tensors, is_sharded
from expt.dist.environment import world_size
from expt.dist.settings import Dist
from expt.errors import ConfigError, suggest

WithLoss = TypeVar("WithLoss")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class _CpuSyncBatchNorm(nn.BatchNorm1d):
    """SyncBatchNorm for a CPU, with any number of axes. torch's needs a GPU, and DDP refuses its subclasses too."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return torch.as_tensor(super().forward(input.flatten(2) if input.ndim > 3 else input)).reshape_as(input)
        rows = input.movedim(1, -1).reshape(-1, self.num_features).double()
        own = torch.stack([rows.new_full(rows.shape[1:], len(rows)), rows.sum(0), rows.square().sum(0)])
        sums: Tensor = SumOverRanks.apply(own)  # type: ignore[no-untyped-call]
        count, mean = sums[0], sums[1] / sums[0]
        variance = (sums[2] / count - mean.square()).clamp(min=0)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach().to(self.running_mean), share)
            self.running_var.lerp_((variance * count / (count - 1)).detach().to(self.running_var), share)
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shape = -1, *(1,) * (input.ndim - 2)
        return torch.addcmul(shift.float().view(shape), input.float(), scale.float().view(shape)).to(input.dtype)


class _Pass(nn.Module):
    """Shows its wrapper only the loss, whose backward pass then syncs the gradients."""

    def __init__(self, model: nn.Module, task: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


def _through(wrapper: nn.Module, function: Callable[..., WithLoss], *arguments: Any) -> WithLoss:
    outputs: list[Any] = []

    def compute_loss() -> Any:
        outputs.append(function(*arguments))
        return outputs[0].loss

    loss = wrapper(compute_loss)
    outputs[0].loss = loss
    output: WithLoss = outputs[0]
    return output


class Strategy:
    """How one process trains. Where a subclass's pass communicates, all ranks must make equally many, in lockstep.

    `task` is the module that holds the task's own parameters, if it has any.
    """

    trains_in_lockstep = is_sharded = False

    def __init__(self, model: nn.Module, device: torch.device, task: nn.Module | None = None) -> None:
        self._trained, self.device = _Pass(model, task).to(device), device

    @contextlib.contextmanager
    def phase(self, name: str, held: Sequence[Tensor]) -> Iterator[None]:
        """Within the block, no gradients are needed for the parameters `held`."""
        held = [parameter for parameter in held if parameter.requires_grad]
        for parameter in held:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in held:
                parameter.requires_grad_(True)

    def follow_freezing(self, has_stepped: bool) -> None:
        """Take up a change in which parameters need gradients."""

    def forward(self, function: Callable[..., WithLoss], *arguments: Any) -> WithLoss:
        return function(*arguments)

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """A context for the forward and backward pass of a micro-batch."""
        return contextlib.nullcontext()

    def sync_without_samples(self) -> None:
        """Take part in a step for which this rank has no samples."""

    def finish_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Average the gradients that no wrapper has, after the last backward pass."""

    def all_reduce(self, values: list[Tensor | float]) -> list[Tensor | float]:
        """The sum of each over the ranks."""
        if world_size() == 1:
            return values
        return list(all_sum(torch.stack([scalar_on(self.device, each) for each in values])))

    def sync_buffers(self) -> None:
        """Give all ranks the buffers of rank 0, which are the ones that are saved."""
        if world_size() > 1:
            broadcast_tensors(list(self._trained.buffers()))


def _average_in_rank_order(state: None, bucket: c10d.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Add in a fixed order. A ring rounds by the buckets' layout, which DDP changes after an attempt's first step."""
    gradients = bucket.buffer().div_(world_size())
    work: Any
    if gradients.is_sparse:
        work = c10d.all_reduce(gradients, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]
    gathered = [torch.empty_like(gradients) for _ in range(world_size())]
    work = c10d.all_gather(gathered, gradients, async_op=True)

    def add(done: torch.futures.Future[Any]) -> Tensor:
        done.value()  # raises if the gathering failed
        return functools.reduce(Tensor.add_, gathered)

    return work.get_future().then(add)  # type: ignore[no-any-return]


class DDP(Strategy):
    """Gives each rank a whole model. Each phase has its own wrapper, which syncs the parameters that train in it."""

    def __init__(
        self, model: nn.Module, device: torch.device, task: nn.Module | None, settings: Dist, deterministic: bool
    ) -> None:
        super().__init__(model, device, task)
        synced = nn.SyncBatchNorm, _CpuSyncBatchNorm
        self.trains_in_lockstep = any(isinstance(module, synced) for module in self._trained.modules())
        self._finds_unused = settings.find_unused_parameters
        self._adds_in_order = world_size() > 2 and (device.type == "cpu" or deterministic)
        self._ddp = self._wrap()
        self._of_phases: dict[str, nn.parallel.DistributedDataParallel] = {}

    def _wrap(self) -> nn.parallel.DistributedDataParallel:
        wrapper = nn.parallel.DistributedDataParallel
        if "forward_sync_buffers" in inspect.signature(wrapper).parameters:
            ddp = wrapper(self._trained, forward_sync_buffers=False, find_unused_parameters=self._finds_unused)
        else:  # an older torch, whose switch also leaves them unsynced at the start
            ddp = wrapper(self._trained, broadcast_buffers=False, find_unused_parameters=self._finds_unused)
            self.sync_buffers()
        if self._adds_in_order:
            ddp.register_comm_hook(None, _average_in_rank_order)
        return ddp

    @contextlib.contextmanager
    def phase(self, name: str, held: Sequence[Tensor]) -> Iterator[None]:
        with super().phase(name, held):
            if name not in self._of_phases:
                self._of_phases[name] = self._wrap()
            self._ddp = self._of_phases[name]
            yield

    def follow_freezing(self, has_stepped: bool) -> None:
        self._ddp, self._of_phases = self._wrap(), {}

    def forward(self, function: Callable[..., WithLoss], *arguments: Any) -> WithLoss:
        return _through(self._ddp, function, *arguments) if torch.is_grad_enabled() else function(*arguments)

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        with contextlib.nullcontext() if is_last else self._ddp.no_sync():
            yield
        # DDP would say so only in the next step, after this one had been applied with unsynced gradients.
        if is_last and not ddp_synced_all(self._ddp):
            named = self._trained.named_parameters()
            unused = [name.removeprefix("model.") for name, p in named if p.requires_grad and p.grad is None]
            raise ConfigError(
                f"Some parameters got no gradient in this step ({', '.join(unused[:8]) or 'in its last micro-batch'}). "
                "On several ranks that needs dist.find_unused_parameters=true; or freeze them."
            )

    def sync_without_samples(self) -> None:
        modules = self._trained.modules()
        sparse = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
        trained = [parameter for parameter in self._trained.parameters() if parameter.requires_grad]

        def nothing_of(parameter: Tensor) -> Tensor:
            if parameter in sparse:
                return nn.functional.embedding(parameter.new_zeros(0, dtype=torch.long), parameter, sparse=True).sum()
            return parameter.flatten()[:0].sum()

        # A parameter that no rank uses must stay without a gradient, but DDP needs one to set it off.
        touched = trained[:1] if self._finds_unused else trained
        self._ddp(lambda: torch.stack([nothing_of(parameter) for parameter in touched]).sum()).backward()


def _blocks(module: nn.Module, is_container: bool) -> Iterator[nn.Module]:
    """The members of the outermost lists and sequences: modules that are called, not reached into."""
    for child in module.children():
        if type(child) in _CONTAINERS:
            yield from _blocks(child, True)
        elif is_container:
            yield child


def _units(model: nn.Module, class_names: Sequence[str] | None) -> list[nn.Module]:
    """The modules to shard, inner ones first. What they leave, and what two of them share, is gathered as one."""
    if class_names is None:
        units = list(dict.fromkeys(_blocks(model, isinstance(model, _CONTAINERS))))
    else:
        known = {type(module).__name__ for module in model.modules()}
        for name in class_names:
            if name not in known:
                hint = suggest(name, known)
                raise ConfigError(f"dist.shard_classes names {name}, which the model has none of. {hint}")
        units = [module for module in model.modules() if type(module).__name__ in class_names][::-1]

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [unit for unit in units if uses(unit) and all(everywhere[p] == n for p, n in uses(unit).items())]


def _refuse_second_order(gradient: Tensor) -> None:
    if torch.is_grad_enabled():  # within a backward pass, only under create_graph
        raise ConfigError(
            "The task takes a gradient with create_graph, as a gradient penalty does, and FSDP would get its gradient "
            "wrong. Set dist.strategy=ddp."
        )


def _watch_gradients(output: Any) -> None:
    for each in walk(output):
        if isinstance(each, Tensor) and each.requires_grad:
            each.register_hook(_refuse_second_order)


class FSDP(Strategy):
    """Shards the model. Gradients are scattered after every micro-batch, as whole ones would take the saved memory.

    The task's parameters are few, and often have no axis, so each rank holds them whole.
    """

    trains_in_lockstep = is_sharded = True

    def __init__(self, model: nn.Module, device: torch.device, task: nn.Module | None, settings: Dist) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if name := next((name for name, parameter in model.named_parameters() if parameter.ndim == 0), None):
            raise ConfigError(f"dist.strategy=fsdp cannot shard {name}, which has no axis. Give it the shape (1,).")
        self._trained, self._pass, self.device = _Pass(model, task), _Pass(model), device
        for tensor in (*self._trained.parameters(), *self._trained.buffers()):
            broadcast_tensors([tensor])
        mesh = init_device_mesh(device.type, (world_size(),))
        self._called: list[int] = []
        for number, unit in enumerate((*_units(model, settings.shard_classes), self._pass)):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            unit.register_forward_pre_hook(lambda *_, number=number: self._called.append(number))
            unit.register_forward_hook(lambda module, inputs, output: _watch_gradients(output))

    @contextlib.contextmanager
    def phase(self, name: str, held: Sequence[Tensor]) -> Iterator[None]:
        """Drop the gradients of `held` afterwards, as FSDP settles at its first pass which parameters get any."""
        yield
        for parameter in held:
            parameter.grad = None

    def follow_freezing(self, has_stepped: bool) -> None:
        if has_stepped:
            raise ConfigError(
                "A callback has frozen or unfrozen parameters, but FSDP settles at its first pass which ones train. "
                "Set dist.strategy=ddp, or keep them trainable and set the `lr_scale` of their group to 0."
            )

    def finish_gradients(self, parameters: Sequence[Tensor]) -> None:
        if whole := [parameter for parameter in parameters if not is_sharded(parameter)]:
            for parameter, is_used in zip(whole, all_reduce_max([p.grad is not None for p in whole]), strict=True):
                if is_used:
                    parameter.grad = all_mean(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)

    def forward(self, function: Callable[..., WithLoss], *arguments: Any) -> WithLoss:
        self._called.clear()
        output = _through(self._pass, function, *arguments)
        order = hash(tuple(self._called)) % 2**31
        if all_reduce_max([order, -order]) != [order, -order]:  # they would have gathered each other's blocks
            raise ConfigError(
                "Under dist.strategy=fsdp all ranks must call the same blocks in the same order, and they did not. "
                "Set dist.shard_classes to modules that are always called, or use dist.strategy=ddp."
            )
        return output


def parallelize(
    model: nn.Module, task: nn.Module | None, device: torch.device, settings: Dist, deterministic: bool
) -> Strategy:
    """Choose the strategy, which moves `model` and `task` to their device."""
    if world_size() == 1:
        return Strategy(model, device, task)
    if settings.sync_batchnorm:  # the keys of the state dict stay as they are
        nn.SyncBatchNorm.convert_sync_batchnorm(both := _Pass(model, task))
        for module in both.modules():
            if device.type == "cpu" and type(module) is nn.SyncBatchNorm:
                module.__class__ = _CpuSyncBatchNorm  # type: ignore[assignment]
    if settings.strategy == "ddp":
        return DDP(model, device, task, settings, deterministic)
    return FSDP(model, device, None if task is None else task.to(device), settings)

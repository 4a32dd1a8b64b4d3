"""`log.profile_steps`. The profiler is put around the step's methods from outside, so the step knows nothing of it."""

import copy
import itertools
import logging
from contextlib import closing

import torch
from torch import nn

from expt._base.kernels import reference_kernels
from expt.data.batches import to_device
from expt.data.loader import Batch, Fetcher
from expt.data.order import Share
from expt.data.splits import is_stream
from expt.dist.environment import world_size
from expt.engine.backend import backend_settings, explaining_faults
from expt.engine.experiment import Experiment
from expt.engine.loop import Loop
from expt.engine.modules import trained_part
from expt.engine.train_module import TrainModule
from expt.log.profiler import WARM_UP_STEPS, Profiler, Stage
from expt.runs.folder import RunFolder
from expt.tasks.protocols import in_phase

log = logging.getLogger(__name__)
_SAMPLES = 2  # the fewest that BatchNorm can train on


def _profile_module(module: TrainModule, profiler: Profiler) -> None:
    def time(owner: object, method: str, stage: Stage, then: Stage = "optimizer") -> None:
        setattr(owner, method, profiler.timing(getattr(owner, method), stage, then))

    time(module, "train_step", "optimizer", then="callbacks")
    time(module, "forward", "forward")
    time(module, "backward", "backward")
    if world_size() > 1:
        for method in ("sync_without_samples", "finish_gradients", "all_reduce", "sync_buffers"):
            time(module.strategy, method, "communication")
        # What follows the last gradient is the wait for those of the other ranks.
        trained = [parameter for parameter in module.model.parameters() if parameter.requires_grad]
        hook = torch.autograd.graph.register_multi_grad_hook(trained, lambda _: profiler.enter("communication"))
        profiler.on_close(hook.remove)


def profile_loop(loop: Loop, flops: float | None) -> Profiler:
    components, steps_left = loop.experiment.components, loop.experiment.timeline.total_steps - loop.progress.step
    profiler = Profiler(components.log.profile_steps or 0, steps_left, components.device, loop.run.path, flops)
    _profile_module(loop.module, profiler)
    train = loop.train

    def train_and_report() -> None:
        train()
        profiler.report()  # if a callback has stopped the run within the profiled steps

    vars(loop).update(step=profiler.stepping(loop.step), train=train_and_report)
    return profiler


def profile_first_steps(experiment: Experiment, run: RunFolder) -> None:
    """Of a finished run. Nothing is recorded, and no callback is called."""
    settings, components = experiment.settings, experiment.components
    device, wanted = components.device, components.log.profile_steps or 0
    steps = min(experiment.timeline.total_steps, WARM_UP_STEPS + wanted)
    experiment.freeze()
    experiment.weigh_classes()
    with (
        backend_settings(device, settings),
        explaining_faults(run, settings),
        closing(Profiler(wanted, steps, device, run.path, flops_per_sample(experiment))) as profiler,
        closing(experiment.loader()) as loader,
        closing(TrainModule(experiment, None)) as module,
    ):
        batches = experiment.batches(loader, range(1, steps + 1))
        _profile_module(module, profiler)

        @profiler.stepping
        def take(step: int) -> Batch:
            module.train_step(batch := next(batches), step)
            return batch

        for step in range(1, steps + 1):
            take(step)


def flops_per_sample(experiment: Experiment) -> float | None:
    """The matrix products and convolutions of a forward and a backward pass, as plain PyTorch does them.

    The counter cannot see into expt's kernels, so copies of the model and the task run without those.
    """
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    data, components, train = experiment.data, experiment.components, experiment.data.datasets["train"]
    try:
        if is_stream(train):
            train = list(itertools.islice(copy.deepcopy(train), _SAMPLES))
        indices = range(min(_SAMPLES, len(train)))
        fetcher = Fetcher("train", "train", train, components.transforms, data.collate, 0, data.num_classes)
        [batch] = fetcher[Share(indices, [indices], [0])]
        model, task = copy.deepcopy((experiment.model, components.task))
        model.to(components.device).train()
        if isinstance(task, nn.Module):
            task.to(components.device)
        counter = FlopCounterMode(display=False)
        if (of_task := trained_part(task)) is not None:
            of_task.to(components.device)
        with reference_kernels(), sdpa_kernel(SDPBackend.MATH), torch.enable_grad(), counter:
            for phase in components.phases or ["main"]:
                in_phase(task, phase)(model, to_device(batch, components.device)).loss.backward()
    except Exception as error:  # noqa: BLE001 (the user's objects may not copy, or may need a whole batch)
        log.warning("The profile will have no FLOPs: a copy of the model failed on %d samples (%r).", _SAMPLES, error)
        return None
    return float(counter.get_total_flops()) / len(indices)

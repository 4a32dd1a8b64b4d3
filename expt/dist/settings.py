"""The `dist` group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch

from expt._base.limits import MOST_RANKS
from expt._base.validation import Checked, NonNegativeInt, PositiveFloat, PositiveInt, ProcessCount, Range
from expt.dist.devices import pick_device
from expt.dist.environment import environment
from expt.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Dist(Checked):
    """The device and the processes that a run trains on. These are the `dist` keys.

    Args:
        nproc: How many ranks, or training processes, to start on this machine. Leave it at 1 under torchrun, mpirun or
            srun, and with `Engine`.
        device: `cpu`, `cuda` or `mps`. `auto` chooses among those that the machine has.
        strategy: `ddp` gives each rank a whole copy of the model. `fsdp` shards parameters, gradients and optimizer
            state.
        timeout: How many seconds to wait for another rank or for a loader worker.
        sync_batchnorm: Whether BatchNorm takes its statistics over all ranks' micro-batches. This changes the run's id.
        find_unused_parameters: For `ddp`. Set it if a step may leave parameters without a gradient.
        shard_classes: For `fsdp`, the class names of the modules that are gathered one at a time. None lets expt
            choose.

    Raises:
        ConfigError: A launcher has started another number of ranks on this machine than `nproc`.
    """

    nproc: ProcessCount = 1
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    strategy: Literal["ddp", "fsdp"] = "ddp"
    timeout: PositiveFloat = 1800
    sync_batchnorm: bool = False
    find_unused_parameters: bool = False
    shard_classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        here = environment()
        if here.size > 1 and self.nproc not in (1, here.local_size):
            raise ConfigError(
                f"dist.nproc={self.nproc}, but {here.launcher} has started {here.local_size} ranks on this machine "
                "already. Leave dist.nproc out."
            )

    def pick_device(self, model: torch.nn.Module | None = None) -> torch.device:
        return pick_device(self.device, self.nproc, model)


@dataclass(frozen=True, kw_only=True)
class Slurm(Dist):
    """The settings of `Dist`, and the resources of a SLURM job. These are the keys of `dist=slurm`.

    With `-m`, the command submits a job for each run, and requeues it until the run has finished.

    Args:
        nproc: How many ranks, or training processes, to start on this machine. Leave it at 1 under torchrun, mpirun or
            srun, and with `Engine`.
        device: `cpu`, `cuda` or `mps`. `auto` chooses among those that the machine has.
        strategy: `ddp` gives each rank a whole copy of the model. `fsdp` shards parameters, gradients and optimizer
            state.
        timeout: How many seconds to wait for another rank or for a loader worker.
        sync_batchnorm: Whether BatchNorm takes its statistics over all ranks' micro-batches. This changes the run's id.
        find_unused_parameters: For `ddp`. Set it if a step may leave parameters without a gradient.
        shard_classes: For `fsdp`, the class names of the modules that are gathered one at a time. None lets expt
            choose.
        nodes: How many machines each job gets.
        gpus_per_node: How many GPUs it gets on each machine. 0 trains on CPUs.
        tasks_per_node: How many ranks run on each machine. None is one for each GPU.
        cpus_per_task: How many cores each rank gets. None is 5 in a job with GPUs.
        mem_gb: The memory on each machine, in GB. None is 32 for each task of a job with GPUs, and 0 is all that it
            has.
        partition: The partition to submit to. None leaves that to SLURM.
        time: The time limit, in minutes or as sbatch takes it, such as `"4:00:00"` or `"1-12"`.
        requeues: How often a job is requeued after its time limit. Preemptions do not count.
    """

    nodes: Annotated[int, Range(at_least=1, limit=MOST_RANKS)] = 1
    gpus_per_node: NonNegativeInt = 1
    tasks_per_node: ProcessCount | None = None
    cpus_per_task: PositiveInt | None = None
    mem_gb: NonNegativeInt | None = None
    partition: str | None = None
    time: PositiveInt | str = 240
    requeues: NonNegativeInt = 100

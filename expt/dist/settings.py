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
    """conf/dist/local.yaml says what each means."""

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
    """The further keys of conf/dist/slurm.yaml, which hands them to the launcher."""

    nodes: Annotated[int, Range(at_least=1, limit=MOST_RANKS)] = 1
    gpus_per_node: NonNegativeInt = 1
    tasks_per_node: ProcessCount | None = None
    cpus_per_task: PositiveInt | None = None
    mem_gb: NonNegativeInt | None = None
    partition: str | None = None
    time: PositiveInt | str = 240
    requeues: NonNegativeInt = 100

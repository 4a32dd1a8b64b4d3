"""The `engine` keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from expt._base.limits import MOST_FACTOR, MOST_PROCESSES, MOST_SAMPLES
from expt._base.validation import Checked, Fraction, FractionBelowOne, PositiveFloat, PositiveInt, Range, StepCount
from expt.data.order import Batching
from expt.errors import ConfigError


@dataclass(frozen=True)
class Settings(Checked):
    """conf/expt_root.yaml says what each means."""

    epochs: StepCount | None = 10
    max_steps: StepCount | None = None
    batch_size: Annotated[int, Range(at_least=1, limit=MOST_SAMPLES)] = 32
    micro_batch: Annotated[int, Range(at_least=1, limit=MOST_SAMPLES)] | None = None
    drop_last: bool = False
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = "auto"
    clip_norm: PositiveFloat | None = None
    clip_norm_type: Annotated[float, Range(at_least=1, at_most=math.inf, limit=MOST_FACTOR)] = 2.0
    ema: FractionBelowOne | None = None
    ema_end: Fraction | None = None
    ema_warmup: bool = True
    eval_every_epochs: PositiveInt | None = 1
    eval_every_steps: PositiveInt | None = None
    eval_batches: PositiveInt | None = None
    max_bad_steps: PositiveInt = 10
    create_graph: bool = False
    deterministic: bool = False
    overfit_batch: bool = False
    workers: Annotated[int, Range(at_least=0, limit=MOST_PROCESSES)] | Literal["auto"] = "auto"
    compile: bool = False
    keep_freed_memory: bool = True
    checkpoint_activations: str | int | Sequence[str | int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs is None and self.max_steps is None:
            raise ConfigError("The run has no length. Set engine.epochs or engine.max_steps.")
        if self.ema_end is not None and self.ema is None:
            raise ConfigError("engine.ema_end needs the decay to start from. Set engine.ema, to 0.996 for example.")
        if self.micro_batch is not None and self.micro_batch > self.batch_size:
            raise ConfigError(
                f"engine.micro_batch ({self.micro_batch}) must not exceed engine.batch_size ({self.batch_size}), "
                "which counts all the samples of one optimizer step."
            )

    @property
    def batching(self) -> Batching:
        return Batching(self.batch_size, self.micro_batch, self.eval_batches, self.drop_last)

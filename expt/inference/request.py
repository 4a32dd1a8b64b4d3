"""What an evaluation is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from expt.config.stored import Overrides
from expt.constraints import Checked, PositiveInt, Seed
from expt.errors import ConfigError
from expt.inference.stored_run import Weights

Split = Literal["train", "val", "test", "all"]


@dataclass(frozen=True)
class Request(Checked):
    run: str | Path
    overrides: Sequence[str] = ()
    split: Split | None = None
    weights: Weights = "auto"
    votes: PositiveInt | None = None
    seed: Seed = 0
    out: str | Path | None = None
    trust: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed and self.votes is None:
            raise ConfigError("--seed is that of the votes. Add --votes N, or drop it.")

    @property
    def dist(self) -> dict[str, Any]:
        """Its config. Where the run was trained says nothing about where it is scored."""
        return {"_target_": "expt.Dist"} | Overrides.parse(self.overrides).section("dist")

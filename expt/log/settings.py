"""The `log` group."""

from dataclasses import dataclass
from typing import Literal

from expt._base.validation import Checked, PositiveAmount, PositiveInt
from expt.log.mlflow import MLflow
from expt.log.wandb import WandB


@dataclass(frozen=True, kw_only=True)
class Log(Checked):
    """Training values are averaged over `every_steps`. A log file and its one predecessor share `max_file_mb`."""

    every_steps: PositiveInt = 20
    level: Literal["debug", "info", "warning", "error", "DEBUG", "INFO", "WARNING", "ERROR"] = "info"
    max_file_mb: PositiveAmount = 20
    profile_steps: PositiveInt | None = None
    tensorboard: bool = True
    wandb: WandB | None = None
    mlflow: MLflow | None = None

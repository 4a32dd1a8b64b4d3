"""The `log` group."""

from dataclasses import dataclass
from typing import Literal

from expt._base.validation import Checked, PositiveAmount, PositiveInt
from expt.log.mlflow import MLflow
from expt.log.wandb import WandB


@dataclass(frozen=True, kw_only=True)
class Log(Checked):
    """What a run logs, and where. These are the `log` keys.

    Args:
        every_steps: Training values are averaged over this many steps, and then written.
        level: The least important messages that are shown, of `debug`, `info`, `warning` and `error`.
        max_file_mb: How many megabytes a log file and its one predecessor may take together.
        profile_steps: Time and trace this many steps, after a warm-up. None profiles nothing.
        tensorboard: Whether to write TensorBoard's files into the run folder.
        wandb: Settings for logging to Weights & Biases too. In a config, choose `log=wandb`.
        mlflow: Settings for logging to MLflow too. In a config, choose `log=mlflow`.
    """

    every_steps: PositiveInt = 20
    level: Literal["debug", "info", "warning", "error", "DEBUG", "INFO", "WARNING", "ERROR"] = "info"
    max_file_mb: PositiveAmount = 20
    profile_steps: PositiveInt | None = None
    tensorboard: bool = True
    wandb: WandB | None = None
    mlflow: MLflow | None = None

"""An experiment framework in which a run is a function of its config.

Public is what `__all__` lists, here and in the modules that it names. Everything else may change in any release.
Exports are lazy, so that commands which need no torch do not wait for it.
"""

from typing import TYPE_CHECKING

from expt._base.lazy import lazy_exports

if TYPE_CHECKING:
    from expt import data, dist, models, ops, sched, tasks, transforms
    from expt._base.timeline import Timeline
    from expt.ckpt.initial import InitialWeights
    from expt.ckpt.pretrained.loading import load_weights
    from expt.ckpt.pretrained.report import WeightsReport
    from expt.ckpt.settings import Checkpoints
    from expt.ckpt.state import Stateful
    from expt.data.splits import Splits, Transforms
    from expt.dist.settings import Dist, Slurm
    from expt.engine.callbacks import Callback, EarlyStopping, Run
    from expt.engine.engine import Engine
    from expt.engine.param_groups import ParamGroups
    from expt.errors import ConfigError, DataError, ExptError, Interrupted, TrainingError
    from expt.inference.evaluating import evaluate
    from expt.inference.exporting import export
    from expt.inference.predictor import Prediction, Predictor
    from expt.inference.score_files import Evaluation
    from expt.inference.stored_run import load_model
    from expt.log.settings import Log
    from expt.log.wandb import WandB
    from expt.runs.folder import Result
    from expt.tasks.monitor import Monitor
    from expt.tasks.protocols import Metric, Output, Task
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "ckpt.initial": ["InitialWeights"],
            "ckpt.settings": ["Checkpoints"],
            "data.splits": ["Splits", "Transforms"],
            "dist.settings": ["Dist", "Slurm"],
            "engine.callbacks": ["Callback", "EarlyStopping", "Run"],
            "engine.engine": ["Engine"],
            "engine.param_groups": ["ParamGroups"],
            "errors": ["ConfigError", "DataError", "ExptError", "Interrupted", "TrainingError"],
            "inference.evaluating": ["evaluate"],
            "inference.exporting": ["export"],
            "inference.predictor": ["Prediction", "Predictor"],
            "inference.score_files": ["Evaluation"],
            "inference.stored_run": ["load_model"],
            "log.settings": ["Log"],
            "log.wandb": ["WandB"],
            "tasks.monitor": ["Monitor"],
            "runs.folder": ["Result"],
            "ckpt.state": ["Stateful"],
            "tasks.protocols": ["Metric", "Output", "Task"],
            "_base.timeline": ["Timeline"],
            "ckpt.pretrained.loading": ["load_weights"],
            "ckpt.pretrained.report": ["WeightsReport"],
        },
    )

__all__ = [
    "Callback",
    "Checkpoints",
    "ConfigError",
    "DataError",
    "Dist",
    "EarlyStopping",
    "Engine",
    "Evaluation",
    "ExptError",
    "InitialWeights",
    "Interrupted",
    "Log",
    "Metric",
    "Monitor",
    "Output",
    "ParamGroups",
    "Prediction",
    "Predictor",
    "Result",
    "Run",
    "Slurm",
    "Splits",
    "Stateful",
    "Task",
    "Timeline",
    "TrainingError",
    "Transforms",
    "WandB",
    "WeightsReport",
    "data",
    "dist",
    "evaluate",
    "export",
    "load_model",
    "load_weights",
    "models",
    "ops",
    "sched",
    "tasks",
    "transforms",
]

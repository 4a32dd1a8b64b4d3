"""Which device a rank trains on, and the refusal that keeps a job from wasting a GPU."""

import os
import warnings

import torch
from torch import nn

from expt.dist.environment import environment
from expt.errors import ConfigError

_GRANTS = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")  # lists of ids
_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")


def _granting_variable() -> str | None:
    """The variable that says that this job has a GPU, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return None
    grants = [name for name in _GRANTS if os.environ.get(name, "") not in ("", "NoDevFiles")]
    counts = [name for name in _COUNTS if os.environ.get(name, "").rpartition(":")[2] not in ("", "0")]
    return next(iter(grants + counts), None)


def _why_no_cuda() -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.is_available()
    if caught:
        return str(caught[0].message).strip()
    if not torch.backends.cuda.is_built():
        return f"this torch ({torch.__version__}) was built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # the warning above comes only once in a process
        return str(error).strip()
    return "torch finds none"


def _suits_mps(model: nn.Module) -> bool:
    """Apple's GPUs have neither expt's kernels nor float64."""
    return not any(getattr(module, "prefers_cpu_to_mps", False) for module in model.modules()) and not any(
        tensor.dtype == torch.float64 for tensor in (*model.parameters(), *model.buffers())
    )


def _pick_kind(asked: str, model: nn.Module | None) -> str:
    kinds = ("cuda", "mps", "cpu") if environment().size == 1 else ("cuda", "cpu")
    if asked == "cpu":
        return asked
    present = [kind for kind in kinds if torch.get_device_module(kind).is_available()]
    if asked not in ("auto", *present):
        cause = f": {_why_no_cuda().rstrip('.')}" if asked == "cuda" else ""
        raise ConfigError(f"dist.device={asked}, but torch has no such device here{cause}. Use dist.device=auto.")
    if asked != "auto":
        return asked
    if "cuda" not in present and (name := _granting_variable()):
        raise ConfigError(
            f"This job was given a GPU ({name}={os.environ[name]}), but cannot use it: {_why_no_cuda().rstrip('.')}.\n"
            "Install a build of torch that suits the machine's driver. To use the CPU all the same, set "
            "dist.device=cpu, or --device cpu where the command has that."
        )
    return "cpu" if present[0] == "mps" and model is not None and not _suits_mps(model) else present[0]


def pick_device(asked: str, nproc: int, model: nn.Module | None) -> torch.device:
    here, kind = environment(), _pick_kind(asked, model)
    ranks = max(here.local_size, nproc)
    if kind != "cuda" or max(here.size, ranks) == 1:
        return torch.device(kind)
    gpus = torch.cuda.device_count()
    # A scheduler may show each task only its own. Whether it did, `refuse_shared_gpu` finds out.
    is_scheduled = here.launcher not in ("none", "expt", "torchrun")
    if gpus < ranks and not (is_scheduled and (gpus == 1 or "SLURM_GPUS_PER_TASK" in os.environ)):
        raise ConfigError(
            f"{ranks} ranks on this machine need a GPU each, but torch finds {gpus}. "
            "Start fewer, or set dist.device=cpu."
        )
    return torch.device(kind, here.local_rank % gpus)

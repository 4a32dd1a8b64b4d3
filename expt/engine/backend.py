"""The machine under a run: process-wide settings of torch and the allocator, and faults of memory or disk."""

import contextlib
import ctypes
import errno
import os
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from expt.data.batches import map_tensors
from expt.dist.environment import world_size
from expt.engine.settings import Settings
from expt.errors import ConfigError, DataError, TrainingError
from expt.runs.folder import RunFolder

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_WATCHED_BATCHES = 32
_COMPILERS = {"cpu": ("C++", "CXX", ["g++", "clang++"]), "cuda": ("C", "CC", ["gcc", "clang"])}


def keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks. Mapping them anew for each step can take half of a CPU step's time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def backend_settings(device: torch.device, settings: Settings) -> Iterator[None]:
    """Choose deterministic algorithms for a block, or else cuDNN's fastest. The allocator's settings outlast it."""
    if device.type == "cpu" and settings.keep_freed_memory:
        keep_freed_memory()
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not settings.deterministic
        if settings.deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            undo.callback(torch.use_deterministic_algorithms, False)
        yield


class AutotuningWatch:
    """Switches cuDNN's autotuning off if the first batches' shapes vary, as it starts anew for each shape."""

    def __init__(self) -> None:
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self._batches_left = _WATCHED_BATCHES

    def see(self, batch: Any) -> None:
        if self._batches_left:
            self._batches_left -= 1
            shapes: list[torch.Size] = []
            map_tensors(lambda tensor: shapes.append(tensor.shape), batch)
            self._shapes.add(tuple(shapes))
            if len(self._shapes) > 2:  # an epoch's last batch may be short
                torch.backends.cudnn.benchmark = False


def check_can_compile(device: torch.device) -> None:
    if device.type not in _COMPILERS:
        return
    language, variable, usual = _COMPILERS[device.type]
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else usual)):
        raise ConfigError(
            f"torch.compile needs a {language} compiler on this device. Install one, or set engine.compile=false."
        )


def cpu_features() -> Mapping[str, Any]:
    """The processor's features, as torch names them. Under a torch that cannot tell, they come from Linux."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    path = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(flags|model name)\s*: (.*)", path.read_text() if path.exists() else "", re.MULTILINE))
    return dict.fromkeys(facts.get("flags", "").split(), True) | {"cpu_name": facts.get("model name")}


def describe_hardware(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_features().get("cpu_name")
    return {"device": device.type, "name": name, "threads": torch.get_num_threads(), "ranks": world_size()}


@contextlib.contextmanager
def explaining_faults(run: RunFolder, settings: Settings) -> Iterator[None]:
    """Turn a full or closed disk and a lack of memory into errors that name a remedy."""
    folder = run.path
    try:
        yield
    except DataError:
        run.raise_if_lost()
        raise
    except (OSError, RuntimeError, MemoryError) as error:
        run.raise_if_lost()
        is_ours = isinstance(error, OSError) and Path(str(error.filename)).is_relative_to(folder)
        if isinstance(error, OSError) and is_ours and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise TrainingError(
                f"Cannot write in {folder} any more: {error.strerror}. Earlier checkpoints are whole. Mend that, or "
                "copy the folder and name the copy with hydra.run.dir, and run the same command again to go on."
            ) from error
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise TrainingError(
                f"There is no room to write in {folder}: {error.strerror}. Earlier checkpoints are whole. "
                "Free some space, or lower ckpt.keep, and run the same command again to go on."
            ) from error
        says_so = isinstance(error, RuntimeError) and re.search("can't allocate memory|out of memory", str(error))
        if says_so or isinstance(error, MemoryError | torch.OutOfMemoryError):
            size = settings.batching.samples_per_pass
            raise TrainingError(
                f"Out of memory with {size} samples in a forward pass: {error}\nTry engine.micro_batch="
                f"{max(1, size // 2)}, which accumulates the same global batch from smaller parts."
            ) from error
        raise

"""Process-wide settings of torch and the memory allocator."""

import contextlib
import ctypes
import os
import platform
import shutil
from collections.abc import Iterator
from typing import Any

import torch

from expt.dist.launchers import world_size
from expt.errors import ConfigError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_COMPILERS = {"cpu": ("C++", "CXX", ["g++", "clang++"]), "cuda": ("C", "CC", ["gcc", "clang"])}


def keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks. Mapping them anew for each step can take half of a CPU step's time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def algorithms(deterministic: bool) -> Iterator[None]:
    """Deterministic algorithms, or else the fastest that cuDNN can find."""
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not deterministic
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            undo.callback(torch.use_deterministic_algorithms, False)
        yield


def check_can_compile(device: torch.device) -> None:
    if device.type not in _COMPILERS:
        return
    language, variable, usual = _COMPILERS[device.type]
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else usual)):
        raise ConfigError(
            f"torch.compile needs a {language} compiler on this device. Install one, or set engine.compile=false."
        )


def describe_hardware(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    return {"device": device.type, "name": name, "threads": torch.get_num_threads(), "ranks": world_size()}

"""Mixed precision."""

import contextlib
import logging
from types import SimpleNamespace
from typing import Any

import torch

from expt.dist.collectives import all_gather_objects
from expt.dist.shards import is_sharded
from expt.errors import ConfigError

log = logging.getLogger(__name__)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def native_precisions(device: torch.device) -> list[str]:
    """What the hardware does without emulation, the preferred first."""
    if device.type == "cuda":
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["bf16"] * bf16 + ["fp16"] * (torch.cuda.get_device_capability(device) >= (7, 0)) + ["fp32"]
    if device.type == "mps":
        return ["fp32", "fp16"]
    features = torch.cpu.get_capabilities()
    bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    fp16 = any(features.get(name) for name in ("avx512_fp16", "amx_fp16"))
    return ["bf16"] * bf16 + ["fp32"] + ["fp16"] * fp16


def choose_precision(asked: str, device: torch.device, earlier: str | None, fp32_only: bool) -> str:
    """`earlier` is what the checkpoint being resumed was trained in."""
    native = native_precisions(device)
    if asked != "auto":
        if asked not in native:
            log.warning("This %s device emulates %s, which can be many times slower than fp32.", device.type, asked)
        return asked
    if earlier is not None and earlier not in native:
        raise ConfigError(
            f"engine.precision=auto chose {earlier} when this run began, which this {device.type} device does not do "
            "natively. Go on with the earlier hardware, or continue as a new run with engine.precision=fp32 and "
            "ckpt.resume set to the run's folder."
        )
    return earlier or ("fp32" if fp32_only else native[0])


def agree_on_precision(asked: str, device: torch.device, earlier: str | None, fp32_only: bool) -> str:
    choices = all_gather_objects(choose_precision(asked, device, earlier, fp32_only))
    if len(set(choices)) == 1:
        return choices[0]
    log.warning(
        "The ranks' hardware differs: engine.precision=auto picks %s. All train in fp32. Set it to choose another.",
        ", ".join(f"{name} on rank {choices.index(name)}" for name in dict.fromkeys(choices)),
    )
    return "fp32"


class Precision:
    """Autocast, and in fp16 the scaling of the loss."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.dtype, self._device_type = name, _DTYPES.get(name, torch.float32), device.type
        self.scaler = torch.amp.GradScaler(device.type) if name == "fp16" else None
        if self.scaler is not None:
            self.scaler.scale(torch.zeros((), device=device))  # sets it up, also on a rank that gets no samples

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.name == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self._device_type, self.dtype)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def unscale(self, parameters: list[torch.Tensor]) -> None:
        """The scaler cannot take sharded and whole gradients together, so each kind poses as an optimizer."""
        if self.scaler is not None:
            kinds = [[each for each in parameters if is_sharded(each) == wanted] for wanted in (False, True)]
            self._unscaled: list[Any] = [SimpleNamespace(param_groups=[{"params": kind}]) for kind in kinds]
            for holder in self._unscaled:  # which are kept, as the scaler knows them by their ids
                self.scaler.unscale_(holder)

    def can_lower_scale(self) -> bool:
        return self.scaler is not None and self.scaler.get_scale() > 1

    def update_scale(self) -> None:
        if self.scaler is not None:
            self.scaler.update()

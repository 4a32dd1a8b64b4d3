"""Whether half precision is too coarse for a run's data, as its first batch shows."""

from typing import Any

import torch
from torch import Tensor

from expt.data.batches import named_fields, tensors_in
from expt.tasks.protocols import Output

_TARGET_NAMES = ("y", "labels", "label", "target", "targets")
_FAR_FROM_ZERO = 16
_SHARE_OF_SPREAD = 0.02


def _error(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    exact = tensor.detach().cpu().double().nan_to_num(0, 0, 0)
    return (exact - exact.to(dtype).double()).abs()


def _targets(data: Any, output: Output) -> list[Tensor]:
    """The numbers that the model has to hit. If the task names none, those that the batch calls so."""
    target, prediction = output.target, output.prediction
    if isinstance(target, Tensor) and isinstance(prediction, Tensor) and prediction.numel() == target.numel():
        return [target] if prediction.is_floating_point() else []  # whole numbers too, such as counts or years
    if target is None and (fields := named_fields(data)) is not None:
        target = [fields.get(name) for name in _TARGET_NAMES]
    elif target is None and isinstance(data, list | tuple) and len(data) == 2:
        shapes = [getattr(each, "shape", None) for each in data]
        target = data[1] if shapes[0] != shapes[1] else None  # or they are two views of one sample
    return [each for each in tensors_in(target) if each.is_floating_point()]


def _are_probabilities(target: Tensor) -> bool:
    rows = target.detach().float()
    return rows.ndim > 1 and bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-3).all())


def _is_blurred(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether rounding takes away much of what tells the rows apart in a column, as it does to years or prices."""
    rows = tensor.detach().cpu().double().nan_to_num(0, 0, 0).reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)
    spread, error = rows.std(0, correction=0), _error(rows, dtype).mean(0)
    is_far = rows.mean(0).abs() > _FAR_FROM_ZERO
    return bool((error.isinf() | (is_far & (spread > 0) & (error > _SHARE_OF_SPREAD * spread))).any())


def why_too_coarse(dtype: torch.dtype, data: Any, output: Output) -> str | None:
    """What `dtype` would lose of a micro-batch and its targets. The probabilities of classes need not be exact."""

    def usable(tensors: list[Tensor]) -> list[Tensor]:
        return [each for each in tensors if each.numel() and each.layout == torch.strided and not each.is_complex()]

    targets = [each for each in usable(_targets(data, output)) if not _are_probabilities(each)]
    errors = [float(_error(each, dtype).max()) for each in targets]
    if error := max(errors, default=0.0):
        return f"would miss the targets by up to {error:.2g}"
    if any(_is_blurred(each, dtype) for each in usable(tensors_in(data)) if each.is_floating_point()):
        return "would blur values of the samples that lie close together, far from zero"
    return None

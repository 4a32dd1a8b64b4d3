"""Which axis of a model's output has the classes: by its shape where that tells, and else by a trial."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from expt._base.seeding import seed_globals
from expt.dist.collectives import is_sharded
from expt.errors import ConfigError
from expt.tasks.calling import call_model, device_of, leaving_no_trace, unwrapped

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_found: weakref.WeakKeyDictionary[nn.Module, int | None] = weakref.WeakKeyDictionary()


def _channel_axis(layer: nn.Module) -> int:
    return -1 - len(layer.kernel_size) if isinstance(layer, _CONVOLUTIONS) else -1


def _tried_axis(model: nn.Module, batch: Any, sizes: Sequence[int]) -> int | None:
    """Raise the first channel of the model's last layer of a fitting size, and see which axis of the output follows."""
    layers = [each for each in model.modules() if isinstance(each, (nn.Linear, nn.Embedding, *_CONVOLUTIONS))]
    if not layers or any(map(is_sharded, model.parameters())):  # a further pass of one rank would stall the others
        return None
    fitting: list[nn.Module] = []

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.shape[_channel_axis(layer)] in sizes:
            fitting.append(layer)

    def raised(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        output = output.clone()
        output.select(_channel_axis(layer), 0).add_(10)
        return output

    def output_with(hook: Any, hooked: Sequence[nn.Module]) -> Tensor:
        with contextlib.ExitStack() as hooks, leaving_no_trace(model):
            seed_globals(0, device_of(model))
            for layer in hooked:
                hooks.enter_context(layer.register_forward_hook(hook))
            output: Tensor = call_model(model, batch).float()
        return output

    plain = output_with(note, layers)
    change = (output_with(raised, fitting[-1:]) - plain).nan_to_num(0, 0, 0).clamp(min=0)
    axes = [axis for axis in (1, -1) if change.select(axis, 0).sum() > 0.99 * change.sum()]
    return axes[0] if len(axes) == 1 else None


def known_class_axis(model: nn.Module, batch: Any, scores: Tensor) -> int | None:
    """The axis of the classes, 1 or -1, as the model declares it or as a trial shows. None if neither tells."""
    inner = unwrapped(model)
    if (declared := getattr(inner, "class_axis", None)) in (1, -1, scores.ndim - 1):
        return 1 if declared == 1 else -1
    if inner not in _found:
        _found[inner] = torch.compiler.disable(_tried_axis)(inner, batch, (scores.shape[1], scores.shape[-1]))
    return _found[inner]


def _fitting_axes(scores: Tensor, target: Tensor) -> list[int]:
    if target.shape == scores.shape:  # a probability, or an answer, for each class
        return [1, -1]
    left = {1: scores.shape[:1] + scores.shape[2:], -1: scores.shape[:-1]}
    places = [size for size in target.shape[1:] if size != 1]
    return [axis for axis, shape in left.items() if [size for size in shape[1:] if size != 1] == places]


def with_classes_second(model: nn.Module, batch: Any, scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Arrange a model's scores as (samples, classes, ...), and likewise a target that has a number for each class."""
    if scores.ndim < 3:
        return scores, target
    axes = _fitting_axes(scores, target)
    axes = [axis for axis in axes if scores.shape[axis] > 1] or axes[:1]
    axis = known_class_axis(model, batch, scores) if len(axes) == 2 else next(iter(axes), 1)
    if len(axes) == 1 and min(scores.shape[1], scores.shape[-1]) > 1:  # which spares a later, square batch the trial
        _found[unwrapped(model)] = axis
    if axis is None and scores.ndim == 3 and device_of(model) is not None:
        raise ConfigError(
            f"The model's output has shape {tuple(scores.shape)} and the targets {tuple(target.shape)}, so the classes "
            "may be its second axis or its last. Give the model the attribute `class_axis = 1`, or -1. Or use "
            "task=model_loss, if it has a loss of its own."
        )
    if axis != -1:
        return scores, target
    return scores.movedim(-1, 1), target.movedim(-1, 1) if target.shape == scores.shape else target

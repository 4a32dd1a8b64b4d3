"""The linear layers of a model, and how a file's weight is laid out for each: its rank, and which axis comes first.

A Linear and a convolution keep their outputs on the first axis, and a transposed convolution and transformers' Conv1D
their inputs. A weight's shape tells which a file has only where it is not square.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor, nn

from expt._base.trees import prefixes
from expt.ckpt.pretrained.keys import Item

DENSE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NAMED_AS_TRANSPOSED = re.compile(r"(?i)deconv|transpos|conv_?tr?(\b|_|\d)|(\b|_)(tconv|up(s?(\b|_|\d)|conv|sampl))")


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def key_in(layer: str, name: str) -> str:
    return f"{layer}.{name}" if layer else name


def output_axis(layer: nn.Module) -> int:
    """The axis of a layer's weight that runs along its outputs."""
    is_transposed = isinstance(layer, _TRANSPOSED) or (type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"))
    return 1 if is_transposed or getattr(layer, "input_axis", None) == 0 else 0


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim >= 2 and set(value.shape[2:]) <= {1}


@dataclass(frozen=True)
class _Matrix:
    """A file's weight for a Linear or a 1x1 convolution of the model."""

    key: str
    item: Item
    wanted: Tensor
    axis: int  # of the outputs, in the model
    bias: Any  # the file's

    @property
    def kind(self) -> tuple[int, int, int]:
        return self.item.value.ndim, self.wanted.ndim, self.axis

    @property
    def shown_axis(self) -> int | None:
        """The axis of the outputs in the file, where the shapes show it."""
        sizes = list(self.item.value.shape[:2])
        if sizes[0] == sizes[1]:
            return None
        if isinstance(self.bias, Tensor) and self.bias.ndim == 1 and len(self.bias) in sizes:
            return sizes.index(len(self.bias))
        return self.axis if sizes == list(self.wanted.shape[:2]) else None


def _matrices(model: nn.Module, items: Mapping[str, Item]) -> list[_Matrix]:
    found = []
    for name, layer in model.named_modules(remove_duplicate=False):
        item = items.get(key := key_in(name, "weight"))
        is_linear = (isinstance(layer, DENSE) or output_axis(layer)) and getattr(layer, "groups", 1) == 1
        if is_linear and item and _is_matrix(item.value) and _is_matrix(layer.weight):
            bias = items.get(key_in(name, "bias"))
            found.append(_Matrix(key, item, cast(Tensor, layer.weight), output_axis(layer), bias and bias.value))
    return found


def _axis_of_square(square: _Matrix, shown: Mapping[str, int | None]) -> int | None:
    """The axis of a square weight's outputs in the file, or None. `shown` are those of the other layers of its kind."""
    if square.item.value.ndim > 2 and square.item.value.ndim != square.wanted.ndim:
        # A convolution that becomes another layer. Transposed ones stand among plain ones, so one example says little.
        is_named_so = bool(_NAMED_AS_TRANSPOSED.search(square.item.sources[0]))
        if len(shown) < 2 or (is_named_so and 0 in shown.values()):
            return None
    for scope in (*(f"{prefix}." for prefix in reversed(prefixes(square.key))), ""):
        if axes := {axis for key, axis in shown.items() if key.startswith(scope)}:
            return axes.pop() if len(axes) == 1 else None
    return square.axis if square.item.value.ndim == square.wanted.ndim else 0  # like the model's layer, or a Linear


def laid_out(model: nn.Module, items: Mapping[str, Item]) -> tuple[dict[str, tuple[Item, str]], list[str]]:
    """Give the weights that change their form, each with a note of how, and the square ones that are in doubt.

    A square weight is taken to be laid out like those of the nearest layers of its kind that are not square.
    """
    matrices = _matrices(model, items)
    shown: dict[tuple[int, int, int], dict[str, int | None]] = {each.kind: {} for each in matrices}
    for each in matrices:
        if each.shown_axis is not None and not each.item.action:
            shown[each.kind][each.key] = each.shown_axis
    changed, doubtful = {}, []
    for key, item in items.items():
        if item.action == "transpose" and isinstance(item.value, Tensor) and item.value.ndim >= 2:
            changed[key] = replace(item, value=item.value.transpose(0, 1)), "transposed"
    for each in matrices:
        stored = each.item.value
        if each.item.action:
            axis: int | None = 1 - each.axis if each.item.action == "transpose" else each.axis
        elif stored.shape[0] == stored.shape[1] > 1:
            if (axis := _axis_of_square(each, shown[each.kind])) is None:
                doubtful.append(each.key)
        else:
            axis = each.shown_axis
        is_flipped = axis not in (None, each.axis)
        if is_flipped or stored.ndim != each.wanted.ndim:
            weight = stored.transpose(0, 1) if is_flipped else stored
            weight = weight.reshape(*weight.shape[:2], *each.wanted.shape[2:])
            note = f"{tuple(stored.shape)} {'transposed, ' if is_flipped else ''}as {tuple(weight.shape)}"
            changed[each.key] = replace(each.item, value=weight), note
    return changed, doubtful

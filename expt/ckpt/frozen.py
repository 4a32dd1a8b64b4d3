"""`ckpt.save_frozen=false`: checkpoints without the frozen weights that building the model gives again.

Under `left_out`, such a checkpoint has the digest of each missing tensor, by which the base is found and checked.
"""

import copy
import hashlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from expt._base.transfers import bytes_of
from expt.ckpt.widening import HALF
from expt.errors import ConfigError

LEFT_OUT = "left_out"
_KEPT = "kept_in_checkpoints"


def digest_of(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(bytes_of(tensor.detach().cpu()).numpy().data)
    return digest.hexdigest()[:32]


def keep_in_checkpoints(tensors: Iterable[Tensor]) -> None:
    """Mark tensors that building the model does not give, as those of a lazy layer."""
    for tensor in tensors:
        setattr(tensor, _KEPT, True)


def _with_digests(wanted: Collection[str], tensors: Collection[Tensor]) -> dict[str, Tensor]:
    """Copies of the tensors that have the `wanted` digests, as they are or else in another precision."""
    found: dict[str, Tensor] = {}
    for dtype in (None, torch.float32, *HALF):
        if found.keys() >= set(wanted):
            break
        for tensor in tensors:
            converted = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
            if (digest := digest_of(converted)) in wanted:
                found[digest] = converted.clone()
    return found


def _weights(model: nn.Module) -> dict[str, Tensor]:
    tensors = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor) and not is_lazy(v)}
    return {name: tensor for name, tensor in tensors.items() if tensor.layout == torch.strided}


class Base:
    """A copy of the frozen parameters of a model as it was built, with `ckpt.init` loaded.

    Random draws can differ on another machine, so parameters stay out of it if `build_other`, which builds with another
    seed, gives them other values, unless they are among those that were `loaded`. So do those that `ckpt.init` has
    `refitted`, such as a head matched by class.
    """

    def __init__(
        self,
        model: nn.Module,
        loaded: Collection[str],
        build_other: Callable[[], nn.Module] | None,
        refitted: Collection[str] = (),
    ) -> None:
        weights, other = _weights(model), _weights(build_other()) if build_other else None
        copies: dict[Tensor, tuple[Tensor, str]] = {}  # tied weights stay one tensor
        self._tensors, self.drawn_bytes = {}, 0
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.requires_grad or name not in weights or name in refitted or hasattr(parameter, _KEPT):
                continue
            if other is not None and name not in loaded and not other[name].to(weights[name]).equal(weights[name]):
                self.drawn_bytes += parameter.nbytes
                continue
            if parameter not in copies:
                copies[parameter] = weights[name].to("cpu", copy=True), digest_of(parameter)
            self._tensors[name] = copies[parameter]
        self.bytes = sum(tensor.nbytes for tensor, _ in copies.values())

    def leave_out(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Take out the frozen weights that are still the same. They can change too, as a teacher's do."""
        digests: dict[str, str] = {}

        def without(weights: dict[str, Any]) -> dict[str, Any]:
            weights = copy.copy(weights)
            for name in self._tensors:
                tensor, digest = self._tensors[name]
                if name in weights and weights[name].dtype != tensor.dtype:  # it has been widened since
                    tensor = tensor.to(weights[name].dtype)
                    self._tensors[name] = tensor, (digest := digest_of(tensor))
                if name in weights and torch.equal(weights[name].cpu(), tensor):
                    digests[name] = digest
                    del weights[name]
            return weights

        thin = _with_weights(checkpoint, without)
        return thin | {LEFT_OUT: digests} if digests else checkpoint

    def put_back(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        known = {digest: tensor for tensor, digest in self._tensors.values()}
        others = set(checkpoint.get(LEFT_OUT, {}).values()) - known.keys()
        return _filled(checkpoint, known | _with_digests(others, known.values()))


def _with_weights(checkpoint: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    changed = checkpoint | {"model": change(checkpoint["model"])}
    if "ema" in checkpoint:
        changed["ema"] = checkpoint["ema"] | {"model": change(checkpoint["ema"]["model"])}
    return changed


def _filled(checkpoint: dict[str, Any], by_digest: dict[str, Tensor]) -> dict[str, Any]:
    wanted = checkpoint.get(LEFT_OUT, {})
    if others := [name for name, digest in wanted.items() if digest not in by_digest]:
        raise ConfigError(
            "This checkpoint leaves out frozen weights (ckpt.save_frozen=false), and the model's are not those "
            f"that it was trained with: {len(others)} of {len(wanted)} differ, such as {others[0]}. Build the model on "
            "the same base as then. `expt export` writes a run's weights whole."
        )

    def complete(weights: dict[str, Any]) -> dict[str, Any]:
        weights = copy.copy(weights)
        weights.update({name: by_digest[digest] for name, digest in wanted.items() if name not in weights})
        return weights

    return {key: value for key, value in _with_weights(checkpoint, complete).items() if key != LEFT_OUT}


def completed(checkpoint: Any, model: nn.Module) -> Any:
    """Fill in what a checkpoint leaves out from `model`, which must hold the same base, under any names."""
    if not (isinstance(checkpoint, dict) and isinstance(wanted := checkpoint.get(LEFT_OUT), dict)):
        return checkpoint
    return _filled(checkpoint, _with_digests(set(wanted.values()), _weights(model).values()))

"""`engine.checkpoint_activations`: modules that keep only their inputs, and run again in the backward pass.

torch's checkpointing repeats only its own random draws, and lets BatchNorm count the batch twice. Here the second
pass finds everything as the first did, and leaves no trace.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from expt._base.kernels import reference_kernels, uses_reference_only
from expt._base.seeding import own_random_state, random_state
from expt.dist.environment import current_pass
from expt.errors import ConfigError, suggest


def _as_it_is_now(module: nn.Module, device: torch.device) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context in which all that the module's pass depends on, its parameters aside, is as it is now."""
    rewind, on_reference = random_state(device), uses_reference_only()
    attributes: list[tuple[Any, str, Any]] = [(current_pass, "is_running", current_pass.is_running)]
    attributes += [(current_pass, "ranks", current_pass.ranks)]
    for part in module.modules():
        attributes += [(part, "training", part.training)]
        attributes += [(part, name, buffer.clone()) for name, buffer in part.named_buffers(recurse=False)]

    @contextlib.contextmanager
    def as_then() -> Iterator[None]:
        with own_random_state(device), contextlib.ExitStack() as undo:
            rewind()
            if on_reference:
                undo.enter_context(reference_kernels())
            for owner, name, value in attributes:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value.clone() if isinstance(value, torch.Tensor) else value)
            yield

    return as_then


class _Recomputed:
    """Stands in for a module's `forward`. A closure would tie a copy of the module to the original."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.forward, self.device = module, module.forward, device
        self.was_replaced = "forward" in vars(module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*arguments, **keywords)
        # Compiled, it would be torch's own checkpointing as soon as the graph breaks in the module.
        return torch.compiler.disable(self._checkpointed)(arguments, keywords)

    def _checkpointed(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        as_then, passes = _as_it_is_now(self.module, self.device), 0

        def run(*given: Any) -> Any:
            nonlocal passes
            passes += 1
            with as_then() if passes > 1 else contextlib.nullcontext():
                return self.forward(*given, **keywords)

        return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)

    def remove(self) -> None:
        del self.module.forward
        if self.was_replaced:
            self.module.forward = self.forward


def _chosen(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """The outermost modules that match by name or by class. A list or a dict of modules stands for its members."""
    names = {name for path, module in model.named_modules() if path for name in (path, type(module).__name__)}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ConfigError(
                f"engine.checkpoint_activations={pattern} matches no module of the model. {suggest(pattern, names)}"
            )

    def within(module: nn.Module, prefix: str, takes_all: bool) -> Iterator[nn.Module]:
        for name, child in module.named_children():
            own = prefix + name, type(child).__name__
            is_chosen = takes_all or any(fnmatchcase(each, pattern) for each in own for pattern in patterns)
            if is_chosen and not isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield child
            else:
                yield from within(child, f"{prefix}{name}.", is_chosen)

    return list(dict.fromkeys(within(model, "", False)))


@contextlib.contextmanager
def recomputing(model: nn.Module, patterns: Sequence[str], device: torch.device) -> Iterator[None]:
    """Within the block, the modules that match run again in the backward pass. The state dict's keys stay."""
    with contextlib.ExitStack() as undo:
        for module in _chosen(model, patterns):
            module.forward = stand_in = _Recomputed(module, device)
            undo.callback(stand_in.remove)
        for config in (getattr(module, "config", None) for module in model.modules()):
            if patterns and getattr(config, "use_cache", None) is True:  # Hugging Face's would grow in both passes
                undo.callback(setattr, config, "use_cache", True)
                cast(Any, config).use_cache = False
        yield

"""Keeping parts of a model as they are."""

import functools
from collections.abc import Sequence

from torch import nn

from expt._base.patterns import matches, select


def _stay_in_eval(norm: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(norm, False)


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Returns the parameters' names. A norm whose statistics match keeps them too, and normalises with them."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = select(parameters, patterns, "ckpt.init.freeze")
    for name in frozen:
        parameters[name].requires_grad_(False)
    for name, module in model.named_modules():
        has_statistics = getattr(module, "track_running_stats", False)
        if has_statistics and any(matches(f"{name}.running_mean", pattern) for pattern in patterns):
            vars(module)["train"] = functools.partial(_stay_in_eval, module)  # survives copying, unlike a closure
            module.eval()
    return frozen

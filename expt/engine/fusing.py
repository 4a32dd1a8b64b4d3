"""torch's fused optimizer kernels, which it does not use unless it is told to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_FUSED_ON: dict[type, tuple[str, ...]] = {
    torch.optim.Adam: ("cpu", "cuda", "mps"),
    torch.optim.AdamW: ("cpu", "cuda", "mps"),
    torch.optim.SGD: ("cpu", "cuda", "mps"),
    torch.optim.Adagrad: ("cpu",),
}


def may_fuse(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Whether there is a kernel for this optimizer and these parameters, and the config leaves the choice."""
    settings = optimizer.defaults
    devices = _FUSED_ON.get(type(optimizer), ())  # not for a subclass, whose step may do anything
    if settings.get("differentiable") or settings.get("fused") is not None or settings.get("foreach") is not None:
        return False
    return len({each.dtype for each in parameters}) == 1 and all(
        type(each) is nn.Parameter  # not sharded
        and each.device.type in devices
        and each.dtype in (torch.float32, torch.float64)
        and each.layout == torch.strided
        and (each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last))
        for each in parameters
    )


def lay_out_state(optimizer: torch.optim.Optimizer) -> None:
    """A kernel walks a parameter and its state in the order of their memory, so loaded state needs equal strides."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter).copy_(value)


def fused_step(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> None:
    if not isinstance(optimizer, torch.optim.Adam):
        for group in optimizer.param_groups:
            group["fused"] = _fits_kernel(optimizer, group)
        optimizer.step()
    elif _is_routine(optimizer, parameters):
        _call_adams_kernel(optimizer)
    else:
        optimizer.step()
    torch.autograd.graph.increment_version(parameters)  # fused kernels do not tell autograd what they have changed


def _fits_kernel(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """SGD and Adagrad fuse no sparse gradient, and SGD no parameter's first step with another's later one."""
    stepping = [parameter for parameter in group["params"] if parameter.grad is not None]
    has_state = {bool(optimizer.state.get(parameter)) for parameter in stepping}
    return len(has_state) < 2 and not any(parameter.grad.is_sparse for parameter in stepping)


def _is_routine(adam: torch.optim.Adam, parameters: Sequence[Tensor]) -> bool:
    """Every parameter has its state and a dense gradient, and nobody has hooked or replaced `step`."""
    return not (
        adam._optimizer_step_pre_hooks
        or adam._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or "step" in vars(adam)
    ) and all((grad := each.grad) is not None and not grad.is_sparse and adam.state.get(each) for each in parameters)


def _call_adams_kernel(adam: torch.optim.Adam) -> None:
    """All that `adam.step()` would do. Its checks and wrappers take longer than the kernel on a small model."""
    for group in adam.param_groups:
        states = [adam.state[parameter] for parameter in group["params"]]
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, 1)
        with torch.no_grad():
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                group["params"],
                [parameter.grad for parameter in group["params"]],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
                steps,
                lr=group["lr"],
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
            )

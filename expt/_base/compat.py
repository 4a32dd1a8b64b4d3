"""Every private name of another library that expt uses.

Each has a public way to the same result. If a release renames one, expt takes that way and warns once of what it lost.
torch is imported only where it is used, as `--help` comes through here.
"""

import contextlib
import ctypes
import functools
import inspect
import logging
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

log = logging.getLogger(__name__)
_warned: dict[str, object] = {}
# What torch imports for its first optimizer, and Numba for its first kernel. They are only ever imported ahead.
TORCH_COMPILER, NUMBA_MATHS = "torch._dynamo", "numba.np.arraymath"


def _warn(private: str, loss: str, library: str = "torch") -> None:
    if _warned.setdefault(private, first := object()) is first:  # in one step, as the watchdog's thread comes here too
        log.warning("This %s has no %s, so %s. A newer expt may support it.", library, private, loss)


def replace_hydra_launchers(launchers: list[type], replacement: type, register: Callable[[Any], None]) -> None:
    """Give `replacement` each launcher's name, by which Hydra finds it in its registry and then in its module."""
    if not any(each.__module__.startswith("hydra.") for each in launchers):
        _warn("basic launcher", "a local sweep runs in one process, and ends at its first failure", "Hydra")
    for stock in launchers:
        register(ours := type(stock.__name__, (replacement,), {"__module__": stock.__module__}))
        setattr(sys.modules[stock.__module__], stock.__name__, ours)


def unwrapped(method: Any) -> Callable[..., Any]:
    """The function that a method was before `wrap_method`."""
    return inspect.unwrap(getattr(method, "__func__", method))  # type: ignore[no-any-return]


def wrap_method(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper(method, self, ...)` in the place of a public method that has no hook. Wrappers never nest."""
    stock = unwrapped(getattr(owner, name))
    setattr(owner, name, functools.wraps(stock)(lambda *given, **named: wrapper(stock, *given, **named)))


def actions_of(parser: Any) -> list[Any]:
    """List a parser's arguments, as argparse's actions."""
    try:
        return list(parser._actions)
    except AttributeError:
        _warn("list of a parser's arguments", "a command's flags are not completed", "Python")
        return []


def config_header(source: Any, text: str) -> dict[str, str | None] | None:
    """What the comments at the top of a config file tell Hydra."""
    try:
        return dict(source._get_header_dict(text))
    except AttributeError:
        _warn("reader of a config's header", "config files must be UTF-8 without a byte-order mark", "Hydra")
        return None


def override_applier(loader: Any) -> Callable[[list[Any], Any], None] | None:
    """Hydra's function that sets the keys of parsed overrides in a composed config."""
    if (apply := getattr(loader, "_apply_overrides_to_config", None)) is None:
        _warn("function that applies overrides", "planning a sweep takes several times as long", "Hydra")
    return apply


@functools.cache
def foreach(name: str) -> Callable[..., Any]:
    """One operator that applies `Tensor.<name>` to a list of tensors. Other arguments are lists too, or shared."""
    import torch

    def one_by_one(tensors: list[Any], *others: Any) -> list[Any]:
        _warn("foreach operators", "each tensor takes a call of its own, which slows a step a little")
        columns = [other if isinstance(other, list) else [other] * len(tensors) for other in others]
        return list(map(getattr(torch.Tensor, name), tensors, *columns))

    return getattr(torch, f"_foreach_{name}", one_by_one)


def adam_kernel(optimizer: Any, group: dict[str, Any]) -> Callable[[list[Any], list[Any]], None] | None:
    """What `optimizer.step` does to some parameters of a fused group, given their states. None if it would do more."""
    import torch

    try:
        of_all = sys.modules["torch.optim.optimizer"]
        hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        hooks = hooks or of_all._global_optimizer_pre_hooks or of_all._global_optimizer_post_hooks
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    except (AttributeError, KeyError):
        _warn("kernel for Adam by its name", "a very short step takes a fifth longer")
        return None
    beta1, beta2 = group["betas"]
    if hooks or "step" in vars(optimizer) or not group["fused"] or group["amsgrad"] or torch.is_tensor(beta1):
        return None

    def step(parameters: list[Any], states: list[Any]) -> None:
        means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        foreach("add_")(steps, [torch.ones_like(steps[0])] * len(steps))  # a Python number would be converted for each
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
        gradients = [each.grad for each in parameters]
        kernel(parameters, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **settings)

    return step


def hide_from_compiler(caller: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile from starting on `function` when eager code reaches it through `caller`."""
    import torch

    try:
        from torch._C._dynamo import eval_frame

        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(caller.__code__, eval_frame._FrameExecStrategy(skip, skip))
    except (ImportError, AttributeError, TypeError):
        _warn("switch for dynamo's frames", "operators import torch's compiler, which takes a second or two")
        function = torch.compiler.disable(function)
    return function


def record_operators(profile: Any, enable: bool) -> None:
    """Pause or resume a running profiler."""
    import torch

    try:
        torch._C._autograd._enable_record_function(enable)
    except AttributeError:
        _warn("switch for its profiler", "a profile comes with a message from torch for each step")
        profile.toggle_collection_dynamic(enable, [torch.profiler.ProfilerActivity.CPU])


def selected_rows(dataset: Any, rows: Any) -> Any:
    """Where some rows of a Hugging Face data set lie in its table. None if it takes the table as it is."""
    try:
        indices = dataset._indices
    except AttributeError:
        _warn("list of selected rows", "its samples are known by their content alone", "datasets")
        return None
    return None if indices is None else indices.column(0).take(rows).to_numpy().astype(rows.dtype)


def may_have_hooks(module: Any) -> bool:
    try:
        return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
    except AttributeError:
        _warn("tables of a module's hooks", "torch's layers run in place of the faster fused ones")
        return True


def version_of(tensor: Any) -> object:
    """A value that differs after every change of the tensor in place."""
    try:
        return tensor._version
    except AttributeError:
        _warn("count of a tensor's changes", "values that the host has are read from the GPU again")
        return object()


def collectives_begun(group: Any, through_expt: int) -> int:
    """Count a group's collectives. `through_expt` is expt's own count, which leaves out those of DDP and FSDP."""
    try:
        return int(group._get_sequence_number_for_group())
    except AttributeError:
        _warn("count of a group's collectives", "a rank that hangs in a step is ended by torch's time-out, unnamed")
        return through_expt


def ddp_synced_all(ddp: Any) -> bool:
    """Whether the backward pass just made gave every trained parameter a gradient."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    except AttributeError:
        _warn("check of DDP's reducer", "a parameter that only the last micro-batch leaves out is noticed a step late")
        return ddp.find_unused_parameters or all(p.grad is not None for p in ddp.parameters() if p.requires_grad)
    return True


def shut_down_workers(iterator: Any) -> None:
    """Stop a DataLoader's workers. The public way is to drop the iterator, which the caller does too."""
    try:
        iterator._shutdown_workers()
    except AttributeError:
        _warn("way to stop loader workers", "after an error torch may report their end as well")


def forget_being_a_worker() -> None:
    """Make `get_worker_info` answer a stream here as it does in the training process."""
    import torch.utils.data

    with contextlib.suppress(AttributeError):
        torch.utils.data._utils.worker._worker_info = None
    if torch.utils.data.get_worker_info() is not None:
        _warn("record of a loader worker", "a stream sees one worker, and may then choose another order")


@functools.cache
def openmp_parallel() -> Callable[..., Any] | None:
    """The function of OpenMP that runs a C function on torch's own threads."""
    import torch

    try:
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        _warn("GNU OpenMP", "the fused layers run on threads of their own, about a tenth more slowly")
        return None


def load_numba_internals() -> SimpleNamespace:
    """What a kernel's vector instructions need of Numba. There is no public way, so the caller handles any error."""
    from numba.core import base, cgutils, registry

    return SimpleNamespace(
        cast=base.BaseContext.cast,
        make_array=base.BaseContext.make_array,
        unpack_tuple=cgutils.unpack_tuple,
        get_item_pointer=cgutils.get_item_pointer,
        get_or_insert_function=cgutils.get_or_insert_function,
        cpu_features=registry.cpu_target.target_context.codegen().magic_tuple()[2],
    )


def ctc_frames(model: Any, lengths: Any) -> Any:
    """How many frames one of transformers' CTC models gives for inputs of these lengths. None for any other model."""
    count = getattr(model, "_get_feat_extract_output_lengths", None)
    is_ctc = hasattr(getattr(model, "config", None), "ctc_loss_reduction")
    return count(lengths) if count is not None and is_ctc else None

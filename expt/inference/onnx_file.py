"""A model as ONNX, checked in onnxruntime."""

import contextlib
import io
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from expt._base.hooks import onnx_translations, reference_kernels
from expt.accepting import refuse
from expt.data.model_inputs import MOST_POINTS, Inputs
from expt.errors import ConfigError, ExptError
from expt.inference.passes import fields_taken
from expt.tasks.calling import fitted, logits_of, parameters_of

_OPSET = 18
_TOLERANCE = 1e-3  # of the largest output, unless the model has an `onnx_tolerance`
_MASKED = 1e30  # an output of this size stands for infinity
_MOST_BYTES = 2**31  # of a protobuf message
Arguments = dict[str, dict[str, Any]]
Batch = tuple[Tensor, ...]


class _WithNames(nn.Module):
    """Takes all inputs by position, passes those after the first `positional` on by name, and gives the logits."""

    def __init__(self, model: nn.Module, names: Sequence[str], positional: int) -> None:
        super().__init__()
        self.model, self._names, self._positional = model, names, positional

    def forward(self, *inputs: Tensor) -> Any:
        named = dict(list(zip(self._names, inputs, strict=True))[self._positional :])
        return logits_of(self.model(*inputs[: self._positional], **named))


def _arguments(inputs: Mapping[str, Any], shape: Sequence[int] | None) -> Arguments:
    if inputs.get("graphs"):
        raise ConfigError("A network of graphs has no inputs of a fixed shape for ONNX. Use --format safetensors.")
    arguments: Arguments = {name: dict(each) for name, each in inputs["arguments"].items()}
    if shape is None and not arguments:
        raise ConfigError(
            "The checkpoint does not tell the shape of the model's input. Give it with --shape, as 3,32,32."
        )
    if shape is not None:
        arguments = arguments or {"x": {"dtype": "float32"}}
        next(iter(arguments.values()))["shape"] = list(shape)
    if "pos" in arguments:
        points = arguments["pos"]["shape"][0]
        points = MOST_POINTS if inputs["packed"] and shape is None else points
        arguments = {name: each | {"shape": [points, *each["shape"][1:]]} for name, each in arguments.items()}
    return arguments


def _examples(arguments: Arguments, batch: int, points: int | None = None) -> tuple[Tensor, ...]:
    """A batch of random inputs from -1 to 1. Each sample's `pos` is denser than the last's, to try both cases."""
    generator, examples = torch.Generator().manual_seed(batch), []
    for name, each in arguments.items():
        shape = (batch, *each["shape"]) if points is None else (batch, points, *each["shape"][1:])
        values, dtype = 2 * torch.rand(shape, generator=generator) - 1, vars(torch)[each["dtype"]]
        if name == "pos":
            values /= torch.arange(1, 2 * batch, 2).view(-1, *[1] * (values.ndim - 1))
        if "mask" in name and values.ndim > 1:  # no row is masked out as a whole
            values[:, 0] = 1
        examples.append((values if dtype.is_floating_point else values > 0).to(dtype))
    return tuple(examples)


def _real_batches(samples: Sequence[Inputs], arguments: Arguments, is_free: bool) -> list[Batch]:
    """Batches of the samples that the file takes: each alone, and several together."""
    rows, start = [], int(is_free)
    for sample in samples:
        shapes = {name: list(each.shape[start:]) for name, each in sample.items()}
        if all(shapes.get(name) == each["shape"][start:] for name, each in arguments.items()):
            rows.append([sample[name].to(vars(torch)[each["dtype"]]) for name, each in arguments.items()])
    if not rows:
        return []
    several = (rows * 3)[: max(3, len(rows))]
    if is_free:  # as long as the shortest
        length = min(len(row[0]) for row in rows)
        several = [[each[:length] for each in row] for row in several]
    return [tuple(map(torch.stack, zip(*batch, strict=True))) for batch in (*([row] for row in rows), several)]


def _random_batches(arguments: Arguments, free_axis: str | None) -> list[Batch]:
    batches = [_examples(arguments, 1), _examples(arguments, 3)]
    if free_axis == "points":
        batches += [_examples(arguments, 2, 37), _examples(arguments, 1, MOST_POINTS + 451)]
    if free_axis == "tokens":
        batches += [_examples(arguments, 2, max(1, len(batches[0][0][0]) - 1))]
    return batches


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter and its libraries, which report every pass and print the graph when they fail."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


def _convert(model: nn.Module, arguments: Arguments, free_axis: str | None) -> onnx.ModelProto:
    axes = [{0: "batch", 1: free_axis} if free_axis else {0: "batch"}] * len(arguments)
    try:
        with _quietly(), reference_kernels():
            program = torch.onnx.export(
                model,
                _examples(arguments, 2),
                input_names=list(arguments),
                output_names=["output"],
                dynamic_shapes=(tuple(axes),) if isinstance(model, _WithNames) else axes,
                dynamo=True,
                opset_version=_OPSET,
                custom_translation_table=dict(item for table in onnx_translations for item in table.items()),
                optimize=False,  # its rewrite rules take a small epsilon for zero
                verbose=False,
            )
            assert program is not None
            onnxscript.optimizer.fold_constants(program.model, onnx_shape_inference=True)
            onnxscript.optimizer.remove_unused_nodes(program.model)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"torch cannot export this model to ONNX: {cause}\nIts forward must not branch on its input's values or "
            "batch size (use x.shape[0], not len(x)). --format safetensors works for any model."
        ) from error
    proto = program.model_proto
    for graph in _graphs(proto.graph):  # the exporter's notes hold stack traces, with this machine's paths
        for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
            del part.metadata_props[:]
    return proto


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)


def _answer(model: nn.Module, example: tuple[Tensor, ...]) -> Tensor:
    output = model(*example)
    if not isinstance(output, Tensor):
        raise ConfigError(f"The model returns a {type(output).__name__}. ONNX export needs one that returns a tensor.")
    return output


def _difference(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """The largest difference, and the largest output. What the model gives as NaN, or as masked, tells nothing."""
    if found.shape != expected.shape:
        return math.inf, 0
    found, expected = found.double(), expected.double()
    gaps = (found - expected).abs().where(~expected.isnan() & (found != expected), 0).nan_to_num(math.inf, math.inf)
    sizes = expected.abs().where(expected.abs() < _MASKED, 0)
    return float(gaps.max()), float(sizes.max())


def _largest_difference(content: bytes, model: nn.Module, names: list[str], trials: list[Batch]) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session, largest, tolerance = None, 0.0, getattr(model, "onnx_tolerance", _TOLERANCE)
    has_compared = False
    for example in trials:
        expected = _answer(model, example)
        failure = f"Nothing was written. On input of shape {tuple(example[0].shape)},"
        try:
            session = session or onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            found = torch.from_numpy(session.run(None, dict(zip(names, (x.numpy() for x in example), strict=True)))[0])
        except Exception as error:  # onnxruntime's errors have no other base
            raise ExptError(
                f"{failure} onnxruntime cannot run the file: {' '.join(str(error).split())[:300]}\n"
                "Make sure that the model's forward works on any batch size (use x.shape[0], not len(x))."
            ) from error
        difference, scale = _difference(found, expected)
        if not difference <= tolerance * scale:
            refuse(
                "inexact_export",
                f"{failure} the file's output differs from the model's by {difference:.3g}. Make sure that the model's "
                "forward has no state, random draws or branches in evaluation mode.",
                ExptError,
            )
        largest, has_compared = max(largest, difference), has_compared or bool(expected.isfinite().any())
    if not has_compared:
        refuse("inexact_export", "Nothing was written, as the model's output is no number to check it by.", ExptError)
    return largest


def _describe(value: onnx.ValueInfoProto) -> str:
    axes = (str(axis.dim_param or axis.dim_value) for axis in value.type.tensor_type.shape.dim)
    return f"{value.name} ({', '.join(axes)})"


def _signature(
    model: nn.Module, inputs: Mapping[str, Any], shape: Sequence[int] | None, by_name: bool
) -> tuple[Arguments, int, str | None]:
    """The file's inputs, how many of them the model takes by position, and the name of a second axis of any size."""
    further = fields_taken(model, inputs, by_name)
    arguments = _arguments(inputs, shape) if inputs["arguments"] or not further else {}
    positional = 0 if by_name else len(arguments)
    if not arguments:
        further = {name: each | {"shape": list(shape or each["shape"])} for name, each in further.items()}
        positional = int(not by_name and further.keys().isdisjoint(parameters_of(model)))
    arguments |= further
    forms = {(tuple(each["shape"]), each["dtype"]) for each in arguments.values()}
    are_tokens = further and len(forms) == 1 and all(len(size) == 1 and dtype == "int64" for size, dtype in forms)
    free_axis = "points" if inputs["packed"] else "tokens" if are_tokens else None
    if any(each["dtype"] == "float64" for each in arguments.values()):
        example = dict(zip(arguments, _examples(arguments, 2), strict=True))
        given = fitted(model, (list(example.values())[:positional], dict(list(example.items())[positional:])))
        for each, tensor in zip(arguments.values(), [*given[0], *given[1].values()], strict=True):
            each["dtype"] = str(tensor.dtype).removeprefix("torch.")
    return arguments, positional, free_axis if shape is None else None


@torch.no_grad()
def as_onnx(
    model: nn.Module,
    inputs: Mapping[str, Any],
    shape: Sequence[int] | None,
    notes: dict[str, str],
    by_name: bool = False,
    samples: Sequence[Inputs] = (),
) -> tuple[bytes, str]:
    """The file, and a description of it and its check. With `by_name`, the model gets no input by position.

    A model of packed batches takes any number of points, and one of tokens rows of any length. The check is on those
    of the run's `samples` that fit. Random inputs, which a model need not take, stand in for them.
    """
    arguments, positional, free_axis = _signature(model, inputs, shape, by_name)
    if sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) >= _MOST_BYTES:
        raise ConfigError("One ONNX file holds at most 2 GB, and this model is larger. Use --format safetensors.")
    trials = real = _real_batches(samples, arguments, free_axis is not None)
    if not real or free_axis == "points":  # of which the samples may all have one number
        trials = real + _random_batches(arguments, free_axis)
    elif free_axis == "tokens" and real[-1][0].shape[1] > 1:
        trials = [*real, tuple(each[:, :-1].contiguous() for each in real[-1])]
    checked_on = f"{len(real) - 1} of the run's samples" if real else "random inputs (no sample of the run is at hand)"
    try:
        if positional < len(arguments) or not isinstance(model(*trials[0]), Tensor):
            model = _WithNames(model, list(arguments), positional).eval()
        _answer(model, trials[0])
    except RuntimeError as error:
        if shape is None:
            raise
        raise ConfigError(
            f"The model does not take inputs of shape {tuple(shape)} ({error}). Correct --shape."
        ) from error
    proto = _convert(model, arguments, free_axis)
    onnx.helper.set_model_props(proto, notes)
    content = proto.SerializeToString()
    difference = _largest_difference(content, model, list(arguments), trials)
    described = [_describe(value) for value in (*proto.graph.input, *proto.graph.output)]
    return content, (
        f"It maps {' and '.join(described[:-1])} to {described[-1]}. In onnxruntime, {checked_on} in batches of "
        f"different sizes gave the model's output to within {difference:.1e}."
    )

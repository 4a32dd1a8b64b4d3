"""A model as ONNX, checked in onnxruntime."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from expt.errors import ConfigError, ExptError
from expt.inference.onnx_sampling import OPSET, farthest_point_sample
from expt.models import DGCNN
from expt.ops import reference_kernels

_TOLERANCE = 1e-3  # of the largest output
_TOLERANCE_OF_DGCNN = 2e-2  # rounding decides which of two equally near features is a neighbour
_MOST_BYTES = 2**31  # of a protobuf message
_MOST_POINTS_TRIED = 2048
Arguments = dict[str, dict[str, Any]]


def _arguments(inputs: Mapping[str, Any], shape: Sequence[int] | None) -> Arguments:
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
        points = _MOST_POINTS_TRIED if inputs["packed"] and shape is None else points
        arguments = {name: each | {"shape": [points, *each["shape"][1:]]} for name, each in arguments.items()}
    return arguments


def _examples(arguments: Arguments, batch: int, points: int | None = None) -> tuple[Tensor, ...]:
    """The first cloud fills the unit ball's cube. Later ones are denser, so that balls also overflow."""
    generator, examples = torch.Generator().manual_seed(batch), []
    for name, each in arguments.items():
        shape = (batch, *each["shape"]) if points is None else (batch, points, *each["shape"][1:])
        values, dtype = 2 * torch.rand(shape, generator=generator) - 1, vars(torch)[each["dtype"]]
        if name == "pos":
            values /= torch.arange(1, 2 * batch, 2).view(-1, *[1] * (values.ndim - 1))
        examples.append((values if dtype.is_floating_point else values > 0).to(dtype))
    return tuple(examples)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and its libraries report every pass, and print the graph when they fail."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


def _convert(model: nn.Module, arguments: Arguments, any_points: bool) -> onnx.ModelProto:
    axes = {0: "batch", 1: "points"} if any_points else {0: "batch"}
    try:
        with _quietly(), reference_kernels():
            program = torch.onnx.export(
                model,
                _examples(arguments, 2),
                input_names=list(arguments),
                output_names=["output"],
                dynamic_shapes=[axes] * len(arguments),
                opset_version=OPSET,
                custom_translation_table={torch.ops.expt.farthest_point_sample.default: farthest_point_sample},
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


def _largest_difference(content: bytes, model: nn.Module, names: list[str], trials: list[tuple[Tensor, ...]]) -> float:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session, largest, tolerance = None, 0.0, _TOLERANCE_OF_DGCNN if isinstance(model, DGCNN) else _TOLERANCE
    for example in trials:
        expected, failure = (
            _answer(model, example),
            f"Nothing was written. On input of shape {tuple(example[0].shape)},",
        )
        try:
            session = session or onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            found = torch.from_numpy(session.run(None, dict(zip(names, (x.numpy() for x in example), strict=True)))[0])
        except Exception as error:  # onnxruntime's errors have no other base
            raise ExptError(
                f"{failure} onnxruntime cannot run the file: {' '.join(str(error).split())[:300]}\n"
                "Make sure that the model's forward works on any batch size (use x.shape[0], not len(x))."
            ) from error
        difference = float((found - expected).abs().max()) if found.shape == expected.shape else float("inf")
        if not difference <= tolerance * float(expected.abs().max()):
            raise ExptError(
                f"{failure} the file's output differs from the model's by {difference:.3g}. Make sure that the model's "
                "forward has no state, random draws or branches in evaluation mode."
            )
        largest = max(largest, difference)
    return largest


def _describe(value: onnx.ValueInfoProto) -> str:
    axes = (str(axis.dim_param or axis.dim_value) for axis in value.type.tensor_type.shape.dim)
    return f"{value.name} ({', '.join(axes)})"


@torch.no_grad()
def as_onnx(
    model: nn.Module, inputs: Mapping[str, Any], shape: Sequence[int] | None, notes: dict[str, str]
) -> tuple[bytes, str]:
    """The file, and a description of it and its check. A model of clouds of varying size takes any number of points."""
    arguments, any_points = _arguments(inputs, shape), bool(inputs["packed"]) and shape is None
    if sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) >= _MOST_BYTES:
        raise ConfigError("One ONNX file holds at most 2 GB, and this model is larger. Use --format safetensors.")
    trials = [_examples(arguments, 1), _examples(arguments, 3)]
    if any_points:
        trials += [_examples(arguments, 2, 37), _examples(arguments, 1, _MOST_POINTS_TRIED + 451)]
    try:
        _answer(model, trials[0])
    except RuntimeError as error:
        if shape is None:
            raise
        raise ConfigError(
            f"The model does not take inputs of shape {tuple(shape)} ({error}). Correct --shape."
        ) from error
    proto = _convert(model, arguments, any_points)
    onnx.helper.set_model_props(proto, notes)
    content = proto.SerializeToString()
    difference = _largest_difference(content, model, list(arguments), trials)
    described = [_describe(value) for value in (*proto.graph.input, *proto.graph.output)]
    return content, (
        f"It maps {' and '.join(described[:-1])} to {described[-1]}. In onnxruntime, {len(trials)} batches of "
        f"different sizes gave the model's output to within {difference:.1e}."
    )

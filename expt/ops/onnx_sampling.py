"""Farthest-point sampling as a loop of standard ONNX operators. onnxscript compiles this function; it is never run."""

import torch
from onnxscript import FLOAT, INT64, opset18 as op, script


@script()
def farthest_point_sample(points: FLOAT, count: INT64) -> INT64:
    x = op.Gather(points, 0, axis=2)
    y = op.Gather(points, 1, axis=2)
    z = op.Gather(points, 2, axis=2)
    latest = op.Expand(op.Constant(value_ints=[0]), op.Concat(op.Shape(points, end=1), [1], axis=0))
    chosen = op.Identity(latest)
    nearest = op.Expand(op.Constant(value_float=3e38), op.Shape(x))
    rounds = op.Reshape(count, op.Shape(op.Constant(value_int=0))) - 1
    for _ in range(rounds):
        dx = op.GatherElements(x, latest, axis=1) - x
        dy = op.GatherElements(y, latest, axis=1) - y
        dz = op.GatherElements(z, latest, axis=1) - z
        nearest = op.Min(nearest, dx * dx + dy * dy + dz * dz)
        latest = op.ArgMax(nearest, axis=1, keepdims=1)
        chosen = op.Concat(chosen, latest, axis=1)
    return chosen


TRANSLATIONS = {torch.ops.expt.farthest_point_sample.default: farthest_point_sample}

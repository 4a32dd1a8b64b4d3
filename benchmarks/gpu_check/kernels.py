"""The kernels, and the networks on them, against their references."""

import contextlib
import copy
from unittest import mock

import torch

from expt import models, ops
from expt.engine.backend import Precision
from expt.ops import packed
from expt.ops.gpu import checked


def no_fallback():
    """Fails if a kernel gives way to the reference at its first use, since that would then pass for the kernel."""
    return mock.patch.object(checked, "_warn", side_effect=lambda cause, remedy: _fail(f"{cause}. {remedy}"))


def _fail(message):
    raise SystemExit(message)  # the check at first use would catch an Exception


def room(size, device, seed=0):
    """Points on a floor and two walls, about 400 to a square metre."""
    points = torch.rand(size, 3, generator=torch.Generator().manual_seed(seed)) * (size / 1200) ** 0.5
    points[torch.arange(size), torch.arange(size) % 3] *= 0.002
    return points.to(device)


def _compare(function, *arguments, tolerance=0):
    with ops.reference_kernels():
        expected = function(*arguments)
    torch.testing.assert_close(function(*arguments), expected, rtol=tolerance, atol=tolerance)


def _interpolated(values, points, queries):
    values = values.clone().requires_grad_()
    result = ops.interpolate(values, points, queries)
    return result, torch.autograd.grad(result.square().sum(), values)


def match_their_references(device):
    sizes = (1024, 5000, 100_000) if device.type == "cuda" else (300, 1000)
    with no_fallback():
        for size in sizes:
            for points in (room(2 * size, device), room(2 * size, device).mul(10).round() / 10):  # the second has ties
                dense, offsets = points.view(2, size, 3), torch.tensor([3, size, 2 * size], device=device)
                queries, query_offsets = points[1 :: size // 100][:200], torch.tensor([1, 90, 200], device=device)
                _compare(ops.farthest_point_sample, dense, 64)
                _compare(packed.farthest_point_sample, points, offsets, query_offsets)
                for count in (16, 64):
                    _compare(ops.ball_query, dense, dense[:, :200], 0.2, count)
                    _compare(ops.knn, dense, dense[:, :200], count)
                    _compare(packed.ball_query, points, offsets, queries, query_offsets, 0.2, count)
                    _compare(packed.knn, points, offsets, queries, query_offsets, count)
                _compare(_interpolated, dense.sin().repeat(1, 1, 12), dense, dense[:, :200] + 0.01, tolerance=1e-4)
    return f"sampling, ball query, kNN and interpolation equal the reference, up to {sizes[-1]:,} points"


def _answer(model, pos, path):
    model.zero_grad()
    with path:
        scores = model(pos)
        scores.square().mean().backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return scores.detach().cpu(), torch.cat(gradients).cpu()


def networks_match_the_cpu(device):
    torch.manual_seed(0)
    networks = {
        "PointNeXt": models.PointNeXtSegmenter(4, width=16, stages=2, radius=0.2),
        "SpUNet": models.SpUNet(4, 3, voxel_size=0.05),
        "PTv3": models.PointTransformerV3(4, 3, voxel_size=0.05),
    }
    pos, errors = room(4000 if device.type == "cuda" else 200, "cpu").view(2, -1, 3), {}
    with no_fallback(), Precision("fp32", device).float32_products():
        for name, model in networks.items():
            ours = _answer(copy.deepcopy(model).to(device).eval(), pos.to(device), contextlib.nullcontext())
            pairs = zip(ours, _answer(model.eval(), pos, ops.reference_kernels()), strict=True)
            errors[name] = max(float((a - b).norm() / b.norm()) for a, b in pairs)
    with Precision("tf32", device).float32_products():  # as under `auto`: its plane fits must not feel that
        model, slope = models.TerrainNet(4, 3).eval(), torch.rand(1, 20000, 3) * torch.tensor([40, 40, 0.1]) - 20
        slope[..., 2] += 0.3 * slope[..., 0] + 20
        with torch.no_grad():
            ours, expected = copy.deepcopy(model).to(device)(slope.to(device)).cpu(), model(slope)
        errors["TerrainNet"] = float((ours - expected).norm() / expected.norm())
    assert all(error < 1e-2 for error in errors.values()), errors
    return "relative error of outputs and gradients: " + ", ".join(f"{name} {e:.0e}" for name, e in errors.items())

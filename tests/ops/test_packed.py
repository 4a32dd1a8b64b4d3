"""Large clouds, and batches of clouds of varying size."""

import contextlib

import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree

from expt import ops
from expt.ops import packed
from expt.ops.cpu import search

SIZES = [300, 1, 2, 77]
OFFSETS = torch.tensor(SIZES).cumsum(0)


def cloud(kind, size):
    torch.manual_seed(0)
    points = torch.rand(size, 3)
    return {
        "even": points,
        "ties": (points * 6).round() / 10,
        "in order on a line": points.sort(dim=0).values * torch.tensor([1, 0, 0]),
        "one point": torch.ones(size, 3),
        "outliers": torch.cat([points[3:], torch.eye(3) * torch.tensor([1e4, -1e15, 1e30])]),
        "far away": points + 1e4,
        "not finite": torch.where(points < 0.02, torch.nan, torch.where(points > 0.98, torch.inf, points - 0.5)),
        "mostly NaN": torch.where(points < 0.8, torch.nan, points),
    }[kind]


@pytest.mark.parametrize("size", [31, 33, 1100])
@pytest.mark.parametrize(
    "kind", ["even", "ties", "in order on a line", "one point", "outliers", "far away", "not finite", "mostly NaN"]
)
def test_the_tree_gives_the_references_indices(kind, size, monkeypatch):
    for threshold in ("_TREE_FOR_SAMPLING", "_TREE_FOR_BALLS"):
        monkeypatch.setattr(search, threshold, (1, 1))
    monkeypatch.setattr(search, "_BLOCKS_FOR_A_HIT", -1)  # so that the scan leaves every ball to the tree
    points = torch.stack([cloud(kind, size), cloud(kind, size).flip(0)])
    queries = torch.cat([points[:, :30], points[:, :30] + 0.1, points[:, :3] + 50], dim=1)

    def results():
        balls = [ops.ball_query(points, queries, radius, count) for radius, count in [(0.1, 8), (0.3, 4), (9, 40)]]
        return [
            ops.farthest_point_sample(points, size),
            ops.knn(points, queries, 1),
            ops.knn(points, queries, 31),
            *balls,
        ]

    with ops.reference_kernels():
        expected = results()
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_a_large_cloud_agrees_with_scipy():
    points = cloud("even", 20_000)[None]
    chosen = ops.farthest_point_sample(points, 300)
    with ops.reference_kernels():
        assert torch.equal(ops.farthest_point_sample(points, 300), chosen)
    centres, tree = ops.gather_points(points, chosen), cKDTree(points[0])
    np.testing.assert_array_equal(ops.knn(points, centres, 5)[0], tree.query(centres[0], 5)[1])
    first_hits = [hits[:8] for hits in tree.query_ball_point(centres[0], 0.15, return_sorted=True)]
    assert ops.ball_query(points, centres, 0.15, 8)[0].tolist() == first_hits


def test_a_deep_tree_with_dense_and_sparse_parts_gives_the_references_indices():
    points = (cloud("even", 33_000)[None] ** 3 * 200).round() / 200
    centres = points[:, :512]

    def results():
        sampled = ops.farthest_point_sample(points, 256)
        return [sampled, ops.ball_query(points, centres, 0.03, 8), ops.knn(points, centres[:, :50], 8)]

    with ops.reference_kernels():
        expected = results()
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kernels", [contextlib.nullcontext, ops.reference_kernels])
def test_each_cloud_of_a_batch_gets_what_it_gets_alone(kernels):
    points, counts = cloud("even", sum(SIZES)), [40, 1, 2, 9]
    ends, values = torch.tensor(counts).cumsum(0), torch.randn(sum(SIZES), 5)
    with kernels():
        chosen = packed.farthest_point_sample(points, OFFSETS, ends)
        queries = points[chosen] + 0.01
        together = [
            chosen,
            packed.ball_query(points, OFFSETS, queries, ends, 0.2, 6),
            packed.knn(points, OFFSETS, queries, ends, 4),
            packed.interpolate(values, points, OFFSETS, queries, ends),
        ]
    for end, size, own, *parts in zip(OFFSETS, SIZES, *(x.split(counts) for x in [queries, *together]), strict=True):
        first, alone = end - size, points[None, end - size : end]
        assert torch.equal(parts[0], ops.farthest_point_sample(alone, len(own))[0] + first)
        assert torch.equal(parts[1], ops.ball_query(alone, own[None], 0.2, 6)[0] + first)
        assert torch.equal(parts[2][:, :size], ops.knn(alone, own[None], min(4, size))[0] + first)
        assert (parts[2][:, size:] == parts[2][:, :1]).all()
        torch.testing.assert_close(parts[3], ops.interpolate(values[None, first:end], alone, own[None])[0])


def test_interpolation_weights_three_neighbours_by_inverse_distance():
    points = torch.tensor([[[1.0, 0, 0], [0, 2, 0], [0, 0, 4], [9, 9, 9]]])
    values = torch.eye(4)[None].requires_grad_()
    result = ops.interpolate(values, points, torch.tensor([[[0.0, 0, 0], [9, 9, 9]]]))
    torch.testing.assert_close(result, torch.tensor([[[4 / 7, 2 / 7, 1 / 7, 0], [0, 0, 0, 1]]]))
    result[..., 0].sum().backward()
    torch.testing.assert_close(values.grad[0, :, 0], torch.tensor([4 / 7, 2 / 7, 1 / 7, 1]))


@pytest.mark.parametrize("offsets", [[4, 4, 10], [0, 10], [4, 11], [10], [], [4.0, 10.0]])
def test_wrong_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match=r"offsets|equally many"):
        packed.knn(torch.rand(10, 3), torch.tensor(offsets), torch.rand(2, 3), torch.tensor([1, 2]), 1)

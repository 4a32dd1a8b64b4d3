"""The public layers are their definitions, on dense batches and on packed ones."""

import pytest
import torch

import expt
from expt.nn import EdgeConvolution, FeaturePropagation, GlobalPooling, InvertedResidual, Points, SetAbstraction
from expt.ops import ball_query, farthest_point_sample, gather_points, interpolate


@pytest.fixture
def points():
    torch.manual_seed(0)
    return Points.of(torch.rand(3, 40, 3), torch.randn(3, 40, 2))


def pooled(mlp, points, centres, radius, unit):
    found = ball_query(points.pos, centres, radius, 8)
    offsets = (gather_points(points.pos, found) - centres[:, :, None]) / unit
    return mlp(torch.cat([offsets, gather_points(points.features, found)], dim=3)).amax(dim=2)


@pytest.mark.parametrize(("residual", "scale_offsets"), [(False, False), (True, True)])
def test_set_abstraction(points, residual, scale_offsets):
    layer = SetAbstraction([5, 8, 16], 0.4, 8, stride=2, centres=12, residual=residual, scale_offsets=scale_offsets)
    chosen = farthest_point_sample(points.pos, 12)
    expected = pooled(layer.mlp, points, centres := gather_points(points.pos, chosen), 0.4, 0.4 if scale_offsets else 1)
    expected = expected + layer.skip(gather_points(points.features, chosen)) if residual else expected
    torch.testing.assert_close(tuple(layer(points)[:2]), (centres, expected.relu()), atol=1e-4, rtol=1e-4)


def test_inverted_residual(points):
    layer = InvertedResidual(5, 0.4, 8)
    expected = (points.features + layer.mlp(pooled(layer.pool, points, points.pos, 0.4, 0.4).relu())).relu()
    torch.testing.assert_close(layer(points).features, expected, atol=1e-4, rtol=1e-4)


def test_feature_propagation_and_global_pooling(points):
    coarse, up, down = (
        SetAbstraction([5, 6], 0.4, stride=4)(points),
        FeaturePropagation([11, 7]),
        GlobalPooling([5, 9], True),
    )
    both = torch.cat([points.features, interpolate(coarse.features, coarse.pos, points.pos)], dim=2)
    torch.testing.assert_close(up(coarse, points).features, expt.nn.SharedMLP.forward(up, both).relu())
    each = expt.nn.SharedMLP.forward(down, torch.cat([points.pos, points.features], dim=2))
    torch.testing.assert_close(down(points), each.amax(dim=1).relu(), atol=1e-4, rtol=1e-4)


def test_a_packed_batch_gives_what_its_clouds_give_alone():
    torch.manual_seed(0)
    down, across = SetAbstraction([3, 8], 0.4, 8, stride=3, residual=True).eval(), InvertedResidual(8, 0.6).eval()
    edges, up, pool = EdgeConvolution(8, 8, 3).eval(), FeaturePropagation([11, 4]).eval(), GlobalPooling([4, 4]).eval()

    def network(pos, offsets=None):
        fine = up(edges(across(down(first := Points.of(pos, None, offsets)))), first)
        return fine.with_features(fine.features + fine.for_each_point(pool(fine))).as_output()

    clouds = [torch.rand(size, 3) for size in (50, 1, 23)]
    alone = torch.cat([network(cloud[None])[0] for cloud in clouds])
    torch.testing.assert_close(network(torch.cat(clouds), torch.tensor([50, 51, 74])), alone, atol=1e-5, rtol=1e-4)


def test_mistakes_are_named(points):
    with pytest.raises(expt.DataError, match="takes 4 channels, but its points have 5"):
        SetAbstraction([4, 8], 0.1)(points)
    with pytest.raises(expt.DataError, match="Pass on the offsets"):
        Points.of(torch.rand(9, 3))
    with pytest.raises(expt.ConfigError, match="stride must be"):
        SetAbstraction([4, 8], 0.1, stride=0)
    with pytest.raises(expt.ConfigError, match="one or more layers"):
        GlobalPooling([4])
    with pytest.raises(expt.DataError, match="takes 4 channels, but its points have 5"):
        EdgeConvolution(4, 8)(points)
    with pytest.raises(expt.DataError, match="takes 4 channels, but got 10"):
        FeaturePropagation([4, 8])(points, points)
    with pytest.raises(expt.DataError, match="takes Points, not a Tensor"):
        InvertedResidual(5, 0.1)(points.features)
    with pytest.raises(expt.DataError, match=r"\(clouds, points, channels\)"):
        points.with_features(points.features[0])
    with pytest.raises(expt.ConfigError, match="neighbours must be"):
        EdgeConvolution(4, 8, 0)


def test_packed_points_take_features_as_a_segmenter_returns_them():
    points, features = Points.of(torch.rand(9, 3), None, torch.tensor([4, 9])), torch.rand(9, 5)
    assert torch.equal(points.with_features(features).as_output(), features)


def test_an_edge_convolution_is_its_definition():
    torch.manual_seed(0)
    layer, x = EdgeConvolution(4, 7, neighbours=5).double(), torch.randn(2, 30, 4).double()
    nearest = torch.cdist(x, x).argsort(dim=2)[..., :5]
    others = x[torch.arange(2)[:, None, None], nearest]
    edges = torch.cat([others - x[:, :, None], x[:, :, None].expand_as(others)], dim=3)
    expected = torch.nn.functional.leaky_relu(layer.norm(layer.linear(edges).flatten(0, 2)), 0.2)
    torch.testing.assert_close(layer(Points(x[..., :3], x)).features, expected.view(2, 30, 5, 7).amax(dim=2))

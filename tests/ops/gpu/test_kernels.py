"""The Triton kernels against the reference, through the public functions."""

import copy
import shutil
from functools import partial

import pytest
import torch

from expt import ops
from expt.models import PointNeXtSegmenter
from expt.ops import offsets as offsets_module, packed
from expt.ops.gpu import checked

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # the interpreter's, on NaN
KINDS = ["even", "ties", "one point", "broken"]


def clouds(kind, count, size, device):
    points = torch.rand(count, size, 3, generator=torch.Generator().manual_seed(size))
    if kind == "ties":
        points = (points * 6).round() / 10
    if kind == "broken":
        points[0, size // 2, 1], points[0, -1, 0], points[-1, 0] = torch.nan, torch.inf, torch.nan
        points[0, size // 3] = 1e30
    return (points * 0 if kind == "one point" else points).to(device)


def ends(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0)


def assert_as_reference(function, *arguments, tolerance=0):
    with ops.reference_kernels():
        expected = function(*arguments)
    torch.testing.assert_close(function(*arguments), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 7, 131])
def test_dense_batches(device, launches, kind, size):
    points = clouds(kind, 2, size, device)
    queries = torch.cat([points[:, [0, size // 2, -1]], points[:, :1] + 0.05, points[:, :1] + 9], dim=1)
    assert_as_reference(ops.farthest_point_sample, points, min(size, 20))
    assert_as_reference(ops.knn, points, queries, min(size, 7))
    for radius, count in ((0.3, 5), (5, 150)):
        assert_as_reference(ops.ball_query, points, queries, radius, count)
    assert launches == ["_in_registers", "_nearest", "_ball", "_ball"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_with_offsets_is_one_launch(device, launches, kind):
    sizes, counts = [1, 260, 2, 128, 9], [1, 7, 2, 4, 5]
    points, offsets, own = clouds(kind, 1, sum(sizes), device)[0], ends(sizes, device).int(), ends(counts, device)
    assert_as_reference(packed.farthest_point_sample, points, offsets, own)
    queries = points[packed.farthest_point_sample(points, offsets.cpu(), own.cpu())]
    queries[-2] += 9
    assert_as_reference(packed.ball_query, points, offsets, queries, own, 0.3, 6)
    assert_as_reference(packed.knn, points, offsets, queries, own, 4)
    assert launches == ["_in_registers", "_in_registers", "_ball", "_nearest"]


@pytest.mark.parametrize("count", [1, 32, 33, 128, 129])
def test_any_number_of_neighbours(device, launches, count):
    points = clouds("ties", 1, 200, device)
    assert_as_reference(ops.knn, points, points[:, :2], count)
    assert launches == ["_nearest"] * (count <= 128)


@pytest.mark.parametrize("size", [256, 257, 1024, 1025, 4000, 8192, 8193, 100_001])
def test_sampling_at_any_size(device, launches, size):
    assert_as_reference(ops.farthest_point_sample, clouds("ties", 1, size, device), 6)
    assert launches[-1] == ("_in_registers" if size <= 8192 else "_in_tiles")


@pytest.mark.parametrize("kind", KINDS)
def test_sampling_in_tiles_of_several_blocks(device, launches, monkeypatch, kind):
    from expt.ops.gpu import search

    checked.farthest_point_sample(device, 10_000)
    monkeypatch.setattr(checked, "_SAMPLING_BLOCKS", ())
    monkeypatch.setattr(search, "_SAMPLING_TILES", 8)
    monkeypatch.setattr(search, "_SAMPLING_BLOCK", 16)
    sizes, counts = [1, 205, 17], [1, 40, 17]
    points = clouds(kind, 1, sum(sizes), device)[0]
    assert_as_reference(packed.farthest_point_sample, points, ends(sizes, device), ends(counts, device))
    assert launches == ["_places_on_curve", "_in_tiles"]


@pytest.fixture
def small_tiles(monkeypatch):
    """Four points to a tile, so that a few hundred have several rounds of groups."""
    from expt.ops.gpu import search

    monkeypatch.setattr(checked, "_MOST_TO_SCAN", 0)
    monkeypatch.setattr(
        checked, "_checked", lambda module, name, _, device, *variant: partial(getattr(search, name), *variant)
    )
    monkeypatch.setattr(search, "_TILE", 4)
    return search


@pytest.mark.parametrize("kind", KINDS)
def test_searching_in_boxes(device, launches, small_tiles, kind):
    sizes, counts = [1, 150, 2, 9], [1, 3, 1, 2]
    points, offsets, own = clouds(kind, 1, sum(sizes), device)[0], ends(sizes, device), ends(counts, device)
    queries = points[[0, 54, 81, 100, 151, 155, 161]]
    queries[-2] += 9
    assert_as_reference(packed.ball_query, points, offsets, queries, own, 0.3, 6)
    assert_as_reference(packed.knn, points, offsets, queries, own, 4)
    dense = points.view(2, -1, 3)
    assert_as_reference(ops.ball_query, dense, dense[:, :1], 0.5, 40)
    assert_as_reference(ops.knn, dense, dense[:, :1], 33)
    assert launches == ["_places_on_curve", "_in_boxes"] * 4


def test_a_query_in_a_scene_reads_no_more_points_as_the_scene_grows(device, launches, monkeypatch):
    from expt.ops.gpu import search

    reads, real = [], search.coordinates
    if device.type == "cpu":  # the interpreter runs a kernel as Python
        monkeypatch.setattr(search, "coordinates", lambda *arguments: reads.append(launches[-1]) or real(*arguments))
    counts = []
    for size in (10_000, 160_000):
        points = clouds("even", 1, size, device) * torch.tensor([size**0.5, size**0.5, 1], device=device)
        checked.knn(device, size, 16), checked.ball_query(device, size, 16)
        reads.clear()
        assert_as_reference(ops.knn, points, points[:, :6], 16)
        assert_as_reference(ops.ball_query, points, points[:, :6], 2.5, 16)
        counts.append(reads.count("_in_boxes"))
    assert launches == ["_places_on_curve", "_in_boxes"] * 4
    assert counts[1] <= 2 * counts[0] <= 2 * 12 * 16  # a scan would read 79 and 1,250 tiles for each query


def interpolated(values, *others):
    values = values.clone().requires_grad_()
    result = (ops.interpolate if values.ndim == 3 else packed.interpolate)(values, *others)
    weights = torch.linspace(-1, 1, result.numel(), device=result.device).view_as(result).mT.contiguous().mT
    return result, torch.autograd.grad(result, values, weights)[0]


@pytest.mark.parametrize(("kind", "size"), [("even", 1), ("even", 2), ("ties", 12), ("broken", 12)])
def test_interpolation_and_its_gradient(device, launches, kind, size):
    points, values = clouds(kind, 2, size, device), torch.randn(2, 35, size, device=device).mT
    queries = torch.cat([points[:, :1], clouds("even", 2, 10, device)], dim=1)
    assert_as_reference(interpolated, values, points, queries, tolerance=1e-5)
    assert launches == ["_nearest", "_interpolate", "_interpolate"]


def test_interpolation_with_offsets(device, launches):
    points, queries = clouds("even", 1, 13, device)[0], clouds("even", 1, 11, device)[0]
    arguments = points, ends([1, 10, 2], device), queries, ends([2, 6, 3], device)
    assert_as_reference(interpolated, torch.randn(13, 3, device=device), *arguments, tolerance=1e-5)
    assert launches == ["_nearest", "_interpolate", "_interpolate"]


def test_deterministic_mode_adds_no_gradient_atomically(device, launches):
    points, values = clouds("even", 1, 6, device), torch.randn(1, 6, 4, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_as_reference(interpolated, values, points, points + 0.1, tolerance=1e-5)
    finally:
        torch.use_deterministic_algorithms(False)
    assert launches == ["_nearest", "_interpolate"]


def test_interpolation_has_second_derivatives(device, launches):
    def second(values, points):
        values = values.clone().requires_grad_()
        loss = ops.interpolate(values, points, points[:, :4] + 0.1).square().sum()
        return torch.autograd.grad(torch.autograd.grad(loss, values, create_graph=True)[0].square().sum(), values)

    assert_as_reference(second, torch.randn(1, 6, 4, device=device), clouds("even", 1, 6, device), tolerance=1e-4)
    assert launches.count("_interpolate") == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_half_precision_is_widened_and_double_is_left_to_the_reference(device, launches, dtype):
    points, values = clouds("even", 1, 20, device).to(dtype), torch.randn(1, 20, 4, device=device).to(dtype)
    with torch.autocast(device.type, torch.float16):
        assert_as_reference(ops.farthest_point_sample, points, 5)
        assert_as_reference(ops.ball_query, points, points[:, :3], 0.4, 5)
        assert_as_reference(interpolated, values, points, points[:, :3] + 0.1, tolerance=1e-2)
    assert len(launches) == (0 if dtype == torch.float64 else 5)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_networks_outputs_and_gradients(device, launches, is_packed):
    torch.manual_seed(0)
    model = PointNeXtSegmenter(3, width=4, stages=2, radius=0.4, neighbours=4, dropout=0.0).to(device)
    pos = clouds("even", 2, 32, device)
    inputs = (pos.flatten(0, 1), None, ends([45, 19], device)) if is_packed else (pos,)

    def step():
        own = copy.deepcopy(model)
        logits = own(*inputs)
        return logits, torch.autograd.grad(logits.square().mean(), list(own.parameters()))

    assert_as_reference(step, tolerance=1e-3)
    assert launches == ["_in_registers", "_ball"] * 2 + ["_nearest", "_interpolate"] * 2 + ["_interpolate"] * 2


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a compiler")
def test_a_compiled_network_launches_the_same_kernels(device, launches):
    torch.manual_seed(0)
    model = PointNeXtSegmenter(3, width=4, stages=1, radius=0.4, neighbours=4, dropout=0.0).to(device)
    pos, offsets, results = clouds("even", 1, 40, device)[0], ends([25, 15], device), []
    for each in (model, torch.compile(model, fullgraph=True)):
        logits = each(pos, offsets=offsets)
        results.append((logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert sorted(launches) == sorted(["_in_registers", "_ball", "_nearest", "_interpolate", "_interpolate"] * 2)


def test_offsets_are_read_from_the_device_once_until_they_change(device, launches, monkeypatch):
    reads, read = [], offsets_module._read
    monkeypatch.setattr(offsets_module, "_read", lambda offsets: reads.append(offsets) or read(offsets))
    if device.type == "cpu":
        monkeypatch.setattr(offsets_module, "_is_worth_remembering", lambda offsets: True)
    model = PointNeXtSegmenter(3, width=4, stages=2, global_context=True).to(device).eval()
    pos, offsets = clouds("even", 1, 12, device)[0], ends([9, 3], device)
    model(pos, offsets=offsets)
    assert len(reads) == 1
    offsets[0] = 13
    with pytest.raises(ValueError, match="offsets that rise"):
        model(pos, offsets=offsets)
    offsets.data[0] = 9  # uncounted, as compiled code writes
    assert torch.ops.expt.thinned_offsets(offsets, 3, None).tolist() == [3, 4]


@pytest.mark.parametrize(
    "call",
    [
        lambda p, o: packed.farthest_point_sample(p, o, o * 2),
        lambda p, o: packed.farthest_point_sample(p[:, :2], o, o),
        lambda p, o: packed.ball_query(p, o + 1, p, o, 0.1, 2),
        lambda p, o: packed.ball_query(p, o, p, o[1:], 0.1, 2),
        lambda p, o: packed.ball_query(p, o, p, o, 0.1, 0),
        lambda p, o: packed.knn(p, o, p[1:], o, 2),
        lambda p, o: packed.knn(p, o, p, o, 0),
        lambda p, o: packed.knn(p, o, p.to("meta"), o, 2),
    ],
)
def test_bad_arguments_never_reach_a_kernel(device, launches, call):
    with pytest.raises(ValueError, match=r"cannot pick|expected|positive"):
        call(torch.rand(10, 3, device=device), ends([4, 6], device))
    assert launches == []


def test_too_few_values_never_reach_a_kernel(device, launches):
    points = clouds("even", 1, 4, device)
    with pytest.raises(ValueError, match="a row of values for each point"):
        ops.interpolate(points[:, :3], points, points)
    assert "_interpolate" not in launches


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_and_a_stream_that_are_not_the_default(launches):
    points = clouds("even", 4, 3000, "cuda:1")
    assert_as_reference(ops.farthest_point_sample, points, 500)
    torch.cuda.synchronize(1)
    with torch.cuda.stream(torch.cuda.Stream(1)):
        assert_as_reference(ops.knn, points, points, 8)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU: the interpreter would take hours")
def test_scenes_of_real_size(device, launches):
    sizes = [100_000, 300_001, 5]
    points, offsets, own = clouds("even", 1, sum(sizes), device)[0], ends(sizes, device), ends([3000, 999, 5], device)
    assert_as_reference(packed.farthest_point_sample, points, offsets, own)
    centres = points[packed.farthest_point_sample(points, offsets, own)]
    assert_as_reference(packed.ball_query, points, offsets, centres, own, 0.04, 32)
    assert_as_reference(packed.knn, points, offsets, centres, own, 16)

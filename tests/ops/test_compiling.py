"""The kernels as operators, which torch.compile runs through."""

import contextlib
import copy
import subprocess
import sys

import pytest
import torch

from expt import ops
from expt.models import DGCNN, PointNet2, PointNeXt, PointNeXtSegmenter
from expt.ops.dispatch import not_compiled

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = {
    "pointnext": lambda: PointNeXt(3, width=4, stages=2, radius=0.4, neighbours=4, dropout=0.0),
    "segmenter": lambda: PointNeXtSegmenter(3, width=4, stages=1, radius=0.4, dropout=0.0, global_context=True),
    "pointnet2": lambda: PointNet2(3, centres=(16, 4), neighbours=(4, 4), dropout=0.0),
    "dgcnn": lambda: DGCNN(3, widths=(4,), global_width=8, neighbours=3, dropout=0.0),
}


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()
    torch.manual_seed(0)


def operator_calls():
    points, queries = torch.rand(2, 9, 3, device=DEVICE), torch.rand(2, 4, 3, device=DEVICE)
    offsets, own = torch.tensor([7, 18], device=DEVICE), torch.tensor([3, 8], device=DEVICE)
    batch, found = (points.flatten(0, 1), offsets, queries.flatten(0, 1), own), ops.knn(points, queries, 3)
    return {
        "farthest_point_sample": (points, 4),
        "ball_query": (points, queries, 0.5, 3),
        "knn": (points, queries, 3),
        "packed_farthest_point_sample": (*batch[:2], own),
        "packed_ball_query": (*batch, 0.5, 3),
        "packed_knn": (*batch, 3),
        "interpolate": (torch.rand(2, 9, 5, device=DEVICE, requires_grad=True), points, queries, found),
        "interpolate_backward": (torch.rand(2, 4, 5, device=DEVICE, requires_grad=True), points, queries, found),
        "thinned_offsets": (offsets, 2, 4),
        "rows_of_maxima": (batch[0][None], offsets),
    }


def test_every_operator_is_registered_correctly():
    calls = operator_calls()
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("expt::")}
    assert registered == {f"expt::{name}" for name in calls}
    for name, arguments in calls.items():
        torch.library.opcheck(getattr(torch.ops.expt, name).default, arguments)


def batch(sizes, is_packed):
    if is_packed:
        return torch.rand(sum(sizes), 3, device=DEVICE), None, torch.tensor(sizes, device=DEVICE).cumsum(0)
    return (torch.rand(len(sizes), sizes[0], 3, device=DEVICE),)


def assert_same_step(model, compiled, inputs):
    results = []
    for each in (model, compiled):
        logits = each(*inputs)
        results.append([logits, torch.autograd.grad(logits.square().mean(), list(each.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [
        ("pointnext", False),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("segmenter", "pointnet2", "dgcnn")),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("pointnext", "segmenter", "pointnet2")),
    ],
)
def test_a_network_is_one_graph(name, is_packed):
    model = MODELS[name]().to(DEVICE)
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager", dynamic=is_packed)
    with ops.reference_kernels() if DEVICE == "cpu" else contextlib.nullcontext():  # the CPU's fused layers break it
        assert_same_step(model, compiled, batch([40, 21, 30, 33], is_packed))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_step(model, compiled, batch([40, 50, 19, 25, 31] if is_packed else [40] * 4, is_packed))


def test_a_function_that_is_not_compiled_runs_as_it_is_and_compiles_nothing_anew():
    seen = []

    @not_compiled
    def doubled(x):
        seen.append(torch.compiler.is_compiling())
        return torch.from_numpy(x.numpy() * 2)

    compiled = torch.compile(lambda x: doubled(x + 1) + 1, backend="eager")
    assert compiled(torch.ones(2)).tolist() == [5, 5]
    other = not_compiled(lambda x, y: x * y)  # the two share their wrapper's code
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert torch.compile(lambda x: other(x + 1, x), backend="eager")(torch.ones(3)).tolist() == [2, 2, 2]
    assert seen == [False]


@pytest.mark.slow
def test_using_the_kernels_imports_neither_compiler():
    script = (
        "import sys, torch; from expt.models import PointNeXtSegmenter as Net;"
        "Net(2, width=4, stages=1)(torch.rand(2, 16, 3)).sum().backward();"
        "print({'triton', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"

"""The fused kernels in float32 against plain PyTorch in float64."""

import copy

import pytest
import torch

from expt.nn import SharedMLP
from expt.ops.cpu import compiling as team


def mlp(widths, training):
    torch.manual_seed(0)
    model = SharedMLP(widths).train(training)
    for norm in model.norms:
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
            tensor.normal_()  # negative gains too
        norm.running_var.uniform_(0.5, 2)
    return model


def assert_same_function(model, call, inputs):
    found = []
    for dtype in (torch.float32, torch.float64):
        own, leaves = copy.deepcopy(model).to(dtype), [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = call(own, *leaves)
        assert ("BatchNorm" in graph_of(out.grad_fn)) == (dtype == torch.float64)
        out.backward(torch.linspace(-1, 2, out.numel(), dtype=dtype).view_as(out))
        found.append([out, *(x.grad for x in leaves), *(p.grad for p in own.parameters()), *own.buffers()])
    for tuned, exact in zip(*found, strict=True):
        assert (tuned - exact).abs().max() <= 1e-4 * exact.abs().max()


def graph_of(node):
    return " ".join([type(node).__name__, *(graph_of(each) for each, _ in node.next_functions if each)])


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("widths", [[8, 40], [8, 6, 12], [8, 64, 96], [8, 35, 50, 19]])
@pytest.mark.parametrize(("clouds", "radius", "count"), [(5, 0.05, 8), (5, 0.3, 8), (2, 2.0, 8), (1, 0.8, 150)])
def test_over_balls(training, widths, clouds, radius, count, threads):
    model, relu = mlp(widths, training), len(widths) == 2
    inputs = torch.rand(clouds, 160, 3), torch.randn(clouds, 160, 5)

    def call(own, pos, x):
        return own.max_over_balls(pos, x, pos[:, ::4], radius, count, 0.3, relu=relu)

    assert_same_function(model, call, inputs)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("widths", [[4, 9], [4, 6, 40, 33]])
@pytest.mark.parametrize(
    ("shape", "offsets"), [((3, 50), None), ((2, 300), None), ((1, 400), torch.tensor([1, 99, 400]))]
)
def test_over_clouds(training, widths, shape, offsets, threads):
    model = mlp(widths, training)
    assert_same_function(model, lambda own, x: own.max_over_clouds(x, offsets), [torch.randn(*shape, 4) + 3])


@pytest.mark.parametrize("frozen", range(3))
def test_one_norm_may_keep_its_running_statistics(frozen):
    model = mlp([4, 21, 22, 7], training=True)  # with few channels, a whole gradient can cancel to mere rounding
    model.norms[frozen].eval()
    assert_same_function(model, SharedMLP.max_over_clouds, [torch.randn(3, 20, 4)])


def test_a_wrong_width_is_refused():
    with pytest.raises(ValueError, match="expected 4 input channels, got 5"):
        mlp([4, 9], training=True).max_over_clouds(torch.randn(3, 20, 5))


def test_cumulative_running_statistics():
    model = mlp([4, 5, 6], training=True)
    for norm in model.norms:
        norm.momentum = None
    assert_same_function(model, SharedMLP.max_over_clouds, [torch.randn(3, 20, 4)])


@pytest.mark.parametrize("training", [True, False])
def test_nan_is_not_swallowed(training):
    x = torch.randn(2, 20, 4)
    x[0, 7, 1] = torch.nan
    assert mlp([4, 5, 6], training).max_over_clouds(x)[0].isnan().all()


def test_a_hooked_layer_is_really_called():
    model, seen = mlp([4, 5, 6], training=True), []
    model.linears[1].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    model.max_over_clouds(torch.randn(2, 20, 4))
    assert seen == [(40, 6)]


@pytest.mark.parametrize("place", ["linears", "norms"])
def test_layers_that_do_not_fit_each_other_get_torchs_error(place):
    model = mlp([4, 20, 6], training=True)
    if place == "linears":
        model.linears[1] = torch.nn.Linear(24, 6, bias=False)
    else:
        model.norms[0] = torch.nn.BatchNorm1d(24)
    with pytest.raises(RuntimeError, match="24"):
        model.max_over_clouds(torch.randn(2, 20, 4))


def test_a_norm_without_a_bias_and_a_single_row_are_left_to_torch():
    model, pos = mlp([3, 5, 6], training=True), torch.rand(1, 20, 3)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model.max_over_balls(pos, None, pos[:, :1], 0.5, 1, 1.0)
    model.norms[0].bias = None
    torch.testing.assert_close(model.max_over_clouds(pos), model(pos).max(dim=1).values)


@pytest.mark.parametrize("has_openmp", [True, False])
def test_threads_do_each_item_once_and_pass_errors_on(has_openmp, threads, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr(team, "openmp_parallel", lambda: None)
    done = []
    team.run_on_team(lambda start, stop: done.extend(range(start, stop)), 10)
    assert sorted(done) == list(range(10))
    with pytest.raises(ZeroDivisionError):
        team.run_on_team(lambda start, stop: 1 / (stop - 10), 10)

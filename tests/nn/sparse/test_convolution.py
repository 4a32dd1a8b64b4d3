import contextlib

import pytest
import torch
from torch.nn import functional

from expt import ConfigError, DataError, ops
from expt.nn import InverseConv3d, SpconvLinear, StridedConv3d, SubmanifoldConv3d, Voxels

EDGE, CORNER = 12, -6  # the dense grid; both divide by the strides


@pytest.fixture(params=["tuned", "reference"])
def _either_path(request):
    with ops.reference_kernels() if request.param == "reference" else contextlib.nullcontext():
        yield


def scattered(sizes=(900, 0, 1, 1300)):
    """Shuffled, partly negative, with clouds that overlap, and more than one block."""
    torch.manual_seed(0)
    cells = torch.cartesian_prod(*[torch.arange(CORNER, CORNER + EDGE)] * 3)
    return Voxels(torch.cat([cells[torch.randperm(len(cells))[:n]] for n in sizes]), torch.tensor(sizes).cumsum(0))


def places(voxels, stride):
    return voxels.cloud, *(voxels.grid - CORNER // stride).T


def dense(x, voxels, stride=1):
    volume = x.new_zeros(len(voxels.sizes), *[EDGE // stride] * 3, x.shape[1])
    return volume.index_put(places(voxels, stride), x).movedim(4, 1)


def read(volume, voxels, stride=1):
    return volume.movedim(1, 4)[places(voxels, stride)]


def assert_equals_dense(layer, voxels, rows, as_dense):
    x = torch.randn(rows, layer.in_channels, requires_grad=True)
    inputs = x, layer.weight, layer.bias
    exact = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = layer(x, voxels), as_dense(*exact)
    gradient = torch.randn_like(found)
    ours, theirs = torch.autograd.grad(found, inputs, gradient), torch.autograd.grad(expected, exact, gradient.double())
    for a, b in zip([found, *ours], [expected, *theirs], strict=True):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=1e-5 * float(b.detach().abs().max()))


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize(("inputs", "outputs", "size"), [(5, 7, 1), (1, 1, 3), (32, 64, 3), (70, 33, 3), (3, 32, 5)])
def test_a_submanifold_convolution_is_conv3d_at_its_voxels(inputs, outputs, size):
    voxels = scattered()

    def as_dense(x, weight, bias):
        return read(functional.conv3d(dense(x, voxels), weight.movedim(4, 1), bias, padding=size // 2), voxels)

    assert_equals_dense(SubmanifoldConv3d(inputs, outputs, size), voxels, len(voxels), as_dense)


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_strided_convolution_is_conv3d_and_its_inverse_the_transposed_one(stride):
    voxels = scattered()
    coarser, parents = voxels.coarser(stride)
    assert torch.equal(coarser.grid[parents], voxels.grid // stride)
    assert torch.equal(coarser.cloud[parents], voxels.cloud)
    assert len(coarser) == len(parents.unique())

    def down(x, weight, bias):
        return read(functional.conv3d(dense(x, voxels), weight.movedim(4, 1), bias, stride), coarser, stride)

    def up(x, weight, bias):
        return read(functional.conv_transpose3d(dense(x, coarser, stride), weight.movedim(4, 0), bias, stride), voxels)

    assert_equals_dense(StridedConv3d(6, 40, stride), voxels, len(voxels), down)
    assert_equals_dense(InverseConv3d(40, 6, stride), voxels, len(coarser), up)


def test_spconvs_kernel_of_one_is_read_as_in_by_out():
    layer = SpconvLinear(2, 3, bias=False)
    layer.load_state_dict({"weight": torch.arange(6.0).view(3, 1, 1, 1, 2)})
    assert layer(torch.eye(2)).tolist() == [[0, 1, 2], [3, 4, 5]]


def results(layers, x, voxels):
    first, down, up = layers
    out = up(down(first(x, voxels), voxels), voxels)
    return [out, *torch.autograd.grad(out.square().sum(), [x, *(layer.weight for layer in layers)])]


def three_layers(width):
    return SubmanifoldConv3d(width, width, 3), StridedConv3d(width, width), InverseConv3d(width, width)


def test_the_number_of_threads_changes_no_bit():
    grid = torch.randint(60, (9000, 3), generator=torch.Generator().manual_seed(0)).unique(dim=0)
    layers, x, found = three_layers(40), torch.randn(len(grid), 40, requires_grad=True), []
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(results(layers, x, Voxels(grid)))
    finally:
        torch.set_num_threads(before)
    with ops.reference_kernels():
        plain = results(layers, x, Voxels(grid))
    assert all(map(torch.equal, *found))
    torch.testing.assert_close(found[0], plain, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("sizes", [(0,), (0, 0)])
def test_no_voxels_give_no_rows_and_zero_gradients(sizes):
    out, _, *of_weights = results(three_layers(4), torch.zeros(0, 4, requires_grad=True), scattered(sizes))
    assert out.shape == (0, 4)
    assert not any(gradient.any() for gradient in of_weights)


def test_gradients_of_gradients():
    voxels, layer = scattered((300,)), SubmanifoldConv3d(2, 3, 3)

    def second(x):
        (gradient,) = torch.autograd.grad(layer(x.requires_grad_(), voxels).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), layer.weight)[0]

    found = second(x := torch.randn(300, 2))
    layer.double()
    torch.testing.assert_close(found, second(x.detach().double()).float(), rtol=1e-4, atol=1e-4)
    few = Voxels(torch.tensor([[0, 0, 0], [0, 1, 1], [1, 1, 2]]))
    assert torch.autograd.gradgradcheck(
        lambda x, weight: torch.func.functional_call(layer, {"weight": weight}, (x, few)),
        (torch.randn(3, 2, dtype=torch.float64, requires_grad=True), layer.weight),
        fast_mode=True,
    )


@pytest.mark.usefixtures("_either_path")
def test_autocast_and_strided_views():
    voxels, layers, x = scattered((400,)), three_layers(8), torch.randn(8, 400, requires_grad=True).T
    expected = results(layers, x.contiguous(), voxels)
    torch.testing.assert_close(results(layers, x, voxels), expected)
    with torch.autocast("cpu", torch.bfloat16):
        found = results(layers, x.bfloat16(), voxels)
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < 0.03 * b.norm()


def test_a_value_that_is_not_finite_reaches_only_its_neighbours():
    voxels, x = scattered((900,)), torch.randn(900, 3)
    x[17, 1] = torch.nan
    is_near = (voxels.grid - voxels.grid[17]).abs().amax(1) <= 1
    assert torch.equal(SubmanifoldConv3d(3, 5, 3)(x, voxels).isnan().any(1), is_near)


def test_what_does_not_fit_is_refused():
    voxels, layer = scattered((9,)), SubmanifoldConv3d(4, 4, 3)
    for x in (torch.zeros(8, 4), torch.zeros(9, 5), torch.zeros(1, 9, 4)):
        with pytest.raises(DataError, match=r"features of shape \(9, 4\)"):
            layer(x, voxels)
    with pytest.raises(DataError, match="float64 features"):
        layer(torch.zeros(9, 4).double(), voxels)
    for size, message in ((2, "odd kernel_size"), (17, "<= 15"), (-1, ">= 1")):
        with pytest.raises(ConfigError, match=message):
            SubmanifoldConv3d(4, 4, size)

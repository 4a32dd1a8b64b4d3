import copy

import pytest
import torch

import expt
from benchmarks.plain_networks import PlainPointNet, PlainPointNet2, PlainPointNeXt
from expt.models import PointNet, PointNet2, PointNeXt

MODELS = {
    "pointnext": lambda **arguments: PointNeXt(5, width=8, **arguments),
    "pointnet2": lambda **arguments: PointNet2(5, centres=(32, 8), neighbours=(8, 8), **arguments),
    "pointnet": lambda **arguments: PointNet(5, input_transform=True, feature_transform=True, **arguments),
}


@pytest.mark.parametrize(("width", "count"), [(32, 1_373_512), (64, 4_523_112)])
def test_pointnext_has_the_published_size(width, count):
    assert sum(parameter.numel() for parameter in PointNeXt(40, width=width).parameters()) == count


def outputs_gradients_statistics(model, pos):
    logits = model(pos)
    torch.nn.functional.cross_entropy(logits, torch.arange(len(pos)) % 5).backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return logits, gradients, torch.cat([buffer.flatten() for buffer in model.buffers()])


def assert_agree(model, exact, pos, limits):
    found = outputs_gradients_statistics(model, pos), outputs_gradients_statistics(exact, pos.double())
    for ours, theirs, limit in zip(*found, limits, strict=True):
        assert (ours - theirs).norm() <= limit * theirs.norm()


# One maximum or ReLU that rounding flips moves the gradients by more than rounding does.
FLOAT32 = (1e-4, 2e-2, 1e-5)


@pytest.mark.parametrize(("dtype", "limits"), [(torch.float32, FLOAT32), (torch.float64, (1e-10,) * 3)])
def test_pointnext_is_the_independently_written_plain_network(dtype, limits):
    torch.manual_seed(0)
    model, plain = PointNeXt(5, width=8, dropout=0.0).to(dtype), PlainPointNeXt(5, width=8, dropout=0.0).double()
    for block in model.blocks:
        block.skip.reset_parameters()  # at zero, a wrong skip path would not show
    plain.load_state_dict(model.state_dict())
    assert_agree(model, plain, (torch.rand(12, 256, 3) * 0.6).to(dtype), limits)


@pytest.mark.parametrize(
    ("network", "plain", "sizes"),
    [(PointNet, PlainPointNet, {}), (PointNet2, PlainPointNet2, {"centres": (32, 8), "neighbours": (8, 8)})],
)
def test_the_other_benchmarked_networks_are_their_plain_ones(network, plain, sizes):
    torch.manual_seed(0)
    model, exact = network(5, dropout=0.0, **sizes), plain(5, dropout=0.0, **sizes).double()
    exact.load_state_dict(model.state_dict())
    assert_agree(model, exact, torch.rand(12, 160, 3) * 0.6, FLOAT32)


def test_pointnext_can_start_as_the_plain_network_does():
    torch.manual_seed(0)
    model = PointNeXt(5, width=8, initial_values="torch")
    torch.manual_seed(0)
    torch.testing.assert_close(model.state_dict(), PlainPointNeXt(5, width=8).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_tuned_and_reference_paths_agree(name):
    torch.manual_seed(0)
    model = MODELS[name](dropout=0.0)
    assert_agree(model, copy.deepcopy(model).double(), torch.rand(12, 128, 3) * 0.6, FLOAT32)


@pytest.mark.parametrize("name", MODELS)
def test_features_batch_mates_and_autocast(name):
    torch.manual_seed(0)
    model, pos, x = MODELS[name](in_channels=5).eval(), torch.rand(3, 40, 3), torch.rand(3, 40, 2)
    logits = model(pos, x)
    torch.testing.assert_close(model(torch.cat([pos, x], dim=2)[1:2]), logits[1:2])
    assert not torch.equal(model(pos, x + 1), logits)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(pos, x)
    rounded.sum().backward()
    torch.testing.assert_close(rounded.float(), logits, atol=0.02, rtol=0.05)
    with pytest.raises(expt.DataError, match=r"\(clouds, points, 5\).*\(3, 40, 3\)"):
        model(pos)

"""What is reported as loaded in full computes what the file's network did."""

import itertools

import pytest
import torch
from torch import nn

import expt
from tests.ckpt.pretrained.nets import refusal
from tests.harness import result
from tests.manual.pages import File, shown


def trained(network, shape):
    """Its norms' statistics hold the biases before them."""
    torch.manual_seed(0)
    for _ in range(30):
        network(torch.randn(shape))
    return network.eval()


class Block(nn.Module):
    def __init__(self, bias, between=lambda x: x, shortcut=False):
        super().__init__()
        self.norm, self.other_norm = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.inner = nn.Sequential(nn.Conv2d(3, 4, 3, bias=bias))
        self.between, self.shortcut = between, shortcut
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls.add_(1)
        x = self.between(self.inner(x))
        return self.other_norm(self.norm(x).relu()) + (x if self.shortcut else 0)


def test_convolutions_with_biases_load_into_a_shared_mlp_and_back():
    layers = nn.Conv1d(3, 8, 1), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 5, 1), nn.BatchNorm1d(5)
    theirs, ours, x = (
        trained(nn.Sequential(*layers), (4, 3, 9)),
        expt.nn.SharedMLP([3, 8, 5]).eval(),
        torch.randn(2, 7, 3),
    )
    names = {"0": "linears.0", "1": "norms.0", "3": "linears.1", "4": "norms.1"}
    report = expt.load_weights(
        ours, theirs.state_dict(), strict=True, rules={k: {"rename": k, "to": v} for k, v in names.items()}
    )
    torch.testing.assert_close(ours(x), theirs(x.mT).mT)
    assert "(100.0%)" in str(report)
    assert "linears.1.bias: folded into norms.1" in str(report)
    assert report.converted["linears.0.weight"] == "(8, 3, 1) as (8, 3)"
    expt.load_weights(again := nn.Conv2d(3, 8, 1, bias=False), ours.linears[0].state_dict(), strict=True)
    assert torch.equal(again.weight[:, :, 0, 0], ours.linears[0].weight)


def test_a_bias_goes_into_the_norm_that_the_code_applies_next():
    theirs, ours, x = trained(Block(True), (4, 3, 6, 6)), Block(False).eval(), torch.randn(2, 3, 5, 5)
    state = {key: value.clone() for key, value in theirs.state_dict().items()}
    assert expt.load_weights(ours, theirs.state_dict()).converted == {"inner.0.bias": "folded into norm"}
    torch.testing.assert_close(theirs.state_dict(), state)
    assert ours.calls == 30
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    "options", [{"between": torch.relu}, {"shortcut": True}, {"between": lambda x: x if x.sum() > 0 else -x}]
)
def test_a_bias_that_cannot_be_folded_never_passes_for_loaded(options):
    stored = trained(Block(True, **options), (4, 3, 6, 6)).state_dict()
    ours = Block(False, **options)
    assert "no place for inner.0.bias" in refusal(ours, stored)
    report = expt.load_weights(ours, stored, accept="lost_weights")
    assert (report.unexpected, report.converted) == (["inner.0.bias"], {})
    assert report.share < 1
    assert "100" not in str(report).splitlines()[0]
    assert torch.equal(ours.norm.running_mean, stored["norm.running_mean"])


@pytest.mark.parametrize(
    ("change", "rules"),
    [
        ({"scale.gamma": torch.ones(4)}, {}),
        ({"a.b": torch.ones(4)}, {"a": {"drop": "a"}}),
        ({"norm.running_var": None}, {}),
    ],
)
def test_whatever_is_left_out_or_missing_takes_the_100_from_the_headline(change, rules):
    stored = {key: value for key, value in (Block(False).state_dict() | change).items() if value is not None}
    headline = str(expt.load_weights(Block(False), stored, rules=rules)).splitlines()[0]
    assert "%" not in headline
    assert "outputs may differ" in headline


def test_a_layer_that_is_used_twice_still_lies_between():
    relu = nn.ReLU()
    theirs, ours = (nn.Sequential(relu, nn.Linear(4, 4, bias), relu, nn.BatchNorm1d(4)) for bias in (True, False))
    assert "no place for 1.bias" in refusal(ours, theirs.state_dict())


class Clamped(Block):
    def forward(self, x):
        return self.other_norm(self.norm(self.inner(x) if self.training else self.inner(x).relu()))


class ByArgument(Block):
    def forward(self, x, domain=None):
        first, second = (self.norm, self.other_norm) if domain is None else (self.other_norm, self.norm)
        return second(first(self.inner(x)).relu())


class ByAttribute(Block):
    domain = 0

    def forward(self, x):
        return (self.norm, self.other_norm)[self.domain](self.inner(x))


def with_shared_norm(bias):
    first = nn.Sequential(nn.Conv2d(4, 4, 1, bias=bias), norm := nn.BatchNorm2d(4))
    return nn.ModuleDict({"a": first, "b": nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), norm)})


def across_the_channels(bias):
    return nn.Sequential(nn.Linear(4, 4, bias), nn.BatchNorm2d(4))


@pytest.mark.parametrize("build", [Clamped, ByArgument, ByAttribute, with_shared_norm, across_the_channels])
def test_a_bias_is_not_folded_unless_one_norm_always_takes_it_away(build):
    assert "accept=[lost_weights]" in refusal(build(False), build(True).state_dict())


def test_a_bias_follows_the_module_that_calls_the_parts_of_another():
    class Outer(nn.Module):
        def __init__(self, bias):
            super().__init__()
            self.block = Block(bias)

        def forward(self, x):
            return self.block.norm(self.block.other_norm(self.block.inner(x)).relu())

    theirs, ours, x = trained(Outer(True), (4, 3, 6, 6)), Outer(False).eval(), torch.randn(2, 3, 5, 5)
    expt.load_weights(ours, theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


class Conv1D(nn.Module):
    """The linear layer of transformers' GPT-2."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.nf, self.bias = outputs, nn.Parameter(torch.randn(outputs))
        self.weight = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


def pointwise(kind, widths):
    """A chain of layers, and its function of rows."""
    is_convolution = kind in (nn.Conv1d, nn.ConvTranspose1d)
    chain = nn.Sequential(*(kind(*pair, *[1] * is_convolution) for pair in itertools.pairwise(widths)))
    return chain, (lambda x: chain(x.mT).mT) if is_convolution else chain


@pytest.mark.parametrize("stored", [nn.Linear, Conv1D, nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize("own", [nn.Linear, Conv1D, nn.Conv1d, nn.ConvTranspose1d])
def test_a_square_weight_is_laid_out_like_its_neighbours(stored, own):
    (theirs, expected), (ours, found) = pointwise(stored, [3, 4, 4, 5]), pointwise(own, [3, 4, 4, 5])
    expt.load_weights(ours, theirs.state_dict(), strict=True)
    torch.testing.assert_close(found(x := torch.randn(7, 3)), expected(x))


@pytest.mark.parametrize(("stored", "action"), [(nn.ConvTranspose1d, "transpose"), (nn.Conv1d, "as_is")])
def test_a_square_convolution_alone_needs_a_rule(stored, action):
    (theirs, expected), (ours, found) = pointwise(stored, [4, 4]), pointwise(nn.Linear, [4, 4])
    assert f"{{{action}:0}}" in refusal(ours, theirs.state_dict())
    expt.load_weights(ours, theirs.state_dict(), rules={"a": {action: 0}})
    torch.testing.assert_close(found(x := torch.randn(7, 4)), expected(x))


def test_the_bias_of_a_sparse_convolution_is_folded():
    class Sparse(nn.Module):
        def __init__(self, bias):
            super().__init__()
            self.conv, self.norm = expt.nn.SubmanifoldConv3d(3, 4, 3, bias), nn.BatchNorm1d(4)

        def forward(self, x, voxels):
            return self.norm(self.conv(x, voxels))

    theirs, ours, (voxels, _) = Sparse(True).eval(), Sparse(False).eval(), expt.nn.voxelise(torch.rand(99, 3), 0.2)
    assert expt.load_weights(ours, theirs.state_dict()).converted == {"conv.bias": "folded into norm"}
    torch.testing.assert_close(ours(x := torch.randn(len(voxels), 3), voxels), theirs(x, voxels))


def test_a_wider_convolution_is_no_linear_layer():
    with pytest.raises(expt.ConfigError, match="does not fit"):
        expt.load_weights(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), {"0.weight": torch.ones(4, 3, 3)})


@pytest.mark.slow
def test_the_published_pointnet_scores_as_it_did_with_the_manuals_overrides(project, real_data):
    if not (weights := real_data / "weights" / "learning3d_pointnet_modelnet40.t7").exists():
        pytest.skip(f"needs {weights}")
    [recipe] = [each for each in shown("docs/weights.md") if isinstance(each, File) and "learning3d" in str(each.name)]
    (project.folder / recipe.name).write_text(recipe.text)
    assert "(100.0%)" in project.run("experiment=learning3d_pointnet", f"ckpt.init.path={weights}").out
    rows = expt.evaluate(project.latest, split="test").splits["test"].samples
    assert sum(row["correct"] for row in rows[::4]) / len(rows[::4]) == pytest.approx(0.875, abs=0.002)
    assert result(project.latest)["metrics"]["test/acc"] > 0.86


class Taps(nn.Module):
    """A user's own linear layer, whose weight is (outputs, taps, inputs)."""

    input_axis = -1

    def __init__(self, inputs, bias):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 2, inputs))
        self.bias = nn.Parameter(torch.randn(4)) if bias else None

    def forward(self, x):
        return nn.functional.linear(x.flatten(1), self.weight.flatten(1), self.bias)


def test_a_layer_of_ones_own_that_names_its_input_axis_is_adapted_and_folded():
    theirs = trained(nn.Sequential(Taps(3, bias=True), nn.BatchNorm1d(4)), (8, 2, 3))
    ours, x = nn.Sequential(Taps(5, bias=False), nn.BatchNorm1d(4)).eval(), torch.randn(6, 2, 5)
    report = expt.load_weights(ours, theirs.state_dict(), input_layer="adapt")
    assert (report.mismatched["0.weight"].action, report.converted) == ("adapted", {"0.bias": "folded into 1"})
    torch.testing.assert_close(ours(x), theirs(x[..., :3]))

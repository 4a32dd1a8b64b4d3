import copy

import numpy as np
import pytest
import torch

from expt import ConfigError, DataError, ops
from expt.models import PointTransformerV3, SpUNet
from expt.nn import Voxels, voxelise
from expt.transforms import GridSample
from tests.models import pointcept

PUBLISHED = {
    "spunet34": (SpUNet, {}, 39_157_844),
    "ptv3": (PointTransformerV3, {}, 46_166_272),
    "ptv3-v151": (PointTransformerV3, {"variant": "v1.5.1"}, 46_166_272),
    "ptv3-rpe-v151": (
        PointTransformerV3,
        {"variant": "v1.5.1", "patch_size": 128, "relative_positions": True},
        46_189_708,
    ),
    "ptv3m2": (PointTransformerV3, {"variant": "m2"}, 46_142_496),
}
LEVELS = {"widths": [16, 16, 32], "decoder_widths": [16, 16], "decoder_depths": [1, 2]}
PTV3 = LEVELS | {"depths": [4, 1, 2], "patch_size": 24, "drop_path": 0.0}
SMALL = {
    "spunet": (SpUNet, LEVELS | {"depths": [1, 2]}),
    "m1": (PointTransformerV3, PTV3),
    "v1.5.1": (PointTransformerV3, PTV3 | {"variant": "v1.5.1", "relative_positions": True}),
    "m2": (PointTransformerV3, PTV3 | {"variant": "m2"}),
}


def small(name, **arguments):
    torch.manual_seed(0)
    kind, sizes = SMALL[name]
    return kind(5, **{"in_channels": 5, "voxel_size": 0.05} | sizes | arguments)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_networks_have_the_published_sizes(name):
    kind, arguments, count = PUBLISHED[name]
    with torch.device("meta"):
        assert sum(each.numel() for each in kind(20, 6, **arguments).backbone.parameters()) == count


@pytest.mark.parametrize("name", PUBLISHED)
@torch.no_grad()
def test_the_outputs_are_pointcepts(name):
    golden, (kind, arguments, _) = np.load(pointcept.described("golden.npz")), PUBLISHED[name]
    with torch.device("meta"):
        backbone = kind(20, 6, **arguments).backbone.eval()
    backbone.load_state_dict(pointcept.weights(name), assign=True)
    voxels = Voxels(torch.from_numpy(golden["grid"]), torch.from_numpy(np.bincount(golden["batch"]).cumsum()))
    of_batch = {} if kind is SpUNet else {"reach": int(voxels.grid.max())}
    if "rpe" in name:
        of_batch["patch_sizes"] = [min(128, *voxels.coarser(2**level)[0].sizes) for level in range(5)]
    found, expected = backbone(torch.from_numpy(golden["feat"]), voxels, **of_batch)[::8], torch.tensor(golden[name])
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("name", SMALL)
@torch.no_grad()
def test_a_clouds_prediction_depends_on_neither_its_batch_mates_nor_its_order(name):
    model, sizes = small(name).eval(), [90, 300, 0, 1, 3, 41]
    pos = [(torch.rand(size, 3) - 0.5) * edge for size, edge in zip(sizes, [30, 0.5, 1, 1, 1, 0.2], strict=True)]
    x, pos[0] = [torch.rand(size, 2) for size in sizes], pos[0] + 5000
    together = model(torch.cat(pos), torch.cat(x), offsets=torch.tensor(sizes).cumsum(0))
    alone = [model(p.flip(0)[None], f.flip(0)[None])[0].flip(0) for p, f in zip(pos, x, strict=True)]
    assert together.shape == (sum(sizes), 5)
    torch.testing.assert_close(together, torch.cat(alone), rtol=1e-4, atol=1e-6)
    with torch.enable_grad():
        torch.testing.assert_close(model(pos[1][None], x[1][None])[0], alone[1], rtol=1e-4, atol=1e-6)


def gradients(model, inputs):
    torch.manual_seed(1)
    scores = model(inputs).flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)) % 5)
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])


@pytest.mark.parametrize("name", SMALL)
def test_training_is_the_references_and_repeats_exactly(name):
    model, inputs = small(name), torch.rand(3, 200, 5) * 0.5
    found = gradients(model, inputs)
    assert torch.equal(found, gradients(model, inputs))
    with ops.reference_kernels():
        assert (found - gradients(copy.deepcopy(model).double(), inputs.double())).norm() < 1e-3 * found.norm()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.cosine_similarity(found, gradients(model, inputs), dim=0) > 0.9
        with torch.no_grad():
            rounded = model.eval()(inputs)
    torch.testing.assert_close(rounded.float(), model(inputs), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ["spunet", "m1"])
def test_a_cloud_of_one_voxel_trains(name):
    assert gradients(small(name), torch.rand(1, 7, 5) * 0.01).isfinite().all()


def test_training_draws_the_curves_and_drops_single_voxels():
    inputs = torch.rand(1, 200, 5) * 0.5
    model = small("m2")  # which has no batch statistics
    assert not torch.allclose(model(inputs), model(inputs))
    block = small("m2", drop_path=0.5).backbone.dec.dec1.block0
    factors = block._dropped(torch.ones(400, 16))
    assert factors.unique(dim=0).tolist() == [[0] * 16, [2] * 16]


def test_the_inputs_are_those_that_the_settings_name():
    pos, x = torch.tensor([[[0.01, -0.01, 0.0], [0.03, -0.03, 0.0]]]), torch.tensor([[[1.0, 10], [3, 30]]])
    for arguments, expected in (
        ({}, [0.9, 1.1, 0.5, 2, 20]),
        ({"coordinates": "absolute", "feature_order": [1]}, [0.02, -0.02, 0, 20]),
        ({"coordinates": "none", "feature_order": [1, 0]}, [20, 2]),
    ):
        model, seen = small("spunet", **arguments), []
        model.backbone.conv_input.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0]))
        model(pos, x)
        torch.testing.assert_close(seen, [torch.tensor([expected]).float()])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("spunet", {"depths": [1]}, "an entry for each level"),
        ("m1", {"depths": [1]}, "an entry for each level"),
        ("m1", {"head_width": 5}, "does not divide"),
        ("m1", {"variant": "v151"}, "variant must be"),
        ("m1", {"feature_order": [2]}, "the data's 2 features"),
        ("m1", {"coordinates": "none", "in_channels": 3}, "no input"),
    ],
)
def test_bad_settings_are_refused(name, arguments, message):
    with pytest.raises(ConfigError, match=message):
        small(name, **arguments)


def test_the_curves_refuse_negative_voxels():
    with pytest.raises(DataError, match="start at 0"):
        small("m1").backbone(torch.zeros(1, 5), Voxels(torch.tensor([[0, -1, 0]])))


@pytest.mark.parametrize("random", [False, True])
def test_grid_sampling_leaves_one_point_in_every_voxel_of_a_network(random):
    np.random.seed(0)
    pos = np.random.uniform(-0.33, 0.2, (3000, 3)).astype(np.float32)
    first, second = (GridSample(0.05, random)({"pos": pos, "y": np.arange(3000)}) for _ in range(2))
    before, after = (voxelise(torch.from_numpy(each), 0.05)[0] for each in (pos, first["pos"]))
    assert torch.equal(before.grid, after.grid)
    assert np.array_equal(first["pos"], pos[first["y"]])
    assert len(first["y"]) == len(before)
    assert np.array_equal(first["y"], second["y"]) != random

import copy

import pytest
import torch

from expt.models import DGCNN, PointNeXt, PointNeXtSegmenter
from tests.models.test_models import MODELS as CLASSIFIERS

MODELS = CLASSIFIERS | {
    "dgcnn": lambda **arguments: DGCNN(5, widths=(8, 16), global_width=32, neighbours=6, **arguments),
    "deep": lambda **arguments: PointNeXt(5, width=8, stages=2, depths=[1, 2], **arguments),
    "segmenter": lambda **arguments: PointNeXtSegmenter(5, width=8, stages=2, global_context=True, **arguments),
    "deep segmenter": lambda **arguments: PointNeXtSegmenter(5, width=8, stages=2, depths=[1, 1], **arguments),
}


def unsettled(name, **arguments):
    """With no parameter left at zero, where it would hide a branch."""
    torch.manual_seed(0)
    model = MODELS[name](dropout=0.0, **arguments)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_clouds_prediction_does_not_depend_on_its_batch_mates(name):
    model, sizes = unsettled(name, in_channels=5).eval(), [90, 200, 1, 3, 41]
    pos, x = [torch.rand(size, 3) * 0.5 for size in sizes], [torch.rand(size, 2) for size in sizes]
    pos[0] += 5000
    together = model(torch.cat(pos), torch.cat(x), offsets=torch.tensor(sizes).cumsum(0))
    alone = torch.cat([model(p[None], f[None]).flatten(0, -2) for p, f in zip(pos[1:], x[1:], strict=True)])
    torch.testing.assert_close(together[-len(alone) :], alone, rtol=1e-5, atol=1e-6)


def flat_results(model, *inputs):
    logits = model(*inputs).flatten(0, -2)
    torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) % 5).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [torch.cat([each.flatten() for each in group]) for group in ([logits], gradients, model.buffers())]


@pytest.mark.parametrize("name", MODELS)
def test_training_on_concatenated_clouds_is_the_plain_training_on_stacked_ones(name):
    model, pos = unsettled(name), torch.rand(12, 96, 3) * 0.4
    exact = flat_results(copy.deepcopy(model).double(), pos.double())
    found = flat_results(model, pos.flatten(0, 1), None, 96 * torch.arange(1, 13))
    for ours, theirs, limit in zip(found, exact, (1e-3, 3e-2, 1e-4), strict=True):
        assert (ours - theirs).norm() <= limit * theirs.norm()


@pytest.mark.parametrize("name", ["dgcnn", "segmenter", "deep segmenter"])
def test_autocast(name):
    model, pos, offsets = unsettled(name).eval(), torch.rand(150, 3), torch.tensor([100, 150])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(pos, offsets=offsets)
    rounded.sum().backward()
    torch.testing.assert_close(rounded.float(), model(pos, offsets=offsets), atol=0.02, rtol=0.05)


@pytest.mark.parametrize(("depths", "millions"), [(None, 0.8), ([1, 2, 1, 1], 3.8), ([2, 4, 2, 2], 7.1)])
def test_the_segmenters_have_the_published_sizes(depths, millions):
    model = PointNeXtSegmenter(13, in_channels=4, depths=depths)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions

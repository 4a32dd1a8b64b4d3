"""Small networks, and ways to compare their weights."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import expt


def net(seed=0, classes=4, channels=3, width=6):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
    parts = {"stem": nn.Conv2d(channels, width, 3), "flat": nn.Flatten(), "body": body}
    model = nn.Sequential(OrderedDict(**parts, head=nn.Linear(width, classes)))
    for tensor in model.state_dict().values():
        tensor += (torch.rand(tensor.shape) + seed).to(tensor.dtype) / 10 if tensor.is_floating_point() else seed
    return model


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_same(first, second):
    states = (each.state_dict() if isinstance(each, nn.Module) else each for each in (first, second))
    torch.testing.assert_close(*map(dict, states), atol=0, rtol=0)


def refusal(model, source, **settings):
    """The message of a load that must fail and leave the model as it was."""
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(expt.ExptError) as caught:
        expt.load_weights(model, source, **settings)
    assert caught.value.exit_status == 2
    assert_same(model, before)
    assert all(parameter.requires_grad for parameter in model.parameters())
    return str(caught.value)

import functools

import pytest
import torch
from torch import nn

import expt
from expt.engine.optimizers import Optimizer
from tests.small import mlp


def made(kind, model, **settings):
    factory = functools.partial(kind, lr=0.1, **settings)
    named = dict(model.named_parameters())
    groups, names = expt.ParamGroups().split(model, named, True), {each: name for name, each in named.items()}
    return Optimizer(
        "main", expt.ExtraOptim(factory, (), expt.sched.Constant()), groups, names, expt.Timeline(1, 1, 1), 2
    )


def train(optimizer, steps, skipping=()):
    for step in steps:
        for number, parameter in enumerate(optimizer.parameters):
            gradient = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(10 * step + number))
            parameter.grad = None if (step, number) in skipping else gradient
        optimizer.step(0.0, None)
    return optimizer.parameters


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.Adagrad, {}),
    ],
)
def test_fused_by_default_and_equal_to_the_plain_one_also_when_a_parameter_joins_late(kind, settings):
    fused, plain = made(kind, mlp(), **settings), made(kind, mlp(), **settings, fused=False)
    torch.testing.assert_close(*(train(each, range(4), skipping={(0, 1)}) for each in (fused, plain)))
    assert [{group["fused"] for group in each.inner.param_groups} for each in (fused, plain)] == [{True}, {False}]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("settings", [{}, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.7), "eps": 0.1}])
def test_adam_gives_the_bits_of_torchs_fused_step(kind, settings):
    direct, wrapped = (made(kind, mlp(), weight_decay=0.1, **settings, fused=fused) for fused in (None, True))
    for each in (direct, wrapped):
        train(each, range(5), skipping={(2, 1)})
    torch.testing.assert_close(direct.parameters, wrapped.parameters, atol=0, rtol=0)
    torch.testing.assert_close(direct.state_dict()["state"], wrapped.state_dict()["state"], atol=0, rtol=0)


def test_hooks_on_the_step_are_called():
    optimizer, calls = made(torch.optim.AdamW, mlp()), []
    optimizer.inner.register_step_post_hook(lambda *_: calls.append(None))
    train(optimizer, range(3))
    assert len(calls) == 3


class Own(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("kind", "settings", "dtype"),
    [
        (torch.optim.AdamW, {"foreach": True}, torch.float32),
        (torch.optim.AdamW, {"foreach": False}, torch.float32),
        (torch.optim.AdamW, {"differentiable": True}, torch.float32),
        (torch.optim.AdamW, {}, torch.bfloat16),
        (Own, {}, torch.float32),
    ],
)
def test_not_fused_against_a_choice_or_without_a_kernel(kind, settings, dtype):
    assert not any(group["fused"] for group in made(kind, mlp().to(dtype), **settings).inner.param_groups)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients_take_the_plain_path(kind):
    model = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    optimizer = made(kind, model)
    model(torch.tensor([1])).sum().backward()
    optimizer.step(0.0, None)
    assert model.weight[:, 0].tolist() == pytest.approx([0, -0.1, 0])


@pytest.mark.parametrize(("before", "after"), [({"fused": False}, {}), ({}, {"fused": False})])
def test_state_goes_between_fused_and_plain_whatever_its_strides(before, after):
    first, second = made(torch.optim.AdamW, mlp(), **before), made(torch.optim.AdamW, mlp(), **after)
    for source, target in zip(train(first, range(2)), second.parameters, strict=True):
        target.data.copy_(source)
    state = first.state_dict()
    state["state"] = {
        name: {key: value.t().clone(memory_format=torch.contiguous_format).t() for key, value in values.items()}
        for name, values in state["state"].items()
    }
    second.load_state_dict(state)
    torch.testing.assert_close(train(second, range(2, 4)), train(first, range(2, 4)))
    assert second.inner.param_groups[0]["fused"] is after.get("fused", True)


def test_a_fused_step_counts_as_a_change_for_autograd():
    model = mlp()
    loss = model(torch.ones(1, 5)).sum()
    train(made(torch.optim.AdamW, model), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

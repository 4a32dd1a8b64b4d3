import copy

import pytest
import torch

import expt
from tests.ckpt.pretrained.nets import assert_same, net, prefixed, refusal

GROUPINGS = {
    "one group": lambda model: model.parameters(),
    "by decay": lambda model: [{"params": [p for p in model.parameters() if (p.ndim > 1) == big]} for big in (0, 1)],
    "by depth": lambda model: [{"params": list(part.parameters())} for part in (model.stem, model.body, model.head)],
    "named": lambda model: list(model.named_parameters(prefix="module"))[::-1],
}


def step(model, optimizer, seed):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    model(torch.randn(8, 3, 3, 3)).square().sum().backward()
    optimizer.step()


def begun_elsewhere(grouping):
    model = net(1)
    optimizer = torch.optim.AdamW(grouping(model))
    step(model, optimizer, 0)
    content = {"state_dict": prefixed("model.", model.state_dict()), "optimizer_states": [optimizer.state_dict()]}
    return model, optimizer, copy.deepcopy(content)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_the_next_step_is_that_of_the_other_program(grouping):
    source, their_optimizer, content = begun_elsewhere(GROUPINGS[grouping])
    optimizer = torch.optim.AdamW((model := net()).parameters())
    expt.load_weights(model, content, optimizer=optimizer)
    step(source, their_optimizer, 1)
    step(model, optimizer, 1)
    assert_same(model, source)


def test_a_reset_head_starts_without_state():
    optimizer = torch.optim.AdamW((model := net(classes=9)).parameters())
    expt.load_weights(model, begun_elsewhere(GROUPINGS["one group"])[2], optimizer=optimizer)
    assert set(model.parameters()) - set(optimizer.state) == set(model.head.parameters())


def test_state_that_cannot_be_taken_is_refused():
    def mixed(model):
        return [{"params": list(model.parameters())[start::3]} for start in range(3)]

    model, content = net(), begun_elsewhere(GROUPINGS["one group"])[2]
    adam, sgd = torch.optim.AdamW(model.parameters()), torch.optim.SGD(model.parameters(), momentum=0.9)
    assert "this SGD keeps momentum_buffer" in refusal(model, content, optimizer=sgd)
    assert "holds 0 optimizer states" in refusal(model, content["state_dict"], optimizer=adam)
    assert "named_parameters()" in refusal(model, begun_elsewhere(mixed)[2], optimizer=adam)
    assert not adam.state

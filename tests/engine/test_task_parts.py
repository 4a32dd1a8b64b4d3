"""The layers of a task that is no module, and parameters that nothing steps."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import expt
from tests.harness import checkpoint
from tests.small import Interrupts, assert_resumes_exactly, blobs, fit, mlp, sgd, splits

ON_LOSS = {"ckpt": expt.Checkpoints("val/loss")}


def head():
    torch.manual_seed(1)
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))


def through(layer, model, batch):
    return expt.Output(nn.functional.cross_entropy(layer(model(batch[0])), batch[1], reduction="sum"), len(batch[1]))


class Plain:
    def __init__(self, layer):
        self.head = layer

    def __call__(self, model, batch):
        return through(self.head, model, batch)


class Nested:
    def __init__(self, layer):
        self.parts = {"train": [SimpleNamespace(type=layer)]}

    def __call__(self, model, batch):
        return through(self.parts["train"][0].type, model, batch)


class AsModule(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.head = layer

    def forward(self, model, batch):
        return through(self.head, model, batch)


def closure(layer):
    return lambda model, batch: through(layer, model, batch)


@pytest.mark.parametrize("task", [Plain, Nested, AsModule, closure, lambda layer: functools.partial(through, layer)])
def test_a_layer_of_a_task_fares_as_one_of_the_model(tmp_path, task):
    given = {"ema": 0.9, "optim": sgd(1.5), "sched": expt.sched.Constant(), "eval_every_steps": 1} | ON_LOSS
    expected = fit(tmp_path / "joined", joined := nn.Sequential(mlp(), head()), task=closure(lambda x: x), **given)
    result = fit(tmp_path / "apart", task=task(layer := head()), **given)
    assert result.best_step == expected.best_step < 10
    assert result.metrics == pytest.approx(expected.metrics)
    torch.testing.assert_close(layer.state_dict(), joined[1].state_dict())
    for weights, name in {"raw": "test/loss", "ema": "test_ema/loss"}.items():
        again = expt.evaluate(result.folder, model=mlp(), data=splits(), task=task(head()), weights=weights)
        assert again.metrics[name] == result.metrics[name]


def test_it_resumes_exactly_and_comes_back_with_a_finished_run(tmp_path):
    result = assert_resumes_exactly(tmp_path, lambda: {"task": Plain(head()), "ema": 0.9} | ON_LOSS, (3, 5))
    fit(result.folder, task=(task := Plain(head())), ema=0.9, callbacks={"stop": Interrupts(())}, **ON_LOSS)
    assert task.head[1].weight.equal(checkpoint(result.folder, "best.pt")["task.parameters"]["head.1.weight"])


class Anneals:
    def __init__(self):
        self.steps, self.centre = 0, None

    def __call__(self, model, batch):
        output = through(lambda x: x if self.centre is None else x - self.steps / 10 * self.centre, model, batch)
        if model.training:
            self.steps, self.centre = self.steps + 1, model(batch[0]).mean(0).detach()
        return output


def test_the_counters_and_tensors_of_a_task_are_saved(tmp_path):
    result = assert_resumes_exactly(tmp_path, lambda: {"task": Anneals()} | ON_LOSS, (3, 5))
    assert expt.evaluate(result.folder, model=mlp(), data=splits(), task=Anneals()).metrics == result.metrics


def test_a_teacher_in_evaluation_mode_stays_as_it_is(tmp_path):
    teacher = mlp(norm=True).eval()
    before = copy.deepcopy(teacher.state_dict())

    def task(model, batch):
        with torch.no_grad():
            wanted = teacher(batch[0])
        return expt.Output((model(batch[0]) - wanted).square().sum(), len(wanted))

    fit(tmp_path, task=task, **ON_LOSS)
    torch.testing.assert_close(teacher.state_dict(), before, atol=0, rtol=0)


class Listed(nn.Linear):
    def __init__(self):
        super().__init__(5, 4)
        self.layers = [nn.Linear(4, 4)]

    def forward(self, x):
        return self.layers[0](super().forward(x))


def thaws_at(call):
    calls = []

    def task(model, batch):
        calls.append(model[0].requires_grad_(len(calls) >= call))
        return through(lambda x: x, model, batch)

    return task


def frozen():
    (model := mlp())[0].requires_grad_(False)
    return model


def scaled():
    scale = torch.ones((), requires_grad=True)
    return closure(lambda x: x * scale)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"model": Listed()}, r"model\.layers\.0\.\w+ gets gradients, but no .* nn\.ModuleList"),
        (lambda: {"model": frozen(), "task": thaws_at(2)}, r"model\.0\.\w+ gets .* Unfreeze it in a callback"),
        (lambda: {"task": Plain(head().eval())}, r"task\.head\..* in training mode"),
        (lambda: {"task": closure(lambda x: nn.Linear(4, 4)(x))}, r"A parameter of shape"),
        (lambda: {"task": scaled()}, r"scale gets .* make it an nn\.Parameter"),
    ],
)
def test_gradients_without_steps_are_refused(tmp_path, make, message):
    with pytest.raises(expt.ConfigError, match=message):
        fit(tmp_path / "refused", **make(), **ON_LOSS)
    assert fit(tmp_path / "accepted", **make(), **ON_LOSS, accept=["unstepped_parameters"]).best_step


def test_points_that_a_task_differentiates_by_are_no_parameters(tmp_path):
    points = torch.ones(3, 5, requires_grad=True)

    def task(model, batch):
        [slope] = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return expt.Output(slope.square().sum(), 3)

    fit(tmp_path, model := mlp(), expt.Splits(blobs(8)), task=task, **ON_LOSS)
    assert not model[0].weight.equal(mlp()[0].weight)

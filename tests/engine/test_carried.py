"""State that a forward pass leaves for the next, as in truncated backpropagation through time."""

import pytest
import torch
from torch import nn
from torch.utils.data import SequentialSampler, TensorDataset

import expt
from tests.harness import checkpoint
from tests.small import assert_resumes_exactly, fit, mlp

ROWS = 8


def text(chunks, seed):
    """Row r of each batch continues row r of the batch before."""
    values = torch.randn(chunks * ROWS, 4, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(values, values.cumsum(1))


def texts(in_order=True):
    train = text(5, 0)
    return expt.Splits(train, val=text(3, 1), test=text(2, 2), sampler=SequentialSampler(train) if in_order else None)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = nn.LSTM(2, 2, batch_first=True)

    def forward(self, x, hidden):
        output, hidden = self.rnn(x, hidden and tuple(each.detach() for each in hidden))
        return output, list(hidden)


class Remembers(Net):
    hidden = None

    def forward(self, x):
        output, self.hidden = super().forward(x, self.hidden)
        return output


def squared(model, batch):
    return expt.Output((model(batch[0]) - batch[1]).square().sum(), len(batch[1]))


class Carries:
    def __init__(self):
        self.hidden = None

    def __call__(self, model, batch):
        output, hidden = model(batch[0], self.hidden)
        self.hidden = tuple(each.detach() for each in hidden)
        return squared(lambda x: output, batch)


def in_task():
    return {"model": Net(), "task": Carries(), "data": texts()}


def in_model():
    return {"model": Remembers(), "task": squared, "data": texts()}


def losses(model, dataset, passes=1):
    hidden = None
    for _ in range(passes):
        for x, y in zip(*(each.split(ROWS) for each in dataset.tensors), strict=True):
            output, hidden = model(x, hidden)
            yield (output - y).square().sum() / ROWS


@pytest.mark.parametrize("objects", [in_task, in_model])
def test_each_split_has_a_state_of_its_own_and_training_resumes_with_its(tmp_path, objects):
    settings = {"sched": expt.sched.Constant(), "eval_every_steps": 2, "ema": 0.5}
    result = assert_resumes_exactly(tmp_path, lambda: objects() | settings, (1, 3))
    optimizer = torch.optim.SGD((plain := Net()).parameters(), 0.1)
    for loss in losses(plain, text(5, 0), passes=2):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(checkpoint(result.folder)["model"], plain.state_dict())
    best = checkpoint(result.folder, "best.pt")
    for suffix, weights in {"": best["model"], "_ema": best["ema"]["model"]}.items():
        plain.load_state_dict(weights)
        again = expt.evaluate(result.folder, **objects(), weights="ema" if suffix else "raw").metrics
        for name, dataset in {f"val{suffix}/loss": text(3, 1), f"test{suffix}/loss": text(2, 2)}.items():
            expected = torch.stack(list(losses(plain, dataset))).mean().item()
            assert result.metrics[name] == again[name] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("objects", [in_task, in_model])
def test_a_state_that_would_reach_other_rows_is_refused(tmp_path, objects):
    with pytest.raises(expt.ConfigError, match=r"\.hidden carries a state.* engine.micro_batch=null"):
        fit(tmp_path / "parts", **objects(), micro_batch=4)
    with pytest.raises(expt.ConfigError, match="SequentialSampler"):
        fit(tmp_path / "shuffled", **objects() | {"data": texts(in_order=False)})
    result = fit(tmp_path / "accepted", **objects(), micro_batch=4, accept=["carried_state"], max_steps=3)
    assert checkpoint(result.folder)["step"] == 3


class Keeps:
    """Has tensors with as many rows as a pass, none of which is a recurrent state."""

    def __init__(self):
        self.shown = self.centres = self.blank = None
        self.running, self.history = torch.zeros(4, 4), []

    def __call__(self, model, batch):
        self.shown = model(batch[0])
        self.blank = torch.zeros_like(self.shown if self.blank is None else self.blank)
        self.running = self.running.lerp(self.shown.detach().mean(0), 0.1)
        self.history.append(self.shown.detach())
        self.spread = torch.cat(self.history).std().item()
        if model.training:
            self.centres = self.running if self.centres is None else self.centres.lerp(self.running, 0.5)
        logits = self.shown @ (torch.eye(4) + self.centres)
        return expt.Output(nn.functional.cross_entropy(logits, batch[1], reduction="sum"), len(batch[1]))


def test_other_tensors_that_a_task_keeps_are_no_recurrent_state(tmp_path):
    state = checkpoint(fit(tmp_path, mlp(), task=Keeps(), micro_batch=4).folder)["carried"]
    assert (state["names"], state["recurrent"]) == (["task.centres", "task.history", "task.running"], [])


class Weighs(Carries):
    def __call__(self, model, batch):
        return expt.Output(super().__call__(model, batch).loss, (batch[1] > 0).sum())


def test_whole_batches_leave_the_weights_of_a_recurrent_task(tmp_path):
    expected = fit(tmp_path / "usual", Net(), texts(), task=Weighs())
    (task := Weighs()).whole_batch = True
    assert fit(tmp_path / "whole", Net(), texts(), task=task).metrics == pytest.approx(expected.metrics)

"""Small models and data for tests of the engine from Python."""

import functools
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import expt
from benchmarks.run_comparison import differences


def blobs(size, seed=0):
    labels = torch.arange(size) % 4
    return TensorDataset(
        torch.randn(size, 5, generator=torch.Generator().manual_seed(seed)) + 2 * torch.eye(5)[labels], labels
    )


def splits(train=40, **others):
    return expt.Splits(**{"train": blobs(train), "val": blobs(21, 1), "test": blobs(18, 2), "num_classes": 4} | others)


def mlp(norm=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16) if norm else nn.Identity(), nn.Tanh(), nn.Linear(16, 4))


def sgd(lr=0.1, **arguments):
    return functools.partial(torch.optim.SGD, lr=lr, **arguments)


def fit(folder, model=None, data=None, **arguments):
    defaults = {"optim": sgd(), "epochs": 2, "batch_size": 8, "precision": "fp32", "log": expt.Log(every_steps=1)}
    if arguments.get("max_steps") or arguments.get("overfit_batch"):
        del defaults["epochs"]
    defaults["dist"] = expt.Dist(device="cpu")
    return expt.Engine(model or mlp(), data or splits(), folder=folder, **defaults | arguments).fit()


class Interrupts:
    """Sends this process a stop signal after each of `steps`."""

    def __init__(self, steps):
        self._steps = steps

    def on_step(self, run):
        if run.step in self._steps:
            signal.raise_signal(signal.SIGUSR1)


def assert_resumes_exactly(folder, arguments, steps, resumed_with=None):
    """`arguments()` gives new objects for `fit`, as a new process would have. Returns the unbroken run's result."""

    def attempt(name, stops, more):
        given = arguments() | more
        return fit(folder / name, **given | {"callbacks": given.get("callbacks", {}) | {"stop": Interrupts(stops)}})

    result = attempt("unbroken", (), {})
    for _ in steps:
        with pytest.raises(expt.Interrupted):
            attempt("resumed", steps, resumed_with or {})
    attempt("resumed", (), resumed_with or {})
    assert differences(folder / "unbroken", folder / "resumed") == []
    return result

"""What the engine adds to a step of about a millisecond, beside a bare loop, Accelerate and Lightning.

Every contender trains the same MLP with AdamW. A round is one epoch, timed from its tenth step to its last, so that
setting up and the final checkpoint are left out and logging is not.
"""

import contextlib
import functools
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.project.mine import Net, Vectors
from benchmarks.side_by_side import Row, take_turns

BATCH, STEPS, UNTIMED = 16, 210, 10


class Clock:
    def __init__(self):
        self.times = []

    def on_step(self, run=None):
        self.times.append(time.perf_counter())

    def seconds_a_step(self):
        return (self.times[-1] - self.times[UNTIMED - 1]) / (len(self.times) - UNTIMED)


def adamw(model, fused=None):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05, fused=fused)


def bare(data, clock, fused=None):
    model = Net()
    optimizer = adamw(model, fused)
    for x, y in DataLoader(data, BATCH, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        clock.on_step()


def with_expt(data, clock, **optimizer_settings):
    import expt

    optim = functools.partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.05, **optimizer_settings)
    settings = {"epochs": 1, "batch_size": BATCH, "precision": "fp32", "dist": expt.Dist(device="cpu")}
    expt.Engine(Net(), expt.Splits(data, Vectors(BATCH)), optim=optim, callbacks={"clock": clock}, **settings).fit()


def with_accelerate(data, clock):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Net()
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(data, BATCH, shuffle=True))
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        clock.on_step()


def with_lightning(data, clock):
    import lightning

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Net()

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.log("train/loss", loss)
            return loss

        def on_train_batch_end(self, *arguments):
            clock.on_step()

        def configure_optimizers(self):
            return adamw(self)

    lightning.Trainer(accelerator="cpu", max_epochs=1).fit(Module(), DataLoader(data, BATCH, shuffle=True))


def contender(train, **settings):
    data = Vectors(BATCH * STEPS)

    def one_round(number):
        clock = Clock()
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            Path("console").open("w") as console,
            contextlib.redirect_stdout(console),
        ):
            train(data, clock, **settings)
        return clock.seconds_a_step()

    return one_round


def rows() -> Iterator[Row]:
    contenders = {
        "expt": functools.partial(contender, with_expt),
        "bare": functools.partial(contender, bare),
        "bare, fused": functools.partial(contender, bare, fused=True),
        "expt, not fused": functools.partial(contender, with_expt, fused=False),
        "Accelerate": functools.partial(contender, with_accelerate),
        "Lightning": functools.partial(contender, with_lightning),
    }
    found = {name: each.seconds for name, each in take_turns(contenders, rounds=9).items()}
    work = "A step of an MLP at batch 16"
    yield Row(work, "a bare loop with torch's default AdamW", found["expt"], found["bare"])
    yield Row(work, "a bare loop with the fused AdamW, as in expt", found["expt"], found["bare, fused"])
    yield Row(
        f"{work}, `optim.fused=false`",
        "a bare loop with torch's default AdamW",
        found["expt, not fused"],
        found["bare"],
    )
    for peer in ("Accelerate", "Lightning"):
        ratio = statistics.median(a / b for a, b in zip(found[peer], found["bare"], strict=True))
        yield Row(work, f"{peer}, which takes {ratio:.2f}x the bare loop", found["expt"], found[peer])

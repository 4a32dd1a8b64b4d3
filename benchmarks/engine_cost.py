"""A training step of a small MLP beside a bare loop on torch's DataLoader, for each kind of data set and batch size.

Every contender trains the same MLP with the fused AdamW. A round is one epoch, timed from its fifth step to its last,
so that setting up and the final checkpoint are left out and logging is not.
"""

import contextlib
import functools
import logging
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, StackDataset, TensorDataset, random_split

from benchmarks.project.mine import Net, Vectors
from benchmarks.side_by_side import Row, take_turns

UNTIMED, ROUNDS = 5, 3


def tensors(size):
    vectors = Vectors(size)
    return TensorDataset(vectors.x, vectors.y)


def arrays(size):
    return StackDataset(*(each.numpy() for each in tensors(size).tensors))


def subset(size):
    return random_split(ConcatDataset([tensors(size), tensors(size // 4)]), [size, size // 4])[0]


def hugging_face(size):
    import datasets

    x, y = arrays(size).datasets
    return datasets.Dataset.from_dict({"x": x, "y": y}).with_format("torch")


class Many(Vectors):
    def __getitems__(self, indices):
        return list(zip(self.x[indices], self.y[indices], strict=True))


class Noisy(Vectors):
    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.from_numpy(np.random.randn(64)).float(), self.y[index]


class Generated(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        for number in range(self.size):
            yield torch.randn(64), number % 10


KINDS = {
    tensors: "a `TensorDataset`",
    arrays: "NumPy arrays",
    subset: "a `random_split` of a `ConcatDataset`",
    hugging_face: "a Hugging Face data set",
    Many: "a data set with `__getitems__`",
    Vectors: "a data set with only `__getitem__`",
    Noisy: "a data set that adds noise",
    Generated: "a stream",
}


@dataclass(frozen=True)
class Case:
    kind: object
    batch: int
    workers: int = 0

    def data(self):
        return self.kind(self.batch * min(200, max(UNTIMED + 15, 2**15 // self.batch)))

    def __str__(self):
        workers = f", {self.workers} worker" if self.workers else ""
        return f"A step of an MLP on {KINDS[self.kind]}, batch {self.batch:,}{workers}"


CASES = [
    *(Case(tensors, batch) for batch in (4096, 1024, 256, 32, 16)),
    *(Case(kind, batch) for kind in (arrays, subset) for batch in (1500, 256, 24)),
    *(Case(kind, batch) for kind in (hugging_face, Many, Vectors, Noisy, Generated) for batch in (256, 32)),
    *(Case(kind, 256, workers=1) for kind in (Vectors, Generated)),
]


class Clock:
    def __init__(self):
        self.times = []

    def on_step(self, run=None):
        self.times.append(time.perf_counter())

    def seconds_a_step(self):
        return (self.times[-1] - self.times[UNTIMED - 1]) / (len(self.times) - UNTIMED)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05, fused=True)


def loader(data, case):
    return DataLoader(data, case.batch, shuffle=not isinstance(data, IterableDataset), num_workers=case.workers)


def bare(data, case, clock):
    model = Net()
    optimizer = adamw(model)
    for batch in loader(data, case):
        x, y = batch.values() if isinstance(batch, dict) else batch
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        clock.on_step()


def with_expt(data, case, clock):
    import expt

    settings = {"epochs": 1, "batch_size": case.batch, "workers": case.workers, "precision": "fp32"}
    splits = expt.Splits(data, Vectors(16))
    expt.Engine(Net(), splits, dist=expt.Dist(device="cpu"), callbacks={"clock": clock}, **settings).fit()


def with_accelerate(data, case, clock):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Net()
    model, optimizer, batches = accelerator.prepare(model, adamw(model), loader(data, case))
    for x, y in batches:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        clock.on_step()


def with_lightning(data, case, clock):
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

    lightning.Trainer(accelerator="cpu", max_epochs=1).fit(Module(), loader(data, case))


def contender(train, cases):
    """Takes the cases in turn, one in each round after the warm-up."""
    multiprocessing.set_start_method(None, force=True)  # the platform's own, and not that of this process
    data = functools.cache(Case.data)

    def one_round(number):
        case, clock = cases[(number - 1) % len(cases)], Clock()
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            Path("console").open("w") as console,
            contextlib.redirect_stdout(console),
        ):
            train(data(case), case, clock)
        return clock.seconds_a_step()

    return one_round


def seconds(trainers, cases):
    """Each trainer's seconds for a step, as a list of rounds for each case."""
    contenders = {name: functools.partial(contender, train, cases) for name, train in trainers.items()}
    found = take_turns(contenders, rounds=ROUNDS * len(cases))
    return {name: [each.seconds[n :: len(cases)] for n in range(len(cases))] for name, each in found.items()}


def rows() -> Iterator[Row]:
    found = seconds({"expt": with_expt, "bare": bare}, CASES)
    for case, ours, theirs in zip(CASES, found["expt"], found["bare"], strict=True):
        yield Row(str(case), "a bare loop", ours, theirs)
    peers, case = {"Accelerate": with_accelerate, "Lightning": with_lightning}, Case(tensors, 16)
    found = {name: each for name, [each] in seconds({"expt": with_expt, "bare": bare} | peers, [case]).items()}
    for peer in peers:
        ratio = statistics.median(a / b for a, b in zip(found[peer], found["bare"], strict=True))
        yield Row(str(case), f"{peer}, which takes {ratio:.2f}x the bare loop", found["expt"], found[peer])

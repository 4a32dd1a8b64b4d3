"""A user's own code. FAULT=where:count:what makes something happen the count-th time `where` is reached.

It happens on rank 0, or on FAULT_RANK alone; with FAULT_IF=a=b, only if a is b.
"""

import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from activations import activation
from torch import nn

import expt
from expt._base import files

_reached = Counter()


def reach(where):
    place, count, what = os.environ.get("FAULT", "::").split(":")
    _reached[where] += 1
    if place != where or _reached[where] != int(count) or int(os.environ.get("FAULT_RANK", 0)) != expt.dist.rank():
        return
    if len(set(os.environ.get("FAULT_IF", "=").split("="))) > 1:
        return
    if what == "raise":
        raise KeyError("the user's own mistake")
    if what == "exit":
        os._exit(3)
    if what == "hang":
        Path("hanging").touch()
        time.sleep(200)
    else:
        alone = what == "SIGKILL" or "FAULT_RANK" in os.environ
        os.kill(os.getpid() if alone else 0, signal.Signals[what])


def _flush_to_disk(path, real=files.flush_to_disk):
    if path.name.endswith(".pt.partial"):  # written, and not yet renamed
        reach(path.name[1:].split(".")[0].split("-")[0] + ".pt")
    real(path)


files.flush_to_disk = _flush_to_disk


class Net(nn.Module):
    def __init__(self, num_classes, in_channels, width: int = 16, dropout: float = 0.2):
        super().__init__()
        hidden = nn.Linear(in_channels, width), nn.BatchNorm1d(width), activation(), nn.Dropout(dropout)
        self.layers = nn.Sequential(*hidden, nn.Linear(width, num_classes))

    def forward(self, x):
        reach("train" if self.training else "eval")
        return self.layers(x)


class Blobs(torch.utils.data.Dataset):
    def __init__(self, size):
        reach("data")
        self.x = torch.randn(size + int(os.environ.get("MORE", 0)), 5) + float(os.environ.get("SHIFT", 0))
        self.size = size

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        reach("sample")
        if "READS" in os.environ:
            with Path(os.environ["READS"]).open("a") as file:
                print(self.size, index, os.getpid(), file=file)
        noise = torch.randn(5) + random.random() + float(np.random.rand())
        return self.x[index] + 0.2 * noise + 2 * torch.eye(5)[index % 4], index % 4


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.blobs, self.position = Blobs(size), 0

    def __iter__(self):
        while self.position < len(self.blobs):
            self.position += 1
            yield self.blobs[self.position - 1]
        self.position = 0


class StatefulStream(Stream):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Counting:
    calls = 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class CountingTask(Counting, expt.tasks.Classification):
    def __call__(self, model, batch):
        self.calls += 1
        output = super().__call__(model, batch)
        output.values["calls"] = self.calls
        return output


class CountingCallback(Counting):
    def on_step(self, run):
        self.calls += 1
        run.log("seen", self.calls + random.random())

    def on_end(self, run, metrics):
        reach("end")

"""Runs from Python: `script.py KIND FOLDER [STEP]` stops after that step."""

import functools
import signal
import sys

import torch

import expt


class Counting(torch.utils.data.IterableDataset):
    def __init__(self):
        self.count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield torch.tensor([self.count % 2, self.count % 7 / 7]), self.count % 2

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Stop:
    def on_step(self, run):
        if [str(run.step)] == sys.argv[3:]:
            signal.raise_signal(signal.SIGTERM)


def clouds():
    steps = expt.transforms
    return {
        "model": expt.models.PointNet(8, 3, [4], [8], [], dropout=0),
        "data": expt.data.GeneratedShapes(8, 8, 8, 16),
        "transforms": expt.Transforms(train={"a": steps.Sometimes(steps.Jitter(), 0)}, val={"b": steps.UnitSphere()}),
        "task": expt.tasks.Classification(topk=[2]),
        "sched": expt.sched.Plateau(),
    }


def stream():
    model = torch.nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    return {"model": model, "data": expt.Splits(Counting(), [(torch.ones(2), 1), (torch.zeros(2), 0)], num_classes=2)}


torch.manual_seed(0)
try:
    expt.Engine(
        **{"clouds": clouds, "stream": stream}[sys.argv[1]](),
        optim=functools.partial(torch.optim.SGD, lr=0.1),
        callbacks={"patience": expt.EarlyStopping(), "stop": Stop()},
        ckpt=expt.Checkpoints("val/loss", keep=1),
        dist=expt.Dist(device="cpu"),
        log=expt.Log(tensorboard=False, every_steps=2),
        folder=sys.argv[2],
        batch_size=4,
        max_steps=6,
        precision="fp32",
    ).fit()
except expt.Interrupted:
    print("Stopped.")

"""The ids of runs made by expt.Engine name the modules that define their objects, so those cannot move."""

import functools

import torch

import expt
from tests.harness import result


def test_a_run_made_from_python_keeps_its_id(tmp_path):
    steps = expt.transforms
    expt.Engine(
        expt.models.PointNet(8, 3, [4], [8], [8]),
        expt.data.GeneratedShapes(8, 8, 8, 32),
        transforms=expt.Transforms(train={"a": steps.Sometimes(steps.Jitter())}, val={"b": steps.UnitSphere()}),
        task=expt.tasks.Classification(topk=[2]),
        optim=functools.partial(torch.optim.SGD, lr=0.1),
        sched=expt.sched.Plateau(),
        callbacks={"stop": expt.EarlyStopping()},
        ckpt=expt.Checkpoints(init=expt.InitialWeights(freeze="head")),
        folder=tmp_path,
        ema=0.9,
        epochs=1,
        precision="fp32",
    ).fit()
    assert result(tmp_path)["id"] == "dca018e26e"

"""ckpt.init in a run."""

import argparse

import pytest
import torch
from torch import nn

import expt
from expt.runs.identity import RunSpec
from tests import small
from tests.ckpt.pretrained.nets import assert_same, prefixed
from tests.configs import config_of
from tests.harness import checkpoint, rows, slow

RUN = "experiment=mine", "sched=constant", "engine.precision=fp32"


@pytest.fixture
def foreign(project):
    """Another program's file, with a head of nine classes."""
    torch.manual_seed(3)
    layers = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 9))
    layers(torch.randn(8, 5))
    content = {"net": prefixed("module.trunk.", layers.state_dict()), "epoch": 7, "args": argparse.Namespace()}
    torch.save(content, project.folder / "theirs.pth")
    return prefixed("layers.", layers[:2].state_dict())


@pytest.mark.parametrize("ranks", [[], ["dist.nproc=2", "dist.sync_batchnorm=true"]])
def test_frozen_weights_stay_through_a_resume_that_needs_no_file(project, foreign, ranks):
    init = (
        "ckpt.init.path=theirs.pth",
        "+ckpt.init.rules.a={rename:trunk,to:layers}",
        "ckpt.init.freeze=[layers.0,layers.1]",
    )
    first = project.run(*RUN, *init, *ranks, expect=143, FAULT="train:8:SIGTERM")
    (project.folder / "theirs.pth").unlink()
    project.run(*RUN, *init, *ranks)
    trained = checkpoint(project.latest)["model"]
    assert_same({key: trained[key] for key in foreign}, foreign)
    for text in (first.out, (project.latest / "logs/rank0.log").read_text()):
        assert text.count("layers.4.weight: (9, 16) in the file, (4, 16) in the model; reset") == 1
        assert "68 trainable" in text


def test_a_refusal_leaves_no_run(project, foreign):
    assert "Nothing in theirs.pth fits" in project.refuse(*RUN, "ckpt.init.path=theirs.pth")
    assert project.runs() == []
    assert "it needs ckpt.init.path" in project.refuse(*RUN, "ckpt.init.strict=true")


@pytest.mark.parametrize("ranks", [[], slow(["dist.nproc=2", "dist.strategy=fsdp"])])
def test_with_optimizer_and_epoch_a_run_goes_on_to_the_bits_of_an_unbroken_one(project, ranks):
    project.run(*RUN, *ranks, "ckpt.milestone_epochs=2")
    whole, stored = project.latest, checkpoint(project.latest, "epoch-0002.pt")
    names = [name for name in stored["model"] if name in stored["optimizer"]["state"]]
    optimizer = {
        "state": {number: stored["optimizer"]["state"][name] for number, name in enumerate(names)},
        "param_groups": [{"params": list(range(len(names)))}],
    }
    lightning = {"state_dict": prefixed("model.", stored["model"]), "optimizer_states": [optimizer], "epoch": 1}
    torch.save(lightning | {"pytorch-lightning_version": "2.5"}, project.folder / "a.ckpt")
    for path in ("a.ckpt", whole / "checkpoints/epoch-0002.pt"):
        project.run(*RUN, *ranks, f"ckpt.init.path={path}", "ckpt.init.optimizer=true", "ckpt.init.epoch=true")
        assert [row["epoch"] for row in rows(project.latest)] == [3]
        assert_same(checkpoint(project.latest)["model"], checkpoint(whole)["model"])


def test_an_epoch_that_cannot_be_taken(tmp_path):
    torch.save(small.mlp().state_dict(), path := tmp_path / "a.pt")
    for epoch, message in ((True, "does not tell its epoch"), (2, r"Raise engine\.epochs")):
        with pytest.raises(expt.ConfigError, match=message):
            small.fit(tmp_path / "run", ckpt=expt.Checkpoints(init=expt.InitialWeights(path, epoch=epoch)))


def test_the_order_of_rules_is_in_the_id():
    rules = "+ckpt.init.rules.a={drop:a}", "+ckpt.init.rules.b={rename:b,to:a}"
    assert len({RunSpec(config_of(*order)).id for order in (rules, rules[::-1])}) == 2

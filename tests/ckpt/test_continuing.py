"""ckpt.resume=PATH and ckpt.init.path."""

import shlex

import pytest
import torch

from tests.harness import checkpoint, contents, rows

RUN = "experiment=mine", "sched=constant", "engine.ema=0.9"


def test_the_printed_command_continues_a_shorter_run_to_the_bits_of_a_long_one(project):
    project.run(*RUN, "name=a b")
    short, before = project.latest, contents(project.latest)
    printed = project.run(*RUN, "name=a b", "engine.epochs=5").out.split("To continue it instead:\n")[1].splitlines()[0]
    long = project.latest
    job = project.run(*shlex.split(printed)[3:])
    assert "engine.epochs: 3 -> 5" in job.out
    assert project.latest not in (short, long)
    assert rows(project.latest)[0]["step"] > 18
    for part in (lambda c: c["model"], lambda c: c["ema"], lambda c: c["optimizer"]["state"]):
        torch.testing.assert_close(part(checkpoint(project.latest)), part(checkpoint(long)), atol=0, rtol=0)
    assert contents(short) == before
    assert "only in length" not in project.run(*RUN, "name=a b", "engine.epochs=5", "optim.lr=0.1").out


def test_changed_settings_are_applied(project):
    project.run(*RUN)
    changes = (
        "engine.epochs=4",
        "optim.lr=0.005",
        "optim.weight_decay=0.3",
        "+optim.groups.rules.head={match:layers.4,lr_scale:2}",
    )
    project.run(*RUN, *changes, "model.dropout=0", f"ckpt.resume={project.latest}")
    optimizer = checkpoint(project.latest)["optimizer"]
    assert {(g["lr"], g["weight_decay"]) for g in optimizer["param_groups"]} == {
        (0.005, 0.3),
        (0.005, 0),
        (0.01, 0.3),
        (0.01, 0),
    }
    assert {state["step"].item() for state in optimizer["state"].values()} == {24}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.width=8", "model.width: 16 -> 8"),
        ("optim=adam", "other optimizer"),
        ("engine.batch_size=4", "position in the data"),
        ("data.train.size=50", "train size 43 -> 50"),
        ("engine.epochs=3", "18 are done"),
    ],
)
def test_what_cannot_be_applied_is_refused(project, change, message):
    project.run(*RUN)
    assert message in project.refuse(*RUN, "engine.epochs=4", change, f"ckpt.resume={project.latest}")
    assert len(list((project.folder / "outputs").glob("[!.]*"))) == 2  # the first run and its link


def test_starting_from_another_runs_weights(project):
    project.run(*RUN)
    source = project.latest
    project.run(*RUN, "optim.lr=0", "seed=5", f"ckpt.init.path={source}")
    assert torch.equal(
        *(checkpoint(*at)["model"]["layers.0.weight"] for at in ((source, "best.pt"), (project.latest,)))
    )
    assert "does not fit" in project.refuse(*RUN, "model.width=8", f"ckpt.init.path={source}")

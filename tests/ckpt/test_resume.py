"""Real processes, real signals. Each broken run must end with the bits of an unbroken one."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from benchmarks import kill_resume
from benchmarks.run_comparison import differences
from tests.harness import Project, checkpoint, contents, result, rows, slow, wait_until

RUN = "experiment=everything"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    project = Project(shutil.copytree(Path(__file__).parents[1] / "project", tmp_path_factory.mktemp("whole") / "p"))
    project.run(RUN)
    return project.latest


def test_the_unbroken_run_exercises_every_kind_of_state(unbroken):
    last = checkpoint(unbroken)
    assert last.keys() >= {"ema", "scaler", "sched", "task", "callbacks.counter", "callbacks.early_stopping"}
    assert last["sched"]["reductions"] > 0
    assert result(unbroken)["best_step"] < last["step"] == 30
    assert [row["step"] for row in rows(unbroken)] == [5, 6, 10, 12, 15, 18, 20, 24, 25, 30]


def test_the_comparison_notices_a_difference(project, unbroken):
    project.run(RUN, "seed=1")
    assert {"last.pt: model", "last.pt: ema", "metrics.jsonl", "tensorboard", "result"} <= set(
        differences(unbroken, project.latest)
    )


@pytest.mark.parametrize(
    "moment",
    [
        slow("train:2"),
        "train:12",
        slow("train:31"),
        slow("train:55"),
        slow("eval:13"),
        "eval:55",
        slow("end:1"),
        "step.pt:3",
        slow("best.pt:1"),
        slow("epoch.pt:1"),
        slow("last.pt:4"),
    ],
)
def test_sigkill(project, unbroken, moment):
    killed = project.run(RUN, "engine.workers=2", expect=-signal.SIGKILL, FAULT=f"{moment}:SIGKILL")
    project.run(RUN)
    assert differences(unbroken, project.latest) == []
    assert len(result(project.latest)["attempts"]) == 2
    assert not list(project.latest.rglob("*.partial"))
    wait_until(lambda: not killed.survivors())


@pytest.mark.slow
def test_random_kills(tmp_path):
    landed, outcomes = kill_resume.trial(tmp_path, kills=6, seed=0, parallel=2)
    assert len(landed) == 6
    assert outcomes == {name: [] for name in outcomes}


@pytest.mark.parametrize(
    ("name", "moment", "step"),
    [
        ("SIGINT", "train:16", 9),
        slow("SIGTERM", "train:1", 1),
        ("SIGUSR1", "eval:17", 12),
        slow("SIGUSR2", "eval:52", 30),
        slow("SIGTERM", "eval:43", 30),
    ],
)
def test_a_signal_to_the_whole_group_saves_and_says_how_to_go_on(project, unbroken, name, moment, step):
    arguments = RUN, "engine.workers=2"
    job = project.run(*arguments, "ckpt.resume=never", expect=128 + signal.Signals[name], FAULT=f"{moment}:{name}")
    assert job.err.endswith(
        f"saved at step {step}. To go on, run it again:\n  python -m expt.run {' '.join(arguments)}\n"
    )
    assert "Traceback" not in job.err
    assert job.survivors() == []
    assert (result(project.latest)["status"], checkpoint(project.latest)["step"]) == ("interrupted", step)
    project.run(*arguments)
    assert differences(unbroken, project.latest) == []


def test_a_second_ctrl_c_exits_at_once(project, unbroken):
    job = project.start(RUN, "engine.workers=2", FAULT="train:20:hang")
    wait_until((project.folder / "hanging").exists)
    for _ in range(2):
        os.killpg(job.pid, signal.SIGINT)
        time.sleep(0.5)
    assert job.wait().status == 130
    assert checkpoint(project.latest)["step"] <= 8  # the hanging step, 11, was not finished
    wait_until(lambda: not job.survivors())
    project.run(RUN)
    assert differences(unbroken, project.latest) == []


def test_no_trained_sample_is_read_again(project):
    before, after = project.folder / "before", project.folder / "after"
    project.run("experiment=mine", "engine.epochs=1", expect=143, FAULT="train:4:SIGTERM", READS=str(before))
    project.run("experiment=mine", "engine.epochs=1", READS=str(after))
    read = [
        [int(line.split()[1]) for line in f.read_text().splitlines() if line.startswith("43 ")] for f in (before, after)
    ]
    assert len(read[0]) == 32
    assert sorted(read[0] + read[1]) == list(range(43))


@pytest.mark.parametrize("kind", ["StatefulStream", "Stream"])
@pytest.mark.parametrize("stop_after", [3, 5])  # within a pass, and at its very end
def test_streams_resume_exactly(project, kind, stop_after):
    arguments = "experiment=mine", f"data.train._target_=mine.{kind}", "data.train.size=40", "engine.max_steps=12"
    project.run(*arguments, "hydra.run.dir=whole")
    project.run(*arguments, expect=143, FAULT=f"train:{stop_after}:SIGTERM")
    assert project.run(*arguments).err == ""
    assert differences(project.folder / "whole", project.latest) == []


@pytest.mark.parametrize("damage", ["cut", "flip"])
@pytest.mark.parametrize("moment", ["train:11", "train:40"])  # the newest is the best, and is not
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_used(project, unbroken, damage, moment):
    project.run(RUN, expect=143, FAULT=f"{moment}:SIGTERM")
    last = project.latest / "checkpoints" / "last.pt"
    content = bytearray(last.read_bytes())
    content[content.index(checkpoint(project.latest)["model"]["layers.0.weight"].numpy().tobytes())] ^= 1
    last.write_bytes(content if damage == "flip" else content[: len(content) // 2])
    job = project.run(RUN)
    assert f"{last} is cut off or damaged" in job.err
    assert "Resuming from step" in job.out
    assert last.with_name("last.pt.damaged").exists()
    assert differences(unbroken, project.latest) == []


def test_with_no_whole_checkpoint_the_run_stops_and_touches_nothing(project):
    project.run("experiment=mine", expect=143, FAULT="train:2:SIGTERM")
    (project.latest / "checkpoints" / "last.pt").write_bytes(b"")
    before = contents(project.latest)
    assert "ckpt.resume=never" in project.refuse("experiment=mine")
    assert contents(project.latest) == before


def test_a_drawn_seed_is_kept_for_the_resume(project):
    project.run("experiment=mine", "seed=null", expect=143, FAULT="train:8:SIGTERM")
    project.run("experiment=mine", "seed=null")
    drawn = project.latest
    project.run("experiment=mine", f"seed={result(drawn)['seed']}")
    assert project.latest != drawn
    assert result(project.latest)["metrics"] == result(drawn)["metrics"]

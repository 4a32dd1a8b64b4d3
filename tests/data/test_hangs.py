"""Data that never comes holds up neither the time-out nor a stop."""

import os
import signal
import time

import psutil
import pytest

import expt.data.workers
from benchmarks.run_comparison import differences
from expt.data.workers import HangWatch, ReadAbandoned
from expt.dist.signals import StopSignals
from expt.errors import TrainingError
from tests.harness import checkpoint, result, wait_until

TRAIN, VAL = 43, 21


def command(kind="Blobs", workers=0, ranks=1):
    targets = [f"data.{split}._target_=hanging.{kind}" for split in ("train", "val")]
    length = ["engine.max_steps=12", "engine.eval_every_steps=6", "+data.in_channels=5"]
    return "experiment=mine", *targets, *length, f"engine.workers={workers}", f"dist.nproc={ranks}"


def test_only_a_read_that_lasts_too_long_is_broken_off(monkeypatch):
    monkeypatch.setattr(expt.data.workers, "_TICK", 0.01)
    monkeypatch.setattr(expt.data.workers, "_GRACE", 0.2)
    watch, before = HangWatch(), signal.getsignal(signal.SIGURG)
    signal.set_wakeup_fd(-1)  # an earlier test may have left a loader open
    with StopSignals(lambda: None):
        with pytest.raises(TrainingError, match=r"no batch in 0\.05 seconds"):
            watch.call(lambda: time.sleep(100), 0.05)
        assert watch.call(lambda: list(watch.unwatched(map(time.sleep, [0.2]))), 0.05) == [None]
        signal.raise_signal(signal.SIGUSR1)
        assert watch.call(lambda: 1, None) == 1
        with pytest.raises(ReadAbandoned, match="SIGUSR1"):
            watch.call(lambda: time.sleep(100), None)
    watch.close()
    assert (signal.getsignal(signal.SIGURG), signal.set_wakeup_fd(-1)) == (before, -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "workers", "ranks", "at", "how", "saved"),
    [
        ("Blobs", 0, 1, f"{TRAIN}:20:0", "", 2),
        ("Blobs", 1, 1, f"{TRAIN}:20:0", "freeze", None),
        ("Blobs", 0, 1, f"{VAL}:30:0", "", 12),
        ("Blobs", 0, 1, f"{TRAIN}:70:0", "compiled", 6),
        ("Blobs", 0, 2, f"{TRAIN}:35:1", "", 6),
        ("Blobs", 1, 2, f"{VAL}:5:1", "", 6),
        ("Stream", 0, 1, f"{TRAIN}:70:0", "", 6),
        ("Stream", 1, 1, f"{TRAIN}:1:0", "", 0),
        ("Stream", 1, 1, f"{TRAIN}:70:0", "", None),
        ("Stream", 0, 2, f"{VAL}:1:1", "", 6),
    ],
)
def test_sigterm_stops_a_run_whose_data_hangs_and_it_resumes_exactly(project, kind, workers, ranks, at, how, saved):
    run = command(kind, workers, ranks)
    job = project.start(*run, HANG_AT=at, HOW=how)
    wait_until((project.folder / "hanging").exists)
    time.sleep(2)  # workers read ahead
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(60).status == 143
    assert "Traceback" not in job.err
    assert "Interrupted by SIGTERM" in job.err
    assert result(project.latest)["status"] == "interrupted"
    assert saved in (None, (checkpoint if saved else result)(project.latest)["step"])
    wait_until(lambda: not job.survivors())
    project.run(*run)
    project.run(*run, "hydra.run.dir=unbroken")
    assert differences(project.folder / "unbroken", project.latest) == []


@pytest.mark.slow
def test_sigterm_ends_a_read_before_training_that_catches_every_exception(project):
    job = project.start(*command(), HANG_AT="any read")
    wait_until((project.folder / "hanging").exists)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(60).status == 143
    assert "Interrupted by SIGTERM" in job.err


@pytest.mark.slow
def test_a_signal_to_one_rank_ends_another_whose_data_hangs(project):
    job = project.start(*command(ranks=2), HANG_AT=f"{TRAIN}:35:1")
    wait_until((project.folder / "hanging").exists)
    min(psutil.Process(job.pid).children(), key=lambda process: process.pid).terminate()
    assert job.wait(60).status == 143


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks", "at"),
    [("Blobs", 1, f"{TRAIN}:9:0"), ("Blobs", 2, f"{VAL}:3:1"), ("Stream", 1, f"{VAL}:30:0")],
)
def test_a_frozen_worker_meets_the_time_out(project, kind, ranks, at):
    job = project.start(*command(kind, 2, ranks), "dist.timeout=4", HANG_AT=at, HOW="freeze")
    assert job.wait(60).status == 1
    assert "4 seconds" in job.err
    assert "Traceback" not in job.err
    wait_until(lambda: not job.survivors())


@pytest.mark.slow
def test_so_do_workers_that_freeze_with_batches_half_handed_over(project):
    job = project.start("experiment=mine", "engine.epochs=100000", "engine.workers=2", "dist.timeout=4")
    wait_until(lambda: "step 20/" in job.output_so_far())
    for worker in psutil.Process(job.pid).children():
        worker.suspend()
    assert job.wait(60).status == 1
    assert "Error: A loader worker gave no batch in 4 seconds." in job.err
    assert job.survivors() == []

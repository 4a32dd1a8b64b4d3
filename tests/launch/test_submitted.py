"""A queued job runs only under a version of expt that lays a job out in the same way."""

import dataclasses
import pickletools
import signal

import cloudpickle
import pytest

from expt.config import jobs, placement
from expt.launch.sweep import submitted


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "pthread_sigmask", lambda *_: None)
    where = placement.Placement(tmp_path, tmp_path, None, {}, in_sweep=True)
    return jobs.Job({"seed": 1}, where, report=jobs.Report(tmp_path / "report.json"))


def test_it_runs_as_it_was_packed_and_submitit_needs_no_class_to_read_it(job, monkeypatch):
    monkeypatch.setattr(submitted, "execute", (started := []).append)
    submitted.run_submitted(packed := submitted.pack(job))
    assert started == [job]
    assert not [code for code, _, _ in pickletools.genops(cloudpickle.dumps(packed)) if "GLOBAL" in code.name]


@pytest.mark.parametrize("change", ["a class has moved", "a field is new", "the format is raised"])
def test_another_layout_is_refused(job, monkeypatch, capsys, change):
    packed = submitted.pack(job)
    if change == "a class has moved":
        monkeypatch.delattr(placement, "Placement")
    elif change == "a field is new":
        monkeypatch.setattr(
            jobs, "Job", dataclasses.make_dataclass("Job", [("new", int, 0)], bases=(jobs.Job,), frozen=True)
        )
    else:
        monkeypatch.setattr(submitted, "FORMAT", submitted.FORMAT + 1)
    with pytest.raises(SystemExit, match="2"):
        submitted.run_submitted(packed)
    assert "submit it again" in capsys.readouterr().err
    assert "submit it again" in job.report.failure.summary


def test_so_is_anything_that_was_not_packed(job, capsys):
    with pytest.raises(SystemExit, match="2"):
        submitted.run_submitted(job)
    assert "submit it again" in capsys.readouterr().err

import errno
import os
import stat
from pathlib import Path

import pytest

from expt.runs.identity import RunSpec
from expt.runs.opening import open_run
from tests.harness import contents, result, wait_until

RUN = "experiment=mine"


def edit(project, name="activations.py"):
    with (project.folder / name).open("a") as file:
        file.write("# edited\n")


def interrupt(project, *arguments):
    project.run(RUN, *arguments, expect=143, FAULT="train:8:SIGTERM")


def test_a_second_process_is_told_who_holds_the_folder_and_a_dead_holder_does_not_block(project):
    holder = project.start(RUN, "engine.workers=2", FAULT="train:8:hang")
    wait_until((project.folder / "hanging").exists)
    assert f"in use by process {holder.pid} on " in project.refuse(RUN, "ckpt.resume=never")
    assert not (project.latest / "previous").exists()
    holder.kill()
    holder.wait()
    project.run(RUN)
    assert result(project.latest)["status"] == "finished"


def test_a_folder_of_another_run_or_program_is_refused_untouched(project):
    project.run(RUN, "hydra.run.dir=here")
    (project.folder / "theirs").mkdir()
    (project.folder / "theirs" / "config.yaml").write_text("precious: true")
    before = contents(project.folder)
    assert "optim.lr: 0.02 -> 0.5" in project.refuse(RUN, "hydra.run.dir=here", "optim.lr=0.5", "ckpt.resume=never")
    assert "holds config.yaml" in project.refuse(RUN, "hydra.run.dir=theirs")
    assert contents(project.folder) == before


def test_never_keeps_every_old_attempt(project):
    project.run(RUN)
    first = contents(project.latest)
    project.run(RUN, "ckpt.resume=never")
    project.run(RUN, "ckpt.resume=never")
    aside = project.latest / "previous" / "1"
    assert {project.latest / path.relative_to(aside): data for path, data in contents(aside).items()} == first
    assert result(project.latest / "previous" / "2")["status"] == result(project.latest)["status"] == "finished"


@pytest.mark.parametrize("name", ["mine.py", "activations.py"])
def test_a_finished_run_trains_again_after_an_edit(project, name):
    project.run(RUN)
    (project.folder / "unrelated.py").write_text("x = 1")
    assert "already finished" in project.run(RUN).out
    edit(project, name)
    assert "Keeping its result" in project.run("-m", RUN).err
    assert "Keeping its result" in project.run(RUN, "ckpt.resume=always").err
    assert f": {name}. Training again" in project.run(RUN).err
    assert result(project.latest / "previous" / "1")["status"] == "finished"
    assert "already finished" in project.run(RUN).out


def test_an_unfinished_run_stops_after_an_edit_and_offers_the_choice(project):
    interrupt(project)
    edit(project)
    message = project.refuse(RUN)
    assert all(part in message for part in ("activations.py", "ckpt.resume=never", "ckpt.resume=always"))
    assert "Resuming from step 8" in project.run(RUN, "ckpt.resume=always").out


def test_mending_a_run_that_saved_nothing_needs_no_flag(project):
    project.run(RUN, expect=1, FAULT="train:1:raise")
    edit(project)
    project.run(RUN)
    assert result(project.latest)["error"] is None


def test_a_requeued_job_goes_on_despite_never_and_an_edit(project):
    interrupt(project, "ckpt.resume=never")
    edit(project)
    job = project.run(RUN, "ckpt.resume=never", SLURM_RESTART_COUNT="1")
    assert "Resuming from step 8" in job.out
    assert "activations.py. Going on" in job.err


@pytest.mark.parametrize(
    ("change", "message"), [({"MORE": "1"}, "train size 43 -> 44"), ({"SHIFT": "1"}, "train content")]
)
def test_changed_data_stops_a_resume(project, change, message):
    interrupt(project)
    before = contents(project.latest)
    assert message in project.refuse(RUN, **change)
    assert message in project.refuse(RUN, "ckpt.resume=always", **change)
    assert contents(project.latest) == before


def test_a_damaged_record_is_named(project):
    project.run(RUN)
    (project.latest / "result.json").write_text("{")
    assert "result.json is damaged" in project.refuse(RUN)


def test_a_file_system_without_links_or_folder_syncs_can_hold_a_run(tmp_path, monkeypatch, caplog):
    def no_link(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(Path, "symlink_to", no_link)
    monkeypatch.setattr(os, "fsync", sync)
    with open_run(tmp_path / "run", RunSpec({"seed": 0}), "auto") as run:
        run.links_latest = True
        run.begin_attempt({})
    assert result(tmp_path / "run")["status"] == "running"
    assert "latest at this run: Operation not supported" in caplog.text

import collections
import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import expt
from expt.runs import previous
from expt.runs.identity import RunSpec
from expt.runs.opening import open_run
from tests.harness import contents, result, wait_until
from tests.small import fit

RUN = "experiment=mine"
QUICK = RUN, "engine.epochs=1", "log.tensorboard=false"


def edit(project, name="activations.py"):
    with (project.folder / name).open("a") as file:
        file.write("\nedited = True\n")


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
    (project.folder / name).write_text(f"# a remark\n{(project.folder / name).read_text()}")
    assert "already finished" in project.run(RUN).out
    edit(project, name)
    assert f": {name}. Training again" in project.run(RUN).err
    assert result(project.latest / "previous" / "1")["status"] == "finished"
    assert "already finished" in project.run(RUN).out


def test_an_unfinished_run_stops_after_an_edit_and_offers_the_choice(project):
    interrupt(project)
    edit(project)
    message = project.refuse(RUN)
    assert all(part in message for part in ("activations.py", "ckpt.resume=never", "ckpt.resume=always"))
    assert "Resuming from step 8" in project.run(RUN, "ckpt.resume=always").out
    assert result(project.latest)["harmless"] == ["at step 8: activations.py"]


def test_mending_a_run_that_saved_nothing_needs_no_flag(project):
    project.run(RUN, expect=1, FAULT="train:1:raise")
    edit(project)
    project.run(RUN)
    assert result(project.latest)["error"] is None


def test_a_requeued_job_goes_on_despite_never(project):
    interrupt(project, "ckpt.resume=never")
    assert "Resuming from step 8" in project.run(RUN, "ckpt.resume=never", SLURM_RESTART_COUNT="1").out


@pytest.mark.parametrize(
    ("change", "message"), [({"MORE": "1"}, "train size 43 -> 44"), ({"SHIFT": "1"}, "train content")]
)
def test_changed_data_stops_a_resume(project, change, message):
    interrupt(project)
    before = contents(project.latest)
    assert message in project.refuse(RUN, **change)
    assert contents(project.latest) == before
    if "size" in message:
        assert message in project.refuse(RUN, "ckpt.resume=always", **change)
    else:
        project.run(RUN, "ckpt.resume=always", **change)
        assert message in result(project.latest)["harmless"][0]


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


@pytest.mark.parametrize(
    ("old", "new", "flags"),
    [
        ("import os\n", "import oss\n", []),
        ("nn.Linear(in_channels, width)", "nn.Linaer(in_channels, width)", []),
        ("self.layers(x)", "self.layres(x)", []),
        ("self.layers(x)", "self.layres(x)", ["ckpt.resume=never"]),
    ],
)
def test_a_typo_displaces_nothing_and_mending_it_finds_the_finished_run(project, old, new, flags):
    project.run(*QUICK)
    before, source = contents(project.latest), (project.folder / "mine.py").read_text()
    (project.folder / "mine.py").write_text(source.replace(old, new))
    assert project.start(*QUICK, *flags).wait().status in (1, 2)
    assert contents(project.latest) == before
    (project.folder / "mine.py").write_text(source)
    assert "already finished" in project.run(*QUICK).out


def test_the_old_source_finds_the_old_run(project):
    project.run(*QUICK)
    first, source = contents(project.latest), (project.folder / "activations.py").read_text()
    edit(project)
    project.run(*QUICK)
    (project.folder / "activations.py").write_text(source)
    assert "already finished" in project.run(*QUICK).out
    assert {path: data for path, data in contents(project.latest).items() if "previous" not in path.parts} == first
    edit(project)
    assert "already finished" in project.run(*QUICK).out
    assert len(list(project.latest.glob("previous/*"))) == 1


def test_several_ranks_replace_a_run_only_after_their_first_step(project):
    project.run(*QUICK)
    before = contents(project.latest)
    again = *QUICK, "dist.nproc=2", "ckpt.resume=never"
    project.run(*again, FAULT="train:1:raise", FAULT_RANK="1", expect=1)
    assert {path: data for path, data in contents(project.latest).items() if path.name != ".lock"} == before
    project.run(*again)
    assert result(project.latest)["attempts"][0]["hardware"]["ranks"] == 2
    assert [path.name for path in project.latest.glob("previous/1/logs/*")] == ["rank0.log"]
    assert len(list(project.latest.glob("logs/*"))) == 2


@pytest.mark.parametrize("moves", range(6))
def test_a_kill_while_two_attempts_change_places_loses_neither(tmp_path, monkeypatch, moves):
    for folder, text in ((tmp_path, "new"), (tmp_path / "previous/1", "old")):
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("metrics.jsonl", "config.yaml", "result.json"):
            (folder / name).write_text(text)
    done, rename = itertools.count(), Path.rename
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(Path, "rename", lambda *paths: sys.exit() if next(done) == moves else rename(*paths))
        previous.set_aside(tmp_path, restoring=1)
    previous.finish_moving(tmp_path)
    found = collections.Counter((path.parent, data) for path, data in contents(tmp_path).items())
    assert found == {(tmp_path, b"old"): 3, (tmp_path / "previous/2", b"new"): 3}


def test_a_deleted_folder_stays_locked_while_its_run_lives(project):
    project.start(*QUICK, FAULT="train:3:hang")
    wait_until((project.folder / "hanging").exists)
    shutil.rmtree(project.folder / "outputs")
    assert "is in use by process" in project.refuse(*QUICK)


class Moves:
    def __init__(self, move):
        self._move = move

    def on_step(self, run):
        if run.step == 7:
            self._move()


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_run_whose_folder_is_gone_says_so_and_a_moved_one_goes_on(tmp_path, is_deleted):
    folder, moved = tmp_path / "run", tmp_path / "moved"
    move = Moves(lambda: shutil.rmtree(folder, ignore_errors=True) if is_deleted else folder.rename(moved))
    with pytest.raises(expt.TrainingError, match="was moved or deleted"):
        fit(folder, callbacks={"move": move}, epochs=3)
    assert not (folder / "result.json").exists()
    if not is_deleted:
        assert fit(moved, callbacks={"move": Moves(list)}, epochs=3).metrics == fit(tmp_path / "new", epochs=3).metrics


@pytest.mark.slow
def test_a_read_only_disk_shows_a_finished_run_and_refuses_a_new_one(project):
    def on_read_only_disk(*arguments):
        script = 'mount --bind -o ro outputs outputs && exec "$@"'
        command = ["unshare", "-rm", "sh", "-c", script, "sh", *arguments]
        return subprocess.run(command, cwd=project.folder, capture_output=True, text=True, check=False)

    project.run(*QUICK)
    if not shutil.which("unshare") or on_read_only_disk("true").returncode:
        pytest.skip("needs a mount namespace")
    assert "already finished" in on_read_only_disk(sys.executable, "-m", "expt.run", *QUICK).stdout
    for more in (["run", *QUICK, "seed=1"], ["run", "-m", *QUICK, "seed=1,2"], ["evaluate", "outputs/latest"]):
        done = on_read_only_disk(sys.executable, "-m", "expt", *more)
        assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
        assert ("may write to" if more[0] == "evaluate" else "Read-only file system") in done.stderr

"""`expt clean`."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.dist.cluster import ask
from tests.harness import contents, result, wait_until

RUN = "experiment=mine"
ALL = [f"--only={kind}" for kind in ("failed", "displaced", "pruned", "checkpoints", "code")]


def failed(project, *overrides):
    project.run(RUN, *overrides, FAULT="train:9:raise", expect=1)
    return project.latest


def test_it_only_shows_until_told_and_then_spares_all_that_is_needed(project):
    project.run(RUN, "ckpt.milestone_epochs=[1]", "ckpt.every_steps=1", "ckpt.keep=4")
    old_code = (project.folder / "activations.py").read_bytes()
    (project.folder / "activations.py").write_text("from torch.nn import Sigmoid as activation")
    project.run(RUN, "ckpt.milestone_epochs=[1]", "ckpt.every_steps=1", "ckpt.keep=4")
    finished, source, pruned = project.latest, failed(project, "seed=1"), failed(project, "seed=2")
    (pruned / "result.json").write_text(json.dumps(result(pruned) | {"status": "pruned"}))
    project.run(RUN, f"ckpt.init.path={source}", "name=tuned")
    project.run(RUN, "name=redone")
    redone, useless = failed(project, "name=redone", "ckpt.resume=never"), failed(project, "seed=3")
    (cache := Path(os.environ["EXPT_CACHE"], "prepared", "shapes")).mkdir(parents=True)
    live = project.start(RUN, "seed=4", FAULT="train:9:hang")
    wait_until((project.folder / "hanging").exists)
    wait_until((project.latest / "checkpoints" / "last.pt").exists)  # its save goes on in the background
    before = contents(project.folder)
    shown = project.run("clean", "--list", *ALL, "--only=caches").out
    assert (contents(project.folder), f"failed: outputs/{useless.name}\n" in shown) == (before, True)
    assert all(why in shown for why in ("starts from it", "its only finished one", "a run is live or queued"))

    project.run("clean", "--delete", *ALL)
    gone = before.keys() - contents(project.folder).keys()
    spare = {path for path in gone if path.parent == finished / "checkpoints"}
    assert all(
        any(map(path.is_relative_to, (useless, finished / "previous", pruned / "checkpoints")))
        for path in gone - spare
        if "tuned" not in str(path)
    )
    assert (useless.exists(), (finished / "previous").exists(), (pruned / "checkpoints").exists()) == (False,) * 3
    assert (len(spare) >= 2, {path.name[:5] for path in spare}) == (True, {"step-"})
    assert (result(pruned)["status"], (redone / "previous").exists()) == ("pruned", True)

    live.kill()
    live.wait()
    project.run("clean", "--delete")
    assert (old_code in contents(project.folder / "outputs").values(), cache.exists()) == (False, True)
    project.run("clean", "--delete", "--only", "caches")
    assert not cache.exists()
    assert "The result is the same" in project.run("rerun", finished).out
    assert "Resuming from step 6" in project.run(RUN, "seed=4").out


def test_a_plain_delete_spares_what_can_be_resumed_and_says_how_to_delete_it(project):
    project.run(RUN, "ckpt.keep=1")
    project.run(RUN, "ckpt.keep=1", "ckpt.resume=never")
    finished, stopped, pruned = project.latest, failed(project, "seed=1"), failed(project, "seed=2")
    (pruned / "result.json").write_text(json.dumps(result(pruned) | {"status": "pruned"}))
    before = contents(project.folder)
    project.run(RUN, "seed=3", FAULT="train:1:raise", expect=1)
    out = project.run("clean", "--delete").out
    assert contents(project.folder) == before
    commands = re.findall(r"all the same: expt (.*)\.$", out, re.MULTILINE)
    for command in commands:
        project.run(*command.split())
    assert len(commands) == 3
    assert not any(map(Path.exists, (finished / "previous", stopped, pruned / "checkpoints")))


def test_no_file_or_link_of_the_users_goes_with_any_kind(project, tmp_path):
    project.run(RUN)
    project.run("evaluate", finished := project.latest)
    project.run(RUN, "ckpt.resume=never")
    stopped, pruned, linked = (failed(project, f"seed={seed}") for seed in (1, 2, 3))
    (pruned / "result.json").write_text(json.dumps(result(pruned) | {"status": "pruned"}))
    (linked / "checkpoints").symlink_to((linked / "checkpoints").rename(tmp_path / "scratch"))
    (finished / "previous" / "7").symlink_to(shutil.copytree(stopped, tmp_path / "archive"))
    outside = contents(tmp_path / "scratch") | contents(tmp_path / "archive")
    names = "checkpoints/step-good.pt", "checkpoints/mine.damaged", "evaluations/x/notes.txt", "logs/rank0.log.txt"
    own = [run / name for run in (finished, finished / "previous" / "1", stopped, pruned) for name in names]
    own += [finished.with_name(".code") / "mine.py", finished.with_name(".deleting-later")]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    project.run("clean", "--delete", *ALL)
    assert all(map(Path.exists, [*own, *outside, linked / "checkpoints", finished / "previous" / "7"]))
    assert set(contents(finished / "previous" / "1").values()) == {b"mine"}
    assert not any((run / "checkpoints" / "last.pt").exists() for run in (stopped, pruned))
    project.run(RUN, "seed=1")
    assert (result(stopped)["status"], result(stopped)["step"]) == ("finished", result(finished)["step"])


@pytest.mark.parametrize("path", ["outputs/{}/checkpoints/last.pt", "/moved/outputs/{}", "link.pt"])
def test_a_run_stays_that_another_names_under_any_key(project, path):
    teacher = failed(project)
    (project.folder / "link.pt").symlink_to(teacher / "checkpoints" / "last.pt")
    project.run(RUN, "hydra.run.dir=work/deep/student")
    with (project.folder / "work/deep/student/config.yaml").open("a") as config:
        config.write(f"teachers: [{{file: {path.format(teacher.name)}}}]\n")
    assert "student starts from it" in project.run("clean", "--delete", *ALL).out
    assert (teacher / "checkpoints" / "last.pt").exists()


def test_the_users_own_files_in_a_failed_runs_folder_stay(project):
    project.run(RUN, "hydra.run.dir=work/here", FAULT="train:9:raise", expect=1)
    for name in ("notes.txt", "logs/notes.txt"):
        (project.folder / "work" / "here" / name).write_text("mine")
    project.run("clean", "work", "--delete", *ALL)
    assert [path.name for path in contents(project.folder / "work")] == ["notes.txt"] * 2


def test_a_source_stays_for_a_dependant_of_its_name_also_if_that_is_damaged(project):
    project.run(RUN, "hydra.run.dir=work/pre/0", FAULT="train:9:raise", expect=1)
    project.run(RUN, "hydra.run.dir=work/fine/0", "ckpt.init.path=work/pre/0")
    for damaged in ("evaluations/x/scores.json", "config.yaml"):
        (path := project.folder / "work/fine/0" / damaged).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{")
        project.run("clean", "work", "--delete", *ALL)
        assert (project.folder / "work/pre/0/checkpoints").exists()


def test_a_run_that_was_moved_into_a_subfolder_keeps_its_code(project):
    project.run(RUN)
    (paper := project.folder / "outputs" / "paper").mkdir()
    project.latest.rename(paper / "run")
    project.run(RUN, "seed=1")
    project.latest.rename(paper / "other")
    before = contents(project.folder / "outputs" / ".code")
    project.run("clean", "--delete", "--only", "code")
    assert contents(project.folder / "outputs" / ".code") == before != {}


@pytest.mark.slow
def test_a_queued_job_keeps_its_run_its_code_and_what_it_starts_from(project, cluster):
    again, source = failed(project), failed(project, "seed=1")
    ask("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        sweep = "-m", RUN, "dist=slurm", "dist.gpus_per_node=0", "sweep.wait=false"
        project.run(*sweep, f"ckpt.init.path=null,{source}")
        before = contents(project.folder)
        assert f"{again.name} (failed" in project.run("clean", "--delete", *ALL).out
        assert contents(project.folder) == before
        ask("scancel", f"--user={os.getuid()}")
    finally:
        ask("scontrol", "update", "PartitionName=main", "State=UP")

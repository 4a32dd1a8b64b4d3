"""`ckpt.init.run`."""

import json
import shutil

import pytest
import torch

import expt
from tests.configs import FEW_SHAPES
from tests.dist.cluster import queued
from tests.harness import _as_a_new_process, checkpoint, result, wait_until

STAGE = "experiment=mine", "optim.lr=0.02", "name=stage"
TUNE = "experiment=mine", "engine.epochs=1", "ckpt.init.run={experiment:mine,optim.lr:0.02,name:stage}"


def stage_of(project):
    [stage] = project.folder.glob("outputs/stage-*")
    return stage


def test_the_stage_is_trained_once_found_by_its_config_and_part_of_the_id(project):
    assert project.run(*TUNE, "optim.lr=0").out.count("Finished after") == 2
    tuned, stage = project.latest, stage_of(project)
    weights = [checkpoint(run, "best.pt")["model"] for run in (tuned, stage)]
    torch.testing.assert_close(*({k: v for k, v in each.items() if k.endswith("weight")} for each in weights))
    assert "had already finished" in project.run(*STAGE).out
    spelt = *TUNE[:2], "optim.lr=0", "ckpt.init.run=['name=stage','optim.lr=2e-2','experiment=mine']"
    assert ("Finished after" in project.run(*spelt).out, project.latest) == (False, tuned)
    project.run(*STAGE, "ckpt.resume=never")
    assert f"the weights of outputs/{stage.name}. Training again" in project.run(*spelt).err
    recipe = project.folder / "conf" / "model" / "mine.yaml"
    recipe.write_text(recipe.read_text().replace("16", "12"))
    out = project.run("-m", *spelt, "model.width=16", "sweep.dry_run=true").out
    assert (out.count(" new "), tuned.name in out) == (2, False)


def test_a_parallel_sweep_shares_its_stage(project):
    sweep = project.run("-m", *TUNE, "seed=0,1,2", "sweep.parallel=2")
    assert (len(result(stage_of(project))["attempts"]), "4 runs: 4 finished" in sweep.out) == (1, True)
    assert "Starting" not in project.run("-m", *TUNE, "seed=0,1,2", "sweep.parallel=2").out


def test_runs_whose_stages_follow_their_seed_share_a_row(project):
    project.run("-m", *TUNE[:2], "ckpt.init.run={experiment:mine,name:stage,seed:${seed}}", "seed=0,1")
    assert [row["n"] for row in json.loads(project.run("compare", "--format", "json").out)] == [2, 2]


@pytest.mark.parametrize("named", [[], ["data.folds=2", "data.fold=${data.fold}"]])
def test_so_do_those_whose_stages_follow_their_fold(project, named):
    data = "experiment=smoke", *FEW_SHAPES, "data.num_points=8"
    folds, stage = (*data, "data.folds=2"), ",".join([*data, "name=stage", *named]).replace("=", ":")
    project.run("-m", *folds, "data.fold=0,1", f"ckpt.init.run={{{stage}}}")
    rows = json.loads(project.run("compare", "--over", "data.fold", "--format", "json").out)
    assert [row["n"] for row in rows] == [2, 2]
    if not named:
        refusal = project.refuse(*folds, "data.fold=1", f"ckpt.init.run={{{stage},data.fold:0}}")
        assert "that the first weights were trained on" in refusal


def test_a_rerun_starts_from_its_version_of_the_stage_or_says_that_it_is_gone(project):
    project.run(*TUNE)
    tuned = project.latest
    project.run(*STAGE, "ckpt.resume=never")
    assert "trained anew" not in project.run("rerun", tuned).out
    shutil.rmtree(project.latest / "previous")
    assert "the run that it starts from, which has been trained anew" in project.run("rerun", tuned).out


@pytest.mark.parametrize("sweep", [(), ("-m", "seed=0,1")])
def test_a_failed_stage_fails_its_dependants_with_the_cause(project, sweep):
    project.run(*sweep, *TUNE, FAULT="train:9:raise", expect=1)
    errors = [result(run)["error"] for run in project.runs() if run != stage_of(project)]
    assert len(errors) == max(1, len(sweep))
    assert all("The run that it starts from" in each and "own mistake" in each for each in errors)
    assert "Resuming from step 6" in project.run(*sweep, *TUNE).out


def test_mistakes_are_found_before_anything_trains(project):
    for name, other in ("ab", "ba"):
        text = f"# @package _global_\nckpt: {{init: {{run: {{experiment: {other}}}}}}}\n"
        (project.folder / "conf" / "experiment" / f"{name}.yaml").write_text(text)
    assert "cycle: experiment=b -> experiment=a -> experiment=b" in project.refuse("experiment=a")
    assert "names (optim.lrr=1): optim.lrr" in project.refuse("ckpt.init.run={optim.lrr:1}")
    assert "names (engine.epochs=0): engine.epochs must" in project.refuse("ckpt.init.run={engine:{epochs:0}}")
    assert "engine.epochs must" in project.refuse(*TUNE, "engine.epochs=0")
    assert "goes in ckpt.init.path" in project.refuse("ckpt.init.run=outputs/latest")
    assert "Set one of them to null" in project.refuse(*TUNE, "ckpt.init.path=a.pt")
    assert project.runs() == []


def test_from_python_through_two_stages(project):
    overrides = *TUNE[:2], f"ckpt.init.run={{experiment:mine,name:middle,{TUNE[2].replace('=', ':')}}}"
    with _as_a_new_process(project.folder, {}):
        done = expt.train(*overrides)
    assert [result(run)["status"] for run in project.runs()] == ["finished"] * 3
    assert ("Finished after" in project.run(*overrides).out, project.latest) == (False, done.folder)


@pytest.mark.slow
def test_two_commands_at_once_train_the_stage_once(project):
    jobs = [project.start(*TUNE, f"seed={seed}", "dist.nproc=2") for seed in (1, 2)]
    assert [job.wait().status for job in jobs] == [0, 0]
    assert [each["hardware"]["ranks"] for each in result(stage_of(project))["attempts"]] == [2]


@pytest.mark.slow
def test_slurm_holds_the_dependants_back(project, cluster):
    project.run("-m", *TUNE, "seed=0,1", "dist=slurm", "dist.gpus_per_node=0", "sweep.wait=false")
    assert len(queued()) == 3
    wait_until(lambda: not queued(), 200)
    assert [result(run)["status"] for run in project.runs()] == ["finished"] * 3

"""A setting that the user has typed is never ignored."""

import pytest

import expt
from tests.harness import result
from tests.small import fit

RUN = "experiment=mine", "log.tensorboard=false"


def write(project, name, text):
    (path := project.folder / "conf" / f"{name}.yaml").parent.mkdir(exist_ok=True)
    path.write_text(text)


def test_a_typed_key_beats_a_files_other_way_to_say_it(project):
    own = "engine: {max_steps: 3, eval_every_steps: 1}\nsched: {warmup_steps: 2}"
    write(project, "experiment/short", f"# @package _global_\ndefaults: [mine]\n{own}")
    typed = "engine.epochs=1", "engine={eval_every_epochs:2}", "sched.warmup_epochs=0"
    project.run("experiment=short", *typed)
    short = result(project.latest)
    assert "already finished" in project.run("experiment=mine", *typed).out
    assert short["step"] > 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("engine.epochs=1 engine.max_steps=99", "engine.epochs would do nothing: engine.max_steps=99 would train"),
        ("engine.eval_every_epochs=2 engine.eval_every_steps=2", "engine.eval_every_steps=2 overrules it"),
        ("engine.clip_norm_type=1", "it needs engine.clip_norm"),
        ("sched.warmup_start_lr=0.1 sched.warmup_epochs=0", "it needs sched.warmup_epochs"),
        ("ckpt.init.rules.old={drop:head}", "it needs ckpt.init.path"),
        ("optim.weight_decay=0 optim.groups.decay_norms_and_biases=true", "it needs optim.weight_decay"),
        ("~optim.weight_decy", "Did you mean ~optim.weight_decay?"),
        ("evaluate nowhere modle.x=1", "Did you mean model.x=1?"),
    ],
)
def test_one_that_would_do_nothing_is_refused(project, overrides, message):
    assert message in project.refuse(*(() if overrides.startswith("evaluate") else RUN), *overrides.split())


def test_a_group_whose_class_the_experiment_replaces_is_refused(project):
    write(project, "experiment/own", "# @package _global_\ndefaults: [mine]\noptim: {_target_: torch.optim.RMSprop}")
    assert "another file sets optim._target_=torch.optim.RMSprop" in project.refuse("experiment=own", "optim=adam")


def test_it_can_be_accepted(project):
    project.run(*RUN, "engine.epochs=1", "engine.max_steps=9", "accept=[unused_setting]")
    assert result(project.latest)["accepted"] == ["unused_setting"]


def test_a_sweep_needs_only_one_job_that_uses_it(project):
    sweep = "-m", *RUN, "sweep.dry_run=true", "engine.clip_norm_type=1"
    assert "dry run" in project.run(*sweep, "engine.clip_norm=null,1").out
    assert "it needs engine.clip_norm" in project.refuse(*sweep, "seed=0,1")


@pytest.mark.parametrize(
    "arguments",
    [
        {"epochs": 1, "max_steps": 99},
        {"ema_end": 1.0},
        {"sched": expt.sched.Cosine(warmup_epochs=1, warmup_steps=2)},
        {"ckpt": expt.Checkpoints(init=expt.InitialWeights(strict=True))},
        {"groups": expt.ParamGroups(backbones=["0"])},
        {"task": expt.tasks.Regression(huber_delta=2.0)},
    ],
)
def test_so_it_is_from_python(tmp_path, arguments):
    with pytest.raises(expt.ConfigError, match="would do nothing"):
        fit(tmp_path, **arguments)


def test_a_limit_in_steps_may_end_the_typed_epochs_early(project):
    project.run(*RUN, "engine.epochs=3", "engine.max_steps=2")
    assert result(project.latest)["step"] == 2

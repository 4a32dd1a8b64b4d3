"""A sweep's jobs are counted before they are listed, and what cannot be launched is refused at once."""

import pytest

from expt.errors import ConfigError
from expt.launch.sweep.script import check_launcher_keys
from tests.harness import Call


def test_a_mistake_in_all_of_many_jobs_is_refused_at_the_first(project):
    message = project.refuse("-m", "experiment=mine", "seed=range(20000)", "optim.lrr=1")
    assert "#0 seed=0: optim.lrr is not an argument" in message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("seed=range(1000000)", "1,000,000 of seed, beyond the limit of 20,000 jobs"),
        (f"seed=shuffle(range({10**400}))", "beyond the limit"),
        ("seed=range(1000) optim.lr=range(0,1,0.01) model=glob(point*)", "1,000 of seed x 100 of optim.lr x "),
        ("optim.lr=range(0,inf,1)", "beyond the limit"),
        ("experiment=many", "beyond the limit"),
        ("optim.lr=range(0,1,0)", "has no values"),
        ("optim.lr=interval(0,inf)", "needs finite ends"),
        ("sweep.parallel=100000", "beyond the limit of 1,024"),
        ("dist=slurm dist.nodes=100000", "100,000 ranks is beyond the limit of 65,536"),
        ("dist=slurm hydra.launcher.name='a\nb'", r"hydra.launcher.name is 'a\nb', but a line of the batch script"),
    ],
)
def test_what_cannot_be_launched_is_refused_at_once(project, overrides, message):
    many = "# @package _global_\nhydra: {sweeper: {params: {seed: range(1e12)}}}"
    (project.folder / "conf" / "experiment" / "many.yaml").write_text(many)
    call = Call(project.folder, ["-m", *overrides.split(" ")], {})
    assert (call.status, message in call.err) == (2, True), call.err


@pytest.mark.parametrize(
    "keys",
    [
        {"comment": "a\rb"},
        {"partition": "a\nrm x"},
        {"additional_parameters": {"mail-user": "a\nb"}},
        {"additional_parameters": {"a\nb": 1}},
        {"additional_parameters": {"a --b": 1}},
        {"submitit_folder": "/a\nb/%j"},
        {"submitit_folder": "/50%used/%j"},
        {"submitit_folder": "/a\\b/%j"},
        {"timeout_min": 10**30},
    ],
)
def test_text_that_the_batch_script_cannot_hold_is_refused(keys):
    usual = {"nodes": 1, "tasks_per_node": 1, "submitit_folder": "/it's 5% $HOME/%j", "setup": ["a\nb"], "name": "# ü"}
    check_launcher_keys(usual, "slurm")
    with pytest.raises(ConfigError, match=f"hydra.launcher.{next(iter(keys))}"):
        check_launcher_keys(usual | keys, "slurm")

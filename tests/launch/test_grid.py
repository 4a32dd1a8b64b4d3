"""A sweep's jobs are counted before they are listed, and get the configs that Hydra would compose."""

import random

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import OmegaConf

from expt._base import compat
from expt.config.compose import BUILT_IN, ROOT_CONFIG, register_resolvers
from expt.errors import ConfigError
from expt.launch.sweep.grid import JobConfigs
from expt.launch.sweep.script import check_launcher_keys
from tests.harness import Call

VALUES = [
    ["seed=1", "seed=null", "seed=${engine.epochs}"],
    ["optim.lr=0.1", "~optim.weight_decay", "+optim.betas=[0.5,0.6]", "optim={lr:3}"],
    ["+optim.groups.rules.a={match:a}", "+optim.groups.rules.b.match=b", "~optim.groups"],
    ["+link=${engine} ++link.epochs=7", "+link={epochs:2}", "~log", "name='a=b, c'"],
    ["data.transforms.train={}", "+data.transforms.val.x.y=1", "model.dropout=0"],
]
GROUPS = ["", "optim=sgd", "dist=slurm data=modelnet hydra.job.name=other"]


@pytest.fixture
def loader():
    register_resolvers()
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        yield GlobalHydra.instance().config_loader()


@pytest.mark.parametrize("jobs", [8, pytest.param(40, marks=pytest.mark.slow)])
def test_each_config_is_the_one_that_hydra_composes(loader, jobs):
    master = loader.load_configuration(ROOT_CONFIG, ["hydra.job.chdir=true"], RunMode.MULTIRUN)
    configs, draw = JobConfigs(loader, master), random.Random(0)
    for _ in range(jobs):
        chosen = [draw.choice(GROUPS[-jobs // 8 :]), *map(draw.choice, draw.sample(VALUES, 3))]
        draw.shuffle(chosen)
        lines = [line for each in chosen for line in ([each] if "'" in each else each.split())]
        if "~optim.groups" in lines and "optim={lr:3}" in lines:
            continue
        expected = OmegaConf.to_container(loader.load_sweep_config(master, lines))
        whole, own = map(OmegaConf.to_container, configs.compose(lines))
        assert whole == expected
        del expected["hydra"]
        assert {key: repr(section) for key, section in own.items()} == {k: repr(v) for k, v in expected.items()}


def test_the_files_are_merged_once_and_without_hydras_private_names_each_time(loader, monkeypatch):
    master, real, calls = loader.load_configuration(ROOT_CONFIG, [], RunMode.MULTIRUN), loader.load_sweep_config, []
    monkeypatch.setattr(loader, "load_sweep_config", lambda *given: calls.append(given[1]) or real(*given))
    configs = JobConfigs(loader, master)
    assert [configs.compose([f"seed={seed}"])[1].seed for seed in range(20)] == list(range(20))
    assert calls == [[]]
    monkeypatch.setattr("expt.launch.sweep.grid.override_functions", lambda _: compat.override_functions(None))
    assert JobConfigs(loader, master).compose(["seed=3"])[1].seed == 3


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

import dataclasses

import pytest
import torch

import expt
from expt.config.build import build_data, build_model, build_parts
from expt.config.check import FROM_DATA
from expt.config.search_path import BUILT_IN
from expt.config.targets import locate, parameters_of, target_nodes
from expt.engine.settings import Settings
from tests.configs import config_of

OPTIONS = sorted(
    f"{path.parent.relative_to(BUILT_IN)}={path.stem}"
    for path in BUILT_IN.glob("*/**/*.yaml")
    if "hydra" not in path.parts
)


NEED_A_PATH = ("data=cloud_folder", "data=image_folder", "data=parts", "data=scenes", "experiment=psb_parts")


@pytest.mark.parametrize("option", OPTIONS)
def test_every_config_builds_and_lists_every_argument(option):
    config = config_of(option, *["data.path=anywhere"] * (option in NEED_A_PATH))
    build_parts(config, seed=0)
    data = build_data(config_of("data.train_size=2", "data.val_size=2", "data.test_size=2"), seed=0)
    with torch.device("meta"):
        model = build_model(config, data, expt.Transforms(), seed=0)
    assert [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1].out_features == 8
    for key, node in target_nodes(config):
        if node["_target_"].startswith("expt."):
            assert parameters_of(locate(node["_target_"], key)).keys() - node.keys() <= set(FROM_DATA)


def test_python_and_the_command_line_have_the_same_defaults():
    assert config_of()["engine"] == dataclasses.asdict(Settings())


@pytest.mark.parametrize("data", ["modelnet", "modelnet10"])
def test_modelnet_brings_its_recipe_and_each_part_can_be_overridden(data):
    config = config_of(f"data={data}")
    assert (config["model"]["_target_"], config["engine"]["epochs"]) == ("expt.models.PointNeXt", 600)
    overrides = [], ["optim.lr=0.01"], ["sched.warmup_epochs=5"]
    assert [config_of(f"data={data}", *each)["sched"]["warmup_epochs"] for each in overrides] == [0, 1, 5]
    assert list(config["data"]["transforms"]["train"])[:3] == ["shuffle", "scale", "translate"]
    config = config_of(
        "model=pointnet", f"data={data}", "data/transforms=none", "task=classification", "experiment=smoke"
    )
    assert (config["model"]["_target_"], config["task"]["label_smoothing"]) == ("expt.models.PointNet", 0)
    assert config["data"]["transforms"]["train"] == {}


@pytest.mark.parametrize("option", [option for option in OPTIONS if option.startswith("experiment=modelnet")])
def test_a_recipe_that_selects_on_the_test_set_is_labelled_and_can_stop_doing_so(option):
    text = (BUILT_IN / f"{option.replace('=', '/')}.yaml").read_text()
    assert config_of(option)["data"]["select_on_test"] == ("SELECTS ON THE TEST SET" in text)
    assert not config_of(option, "data=modelnet")["data"]["select_on_test"]

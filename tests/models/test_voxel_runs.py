"""The networks on voxels, from the command line."""

import re

import numpy as np
import pytest
import torch

import expt
from expt.models import PointTransformerV3, SpUNet
from tests.datasets import benchmarks
from tests.harness import checkpoint, result
from tests.surveys import tiles

LEVELS = {"widths": [16, 16, 32], "decoder_widths": [16, 16], "decoder_depths": [1, 1]}
SIZES = {"ptv3": LEVELS | {"depths": [2, 1, 1]}, "spunet": LEVELS | {"depths": [1, 1]}}
SHORT = "engine.max_steps=2", "engine.batch_size=2", "engine.precision=fp32", "dist.device=cpu"


def shrunk(option):
    sizes = SIZES["ptv3" if "ptv3" in option else "spunet"]
    return [option, *(f"model.{name}={value}".replace(" ", "") for name, value in sizes.items()), *SHORT]


@pytest.fixture
def clouds(project):
    random = np.random.default_rng(0)
    for split, count in ("train", 4), ("val", 1), ("test", 1):
        (folder := project.folder / "clouds" / split).mkdir(parents=True)
        for number in range(count):
            points = 0.4 * random.random((300 + 9 * number, 3))
            np.savez(folder / f"{number}.npz", points=points, labels=(points[:, 2] > 0.2).astype(int))
    return "data=parts", "data.path=clouds"


@pytest.mark.parametrize(
    ("model", "data", "voxel_size"),
    [("ptv3_small", "parts", 0.03), ("spunet34", "scenes", 0.04), ("ptv3", "lidar", 0.25), ("spunet34", "lidar", 0.25)],
)
@pytest.mark.usefixtures("clouds")
def test_they_train_and_label_every_point(project, model, data, voxel_size):
    path, file = ("tiles", "tiles/test/e.laz") if data == "lidar" else ("clouds", "clouds/test/0.npz")
    if data == "lidar":
        tiles.survey(project.folder / path, count=300)
    project.run(*shrunk(f"model={model}"), f"data={data}", f"data.path={path}")
    assert 0 <= result(project.latest)["metrics"]["test/miou"] <= 1
    predictor = expt.Predictor(project.latest)
    assert expt.load_model(project.latest).voxel_size == voxel_size
    assert predictor.embed(project.folder / file).shape == (300, 16)
    project.run("predict", project.latest, file, "--out", "labelled")
    assert {each.stem.partition(".")[0] for each in (project.folder / "labelled").iterdir()} == {file[-5]}
    assert predictor(project.folder / file).labels.shape == (300,)


def test_voxels_that_do_not_suit_the_units_get_a_warning_whose_remedy_ends_it(project, clouds):
    for file in (project.folder / "clouds").rglob("*.npz"):
        np.savez(file, **(arrays := dict(np.load(file))) | {"points": 1000 * arrays["points"]})
    command = *shrunk("model=spunet34"), "data=scenes", "data.path=clouds"
    job = project.run(*command)
    (remedy,) = re.findall(r"holds no neighbour.*try (model.voxel_size=.*)", job.out + job.err)
    job = project.run(*command, *remedy.split())
    assert "For these units" not in job.out + job.err


def test_onnx_is_refused(project, clouds):
    project.run(*shrunk("model=ptv3"), *clouds)
    assert "sparse voxels cannot be exported" in project.refuse("export", project.latest, "--out", "a.onnx")
    assert not (project.folder / "a.onnx").exists()


def built(name, classes=2, **arguments):
    return (PointTransformerV3 if name == "ptv3" else SpUNet)(classes, **SIZES[name] | arguments)


def as_pointcept(model):
    return {"state_dict": {f"module.{key}": value for key, value in model.state_dict().items()}, "epoch": 100}


def test_a_file_that_fits_two_variants_loads_only_when_one_is_named(project, clouds):
    torch.save(as_pointcept(theirs := built("ptv3", variant="v1.5.1")), project.folder / "best.pth")
    command = *shrunk("model=ptv3"), *clouds, "ckpt.init.strict=true", "ckpt.init.freeze=[backbone]"
    assert "model.variant=v1.5.1" in project.refuse(*command, "ckpt.init.path=best.pth")
    job = project.run(*command, "ckpt.init.path=best.pth", "model.variant=v1.5.1", "hydra.run.dir=named")
    assert "model.coordinates=none" in job.out + job.err
    torch.testing.assert_close(
        expt.load_model(project.folder / "named").backbone.state_dict(), theirs.backbone.state_dict()
    )

    # A run and its export say which variant they are.
    project.run("export", "named", "--out", "named.safetensors")
    for source in (project.folder / "named", project.folder / "named.safetensors"):
        for variant in (None, "m1"):
            with pytest.raises(expt.ConfigError, match=r"Set model.variant=v1.5.1\."):
                expt.load_weights(built("ptv3", variant=variant), source)
            with pytest.raises(expt.ConfigError, match=r"Set model.variant=v1.5.1\."):
                expt.load_weights(built("ptv3", variant=variant).backbone, source, submodule="backbone")
        assert not expt.load_weights(built("ptv3", variant="v1.5.1"), source, strict=True).warnings
    assert "Set model.variant=v1.5.1" in project.refuse("evaluate", "named", "model.variant=m1")
    with pytest.raises(expt.ConfigError, match=r"Set model.variant=v1.5.1\."):
        expt.load_model(project.folder / "named", model=built("ptv3"))
    project.run(*shrunk("model=ptv3"), *clouds, "hydra.run.dir=unnamed")
    assert not expt.load_weights(built("ptv3"), project.folder / "unnamed", strict=True).warnings
    other = built("ptv3", coordinates="absolute", patch_size=64, voxel_size=0.05, drop_path=0)
    assert expt.load_weights(other, project.folder / "unnamed").warnings == [
        "The weights were trained with model.coordinates=within_voxel, not absolute.",
        "The weights were trained with model.voxel_size=0.03, not 0.05.",
        "The weights were trained with model.patch_size=1024, not 64.",
    ]


def test_a_subclass_is_checked_against_its_own_runs():
    class Own(PointTransformerV3):
        pass

    def loaded(trained_as, **arguments):
        model = Own(2, **SIZES["ptv3"] | arguments)
        stored = {"model": model.state_dict(), "config": {"model": {"_target_": "mine.Own", **trained_as}}}
        return expt.load_weights(model, stored).warnings

    assert loaded({"voxel_size": None, "feature_order": None}, voxel_size=0.03, feature_order=[]) == []
    assert loaded({}, coordinates="absolute") == [
        "The weights were trained with model.coordinates=within_voxel, not absolute."
    ]
    with pytest.raises(expt.ConfigError, match=r"variant v1\.5\.1, not m1"):
        loaded({"variant": "v1.5.1"}, variant="m1")


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({}, {}, "two variants"),
        ({}, {"variant": "m2"}, "two variants"),
        ({"variant": "m2"}, {"variant": "m1"}, "Set model.variant=m2"),
        ({"relative_positions": True}, {"variant": "v1.5.1"}, "relative_positions=true"),
    ],
)
def test_weights_for_other_arithmetic_are_refused_wherever_they_go(theirs, ours, message):
    theirs, ours = built("ptv3", **theirs), built("ptv3", **ours)
    for model, source, into in (
        (ours, as_pointcept(theirs), None),
        (ours, theirs.backbone.state_dict(), "backbone"),
        (ours.backbone, theirs.backbone.state_dict(), None),
        (torch.nn.ModuleDict({"inner": ours}), as_pointcept(theirs), "inner"),
    ):
        with pytest.raises(expt.ConfigError, match=message):
            expt.load_weights(model, source, into=into)


@pytest.mark.parametrize(("name", "named"), [("spunet", {}), ("ptv3", {"variant": "m1"}), ("ptv3", {"variant": "m2"})])
def test_the_head_is_reset_and_the_stem_adapted_for_other_data(name, named):
    theirs, wider = built(name, **named).eval(), built(name, 7, in_channels=5, **named)
    with pytest.raises(expt.ConfigError, match="input_layer"):
        expt.load_weights(wider, as_pointcept(theirs))
    report = expt.load_weights(wider, as_pointcept(theirs), input_layer="adapt")
    assert sorted(each.action for each in report.mismatched.values()) == ["adapted", "reset", "reset"]
    expt.load_weights(ours := built(name, in_channels=5, **named).eval(), as_pointcept(theirs), input_layer="adapt")
    inputs = torch.rand(1, 200, 5) * 0.3
    torch.testing.assert_close(ours(inputs), theirs(inputs[..., :3]))


@pytest.mark.parametrize("recipe", ["scannet_ptv3", "s3dis_ptv3", "scannet_spunet34", "s3dis_spunet34"])
def test_the_published_recipes_run(project, recipe):
    root = getattr(benchmarks, recipe.partition("_")[0])(project.folder / "rooms", prepared=True)
    for colours in root.rglob("color.npy"):
        np.save(colours.with_name("normal.npy"), np.resize(np.eye(3, dtype="f4"), (benchmarks.POINTS, 3)))
    project.run(*shrunk(f"experiment={recipe}"), "accept=[partial_benchmark]", "data.path=rooms", "engine.max_steps=3")
    stem = next(iter(checkpoint(project.latest)["model"].values()))
    assert stem.shape == (16, 5, 5, 5, 6)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ptv3", "spunet34"])
def test_ranks_agree_with_one_process(project, clouds, model):
    def weights(name, *overrides):
        project.run(
            *shrunk(f"model={model}"), *clouds, "optim=sgd", "engine.micro_batch=1", f"hydra.run.dir={name}", *overrides
        )
        return {
            key: value for key, value in checkpoint(project.folder / name)["model"].items() if key.endswith("weight")
        }

    alone = weights("alone")
    for strategy in ("ddp", "fsdp"):
        torch.testing.assert_close(
            weights(strategy, "dist.nproc=2", f"dist.strategy={strategy}"), alone, rtol=0, atol=1e-4
        )

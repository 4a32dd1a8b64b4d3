"""Whole runs on each kind of data."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import expt
from benchmarks.run_comparison import differences, events
from expt.data import pack_clouds
from expt.log.media import samples_picture
from tests.datasets.folders import CLASSES, cloud, filled
from tests.harness import checkpoint, result

FAULTS = """
import mine


class Faults:
    def on_step(self, run):
        mine.reach("step")
        if run.step == 1:
            run.model.register_forward_pre_hook(lambda model, inputs: mine.reach(f"training={model.training}"))
"""
SMALL = "model.width=4", "model.stages=2", "model.neighbours=4"
KINDS = {
    "clouds": ("big.ply", "data=cloud_folder", "data.num_points=null", *SMALL),
    "parts": ("a.npz", "data=scenes", "data/transforms=coloured_scenes", "data.transforms.train.crop.count=50", *SMALL),
    "images": ("a.png", "data=image_folder", "data.size=16", "data/transforms=photos_mixed", "model=resnet_small"),
}


def command(project, kind):
    file, *overrides = KINDS[kind]
    filled(project.folder / "data", kind=file)
    (project.folder / "faults.py").write_text(FAULTS)
    length = "engine.max_steps=4", "engine.batch_size=6", "engine.micro_batch=3", "ckpt.every_steps=1"
    return *overrides, *length, "data.path=data", "+callbacks.faults._target_=faults.Faults", "dist.device=cpu"


def pictures(folder):
    return [Image.open(io.BytesIO(png)) for _, tag, _, png in events(folder) if tag == "train/samples"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_neither_kills_nor_workers_change_a_bit(project, kind):
    run = command(project, kind)
    project.run(*run, "hydra.run.dir=unbroken")
    project.run(*run, "hydra.run.dir=broken", FAULT="step:1:SIGKILL", expect=-9)
    project.run(*run, "hydra.run.dir=broken", FAULT="step:3:SIGKILL", expect=-9)
    project.run(*run, "hydra.run.dir=broken", "engine.workers=1")
    assert differences(project.folder / "unbroken", project.folder / "broken") == []
    assert len(pictures(project.folder / "broken")) == 1
    assert checkpoint(project.folder / "broken")["class_names"] == (list("0123") if kind == "parts" else CLASSES)


def test_the_picture_survives_a_stop_in_the_first_steps_evaluation(project):
    run = *command(project, "images"), "engine.eval_every_steps=1"
    project.run(*run, FAULT="training=False:1:SIGUSR1", expect=138)
    assert result(project.latest)["step"] == 1
    first = pictures(project.latest)
    project.run(*run)
    assert len(first) == 1
    assert pictures(project.latest) == first


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_two_ranks_learn_what_one_does(project, kind):
    run = *command(project, kind), "optim=sgd", "optim.lr=0.01", "engine.precision=fp32", "engine.max_steps=2"
    for ranks in (1, 2):
        project.run(*run, f"dist.nproc={ranks}", f"hydra.run.dir=on{ranks}", OMP_NUM_THREADS="1")
    one, two = (checkpoint(project.folder / name)["model"] for name in ("on1", "on2"))
    learned = [
        key for key in one if key.endswith(("weight", "bias"))
    ]  # BatchNorm's running statistics are a rank's own
    torch.testing.assert_close([one[key] for key in learned], [two[key] for key in learned], atol=1e-5, rtol=1e-4)
    assert pictures(project.folder / "on1") == pictures(project.folder / "on2")


def test_batch_steps_see_training_batches_only(tmp_path):
    data, seen = expt.data.ImageFolder(filled(tmp_path / "data", kind="a.png"), 8), []

    def task(model, batch):
        seen.append((model.training, tuple(batch["y"].shape)))
        return expt.tasks.Classification()(model, batch)

    steps = expt.Transforms(batch={"mix": expt.transforms.Mixup()})
    model = expt.models.ViT(2, image_size=8, patch_size=4, width=4, depth=1, heads=1)
    arguments = {"transforms": steps, "task": task, "ckpt": expt.Checkpoints(monitor="val/loss")}
    expt.Engine(model, data, folder=tmp_path / "run", epochs=1, **arguments).fit()
    assert seen == [(True, (16, 2)), (False, (2,)), (False, (2,))]


def test_segmentation_learns_and_names_its_classes(project):
    filled(project.folder / "data", kind="a.npz")
    (project.folder / "data" / "classes.txt").write_text("below\nabove\nlow end\nhigh end\n")
    model = "model.width=16", "model.stages=1", "model.global_context=true", "model.dropout=0"
    length = (
        "engine.epochs=50",
        "engine.eval_every_epochs=50",
        "ckpt.every_epochs=50",
        "optim.lr=0.02",
        "engine.precision=fp32",
    )
    project.run("data=parts", "data.path=data", "data.features=[]", "task.focal_gamma=1", *model, *length)
    metrics = result(project.latest)["metrics"]
    assert min(metrics["test/iou/low end"], metrics["test/iou/high end"]) > 0.65


def test_the_picture_shows_each_cloud_with_its_labels():
    samples = [{"pos": cloud(1, 0).points[:size], "y": np.full(size, y)} for size, y in [(60, 0), (30, 1)]]
    left, right = np.array_split(np.asarray(samples_picture(pack_clouds(samples), [])).astype(int), 2, axis=1)
    assert [(half[..., 0] > half[..., 1]).any() for half in (left, right)] == [True, False]  # class 0 is red
    assert [(half[..., 1] > half[..., 0]).any() for half in (left, right)] == [False, True]
    for batch in [[torch.zeros(4, 5), torch.zeros(4)], {"pos": torch.zeros(4)}, {"words": ["a"]}, "text"]:
        assert samples_picture(batch, []) is None

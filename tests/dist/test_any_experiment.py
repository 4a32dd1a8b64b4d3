"""Phases, whole batches, samplers and streams on several ranks, and through kills."""

import pytest
import torch

from benchmarks.run_comparison import differences
from tests.harness import checkpoint, result, rows

pytestmark = pytest.mark.slow

GAN, CONTRASTIVE, RANKED = "experiment=adversarial", "experiment=contrastive", "experiment=ranked"
TWO, THREE, FSDP = "dist.nproc=2", "dist.nproc=3", "dist.nproc=2 dist.strategy=fsdp"
STREAMS = "data.train._target_=ranked.NumberedStream data.val._target_=ranked.NumberedStream engine.max_steps=12"
SAMPLER = "+data.sampler={_target_:torch.utils.data.RandomSampler,_partial_:true,replacement:true}"
DOUBLES = " ".join(f"data.{split}._target_=kinds.Doubles" for split in ("train", "val", "test"))
BINARY = f"{RANKED} {DOUBLES} task=binary +model.num_classes=1"
UNFREEZING = f"{RANKED} ckpt.init.freeze=blocks.1 +callbacks.thaw._target_=kinds.Unfreezes"
TORCHMETRICS = "+task.extra_metrics.theirs={_target_:torchmetrics.classification.BinaryAUROC}"


def trained(project, name, command, **environment):
    project.run(*command.split(), f"hydra.run.dir={name}", OMP_NUM_THREADS="1", **environment)
    return project.folder / name


@pytest.mark.parametrize(
    ("command", "others"),
    [
        (GAN, [TWO, THREE, FSDP]),
        (f"{GAN} engine.precision=fp16", [TWO, FSDP]),
        (f"{GAN} task._target_=kinds.Penalised", [TWO]),
        (CONTRASTIVE, [TWO, THREE, FSDP]),
        (f"{CONTRASTIVE} task.everything=true", [THREE]),
        (f"{CONTRASTIVE} engine.batch_size=2", [THREE]),
        (f"{CONTRASTIVE} model.norm=true", [f"{TWO} dist.sync_batchnorm=true"]),
        (f"{CONTRASTIVE} {STREAMS} ckpt.monitor=val/loss ~callbacks.probe", [f"{THREE} engine.workers=1"]),
        (f"{RANKED} {SAMPLER} engine.drop_last=true", [TWO]),
        (
            f"{RANKED} +callbacks.teacher._target_=kinds.Teaches ckpt.init.freeze=blocks.1 ckpt.save_frozen=false",
            [TWO, FSDP],
        ),
        (UNFREEZING, [TWO, THREE]),
        (f"{BINARY} {TORCHMETRICS}", [THREE, FSDP]),
    ],
)
def test_ranks_agree_with_one_process(project, command, others):
    alone, tolerance = trained(project, "alone", command), 3e-3 if "fp16" in command else 1e-4
    scores = result(alone)["metrics"]
    assert scores.get("val/once", 1) == 1
    assert scores.get("val/theirs") == pytest.approx(scores.get("val/auroc"))
    for number, ranks in enumerate(others):
        several = trained(project, f"several{number}", f"{command} {ranks}")
        for part in checkpoint(alone).keys() & {"model", "task"}:
            torch.testing.assert_close(checkpoint(several)[part], checkpoint(alone)[part], atol=tolerance, rtol=0)
        for ours, theirs in zip(rows(several), rows(alone), strict=True):
            assert ours | {"time": 0} == pytest.approx(theirs | {"time": 0}, abs=tolerance), ranks


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        (GAN, "main:19:SIGKILL"),  # between two phases
        (f"{GAN} {TWO} engine.precision=fp16", "critic:9:SIGKILL"),
        (f"{GAN} {FSDP}", "eval:2:SIGTERM"),
        (f"{CONTRASTIVE} {THREE}", "train:8:SIGKILL"),
        (f"{UNFREEZING} {TWO}", "train:17:SIGKILL"),
        (f"{RANKED} {STREAMS} +model.in_channels=5 {TWO} engine.workers=2", "train:17:SIGKILL"),
        (f"{RANKED} {STREAMS} +model.in_channels=5 +data.train.uneven=true {TWO}", "train:17:SIGKILL"),
    ],
)
def test_a_kill_changes_nothing(project, command, fault):
    command += " ckpt.every_steps=2"
    unbroken = trained(project, "unbroken", command.replace("workers=2", "workers=0"))
    job = project.start(*command.split(), "hydra.run.dir=killed", OMP_NUM_THREADS="1", FAULT=fault).wait()
    assert job.status != 0
    assert 0 < checkpoint(project.folder / "killed")["step"] < 12
    assert differences(unbroken, trained(project, "killed", command)) == []


def test_evaluate_scores_whole_batches_on_any_number_of_ranks(project):
    run = trained(project, "run", f"{CONTRASTIVE} {TWO}")
    for ranks in (1, 3):
        output = project.run("evaluate", run, f"dist.nproc={ranks}").out
        assert f"val/loss {result(run)['metrics']['val/loss']:.4f}" in output


def test_the_gradient_of_a_gather_with_unequal_and_empty_shares(project):
    trained(project, "run", f"{RANKED} {THREE} +callbacks.gathers._target_=kinds.GathersUnevenly engine.max_steps=1")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{RANKED} {TWO} task._target_=kinds.Hiding", "drift apart across the ranks. Name it under optim.extra"),
        (
            f"{RANKED} {TWO} +data.sampler={{_target_:torch.utils.data.DistributedSampler,_partial_:true}}",
            "RandomSampler",
        ),
        (f"{GAN} {FSDP} task._target_=kinds.Penalised", "FSDP would get its gradient wrong"),
        (f"{UNFREEZING} {FSDP}", "FSDP settles at its first pass"),
        (f"{UNFREEZING} {TWO} +callbacks.thaw.ranks=[0]", "Do the same on all"),
        (f"{CONTRASTIVE} {TWO} engine.micro_batch=2", "cannot be added up from micro-batches"),
    ],
)
def test_what_cannot_hold_is_refused(project, command, message):
    assert message in project.refuse(*command.split())


@pytest.mark.parametrize("more", ["engine.workers=1", "+data.val.splits=true"])
def test_each_sample_of_a_shuffling_stream_of_pictures_counts_once(project, more):
    stream = "data.val={_target_:kinds.Pictures,size:20} +data.transforms.val.x={_target_:kinds.pixels,_partial_:true}"
    command = f"experiment=mine task=counting task._target_=kinds.CountsPictures ~data.test {stream}"
    run = trained(
        project, "run", f"{command} {TWO} {more} +model.in_channels=5 ckpt.monitor=val/loss engine.max_steps=1"
    )
    assert result(run)["metrics"]["val/once"] == 1

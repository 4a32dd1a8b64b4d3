"""Whole runs on each kind of device. Where there is no GPU, the CPU's cases keep these tests in working order."""

import pytest
import torch

from benchmarks.run_comparison import differences
from tests.dist.ranks import assert_agree, trained
from tests.harness import checkpoint, result, rows

pytestmark = pytest.mark.slow
POINTS = (
    "experiment=smoke",
    "data=shapes",
    "model=pointnext_s",
    "model.width=8",
    "model.stages=2",
    "engine.batch_size=8",
)


def on_each_device(gpus):
    needs = pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} CUDA device(s)")
    return pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs)])


@on_each_device(gpus=1)
def test_a_point_network_trains_in_each_precision_with_the_tuned_kernels(project, device):
    losses = {}
    for name in ("fp32", "bf16", "fp16"):
        job = project.run(*POINTS, f"dist.device={device}", f"engine.precision={name}", "model.dropout=0")
        assert "Triton" not in job.err
        assert result(project.latest)["attempts"][-1]["hardware"]["device"] == device
        assert ("scaler" in checkpoint(project.latest)) == (name == "fp16")
        assert all(tensor.isfinite().all() for tensor in checkpoint(project.latest)["model"].values())
        losses[name] = rows(project.latest)[0]["train/loss"]
    assert len(set(losses.values())) == 3
    assert losses == pytest.approx(dict.fromkeys(losses, losses["fp32"]), rel=0.05)


@on_each_device(gpus=1)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_deterministic_run_resumes_with_the_same_bits(project, device, precision):
    run = "experiment=everything", f"dist.device={device}", f"engine.precision={precision}", "engine.deterministic=true"
    project.run(*run, "hydra.run.dir=whole")
    project.run(*run, FAULT="train:16:SIGTERM", expect=143)
    assert "Resuming from step 9" in project.run(*run).out
    assert differences(project.folder / "whole", project.latest) == []


@on_each_device(gpus=2)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_stop_and_go_on_to_the_result_of_one(project, device, strategy):
    """On GPUs, through NCCL."""
    ranks = f"dist.device={device}", "dist.nproc=2", f"dist.strategy={strategy}"
    trained(project, "two", *ranks, FAULT="train:7:SIGUSR1", expect=138)
    assert_agree(trained(project, "one", ranks[0]), trained(project, "two", *ranks))

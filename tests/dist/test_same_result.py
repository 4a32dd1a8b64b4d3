"""Ranks do not change the result."""

import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.run_comparison import differences
from tests.dist.ranks import RUN, assert_agree, notes, trained
from tests.harness import Project, checkpoint, result, rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("same_result")]

FSDP = "dist.nproc=2", "dist.strategy=fsdp"
STREAMS = [f"data.{split}._target_=ranked.NumberedStream" for split in ("train", "val")]
STREAMS += ["engine.max_steps=8", "+model.in_channels=5"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = shutil.copytree(Path(__file__).parents[1] / "project", tmp_path_factory.mktemp("alone") / "project")
    return trained(Project(folder), "alone")


@pytest.mark.parametrize("ranks", [["dist.nproc=2", "engine.workers=1"], ["dist.nproc=3"], ["dist.nproc=4"], FSDP])
def test_weights_and_history_agree_with_one_process(project, alone, ranks):
    folder = trained(project, "several", *ranks)
    assert_agree(alone, folder)
    for ours, theirs in zip(rows(folder), rows(alone), strict=True):
        assert ours | {"time": 0} == pytest.approx(theirs | {"time": 0}, abs=1e-4)


def test_each_of_two_ranks_holds_half_under_fsdp(project):
    trained(project, "run", *FSDP, "optim._target_=ranked.MeasuredAdam", "engine.max_steps=1")
    for rank in (0, 1):
        assert notes(project, "held", rank) == [pytest.approx([0.5, 0.5], abs=0.02)]


@pytest.mark.parametrize(
    ("before", "after"), [(FSDP, ["dist.nproc=2"]), (FSDP, []), (["dist.nproc=2"], FSDP), ([], FSDP)], ids=str
)
def test_a_checkpoint_goes_on_under_another_strategy(project, alone, before, after):
    project.run(RUN, "hydra.run.dir=run", *before, FAULT="train:15:SIGUSR1", expect=138)
    assert 0 < result(project.folder / "run")["step"] < 12
    assert_agree(alone, trained(project, "run", *after))


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_run_saved_on_two_ranks_sees_each_remaining_sample_once(project, ranks):
    run = RUN, "task=noting", "engine.epochs=1", "engine.micro_batch=null"
    project.run(*run, "dist.nproc=2", FAULT="train:2:SIGTERM", FAULT_RANK="1", expect=143)
    assert result(project.latest)["step"] == 2
    assert f"now it is {ranks}, so this resume is not bit-exact" in project.run(*run, f"dist.nproc={ranks}").err
    seen = [index for rank in range(max(ranks, 2)) for part in notes(project, "trained", rank) for index in part]
    assert sorted(seen) == list(range(43))


@pytest.mark.parametrize(
    "more",
    [
        [
            "experiment=everything",
            "dist.nproc=2",
            "engine.workers=1",
        ],  # BatchNorm, fp16, and state that differs by rank
        [RUN, "dist.nproc=3"],
        [RUN, *FSDP, "engine.precision=fp16"],
        [
            "experiment=mine",
            "dist.nproc=2",
            "data.train._target_=ranked.OwnStream",
            "engine.max_steps=20",
            "engine.eval_every_steps=6",
        ],
    ],
    ids=["everything", "three", "fsdp", "own-streams"],
)
def test_kills_change_no_bit(project, more):
    run = *more, "ckpt.every_steps=2", "dist.device=cpu"
    project.run(*run, "hydra.run.dir=unbroken")
    project.run(*run, "hydra.run.dir=broken", FAULT="train:5:SIGKILL", FAULT_RANK="1", expect=1)
    project.run(*run, "hydra.run.dir=broken", FAULT="eval:2:SIGUSR2", FAULT_RANK="1", expect=140)
    project.run(*run, "hydra.run.dir=broken", FAULT="train:4:SIGKILL", expect=1)
    assert "Resuming from step" in project.run(*run, "hydra.run.dir=broken").out
    assert differences(project.folder / "unbroken", project.folder / "broken") == []


@pytest.mark.parametrize("ranks", [["dist.nproc=4"], FSDP, [*FSDP, *STREAMS]], ids=["ddp", "fsdp", "stream"])
def test_evaluation_counts_each_sample_once_and_gathers_in_order(project, ranks):
    metrics = result(trained(project, "run", "task=ordering", "ckpt.monitor=val/loss", *ranks))["metrics"]
    for split, size in (("val", 21), ("test", 3)):
        found = [metrics[f"{split}/{name}"] for name in ("count", "in_order", "index")]
        assert found == pytest.approx([size, 1, (size - 1) / 2])


def test_a_stream_gives_the_same_batches_on_any_number_of_ranks(project):
    assert_agree(trained(project, "one", *STREAMS), trained(project, "two", *STREAMS, "dist.nproc=2"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_stream_that_splits_itself_unevenly_loses_nothing(project, strategy):
    more = "+data.train.uneven=true", "+data.val.uneven=true", "dist.nproc=2", f"dist.strategy={strategy}"
    metrics = result(trained(project, "run", *STREAMS, *more, "task=ordering", "ckpt.monitor=val/loss"))["metrics"]
    assert (metrics["val/count"], metrics["val/index"]) == pytest.approx((21, 10))
    # Rank 0 trains on 0 to 19 in five steps, and rank 1 on 41 and 42 over and over.
    assert rows(project.folder / "run")[0]["train/index"] == pytest.approx((9.5 + 41.5) / 2)


@pytest.mark.parametrize("ranks", [["dist.nproc=2"], FSDP], ids=str)
def test_a_non_finite_step_is_skipped_by_all(project, ranks):
    one, two = trained(project, "one", NAN_AT="7"), trained(project, "two", *ranks, NAN_AT="7")
    assert result(two)["skipped_steps"] == 2
    torch.testing.assert_close(checkpoint(one)["model"], checkpoint(two)["model"], atol=2e-5, rtol=1e-4)


def test_gradients_sync_once_a_step(project):
    trained(project, "run", "dist.nproc=2", "engine.max_steps=5", "+callbacks.count._target_=ranked.CountsSyncs")
    assert notes(project, "syncs", 1)[2:] == [1, 1, 1]  # DDP lays its buckets out anew in the second step


def test_batchnorm_changes_only_its_running_statistics(project):
    run = "model=mine", "optim=sgd", "engine.micro_batch=4", "engine.epochs=1"
    one, two = (checkpoint(trained(project, f"run{n}", *run, f"dist.nproc={n}"))["model"] for n in (1, 2))
    assert {key for key in one if not torch.allclose(one[key], two[key], atol=1e-5)} == {
        f"layers.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")
    }


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_synchronised_batchnorm_equals_one_large_batch(project, strategy):
    run = "model=mine", "model.dropout=0", "optim=sgd", "engine.micro_batch=null", "data.train.size=44"
    two = trained(project, "two", *run, "dist.nproc=2", "dist.sync_batchnorm=true", f"dist.strategy={strategy}")
    one = trained(project, "one", *run)
    assert_agree(one, two)
    assert result(one)["id"] != result(two)["id"]


def test_unused_parameters_need_their_key(project):
    message = project.refuse(RUN, "+model.spare=true", "dist.nproc=2")
    assert "spare.weight" in message
    assert "dist.find_unused_parameters=true" in message
    two = trained(project, "two", "+model.spare=true", "dist.nproc=2", "dist.find_unused_parameters=true")
    assert_agree(trained(project, "one", "+model.spare=true"), two)


def test_rank_zeros_scores_count(project):
    more = "task._target_=ranked.ScoresByRank", "task=ordering", "ckpt.monitor=val/luck", "engine.eval_every_steps=5"
    assert result(trained(project, "run", "dist.nproc=2", "dist.timeout=60", *more))["best_step"] == 12


def test_a_rank_can_sit_out_its_first_step_in_fp16(project):
    more = "engine.precision=fp16", "engine.micro_batch=8", "engine.max_steps=2"
    assert_agree(trained(project, "one", *more), trained(project, "two", *more, "dist.nproc=2"))


def test_fsdp_refuses_ranks_that_call_different_blocks(project):
    assert "dist.shard_classes" in project.refuse(RUN, *FSDP, "model._target_=ranked.Routed")
    assert "whole parameters" in project.refuse(
        "-m", RUN, *FSDP, "optim._target_=torch.optim.LBFGS", "~optim.weight_decay"
    )


def test_a_callback_on_any_rank_stops_all(project):
    assert result(trained(project, "run", "dist.nproc=2", "+callbacks.s._target_=ranked.StopsOnRankOne"))["step"] == 4


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_point_network_trains_on_two_ranks(project, strategy):
    run = "model=pointnext_s", "model.width=8", "model.stages=2", "data.num_points=64", "experiment=smoke", "optim=sgd"
    run += "engine.batch_size=16", "engine.micro_batch=8", "engine.precision=fp32", "engine.max_steps=1"
    plain_kernels = strategy == "fsdp"
    equal_threads = {"OMP_NUM_THREADS": "1"}  # in clouds this sparse, rounding picks among near-equal maxima
    project.run(*run, "hydra.run.dir=one", f"engine.create_graph={plain_kernels}", **equal_threads)
    project.run(*run, "hydra.run.dir=two", "dist.nproc=2", f"dist.strategy={strategy}", **equal_threads)
    one, two = (checkpoint(project.folder / name)["model"] for name in ("one", "two"))
    for key in (key for key in one if key.endswith(("weight", "bias"))):
        torch.testing.assert_close(one[key], two[key], atol=1e-5, rtol=1e-4)

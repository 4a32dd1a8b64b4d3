"""How much of a split a score covers, callbacks' scores for the averaged weights, and what can be monitored."""

import itertools

import pytest
import torch
from torch.utils.data import IterableDataset

import expt
from expt.data import streams
from expt.upgrades import upgraded_run
from tests.harness import rows
from tests.small import assert_resumes_exactly, blobs, fit, mlp, splits


class Stream(IterableDataset):
    def __init__(self, size, is_endless=False):
        self._samples, self._is_endless = list(blobs(size, 1)), is_endless

    def __iter__(self):
        return itertools.cycle(self._samples) if self._is_endless else iter(self._samples)


class Agreement:
    """Gives the accuracy once more."""

    def __init__(self, declares=True):
        self.higher_is_better, self.calls = {"val/same": True, "test/same": True} if declares else {}, 0

    def log(self, run, split):
        right = run.collect(lambda model, batch: model(batch[0]).argmax(dim=1) == batch[1], split)
        run.log(f"{split}/same", right.double().mean())

    def on_evaluation(self, run, metrics):
        self.calls += 1
        self.log(run, "val")

    def on_end(self, run, metrics):
        self.log(run, "test")


@pytest.mark.parametrize("val", [blobs(21, 1), Stream(21)])
def test_a_limit_during_training_leaves_the_final_scores_whole(tmp_path, val):
    given = {"data": splits(val=val), "epochs": 1, "ema": 0.5}
    whole = fit(tmp_path / "whole", callbacks={"own": Agreement()}, **given)
    short = fit(tmp_path / "short", callbacks={"own": Agreement()}, eval_batches=1, **given)
    assert short.metrics == whole.metrics
    last = rows(short.folder)[-1]
    assert (last["val/cut_at"], last["val_ema/cut_at"], last["final/val/loss"]) == (8, 8, whole.metrics["val/loss"])
    assert last["val/loss"] != last["final/val/loss"]
    assert fit(tmp_path / "short", callbacks={"own": Agreement()}, eval_batches=1, **given).metrics == whole.metrics


def test_a_run_with_short_evaluations_resumes_exactly(tmp_path):
    assert_resumes_exactly(tmp_path, lambda: {"eval_batches": 1, "ema": 0.5, "callbacks": {"own": Agreement()}}, [7])


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_a_cut_score_is_marked_and_covers_the_same_samples(tmp_path, capsys, micro_batch):
    model, data = mlp(), splits(val=blobs(16, 1))
    result = fit(tmp_path, model, data, eval_batches=1, final_eval_batches=2, micro_batch=micro_batch)
    x, y = data.datasets["test"][:16]
    assert result.metrics["test/loss"] == pytest.approx(torch.nn.functional.cross_entropy(model(x), y).item(), rel=1e-5)
    assert {name: value for name, value in result.metrics.items() if "cut" in name} == {"test/cut_at": 16}
    assert f"test/acc {result.metrics['test/acc']:.4f} (cut at 16 samples)" in capsys.readouterr().out
    again = expt.evaluate(result.folder, model=mlp(), data=data)
    assert (again.metrics["test/cut_at"], "(cut at 16 samples)" in str(again)) == (16, True)
    assert "test/cut_at" not in expt.evaluate(result.folder, "engine.eval_batches=null", model=mlp(), data=data).metrics


def test_an_endless_stream_is_cut_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_SCORED", 50)
    data = splits(val=Stream(5, is_endless=True), test=Stream(5, is_endless=True))
    metrics = fit(tmp_path / "limited", data=data, eval_batches=1).metrics
    assert metrics["val/cut_at"] == metrics["test/cut_at"] == 50
    with pytest.raises(expt.ConfigError, match=r"not ended after 50 samples.*set engine\.eval_batches"):
        fit(tmp_path / "unlimited", data=data)


def test_the_scores_of_an_earlier_release_with_a_limit_are_marked():
    config = {"data": {"_target_": "mine.load"}, "engine": {"eval_batches": 2, "batch_size": 8, "micro_batch": 3}}
    record, upgraded = upgraded_run({"format": 3, "metrics": {"val/acc": 1.0, "test/acc": 1.0}}, lambda: config)
    assert (record["metrics"]["val/cut_at"], record["metrics"]["test/cut_at"]) == (6, 6)
    assert upgraded["engine"]["final_eval_batches"] is None


@pytest.mark.parametrize("declares", [True, False])
def test_a_callbacks_scores_are_given_for_the_averaged_weights_and_by_evaluate(tmp_path, declares):
    ckpt = expt.Checkpoints("val_ema/same", higher_is_better=None if declares else True)
    callbacks = {"stop": expt.EarlyStopping(5), "own": Agreement(declares)}
    result = fit(tmp_path, ema=0.99, ema_warmup=False, ckpt=ckpt, callbacks=callbacks)
    metrics = result.metrics
    for split in ("val", "val_ema", "test", "test_ema"):
        assert metrics[f"{split}/same"] == pytest.approx(metrics[f"{split}/acc"])
    assert (metrics["val/same"] != metrics["val_ema/same"], callbacks["own"].calls) == (True, 2)
    again = expt.evaluate(result.folder, model=mlp(), data=splits(), callbacks={"own": Agreement(declares)}).metrics
    assert again == {name: value for name, value in metrics.items() if "_ema/" in name}


def test_the_command_evaluate_builds_the_runs_own_callbacks(project):
    (project.folder / "scorer.py").write_text(
        "class Size:\n"
        "    def on_evaluation(self, run, metrics):\n"
        "        run.log('val/size', run.collect(lambda model, batch: model(batch[0])).abs().mean())\n"
    )
    project.run("experiment=mine", "engine.epochs=1", "callbacks.size._target_=scorer.Size")
    assert f"val/size {rows(project.latest)[-1]['val/size']:.4f}" in project.run("evaluate", project.latest).out


def squares(model, batch):
    outputs = model(batch[0])
    return expt.Output(outputs.square().sum(), len(outputs), values={"size": outputs.abs().mean()})


@pytest.mark.parametrize(
    ("ckpt", "monitor", "best_step"),
    [
        (expt.Checkpoints(), "val/loss", 10),
        (expt.Checkpoints("val/size", higher_is_better=False), "val/size", 10),
        (expt.Checkpoints("val/size", higher_is_better=True), "val/size", 5),
    ],
)
def test_any_held_out_number_can_be_monitored(tmp_path, ckpt, monitor, best_step):
    result = fit(tmp_path, task=squares, ckpt=ckpt)
    assert (result.monitor, result.best_step) == (monitor, best_step)


@pytest.mark.parametrize("name", ["val/size", "val/acc"])
def test_a_monitor_without_a_direction_is_refused(tmp_path, name):
    with pytest.raises(expt.ConfigError, match=r"ckpt\.higher_is_better"):
        fit(tmp_path, task=squares, ckpt=expt.Checkpoints(name))


@pytest.mark.parametrize("value", [torch.ones(3), [1, 2], "text", None])
def test_a_logged_value_that_is_not_one_number_is_refused_by_its_name(tmp_path, value):
    class Logs:
        def on_step(self, run):
            run.log("rows", value)

    with pytest.raises(expt.ConfigError, match="logged 'rows'"):
        fit(tmp_path, callbacks={"logs": Logs()})


def test_compare_neither_averages_a_cut_score_nor_ranks_it_among_whole_ones(project):
    for limit in ("1", "null"):
        project.run("experiment=mine", "engine.epochs=1", f"engine.final_eval_batches={limit}")
        project.run("evaluate", project.latest)
    for order in ([], ["--reverse"]):
        header, *_, whole, cut = project.run("compare", "--over", "engine.final_eval_batches", *order).out.splitlines()
        assert ("(evaluate cut_at=8)" in header, "cut at" in whole, cut.count("(cut at 8)")) == (True, False, 2)
    assert "test/cut_at" in project.run("compare", "--format", "csv", "--metric", "test/acc").out
    project.run("compare", "--plot", "curves.svg")
    assert "cut at 8 samples" in (project.folder / "curves.svg").read_text()

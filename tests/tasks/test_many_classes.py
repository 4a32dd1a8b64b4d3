"""Scores of many classes are counted sparsely, and those of a split without labels are left out."""

import csv
import subprocess
import sys

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import expt
from expt import tasks
from expt.log.media import confusion_picture
from expt.tasks.totals import MetricTotals
from tests.harness import rows
from tests.small import blobs, fit, splits


class Trace(tasks.ConfusionMatrix):
    def score(self, sums):
        return sums.trace()


def test_sparse_counts_give_the_scores_of_the_dense_matrix():
    generator, classes = torch.Generator().manual_seed(0), 1100
    labels = torch.randint(0, 60, (400,), generator=generator) * 18
    scores = torch.randn(400, classes, generator=generator) + 3 * nn.functional.one_hot(labels, classes)
    kinds = tasks.ConfusionMatrix, tasks.MeanClassAccuracy, tasks.IoU, tasks.MeanIoU, Trace
    metrics = {kind.__name__: kind(ignore_index=18) for kind in kinds}
    totals = MetricTotals(metrics, torch.device("cpu"))
    for number, pair in enumerate(zip(scores.split(150), labels.split(150), strict=True)):
        totals.add(number, pair)
    found = totals.scores()
    assert found["ConfusionMatrix"].is_sparse
    for name, metric in metrics.items():
        expected = metric.score(metric.sums(scores, labels).double())
        torch.testing.assert_close(found[name].to_dense(), expected, rtol=0, atol=0, equal_nan=True)
    pictures = [confusion_picture(each, []) for each in (found["ConfusionMatrix"], found["ConfusionMatrix"].to_dense())]
    assert pictures[0] == pictures[1]
    assert pictures[0].getpixel((18, 18)) != pictures[0].getpixel((0, 500))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
@pytest.mark.parametrize("ranks", [1, 2])
def test_21_000_classes_train_and_evaluate_in_little_memory(project, ranks):
    def run(*arguments):
        capped = ["bash", "-c", 'ulimit -d 2500000 && exec "$@"', "-", sys.executable, "-m", "expt", *arguments]
        done = subprocess.run(
            [*capped, f"dist.nproc={ranks}"], cwd=project.folder, capture_output=True, text=True, check=False
        )
        assert (done.returncode, done.stderr) == (0, "")

    run("run", "experiment=mine", "data.num_classes=21000", "task.report=[mean_class_acc,miou,iou,confusion]")
    run("evaluate", str(project.latest), "--out", "scores")
    with (project.folder / "scores" / "test-classes.csv").open() as file:
        classes = list(csv.DictReader(file))
    assert (len(classes), sum(int(row["count"]) for row in classes)) == (21_000, 18)
    recall = sum(float(row["recall"]) for row in classes[:4]) / 4
    assert rows(project.latest)[-1]["test/mean_class_acc"] == pytest.approx(recall)
    assert Image.open(project.folder / "scores" / "test-confusion.png").size == (1000, 1000)


def unlabelled():
    return TensorDataset(blobs(9, 3).tensors[0], torch.full((9,), -100))


def test_a_test_split_without_labels_has_no_scores(tmp_path, capsys):
    result = fit(tmp_path, data=splits(test={"a": unlabelled(), "b": blobs(8, 4)}), ema=0.9)
    assert {name.rpartition("/")[0] for name in result.metrics} == {"val", "val_ema", "test/b", "test_ema/b"}
    assert capsys.readouterr().err.count("The test/a split has no labels") == 1


def test_a_validation_split_without_labels_picks_no_checkpoint_and_stops_nothing(tmp_path, capsys):
    result = fit(tmp_path, data=splits(val=unlabelled()), epochs=3, callbacks={"stop": expt.EarlyStopping(1)})
    assert (result.step, result.best_step) == (15, None)
    assert set(result.metrics) == {"test/loss", "test/acc", "test/mean_class_acc"}
    assert "Without val/acc no best checkpoint can be picked" in capsys.readouterr().err


def test_labels_without_weight_still_have_their_accuracy(tmp_path):
    only_zeros = TensorDataset(blobs(9, 3).tensors[0], torch.zeros(9, dtype=torch.int64))
    task = tasks.Classification(class_weights=[0, 1, 1, 1])
    assert 0 <= fit(tmp_path, data=splits(test=only_zeros), task=task).metrics["test/acc"] <= 1

"""No score depends on the size of a batch, and none takes a meaning from a shape."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import expt
from expt import tasks
from expt.tasks.metrics import Overlap
from expt.tasks.totals import MetricTotals
from tests.harness import rows
from tests.small import fit, sgd

DRAWS = torch.Generator().manual_seed(0)
ROWS = [torch.randint(1, 5, (length,), generator=DRAWS) for length in (3, 9, 4, 12, 2, 7, 5, 11)]
SAMPLES = [{"input_ids": row, "labels": row.flip(0)} for row in ROWS]


def padded(samples):
    padding = {"input_ids": 0, "labels": -100}
    return {name: pad_sequence([each[name] for each in samples], True, value) for name, value in padding.items()}


def held_still(folder, model, task, samples=SAMPLES, collate=padded, **arguments):
    data = expt.Splits(samples, samples, collate=collate)
    return fit(folder, model, data, task=task, optim=sgd(0), epochs=1, ckpt=expt.Checkpoints("val/loss"), **arguments)


def scores_of(task, x, y, size, model=None):
    totals = MetricTotals(task.metrics, torch.device("cpu"))
    for number, batch in enumerate(zip(x.split(size), y.split(size), strict=True)):
        output = task((model or nn.Identity()).eval(), batch)
        totals.add(number, (output.prediction.detach(), output.target))
    return {name: score.tolist() for name, score in totals.scores().items()}


@pytest.mark.parametrize("micro_batch", [1, 8])
def test_values_weigh_as_the_loss_or_by_their_own_count(tmp_path, micro_batch):
    def task(model, batch):
        counted = batch["labels"] != -100
        loss, lengths = cross_entropy(model(batch["input_ids"])[counted], batch["labels"][counted]), counted.sum(1)
        values = {"again": loss, "length": (lengths.float().mean(), len(lengths))}
        return expt.Output(loss * counted.sum(), counted.sum(), values=values)

    samples = [*SAMPLES[:7], {"input_ids": ROWS[0], "labels": torch.full((3,), -100)}]  # whose means are NaN
    held_still(tmp_path, model := nn.Embedding(5, 5), task, samples, micro_batch=micro_batch)
    batch, found = padded(samples), {name: value for row in rows(tmp_path) for name, value in row.items()}
    loss = cross_entropy(model(batch["input_ids"]).mT, batch["labels"]).item()
    expected = {"loss": loss, "again": loss, "length": 42 / 8}
    for split in ("train", "val"):
        assert {name: found[f"{split}/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_class_weights_do_not_count_in_the_accuracy_of_training(tmp_path):
    model = nn.Embedding.from_pretrained(torch.tensor([[1.0, 0.0]]), freeze=False)
    samples = [(0, number % 2) for number in range(8)]
    held_still(tmp_path, model, tasks.Classification(class_weights=[1, 9]), samples, default_collate, micro_batch=1)
    assert [row["train/acc"] for row in rows(tmp_path) if "train/acc" in row] == [0.5]


LOSSES = {
    "next tokens": lambda z, ids, y: cross_entropy(z[:, :-1].mT, y[:, 1:]),
    "rows": lambda z, ids, y: (cross_entropy(z.mT, y, reduction="none").sum(1) / (y >= 0).sum(1)).mean(),
    "sum": lambda z, ids, y: cross_entropy(z.mT, y, reduction="sum"),
    "other padding": lambda z, ids, y: cross_entropy(z.mT, ids, ignore_index=0),
    "class weights": lambda z, ids, y: cross_entropy(z.mT, y, weight=torch.arange(5.0)),
}


class OwnLoss(nn.Embedding):
    def __init__(self, kind):
        torch.manual_seed(0)
        super().__init__(5, 5)
        self.kind = kind

    def forward(self, input_ids, labels):
        logits = super().forward(input_ids)
        return {"logits": logits, "loss": LOSSES[self.kind](logits, input_ids, labels)}


@pytest.mark.parametrize("micro_batch", [1, 4])
@pytest.mark.parametrize("kind", list(LOSSES)[:-1])
def test_model_loss_finds_out_what_is_averaged_over(tmp_path, kind, micro_batch):
    result = held_still(tmp_path, model := OwnLoss(kind), tasks.ModelLoss(), micro_batch=micro_batch)
    expected = model(**padded(SAMPLES))["loss"].item() / (len(SAMPLES) if kind == "sum" else 1)
    assert result.metrics["val/loss"] == pytest.approx(expected, rel=1e-5)
    again = expt.evaluate(tmp_path, model=model, data=expt.Splits(SAMPLES, SAMPLES, collate=padded), split="val")
    assert again.metrics["val/loss"] == pytest.approx(expected, rel=1e-5)


def test_model_loss_asks_where_nothing_fits(tmp_path):
    with pytest.raises(expt.ConfigError, match=r"task\.mean_over=samples"):
        held_still(tmp_path / "auto", OwnLoss("class weights"), tasks.ModelLoss())
    assert held_still(tmp_path / "told", OwnLoss("class weights"), tasks.ModelLoss(mean_over="tokens")).step == 1


def test_metrics_follow_a_models_own_shift_where_all_rows_are_full(tmp_path):
    samples = [{name: each[name][:2] for name in each} for each in SAMPLES]
    task = tasks.ModelLoss(extra_metrics={"acc": tasks.Accuracy()})
    result, batch = held_still(tmp_path, model := OwnLoss("next tokens"), task, samples), padded(samples)
    hits = model(**batch)["logits"][:, 0].argmax(1) == batch["labels"][:, 1]
    assert result.metrics["val/acc"] == hits.float().mean()


@pytest.mark.parametrize("length", [3, 7])
@pytest.mark.parametrize("layout", ["last", "second", "transposed"])
@pytest.mark.parametrize("form", ["labels", "soft", "multilabel"])
def test_the_class_axis_is_found_also_among_axes_of_one_size(length, layout, form):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Conv1d(4, 3, 1) if layout == "second" else nn.Linear(4, 3)

        def forward(self, x):
            logits = self.head(x.mT if layout == "second" else x)
            return logits.mT if layout == "transposed" else logits

    x, y, model = torch.randn(6, length, 4), torch.randint(3, (6, length)), Tagger()
    logits, hot = model(x).mT if layout == "last" else model(x), torch.eye(3)[y].mT
    target = y if form == "labels" else hot.mT if layout == "last" else hot
    output = (tasks.Multilabel() if form == "multilabel" else tasks.Classification())(model, (x, target))
    if form == "multilabel":
        assert output.target.equal(hot.long())
    else:
        torch.testing.assert_close(output.loss / output.weight, cross_entropy(logits, y))


def test_an_axis_that_no_trial_finds_is_asked_for():
    model, batch = nn.PReLU(), (torch.randn(2, 3, 3), torch.randint(3, (2, 3)))
    with pytest.raises(expt.ConfigError, match="class_axis = 1"):
        tasks.Segmentation()(model, batch)
    model.class_axis = -1
    torch.testing.assert_close(tasks.Segmentation()(model, batch).prediction, model(batch[0]).mT)


@pytest.mark.parametrize(
    ("metric", "prediction", "target", "message"),
    [
        (tasks.Accuracy(), (4, 7, 3), (4, 7), "movedim"),
        (tasks.Accuracy(), (4, 3, 3), (4, 3), "as many places as classes"),
        (tasks.Accuracy(), (4, 1), (4,), "two or more classes"),
        (tasks.Mean(lambda prediction, y: prediction - y, False), (4, 1), (4,), "compares each with all"),
        (tasks.MAE(), (2, 4), (4, 2), "output has shape"),
    ],
)
def test_a_metric_refuses_shapes_that_it_would_misread(metric, prediction, target, message):
    def score():
        totals = MetricTotals({"score": metric}, torch.device("cpu"))
        totals.add(0, (torch.randn(prediction), torch.zeros(target).long()))
        totals.scores()

    with pytest.raises(expt.ExptError, match=message):
        score()


def test_a_column_of_labels_is_not_broadcast():
    assert tasks.Accuracy().sums(torch.eye(4), torch.arange(4)[:, None]).tolist() == [4, 4]


def test_a_loss_that_broadcasts_a_column_is_refused(tmp_path):
    def task(model, batch):
        return expt.Output(nn.functional.mse_loss(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))

    with pytest.raises(expt.ConfigError, match="every prediction with every target"):
        held_still(tmp_path, nn.Linear(2, 1), task, [(torch.ones(2), torch.ones(()))] * 8, default_collate)


def test_a_mask_that_would_not_reach_the_model_is_refused():
    class Wrapper(nn.Embedding):
        def forward(self, input_ids, **options):
            return super().forward(input_ids).mean(1)

    batch = {"input_ids": ROWS[0][None], "attention_mask": torch.ones(1, 3), "y": torch.tensor([0])}
    with pytest.raises(expt.DataError, match="unused_mask"):
        tasks.Classification()(Wrapper(5, 2), batch)


def test_one_class_can_be_monitored_by_its_iou(tmp_path, capsys):
    result = fit(tmp_path, task=tasks.Classification(report=["iou"]), ckpt=expt.Checkpoints("val/iou/1"))
    assert result.metrics["val/iou/1"] == max(row["val/iou/1"] for row in rows(tmp_path) if "val/iou/1" in row)
    shown = capsys.readouterr().out
    assert "test/iou/1 " in shown
    assert "iou/2" not in shown


PIXELS = torch.rand(12, 3, 4, 5, generator=DRAWS) * 1.1  # most of which torchmetrics would take for probabilities
MASKS = torch.randint(-1, 3, (12, 4, 5), generator=DRAWS).index_fill(0, torch.tensor([2]), -1)


@pytest.mark.parametrize("size", [1, 5])
def test_ignored_labels_count_in_no_further_metric(size):
    extra = {
        "own": tasks.Accuracy(),
        "mean": tasks.Mean(lambda scores, y: scores.argmax(1) == y, True),
        "gathered": tasks.Gathered(lambda scores, y: (scores.argmax(1) == y).double().mean(), True),
    }
    scores = scores_of(tasks.Segmentation(extra_metrics=extra), PIXELS, MASKS, size)
    expected = (PIXELS.argmax(1) == MASKS)[MASKS >= 0].double().mean().item()
    assert [scores[name] for name in extra] == pytest.approx([expected] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 5])
def test_torchmetrics_gives_what_it_gives_on_the_whole_split(size):
    from torchmetrics import MetricCollection, classification, image, text

    def of_classes(**options):
        return {
            "acc": classification.MulticlassAccuracy(3, **options),
            "calibration": classification.MulticlassCalibrationError(3, **options),
            "at": classification.MulticlassRecallAtFixedPrecision(3, 0.3, thresholds=5, **options),
        }

    extra = {"all": MetricCollection(of_classes()), "perplexity": text.Perplexity()}
    scores = scores_of(tasks.Segmentation(extra_metrics=extra), PIXELS, MASKS, size)
    plain = {name: metric(PIXELS, MASKS) for name, metric in of_classes(ignore_index=-1).items()}
    assert scores["all/acc"] == pytest.approx(plain["acc"].item())
    assert scores["all/calibration"] == pytest.approx(plain["calibration"].item(), rel=1e-4)
    assert scores["all/at/0"] == pytest.approx(plain["at"][0].tolist())
    assert scores["perplexity"] == pytest.approx(cross_entropy(PIXELS, MASKS, ignore_index=-1).exp().item())

    said, true = torch.rand(2, 6, 1, 12, 12) * torch.rand(6, 1, 1, 1)
    task = tasks.Regression(extra_metrics={"ssim": image.StructuralSimilarityIndexMeasure()})
    expected = image.StructuralSimilarityIndexMeasure()(said, true).item()
    assert scores_of(task, said, true, size)["ssim"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch", [1, 8])
def test_metrics_of_sequences_get_sequences(tmp_path, micro_batch):
    from torchmetrics import classification, text

    samples = [{"input_ids": row, "labels": row if len(row) > 4 else row % 4 + 1} for row in ROWS]
    nn.init.eye_((model := OwnLoss("sum")).weight)
    extra = {"exact": classification.MulticlassExactMatch(5), "perplexity": text.Perplexity()}
    scores = held_still(tmp_path, model, tasks.ModelLoss(extra_metrics=extra), samples, micro_batch=micro_batch).metrics
    assert scores["val/exact"] == 5 / 8
    assert scores["val/perplexity"] == pytest.approx(math.exp(scores["val/loss"] * 8 / sum(map(len, ROWS))))


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [(Overlap(-1), 1 / 3), (Overlap(2), 1 / 2), (Overlap(-1, absent=0), 1 / 5), (Overlap(-1, parts=(4, 1)), 2 / 4)],
)
def test_the_definitions_of_miou(overlap, expected):
    right, true, predicted = torch.tensor([[1, 1, 0, 0, 0], [2, 2, 0, 0, 0], [1, 1, 2, 0, 0]]).double()
    assert overlap.mean(right, true, predicted).item() == pytest.approx(expected)


@pytest.mark.parametrize(("absent", "expected"), [(math.nan, 1 / 2), (0.0, 1 / 3)])
def test_a_split_its_rows_and_its_classes_have_the_datas_miou(tmp_path, absent, expected):
    model = nn.Embedding.from_pretrained(torch.eye(4), freeze=False)
    samples = [(torch.tensor([1, 0, 2, 0, 1]), torch.tensor([1, 1, 2, 2, 0]))]  # 0 is ignored, and 3 absent
    data = expt.Splits(samples, samples, num_classes=4)
    data.absent_iou = absent
    result = fit(tmp_path, model, data, task=tasks.Segmentation(ignore_index=0), optim=sgd(0), epochs=1)
    split = expt.evaluate(tmp_path, model=model, data=data, split="val").splits["val"]
    found = result.metrics["val/miou"], split.metrics["val/miou"], split.samples[0]["miou"]
    assert found == pytest.approx([expected] * 3)
    assert [row["iou"] for row in split.classes] == [None, 0.5, 0.5, None]


class OfClassesMet:
    """Answers as torchmetrics' MeanAveragePrecision does, which needs a backend."""

    def reset(self):
        self.met = set()

    def update(self, detections, truths):
        self.met.update(label for each in truths for label in each["labels"])

    def compute(self):
        classes = torch.tensor(sorted(self.met))
        return {"map_per_class": (classes / 4).squeeze(), "classes": classes.squeeze()}


@pytest.mark.parametrize(
    ("labels", "expected"), [([0, 2], {"a": 0, "c": 0.5}), ([1], {"b": 0.25}), ([1, 2, 3], {1: 0.25, 2: 0.5, 3: 0.75})]
)
def test_a_detectors_scores_are_named_by_the_classes_that_it_has_met(labels, expected):
    totals = MetricTotals({"coco": OfClassesMet()}, torch.device("cpu"))
    totals.add(0, ([{}, {}], [{"labels": labels}, {"labels": []}]))
    assert totals.scores(["a", "b", "c"]) == {f"coco/map_per_class/{name}": each for name, each in expected.items()}

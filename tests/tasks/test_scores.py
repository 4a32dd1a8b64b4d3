"""Regression, binary and multilabel tasks, beside scikit-learn; and torchmetrics."""

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torch.utils.data import TensorDataset

import expt
from expt.config.compose import MONITORS
from expt.engine import backend
from expt.tasks import Binary, Multilabel, Regression
from tests.harness import checkpoint, result as record
from tests.small import fit, sgd, splits

X = torch.randn(45, 5, generator=torch.Generator().manual_seed(0)).round()  # with ties
X[30:] = X[:15]
NOISY = X[:, :3] + torch.randn(45, 3, generator=torch.Generator().manual_seed(1))


def trained(folder, task, y, outputs, **arguments):
    torch.manual_seed(0)
    model = nn.Linear(5, outputs) if outputs else nn.Sequential(nn.Linear(5, 1), nn.Flatten(0))
    result = fit(folder, model, expt.Splits(TensorDataset(X, y), TensorDataset(X, y)), task=task, **arguments)
    return result, model, model(X).detach().double()


def val(result):
    return {name.removeprefix("val/"): value for name, value in result.metrics.items()}


@pytest.mark.parametrize(
    ("y", "outputs"),
    [
        (NOISY[:, 0], 1),
        (NOISY[:, :1], 0),
        (NOISY[:, 0].double() + 1e4, 1),
        (NOISY * torch.tensor([1, 9, 0]), 3),
        (X[:, 0].long(), 1),
    ],
)
def test_regression(tmp_path, y, outputs):
    result, model, output = trained(tmp_path, Regression(), y, outputs)
    pair = y.double(), output.reshape(y.shape)
    functions = {
        "loss": "mean_squared_error",
        "mae": "mean_absolute_error",
        "rmse": "root_mean_squared_error",
        "r2": "r2_score",
    }
    assert val(result) == pytest.approx({name: getattr(reference, f)(*pair) for name, f in functions.items()}, rel=1e-4)
    assert result.monitor == "val/mae"
    np.testing.assert_allclose(expt.Predictor(tmp_path, model=model)(X[0]).output, output[0], rtol=1e-5)


@pytest.mark.parametrize(("loss", "expected"), [("mae", nn.L1Loss()), ("huber", nn.HuberLoss(delta=0.5))])
def test_the_other_losses_of_regression(loss, expected):
    output = Regression(loss=loss, huber_delta=0.5)(nn.Identity(), (X[:, :3], NOISY))
    torch.testing.assert_close(output.loss / output.weight, expected(X[:, :3], NOISY))


def test_auto_precision_does_not_cost_the_answer(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(backend, "native_precisions", lambda device: ["bf16", "fp32"])
    y, settings = (
        300 + X[:, 0] * 7.3,
        {
            "precision": "auto",
            "optim": sgd(0.2),
            "epochs": 25,
            "batch_size": 45,
            "sched": expt.sched.Constant(),
            "eval_every_epochs": None,
        },
    )
    result, *_ = trained(
        tmp_path / "built-in",
        Regression(),
        y,
        1,
        **settings | {"epochs": 60, "optim": sgd(0.4), "ckpt": expt.Checkpoints(every_epochs=None)},
    )
    assert (checkpoint(result.folder)["precision"], result.metrics["val/mae"] < 0.01) == ("fp32", True)

    def own(model, batch):
        return Regression()(model, batch)

    trained(tmp_path / "own", own, y, 1, **settings | {"epochs": 1, "ckpt": expt.Checkpoints("val/loss")})
    assert checkpoint(tmp_path / "own")["precision"] == "fp32"


@pytest.mark.parametrize(
    ("y", "outputs"), [(NOISY[:, 0] > 0, 1), ((NOISY[:, :1] > 0).float(), 0), ((NOISY[:, 0] > 1).long(), 2)]
)
def test_binary(tmp_path, y, outputs):
    result, model, output = trained(tmp_path, Binary(threshold=0.4), y, outputs)
    true, yes = y.flatten().long(), output.softmax(1)[:, 1] if outputs == 2 else output.flatten().sigmoid()
    expected = {
        "loss": reference.log_loss(true, yes),
        "acc": reference.accuracy_score(true, yes > 0.4),
        "f1": reference.f1_score(true, yes > 0.4),
        "auroc": reference.roc_auc_score(true, yes),
        "ap": reference.average_precision_score(true, yes),
    }
    assert (val(result), result.monitor) == (pytest.approx(expected, rel=1e-5), "val/acc")
    predictor = expt.Predictor(tmp_path, model=model)
    assert [predictor(x).class_name for x in X] == [str(int(each > 0.4)) for each in yes]
    assert predictor(X[0]).scores["1"] == pytest.approx(yes[0].item(), abs=1e-6)


def test_multilabel(tmp_path):
    result, model, output = trained(tmp_path, Multilabel(), true := (NOISY > 0.3).long(), 3)
    said = (yes := output.sigmoid()) > 0.5
    expected = {
        "loss": reference.log_loss(true.flatten(), yes.flatten()),
        "acc": reference.accuracy_score(true, said),
        "label_acc": 1 - reference.hamming_loss(true, said),
        "f1": reference.f1_score(true, said, average="macro"),
        "micro_f1": reference.f1_score(true, said, average="micro"),
        "auroc": reference.roc_auc_score(true, yes),
        "ap": reference.average_precision_score(true, yes),
    }
    assert (val(result), result.monitor) == (pytest.approx(expected, rel=1e-5), "val/f1")
    predictor = expt.Predictor(tmp_path, model=model)
    assert [sorted(predictor(x).chosen) for x in X] == [[str(n) for n in range(3) if row[n]] for row in said]


def test_a_label_that_never_occurs_is_left_out_of_the_rankings():
    true, yes = torch.tensor([[1, 0], [0, 0], [1, 0]]), torch.tensor([[0.9, 0.1], [0.5, 0.2], [0.4, 0.3]])
    metrics = Multilabel().metrics
    assert [float(metrics[name].function(yes, true)) for name in ("auroc", "ap")] == pytest.approx([0.5, 5 / 6])


def test_pos_weight_is_torchs():
    output = Multilabel(pos_weight=[1, 2, 3])(nn.Identity(), (NOISY, true := (X[:, :3] > 0).float()))
    torch.testing.assert_close(
        output.loss / output.weight, nn.BCEWithLogitsLoss(pos_weight=torch.arange(1, 4))(NOISY, true)
    )


@pytest.mark.parametrize(
    ("task", "y", "outputs", "message"),
    [
        (Regression(), NOISY[:, 0], 3, r"output has shape \(8, 3\), and the targets \(8,\)"),
        (Binary(), NOISY[:, 0].sign(), 1, "A target is -1"),
        (Binary(), NOISY > 0, 3, "task=multilabel"),
        (Multilabel(), NOISY[:, 0] > 0, 3, "task=binary"),
    ],
)
def test_nothing_is_broadcast_or_guessed(tmp_path, task, y, outputs, message):
    with pytest.raises(expt.DataError, match=message):
        trained(tmp_path, task, y, outputs)


def test_a_monitor_that_is_chosen_stands(tmp_path):
    assert trained(tmp_path, Multilabel(), NOISY > 0, 3, ckpt=expt.Checkpoints("val/acc"))[0].monitor == "val/acc"


def test_configs_and_python_have_the_same_monitors():
    tasks = {f"expt.tasks.{name}": getattr(expt.tasks, name) for name in expt.tasks.__all__}
    assert {
        n: task.default_monitor for n, task in tasks.items() if getattr(task, "default_monitor", "val/acc") != "val/acc"
    } == MONITORS


@pytest.mark.parametrize(
    ("task", "monitor"), [("regression", "val/mae"), ("binary", "val/acc"), ("multilabel", "val/f1")]
)
def test_the_commands_work_with_each_task(project, task, monitor):
    (project.folder / "answers.py").write_text(
        "import torch\ndef rows(size, shape):\n    x = torch.randn(size, 5)\n"
        "    return torch.utils.data.TensorDataset(x, x[:, :shape] > 0)"
    )
    outputs = 3 if task == "multilabel" else 1
    data = [f"++data.{split}={{_target_:answers.rows,size:16,shape:{outputs}}}" for split in ("train", "val", "test")]
    project.run("experiment=mine", f"task={task}", *data, f"+model.num_classes={outputs}", "engine.max_steps=2")
    assert record(project.latest)["monitor"]["name"] == monitor
    assert f"{monitor} {record(project.latest)['metrics'][monitor]:.4f}" in project.run("evaluate", project.latest).out
    np.save(project.folder / "one.npy", np.ones(5))
    header = project.run("predict", project.latest, "one.npy", "--format", "csv").out.splitlines()[0]
    assert {"regression": "output_0", "binary": "score_2", "multilabel": "chosen"}[task] in header
    project.run("export", project.latest, "--out", "model.safetensors")


@pytest.mark.slow
def test_torchmetrics_objects_are_metrics(tmp_path):
    import torchmetrics
    from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

    both = torchmetrics.MetricCollection({"f1": MulticlassF1Score(4, average=None), "auroc": MulticlassAUROC(4)})
    extra = {"micro": MulticlassAccuracy(4, average="micro"), "macro": MulticlassAccuracy(4), "both": both}
    task = expt.tasks.Classification(extra_metrics=extra)
    scores = fit(tmp_path, task=task, data=splits(), ckpt=expt.Checkpoints("val/macro")).metrics
    for split in ("val", "test"):
        ours = [scores[f"{split}/{name}"] for name in ("acc", "mean_class_acc")]
        assert [scores[f"{split}/{name}"] for name in ("micro", "macro")] == pytest.approx(ours)
    assert scores.keys() >= {"val/both/auroc", "val/both/f1/3"}


def test_r2_is_not_made_up_where_rounding_hides_the_spread():
    target = 1.7e9 + X[:, 0].double()
    assert expt.tasks.R2().score(expt.tasks.R2().sums(target + 0.01, target)).isnan()

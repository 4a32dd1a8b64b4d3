import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import expt
from expt.engine import backend
from tests.harness import checkpoint, contents, result, rows
from tests.small import blobs, fit, mlp, sgd, splits


def evaluated(folder):
    return [row["step"] for row in rows(folder) if "val/acc" in row]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"epochs": 3}, [5, 10, 15]),
        ({"epochs": 5, "eval_every_epochs": 2}, [10, 20, 25]),
        ({"max_steps": 12}, [5, 10, 12]),
        ({"max_steps": 8, "eval_every_steps": 3}, [3, 6, 8]),
        ({"eval_every_epochs": None}, [10]),
    ],
)
def test_length_and_evaluation_interval(tmp_path, settings, steps):
    assert fit(tmp_path, **settings).step == steps[-1]
    assert evaluated(tmp_path) == steps
    assert [(row["step"], row["epoch"]) for row in rows(tmp_path)] == [(s + 1, s // 5 + 1) for s in range(steps[-1])]


def test_the_test_split_is_read_once_at_the_end_with_the_best_weights(tmp_path):
    class Watched(torch.utils.data.Subset):
        def __getitem__(self, index):
            reads.append((index, result(tmp_path)["step"]))
            return super().__getitem__(index)

        __getitems__ = None

    reads, model = [], mlp()
    ascent = sgd(0.05, maximize=True)  # every epoch is worse than the one before
    data = splits(test=Watched(blobs(18, 2), range(18)))
    outcome = fit(tmp_path, model, data, optim=ascent, ckpt=expt.Checkpoints("val/loss"), epochs=3)
    assert reads == [(index, 15) for index in range(18)]
    assert outcome.best_step == checkpoint(tmp_path, "best.pt")["step"] == 5
    torch.testing.assert_close(model.state_dict(), checkpoint(tmp_path, "best.pt")["model"])
    for split, (x, y) in (("val", blobs(21, 1).tensors), ("test", blobs(18, 2).tensors)):
        assert outcome.metrics[f"{split}/loss"] == pytest.approx(nn.functional.cross_entropy(model(x), y).item())
        assert outcome.metrics[f"{split}/acc"] == (model(x).argmax(dim=1) == y).sum().item() / len(y)


def test_early_stopping_and_plateau(tmp_path):
    arguments = {"callbacks": {"stop": expt.EarlyStopping(patience=3)}, "ckpt": expt.Checkpoints("val/loss")}
    outcome = fit(
        tmp_path,
        optim=sgd(0.08, maximize=True),
        sched=expt.sched.Plateau(patience=1, factor=0.5),
        epochs=50,
        **arguments,
    )
    assert (outcome.step, result(tmp_path)["status"]) == (20, "finished")
    assert [row["lr"] for row in rows(tmp_path)] == [0.08] * 10 + [0.04] * 5 + [0.02] * 5


def test_logged_loss_is_weighted_by_samples(tmp_path):
    x, y = blobs(10).tensors
    fit(tmp_path, data=splits(10), optim=sgd(0.0), epochs=1, log=expt.Log(every_steps=100))
    (row,) = rows(tmp_path)
    assert row["train/loss"] == pytest.approx(nn.functional.cross_entropy(mlp()(x), y).item())
    assert row["train/acc"] == pytest.approx((mlp()(x).argmax(dim=1) == y).float().mean().item())


class Regression:
    metrics = {"mae": expt.tasks.Mean(lambda prediction, y: (prediction - y).abs(), higher_is_better=False)}  # noqa: RUF012

    def __call__(self, model, batch):
        x, y = batch
        prediction = model(x)[:, 0]
        return expt.Output((prediction - y).square().sum(), len(y), prediction, y, {"level": y.float().mean()})


def test_a_users_task_and_callback_log_values(tmp_path):
    class Note(expt.Callback):
        def on_step(self, run):
            run.log("twice", torch.tensor(2 * run.step))
            if run.step == 12:
                run.stop("enough")

        def on_end(self, run, metrics):
            run.log("final", metrics["test/mae"])

    arguments = {"task": Regression(), "callbacks": {"note": Note()}, "epochs": 9, "optim": sgd(0.02)}
    outcome = fit(tmp_path, ckpt=expt.Checkpoints("val/mae"), log=expt.Log(every_steps=5), **arguments)
    assert [row["twice"] for row in rows(tmp_path)] == [10, 20, 24]
    assert rows(tmp_path)[0]["train/level"] == 1.5
    assert rows(tmp_path)[-1]["final"] == outcome.metrics["test/mae"]
    assert outcome.metrics["val/level"] == pytest.approx(30 / 21)
    assert outcome.metrics["val/mae"] == min(row["val/mae"] for row in rows(tmp_path))


def test_a_step_that_must_wait_reads_from_an_accelerator_once(tmp_path, monkeypatch):
    monkeypatch.setattr(expt.tasks.Classification, "_check_labels", lambda *_: None)  # these are read on the host
    monkeypatch.setattr("expt.tasks.classification.on_host", lambda labels: labels)

    class Reads(TorchFunctionMode):
        names = []  # noqa: RUF012

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function == torch.Tensor.is_cpu.__get__:
                return False
            if function.__name__ in (
                "item",
                "tolist",
                "__bool__",
                "__float__",
                "__int__",
                "__format__",
                "numpy",
                "cpu",
            ):
                self.names.append(function.__name__)
            return function(*args, **kwargs or {})

        def on_step(self, run):
            self.names.append(run.step)

    with Reads() as reads:
        fit(
            tmp_path,
            mlp(norm=True),
            splits(80),
            epochs=1,
            clip_norm=1,
            ema=0.9,
            log=expt.Log(),
            callbacks={"reads": reads},
        )
    assert reads.names[reads.names.index(3) : reads.names.index(5)] == [3, "tolist", 4, "tolist"]


def test_fit_again_loads_the_result_and_other_settings_are_refused(tmp_path):
    trained, loaded = mlp(), mlp()
    first = fit(tmp_path, trained)
    before = contents(tmp_path)
    assert fit(tmp_path, loaded, workers=1) == first
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), atol=0, rtol=0)
    with pytest.raises(expt.ConfigError, match=r"(?s)different run.*optim\.lr: 0\.1 -> 0\.2"):
        fit(tmp_path, optim=sgd(0.2))
    assert contents(tmp_path) == before


def test_the_shortest_use_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = expt.Engine(mlp(), splits(), epochs=1).fit()
    assert outcome.folder.parent == tmp_path / "outputs"
    assert result(outcome.folder)["metrics"] == outcome.metrics


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epoch": 3}, "Did you mean epochs"),
        ({"batch_size": 0}, "batch_size must be an integer >= 1"),
        ({"task": Regression()}, "val/loss, val/mae"),
        ({"optim": torch.optim.SGD(mlp().parameters())}, r"optim\(parameter_groups\)"),
        ({"callbacks": {"x": type("X", (), {"on_steps": print})()}}, "Did you mean on_step"),
        ({"task": lambda model, batch: model(batch[0]).sum(), "ckpt": expt.Checkpoints("val/loss")}, r"expt\.Output"),
        ({"data": expt.Splits(blobs(8)), "sched": expt.sched.Plateau()}, "need a val split"),
    ],
)
def test_mistakes_from_python(tmp_path, arguments, message):
    with pytest.raises(expt.ConfigError, match=message):
        fit(tmp_path, **arguments)


@pytest.mark.parametrize("keep", [True, False])
def test_the_allocator_is_tuned_unless_that_is_switched_off(tmp_path, monkeypatch, keep):
    calls = []
    monkeypatch.setattr(backend, "keep_freed_memory", lambda: calls.append(None))
    fit(tmp_path, keep_freed_memory=keep)
    expt.evaluate(tmp_path, model=mlp(), data=splits())
    assert len(calls) == 2 * keep
    assert fit(tmp_path, keep_freed_memory=not keep).step == 10  # it is no part of the id

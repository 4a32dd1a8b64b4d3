"""Weights that are built in half precision or without a shape, and data that half precision cannot hold."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import expt
from benchmarks.run_comparison import differences
from tests.harness import checkpoint
from tests.small import assert_resumes_exactly, blobs, fit, mlp, splits

SLOW = functools.partial(torch.optim.AdamW, lr=1e-4)
ON_LOSS = {"ckpt": expt.Checkpoints("val/loss")}


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.bfloat16, "fp32"), (torch.float16, "fp32"), (torch.bfloat16, "bf16")]
)
def test_half_precision_trains_as_its_float32_copy_does(tmp_path, dtype, precision):
    given = {"optim": SLOW, "ema": 0.9, "precision": precision}
    fit(tmp_path / "wide", mlp(True).to(dtype).float(), **given)
    result = fit(tmp_path / "half", mlp(True).to(dtype), **given)
    assert differences(tmp_path / "wide", tmp_path / "half") == []
    again = expt.evaluate(result.folder, model=mlp(True).to(dtype), data=splits())
    assert again.metrics["test/loss"] == result.metrics["test/loss"]
    fit(result.folder, reopened := mlp(True).to(dtype), **given)
    for model in (reopened, expt.load_model(result.folder, model=mlp(True).to(dtype))):
        torch.testing.assert_close(model.state_dict(), checkpoint(result.folder, "best.pt")["model"], atol=0, rtol=0)


@pytest.mark.parametrize("build", [lambda: mlp().bfloat16(), lambda: nn.Sequential(nn.LazyLinear(16), *mlp()[1:])])
def test_initial_weights_arrive_unrounded_and_may_stay_out_of_checkpoints(tmp_path, build):
    torch.save(wanted := {name: value + 1e-4 for name, value in mlp().state_dict().items()}, tmp_path / "file.pt")
    ckpt = expt.Checkpoints(init=expt.InitialWeights(str(tmp_path / "file.pt"), freeze="0"), save_frozen=False)
    result = assert_resumes_exactly(tmp_path, lambda: {"model": build(), "ckpt": ckpt}, (3,))
    assert expt.load_model(result.folder, model=build())[0].weight.equal(wanted["0.weight"])


def half_base():
    (model := mlp())[0].bfloat16().requires_grad_(False)
    return model


class Thaws:
    def on_step(self, run):
        if run.step == 3:
            run.model.requires_grad_(True)


@pytest.mark.parametrize("save_frozen", [True, False])
@pytest.mark.parametrize(("precision", "thaws"), [("bf16", False), ("bf16", True), ("fp32", False)])
def test_a_frozen_part_stays_small_while_it_can(tmp_path, precision, thaws, save_frozen):
    def arguments():
        given = {"optim": SLOW, "ema": 0.9, "precision": precision, "ckpt": expt.Checkpoints(save_frozen=save_frozen)}
        return given | {"model": half_base(), "callbacks": {"a": Thaws()} if thaws else {}}

    result = assert_resumes_exactly(tmp_path, arguments, (2, 4))
    stored = checkpoint(result.folder)
    if save_frozen or thaws:
        expected = torch.bfloat16 if (precision, thaws) == ("bf16", False) else torch.float32
        assert stored["model"]["0.weight"].dtype == stored["ema"]["model"]["0.weight"].dtype == expected
    else:
        assert "0.weight" not in stored["model"]
    assert (
        expt.evaluate(result.folder, model=half_base(), data=splits()).metrics["test/loss"]
        == result.metrics["test/loss"]
    )
    loaded = expt.load_model(result.folder, model=half_base())
    assert (loaded[0].weight != half_base()[0].weight).float().mean() == pytest.approx(float(thaws), abs=0.05)
    assert loaded(torch.ones(1, 5)).dtype == torch.float32


def lazy():
    torch.seed()
    layers = nn.Unflatten(1, (1, 5)), nn.LazyConv1d(3, 2), nn.LazyBatchNorm1d(), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.LazyLinear(4))


def test_lazy_layers_are_seeded_and_resume_exactly(tmp_path):
    result = assert_resumes_exactly(tmp_path, lambda: {"model": lazy(), "ema": 0.9}, (3,))
    assert checkpoint(result.folder)["model"]["2.num_batches_tracked"] == 10
    assert expt.evaluate(result.folder, model=lazy(), data=splits()).metrics["test/loss"] == result.metrics["test/loss"]
    x, y = blobs(18, 2).tensors
    loss = nn.functional.cross_entropy(expt.load_model(result.folder, model=lazy())(x), y)
    assert loss.item() == pytest.approx(result.metrics["test/loss"])


def test_the_first_weights_of_a_lazy_layer_follow_from_the_seed_alone(tmp_path):
    def first(name, **others):
        fit(tmp_path / name, model := lazy(), optim=functools.partial(torch.optim.SGD, lr=0), max_steps=1, **others)
        return model[-1].weight

    assert first("a").equal(first("b", micro_batch=2))
    assert not first("c").equal(first("d", seed=1))


def test_a_lazy_layer_that_is_never_called_is_refused(tmp_path):
    (model := mlp())[0].unused = nn.LazyLinear(3)
    with pytest.raises(expt.ConfigError, match=r"model\.0\.unused\.weight is of a lazy layer"):
        fit(tmp_path, model)


def squared(model, batch, target=lambda y: y, names_it=True):
    prediction, y = model(batch[0])[:, 0].float(), target(batch[1])
    return expt.Output((prediction - y).square().sum(), len(y), *([prediction, y] if names_it else []))


X, Y = blobs(16).tensors


@pytest.mark.parametrize(
    ("x", "y", "task", "precision"),
    [
        (X, 300 + X[:, 0], squared, "fp32"),
        (X, 300 + X[:, 0], functools.partial(squared, names_it=False), "fp32"),
        (X, 2001 + Y, squared, "fp32"),
        (X, Y, functools.partial(squared, target=lambda y: y / 3), "fp32"),
        (2000 + X, Y, expt.tasks.Classification(), "fp32"),
        (X, Y, squared, "bf16"),
        (X, X[:, :4].softmax(1), expt.tasks.Classification(), "bf16"),
    ],
)
def test_auto_takes_fp32_for_data_that_half_precision_cannot_hold(tmp_path, monkeypatch, x, y, task, precision):
    monkeypatch.setattr("expt.engine.backend.native_precisions", lambda device: ["bf16", "fp32"])
    for name in ("auto", precision):
        data = expt.Splits(TensorDataset(x, y))
        fit(tmp_path / name, mlp(True), data, task=task, optim=SLOW, precision=name, epochs=1, **ON_LOSS)
    assert checkpoint(tmp_path / "auto")["precision"] == precision
    assert differences(tmp_path / "auto", tmp_path / precision) == ["last.pt: id"]

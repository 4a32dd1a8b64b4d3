"""Modules, optimizers and data sets that keep a state or a mode of their own."""

import functools
import gc
import weakref

import pytest
import schedulefree
import torch
from torch import nn

import expt
from tests.harness import checkpoint
from tests.small import assert_resumes_exactly, blobs, fit, mlp, sgd, splits

ADAM = functools.partial(torch.optim.AdamW, lr=0.02, weight_decay=0.1)


def frozen_mlp(norm=False):
    model = mlp(norm)
    model[:2].requires_grad_(False)
    return model


class Unfreezes:
    """Once, so a resume cannot count on it."""

    def on_step(self, run):
        if run.step == 3:
            run.model.requires_grad_(True)


class AddsGroup:
    def on_evaluation(self, run, metrics):
        if run.step == 5:
            run.model[0].requires_grad_(True)
            run.optimizers["main"].add_param_group({"params": run.model[0].parameters(), "lr": 0.002, "eps": 1e-4})


def test_unfrozen_parameters_train_as_in_a_plain_loop(tmp_path):
    data, expected = blobs(8), frozen_mlp()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    for step in range(1, 7):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(data.tensors[0]), data.tensors[1]).backward()
        optimizer.step()
        expected.requires_grad_(True) if step == 3 else None
    arguments = {"optim": sgd(momentum=0.9), "sched": expt.sched.Constant(warmup_steps=0), "epochs": 6}
    fit(tmp_path, frozen_mlp(), expt.Splits(data), callbacks={"a": Unfreezes()}, **arguments)
    torch.testing.assert_close(checkpoint(tmp_path)["model"], expected.state_dict())
    assert not torch.equal(expected[0].weight, mlp()[0].weight)


@pytest.mark.parametrize("callback", [Unfreezes, AddsGroup])
def test_unfreezing_survives_a_resume(tmp_path, callback):
    def arguments():
        groups = expt.ParamGroups(weight_decay_end=0.4, rules={"slow": {"match": "0.bias", "lr_scale": 0.5}})
        return {
            "model": frozen_mlp(),
            "optim": ADAM,
            "groups": groups,
            "clip_norm": 0.1,
            "callbacks": {"a": callback()},
        }

    assert_resumes_exactly(tmp_path, arguments, (2, 3, 5, 7))
    stored = checkpoint(tmp_path / "resumed")
    assert stored["optimizer"]["state"]["0.weight"]["step"] == (7 if callback is Unfreezes else 5)
    [group] = [group for group in stored["optimizer"]["param_groups"] if "0.bias" in group["params"]]
    assert group["lr_scale"] == (0.5 if callback is Unfreezes else 0.1)


def test_statistics_that_the_config_froze_move_once_their_norm_is_unfrozen(tmp_path):
    def arguments():
        ckpt = expt.Checkpoints(init=expt.InitialWeights(freeze=[0, 1]))
        return {"model": mlp(norm=True), "ckpt": ckpt, "callbacks": {"a": Unfreezes()}}

    assert_resumes_exactly(tmp_path, arguments, (2, 6))
    assert checkpoint(tmp_path / "resumed")["model"]["1.num_batches_tracked"] == 7


def test_a_part_that_is_unfrozen_after_an_evaluation_keeps_the_mode_that_it_is_given(tmp_path):
    class Wakes:
        def on_evaluation(self, run, metrics):
            if run.step == 5:
                run.model[1].requires_grad_(True).train()

    def arguments():
        (model := frozen_mlp(norm=True))[1].eval()
        return {"model": model, "callbacks": {"a": Wakes()}}

    assert_resumes_exactly(tmp_path, arguments, (7,))
    assert checkpoint(tmp_path / "resumed")["model"]["1.num_batches_tracked"] == 5


class FreezesInEvaluation:
    def on_evaluation(self, run, metrics):
        run.model[1].requires_grad_(False).eval()


class Probes:
    def on_step(self, run):
        run.model.eval().train()


@pytest.mark.parametrize(
    ("prepare", "callback", "batches"),
    [
        (lambda model: model[1].eval(), None, 0),
        (lambda model: model.eval()[1].requires_grad_(False), None, 0),
        (lambda model: model, FreezesInEvaluation(), 5),
        (lambda model: model[1].requires_grad_(False).eval(), Probes(), 0),
        (lambda model: model.eval(), Probes(), 10),
        (lambda model: model[:2].eval(), None, 10),  # the layers of a pretrained network, in a new one
    ],
)
def test_statistics_stay_as_they_are_after_an_eval_call(tmp_path, prepare, callback, batches):
    prepare(model := mlp(True))
    fit(tmp_path, model, callbacks={"a": callback} if callback else {})
    assert checkpoint(tmp_path)["model"]["1.num_batches_tracked"] == batches


def test_a_rate_that_would_not_last_is_refused(tmp_path):
    class Lowers:
        def on_step(self, run):
            run.optimizers["main"].param_groups[0]["lr"] *= 0.1

    with pytest.raises(expt.ConfigError, match="Set the group's `lr_scale`"):
        fit(tmp_path, callbacks={"a": Lowers()})


def test_several_labels_at_once_are_refused_in_whichever_batch():
    task = expt.tasks.Classification()
    task(nn.Identity(), (torch.zeros(2, 2), torch.eye(2)))
    with pytest.raises(expt.DataError, match="task=multilabel"):
        task(nn.Identity(), (torch.zeros(2, 2), torch.ones(2, 2)))


def test_a_new_parameter_is_refused(tmp_path):
    class Grows:
        def on_step(self, run):
            run.optimizers["main"].add_param_group({"params": [nn.Parameter(torch.zeros(1))]})

    with pytest.raises(expt.ConfigError, match="did not have at the start"):
        fit(tmp_path, callbacks={"a": Grows()})


def test_a_schedule_free_optimizer_gives_the_weights_of_its_own_recipe(tmp_path):
    data, expected = blobs(8), mlp()
    optimizer = schedulefree.AdamWScheduleFree(expected.parameters(), lr=0.05)
    optimizer.train()
    for _ in range(6):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(data.tensors[0]), data.tensors[1]).backward()
        optimizer.step()
    optimizer.eval()
    optim, sched = functools.partial(schedulefree.AdamWScheduleFree, lr=0.05), expt.sched.Constant(warmup_steps=0)
    ckpt, model = expt.Checkpoints("val/loss"), mlp()
    result = fit(tmp_path, model, expt.Splits(data, data, data), optim=optim, sched=sched, epochs=6, ckpt=ckpt)
    torch.testing.assert_close(checkpoint(tmp_path)["model"], expected.state_dict())
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    loss = nn.functional.cross_entropy(expected(data.tensors[0]), data.tensors[1]).item()
    assert result.metrics["val/loss"] == result.metrics["test/loss"] == pytest.approx(loss, rel=1e-5)


def test_saving_and_scoring_do_not_move_a_schedule_free_optimizer(tmp_path):
    def arguments():
        optim = functools.partial(schedulefree.AdamWScheduleFree, lr=0.05)
        return {"model": frozen_mlp(), "optim": optim, "ema": 0.9, "callbacks": {"a": Unfreezes()}}

    assert_resumes_exactly(tmp_path, arguments, (2, 5, 7))
    fit(tmp_path / "often", eval_every_steps=1, **arguments())
    weights = (checkpoint(tmp_path / name)["model"] for name in ("often", "unbroken"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_schedule_free_optimizer_gets_the_statistics_of_the_weights_that_it_gives(tmp_path):
    def arguments():
        optim = functools.partial(schedulefree.AdamWScheduleFree, lr=0.2)
        return {"model": mlp(norm=True), "optim": optim, "ema": 0.9, "ckpt": expt.Checkpoints("val/loss")}

    result = assert_resumes_exactly(tmp_path, arguments, (2, 5, 7))
    best = expt.load_model(result.folder, model=mlp(norm=True))
    torch.testing.assert_close(best[1].running_mean, best[0](blobs(40).tensors[0]).mean(0))
    for split, (x, y) in {"val": blobs(21, 1).tensors, "test": blobs(18, 2).tensors}.items():
        assert result.metrics[f"{split}/loss"] == pytest.approx(
            nn.functional.cross_entropy(best(x), y).item(), rel=1e-5
        )


@pytest.mark.parametrize("normed", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_the_average_of_a_spectral_norm_has_norm_one(tmp_path, normed):
    def model():
        torch.manual_seed(0)
        square = normed(nn.ConvTranspose1d(16, 16, 1))
        return nn.Sequential(normed(nn.Linear(5, 16)), nn.Unflatten(1, (16, 1)), square, nn.Flatten(), nn.Linear(16, 4))

    def arguments():
        return {"model": model(), "optim": functools.partial(ADAM, lr=0.2), "ema": 0.9, "ema_warmup": False}

    result = assert_resumes_exactly(tmp_path, arguments, (3, 5))
    (averaged := model().eval()).load_state_dict(checkpoint(tmp_path / "resumed", "best.pt")["ema"]["model"])
    x, y = blobs(21, 1).tensors
    assert result.metrics["val_ema/loss"] == pytest.approx(nn.functional.cross_entropy(averaged(x), y).item(), rel=1e-5)
    norms = [torch.linalg.matrix_norm(averaged[n].weight.flatten(1), 2).item() for n in (0, 2)]
    assert norms == pytest.approx([1, 1], abs=0.005)


class Remembers(nn.Linear):
    """Its bank grows in training. It watches its inputs in any mode, as quantisation's observers do."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(5, 4)
        self.register_buffer("bank", torch.zeros(1, 5))
        self.register_buffer("highest", torch.ones(()))

    def forward(self, x):
        self.bank = torch.cat([self.bank, x[:1]]) if self.training else self.bank
        self.highest.copy_(self.highest.max(x.max()))
        return super().forward((x - self.bank.mean(0)) / self.highest.clone())


def test_a_buffer_may_grow_and_learns_nothing_from_held_out_data(tmp_path):
    (huge := blobs(21, 1)).tensors[0].mul_(100)
    assert_resumes_exactly(tmp_path, lambda: {"model": Remembers(), "data": splits(val=huge), "ema": 0.9}, (3, 7))
    stored = checkpoint(tmp_path / "resumed")
    assert torch.equal(stored["ema"]["model"]["bank"], stored["model"]["bank"])
    assert (len(stored["model"]["bank"]), stored["model"]["highest"]) == (11, blobs(40).tensors[0].max())


def test_the_model_and_the_data_are_freed_as_soon_as_the_caller_drops_them(tmp_path):
    fit(tmp_path / "first", mlp(), splits())  # torch's lazy imports keep the frames that they happen in
    model, data = mlp(), splits()
    alive = [weakref.ref(model), weakref.ref(data.datasets["train"])]
    gc.disable()
    try:
        fit(tmp_path / "second", model, data, callbacks={"any": Unfreezes()})
        del model, data
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()

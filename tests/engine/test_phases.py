"""Several optimizers, and the parameters of a task."""

import functools

import pytest
import torch
from torch import nn

import expt
from tests.harness import checkpoint, rows
from tests.small import Interrupts, assert_resumes_exactly, blobs, fit, mlp, sgd, splits

ON_LOSS = {"ckpt": expt.Checkpoints("val/loss")}


def pair():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
    return nn.ModuleDict({"generator": nn.Linear(5, 5), "critic": critic})


def losses(model, x, phase):
    """Neither detaches anything, so each has gradients for both networks."""
    fake = model["critic"](model["generator"](x.flip(1)))
    softplus = nn.functional.softplus
    return softplus(fake) + softplus(-model["critic"](x)) if phase == "critic" else softplus(-fake)


class Adversarial:
    phases = ("critic", "main")

    def __call__(self, model, batch, phase):
        return expt.Output(losses(model, batch[0], phase).sum(), len(batch[0]))


def critic(**others):
    return {"critic": expt.ExtraOptim(sgd(0.3, momentum=0.5), **{"match": "critic"} | others)}


def adversarial(**others):
    return {"model": pair(), "task": Adversarial(), "extra_optim": critic()} | ON_LOSS | others


@pytest.mark.parametrize("micro_batch", [None, 3])
@pytest.mark.parametrize("phases", [("critic", "main"), ("critic", "critic", "main")])
def test_phases_are_the_loop_that_one_would_write(tmp_path, micro_batch, phases):
    task, extra = Adversarial(), critic(sched=expt.sched.Steps(milestones=[0.5], factor=0.5), clip_norm=0.05)
    task.phases, data = phases, expt.Splits(blobs(8))
    given = adversarial(task=task, extra_optim=extra, data=data, sched=expt.sched.Constant())
    fit(tmp_path, **given, epochs=4, micro_batch=micro_batch)

    model, x = pair(), blobs(8).tensors[0]
    optimizers = {
        "main": sgd()(model["generator"].parameters()),
        "critic": extra["critic"].optim(model["critic"].parameters()),
    }
    for rate in (0.3, 0.3, 0.15, 0.15):
        optimizers["critic"].param_groups[0]["lr"] = rate
        for phase in phases:
            model.zero_grad()
            losses(model, x, phase).mean().backward()
            nn.utils.clip_grad_norm_(model["critic"].parameters(), 0.05)
            optimizers[phase].step()
    torch.testing.assert_close(given["model"].state_dict(), model.state_dict())
    assert [(row["lr"], row["lr/critic"]) for row in rows(tmp_path)] == [(0.1, 0.3)] * 2 + [(0.1, 0.15)] * 2
    assert rows(tmp_path)[0].keys() >= {"train/loss", "train/grad_norm", "train/critic/loss", "train/critic/grad_norm"}
    assert all(parameter.requires_grad for parameter in given["model"].parameters())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_phases_resume_exactly(tmp_path, precision):
    assert_resumes_exactly(
        tmp_path, lambda: adversarial(precision=precision, ema=0.9, sched=expt.sched.Plateau()), (3, 5)
    )


def test_evaluation_is_in_the_phase_main_and_phases_draw_apart(tmp_path):
    seen = []

    class Noting(Adversarial):
        def __call__(self, model, batch, phase):
            seen.append((model.training, phase, torch.rand(()).item()))
            return super().__call__(model, batch, phase)

    result = fit(tmp_path, **adversarial(task=Noting()), max_steps=1)
    assert [each[:2] for each in seen[:3]] == [(True, "critic"), (True, "main"), (False, "main")]
    assert seen[0][2] != seen[1][2]
    again = expt.evaluate(tmp_path, model=pair(), data=splits(), task=Adversarial())
    assert again.metrics == result.metrics


def test_a_phase_that_is_not_finite_moves_nothing_and_ends_the_step(tmp_path):
    class Failing(Adversarial):
        def __call__(self, model, batch, phase):
            self.calls = getattr(self, "calls", 0) + 1
            return expt.Output(losses(model, batch[0], phase).sum() * (torch.nan if self.calls in (2, 3) else 1), 8)

    given = adversarial(task=Failing(), data=expt.Splits(blobs(8)))
    fit(tmp_path, **given | {"ckpt": expt.Checkpoints("val/loss", milestone_epochs=1)}, epochs=3)
    first, second = (checkpoint(tmp_path, f"epoch-000{epoch}.pt")["model"] for epoch in (1, 2))
    moved = [name for name, value in pair().state_dict().items() if not value.equal(first[name])]
    assert (given["task"].calls, {name.partition(".")[0] for name in moved}) == (5, {"critic"})
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert rows(tmp_path)[-1]["train/skipped_steps"] == 2


def test_without_phases_all_optimizers_step_on_one_loss(tmp_path):
    one, two = mlp(), mlp()
    fit(
        tmp_path / "one",
        one,
        groups=expt.ParamGroups(rules={"head": {"match": "3", "lr_scale": 3}}),
        sched=expt.sched.Constant(),
    )
    fit(tmp_path / "two", two, extra_optim={"head": expt.ExtraOptim(sgd(0.3), 3)}, sched=expt.sched.Constant())
    torch.testing.assert_close(one.state_dict(), two.state_dict())
    assert rows(tmp_path / "two")[0].keys() >= {"lr/head", "train/grad_norm/head"}


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize(("norm_type", "own_limit"), [(2, None), (1, None), (torch.inf, 0.01)])
def test_the_gradient_of_one_loss_is_measured_and_clipped_whole(tmp_path, monkeypatch, is_queued, norm_type, own_limit):
    monkeypatch.setattr("expt.engine.train_module._RUNS_BEHIND_THE_HOST", {"cpu"} if is_queued else set())
    extra = {"head": expt.ExtraOptim(sgd(), "3.weight"), "own": expt.ExtraOptim(sgd(), "3.bias", clip_norm=own_limit)}
    given = {"extra_optim": extra, "sched": expt.sched.Constant(), "clip_norm": 0.05, "clip_norm_type": norm_type}
    fit(tmp_path, model := mlp(), expt.Splits(data := blobs(8)), epochs=3, **given)

    parameters = list((expected := mlp()).parameters())
    optimizer = sgd()(parameters)
    for row in rows(tmp_path):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(data.tensors[0]), data.tensors[1]).backward()
        norm = nn.utils.get_total_norm([each.grad for each in parameters], norm_type)
        assert row["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        nn.utils.clip_grad_norm_(parameters[:-1] if own_limit else parameters, 0.05, norm_type)
        nn.utils.clip_grad_norm_(parameters[-1], own_limit or torch.inf, norm_type)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def with_phases(*phases):
    return type("Task", (Adversarial,), {"phases": phases})()


def detached(model, batch, phase):
    return expt.Output(model["critic"](batch[0]).sum(), 8)


detached.phases = "critic", "main"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra_optim": critic(match="critc")}, r"optim\.extra\.critic\.match=critc matches no .* mean critic"),
        ({"extra_optim": critic(match="*")}, "leaves optim no parameter"),
        ({"extra_optim": {}}, r"no such optimizer\. Add 'optim\.extra\.critic="),
        ({"extra_optim": critic() | {"main": critic()["critic"]}}, "needs another name"),
        ({"task": with_phases("main")}, r"optim\.extra\.critic would never step"),
        ({"task": detached}, "does not depend on the parameters of optim. "),
        (
            {
                "task": with_phases("critic", "b", "main"),
                "extra_optim": critic() | {"b": expt.ExtraOptim(sgd(), "*.0.bias")},
            },
            r"Both optim\.extra\.critic and optim\.extra\.b match critic\.0\.bias",
        ),
    ],
)
def test_mistakes(tmp_path, changes, message):
    with pytest.raises(expt.ConfigError, match=message):
        fit(tmp_path, **adversarial(**changes))


class Tempered(expt.tasks.Classification):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def __call__(self, model, batch):
        output = super().__call__(model, batch)
        output.loss = nn.functional.cross_entropy(output.prediction / self.temperature, batch[1], reduction="sum")
        return output


class TemperedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.norm = nn.Parameter(torch.ones(())), nn.BatchNorm1d(4)

    def forward(self, model, batch):
        scores = self.norm(model(batch[0])) / self.temperature
        return expt.Output(nn.functional.cross_entropy(scores, batch[1], reduction="sum"), len(scores))


@pytest.mark.parametrize("kind", [Tempered, TemperedModule])
def test_the_parameters_of_a_task_are_trained_saved_and_scored_with(tmp_path, kind):
    result = assert_resumes_exactly(tmp_path, lambda: {"task": kind()} | ON_LOSS, (3, 5))
    assert "task.temperature" in checkpoint(result.folder)["optimizer"]["param_groups"][-1]["params"]
    fit(result.folder, task=(task := kind()), callbacks={"stop": Interrupts(())}, **ON_LOSS)  # finished, so only loaded
    assert abs(task.temperature.item() - 1) > 0.01
    assert expt.evaluate(result.folder, model=mlp(), data=splits(), task=kind()).metrics == result.metrics


@pytest.mark.parametrize("kind", [Tempered, TemperedModule])
def test_the_test_split_is_scored_with_the_task_of_the_best_step(tmp_path, kind):
    class Worsens:
        def on_step(self, run):
            if run.step == 10:
                run.task.temperature.data.fill_(50)

    result = fit(tmp_path, task=(task := kind()), callbacks={"worse": Worsens()}, **ON_LOSS)
    assert (result.best_step, task.temperature.item() < 2) == (5, True)


def test_an_optimizer_takes_the_parameters_of_a_task_by_their_prefix(tmp_path):
    fit(tmp_path, task=(task := Tempered()), extra_optim={"own": expt.ExtraOptim(sgd(0.0), "task")})
    assert task.temperature.item() == 1


def test_an_optimizer_within_a_task_works_in_one_process(tmp_path):
    class Hiding(expt.tasks.Classification):
        def __init__(self):
            super().__init__()
            self.own = nn.Parameter(torch.ones(()))
            self.optimizer = torch.optim.SGD([self.own], lr=0.1)

    fit(tmp_path, task=Hiding())
    assert len(checkpoint(tmp_path)["optimizer"]["param_groups"][-1]["params"]) == 2  # the biases


def test_a_frozen_teacher_stays_in_evaluation_mode_and_a_pretrained_network_trains(tmp_path):
    teacher, arrived = nn.BatchNorm1d(5).requires_grad_(False).eval(), mlp(norm=True).eval()
    fit(tmp_path / "parts", nn.Sequential(teacher, arrived))
    assert (teacher.running_mean.any(), arrived[1].running_mean.any()) == (False, True)
    fit(tmp_path / "whole", whole := mlp(norm=True).eval())
    assert whole[1].running_mean.any()


def test_weight_decay_and_the_ema_follow_their_schedules(tmp_path):
    seen = []

    class Notes:
        def on_step(self, run):
            seen.append([group["weight_decay"] for group in run.optimizers["main"].param_groups])

    def arguments():
        optim = functools.partial(torch.optim.AdamW, weight_decay=0.1)
        groups, ema = expt.ParamGroups(weight_decay_end=0.5), {"ema": 0.0, "ema_end": 1.0, "ema_warmup": False}
        return {"optim": optim, "groups": groups, "callbacks": {"notes": Notes()}, "max_steps": 3} | ema

    folder = assert_resumes_exactly(tmp_path, arguments, (2,)).folder
    assert seen[:3] == [[pytest.approx(decay), 0] for decay in (0.1, 0.3, 0.5)]
    assert [row["ema_decay"] for row in rows(folder)] == pytest.approx([0, 0.5, 1])
    assert [row["weight_decay"] for row in rows(folder)] == pytest.approx([0.1, 0.3, 0.5])
    assert not checkpoint(folder)["ema"]["model"]["0.bias"].equal(checkpoint(folder)["model"]["0.bias"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+optim.extra.b={_target_:torch.optim.SGD}", "optim.extra.b has no match"),
        ("+optim.extra.b={_target_:torch.optim.SGD,match:layers.0,lrr:1}", "Did you mean optim.extra.b.lr?"),
        ("+optim.extra.b={_target_:torch.optim.SGD,match:layers.0,clip_norm:0}", "optim.extra.b.clip_norm must be"),
        ("+optim.extra.b={_target_:torch.optim.SGD,match:layers.0,sched:cosine}", "expt.sched.Constant"),
    ],
)
def test_mistakes_in_a_config(project, override, message):
    assert message in project.refuse("experiment=mine", override)


def test_a_teacher_in_a_task_must_be_frozen_and_then_stays_in_evaluation_mode(tmp_path):
    (task := TemperedModule()).norm.eval()
    with pytest.raises(expt.ConfigError, match="The task's norm is in evaluation mode"):
        fit(tmp_path / "unfrozen", task=task, **ON_LOSS)
    task.norm.requires_grad_(False)
    fit(tmp_path / "frozen", task=task, **ON_LOSS)
    assert not task.norm.running_mean.any()


def test_a_schedulers_own_rate_is_not_forced_on_other_optimizers(tmp_path):
    sched = expt.sched.Torch(scheduler=functools.partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=1))
    with pytest.raises(expt.ConfigError, match=r"would take the place of optim\.extra\.critic\.lr"):
        fit(tmp_path, **adversarial(sched=sched))


def test_a_frozen_model_under_a_task_that_trains_stays_in_evaluation_mode(tmp_path):
    fit(tmp_path, model := mlp(norm=True).requires_grad_(False).eval(), task=(task := TemperedModule()), **ON_LOSS)
    assert (model[1].running_mean.any(), task.norm.running_mean.any()) == (False, True)

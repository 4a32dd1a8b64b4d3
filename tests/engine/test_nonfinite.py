import pytest
import torch
from torch import nn

import expt
from benchmarks.run_comparison import as_bits
from tests.harness import checkpoint, result, rows
from tests.small import blobs, fit, mlp, sgd, splits


class Spoiling(expt.tasks.Classification):
    """Spoils the training steps whose numbers are in `steps`."""

    def __init__(self, how, steps):
        super().__init__()
        self._how, self._steps, self._step = how, steps, 0

    def __call__(self, model, batch):
        self._step += model.training
        how = self._how if model.training and self._step in self._steps else None
        output = super().__call__(model, (batch[0] * {"loss": torch.nan, "buffer": 1e30}.get(how, 1), batch[1]))
        if how == "gradient":
            output.loss = output.loss + (model[0].weight * 0).sqrt().sum()
        if how == "buffer":  # a finite loss and gradient, with an overflowed running variance
            output.loss = model[3].bias.sum()
        return output


@pytest.mark.parametrize("how", ["loss", "gradient", "buffer"])
def test_a_bad_step_leaves_nothing_behind(tmp_path, caplog, how):
    saving = expt.Checkpoints(every_steps=1, keep=99)
    fit(
        tmp_path,
        mlp(norm=True),
        task=Spoiling(how, [3, 7]),
        optim=sgd(momentum=0.9),
        ema=0.9,
        ckpt=saving,
        max_bad_steps=2,
    )
    before, after, later = (checkpoint(tmp_path, f"step-{step:08d}.pt") for step in (2, 3, 4))
    for part in (lambda c: c["model"], lambda c: c["ema"], lambda c: c["optimizer"]["state"]):
        assert as_bits(part(before)) == as_bits(part(after)) != as_bits(part(later))
    assert rows(tmp_path)[-1]["train/skipped_steps"] == result(tmp_path)["skipped_steps"] == 2
    assert f"{how} is not finite" in caplog.text


def test_too_many_in_a_row_fail_the_run_naming_step_and_samples(tmp_path):
    with pytest.raises(expt.TrainingError, match=r"At step 6, the loss is not finite on samples \[(\d+, ){7}\d+\]"):
        fit(tmp_path, task=Spoiling("loss", [4, 5, 6]), max_bad_steps=3)
    assert (result(tmp_path)["status"], result(tmp_path)["step"]) == ("failed", 6)


@pytest.mark.parametrize(("how", "precision"), [("loss", "fp32"), ("loss", "fp16"), ("gradient", "fp32")])
def test_a_short_run_that_never_trained_does_not_finish(tmp_path, how, precision):
    with pytest.raises(expt.TrainingError, match="not finite"):
        fit(tmp_path, task=Spoiling(how, range(9)), max_steps=2, precision=precision)


def test_fp16_excuses_bad_gradients_only_while_the_scale_can_fall(tmp_path):
    short = {"task": Spoiling("gradient", range(99)), "max_steps": 2, "precision": "fp16"}
    with pytest.raises(expt.TrainingError, match="untrained: all 2 steps were skipped, as fp16's loss scale"):
        fit(tmp_path / "short", **short)
    assert "test/loss" in fit(tmp_path / "short", **short, accept=["no_steps"]).metrics
    with pytest.raises(expt.TrainingError, match="At step 26, a gradient"):
        fit(tmp_path / "long", task=Spoiling("gradient", range(99)), max_steps=50, precision="fp16")


def test_poisoned_weights_are_never_saved(tmp_path):
    class Poison:
        def on_step(self, run):
            if run.step == 7:
                run.model[0].weight.data[0, 0] = torch.inf

    with pytest.raises(expt.TrainingError, match=r"After step 7, model/0\.weight is not finite"):
        fit(tmp_path, ckpt=expt.Checkpoints(every_steps=1), callbacks={"poison": Poison()})
    assert checkpoint(tmp_path)["step"] == 6


def test_a_mask_of_infinities_is_no_fault(tmp_path):
    model = mlp()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    fit(tmp_path, model, ema=0.9)
    assert result(tmp_path)["skipped_steps"] == 0
    assert checkpoint(tmp_path)["ema"]["model"]["mask"].tolist() == [0, -torch.inf]


def test_out_of_memory_suggests_micro_batches(tmp_path):
    class Greedy(nn.Linear):
        def forward(self, x):
            return torch.empty(2**50)

    with pytest.raises(expt.TrainingError, match=r"(?s)Out of memory.*engine\.micro_batch=4"):
        fit(tmp_path, Greedy(5, 4), splits(val=blobs(4)))

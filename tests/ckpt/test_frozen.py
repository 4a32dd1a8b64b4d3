"""Checkpoints that leave out frozen weights."""

import pytest
import torch
from torch import nn

import expt
from tests.harness import checkpoint
from tests.small import assert_resumes_exactly, fit, mlp, splits

THIN = expt.Checkpoints(save_frozen=False)


def tuned(shift=0.0):
    model = mlp()
    model[0].requires_grad_(False).bias.add_(shift)
    return model


def test_they_are_left_out_and_found_again(tmp_path):
    whole = fit(tmp_path / "whole", model := tuned(), ema=0.9, epochs=4)
    thin = assert_resumes_exactly(tmp_path, lambda: {"model": tuned(), "ckpt": THIN, "ema": 0.9, "epochs": 4}, (7,))
    stored = checkpoint(thin.folder)
    assert (list(stored["model"]), list(stored["ema"]["model"])) == (["3.weight", "3.bias"],) * 2
    assert (thin.metrics, "left_out" in stored, "left_out" in checkpoint(whole.folder)) == (whole.metrics, True, False)
    torch.testing.assert_close(expt.load_model(thin.folder, model=tuned()).state_dict(), model.state_dict())
    assert expt.load_weights(tuned(), thin.folder).share == 1


def test_another_base_is_refused(tmp_path):
    fit(tmp_path, tuned(), ckpt=THIN)
    for load in (
        lambda model: expt.evaluate(tmp_path, model=model, data=splits()),
        lambda model: expt.load_weights(model, tmp_path),
    ):
        with pytest.raises(expt.ConfigError, match=r"1 of 2 differ, such as 0\.bias"):
            load(tuned(shift=1e-6))
    fit(tmp_path, tuned(shift=1e-6), ckpt=THIN)
    assert (tmp_path / "previous/1").exists()


def test_a_frozen_weight_that_changes_is_saved_from_then_on(tmp_path):
    class Ruins:
        def on_step(self, run):
            if run.step == 7:
                run.model[0].weight.data.zero_()

    result = fit(tmp_path, model := tuned(), ckpt=THIN, callbacks={"ruins": Ruins()})
    assert ("0.weight" in checkpoint(tmp_path, "best.pt")["model"], "0.weight" in checkpoint(tmp_path)["model"]) == (
        0,
        1,
    )
    assert (result.best_step, model[0].weight.equal(tuned()[0].weight)) == (5, True)


def test_from_a_config_what_was_loaded_is_left_out_and_what_was_drawn_stays(project):
    torch.save({"layers.0.weight": nn.Linear(5, 16).weight.detach()}, project.folder / "base.pt")
    command = "experiment=mine", "ckpt.init.path=base.pt", "ckpt.init.freeze=layers.0", "ckpt.save_frozen=false"
    assert "that were drawn at random stay in" in project.run(*command, FAULT="train:8:SIGTERM", expect=143).out
    assert list(checkpoint(project.latest)["left_out"]) == ["layers.0.weight"]
    project.run(*command)
    project.run("export", project.latest, "--out", "whole.safetensors")
    torch.save({"layers.0.weight": torch.zeros(16, 5)}, project.folder / "base.pt")
    assert "are not those that it was trained with" in project.refuse("evaluate", project.latest)

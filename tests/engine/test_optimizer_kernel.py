"""Adam's kernel is called without torch's step around it, for the same bits."""

import functools

import pytest
import torch

from expt.engine import optimizers
from tests.small import fit, mlp


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_kernel_gives_the_bits_of_torchs_step(tmp_path, monkeypatch, kind):
    optim = functools.partial(kind, lr=0.01, weight_decay=0.1, betas=(0.8, 0.9), eps=1e-4)
    fit(tmp_path / "kernel", ours := mlp(), optim=optim)
    monkeypatch.setattr(optimizers, "adam_kernel", lambda *_: None)
    fit(tmp_path / "step", theirs := mlp(), optim=optim)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_an_optimizers_hooks_still_run(tmp_path):
    class Hooks:
        def on_start(self, run):
            run.optimizers["main"].register_step_post_hook(lambda *_: calls.append(1))

    calls = []
    fit(tmp_path, optim=torch.optim.AdamW, max_steps=4, callbacks={"hooks": Hooks()})
    assert len(calls) == 4

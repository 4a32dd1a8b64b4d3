"""`engine.checkpoint_activations`."""

import copy
import random

import pytest
import torch
from torch import nn

import expt
from benchmarks.run_comparison import differences
from expt.engine.modules import recomputing
from tests.dist.ranks import trained
from tests.small import fit


class Block(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8)

    def forward(self, x, scale=1):
        Block.calls += 1
        return x + scale * random.random() * nn.functional.dropout(self.norm(self.linear(x)).tanh(), 0.3, self.training)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks, self.head = nn.Linear(5, 8), nn.ModuleList([Block(), Block()]), nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x)
        for block in (*self.blocks, self.blocks[0]):
            x = block(x, scale=2)
        return self.head(x)


@pytest.mark.parametrize(("patterns", "precision"), [("blocks.*", "fp32"), (["Block"], "bf16"), ("blocks", "fp32")])
def test_the_run_has_the_same_bits(tmp_path, patterns, precision):
    calls = []
    for name, chosen in (("kept", None), ("again", patterns)):
        Block.calls, model = 0, Net()
        fit(tmp_path / name, model, checkpoint_activations=chosen, micro_batch=4, ema=0.9, precision=precision)
        calls.append(Block.calls)
    assert differences(tmp_path / "kept", tmp_path / "again") == []
    assert calls[1] - calls[0] == 3 * 20
    assert "forward" not in vars(model.blocks[0])


@pytest.mark.parametrize("model", ["PointNeXt", "PointTransformerV3"])
def test_a_point_network_keeps_less_and_gets_the_same_gradients(model):
    torch.manual_seed(0)
    sizes = {"width": 8, "stages": 2} if model == "PointNeXt" else {"voxel_size": 0.1}
    first, pos, kept = getattr(expt.models, model)(4, 3, **sizes), torch.rand(2, 64, 3), []
    second = copy.deepcopy(first)

    def step(model):
        torch.manual_seed(1)
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(kept.pop() + x.numel()) or x, lambda x: x):
            loss = model(pos).square().mean()
        loss.backward()
        return [each.grad for each in model.parameters()], model.state_dict()

    with recomputing(second, ["_Stage" if model == "PointNeXt" else "_Block"], pos.device):
        torch.testing.assert_close(step(first), step(second), atol=0, rtol=0)
    assert kept[1] < kept[0]


def test_compiled_with_a_break_in_the_graph_a_batch_counts_once():
    model = Net()
    model.blocks[1].linear.register_forward_hook(torch.compiler.disable(lambda *_: None))
    with recomputing(model, ["Block"], torch.device("cpu")):
        torch.compile(model, backend="eager")(torch.randn(6, 5)).sum().backward()
    assert [int(block.norm.num_batches_tracked) for block in model.blocks] == [2, 1]


def test_a_language_model_with_padding_gets_the_same_gradients():
    import transformers

    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2)).eval()

    def gradients():
        tokens = torch.arange(16).view(2, 8) % 9
        return torch.autograd.grad(model(tokens, attention_mask=tokens > 0)[0][..., 0].sum(), list(model.parameters()))

    with recomputing(model, ["GPT2Block"], torch.device("cpu")):
        again = gradients()
    assert model.config.use_cache
    torch.testing.assert_close(again, gradients())


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(expt.ConfigError, match=r"checkpoint_activations=block matches no module.*Did you mean Block"):
        fit(tmp_path, Net(), checkpoint_activations="block")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_ranks(project, strategy):
    ranks = "dist.nproc=2", f"dist.strategy={strategy}"
    again = trained(project, "again", *ranks, "engine.checkpoint_activations=blocks")
    assert differences(trained(project, "kept", *ranks), again) == []

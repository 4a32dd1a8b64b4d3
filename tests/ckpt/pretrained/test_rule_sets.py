from collections import OrderedDict

import pytest
import torch
from torch import nn

import expt
from tests.ckpt.pretrained.nets import assert_same, prefixed, refusal


def vit(depth, seed=0):
    torch.manual_seed(seed)
    model = expt.models.ViT(4, image_size=4, patch_size=2, width=8, depth=depth, heads=2, norm_eps=1e-12)
    return scrambled(model)


def scrambled(model):
    """Fresh norms and biases are all alike, which would hide a mix-up."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.eval()


def bert(depth):
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 10}
    return scrambled(transformers.BertForPreTraining(transformers.BertConfig(num_hidden_layers=depth, **sizes)))


@pytest.mark.parametrize(("stored", "depth"), [(2, 2), (13, 13), (12, 3), (2, 4)])
def test_berts_layers_become_blocks_at_any_depth(stored, depth, caplog):
    source, model, tokens = bert(stored), vit(depth), torch.randn(2, 5, 8)
    report = expt.load_weights(model, source.state_dict(), rule_sets="bert_to_vit")
    for layer, block in zip(source.bert.encoder.layer, model.blocks, strict=False):
        attended = block.norm1(tokens + block.attn(tokens))
        torch.testing.assert_close(block.norm2(attended + block.mlp(attended)), layer(tokens))
    assert len(report.loaded) == 12 * min(stored, depth)
    assert len(report.unexpected) == 12 * max(0, stored - depth)
    assert "BERT normalises after" in caplog.text


def test_attention_without_its_key_cannot_be_fused():
    state = {key: value for key, value in bert(1).state_dict().items() if "key.bias" not in key}
    assert "cannot be fused" in refusal(vit(1), state, rule_sets="bert_to_vit")


def test_optimizer_state_is_fused_too():
    source, model = bert(1).bert, vit(1)
    theirs, ours = torch.optim.Adam(source.parameters()), torch.optim.Adam(model.parameters())
    source(torch.tensor([[1, 2, 3]])).pooler_output.sum().backward()
    theirs.step()
    content = {"model": source.state_dict(), "optimizer": theirs.state_dict()}
    expt.load_weights(model, content, rule_sets="bert_to_vit", optimizer=ours)
    attention = source.encoder.layer[0].attention.self
    expected = [theirs.state[part.weight]["exp_avg"] for part in (attention.query, attention.key, attention.value)]
    assert torch.equal(ours.state[model.blocks[0].attn.qkv.weight]["exp_avg"], torch.cat(expected))


class Reversible(nn.Module):
    def __init__(self, block):
        super().__init__()
        halves = {"Fm": ("norm1", "attn"), "Gm": ("norm2", "mlp")}
        self.inv_block = nn.ModuleDict(
            {half: nn.Sequential(OrderedDict((n, getattr(block, n)) for n in names)) for half, names in halves.items()}
        )


def reversible(model):
    model.blocks = nn.Sequential(*map(Reversible, model.blocks))
    return model


@pytest.mark.parametrize("prefix", ["", "encoder.", "module.encoder."])
def test_a_vit_into_reversible_blocks(prefix):
    model = reversible(vit(11))
    expt.load_weights(model, prefixed(prefix, vit(11, 1).state_dict()), rule_sets=["vit_to_reversible"], strict=True)
    assert_same(model, reversible(vit(11, 1)))


def test_rule_sets_follow_each_other():
    source, model = bert(2), reversible(vit(2))
    expt.load_weights(model, source.state_dict(), rule_sets=["bert_to_vit", "vit_to_reversible"])
    assert_same(model.blocks[1].inv_block.Gm.mlp.fc2, source.bert.encoder.layer[1].output.dense)

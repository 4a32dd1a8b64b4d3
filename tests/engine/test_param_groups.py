import re

import pytest
import torch
from torch import nn

import expt
from benchmarks.run_comparison import differences
from expt.engine import param_groups
from tests.harness import checkpoint
from tests.small import Interrupts, fit, mlp, sgd


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, 4))
        self.embed = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm((2, 4))) for _ in range(2))
        self.head = nn.Linear(4, 2)

    def no_weight_decay(self):
        return {"token"}


def by_name(groups, key, model=None):
    model = model or Transformer()
    split = groups.split(model, dict(model.named_parameters()), True)
    found = {parameter: group.get(key, "default") for group in split for parameter in group["params"]}
    return {name: found[parameter] for name, parameter in model.named_parameters()}


def test_only_matrices_decay():
    decayed = {name for name, decay in by_name(expt.ParamGroups(), "weight_decay").items() if decay != 0}
    assert decayed == {"embed.weight", "blocks.0.0.weight", "blocks.1.0.weight", "head.weight"}
    assert by_name(expt.ParamGroups(decay_norms_and_biases=True), "weight_decay")["head.bias"] == "default"


def test_layer_decay_and_rules_multiply():
    rules = {"first": {"match": "head.bias", "lr_scale": 3}, "second": {"match": "head", "lr_scale": 10}}
    scales = by_name(expt.ParamGroups(layer_decay=0.5, rules=rules), "lr_scale")
    names = (
        "token",
        "embed.bias",
        "blocks.0.0.weight",
        "blocks.0.1.weight",
        "blocks.1.0.bias",
        "head.weight",
        "head.bias",
    )
    assert [scales[name] for name in names] == [0.125, 0.125, 0.25, 0.25, 0.5, 10, 3]


def test_a_rule_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(expt.ConfigError, match=r"matches no parameter.*Did you mean head\?"):
        fit(tmp_path, Transformer(), groups=expt.ParamGroups(rules={"x": {"match": "haed", "lr_scale": 2}}))


def test_scales_last_through_the_schedule(tmp_path):
    groups = expt.ParamGroups(rules={"frozen": {"match": "0.*", "lr_scale": 0}})
    fit(tmp_path, groups=groups, optim=sgd(weight_decay=0.1), sched=expt.sched.Cosine(min_lr=0.01))
    saved = checkpoint(tmp_path)
    assert [torch.equal(saved["model"][k], v) for k, v in mlp().state_dict().items()] == [True, True, False, False]
    assert {(g["lr"], g["weight_decay"]) for g in saved["optimizer"]["param_groups"]} == {
        (0, 0.1),
        (0, 0),
        (0.01, 0.1),
        (0.01, 0),
    }


def wrapped():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(5, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    return nn.Sequential(nn.Sequential(backbone), nn.Linear(4, 4))


def test_a_backbone_of_ones_own_is_opened_on_request():
    def scales(**settings):
        return list(by_name(expt.ParamGroups(layer_decay=0.5, **settings), "lr_scale", wrapped()).values())[::2]

    assert (scales(), scales(backbones=["0.0"])) == ([0.5, 0.5, 0.5, 1], [0.125, 0.25, 0.5, 1])


def test_a_run_goes_on_with_its_stored_scales(tmp_path, monkeypatch):
    def attempt(name, stops):
        fit(tmp_path / name, wrapped(), groups=expt.ParamGroups(layer_decay=0.5), callbacks={"stop": Interrupts(stops)})

    attempt("unbroken", ())
    with pytest.raises(expt.Interrupted):
        attempt("resumed", (3,))
    monkeypatch.setattr(param_groups, "_LIBRARIES", ("torch",))
    attempt("resumed", ())
    attempt("new", ())
    # The weights and the records are the same. The optimizer holds its parameters in more groups.
    assert differences(tmp_path / "unbroken", tmp_path / "resumed") == ["best.pt: optimizer", "last.pt: optimizer"]
    assert "last.pt: model" in differences(tmp_path / "unbroken", tmp_path / "new")
    with pytest.raises(expt.Interrupted):
        attempt("finer", (3,))
    monkeypatch.undo()
    with pytest.raises(expt.ConfigError, match="were trained at different rates"):
        attempt("finer", ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size", "block"),
    [
        ("bert", {"hidden_size": 12, "num_hidden_layers": 3}, r"layer\.\d"),
        ("distilbert", {"dim": 12, "n_layers": 3}, r"layer\.\d"),
        ("gpt2", {"n_embd": 12, "n_layer": 3}, r"h\.\d"),
        ("vit", {"hidden_size": 12, "num_hidden_layers": 3}, r"layers?\.\d"),
        ("convnext", {"hidden_sizes": [4, 4], "depths": [1, 2], "num_stages": 2}, r"stages\.\d\.layers\.\d"),
    ],
)
def test_the_blocks_of_a_hugging_face_backbone_are_layers(kind, size, block):
    import transformers

    backbone = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **size))
    model = nn.ModuleDict({"wrapper": nn.ModuleDict({"backbone": backbone}), "head": nn.Linear(2, 2)})
    scales, of_blocks = by_name(expt.ParamGroups(layer_decay=0.5), "lr_scale", model), {}
    for name, scale in scales.items():
        if found := re.search(block, name):
            of_blocks.setdefault(found[0], set()).add(scale)
    [first], [second], [third] = of_blocks.values()
    assert next(iter(scales.values())) < first < second == third / 2 < third < scales["head.weight"] == 1

"""Which tensor of a file goes where in the model."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
from rich.console import Console
from torch import nn

import expt
from tests.ckpt.pretrained.nets import assert_same, net, prefixed, refusal

RAW, AVERAGED = net(1).state_dict(), net(2).state_dict()


def within(**parts):
    return nn.Sequential(OrderedDict(parts))


@pytest.mark.parametrize(
    "entry", ["model", "net", "network", "state_dict", "base_model", "model_ema", "ema", "student"]
)
def test_entries_are_unwrapped(entry):
    report = expt.load_weights(model := net(), {entry: RAW, "loss": torch.tensor(1.0)}, strict=True)
    assert_same(model, RAW)
    assert (report.entry, report.other_entries, report.share) == (entry, [], 1)


@pytest.mark.parametrize(
    ("content", "raw", "averaged"),
    [
        ({"model_ema": AVERAGED, "model": RAW}, "model", "model_ema"),
        ({"ema": {"model": AVERAGED, "updates": 3}, "net": {"state_dict": RAW}}, "net.state_dict", "ema.model"),
        ({"state_dict_ema": prefixed("module.", AVERAGED), "state_dict": RAW}, "state_dict", "state_dict_ema"),
        ({"state_dict": prefixed("ema.module.", AVERAGED) | prefixed("model.", RAW)}, "state_dict", "state_dict.ema"),
    ],
)
def test_of_several_entries_the_raw_is_taken_and_another_can_be_chosen(content, raw, averaged):
    report = expt.load_weights(model := net(), content, strict=True)
    assert_same(model, RAW)
    assert f"{raw} (ckpt.init.entry can choose {averaged})" in str(report)
    for entry in ("ema", averaged):
        report = expt.load_weights(model := net(), content, entry=entry, strict=True)
        assert report.entry == averaged
        assert_same(model, AVERAGED)
    assert averaged in refusal(net(), content, entry="teacher")


def test_an_entry_that_fits_beats_one_with_a_usual_name():
    assert expt.load_weights(net(), {"model": nn.Linear(2, 2).state_dict(), "teacher": RAW}).entry == "teacher"


def test_a_run_that_chose_its_best_by_the_average_gives_the_average():
    content = {"model": RAW, "ema": {"model": AVERAGED}, "config": {"ckpt": {"monitor": "val_ema/acc"}}}
    assert expt.load_weights(net(), content).entry == "ema.model"


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.", "net.", "module._orig_mod.model.module."])
def test_wrappers_are_removed(prefix):
    report = expt.load_weights(model := net(), prefixed(prefix, RAW), strict=True)
    assert_same(model, RAW)
    assert (report.wrappers, report.renamed) == ([prefix], {})


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "net.model."])
def test_a_wrappers_name_stays_within_a_key_and_where_it_is_the_models_own(prefix):
    def make(seed):
        return within(model=within(module=net(seed)), submodule=nn.Linear(4, 4), head=nn.Linear(4, 2))

    expt.load_weights(model := make(0), prefixed(prefix, make(1).state_dict()), strict=True)
    assert_same(model, make(1))


def test_a_wrapper_within_a_key_is_not_removed():
    content = {key.replace("body.", "body.module."): value for key, value in RAW.items()}
    assert "body.module.0.weight" in expt.load_weights(net(), content).unexpected


def test_a_compiled_or_parallel_model_is_loaded_through_its_wrapper():
    model = net()
    expt.load_weights(nn.DataParallel(torch.compile(model, backend="eager")), RAW, strict=True)
    assert_same(model, RAW)


def test_one_submodule_of_the_file_into_one_of_the_model():
    content = prefixed("module.encoder_q._orig_mod.", RAW) | prefixed("module.encoder_k.", AVERAGED)
    model = within(backbone=net(), neck=nn.Linear(4, 2))
    neck = copy.deepcopy(model.neck)
    report = expt.load_weights(model, content, submodule="encoder_q", into="backbone", strict=True)
    assert_same(model.backbone, RAW)
    assert_same(model.neck, neck)
    assert report.total_parameters - report.loaded_parameters == 10
    assert "Did you mean encoder_q?" in refusal(model, content, submodule="encoderq")
    assert "Did you mean backbone?" in refusal(model, content, into="backbon")
    assert "Did you mean ckpt.init.into=backbone?" in refusal(model, RAW)
    assert "Did you mean ckpt.init.submodule=encoder?" in refusal(net(), prefixed("encoder.", RAW))


def test_rules_apply_in_order():
    content = {key.replace("body.", "net.l").replace("weight", "kernel"): value for key, value in RAW.items()}
    rules = {
        "a": {"rename": "net", "to": "trunk"},
        "b": {"rename": "trunk.l*.*", "to": "body.*.*"},
        "c": {"rename": r"\.kernel$", "to": ".weight", "regex": True},
        "d": {"drop": "aux"},
        "off": None,
    }
    report = expt.load_weights(model := net(), content | {"aux.bias": torch.ones(1)}, rules=rules, strict=True)
    assert_same(model, RAW)
    assert (report.renamed["net.l2.kernel"], report.dropped) == ("body.2.weight", ["aux.bias"])
    report = expt.load_weights(net(), content, rules=(rules := dict(reversed(rules.items()))), accept="all")
    assert "trunk.l0.weight" in report.unexpected
    assert "ckpt.init.rules.d matches no key of" in refusal(net(), content, rules=rules, accept="lost_weights")


def test_a_pattern_names_whole_modules():
    layers = [nn.Linear(2, 2) for _ in range(12)]
    report = expt.load_weights(model := nn.Sequential(*layers), model.state_dict(), rules={"a": {"drop": 1}})
    assert report.dropped == ["1.weight", "1.bias"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"rename": "a"}, "must be {rename"),
        ({"drop": "a", "to": "b"}, "must be {rename"),
        ({"renam": "a", "to": "b"}, "Did you mean ckpt.init.rules.r.rename?"),
        ({"rename": "a", "to": "*"}, "more * than"),
        ({"rename": "(", "to": "b", "regex": True}, "not a valid rule"),
        ({"rename": "a", "to": r"\1", "regex": True}, "not a valid rule"),
        ({"rename": "body.0", "to": "body.2"}, "body.0.weight and body.2.weight both become body.2.weight"),
    ],
)
def test_bad_rules(rule, message):
    assert message in refusal(net(), RAW, rules={"r": rule})


def test_two_keys_that_differ_only_in_their_wrappers():
    assert "Two keys get one name" in refusal(net(), RAW | prefixed("module.", AVERAGED))


def test_a_head_of_another_size_is_reset():
    model, fresh = net(classes=9), net(classes=9)
    report = expt.load_weights(model, RAW)
    assert_same(model.body, net(1).body)
    assert_same(model.head, fresh.head)
    assert {key: each.action for key, each in report.mismatched.items()} == {
        "head.weight": "reset",
        "head.bias": "reset",
    }
    assert report.total_parameters - report.loaded_parameters == 6 * 9 + 9
    assert "head.weight: (4, 6) in the file, (9, 6) in the model; reset" in str(report)
    assert "of another size: head" in refusal(fresh, RAW, strict=True)
    assert expt.load_weights(fresh, RAW, strict=True, heads="head").missing == []


def test_heads_by_pattern_are_reset_whole_and_only_if_they_differ():
    def make(seed, inputs):
        return within(body=net(seed), out_a=nn.Linear(inputs, 3), out_b=nn.Linear(4, 3), last=nn.Linear(3, 3))

    source, model = make(1, 4), make(0, 5)
    assert "out_a.weight: (3, 4) in the file, (3, 5) in the model" in refusal(model, source.state_dict())
    assert "matches no parameter" in refusal(model, source.state_dict(), heads=["out_*", "fc"])
    assert list(expt.load_weights(model, source.state_dict(), heads=["out_*"]).mismatched) == [
        "out_a.weight",
        "out_a.bias",
    ]
    assert_same(model.out_a, make(0, 5).out_a)
    assert_same(model.out_b, source.out_b)


@pytest.mark.parametrize("channels", [1, 2, 4, 7])
def test_an_adapted_image_layer_answers_a_grey_picture_as_before(channels):
    model, grey = net(channels=channels), torch.rand(2, 1, 3, 3)
    assert "ckpt.init.input_layer" in refusal(model, RAW)
    assert expt.load_weights(model, RAW, input_layer="adapt", strict=True).mismatched["stem.weight"].action == "adapted"
    torch.testing.assert_close(
        model.eval()(grey.expand(-1, channels, -1, -1)), net(1).eval()(grey.expand(-1, 3, -1, -1))
    )


def test_an_adapted_point_network_ignores_its_new_features():
    source, model = (expt.models.PointNet(4, channels, input_transform=True).eval() for channels in (3, 6))
    expt.load_weights(model, source.state_dict(), input_layer="adapt")
    pos, colours = torch.rand(2, 2, 16, 3)
    torch.testing.assert_close(model(pos, colours), source(pos))


def test_a_reset_input_layer():
    expt.load_weights(model := net(channels=1), RAW, input_layer="reset")
    assert_same(model.stem, net(channels=1).stem)
    assert_same(model.body, net(1).body)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (net(1, width=5).state_dict(), "body.0.weight: (5, 5) in the file, (6, 6) in the model"),
        (RAW | {"stem.weight": torch.ones(6, 1, 5, 5)}, "stem.weight: (6, 1, 5, 5) in the file"),
        (nn.Linear(2, 2).state_dict(), "the file's keys: weight, bias"),
        (prefixed("head.", nn.Linear(6, 9).state_dict()), "Nothing in"),
        (RAW | {"head.bias": torch.full((4,), torch.nan)}, "head.bias holds a number that is not finite"),
        (RAW | {"head.bias": torch.ones(4, dtype=torch.int8)}, "is torch.int8"),
        (RAW | {"head.bias": torch.ones(4, device="meta")}, "not a plain tensor"),
    ],
)
def test_what_does_not_fit_leaves_the_model_untouched(content, message):
    assert message in refusal(net(), content, input_layer="adapt", freeze="stem")


def test_half_precision_weights_are_cast():
    expt.load_weights(model := net(), net(1).half().state_dict(), strict=True)
    assert_same(model, net(1).half().float())


def test_tied_weights_need_only_one_of_their_names():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    assert expt.load_weights(model, {"1.weight": torch.eye(3)}, strict=True).share == 1
    assert torch.equal(model[0].weight, torch.eye(3))
    assert "ties them" in refusal(model, {"0.weight": torch.ones(3, 3), "1.weight": torch.zeros(3, 3)})
    assert expt.load_weights(model, {"0.weight": torch.eye(3)}, freeze="1").frozen == ["1.weight"]


def test_extra_state_is_loaded_and_its_failure_undone():
    class Noted(nn.Linear):
        size = 0

        def get_extra_state(self):
            return {"size": self.size}

        def set_extra_state(self, state):
            self.size = state["size"]

    model, weights = Noted(2, 2), nn.Linear(2, 2).state_dict()
    before = copy.deepcopy(model)
    with pytest.raises(KeyError):
        expt.load_weights(model, weights | {"_extra_state": {}})
    assert_same(model, before)
    expt.load_weights(model, weights | {"_extra_state": {"size": 5}}, strict=True)
    assert model.size == 5


def test_strict_mode_and_the_report(capsys):
    def make(depth):
        return within(blocks=nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth))), head=nn.Linear(2, 3))

    weights = {key.replace("blocks", "layers"): value for key, value in make(12).state_dict().items()}
    del weights["layers.3.bias"]
    content = {"net": weights | {"odd\x1b[2J[red]": torch.ones(1)}, "epoch": 9, "best_acc1": 71.5}
    rules = {"r": {"rename": "layers", "to": "blocks"}}
    message = refusal(make(8), content, rules=rules, strict=True)
    assert "missing: blocks.3.bias\n  unexpected: blocks.{8-11} (8 tensors)" in message
    report = expt.load_weights(make(8), content, rules=rules, freeze="blocks.0")
    assert str(report).splitlines() == [
        "Loaded 55 of 57 parameters (96.4%) from the given dict",
        "  entry       net",
        "  epoch       9",
        "  metrics     best_acc1 71.5000",
        "  loaded      blocks.{0-2,4-7} (14 tensors)",
        "              blocks.3.weight",
        "              head (2 tensors)",
        "  renamed     layers -> blocks (15 tensors)",
        "  missing     blocks.3.bias",
        "  unexpected  blocks.{8-11} (8 tensors)",
        r"              odd\x1b[2J[red]",
        "  frozen      blocks.0 (2 tensors)",
    ]
    assert str(report) in capsys.readouterr().out
    Console(file=(screen := io.StringIO()), force_terminal=True, color_system="standard", no_color=False).print(report)
    assert "\x1b[33m  missing" in screen.getvalue()


def test_frozen_parts_keep_their_weights_and_statistics():
    expt.load_weights(model := net(), RAW, freeze=["stem", "body.[01]"])
    model = copy.deepcopy(model).train()
    model(torch.rand(4, 3, 3, 3)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    changed = {key.rpartition(".")[0] for key, value in model.state_dict().items() if not torch.equal(value, RAW[key])}
    assert changed == {"body.2", "head"}
    assert "Did you mean stem?" in refusal(net(), RAW, freeze="stm")


def test_frozen_layers_of_a_point_network_keep_their_statistics_on_the_fused_path():
    model = expt.models.PointNeXt(4, width=4, stages=1)
    before = copy.deepcopy(model.state_dict())
    expt.load_weights(model, before, freeze=["stem", "blocks", "pool.*s.0"])
    model.train()(torch.rand(3, 32, 3)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    changed = {key.rpartition(".")[0] for key, value in model.state_dict().items() if not value.equal(before[key])}
    assert {name for name in changed if not name.startswith("head")} == {"pool.linears.1", "pool.norms.1"}


def test_an_unknown_setting():
    assert "Did you mean strict?" in refusal(net(), RAW, strikt=True)

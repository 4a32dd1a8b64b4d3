"""A head's rows go to the classes of their names."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

import expt
from tests import small
from tests.ckpt.pretrained.nets import net, refusal
from tests.harness import checkpoint

PETS = ["cat", "dog", "guinea pig", "fish"]


def assert_rows(head, theirs, fresh, rows):
    for name in ("weight", "bias"):
        expected = [
            getattr(fresh, name)[at] if row is None else getattr(theirs, name)[row] for at, row in enumerate(rows)
        ]
        assert getattr(head, name).equal(torch.stack(expected))


@pytest.mark.parametrize(
    ("stored", "own", "rows"),
    [
        (PETS, PETS[::-1], [3, 2, 1, 0]),
        (PETS, ["dog", "ant", "Guinea_Pig", "cat"], [1, None, 2, 0]),
        (PETS, ["fish", "cat"], [3, 0]),
        (PETS, [*PETS, "ant"], [0, 1, 2, 3, None]),
        (PETS, list("wxyz"), [None] * 4),
        (PETS, range(4), [0, 1, 2, 3]),
        (PETS, None, [0, 1, 2, 3]),
        ([f"LABEL_{number}" for number in range(4)], PETS, [0, 1, 2, 3]),
        (list("0123"), range(3), [None] * 3),
        (list("0123"), list("0132"), [0, 1, 3, 2]),
        (list("2569"), list("1256"), [None, 0, 1, 2]),
        (["crane", "crane", "a", "b"], ["crane", "crane", "b", "a"], [0, 1, 3, 2]),
    ],
)
def test_each_class_gets_the_row_of_its_name(stored, own, rows):
    model, fresh, theirs = net(0, len(rows)), net(0, len(rows)), net(1)
    report = expt.load_weights(model, {"model": theirs.state_dict(), "class_names": stored}, class_names=own)
    assert_rows(model.head, theirs.head, fresh.head, rows)
    assert report.total_parameters - report.loaded_parameters == 7 * rows.count(None)


def test_a_models_folder_names_its_classes(tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    safetensors.torch.save_file(dict(net(1).state_dict()), tmp_path / "blob")
    (folder / "model.safetensors").symlink_to(tmp_path / "blob")
    (folder / "config.json").write_text(json.dumps({"id2label": dict(reversed(list(enumerate(PETS))))}))
    for source in (folder, folder / "model.safetensors"):
        expt.load_weights(model := net(), source, class_names=PETS[::-1], strict=True)
        assert_rows(model.head, net(1).head, None, [3, 2, 1, 0])
    assert "other classes: head" in refusal(net(), folder, class_names=["ant", *PETS[1:]], strict=True)
    expt.load_weights(model, folder, class_names=list("wxyz"), rules={"same": {"as_is": "head"}})
    assert_rows(model.head, net(1).head, None, [0, 1, 2, 3])


def test_all_heads_are_matched_wherever_they_stand_but_no_hidden_layer():
    def heads_first():
        return nn.ModuleDict({"head": nn.Linear(6, 4), "aux": nn.Conv1d(5, 4, 1), "body": nn.Linear(3, 6)})

    theirs, ours = heads_first(), heads_first()
    expt.load_weights(ours, {"model": theirs.state_dict(), "classes": PETS}, class_names=PETS[::-1])
    assert all(ours[name].weight.equal(theirs[name].weight.flip(0)) for name in ("head", "aux"))
    expt.load_weights(
        ours := net(0, width=4), {"net": net(1, width=4).state_dict(), "classes": PETS}, class_names=PETS[::-1]
    )
    assert ours.body[0].weight.equal(net(1, width=4).body[0].weight)
    assert_rows(ours.head, net(1, width=4).head, None, [3, 2, 1, 0])


def test_one_logit_for_two_classes_changes_its_sign_with_their_order():
    content = {"model": net(1, 1).state_dict(), "class_to_idx": {"yes": 1, "no": 0}}
    expt.load_weights(model := net(0, 1), content, class_names=["yes", "no"])
    assert model.head.weight.equal(-net(1, 1).head.weight)


def test_the_optimizers_state_moves_with_the_rows():
    theirs, ours = nn.Linear(3, 4), nn.Linear(3, 4)
    old, new = (torch.optim.AdamW(each.parameters()) for each in (theirs, ours))
    theirs(torch.randn(5, 3)).square().sum().backward()
    old.step()
    content = {"model": theirs.state_dict(), "optimizer": old.state_dict(), "class_names": PETS}
    expt.load_weights(ours, content, class_names=PETS[::-1], optimizer=new)
    assert new.state[ours.weight]["exp_avg"].equal(old.state[theirs.weight]["exp_avg"].flip(0))


@pytest.mark.parametrize("own", [PETS[::-1], ["dog", "cat", "ant"]])
def test_a_run_takes_the_rows_of_another_and_keeps_a_frozen_head(tmp_path, own):
    def fit(folder, names, **settings):
        torch.manual_seed(len(folder))
        model, rows = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, len(names))), [(torch.randn(3), 1)] * 4
        small.fit(tmp_path / folder, model, expt.Splits(rows, rows, class_names=names), **settings)
        return model

    fit("a", PETS)
    stored = checkpoint(tmp_path / "a", "best.pt")["model"]["1.weight"]
    ckpt = expt.Checkpoints(init=expt.InitialWeights(tmp_path / "a", freeze=1), save_frozen=False)
    for _ in range(2):  # the second finds the run finished
        assert fit("other", own, ckpt=ckpt)[1].weight[0].equal(stored[PETS.index(own[0])])


def test_an_export_names_its_classes(tmp_path):
    notes = {"class_names": json.dumps(PETS)}
    safetensors.torch.save_file(dict(net(1).state_dict()), path := tmp_path / "a.safetensors", notes)
    expt.load_weights(model := net(), path, class_names=PETS[::-1])
    assert_rows(model.head, net(1).head, None, [3, 2, 1, 0])

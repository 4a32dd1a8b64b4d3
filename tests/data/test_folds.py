"""Cross-validation."""

import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import expt
from expt.data import split_fold
from expt.data.splits import files_of
from expt.datasets.splitting import stratified_holdout
from tests.datasets import benchmarks, copies
from tests.harness import result
from tests.surveys import tiles


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=6, max_size=60), st.integers(2, 5))
def test_each_sample_is_held_out_once_with_its_class_in_proportion_or_with_its_whole_group(samples, folds):
    labels, groups = np.array(samples).T
    for by in [None, groups] if len(set(groups)) >= folds else [None]:
        splits = [split_fold(labels, folds, fold, by) for fold in range(folds)]
        assert sorted(index for _, val in splits for index in val) == list(range(len(labels)))
        assert all(val and sorted(train + val) == list(range(len(labels))) for train, val in splits)
        if by is None:
            counts = np.array([np.bincount(labels[val], minlength=4) for _, val in splits])
            assert max(*np.ptp(counts, axis=0), np.ptp(counts.sum(1))) <= 1
        else:
            assert not any(set(groups[train]) & set(groups[val]) for train, val in splits)


def test_groups_are_spread_by_their_classes():
    subjects = np.repeat(np.arange(12), 5)
    labels = np.where(subjects % 4 == 0, "ill", "well")
    assert [sorted(labels[split_fold(labels, 3, k, subjects)[1]]) for k in range(3)] == [
        ["ill"] * 5 + ["well"] * 15
    ] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((9, 5, 5), "numbered from 0 to 4"),
        ((9, 1, 0), "data.folds must be an integer >= 2"),
        ((3, 5, 0), r"3 sample.s. cannot fill 5 folds"),
        ((9, 3, 0, [1, 2] * 4 + [1]), r"2 group.s. cannot fill"),
        ((9, 3, 0, [1, 2]), "9 labels, but 2 groups"),
    ],
)
def test_what_cannot_be_folded_is_refused(arguments, message):
    with pytest.raises(expt.ExptError, match=message):
        split_fold(*arguments)


def subjects(root):
    for number in range(40):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / f"s{number // 4}_take{number}.xyz", np.random.RandomState(number).rand(8, 3))
    return str(root)


@pytest.mark.parametrize("group_by", [None, "prefix", r"(s\d+)_"])
def test_a_folder_keeps_its_test_split_and_shares_out_the_rest(tmp_path, group_by):
    def files(**folding):
        data = expt.data.CloudFolder(subjects(tmp_path), num_points=8, **folding)
        return {split: set(files_of(dataset)) for split, dataset in data.datasets.items()}

    usual, folds = files(group_by=group_by), [files(folds=3, fold=fold, group_by=group_by) for fold in range(3)]
    assert all(each["test"] == usual["test"] for each in folds)
    assert sorted(file for each in folds for file in each["val"]) == sorted(usual["train"] | usual["val"])
    for each in (usual, *folds) if group_by else ():
        groups = [{file[2:].partition("_")[0] for file in each[split]} for split in ("train", "val", "test")]
        assert sum(map(len, groups)) == len(set().union(*groups)) == 10
    with pytest.raises(expt.DataError, match="finds no group in a/"):
        files(folds=3, fold=0, group_by="patient")


@pytest.mark.parametrize("fraction", [0.1, 0.3, 0.75])
@pytest.mark.parametrize("are_mixed", [False, True])
def test_whole_groups_give_each_class_its_fraction(fraction, are_mixed):
    groups = np.repeat(np.arange(60), 6)
    labels = (np.arange(360) if are_mixed else groups) % 3
    held = stratified_holdout(labels, fraction, groups)
    assert not set(groups[held]) & set(groups[~held])
    assert np.bincount(labels[held]).tolist() == [round(120 * fraction)] * 3


def test_group_by_holds_for_drawn_rooms_and_for_given_folders(tmp_path):
    rooms = expt.data.S3DIS(str(benchmarks.s3dis(tmp_path / "rooms", prepared=True)), group_by="Area_.")
    train, val = ({file[:6] for file in files_of(rooms.datasets[split])} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (4, 1, set())
    for split in ("train", "val"):
        subjects(tmp_path / "given" / split)
    data = expt.data.CloudFolder(str(tmp_path / "given"), num_points=8, group_by="prefix")
    assert "40 held-out sample(s), such as val/a/s0_take0.xyz, are of a group" in data.postponed["trained_on"]


@pytest.mark.parametrize("name", ["GeneratedShapes", "ModelNet", "Survey", "S3DIS", "ScanNet", "ShapeNetPart"])
def test_the_built_in_data_sets(tmp_path, name):
    arguments = {"path": str(tmp_path / "files")}
    if name == "GeneratedShapes":
        arguments = {"train_size": 9, "val_size": 4, "test_size": 3, "num_points": 4}
    elif name == "ModelNet":
        copies.hdf5(tmp_path)
        arguments = {"root": str(tmp_path), "download": False, "num_points": 4}
    else:
        (tiles.survey if name == "Survey" else benchmarks.WRITERS[name])(tmp_path / "files")

    def samples(**folding):
        datasets = getattr(expt.data, name)(**arguments, **folding).datasets.items()
        return {s: set(files_of(d) or (d[i]["pos"].tobytes() for i in range(len(d)))) for s, d in datasets}

    usual, (first, second) = samples(), (samples(folds=2, fold=fold) for fold in range(2))
    assert (first["train"], first["val"]) == (second["val"], second["train"])
    assert not first["train"] & first["val"]
    assert set().union(*first.values()) == set().union(*usual.values())
    assert first.get("test") == second.get("test") == usual.get("test", first.get("test"))


def test_a_sweep_over_folds_is_one_row_with_its_spread(project):
    small = "data.train_size=24", "data.val_size=8", "data.test_size=8", "data.num_points=8", "engine.epochs=1"
    assert "#1 data.fold=1 " in project.run("-m", *small, "data.folds=3", "data.fold=range(3)").out
    shown = project.run("compare", "--over", "data.fold", "--format", "json")
    [row], losses = json.loads(shown.out), [result(run)["metrics"]["val/loss"] for run in project.runs()]
    assert row["metrics"]["val/loss"] == pytest.approx({"mean": np.mean(losses), "std": np.std(losses, ddof=1), "n": 3})
    assert (sorted(run["data.fold"] for run in row["runs"]), shown.err) == ([0, 1, 2], "")
    assert "Did you mean data.fold?" in project.refuse("compare", "--over", "data.flod")
    assert "go together" in project.refuse(*small, "data.folds=3")
    assert "expt.data.split_fold" in project.refuse("experiment=mine", "data.folds=3", "data.fold=0")

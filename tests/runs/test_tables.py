"""Stored runs for a paper and for a notebook."""

import io
import json
import subprocess
import sys

import pytest

import expt
from expt._base.terminal import latex, read_csv, write_csv
from tests.harness import result, rows


def test_stored_evaluations_and_classes_are_columns(project):
    for seed in (0, 1):
        project.run("experiment=mine", f"seed={seed}")
    assert "Run `expt evaluate`" in project.refuse("compare", "--per-class")
    smaller = [
        json.loads(project.run("evaluate", run, "data.test.size=7", "--format", "json").out) for run in project.runs()
    ]
    [row] = json.loads(project.run("compare", "--format", "json").out)
    mean = sum(each["metrics"]["test/acc"] for each in smaller) / 2
    assert row["metrics"]["test/acc (evaluate data.test.size=7)"] | {"std": 0} == {"mean": mean, "std": 0, "n": 2}
    header = project.run("compare", "--per-class", "--format", "markdown").out.splitlines()[0]
    names = [cell.strip().removesuffix(" (evaluate data.test.size=7)") for cell in header.split("|")[5:-2]]
    assert names == ["val/acc", "test/acc", "val/acc", "test/acc", *(f"test/recall/{each}" for each in range(4))]
    table = project.run("compare", "--format", "latex", "--metric", "val/mean_class_acc").out.splitlines()
    assert [" ".join(line.split()) for line in table[:3]] == [
        r"\begin{tabular}{rr}",
        r"\toprule",
        r"n & val/mean\_class\_acc \\",
    ]
    assert r" $\pm$ " in table[4]


def test_last_checkpoints_share_a_column_though_one_is_also_the_best(project):
    scores = {}
    for override in ("optim.lr=0.05", "engine.eval_every_epochs=3"):  # best early on, and scored only at its end
        project.run("experiment=mine", override)
        last = project.run("evaluate", project.latest / "checkpoints" / "last.pt", "--format", "json")
        scores[result(project.latest)["best_step"]] = json.loads(last.out)["metrics"]["test/acc"]
    assert min(scores) < max(scores) == 18
    runs = expt.load_runs(project.folder)
    assert {run["best_step"]: run["test/acc (evaluate step=18)"] for run in runs} == scores
    assert [run["best_step"] for run in runs if "test/acc (evaluate)" in run] == [18]


def test_latex_keeps_text_as_text():
    line = latex(["a"], [[r"[x] \input{f} 5% a_b & #1 $ ~ ^ <--"]], 1).splitlines()[4]
    assert line == (
        r"{[}x{]} \textbackslash{}input\{f\} 5\% a\_b \& \#1 \$ \textasciitilde{} \textasciicircum{} \textless{}-{}- \\"
    )


def test_the_guard_against_formulas_is_not_read_back():
    names = ["=below", "'=quoted", "-1", "'-1", "+ve", " @x", "'tis", "plain"]
    write_csv(["-class"], ([name] for name in names), text := io.StringIO())
    assert text.getvalue().splitlines()[:3] == ['"\'-class"', '"\'=below"', "\"''=quoted\""]
    assert read_csv(text.getvalue()) == [{"-class": name} for name in names]


def test_runs_and_their_history_as_dicts(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    assert expt.load_runs() == []
    project.run("experiment=mine", "optim.lr=0.5", "seed=null")
    project.run("experiment=mine", FAULT="train:3:raise", expect=1)
    failed, finished = sorted(expt.load_runs(), key=lambda run: run["status"])
    record = result(folder := project.folder / finished["folder"])
    expected = {"optim.lr": 0.5, "model": "mine", "model.width": 16, "seed": record["seed"], "id": record["id"]}
    assert finished.items() >= (expected | record["metrics"]).items()
    assert (failed["status"], "val/acc" in failed) == ("failed", False)
    assert expt.load_history(finished) == expt.load_history(folder) == rows(folder)
    assert expt.load_runs(folder) == [finished | {"folder": str(folder)}]
    with pytest.raises(expt.ConfigError, match="holds no run"):
        expt.load_history("outputs")
    code = "import expt, sys; expt.load_runs(); sys.exit(bool({'torch', 'pandas'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)

"""Runs of other code, data or weights, and earlier versions, in `compare`, `load_runs`, `diff` and `clean`."""

import csv
import json
import re
import shutil

import pytest
import torch

import expt
from expt._base.masking import MASK, hidden_in_source
from tests.harness import result

RUN = "experiment=mine", "engine.epochs=1"
SIGMOID = "from torch.nn import Sigmoid as activation\n"


def rows_of(project, *arguments):
    return json.loads(project.run("compare", "--format", "json", *arguments).out)


def seeds_of(rows):
    return sorted([run["seed"] for run in row["runs"]] for row in rows)


def test_earlier_versions_are_shown_on_request_and_never_averaged_with_other_code(project, monkeypatch):
    for seed in (0, 1):
        project.run(*RUN, f"seed={seed}")
        with (project.folder / "activations.py").open("a") as file:
            file.write("# a comment\n")
    (project.folder / "activations.py").write_text(SIGMOID)
    project.run(*RUN, "seed=1")
    assert (seeds_of(rows_of(project)), "--versions" in project.run("compare").err) == ([[0], [1]], True)
    new, old = sorted(rows_of(project, "--versions"), key=lambda row: row["n"])
    assert (old["version"], new["version"]) == (["current", "previous/1"], ["current"])
    assert old["settings"]["code (content)"] != new["settings"]["code (content)"]
    version = project.latest / "previous" / "1"
    assert old["runs"][1]["metrics"]["val/loss"] == result(version)["metrics"]["val/loss"]
    table = list(csv.DictReader(project.run("compare", version, project.latest, "--format", "csv").out.splitlines()))
    assert {row["run"] for row in table} == {project.latest.name, f"{project.latest.name}/previous/1"}

    monkeypatch.chdir(project.folder)
    runs = sorted(expt.load_runs(versions=True), key=lambda run: (run["seed"], run["version"]))
    assert (len(expt.load_runs()), [run["version"] for run in runs]) == (2, ["current", "current", "previous/1"])
    assert runs[0]["code (content)"] == runs[2]["code (content)"] != runs[1]["code (content)"]

    shutil.rmtree(version / "checkpoints")
    shown = project.run("clean", "--delete").out
    assert ("it is a result" in shown, version.exists()) == (True, True)
    assert f"+{SIGMOID}" in project.run("diff", project.latest).out
    project.run("clean", version, "--only", "displaced", "--delete")
    assert (version.exists(), result(project.latest)["status"]) == (False, "finished")


def test_no_setting_is_averaged_over_other_code(project):
    for rate in (0.1, 0.2):
        project.run(*RUN, f"optim.lr={rate}")
        (project.folder / "activations.py").write_text(SIGMOID)
    assert [row["n"] for row in rows_of(project, "--over", "optim.lr")] == [1, 1]
    assert "code (content)" in project.run("compare").out


def test_runs_from_other_versions_of_a_stage_are_not_averaged(project):
    (project.folder / "stage.py").write_text("import expt\nclass Note(expt.Callback):\n    gain = 1\n")
    stage = "ckpt.init.run={experiment:mine,engine.epochs:1,name:stage,callbacks.note._target_:stage.Note}"
    for seed in range(3):
        if seed == 2:
            (project.folder / "stage.py").write_text("import expt\nclass Note(expt.Callback):\n    gain = 2\n")
        project.run(*RUN, stage, "name=tuned", f"seed={seed}")
    rows = rows_of(project, "--where", "name=tuned")
    assert (seeds_of(rows), "ckpt.init.path (content)" in rows[0]["settings"]) == ([[0, 1], [2]], True)
    first, second = (row["runs"][0]["folder"] for row in sorted(rows, key=lambda row: -row["n"]))
    assert re.search(r"(?s)Weights:.*previous/1.*\+    gain = 2", project.run("diff", first, second).out)


def test_what_was_accepted_is_shown_in_every_format(project):
    project.run(*RUN, "accept=[trained_on]")
    for form in ("table", "markdown", "latex", "csv", "json"):
        assert "trained_on" in project.run("compare", "--format", form).out.replace("\\", "")
    assert expt.load_runs(project.latest)[0]["accepted"] == ["trained_on"]


def test_a_change_that_was_declared_harmless_is_shown(project):
    project.run(*RUN)
    (project.folder / "activations.py").write_text(SIGMOID)
    project.run(*RUN, "ckpt.resume=always")
    assert (
        rows_of(project)[0]["harmless"]
        == expt.load_runs(project.latest)[0]["harmless"]
        == ["at step 6: activations.py"]
    )


def test_a_scripts_seeds_share_a_row_unless_its_objects_differ(project):
    class Rows(torch.utils.data.TensorDataset):
        pass

    class Scaled(Rows):
        def __getitem__(self, index):
            return self.tensors[0][index] * 2, self.tensors[1][index]

    def fit(seed, activation=torch.nn.ReLU, kind=Rows, frozen=1.0):
        torch.manual_seed(seed)
        data = expt.Splits(
            *torch.utils.data.random_split(kind(torch.randn(8, 2), torch.arange(8) % 2), [6, 2]), num_classes=2
        )
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), activation())
        model[0].bias.requires_grad_(False).fill_(frozen)
        expt.Engine(model, data, epochs=1, seed=seed, folder=project.folder / "outputs" / str(seed)).fit()

    fit(0), fit(1), fit(2, activation=torch.nn.Tanh), fit(3, kind=Scaled), fit(4, frozen=2.0)
    assert seeds_of(rows_of(project)) == [[0, 1], [2], [3], [4]]
    assert "Code:\n  the model differs" in project.run("diff", "outputs/0", "outputs/2").out
    assert "Weights:\n  the frozen weights differ" in project.run("diff", "outputs/0", "outputs/4").out


def test_diff_shows_settings_and_lines_but_no_secret_or_control_code(project):
    project.run(*RUN)
    first = project.latest
    (project.folder / "activations.py").write_text(SIGMOID + 'API_KEY = "a1b2c3d4e5"\nRED = "\x1b[31m"\n')
    project.run(*RUN, "optim.lr=0.5", "seed=3")
    shown = project.run("diff", first, project.latest).out
    for line in (r"optim.lr: [\d.]+ -> 0.5", "seed: 0 -> 3", "--- a/activations.py", r"\+RED = .\\x1b\[31m."):
        assert re.search(f"^  {line}$", shown, re.MULTILINE)
    assert (f'+API_KEY = "{MASK}"' in shown, "a1b2" in shown, "mine.py" in shown) == (True, False, False)
    assert "do not differ" in project.run("diff", first, first).out
    (record := result(first))["sources"]["activations.py"] = "lost"
    (first / "result.json").write_text(json.dumps(record))
    assert f"activations.py differs, but outputs/{first.name} has no" in project.run("diff", first, project.latest).out
    assert "outputs holds no run" in project.refuse("diff", first, "outputs")
    assert "has no earlier version" in project.refuse("diff", first)
    (first / "config.yaml").write_text("a: [")
    assert "config.yaml cannot be read" in project.refuse("diff", first, project.latest)


@pytest.mark.parametrize(
    "code",
    [
        'password: str = "SECRET"',
        "os.environ['HF_TOKEN'] = 'SECRET'",
        'os.environ.get("WANDB_API_KEY", "SECRET")',
        'HEADERS = {"Authorization": "Bearer SECRET"}',
        'API_KEY = (\n    "SECRET"\n)',
        'login("hf_SECRETSECRET")',
    ],
)
def test_a_secret_in_source_is_hidden(code):
    source = code.replace("SECRET", "x7Kp2mQ9") + '\npad_token = "<pad>"\n'
    assert ("x7Kp" in (shown := hidden_in_source(source, source)), '"<pad>"' in shown) == (False, True)

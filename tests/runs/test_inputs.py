"""The manifest: which files are a run's inputs, and the one rule for a run whose inputs have changed."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from expt.runs import recording
from expt.runs.identity import RunSpec, named_paths
from expt.runs.inputs import read_manifest
from expt.runs.recording import Recorder
from expt.runs.watching import Watch
from tests.harness import result, slow
from tests.project.tables import write

RUN = "experiment=tables"


@pytest.fixture
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    # Libraries that earlier tests have imported would make more kinds of file count.
    monkeypatch.setattr(recording, "_UNSEEN_WITH", {})
    monkeypatch.setattr(recording, "_SPAWNERS", ())
    for name in ("d/a/1.txt", "d/a/2.txt", "d/b/1.txt", "d/images/1.png", "d/README.md", "other.txt", "cache/x.txt"):
        put(name, name)
    return folder


def put(name, text="new"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def recorded(work, texts=(), **config):
    """The manifest of a run that does `work`, as it is stored."""
    time.sleep(0.02)  # a file's time may lag behind the clock
    (run := Path("outputs/run").absolute()).mkdir(parents=True, exist_ok=True)
    with (watch := Watch(Path.cwd())).on():
        time.sleep(0.02)
        work()
    recorder = Recorder(None, RunSpec({}, places=named_paths(config)), run, watch.began)
    recorder.record(watch.take(), texts, seconds=60)
    recorder.manifest.write(run)
    return read_manifest(run)


def read_a():
    return [file.read_text() for file in Path("d/a").iterdir()]


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda: put("d/a/1.txt", "d/a/9.txt"), ["d/a/1.txt"]),
        (lambda: put("d/a/3.txt"), ["d/a/3.txt (new)"]),
        (lambda: put("d/a/more/1.txt"), ["d/a/more/1.txt (new)"]),
        (lambda: Path("d/a/2.txt").unlink(), ["d/a/2.txt (gone)"]),
        (lambda: put("d/images/1.png"), ["d/images/1.png"]),  # compiled code may have read it
        (lambda: put("d/a/1.txt", "d/a/1.txt"), []),
        (lambda: shutil.copytree(shutil.move("d", "e"), "d", copy_function=shutil.copy), []),
        (lambda: [put(name) for name in ("d/b/1.txt", "d/c/1.txt", "d/README.md", "d/a/x.pdf", "other.txt")], []),
        (lambda: shutil.rmtree("d"), []),  # as on a login node
    ],
)
def test_what_counts_as_a_change(here, change, names):
    manifest = recorded(read_a, data={"root": "d"})
    change()
    assert manifest.changes() == names


def test_an_edit_that_keeps_size_and_time_is_seen(here):
    manifest, status = recorded(read_a), Path("d/a/1.txt").stat()
    put("d/a/1.txt", "d/a/9.txt")
    os.utime("d/a/1.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert manifest.changes() == ["d/a/1.txt"]


def test_a_file_that_changes_after_it_was_read_is_not_hashed_as_the_one_that_was_read(here):
    def work():
        read_a()
        assert os.system("echo other > d/a/1.txt") == 0

    assert recorded(work).changes() == ["d/a/1.txt"]


def test_where_content_was_not_hashed_a_changed_time_counts(here, monkeypatch):
    put("d/a/2.txt", "a longer text")
    monkeypatch.setattr(recording, "_HASHED_BYTES", 5000)
    manifest = recorded(read_a)
    Path("d/a/2.txt").chmod(0o600)
    assert manifest.changes() == []
    for name in ("d/a/1.txt", "d/a/2.txt"):
        os.utime(name, (1, 1))
    assert manifest.changes() == ["d/a/2.txt"]


def test_what_a_run_writes_and_what_lies_in_caches_is_no_input(here):
    put("samples/other-run.png")
    np.zeros(4).tofile("counts.bin")
    np.zeros(4).tofile("tokens.bin")

    def work():
        put("notes.txt", Path("other.txt").read_text() + Path("cache/x.txt").read_text())
        put("other.txt")
        torch.save(1, "d/cache.pt")
        torch.save(torch.load("d/cache.pt"), "samples/mine.pt")
        np.memmap("counts.bin")[0] += np.memmap("tokens.bin")[0] + 1
        Path(torch.__file__).with_name("version.py").read_text()

    manifest = recorded(work, data={"cache_dir": "cache"}, task={"out_dir": "samples"})
    assert [manifest.short(path) for path, _ in manifest.files()] == ["tokens.bin"]


@pytest.mark.parametrize(
    "named",
    [
        {"texts": ["t/w.safetensors"]},
        {"texts": ["t/", ".safetensors"]},
        {"task": {"teacher": "t/w.safetensors"}},
        {"model": {"path": "t"}},
        {"data": {"root": "t", "cache_dir": "t"}},
    ],
)
def test_a_file_that_compiled_code_reads_counts_where_it_is_named(here, named):
    Path("t").mkdir()
    safetensors.torch.save_file({"w": torch.ones(1)}, "t/w.safetensors")
    manifest = recorded(lambda: safetensors.torch.load_file("t/w.safetensors"), **named)
    safetensors.torch.save_file({"w": torch.zeros(1)}, "t/w.safetensors")
    assert manifest.changes() == ["t/w.safetensors"]


def test_data_that_the_config_names_counts_below_a_folder_of_caches(here, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(here / "d"))
    manifest = recorded(read_a, data={"root": "d/a"})
    put("d/a/1.txt")
    assert manifest.changes() == ["d/a/1.txt"]


def test_a_corpus_that_no_key_names_gains_a_text_and_loses_a_folder(here):
    put("corpus/1.md")
    put("corpus/more/2.md")
    manifest = recorded(lambda: [file.read_text() for file in Path("corpus").rglob("*.md")])
    put("corpus/3.md")
    shutil.rmtree("corpus/more")
    assert manifest.changes() == ["corpus/3.md (new)", "corpus/more/2.md (gone)"]


def test_a_word_that_happens_to_name_a_folder_is_no_path(here):
    assert not any(recorded(list, task={"mode": "d"}).files())


def test_the_commit_that_a_branch_on_the_hub_stands_for_is_an_input(here, tmp_path):
    import huggingface_hub

    repository = tmp_path / ".cache/models--lab--net"
    put(repository / "refs/main", "a" * 40)
    put(repository / "snapshots" / ("a" * 40) / "config.json", "{}")
    options = {"cache_dir": repository.parent, "local_files_only": True}
    manifest = recorded(lambda: Path(huggingface_hub.hf_hub_download("lab/net", "config.json", **options)).read_text())
    assert len(list(manifest.files())) == 1
    put(repository / "refs/main", "b" * 40)
    assert manifest.changes() == [f"{repository}/refs/main"]


def test_two_runs_differ_only_in_what_both_would_have_read(here):
    first, other_part = recorded(read_a), recorded(Path("d/b/1.txt").read_text)
    assert first.differences(other_part) == []
    put("d/a/1.txt")
    put("d/a/3.txt")
    assert first.differences(recorded(read_a)) == ["d/a/1.txt differs", "d/a/3.txt is only in the second"]


BY_INDEX = """
import importlib, expt, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        *x, label = map(float, open(f"a/train/{index}.txt").read().split())
        return torch.tensor(x) * importlib.import_module("ga" + "in").GAIN if index else torch.tensor(x), int(label)

def load(root):
    return expt.Splits(Rows(), [(torch.ones(2), 0)], num_classes=2)
"""


@pytest.mark.parametrize("place", ["engine.workers=2", slow("dist.nproc=2")])
def test_files_and_code_that_only_another_process_uses_count(project, place):
    write(project.folder / "a")
    put(project.folder / "by_index.py", BY_INDEX)
    put(project.folder / "gain.py", "GAIN = 1")
    project.run(RUN, place, "data._target_=by_index.load", "data.root=null")
    assert len(json.loads((project.latest / "inputs.json").read_text())["folders"]["a/train"]["files"]) == 8
    assert "gain.py" in result(project.latest)["imported"]


@pytest.mark.parametrize(
    ("name", "reading"),
    [("gain.py", "exec(open('gain.py').read())"), ("gain.txt", "pkgutil.get_data('odd', 'gain.txt')")],
)
def test_a_file_that_is_read_in_an_unusual_way_counts(project, name, reading):
    write(project.folder / "a")
    put(
        project.folder / "odd.py",
        f"import pkgutil, tables\ndef load(root):\n    {reading}\n    return tables.load(root)",
    )
    for gain in (1, 2):
        put(project.folder / name, f"gain = {gain}")
        job = project.run(RUN, "data._target_=odd.load")
    assert f"{name}. Training again" in job.err


def test_one_rule_for_a_run_and_a_sweep(project):
    write(project.folder / "a")
    project.run("-m", RUN, "seed=0,1")
    first = [result(run)["metrics"] for run in project.runs()]
    write(project.folder / "a", shift=5, splits=["train"])
    assert "a/train/0.txt, a/train/1.txt, a/train/2.txt, a/train/3.txt and 4 more. Training" in project.run(RUN).err
    assert "1 finished run trains again" in project.run("-m", RUN, "seed=0,1").err
    assert [result(run / "previous/1")["metrics"] for run in project.runs()] == first
    assert not any(result(run)["metrics"] in first for run in project.runs())
    write(project.folder / "a")
    assert "Finished after" not in project.run("-m", RUN, "seed=0,1").out
    assert [result(run)["metrics"] for run in project.runs()] == first


def test_an_unfinished_run_stops_at_a_changed_file_but_not_in_a_fresh_clone(project):
    write(project.folder / "a")
    command = RUN, "model=mine", "engine.epochs=4"
    project.run(*command, FAULT="train:5:raise", expect=1)
    project.folder = shutil.copytree(project.folder, project.folder.with_name("clone"), True, copy_function=shutil.copy)
    put(project.folder / "a/val/8.txt", "0 0 0")
    assert "last started: a/val/8.txt (new)." in project.refuse(*command)
    (project.folder / "a/val/8.txt").unlink()
    assert "Resuming from step 4" in project.run(*command).out


def test_a_change_that_was_declared_harmless_is_recorded_and_stays_so(project):
    write(project.folder / "a")
    project.run(RUN)
    put(project.folder / "a/train/0.txt", "0.0 0 0")
    assert "already finished" in project.run(RUN, "ckpt.resume=always").out
    assert result(project.latest)["harmless"] == ["at step 4: a/train/0.txt"]
    assert "already finished" in project.run(RUN).out
    (project.latest / "inputs.json").unlink()
    assert "inputs.json (gone). Training again" in project.run(RUN).err


def test_continuing_lists_changed_code_and_files(project):
    write(project.folder / "a")
    project.run(RUN)
    put(project.folder / "a/train/0.txt", "1 0 0")
    put(project.folder / "tables.py", (project.folder / "tables.py").read_text() + "edited = True")
    shown = project.run(RUN, "engine.epochs=3", f"ckpt.resume={project.latest}").out
    assert "code: tables.py\n  files: a/train/0.txt\n" in shown


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_run_trains_again_when_the_data_of_its_stage_has_changed(project, sweep):
    write(project.folder / "a")
    write(project.folder / "b", shift=1)
    command = *sweep, RUN, "ckpt.init.run={experiment:tables,data.root:b}"
    project.run(*command)
    write(project.folder / "b", shift=2)
    assert project.run(*command).out.count("Finished after") == 2
    write(project.folder / "b", shift=1)
    assert "Finished after" not in project.run(*command).out

import errno
import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import expt
from benchmarks.run_comparison import as_bits, differences
from expt.ckpt.files import read_checkpoint, read_file, write_checkpoint
from expt.ckpt.sharded import DamagedCheckpoint
from expt.ckpt.store import CheckpointStore
from expt.upgrades import FORMAT
from tests.harness import checkpoint, result
from tests.promises.stored_release import HERE
from tests.small import fit, sgd


def steps_by_name(folder):
    return {path.name: checkpoint(folder, path.name)["step"] for path in (folder / "checkpoints").iterdir()}


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("milestones", [2, [2, 4]])
def test_retention(tmp_path, monkeypatch, hard_links, milestones):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "no hard links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    saving = expt.Checkpoints("val/loss", every_steps=4, every_epochs=None, keep=3, milestone_epochs=milestones)
    fit(tmp_path, optim=sgd(0.01, maximize=True), epochs=5, ckpt=saving)
    kept = {f"step-{step:08d}.pt": step for step in (20, 24, 25)}
    assert steps_by_name(tmp_path) == kept | {"last.pt": 25, "best.pt": 5, "epoch-0002.pt": 10, "epoch-0004.pt": 20}


class Writing:
    def __init__(self, paths):
        self.paths = paths

    def on_start(self, run):
        for path in self.paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("mine")


def test_a_users_files_among_the_checkpoints_stay(tmp_path):
    own = [tmp_path / "checkpoints" / "step-1.pt", tmp_path / "checkpoints" / "shards" / "notes" / "a.txt"]
    fit(tmp_path, callbacks={"write": Writing(own)}, ckpt=expt.Checkpoints(every_steps=1, keep=1, sharded=True))
    assert [path.read_text() for path in own] == ["mine", "mine"]


def test_saving_by_minutes(tmp_path):
    fit(tmp_path, epochs=1, ckpt=expt.Checkpoints(every_minutes=1e-9, keep=9))
    assert set(steps_by_name(tmp_path).values()) == {1, 2, 3, 4, 5}


def test_a_save_overlaps_training_and_holds_the_state_of_its_moment(tmp_path):
    store, gate, weights = CheckpointStore(tmp_path / "checkpoints", keep=2), threading.Event(), torch.zeros(3)
    store.save({"step": 1, "a": weights, "tied": weights}, before=lambda snapshot: gate.wait(60))
    weights += 1
    assert not (tmp_path / "checkpoints").exists()
    gate.set()
    store.save({"step": 2, "a": weights, "tied": weights})
    store.wait()
    first, second = checkpoint(tmp_path, "step-00000001.pt"), checkpoint(tmp_path)
    assert (first["a"].tolist(), second["a"].tolist()) == ([0] * 3, [1] * 3)
    assert second["a"].data_ptr() == second["tied"].data_ptr()


def test_state_that_is_not_plain_data_is_refused_by_name(tmp_path):
    with pytest.raises(expt.ConfigError, match="task/table is a ndarray"):
        CheckpointStore(tmp_path, keep=1).save({"step": 1, "task": {"fine": np.float32(1), "table": np.zeros(2)}})


def test_no_flipped_bit_or_cut_changes_what_is_loaded(tmp_path):
    path = tmp_path / "a.pt"
    write_checkpoint({"step": 3, "model": {"w": torch.randn(4)}}, path)
    whole, expected, rng, noticed = path.read_bytes(), as_bits(read_checkpoint(path)), random.Random(0), 0
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << rng.randrange(8)]) + whole[i + 1 :] for i in range(len(whole))]
    for content in flipped + [whole[:i] for i in range(0, len(whole), 7)]:
        path.write_bytes(content)
        try:
            assert as_bits(read_checkpoint(path)) == expected  # padding may change freely
        except DamagedCheckpoint:
            noticed += 1
    assert noticed > len(whole) / 3


@pytest.mark.parametrize("release", ["86753ab", "377ad81"])
def test_both_readers_upgrade_a_checkpoint_alike(release):
    path = min(HERE.glob(f"release-{release}/outputs/*/checkpoints/last.pt"))
    assert read_file(path)["format"] == FORMAT > torch.load(path)["format"]
    assert as_bits(read_file(path)) == as_bits(read_checkpoint(path))


def test_a_newer_format_is_refused_by_name(project):
    project.run("experiment=mine", expect=143, FAULT="train:8:SIGTERM")
    torch.save(checkpoint(project.latest) | {"format": FORMAT + 1}, project.latest / "checkpoints" / "last.pt")
    assert f".pt has format {FORMAT + 1}, but this expt reads up to {FORMAT}" in project.refuse("experiment=mine")


def test_a_lost_best_is_reported(project):
    arguments = "experiment=mine", "+optim.maximize=true", "ckpt.monitor=val/loss", "ckpt.keep=1"
    project.run(*arguments, expect=143, FAULT="train:8:SIGTERM")
    (project.latest / "checkpoints" / "best.pt").write_bytes(b"gone")
    assert "best.pt (step 6) is lost" in project.run(*arguments).err
    assert result(project.latest)["best_step"] == checkpoint(project.latest, "best.pt")["step"] == 12


FULL_DISK = """
mount -t tmpfs -o size=$1 none disk || exit 99
run="$0 -m expt.run experiment=mine model.width=2000 ckpt.every_steps=2 ckpt.keep=99 hydra.run.dir=disk/run"
$run 2> first.err; echo $? > first.status
mount -o remount,size=50m disk && $run > second.out && cp -r disk/run resumed
"""


@pytest.mark.slow
def test_a_full_disk_is_explained_and_leaves_a_resumable_run(project):
    if sys.platform != "linux" or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    (project.folder / "disk").mkdir()
    subprocess.run(["unshare", "-rm", "sh", "-c", FULL_DISK, sys.executable, "1m"], cwd=project.folder, check=True)
    error = (project.folder / "first.err").read_text()
    assert "There is no room to write" in error
    assert "Traceback" not in error
    assert (project.folder / "first.status").read_text() == "1\n"
    assert "Resuming from step" in (project.folder / "second.out").read_text()
    project.run("experiment=mine", "model.width=2000")
    assert differences(project.latest, project.folder / "resumed") == []

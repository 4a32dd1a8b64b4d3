"""`ckpt.sharded=true`."""

import errno
import os
import pickle
import shutil
from unittest import mock

import pytest
import torch

import expt
from benchmarks.run_comparison import differences
from expt.ckpt import sharded, store
from tests.dist.ranks import assert_agree, trained
from tests.harness import checkpoint, result
from tests.small import Interrupts, fit, mlp, sgd

FSDP = "dist.nproc=2", "dist.strategy=fsdp"


class Worsens:
    """Spoils the last step, so that an earlier one is the best and has to be read back."""

    def on_step(self, run):
        if run.step == 15:
            run.model[-1].bias.data[0] += 100


def run(folder, stops=(), is_sharded=True, **more):
    ckpt = expt.Checkpoints("val/loss", sharded=is_sharded, every_steps=2, milestone_epochs=1, **more)
    arguments = {"optim": sgd(momentum=0.9), "ema": 0.9, "epochs": 3, "sched": expt.sched.Constant()}
    return fit(
        folder, mlp(norm=True), ckpt=ckpt, callbacks={"stop": Interrupts(stops), "worse": Worsens()}, **arguments
    )


def stopped(folder, step, **more):
    with pytest.raises(expt.Interrupted):
        run(folder, [step], **more)
    return folder / "checkpoints"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "plain"
    assert run(folder, is_sharded=False).best_step < 15
    return folder


@pytest.mark.parametrize(("first", "then"), [(True, True), (True, False), (False, True)])
def test_it_resumes_with_or_without_the_setting_to_the_plain_files(tmp_path, plain, first, then):
    files = stopped(folder := tmp_path / "run", 11, is_sharded=first)
    assert checkpoint(folder)["model"]["0.weight"].is_meta == first
    assert len(list(files.glob("shards/*/.metadata"))) == len({p.stat().st_ino for p in files.glob("*.pt")}) * first
    run(folder, is_sharded=then)
    assert (differences(plain, folder), result(folder)["id"]) == ([], result(plain)["id"])
    assert {each.name for each in files.iterdir()} == {each.name for each in plain.glob("checkpoints/*")}
    assert (files / "last.pt").samefile(files / "epoch-0003.pt")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["write_checkpoint", "link_atomically", "remove_shards"])
@pytest.mark.parametrize("call", [2, -2])
def test_a_kill_between_any_two_writes_loses_nothing(tmp_path, plain, monkeypatch, name, call):
    """The second call is in training, and the last but one while the files are made plain."""
    calls, real, fatal = [], getattr(store, name), None

    def counted(*arguments):
        calls.append(1)
        if len(calls) == fatal:
            raise Killed
        real(*arguments)

    monkeypatch.setattr(store, name, counted)
    if call < 0:
        run(tmp_path / "counted")
        call += len(calls) + 1
    fatal, calls[:] = call, []
    with pytest.raises(Killed):
        run(tmp_path / "run")
    run(tmp_path / "run")
    assert differences(plain, tmp_path / "run") == []
    assert not (tmp_path / "run" / "checkpoints" / "shards").exists()


@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_a_damaged_shard_sends_it_back_one_checkpoint(tmp_path, plain, capfd, harm):
    [part] = stopped(folder := tmp_path / "run", 13).glob("shards/step-00000013-*/*.distcp")
    content = bytearray(part.read_bytes())
    content[len(content) // 2] ^= 1
    part.write_bytes(content) if harm == "flip" else part.unlink()
    run(folder)
    assert "Resuming from step 12" in capfd.readouterr().out
    assert differences(plain, folder) == []


@pytest.mark.parametrize("share", [0.1, 0.67, 0.99])
def test_a_cut_off_index_sends_it_back_one_checkpoint(tmp_path, plain, share):
    last = stopped(folder := tmp_path / "run", 13) / "last.pt"
    os.truncate(last, int(last.stat().st_size * share))
    run(folder)
    assert differences(plain, folder) == []


@pytest.mark.parametrize("error", [RuntimeError("unable to read"), OSError(errno.EIO, "Input/output error")])
def test_an_index_that_cannot_be_read_just_now_keeps_its_shards(tmp_path, monkeypatch, error):
    files = stopped(tmp_path / "run", 13)
    before = sorted(files.rglob("*"))
    monkeypatch.setattr(torch, "load", mock.Mock(side_effect=error))
    with pytest.raises(type(error)):
        store.CheckpointStore(files, 2).make_plain(dict)
    assert sorted(files.rglob("*")) == before


def test_the_disk_holds_only_one_checkpoint_twice(tmp_path):
    files, left = stopped(tmp_path / "run", 13), []
    store.CheckpointStore(files, 2).make_plain(lambda whole: left.append(len(list(files.glob("shards/*")))) or whole)
    assert left == [4, 3, 2, 1]


def test_an_unfinished_run_gives_its_weights(tmp_path):
    files, whole = stopped(tmp_path / "run", 7), stopped(tmp_path / "whole", 7, is_sharded=False)
    expt.load_weights(model := mlp(norm=True), files / "last.pt", entry="model")
    torch.testing.assert_close(dict(model.state_dict()), dict(checkpoint(whole.parent)["model"]), atol=0, rtol=0)
    with pytest.raises(expt.DataError, match="Keep the folder `shards` beside the file"):
        expt.load_weights(model, shutil.copy(files / "last.pt", tmp_path / "copy.pt"))


def test_no_code_is_run_from_the_list_of_shards(tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    index = checkpoint((files := stopped(tmp_path / "run", 3)).parent)
    (files / "shards" / index["shards"]["folder"] / ".metadata").write_bytes(pickle.dumps(Folder()))
    with pytest.raises(expt.DataError, match="expt did not write them"):
        sharded.with_tensors(index, files / "last.pt")
    assert not (tmp_path / "made").exists()


def test_frozen_weights_are_left_out_of_the_finished_files(tmp_path):
    settings = {"save_frozen": False, "init": expt.InitialWeights(freeze="0")}
    run(tmp_path / "plain", is_sharded=False, **settings)
    stopped(tmp_path / "run", 7, **settings)
    run(tmp_path / "run", **settings)
    assert "0.weight" in checkpoint(tmp_path / "run")["left_out"]
    assert differences(tmp_path / "plain", tmp_path / "run") == []


@pytest.mark.slow
def test_under_fsdp_it_survives_a_kill_and_resumes_at_any_world_size(project):
    common = "ckpt.every_steps=2", "ckpt.monitor=val/loss", "optim.lr=0.05"
    whole = trained(project, "whole", *FSDP, *common)
    killed = trained(project, "same", *FSDP, *common, "ckpt.sharded=true", FAULT="train:15:SIGKILL", expect=1)
    newest = killed / "checkpoints" / "shards" / checkpoint(killed)["shards"]["folder"]
    sizes = [each.stat().st_size for each in newest.glob("*.distcp")]
    assert len(sizes) == 2
    assert max(sizes) < 1.2 * min(sizes)
    others = {"one": [], "three": ["dist.nproc=3", FSDP[1], "ckpt.sharded=true"], "ddp": [FSDP[0], "ckpt.sharded=true"]}
    for name, overrides in others.items():
        shutil.copytree(killed, project.folder / name)
        assert_agree(whole, trained(project, name, *common, *overrides))
    assert differences(whole, trained(project, "same", *FSDP, *common, "ckpt.sharded=true")) == []

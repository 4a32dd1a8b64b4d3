import json
import re
import time

import pytest
import torch
from torch import nn

import expt
from benchmarks.run_comparison import differences
from expt.engine.experiment import Components, Experiment
from expt.engine.profiling import flops_per_sample
from expt.log import console
from expt.models import PointNet
from tests.harness import checkpoint, contents
from tests.small import blobs, fit, mlp


def milliseconds(text):
    found = re.findall(r"^(data|forward|backward|optimizer|communication|callbacks) +([\d.]+) +\d+%", text, re.M)
    return {phase: float(value) for phase, value in found}


def spans(path):
    return [event["name"] for event in json.loads(path.read_text())["traceEvents"] if event["name"][:6] == "expt::"]


class Slow(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.data, self.seconds = blobs(40), seconds

    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.data[index]


def test_time_is_put_down_to_the_phase_that_took_it(tmp_path, capsys):
    model = mlp()
    model.register_forward_hook(lambda *_: time.sleep(0.02))
    model[0].weight.register_hook(lambda _: time.sleep(0.03))
    fit(tmp_path, model, expt.Splits(Slow(0.001), blobs(8, 1)), log=expt.Log(profile_steps=4))
    shown = capsys.readouterr().out
    found = milliseconds(shown)
    assert [found["data"] >= 8, found["forward"] >= 20, found["backward"] >= 30, found["communication"]] == [1, 1, 1, 0]
    assert "Work: 5.632 kFLOP a step" in shown  # 8 x 2 x (5 x 16 x 2 + 16 x 4 x 3): the input needs no gradient
    assert spans(tmp_path / "profile" / "rank0.json").count("expt::backward") == 4


def test_profiling_changes_nothing_that_is_learned(project):
    plain = project.run("experiment=everything", "hydra.run.dir=plain")
    job = project.run("experiment=everything", "hydra.run.dir=profiled", "log.profile_steps=5", "engine.workers=1")
    assert "Profile of 5 steps" in job.out
    assert job.err == plain.err
    assert differences(project.folder / "plain", project.folder / "profiled") == []


def test_a_finished_run_is_profiled_and_left_as_it_is(tmp_path, capsys):
    fit(tmp_path, mlp(norm=True))
    before, model = contents(tmp_path), mlp(norm=True)
    fit(tmp_path, model, log=expt.Log(profile_steps=50))
    assert "Profile of 9 steps" in capsys.readouterr().out  # of its ten, one warms up
    assert contents(tmp_path).items() - before.items() == contents(tmp_path / "profile").items()
    torch.testing.assert_close(model.state_dict(), checkpoint(tmp_path, "best.pt")["model"], atol=0, rtol=0)


def test_a_run_that_stops_early_shows_the_steps_it_has(tmp_path, capsys):
    class Stop:
        def on_step(self, run):
            if run.step == 5:
                run.stop("enough")

    fit(tmp_path, log=expt.Log(profile_steps=5), callbacks={"stop": Stop()})
    assert "Profile of 2 steps" in capsys.readouterr().out


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_every_rank_is_profiled(project, strategy):
    job = project.run("experiment=mine", "dist.nproc=2", f"dist.strategy={strategy}", "log.profile_steps=2")
    assert job.out.count("as the mean of 2 ranks") == 1
    assert len(milliseconds(job.out)) == 6
    assert milliseconds(job.out)["communication"] > 0
    assert all("expt::communication" in spans(project.latest / "profile" / f"rank{n}.json") for n in (0, 1))


def test_flops_include_what_the_cpu_kernels_hide():
    model, data = PointNet(8, 3, [4], [16], []), expt.data.GeneratedShapes(2, 2, 2, num_points=32)
    assert flops_per_sample(Experiment(model, data, Components(), 0)) == 2 * (
        32 * (3 * 4 * 2 + 4 * 16 * 3) + 16 * 8 * 3
    )
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(m.num_batches_tracked for m in model.modules() if isinstance(m, nn.BatchNorm1d))


def test_a_model_that_cannot_be_copied_is_profiled_without_flops(tmp_path, capsys, caplog):
    model = mlp()
    model.source = (number for number in range(3))
    fit(tmp_path, model, log=expt.Log(profile_steps=1))
    assert "will have no FLOPs" in caplog.text
    assert len(milliseconds(capsys.readouterr().out)) == 6


@pytest.mark.parametrize(
    ("wait", "rest", "workers", "cores", "is_stream", "advice"),
    [
        (0.25, 0.1, 0, 8, False, "engine.workers=3"),
        (0.25, 0.1, 0, 2, False, "engine.workers=2"),
        (0.12, 0.1, 2, 8, False, "engine.workers=5"),
        (0.25, 0.1, 2, 2, False, "no cores for more workers"),
        (0.25, 0.1, 2, 8, True, "One process reads a stream"),
        (0.05, 0.2, 0, 8, False, None),
        (0.001, 0.001, 0, 8, False, None),
    ],
)
def test_advice_on_a_slow_loader(monkeypatch, caplog, wait, rest, workers, cores, is_stream, advice):
    times = (step * (wait + rest) + offset for step in range(2000) for offset in (0, wait, wait + rest))
    monkeypatch.setattr(console, "time", type("Clock", (), {"perf_counter": times.__next__}))
    monkeypatch.setattr(console, "usable_cores", lambda: cores)
    watched = console.Throughput(torch.device("cpu"))
    for _ in range(2000):
        watched.timed(iter([None]))
        watched.step_done(8)
        watched.mention_slow_loader(workers, is_stream)
    assert [advice in message for message in caplog.messages] == [True] * (advice is not None)


def test_a_run_that_waits_on_its_loader_says_so_once_unless_it_is_short(tmp_path, caplog, monkeypatch):
    fit(tmp_path / "short", data=expt.Splits(Slow(0.02), blobs(8, 1)))
    assert "waiting for data" not in caplog.text
    monkeypatch.setattr(console, "_SLOW_SECONDS", 0.2)
    fit(tmp_path / "long", data=expt.Splits(Slow(0.02), blobs(8, 1)), epochs=1)
    assert len(re.findall(r"waiting for data\. Try engine\.workers=\d", caplog.text)) == 1

"""Makes `format-N/`: an interrupted run, and what this release makes of it. One that exists is never replaced."""

import getpass
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np

import expt
from expt.upgrades import FORMAT
from tests.harness import Project, result, rows

GROUPS = "data=shapes", "model=pointnet_small", "sched=plateau", "callbacks=early_stopping"
# Every kind of state counts for what follows: the rate has dropped once, and patience runs out at step 16 of 24.
# There is no dropout, whose draws are torch's, and no decision that rounding could turn.
SETTINGS = """
    data.train_size=32 data.val_size=16 data.test_size=16 data.num_points=16
    model.local_widths=[4] model.global_widths=[8] model.head_widths=[] model.dropout=0
    engine.epochs=6 engine.batch_size=8 engine.precision=fp32 engine.ema=0.9 optim.lr=0.02 dist.device=cpu
    sched.patience=1 sched.factor=0.5 sched.min_delta=9 callbacks.early_stopping.patience=3
    callbacks.early_stopping.min_delta=9 ckpt.monitor=val/loss ckpt.keep=1 log.every_steps=4 log.tensorboard=false
    ckpt.init.freeze=[local.norms.0.weight] ckpt.save_frozen=false ckpt.sharded=true
""".split()  # noqa: SIM905
INTERRUPTED = """
import signal, socket, sys
import expt, expt.run

socket.gethostname = lambda: "host"
sys.orig_argv = ["python", "-m", "expt.run", *sys.argv[1:]]
expt.EarlyStopping.on_step = lambda self, run: run.step == 10 and signal.raise_signal(signal.SIGTERM)
expt.run.main()
"""


def history(folder):
    """The lines of metrics.jsonl, less what depends on the machine."""
    kept = ("step", "epoch", "lr", "train/loss", "val/loss", "val_ema/loss", "test/loss", "test_ema/loss")
    return [{key: row[key] for key in kept if key in row} for row in rows(folder)]


def make(target):
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        project.run(*GROUPS, *SETTINGS, "hydra.run.dir=unbroken")
        (project.folder / "interrupted.py").write_text(INTERRUPTED)
        project.run("interrupted.py", *GROUPS, *SETTINGS, expect=143)
        run = shutil.copytree(project.latest, target / project.latest.name, ignore=shutil.ignore_patterns(".lock"))
        np.savetxt(target / "cloud.xyz", np.random.RandomState(0).rand(16, 3), "%.3f")
        expected = {
            "step": result(run)["step"],
            "scores": expt.Predictor(run)(target / "cloud.xyz").scores,
            "history": history(project.folder / "unbroken"),
        }
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    make_portable(target, scratch)


def _without_imports(record):
    return record | {"imported": {}} if "imported" in record else record


def make_portable(target, *more):
    """The runs below `target` must not depend on the tests' own code, nor name this machine."""
    for path in target.rglob("result.json"):
        text = json.dumps(_without_imports(json.loads(path.read_text())), indent=2) + "\n"
        path.write_text(text.replace(f'"{socket.gethostname()}"', '"host"').replace(sys.executable, "python"))
    own = *more, sys.prefix, str(Path.cwd()), f'"{socket.gethostname()}"', f"/{getpass.getuser()}"
    for path in filter(Path.is_file, target.rglob("*")):
        assert not [text for text in own if os.fsencode(text) in path.read_bytes()], f"{path} names this machine"


if __name__ == "__main__":
    if (target := Path(__file__).with_name(f"format-{FORMAT}")).exists():
        sys.exit(f"{target} stands for the runs that users already have, so it stays.")
    make(target)

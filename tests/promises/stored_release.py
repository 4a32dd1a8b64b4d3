"""Makes `release-COMMIT/` with a release's own code: a project's runs, and the config of every built-in option.

`python -m tests.promises.stored_release COMMIT`. A folder that exists is never replaced.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.project.tables import write
from tests.promises.stored_run import history, make_portable

HERE = Path(__file__).parent
_SCRATCH = Path("/tmp/stored-release")  # the runs record it
TABLES = "experiment=tables"
_CLOUDS = """
    data.train_size=8 data.val_size=8 data.test_size=8 data.num_points=16 model.local_widths=[4] model.global_widths=[8]
    model.head_widths=[] engine.epochs=1 engine.precision=fp32 dist.device=cpu log.tensorboard=false
"""
COMMANDS = {
    "shapes": ["name=shapes", *_CLOUDS.split()],
    "plain": [TABLES, "name=plain"],
    "passing": [TABLES, "name=passing", "task._target_=inheriting.Passing"],
    "naming": [TABLES, "name=naming", "task._target_=inheriting.Naming"],
    "short": [TABLES, "name=short", "task=short"],
}
# Of what the first release did not have.
STAGED = [TABLES, "name=staged", "ckpt.init.run={experiment:tables,name:stage,seed:${seed}}"]
SEARCH = ["-m", TABLES, "name=search", "hydra/sweeper=search", "hydra.sweeper.sampler.seed=null"]
SEARCH += ["hydra.sweeper.n_trials=2", "optim.lr=interval(0.01,0.1)"]
SCRIPTS = "clouds", "stream"
_CONFIGS = """
import json
from tests.configs import OPTIONS, config_of_option
print(json.dumps({option: config_of_option(option) for option in OPTIONS if not option.startswith("hydra/")}))
"""


def furnish(folder):
    """Add the user's files and data to a copy of tests/project."""
    shutil.copytree(HERE / "project", folder, dirs_exist_ok=True)
    write(folder / "a")


def make(commit, code):
    target = HERE / f"release-{commit}"
    environment = os.environ | {"PYTHONPATH": str(code), "XDG_STATE_HOME": str(_SCRATCH / "state")}
    environment.pop("EXPT_DATA", None)

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=_SCRATCH, env=environment, check=True, stdout=subprocess.PIPE).stdout

    furnish(shutil.copytree(HERE.parent / "project", _SCRATCH))
    has_stages = b"run:" in (code / "conf" / "ckpt" / "default.yaml").read_bytes()
    for command in [*COMMANDS.values(), *([STAGED, SEARCH] if has_stages else [])]:
        python("-m", "expt.run", *command)
    for kind in SCRIPTS:
        python("script.py", kind, f"unbroken/{kind}")
        python("script.py", kind, f"scripts/{kind}", "3")
    if has_stages:  # a sweep has copied all of the project's files
        python("-m", "expt", "clean", "--only", "code", "--delete")
    unneeded = shutil.ignore_patterns("logs", ".lock", "latest", ".sweeps", "step-*", "*.turn", "locks")
    for name in ("outputs", "scripts", "state"):
        shutil.copytree(_SCRATCH / name, target / name, ignore=unneeded)
    histories = {kind: history(_SCRATCH / "unbroken" / kind) for kind in SCRIPTS}
    (target / "expected.json").write_text(json.dumps(histories, indent=1) + "\n")
    (target / "configs.json.gz").write_bytes(gzip.compress(python("-c", _CONFIGS), mtime=0))
    make_portable(target)


if __name__ == "__main__":
    if (HERE / f"release-{sys.argv[1]}").exists():
        sys.exit("Its runs stand for those that users already have, so they stay.")
    with tempfile.TemporaryDirectory() as unpacked:
        archive = subprocess.run(["git", "archive", sys.argv[1]], check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x", "-C", unpacked], input=archive.stdout, check=True)
        try:
            make(sys.argv[1], Path(unpacked))
        finally:
            shutil.rmtree(_SCRATCH, ignore_errors=True)

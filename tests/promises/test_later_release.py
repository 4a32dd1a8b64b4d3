"""A finished sweep meets a later release, which is a changed copy of this one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import expt
from expt.config.compose import BUILT_IN
from expt.upgrades import FORMAT
from tests.harness import contents

pytestmark = pytest.mark.slow
SWEEP = "-m", "experiment=mine", "sched=cosine", "engine.max_steps=2", "seed=0,1"
NEXT_STEP = """
_STEPS[FORMAT - 1] = Step(
    config=lambda config: config | {"sched": {"restarts": 0} | config["sched"]},
    record=lambda record, config: record,
    checkpoint=lambda checkpoint: checkpoint,
    earlier_settings=lambda settings: settings,
)
"""


def append(path, text):
    path.write_text(f"{path.read_text()}\n{text}\n")


def test_a_new_key_with_its_upgrade_step_runs_nothing_again_and_a_changed_default_does(project, tmp_path):
    project.run(*SWEEP)
    before = {folder: contents(folder) for folder in project.runs()}
    later = shutil.copytree(Path(expt.__file__).parent, tmp_path / "later" / "expt")
    options = shutil.copytree(BUILT_IN, later / "conf", dirs_exist_ok=True) / "sched" / "cosine.yaml"

    def runs_after_the_same_sweep():
        environment = os.environ | {"PYTHONPATH": str(later.parent)}
        subprocess.run([sys.executable, "-m", "expt.run", *SWEEP], cwd=project.folder, env=environment, check=True)
        assert {folder: contents(folder) for folder in before} == before
        return len(project.runs())

    append(later / "sched.py", "@dataclass(kw_only=True)\nclass Cosine(Cosine):\n    restarts: int = 0")
    upgrades = later / "upgrades.py"
    upgrades.write_text(upgrades.read_text().replace(f"FORMAT = {FORMAT}", f"FORMAT = {FORMAT + 1}") + NEXT_STEP)
    append(options, "restarts: 0")
    assert runs_after_the_same_sweep() == len(before) == 2
    options.write_text(options.read_text().replace("restarts: 0", "restarts: 1"))
    assert runs_after_the_same_sweep() == 4

import re
from pathlib import Path

import pytest

import expt
from expt.accepting import REFUSALS, accepted, accepting, refuse
from tests.harness import result

PICKY = """
import expt
from expt.accepting import refuse

def load():
    refuse("trained_on", "The splits overlap.")
    return expt.data.GeneratedShapes(train_size=8, val_size=8, test_size=8, num_points=16)
"""


def test_a_refusal_gives_its_name_and_passes_only_within_the_block():
    with accepting("all"):
        refuse("trained_on", "The splits overlap.")
        assert accepted() == ["all", "trained_on"]
    with pytest.raises(expt.DataError, match=r"(?s)The splits overlap.*accept=\[trained_on\]"):
        refuse("trained_on", "The splits overlap.")


def test_what_is_accepted_is_stored_and_is_outside_the_id(project):
    (project.folder / "picky.py").write_text(PICKY)
    (project.folder / "conf/data").mkdir(parents=True, exist_ok=True)
    (project.folder / "conf/data/picky.yaml").write_text("_target_: picky.load")
    command = "data=picky", "engine.epochs=1"
    assert "accept=[trained_on]" in project.refuse(*command)
    assert "Did you mean trained_on?" in project.refuse(*command, "accept=[traned_on]")
    project.run(*command, "accept=[trained_on]")
    assert result(project.latest)["accepted"] == ["trained_on"]
    assert "already finished" in project.run(*command).out


def test_each_name_has_a_refusal_and_stands_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    assert [name for name in REFUSALS if f"| `{name}` |" not in manual] == []
    source = "".join(path.read_text() for path in Path(expt.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'\brefuse\(\s*"(\w+)"', source)) <= set(REFUSALS)

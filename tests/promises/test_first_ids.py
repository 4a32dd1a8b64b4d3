"""The first release made ids in another way. Its commands still find the runs of first-ids/, which it wrote."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.project.tables import write

TABLES = "experiment=tables"


@pytest.fixture(autouse=True)
def _stored(project):
    shutil.copytree(Path(__file__).with_name("first-ids"), project.folder / "outputs")
    [config] = project.folder.glob("outputs/weights-*/config.yaml")
    config.write_text(config.read_text().replace("/project/", f"{project.folder}/"))
    write(project.folder / "a")
    torch.save({"weight": torch.ones(2, 2), "bias": torch.zeros(2)}, project.folder / "w.pt")


@pytest.mark.parametrize(
    ("command", "other"),
    [
        ([TABLES, "name=root"], [TABLES, "name=root", "data.root=b"]),
        ([TABLES, "name=spelling", "data.root=null", "+data.folder=./a/"], None),
        ([TABLES, "name=weights", "ckpt.init.path=w.pt"], None),
        ([TABLES, "name=variables", "+hydra.job.env_set.GAIN=2"], [TABLES, "name=variables"]),
        (["experiment=smoke", "+hydra.job.env_set.GAIN=2"], ["experiment=smoke"]),
    ],
)
def test_the_same_command_finds_its_run_and_another_does_not_take_it(project, command, other):
    before = project.runs()
    if other:
        write(project.folder / "b", shift=5)
        assert "Finished after" in project.run(*other).out
    assert "already finished" in project.run(*command).out
    assert project.latest in before


def test_a_sweep_skips_them(project):
    assert "Finished after" not in project.run("-m", TABLES, "name=root").out


def test_a_run_is_found_after_its_data_has_moved(project):
    (project.folder / "a").rename(project.folder / "b")
    assert "already finished" in project.run(TABLES, "name=root", "data.root=b").out

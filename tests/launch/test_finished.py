"""A finished run is shown without torch, but only for the command and the inputs that made it."""

import subprocess
import sys

import pytest
import torch

from tests.harness import slow
from tests.project.tables import write

RUN = "experiment=tables"
WITHOUT_TORCH = "import sys, expt.run; expt.run.main(); assert not {'torch', 'numpy', 'tables'} & set(sys.modules)"


@pytest.mark.parametrize("more", ["ckpt.init.path=w.pt", slow("ckpt.init.run={experiment:tables,seed:1}")])
def test_a_finished_run_is_shown_without_torch_or_the_users_code(project, more):
    write(project.folder / "a")
    torch.save({"weight": torch.ones(2, 2), "bias": torch.zeros(2)}, project.folder / "w.pt")
    scores = project.run(RUN, more).out.rpartition("Finished after")[2]
    run = project.latest
    (project.folder / "outputs/latest").unlink()
    shown = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, RUN, more], cwd=project.folder, text=True)
    assert f"This run had already finished after{scores}" in shown
    assert project.latest == run


@pytest.mark.slow
def test_a_finished_sweep_is_shown_without_torch_until_an_input_changes(project):
    write(project.folder / "a")
    sweep = "-m", RUN, "seed=0,1"
    table = project.run(*sweep).out.rpartition("has finished.")[2]
    shown = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *sweep], cwd=project.folder, text=True)
    assert shown.endswith(table)
    with (project.folder / "tables.py").open("a") as file:
        file.write("EDITED = True\n")
    assert "2 finished runs train again" in project.run(*sweep).err

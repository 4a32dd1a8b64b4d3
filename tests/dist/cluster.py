"""Fixtures for a real SLURM cluster of two nodes, on loopback."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import wait_until


def ask(*command):
    return subprocess.check_output(command, text=True).strip()


def queued():
    return ask("squeue", "-h", "-r", "-p", "main", "-o", "%i").split()


@pytest.fixture(scope="session")
def sandbox():
    if not all(shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin") for tool in ("slurmctld", "munged", "ss")):
        pytest.skip("needs SLURM: the packages slurm-wlm, munge and iproute2")
    script = Path(__file__).with_name("slurm-sandbox")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:  # short, since it holds sockets
        environment = os.environ | {"SANDBOX_GRACE": "60", "SANDBOX_KILL_WAIT": "30"}
        environment["SANDBOX_EXTRA"] = "JobRequeue=0\nMaxArraySize=2"  # as strict sites have it
        subprocess.run(["bash", script, "up", folder], check=True, env=environment)
        yield Path(folder, "slurm.conf")
        subprocess.run(["bash", script, "down", folder], check=True)


@pytest.fixture
def cluster(sandbox, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", str(sandbox))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    ask("scancel", f"--user={os.getuid()}")
    wait_until(lambda: not queued())

"""Runs the command line in real processes, forked from a server that has imported torch, which saves seconds."""

import functools
import json
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "expt.run",
        "expt.job",
        "expt.models",
        "torch._dynamo",
        "expt.ops.cpu.mlp.pooled",
        "numba.np.arraymath",
        "torch.distributed.fsdp",
        "tests.harness",
    ]
)


def _main(arguments, folder, environment, out, err):
    if arguments[:1] in (["run"], ["compare"], ["evaluate"], ["predict"], ["export"]):
        from expt.cli.main import main
    elif arguments and arguments[0].endswith(".py"):
        sys.path.insert(0, str(folder))
        main = functools.partial(runpy.run_path, arguments[0], run_name="__main__")
    else:
        from expt.run import main

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if "OMP_NUM_THREADS" in environment:  # torch was imported before it was set
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    sys.argv, sys.orig_argv = ["expt", *arguments], ["python", "-m", "expt.run", *arguments]
    sys.dont_write_bytecode = True  # tests edit modules faster than a timestamp can tell
    main()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


class Job:
    def __init__(self, folder, arguments, environment):
        self._files = [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        details = [str(a) for a in arguments], folder, os.environ | environment, *(f.name for f in self._files)
        self._process = _CONTEXT.Process(target=_main, args=details)
        self._process.start()
        self.pid = self._process.pid

    def wait(self, seconds=300):
        wait_until(lambda: self._process.exitcode is not None, seconds)
        self.status = self._process.exitcode
        self.out, self.err = (Path(file.name).read_text() for file in self._files)
        return self

    def output_so_far(self):
        return "".join(Path(file.name).read_text() for file in self._files)

    def kill(self):
        if self._process.exitcode is None:
            self._process.kill()

    def survivors(self):
        """Processes of this job's session that still run."""
        found = []
        for process in psutil.process_iter():
            try:
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
            except (OSError, psutil.Error):
                continue
        return found


class Project:
    """A user's folder."""

    def __init__(self, folder):
        self.folder, self.jobs = folder, []

    def start(self, *arguments, **environment):
        self.jobs.append(Job(self.folder, arguments, environment))
        return self.jobs[-1]

    def run(self, *arguments, expect=0, **environment):
        job = self.start(*arguments, **environment).wait()
        assert job.status == expect, f"exit {job.status}\n{job.out[-1500:]}\n{job.err}"
        return job

    def refuse(self, *arguments, **environment):
        """The one message of a command that must exit with 2."""
        message = self.run(*arguments, expect=2, **environment).err
        assert "Traceback" not in message
        assert message.count("Error: ") == 1
        return message

    @property
    def latest(self):
        return (self.folder / "outputs" / "latest").resolve()

    def runs(self):
        return sorted(p.parent for p in self.folder.glob("outputs/*/result.json") if not p.parent.is_symlink())


def result(folder):
    return json.loads((folder / "result.json").read_text())


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def checkpoint(folder, name="last.pt"):
    return torch.load(folder / "checkpoints" / name, weights_only=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

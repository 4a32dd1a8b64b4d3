"""Tab completion, in real shells."""

import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from expt.cli.completion import completions
from expt.cli.main import COMMANDS
from tests.harness import wait_until


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("expt c", ["clean", "compare", "completion"]),
        ("expt run model=mi", ["model=mine"]),
        ("expt run -m optim=adam,s", ["optim=adam,sgd"]),
        ("expt run opt", ["optim.", "optim="]),
        ("expt run data/tr", ["data/transforms="]),
        ("expt run optim=sgd optim.mo", ["optim.momentum="]),
        ("expt run model=mine ++model.w", ["++model.width="]),
        ("expt run data.fo", ["data.fold=", "data.folds="]),
        ("expt run ckpt.sharded=", ["ckpt.sharded=false", "ckpt.sharded=true"]),
        ("expt run data=parts data.path=", []),
        ("expt run model=none engine.ep", []),
        ("expt run 'name=a", []),
        ("expt compare --format l", ["latex"]),
        ("expt compare --ov", ["--over"]),
        ("expt evaluate outputs/latest data=li", ["data=lidar"]),
        ("expt predict outputs/", []),
    ],
)
def test_what_is_offered(project, monkeypatch, line, expected):
    monkeypatch.chdir(project.folder)
    assert completions(line) == expected


def test_torch_is_not_imported(project):
    lines = ["expt run data=modelnet model.", *(f"expt {command} --" for command in COMMANDS)]
    code = f"import sys; from expt.cli.completion import *; assert all(map(completions, {lines}))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], cwd=project.folder, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("shell", [["bash", "--norc"], ["zsh", "-f"]], ids=["bash", "zsh"])
def test_the_tab_key(project, shell):
    if not shutil.which(shell[0]):
        pytest.skip(f"needs {shell[0]}")
    ours, theirs = os.openpty()
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(project.folder),
    }
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    command = ["setsid", "--ctty", *shell, "-i"]
    with subprocess.Popen(command, cwd=project.folder, env=environment | {"TERM": "xterm"}, **streams) as process:
        os.write(ours, f'eval "$(expt completion {shell[0]})"; touch ready\n'.encode())
        wait_until((project.folder / "ready").exists)
        os.write(ours, b"expt ru\tmodel=min\tengine.max_s\t3 data.path=activ\t>typed\x01echo \nexit\n")
        wait_until(
            lambda: (select.select([ours], [], [], 0)[0] and not os.read(ours, 4096)) or process.poll() is not None
        )
    assert (project.folder / "typed").read_text() == "expt run model=mine engine.max_steps=3 data.path=activations.py\n"

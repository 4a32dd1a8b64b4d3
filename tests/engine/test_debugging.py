import os
import pty
import select
import subprocess
import sys

import pytest

import expt
from tests.data.test_streams import Counting
from tests.harness import rows
from tests.small import assert_resumes_exactly, fit, sgd


def test_one_override_overfits_one_batch(project):
    job = project.run(
        "experiment=mine", "engine.overfit_batch=true", "optim.lr=0.03", READS=str(project.folder / "reads")
    )
    assert "batch/acc 1.0000" in job.out
    trained = [line for line in (project.folder / "reads").read_text().splitlines() if line.startswith("43 ")]
    assert (len(trained), rows(project.latest)[-1]["step"]) == (8, 200)
    assert not [name for row in rows(project.latest) for name in row if name.startswith(("val/", "test/"))]


def test_overfitting_a_stream_resumes_exactly(tmp_path):
    def arguments():
        return {"data": expt.Splits(Counting(20)), "overfit_batch": True, "max_steps": 6, "optim": sgd(1.0)}

    assert assert_resumes_exactly(tmp_path, arguments, (3,)).metrics["batch/loss"] < 1


def test_the_hook_is_put_back(tmp_path):
    before = sys.breakpointhook
    fit(tmp_path, max_steps=1)
    assert sys.breakpointhook is before


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_breakpoint_in_a_model_gives_a_prompt_on_a_terminal(project, ranks):
    source = (project.folder / "mine.py").read_text()
    stop = (
        "        if self.training and _reached['train'] == 1:\n            breakpoint()\n        return self.layers(x)"
    )
    (project.folder / "mine.py").write_text(source.replace("        return self.layers(x)", stop))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "expt.run", "experiment=mine", f"dist.nproc={ranks}", "dist.timeout=2"]
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, cwd=project.folder, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)
        return seen

    try:
        assert read_until(b"(Pdb) ").endswith(b"-> return self.layers(x)\r\n(Pdb) ")
        assert not select.select([ours], [], [], 4)[0]  # no bar is drawn over it, and no rank gives up
        os.write(ours, b"p x.shape[1] * 111\n")
        assert b"555" in read_until(b"(Pdb) ")
        os.write(ours, b"c\n")
        read_until(b"Finished after")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours), os.close(theirs)

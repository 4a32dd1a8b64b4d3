"""A file system without locks, as Lustre is without its `flock` option and NFS without its lock daemon."""

import errno
import fcntl
import json
import os

import pytest

import expt
from expt.datasets.cache import cached_folder
from tests.harness import result


def without_locks(monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    for module, name in ((fcntl, "lockf"), (fcntl, "flock"), (os, "lockf")):
        monkeypatch.setattr(module, name, refuse)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_run_is_refused_with_the_remedy_and_stored_ones_can_be_compared(project, monkeypatch, number):
    project.run("experiment=mine", "engine.max_steps=1")
    (project.latest / "result.json").write_text(json.dumps(result(project.latest) | {"status": "running"}))
    (project.latest / ".lock").touch()
    without_locks(monkeypatch, number)
    message = project.refuse("experiment=mine")
    assert all(part in message for part in ("has no working locks", "Lustre: flock", "./outputs a link"))
    assert "running" in project.run("compare").out


def test_the_cache_names_its_own_remedy(monkeypatch):
    without_locks(monkeypatch, errno.ENOLCK)
    with pytest.raises(expt.ConfigError, match=r"has no working locks .* set EXPT_CACHE"):
        cached_folder("data", 1, 1, print)

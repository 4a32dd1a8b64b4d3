"""Workers that are spawned, as on a Mac, map a data set's arrays."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.run_comparison import differences
from expt.data.workers import MappedArrays


def test_large_arrays_travel_by_name_and_keep_their_values(tmp_path):
    np.save(tmp_path / "stored.npy", values := np.arange(2.0**20).reshape(-1, 4))
    stored, changed = (np.load(tmp_path / "stored.npy", mmap_mode=mode) for mode in "rc")
    changed[0] = -1
    given = [values, values.T, stored, np.asarray(stored)[7:][::-2], changed, values[:3], values]
    arrays = MappedArrays()
    content = arrays.pickled(given)
    assert len(content) < 4000
    assert content == arrays.pickled(given)
    for theirs, ours in zip(received := pickle.loads(content), given, strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)
    received[0][0] = received[2][0] = 5
    assert [each[0, 0] for each in pickle.loads(content)[:3]] == [0, 0, 0]


def test_many_arrays_take_few_descriptors():
    given, before = [np.full(2**20 + 1, index, "u1") for index in range(20)], len(list(Path("/dev/fd").iterdir()))
    received = pickle.loads((arrays := MappedArrays()).pickled(given))
    assert len(list(Path("/dev/fd").iterdir())) - before <= 2
    assert [(each.min(), each.max(), each.ctypes.data % 64) for each in received] == [(i, i, 0) for i in range(20)]
    del arrays


SCRIPT = """
import multiprocessing
import numpy as np, torch, expt

class Rows:
    def __init__(self):
        self.x = np.random.RandomState(0).rand(64, 8192).astype("f4")
    def __len__(self):
        return 64
    def __getitem__(self, index):
        assert (torch.utils.data.get_worker_info() is None) == self.x.flags.owndata
        return self.x[index], index % 2

if __name__ == "__main__":
    import script
    multiprocessing.set_start_method("spawn", force=True)
    for workers in (0, 1):
        torch.manual_seed(0)
        data = expt.Splits(script.Rows())
        expt.Engine(torch.nn.Linear(8192, 2), data, epochs=2, workers=workers, folder=f"with-{workers}").fit()
"""


@pytest.mark.slow
def test_a_spawned_worker_holds_no_copy_and_gives_the_same_run(project):
    (project.folder / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=project.folder, check=True)
    assert differences(project.folder / "with-0", project.folder / "with-1") == []

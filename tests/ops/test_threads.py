"""How a kernel's items are shared among the threads."""

import numpy as np
import pytest
import torch

from expt.ops.cpu.compiling import shares


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_uneven_items_are_each_taken_once_and_in_about_equal_loads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    random = np.random.default_rng(0)
    for work in [np.zeros(3, int), np.repeat([500, 1], 8), *(random.integers(0, 9, n) ** 3 for n in range(60))]:
        found = shares(work)
        assert [item for share in found for item in range(*share)] == list(range(len(work)))
        assert max(work[start:stop].sum() for start, stop in found) <= work.sum() / threads + work.max(initial=0) + 1

"""Pointcept's keys and outputs, from the shared data beside the checkout, and the weights behind those outputs."""

import ast
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

_DEFAULT = Path(__file__).parents[3] / "shared"


def described(name):
    path = Path(os.environ.get("EXPT_SHARED", _DEFAULT), "sparse-networks", name)
    return path if path.is_file() else pytest.skip(f"needs EXPT_SHARED set to a folder with sparse-networks/{name}")


def _filled(key, shape):
    if key.endswith("num_batches_tracked"):
        return torch.tensor(0)
    u = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        return torch.from_numpy(u * np.sqrt(3 / np.prod(shape[1:]))).float()
    return torch.from_numpy(1 + u / 4 if key.endswith(("weight", "running_var")) else u / 10).float()


def weights(name):
    lines = (line.split(" ", 1) for line in described(f"keys-{name}.txt").read_text().splitlines())
    return {key: _filled(key, ast.literal_eval(shape)) for key, shape in lines}

"""A user's data that lies in a folder. The runs of tests/promises/first-ids hash this file, so it stays as it is."""

import os
from pathlib import Path

import torch

import expt


class Rows(torch.utils.data.Dataset):
    """It reads a file only when it is asked for a sample."""

    def __init__(self, folder):
        self.files = sorted(folder.glob("*.txt"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        *x, label = map(float, self.files[index].read_text().split())
        return torch.tensor(x) * float(os.environ.get("GAIN", 1)), int(label)


def load(root=None, folder=None):
    root = Path(root or folder)
    return expt.Splits(Rows(root / "train"), Rows(root / "val"), num_classes=2)


def write(root, shift=0, splits=("train", "val")):
    for split in splits:
        (root / split).mkdir(parents=True, exist_ok=True)
        for number in range(8):
            (root / split / f"{number}.txt").write_text(f"{number % 2 + shift} {number / 8} {number % 2}")

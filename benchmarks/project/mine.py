"""A user's own model and data set."""

import torch
from torch import nn


class Net(nn.Sequential):
    def __init__(self, width=128):
        super().__init__(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


class Vectors(torch.utils.data.Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.x, self.y = torch.randn(size, 64, generator=generator), torch.randint(10, (size,), generator=generator)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]

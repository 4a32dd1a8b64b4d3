"""A segmenter that is trained in seconds, and a user's own clouds of any size."""

import numpy as np
from torch import nn

import expt


class EachPoint(nn.Module):
    """It goes by a point's features alone, so it is right exactly where points and answers are paired rightly."""

    def __init__(self, num_classes, in_channels):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(in_channels - 3, 32), nn.Tanh(), nn.Linear(32, num_classes))

    def forward(self, pos, x, offsets=None):
        return self.layers(x) + 1e-4 * pos[..., :1]


def cloud(seed):
    random = np.random.RandomState(seed)
    labels = random.randint(2, size=1500)
    pos = random.uniform(0, 30, (1500, 3)) + np.array([5e5, 6e6, 0])
    return {"pos": pos, "x": labels[:, None].astype(np.float32), "y": labels, "name": f"plot {seed}"}


def load():
    return expt.WindowedSplits([cloud(0), cloud(1)], [cloud(2), cloud(3)], window=20, class_names=["bare", "tree"])

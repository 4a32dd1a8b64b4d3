"""A segmenter that looks at each point's cloud, and has no norm or dropout, whose results depend on the pass."""

import torch
from mine import reach
from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes, in_channels):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * in_channels, 8), nn.Tanh(), nn.Linear(8, num_classes))

    def forward(self, pos, offsets):
        reach("train" if self.training else "eval")
        means = [cloud.mean(dim=0).expand_as(cloud) for cloud in pos.tensor_split(offsets[:-1])]
        return self.layers(torch.cat([pos, torch.cat(means)], dim=1))

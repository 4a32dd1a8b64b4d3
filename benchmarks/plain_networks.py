"""Point networks in plain PyTorch, as a user without CUDA extensions would write them.

They share no code with expt's, but their state dicts have the same keys.
"""

from itertools import pairwise

import torch
from torch import nn


def squared_distances(a, b):
    return (a[:, :, None] - b[:, None]).square().sum(dim=3)


def take(values, indices):
    clouds = torch.arange(len(values), device=values.device).view(-1, *[1] * (indices.ndim - 1))
    return values[clouds, indices]


@torch.no_grad()
def farthest_points(pos, count):
    chosen = pos.new_zeros(len(pos), count, dtype=torch.long)
    nearest = pos.new_full(pos.shape[:2], torch.inf)
    for i in range(1, count):
        nearest = torch.minimum(nearest, squared_distances(take(pos, chosen[:, i - 1 : i]), pos)[:, 0])
        chosen[:, i] = nearest.argmax(dim=1)
    return chosen


@torch.no_grad()
def ball_query(pos, centres, radius, count):
    size = pos.shape[1]
    inside = torch.cdist(centres, pos, compute_mode="donot_use_mm_for_euclid_dist") < radius
    first = (
        torch.where(inside, torch.arange(size, device=pos.device), size).topk(min(count, size), largest=False).values
    )
    first = nn.functional.pad(first, (0, count - first.shape[2]), value=size)
    return torch.where(first == size, first[..., :1], first)


class Mlp(nn.Module):
    """A shared MLP with channels last, which is faster on a CPU than the usual 1x1 convolutions."""

    def __init__(self, *widths):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])

    def forward(self, x):
        rows = x.flatten(0, -2)
        for linear, norm in zip(self.linears[:-1], self.norms[:-1], strict=True):
            rows = norm(linear(rows)).relu_()
        return self.norms[-1](self.linears[-1](rows)).view(*x.shape[:-1], -1)


def head(inputs, num_classes, dropout):
    layers = []
    for a, b in ((inputs, 512), (512, 256)):
        layers += [nn.Linear(a, b, bias=False), nn.BatchNorm1d(b), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(256, num_classes))


class Block(nn.Module):
    def __init__(self, width, radius):
        super().__init__()
        self.radius = radius
        self.mlp = Mlp(3 + width, width, 2 * width)
        self.skip = nn.Linear(width, 2 * width)

    def forward(self, pos, features):
        chosen = farthest_points(pos, pos.shape[1] // 2)
        centres = take(pos, chosen)
        found = ball_query(pos, centres, self.radius, 32)
        grouped = torch.cat([(take(pos, found) - centres[:, :, None]) / self.radius, take(features, found)], dim=3)
        return centres, torch.relu(self.mlp(grouped).max(dim=2).values + self.skip(take(features, chosen)))


class PlainPointNeXt(nn.Module):
    def __init__(self, num_classes, width=32, dropout=0.5):
        super().__init__()
        self.stem = nn.Linear(3, width)
        self.blocks = nn.ModuleList(Block(width * 2**i, 0.15 * 1.5**i) for i in range(4))
        self.pool = Mlp(3 + 16 * width, 16 * width, 16 * width)
        self.head = head(16 * width, num_classes, dropout)

    def forward(self, pos):
        features = self.stem(pos)
        for block in self.blocks:
            pos, features = block(pos, features)
        return self.head(self.pool(torch.cat([pos, features], dim=2)).relu().max(dim=1).values)


class SetAbstraction(nn.Module):
    def __init__(self, centres, radius, neighbours, widths):
        super().__init__()
        self.centres, self.radius, self.neighbours = centres, radius, neighbours
        self.mlp = Mlp(*widths)

    def forward(self, pos, features):
        centres = take(pos, farthest_points(pos, self.centres))
        found = ball_query(pos, centres, self.radius, self.neighbours)
        grouped = take(pos, found) - centres[:, :, None]
        if features is not None:
            grouped = torch.cat([grouped, take(features, found)], dim=3)
        return centres, self.mlp(grouped).max(dim=2).values.relu()


class PlainPointNet2(nn.Module):
    def __init__(self, num_classes, centres=(512, 128), neighbours=(32, 64), dropout=0.5):
        super().__init__()
        widths = (3, 64, 64, 128), (131, 128, 128, 256)
        self.blocks = nn.ModuleList(map(SetAbstraction, centres, (0.2, 0.4), neighbours, widths))
        self.pool = Mlp(259, 256, 512, 1024)
        self.head = head(1024, num_classes, dropout)

    def forward(self, pos):
        pos, features = self.blocks[1](*self.blocks[0](pos, None))
        return self.head(self.pool(torch.cat([pos, features], dim=2)).max(dim=1).values.relu())


class PlainPointNet(nn.Module):
    """PointNet without the T-Nets."""

    def __init__(self, num_classes, dropout=0.3):
        super().__init__()
        self.local = Mlp(3, 64, 64)
        self.pool = Mlp(64, 64, 128, 1024)
        self.head = head(1024, num_classes, dropout)

    def forward(self, pos):
        return self.head(self.pool(self.local(pos).relu_()).max(dim=1).values.relu())

"""The default run in plain PyTorch. Only the function that generates the shapes is expt's."""

import numpy as np
import torch
from first_step import Exit
from torch import nn

from expt.datasets.shapes import GeneratedShapes


def augmented(samples):
    pos, angles = np.stack([each["pos"] for each in samples]), np.random.uniform(-np.pi, np.pi, (len(samples), 1))
    turned = (pos[..., 0] + 1j * pos[..., 1]) * np.exp(1j * angles)
    pos = np.stack([turned.real, turned.imag, pos[..., 2]], axis=1)
    pos += np.random.normal(0, 0.01, pos.shape).clip(-0.05, 0.05)
    return torch.from_numpy(pos).float(), torch.tensor([int(each["y"]) for each in samples])


def block(layer, width):
    return nn.Sequential(layer, nn.BatchNorm1d(width), nn.ReLU())


model = nn.Sequential(
    *(block(nn.Conv1d(a, b, 1, bias=False), b) for a, b in [(3, 32), (32, 64), (64, 128)]),
    nn.AdaptiveMaxPool1d(1),
    nn.Flatten(),
    block(nn.Linear(128, 64, bias=False), 64),
    nn.Dropout(0.1),
    nn.Linear(64, 8),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
for x, y in torch.utils.data.DataLoader(GeneratedShapes().datasets["train"], 32, shuffle=True, collate_fn=augmented):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    Exit().on_step()

"""Which way does a cone point? A data set, a transform, a model, a task and a callback."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import expt

Sample = dict[str, Any]


def cone(random: np.random.Generator, points: int) -> Sample:
    """Points on a cone as `pos`, and the unit vector from its base to its tip as `y`."""
    axis, side, front = np.linalg.qr(random.normal(size=(3, 3)))[0] * random.choice([-1, 1])
    depth = np.sqrt(random.random((points, 1)))
    angle = random.uniform(0, 2 * np.pi, (points, 1))
    pos = depth * (random.uniform(0.2, 0.5) * (np.cos(angle) * side + np.sin(angle) * front) - axis)
    return {"pos": 3 * (pos - pos.mean(axis=0)).astype(np.float32), "y": axis.astype(np.float32)}


class Cones(torch.utils.data.Dataset[Sample]):
    def __init__(self, size: int, seed: int, points: int = 64) -> None:
        self.samples = [cone(np.random.default_rng([seed, index]), points) for index in range(size)]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]


class Mirror:
    """Mirrors a cloud and its direction alike. expt seeds NumPy's global generator for each sample."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def __call__(self, sample: Sample) -> Sample:
        signs = np.where(np.random.random(3) < self.p, -1, 1).astype(np.float32)
        return {"pos": sample["pos"] * signs, "y": sample["y"] * signs}


class Compass(nn.Module):
    """From (clouds, points, channels) to unit vectors. expt takes `in_channels` from the data."""

    def __init__(self, in_channels: int, width: int = 64) -> None:
        super().__init__()
        self.each_point = nn.Sequential(nn.Linear(in_channels, width), nn.ReLU(), nn.Linear(width, width))
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))

    def forward(self, pos: Tensor) -> Tensor:
        return nn.functional.normalize(self.head(self.each_point(pos).amax(dim=1)))


def degrees_between(prediction: Tensor, target: Tensor) -> Tensor:
    return torch.cosine_similarity(prediction, target).clamp(-1, 1).arccos().rad2deg()


class Direction:
    """The loss is summed over the batch, so that micro-batches and ranks add up."""

    needs_fp32 = True  # bf16 would round a direction by a tenth of a degree

    def __init__(self) -> None:
        self.metrics = {"degrees": expt.tasks.Mean(degrees_between, higher_is_better=False)}

    def __call__(self, model: nn.Module, batch: Sample) -> expt.Output:
        prediction, target = model(batch["pos"]), batch["y"]
        return expt.Output((prediction - target).square().sum(), len(target), prediction, target)


class GoodEnough(expt.Callback):
    """Stops the run once `times` evaluations in a row are within `degrees`. Its count is saved with the run."""

    def __init__(self, degrees: float, times: int) -> None:
        self.degrees, self.times, self.streak = degrees, times, 0

    def on_evaluation(self, run: expt.Run, metrics: Mapping[str, float]) -> None:
        self.streak = self.streak + 1 if metrics["val/degrees"] < self.degrees else 0
        run.log("streak", self.streak)
        if self.streak >= self.times:
            run.stop(f"{self.times} evaluations in a row were within {self.degrees} degrees")

    def state_dict(self) -> dict[str, int]:
        return {"streak": self.streak}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.streak = state["streak"]

"""Contrastive pretraining on Fashion-MNIST, after SimCLR (Chen et al., ICML 2020), with a nearest-neighbour probe."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import expt


class TwoViews:
    def __init__(self):
        self.zoom, self.flip = expt.transforms.ZoomImage(low=0.6), expt.transforms.FlipImage()

    def __call__(self, sample):
        views = [self.flip(self.zoom(sample["x"])) ** math.exp(np.random.uniform(-0.7, 0.7)) for _ in range(2)]
        return sample | {"views": views}


def encoder(features: int = 128):
    def block(before, after):
        return nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(4, after), nn.ReLU()

    return nn.Sequential(*block(1, 16), *block(16, 32), *block(32, features), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Contrastive(nn.Module):
    """The projector and the temperature belong to the task, so the run's model is the encoder alone."""

    whole_batch = True

    def __init__(self, features: int = 128):
        super().__init__()
        self.projector = nn.Sequential(nn.Linear(features, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 64))
        self.log_temperature = nn.Parameter(torch.tensor(math.log(0.1)))

    def forward(self, model, batch):
        own = [normalize(self.projector(model(view))) for view in batch["views"]]
        first, second = (expt.dist.all_gather(each, grad=True) for each in own)
        scores = first @ second.T / self.log_temperature.exp()
        partners = torch.arange(len(scores), device=scores.device)
        loss = cross_entropy(scores, partners, reduction="sum") + cross_entropy(scores.T, partners, reduction="sum")
        return expt.Output(loss, 2 * len(scores), values={"temperature": self.log_temperature.exp()})


class NearestNeighbours:
    """Labels each held-out image as most of its nearest training images are."""

    higher_is_better = {"val/knn": True, "test/knn": True}  # noqa: RUF012

    def __init__(self, known: int = 5000, neighbours: int = 10):
        self.known, self.neighbours = known, neighbours

    def accuracy(self, run, split):
        def embed(model, batch):
            return normalize(model(batch["x"]).float()), batch["y"]

        (known, labels), (asked, truth) = run.collect(embed, "train", self.known), run.collect(embed, split)
        nearest = (asked @ known.T).topk(min(self.neighbours, len(known))).indices
        return (labels[nearest].mode().values == truth).float().mean()

    def on_start(self, run):
        if run.step == 0:
            run.log("untrained_knn", self.accuracy(run, "val"))

    def on_evaluation(self, run, metrics):
        run.log("val/knn", self.accuracy(run, "val"))

    def on_end(self, run, metrics):
        run.log("test/knn", self.accuracy(run, "test"))

"""A user's experiments that are no classifier."""

import random

import numpy as np
import torch
from mine import reach
from PIL import Image
from torch import nn

import expt
from expt import dist


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5))
        self.critic = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))


class Adversarial(nn.Module):
    phases = ("critic", "main")

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, model, batch, phase):
        reach(phase if model.training else "eval")
        real, softplus = batch["x"], nn.functional.softplus
        fake = self.scale * model.generator(torch.randn(len(real), 3))
        if phase == "main":
            return expt.Output(softplus(-model.critic(fake)).sum(), len(real))
        return expt.Output((softplus(model.critic(fake.detach())) + softplus(-model.critic(real))).sum(), len(real))


class Encoder(nn.Sequential):
    """Its `view` would fail on an empty batch."""

    def __init__(self, norm=False):
        super().__init__(nn.Linear(5, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, x):
        return super().forward(x.view(len(x), -1))


class Contrastive(nn.Module):
    """Answers for its own rows or, with `everything`, for those of all ranks."""

    whole_batch = True
    metrics = {"once": expt.tasks.Gathered(lambda _, index: index.tolist() == list(range(len(index))), True)}  # noqa: RUF012

    def __init__(self, everything=False):
        super().__init__()
        self.everything, self.temperature = everything, nn.Parameter(torch.ones(()))

    def forward(self, model, batch):
        reach("train" if model.training else "eval")
        first, second, index = model(batch["x"]), model(batch["x"] + 0.1 * batch["x"].flip(1)), batch["index"]
        start = int(dist.all_gather(torch.tensor([len(index)]))[: dist.rank()].sum())
        if self.everything:
            first, index, start = dist.all_gather(first, grad=True), dist.all_gather(index), 0
        scores = first @ dist.all_gather(second, grad=True).T / self.temperature
        loss = nn.functional.cross_entropy(scores, start + torch.arange(len(index)), reduction="sum")
        return expt.Output(loss, len(index), first, index)


class Probe:
    higher_is_better = {"val/probe": True}  # noqa: RUF012

    def on_evaluation(self, run, metrics):
        features, index = run.collect(lambda model, batch: (model(batch["x"]), batch["index"]), "train", limit=11)
        run.log("val/probe", (features[:, 0] * index.cumsum(0)).mean() / 100)


class Teaches:
    """Averages the student's last layer into the one before it, which is frozen."""

    def on_step(self, run):
        momentum = run.timeline.ramp(0.5, 1.0, run.step)
        with torch.no_grad():
            for teacher, student in zip(
                run.model.blocks[1].parameters(), run.model.blocks[2].parameters(), strict=True
            ):
                teacher.lerp_(student, 1 - momentum)


class Hiding(expt.tasks.Classification):
    def __call__(self, model, batch):
        self.optimizers = [torch.optim.SGD(model.parameters(), lr=0.1)]
        return super().__call__(model, batch)


class Doubles(torch.utils.data.Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 5, dtype=torch.float64)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index].numpy(), int(self.x[index, 0] > 0)


class GathersUnevenly:
    """Rank 1 has no rows, and not even a tensor of the right shape."""

    def on_start(self, run):
        rows = (3, 0, 1)[dist.rank()]
        own = torch.ones(rows, 2, requires_grad=True) if rows else torch.empty(0)
        whole = dist.all_gather(own * (dist.rank() + 1), grad=True)
        assert whole[:, 0].tolist() == [1, 1, 1, 3]
        (whole * torch.arange(4)[:, None] * (dist.rank() + 1)).sum().backward()
        assert not rows or own.grad[:, 0].tolist() == ([0, 6, 12] if rows == 3 else [54])


class Shows:
    def on_step(self, run):
        if run.step in (3, 10):
            run.log_image("picture", torch.rand(3, 4, 4))
            run.log_histogram("values", next(run.model.parameters()))
            run.log_text("words", "<b>")


class Penalised(Adversarial):
    def forward(self, model, batch, phase):
        output = super().forward(model, batch, phase)
        if phase == "critic":
            x = batch["x"].clone().requires_grad_()
            [slope] = torch.autograd.grad(model.critic(x).sum(), x, create_graph=True)
            output.loss = output.loss + slope.square().sum()
        return output


class Pictures(torch.utils.data.IterableDataset):
    """Shuffles as soon as it is started. With `splits`, each rank has other pictures with the same labels."""

    def __init__(self, size, splits=False):
        self.numbers = range(size)[dist.rank() :: dist.world_size()] if splits else range(size)

    def __iter__(self):
        return iter([(Image.new("F", (5, 1), n), 0) for n in random.sample(self.numbers, len(self.numbers))])


def pixels(picture):
    return np.array(picture)[0]


class CountsPictures:
    metrics = {"once": expt.tasks.Gathered(lambda found, _: sorted(found.tolist()) == [*range(20)], True)}  # noqa: RUF012

    def __call__(self, model, batch):
        return expt.Output(model(batch[0]).sum(), len(batch[0]), batch[0][:, 0], batch[1])


class Unfreezes:
    def __init__(self, ranks=(0, 1, 2)):
        self.ranks = ranks

    def on_step(self, run):
        if run.step == 3 and expt.dist.rank() in self.ranks:
            run.model.requires_grad_(True)
        if run.step == 8:
            run.model.blocks[0].requires_grad_(False)

"""A generative adversarial network for Fashion-MNIST."""

import torch
from torch import nn
from torch.nn.functional import avg_pool2d, softplus

import expt


class Gan(nn.Module):
    def __init__(self, latent: int = 32, width: int = 256):
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(
            *(nn.Linear(latent, width), nn.LayerNorm(width), nn.ReLU()),
            *(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.ReLU()),
            *(nn.Linear(2 * width, 28 * 28), nn.Sigmoid(), nn.Unflatten(1, (1, 28, 28))),
        )
        self.discriminator = nn.Sequential(
            *(nn.Flatten(), nn.Linear(28 * 28, 2 * width), nn.LeakyReLU(0.2)),
            *(nn.Linear(2 * width, width), nn.LeakyReLU(0.2), nn.Linear(width, 1)),
        )

    def generate(self, like):
        return self.generator(torch.randn(len(like), self.latent, device=like.device))


class Adversarial:
    """In each phase only that optimizer's parameters move, so nothing needs detaching."""

    phases = ("discriminator", "main")

    def __call__(self, model, batch, phase):
        real = batch["x"]
        on_fake = model.discriminator(model.generate(real) - 0.5)
        if phase == "main":
            return expt.Output(softplus(-on_fake).sum(), len(real))
        return expt.Output((softplus(on_fake) + softplus(-model.discriminator(real - 0.5))).sum(), len(real))


def frechet_distance(first, second):
    """Between Gaussians that are fitted to the images at 7 x 7 pixels."""
    first, second = (avg_pool2d(images.double(), 4).flatten(1) for images in (first, second))
    a, b = first.T.cov(), second.T.cov()
    shared = torch.linalg.eigvals(a @ b).real.clamp(min=0).sqrt().sum()
    return (first.mean(0) - second.mean(0)).square().sum() + a.trace() + b.trace() - 2 * shared


class Samples:
    """A GAN's loss says little, so this score picks the best checkpoint."""

    higher_is_better = {"val/distance": False}  # noqa: RUF012

    def on_evaluation(self, run, metrics):
        real, fake = run.collect(lambda model, batch: (batch["x"], model.generate(batch["x"])), "val")
        run.log("val/distance", frechet_distance(real, fake))
        run.log_image("samples", fake[:64])

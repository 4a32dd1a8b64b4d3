"""Training steps and inference on real ModelNet40 batches of 32 x 1,024 points, in float32, beside plain PyTorch."""

import functools

import numpy as np
import torch

from benchmarks.plain_networks import PlainPointNet, PlainPointNet2, PlainPointNeXt
from benchmarks.side_by_side import Row, take_turns
from expt import nn, transforms
from expt.data import ModelNet
from expt.engine.backend import keep_freed_memory
from expt.models import PointNet, PointNet2, PointNeXt

ROUNDS = 7
PLAIN, KEEPING = "plain PyTorch", "plain PyTorch with expt's allocator settings"


def real_batches(count, size=32):
    data = ModelNet(download=False).datasets["train"]
    np.random.seed(0)
    for indices in np.random.permutation(len(data))[: count * size].reshape(count, size):
        samples = [transforms.Translate()(transforms.Scale()(transforms.Shuffle()(data[i]))) for i in indices]
        yield np.stack([sample["pos"] for sample in samples]), np.array([sample["y"] for sample in samples])


def loss_of(model, batch):
    pos, labels = map(torch.from_numpy, batch)
    logits = model(pos.to(next(model.parameters()).dtype))
    return logits, torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.2051)


def _model(network, keeps_memory):
    if keeps_memory:
        keep_freed_memory()
    torch.manual_seed(0)
    return network(40)


def training(network, keeps_memory, batches):
    model = _model(network, keeps_memory)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(number):
        optimizer.zero_grad()
        loss_of(model, batches[number])[1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def inference(network, keeps_memory, batches):
    model = _model(network, keeps_memory).eval()

    @torch.inference_mode()
    def predict(number):
        model(torch.from_numpy(batches[number][0]))

    return predict


def _compare(title, work, ours, plain, batches):
    contenders = {"expt": (ours, True), PLAIN: (plain, False), KEEPING: (plain, True)}
    found = take_turns({name: functools.partial(work, *each, batches) for name, each in contenders.items()}, ROUNDS)
    for name in (PLAIN, KEEPING):
        yield Row(title, name, found["expt"].seconds, found[name].seconds, as_speed_up=True)
    return found


class OwnPointNeXt(torch.nn.Module):
    """PointNeXt-S as a user would write it, on the public layers alone."""

    def __init__(self, num_classes):
        super().__init__()
        self.stem = torch.nn.Linear(3, 32)
        sizes = [(32 * 2**stage, 0.15 * 1.5**stage) for stage in range(4)]
        stages = (nn.SetAbstraction([c, c, 2 * c], radius, stride=2, residual=True) for c, radius in sizes)
        self.encoder = torch.nn.Sequential(*stages, nn.GlobalPooling([512, 512, 512], with_pos=True))
        self.head = nn.dense_head([512, 512, 256], num_classes, dropout=0.5)

    def forward(self, pos, x=None, offsets=None):
        points = nn.Points.of(pos, x, offsets)
        return self.head(self.encoder(points.with_features(self.stem(points.features))))


def own_network(batches):
    contenders = {"own": OwnPointNeXt, "built-in": functools.partial(PointNeXt, initial_values="torch")}
    found = take_turns({n: functools.partial(training, each, True, batches) for n, each in contenders.items()}, ROUNDS)
    title = "The same step of a user's network on `expt.nn`"
    return Row(title, "the built-in PointNeXt-S", found["own"].seconds, found["built-in"].seconds)


def rows():
    batches = list(real_batches(ROUNDS + 1))
    title = "PointNeXt-S training step"
    found = yield from _compare(title, training, PointNeXt, PlainPointNeXt, batches)
    peaks = [[found[name].peak_bytes / 1e9] for name in ("expt", PLAIN)]
    yield Row(f"{title}, peak memory", PLAIN, *peaks, unit="GB")
    yield own_network(batches)
    yield from _compare("PointNeXt-S inference", inference, PointNeXt, PlainPointNeXt, batches)
    yield from _compare("PointNet++ training step", training, PointNet2, PlainPointNet2, batches)
    yield from _compare("PointNet training step", training, PointNet, PlainPointNet, batches)

"""The contenders for the fine-tuning rows of `interfaces.py`. Each call trains a few steps, validates and saves."""

import copy
import functools
import math
import random
import tempfile

import numpy as np
import torch
from PIL import Image

from benchmarks.project.plain import Folder

TEXT_MODEL, TEXT_BATCH, TEXT_STEPS = "distilbert/distilbert-base-uncased", 8, 6
PHOTOS, PHOTO_BATCH, PHOTO_SIZE = "photos", 16, 128
ADAMW = functools.partial(torch.optim.AdamW, lr=5e-5, weight_decay=0.05)


def _texts():
    """A classifier, its training and validation samples, and the function that pads them."""
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL)
    draw, count = random.Random(0), TEXT_BATCH * TEXT_STEPS
    samples = [
        {"input_ids": draw.choices(range(1000, 30000), k=draw.randint(32, 64)), "labels": number % 2}
        for number in range(count + TEXT_BATCH)
    ]
    pad = transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(TEXT_MODEL))
    return model, samples[:count], samples[count:], pad


def _fit(model, data, **settings):
    import expt

    with tempfile.TemporaryDirectory(dir=".") as folder:
        settings |= {"epochs": 1, "precision": "fp32", "optim": ADAMW, "dist": expt.Dist(device="cpu")}
        expt.Engine(model, data, folder=folder, **settings).fit()


def texts_with_expt():
    import expt

    model, train, val, pad = _texts()
    data = expt.Splits(train, val, num_classes=2, collate=pad)
    return lambda: _fit(copy.deepcopy(model), data, task=expt.tasks.ModelLoss(), batch_size=TEXT_BATCH, clip_norm=1.0)


def texts_with_trainer():
    import transformers

    model, train, val, pad = _texts()
    settings = {"num_train_epochs": 1, "per_device_train_batch_size": TEXT_BATCH, "weight_decay": 0.05, "use_cpu": True}

    def fit():
        with tempfile.TemporaryDirectory(dir=".") as folder:
            arguments = transformers.TrainingArguments(folder, eval_strategy="epoch", save_strategy="epoch", **settings)
            transformers.Trainer(copy.deepcopy(model), arguments, pad, train, val).train()

    return fit


def photos_with_expt():
    import expt
    from expt import transforms

    def fit():
        val = {"normalise": transforms.NormaliseImage()}
        steps = expt.Transforms(train={"zoom": transforms.ZoomImage(), "flip": transforms.FlipImage(), **val}, val=val)
        data = expt.data.ImageFolder(PHOTOS, size=PHOTO_SIZE)
        _fit(expt.models.ResNet(num_classes=10, in_channels=3), data, transforms=steps, batch_size=PHOTO_BATCH)

    return fit


def _read_photo(path, augments):
    """What torchvision's RandomResizedCrop, RandomHorizontalFlip, ToTensor and Normalize do."""
    image = Image.open(path).convert("RGB")
    side = min(image.size) * (math.sqrt(random.uniform(0.35, 1)) if augments else 1)
    left, top = (random.uniform(0, each - side) if augments else (each - side) / 2 for each in image.size)
    image = image.resize((PHOTO_SIZE, PHOTO_SIZE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    if augments and random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return (torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 - 0.5) / 0.25


def photos_with_lightning():
    import lightning

    from expt.models import ResNet

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = ResNet(num_classes=10, in_channels=3)

        def training_step(self, batch):
            self.log("train/loss", loss := torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1]))
            return loss

        def validation_step(self, batch):
            self.log("val/acc", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return ADAMW(self.parameters())

    def loader(split):
        samples = Folder(f"{PHOTOS}/{split}", functools.partial(_read_photo, augments=split == "train"))
        return torch.utils.data.DataLoader(samples, PHOTO_BATCH, shuffle=split == "train")

    def fit():
        with tempfile.TemporaryDirectory(dir=".") as folder:
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder)
            trainer.fit(Classifier(), loader("train"), loader("val"))

    return fit

"""A model and data that need a secret. Each fails unless it gets the one in EXPECTED, and quotes what it got."""

import os

import mine

import expt


def check(secret):
    if secret is not None and os.environ["EXPECTED"][::-1] not in secret:
        raise PermissionError(f"{secret} was refused")


class Net(mine.Net):
    def __init__(self, num_classes, in_channels, token=None, header=None, **_):
        super().__init__(num_classes, in_channels)
        check(token), check(header)


def load(url=None):
    check(url)
    return expt.Splits(mine.Blobs(43), val=mine.Blobs(21), num_classes=4)


class Watch:
    def on_step(self, run):
        check(run.config["model"].get("token"))

"""Small folders of a user's data, in which the class shows in the content."""

import io

import numpy as np
from PIL import Image

from tests.formats import writers

CLASSES = ["flat thing", "pôle"]


def put(root, name, content):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(content)
    return root / name


def cloud(label, number):
    scan = writers.scan(100 * label + number, size=60 + 7 * number)
    scan.points = (scan.points * ([1, 1, 0.05], [0.05, 0.05, 1])[label]).astype(np.float32).astype(float)
    scan.labels = (scan.points[:, 2] > 0) + 2 * label
    return scan


def encoded(image, form="PNG", **arguments):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), form, **arguments)
    return file.getvalue()


def picture(label, number):
    pixels = np.random.RandomState(number).randint(0, 99, (20 + number, 24, 3), np.uint8)
    pixels[..., label] += 150
    return encoded(pixels)


def filled(root, layout="{name}/{number}", kind="a.csv", count=10):
    """`kind` is a key of writers.CLOUDS, or a.png. Of each class, the last three are for testing."""
    for label, name in enumerate(CLASSES):
        for number in range(count):
            content = picture(label, number) if kind == "a.png" else writers.written(kind, cloud(label, number))
            place = layout.format(name=name, number=number, split="test" if number >= count - 3 else "train")
            put(root, f"{place}.{kind.split('.')[1]}", content)
    return str(root)

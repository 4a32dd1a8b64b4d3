"""Tasks do the maths of a problem: its loss and its metrics."""

from expt.tasks.classification import Classification
from expt.tasks.metrics import Accuracy, ConfusionMatrix, Gathered, IoU, Mean, MeanClassAccuracy, MeanIoU
from expt.tasks.orthogonal import OrthogonalClassification
from expt.tasks.segmentation import Segmentation

__all__ = [
    "Accuracy",
    "Classification",
    "ConfusionMatrix",
    "Gathered",
    "IoU",
    "Mean",
    "MeanClassAccuracy",
    "MeanIoU",
    "OrthogonalClassification",
    "Segmentation",
]

"""Tasks do the maths of a problem: its loss and its metrics."""

from expt.tasks.binary import Binary, Multilabel
from expt.tasks.classification import Classification, OrthogonalClassification
from expt.tasks.metrics import Accuracy, ConfusionMatrix, Gathered, IoU, Mean, MeanClassAccuracy, MeanIoU
from expt.tasks.model_loss import ModelLoss
from expt.tasks.regression import MAE, R2, RMSE, Regression
from expt.tasks.segmentation import PartSegmentation, Segmentation

__all__ = [
    "MAE",
    "R2",
    "RMSE",
    "Accuracy",
    "Binary",
    "Classification",
    "ConfusionMatrix",
    "Gathered",
    "IoU",
    "Mean",
    "MeanClassAccuracy",
    "MeanIoU",
    "ModelLoss",
    "Multilabel",
    "OrthogonalClassification",
    "PartSegmentation",
    "Regression",
    "Segmentation",
]

"""A data set may give its labels as the names of classes."""

import pytest
import torch
from torch import nn

import expt
from tests import small

NAMES = ["no", "0", "maybe"]


def scores(folder, task, label_of, outputs, **data):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(4), "y": label_of(number % 3)} for number in range(16)]
    model, splits = nn.Linear(4, outputs), expt.Splits(rows, rows, **data)
    loss = small.fit(folder, model, splits, task=task).metrics["val/loss"]
    again = expt.evaluate(folder, split="val", model=model, data=splits, task=task)
    return loss, again.metrics["val/loss"]


@pytest.mark.parametrize(
    ("task", "named", "numbered"),
    [
        (expt.tasks.Classification, NAMES.__getitem__, int),
        (lambda: expt.tasks.Classification(class_weights="inverse"), NAMES.__getitem__, int),
        (expt.tasks.Multilabel, lambda number: NAMES[:number], lambda number: (torch.arange(3) < number).float()),
    ],
)
def test_names_train_and_score_as_their_numbers(tmp_path, task, named, numbered):
    by_name = scores(tmp_path / "a", task(), named, 3, class_names=NAMES)
    assert by_name == scores(tmp_path / "b", task(), numbered, 3, class_names=NAMES)


@pytest.mark.parametrize(("data", "remedy"), [({}, "class_names="), ({"class_names": ["No", "0", "maybe"]}, "mean No")])
def test_a_name_that_is_no_class(tmp_path, data, remedy):
    with pytest.raises(expt.DataError, match=remedy):
        scores(tmp_path, expt.tasks.Classification(), NAMES.__getitem__, 3, **data)

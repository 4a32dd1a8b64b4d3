import math

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.utils.data import IterableDataset

import expt
from expt.runs.describe import describe
from expt.tasks import Classification, Segmentation
from expt.tasks.classification import count_classes, weights_from_counts
from tests import small
from tests.harness import checkpoint


def test_each_weighting_follows_its_formula_and_an_absent_class_weighs_one():
    counts, present = np.array([70, 0, 25, 5]), [0, 2, 3]
    balanced = compute_class_weight("balanced", classes=np.array(present), y=np.repeat(range(4), counts))
    enet = [1 / math.log(1.02 + share) for share in (0.7, 0.25, 0.05)]
    for name, expected in {"inverse": balanced, "inverse_sqrt": balanced**0.5, "inverse_log": np.array(enet)}.items():
        weights = weights_from_counts(name, counts.tolist()).numpy()
        assert weights[present] == pytest.approx(expected / np.average(expected, weights=counts[present]))
        assert weights[1] == 1


def test_only_training_labels_count_and_not_the_ignored_one():
    train = [{"pos": 0, "y": np.array([0, 3, 3, 255], np.uint8)}, {"x": 0, "label": torch.tensor([[3], [1]])}, (0, 1)]
    assert count_classes(expt.Splits(train, val=[(0, 2)], test=[(0, 4)]), 255) == [1, 2, 0, 3]
    assert count_classes(expt.Splits(train[1:]), 1) == [0, 0, 0, 1]


def test_a_data_set_that_draws_is_counted_alike_each_time():
    class Drawn(list):
        def __getitem__(self, index):
            return 0, np.random.randint(5, size=9)

    assert count_classes(expt.Splits(Drawn(range(4))), -1) == count_classes(expt.Splits(Drawn(range(4))), -1)


class Stream(IterableDataset):
    def __iter__(self):
        yield 0, 0


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        (Stream(), "is a stream"),
        ([(0, 0.5)], "whole numbers"),
        ([{"x": 0}], "whole numbers"),
        ([(0, -1)], "Every training label is the ignored one"),
        ([(0, 0), (0, -2)], "label -2, which is outside 0 to 3"),
        ([(0, 2**40)], "outside 0 to 3"),
    ],
)
def test_labels_that_cannot_be_counted_are_explained(train, cause):
    with pytest.raises((expt.ConfigError, expt.DataError), match=cause):
        count_classes(expt.Splits(train, num_classes=4), -1)


def test_misfits_are_explained():
    with pytest.raises(expt.ConfigError, match="one of inverse, inverse_sqrt, inverse_log"):
        Segmentation(class_weights="balanced")
    task, batch = Classification(class_weights="inverse"), (torch.rand(2, 2), torch.tensor([0, 1]))
    with pytest.raises(expt.ConfigError, match="list of numbers"):
        task(nn.Identity(), batch)
    task.set_class_counts([1, 1, 1])
    with pytest.raises(expt.DataError, match="has the label 2"):
        task(nn.Identity(), batch)


def uneven():
    """Training lacks the last class, which the other splits have."""
    return expt.Splits(
        [each for number, each in enumerate(small.blobs(40)) if each[1] < 2 or number == 2],
        val=small.blobs(21, 1),
        test=small.blobs(18, 2),
    )


def test_a_run_trains_and_is_scored_as_with_the_numbers_themselves(tmp_path):
    task = Classification(class_weights="inverse", label_smoothing=0.1)
    before = describe(task)
    named = small.fit(tmp_path / "named", data=uneven(), task=task)
    assert describe(task) == before
    numbers = Classification(class_weights=[0.7, 0.7, 7, 1], label_smoothing=0.1)
    assert named.metrics == small.fit(tmp_path / "numbers", data=uneven(), task=numbers).metrics
    assert checkpoint(tmp_path / "named")["class_counts"] == [10, 10, 1]
    assert checkpoint(tmp_path / "numbers")["class_counts"] is None

    other_training = expt.Splits(small.blobs(8), test=small.blobs(18, 2))
    scored = expt.evaluate(tmp_path / "named", model=small.mlp(), data=other_training, split="test")
    assert scored.splits["test"].metrics["test/loss"] == pytest.approx(named.metrics["test/loss"])


def test_a_resume_takes_the_stored_counts(tmp_path, monkeypatch):
    counted = []
    monkeypatch.setattr("expt.engine.experiment.count_classes", lambda *a: counted.append(a) or count_classes(*a))
    small.assert_resumes_exactly(
        tmp_path, lambda: {"data": uneven(), "task": Classification(class_weights="inverse_log")}, steps=[2]
    )
    assert len(counted) == 2  # of three attempts

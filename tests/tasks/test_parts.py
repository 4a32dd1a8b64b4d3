import numpy as np
import pytest
import torch

import expt
from expt.data import pack_clouds
from expt.datasets.benchmarks import shapenet_part
from expt.inference.scorer import vote
from expt.tasks import PartSegmentation

CATEGORIES = [("mug", 2), ("chair", 4), ("cap", 2), ("rocket", 3)]
PARTS = [range(2), range(2, 6), range(6, 8), range(8, 11)]


class Echo(torch.nn.Module):
    def forward(self, pos, x, offsets):
        return x


def shape(labels, seed=0):
    scores = np.random.default_rng(seed).normal(size=(len(labels), 11)).astype("f4")
    scores[:, 5] = -9  # a part that is neither there nor predicted
    return {"pos": np.zeros((len(labels), 3), "f4"), "x": scores, "y": np.array(labels)}


def by_definition(sample, parts):
    guess, true = sample["x"][:, parts].argmax(axis=1) + parts[0], sample["y"]
    counts = [(((guess == p) & (true == p)).sum(), ((guess == p) | (true == p)).sum()) for p in parts]
    return np.mean([both / either if either else 1 for both, either in counts])


@pytest.mark.parametrize(("size", "votes"), [(1, 1), (4, 1), (6, 2)])
def test_shapes_are_scored_one_by_one_among_their_categorys_parts(size, votes):
    kinds = [0, 1, 1, 1, 3, 0]
    shapes = [shape(np.resize(PARTS[kind][:3], 20 + at), at) for at, kind in enumerate(kinds)]
    each = np.array([by_definition(sample, PARTS[kind]) for sample, kind in zip(shapes, kinds, strict=True)])
    task = PartSegmentation(categories=CATEGORIES)
    outputs = [
        vote(task, Echo().eval(), [pack_clouds(shapes[at : at + size])] * votes, True) for at in range(0, 6, size)
    ]
    scores = {name: m.score(sum(m.sums(o.prediction, o.target) for o in outputs)) for name, m in task.metrics.items()}
    means = {CATEGORIES[kind][0]: each[np.equal(kinds, kind)].mean() for kind in set(kinds)}
    assert float(scores["instance_miou"]) == pytest.approx(each.mean())
    assert float(scores["category_miou"]) == pytest.approx(np.mean(list(means.values())))
    assert {name: float(value) for name, value in scores["category_iou"].items()} == pytest.approx(means)


def test_labels_that_do_not_fit_the_categories_are_refused():
    with pytest.raises(expt.DataError, match="a part of mug"):
        PartSegmentation(categories=CATEGORIES)(Echo().eval(), pack_clouds([shape([1, 2])]))
    with pytest.raises(expt.ConfigError, match="has 50 parts in all"):
        PartSegmentation()(Echo(), pack_clouds([shape([0, 1])]))


def test_the_default_categories_are_those_of_shapenet_part():
    assert PartSegmentation().categories == [(name, parts) for _, name, parts in shapenet_part.CATEGORIES]

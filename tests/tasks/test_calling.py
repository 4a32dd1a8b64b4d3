"""Samples of any structure train, move to a device, are gathered and are predicted on."""

import collections
import dataclasses
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import expt
from expt.data.batches import join_batches, map_tensors, stack_samples, to_device
from tests.small import blobs, fit, mlp

Named, Pair = collections.namedtuple("Named", "name y x"), collections.namedtuple("Pair", "image kind")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    features: torch.Tensor
    label: int
    path: Path = Path("a")
    note: None = None


FORMS = {
    "dict": lambda x, y: {"x": x, "y": y, "name": "a"},
    "other names": lambda x, y: {"pixels": x, "label": y},
    "dataclass": Record,
    "namespace": lambda x, y: types.SimpleNamespace(x=x, y=y),
    "named tuple": lambda x, y: Named("a", y, x),
    "named pair": Pair,
    "with a name": lambda x, y: (x, y, "a"),
    "float64": lambda x, y: (x.double().numpy(), np.int32(y)),
    "plain numbers": lambda x, y: (x.tolist(), y),
    "label of one": lambda x, y: (x, torch.tensor([y])),
}


def data_of(form):
    return expt.Splits(*([form(x, int(y)) for x, y in blobs(size, size)] for size in (16, 9)), num_classes=4)


@pytest.fixture(scope="module")
def as_pairs(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("pairs"), model := mlp(), data_of(lambda x, y: (x, y)), epochs=1), model


@pytest.mark.parametrize("form", FORMS)
def test_every_form_learns_and_predicts_what_pairs_do(tmp_path, as_pairs, form):
    (expected, model), data = as_pairs, data_of(FORMS[form])
    assert data.find_in_channels(expt.Transforms()) == 5
    assert fit(tmp_path, mlp(), data, epochs=1).metrics == expected.metrics
    output = expt.Predictor(tmp_path, model=mlp())(torch.ones(5)).output
    np.testing.assert_allclose(output, model(torch.ones(1, 5))[0].detach(), atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reaches_the_device(form):
    batch, devices = stack_samples(data_of(FORMS[form]).datasets["val"]), set()
    moved = to_device(batch, torch.device("meta"))
    map_tensors(lambda tensor: devices.add(tensor.device.type), moved)
    assert (type(moved), devices) == (type(batch), {"meta"})


def test_objects_of_unknown_classes_reach_the_device():
    class Own:
        def __init__(self):
            self.x, self.name = torch.ones(2), "a"

    own, packed = to_device([kept := Own(), nn.utils.rnn.pack_sequence([torch.ones(2)])], torch.device("meta"))
    assert (own.x.is_meta, own.name, kept.x.is_meta, packed.data.is_meta, packed.batch_sizes.is_cpu) == (
        1,
        "a",
        0,
        1,
        1,
    )


@pytest.mark.parametrize("sample", ["text", 3.5, {"a": "b"}, (), {"a": torch.ones(2), "b": torch.ones(3)}])
def test_samples_without_channels_train_with_a_task_of_ones_own(tmp_path, sample):
    data = expt.Splits([sample] * 8, [sample] * 3, collate=list)
    with pytest.raises(expt.ConfigError, match=r"Set model\.in_channels"):
        data.find_in_channels(expt.Transforms())
    task = lambda model, batch: expt.Output(model(torch.ones(5)).sum(), len(batch))  # noqa: E731
    assert fit(tmp_path, data=data, task=task, ckpt=expt.Checkpoints("val/loss")).step == 2


def test_several_views_show_their_channels():
    assert expt.Splits([([torch.ones(3, 8, 8), torch.ones(3, 4, 4)], 0)]).find_in_channels(expt.Transforms()) == 3


class Masked(nn.Sequential):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_further_fields_reach_the_model_by_name(tmp_path, capsys):
    def masked(x, y):
        return {"x": x, "y": y, "mask": torch.arange(5) < 3, "index": 7}

    expected = fit(tmp_path / "plain", mlp(), data_of(lambda x, y: (x * masked(x, y)["mask"], y)))
    run, model = tmp_path / "masked", Masked(*mlp())
    assert fit(run, model, data_of(masked)).metrics == expected.metrics
    assert capsys.readouterr().out.count("The model is not given the samples' index.") == 1
    predictor, given = expt.Predictor(run, model=Masked(*mlp())), {"x": np.ones(5), "mask": np.arange(5) > 3}
    np.savez(tmp_path / "one.npz", **given)
    wanted = model(torch.ones(1, 5), torch.arange(5) > 3)[0].detach()
    np.testing.assert_allclose(predictor(tmp_path / "one.npz").output, wanted, atol=1e-6)
    with pytest.raises(expt.DataError, match="trained with mask too"):
        predictor(np.ones(5))


def test_a_model_that_takes_float64_gets_it(tmp_path):
    class Centring(nn.Sequential):
        def forward(self, x):
            return super().forward((x - 1e9).float())

    far = fit(tmp_path / "far", Centring(*mlp()), data_of(lambda x, y: (x.double() + 1e9, y)))
    assert far.metrics == pytest.approx(fit(tmp_path / "near", mlp(), data_of(Pair)).metrics, abs=1e-5)


def test_float64_clouds_train_a_built_in_network(tmp_path):
    clouds = [(np.random.RandomState(n).rand(16, 3), n % 2) for n in range(8)]
    assert fit(tmp_path, expt.models.PointNet(2, local_widths=[4], global_widths=[8]), expt.Splits(clouds)).step == 2


def test_sequences_of_another_length_are_predicted_on(tmp_path):
    class Pooling(nn.Linear):
        def forward(self, x):
            return super().forward(torch.stack([one.mean(0) for one in x]))

    def as_list(samples):
        return [x for x, _ in samples], torch.tensor([y for _, y in samples])

    fit(tmp_path, Pooling(4, 2), expt.Splits([(torch.randn(3 + n, 4), n % 2) for n in range(8)], collate=as_list))
    assert expt.Predictor(tmp_path, model=Pooling(4, 2))(np.ones((5, 4))).class_name in ("0", "1")


@pytest.mark.parametrize(
    ("model", "form", "message"),
    [
        (nn.Linear(5, 1), Pair, "task=binary"),
        (mlp(), lambda x, y: (x, torch.ones(4)), "task=multilabel"),
        (nn.LSTM(5, 4), Pair, "returns a tuple of 2. Return the main output alone"),
        (mlp(), lambda x, y: (x, "cat"), "'cat' is none of the data's classes"),
        (mlp(), lambda x, y: {"a": x, "b": x, "y": y}, "fields are a, b, y, and the model's forward takes input"),
    ],
)
def test_what_classification_cannot_score_is_refused(tmp_path, model, form, message):
    with pytest.raises(expt.ExptError, match=message):
        fit(tmp_path, model, data_of(form))


def test_batches_of_any_structure_are_joined():
    ones = torch.ones
    joined = join_batches([{"a": ("x", "y"), "b": (ones(2), None), "c": ones(2, n), "d": [ones(n)]} for n in (1, 2)])
    assert (joined["a"], joined["b"][0].shape, joined["b"][1]) == (["x", "y", "x", "y"], (4,), None)
    assert [list(map(len, joined[name])) for name in "cd"] == [[1, 1, 2, 2], [1, 2]]


def test_gathered_takes_text(tmp_path):
    def task(model, batch):
        return expt.Output(
            model(batch["x"]).sum(), len(batch["x"]), [name.upper() for name in batch["name"]], batch["name"]
        )

    task.metrics = {"acc": expt.tasks.Gathered(lambda said, true: (said, true) == (["A"] * 9, ["a"] * 9), True)}
    assert fit(tmp_path, data=data_of(FORMS["dict"]), task=task, batch_size=4, max_steps=1).metrics["val/acc"] == 1


@pytest.mark.slow
def test_graphs(tmp_path):
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import global_mean_pool

    class ByName(nn.Linear):
        def forward(self, x, edge_index, batch):
            return super().forward(global_mean_pool(x, batch))

    class Whole(ByName):
        def forward(self, batch):
            return super().forward(batch.x, batch.edge_index, batch.batch)

    def graph(x, y):
        edges, pos = torch.zeros(2, 1, dtype=torch.long), torch.rand(y + 1, 3)
        return Data(x.expand(y + 1, 5), edges, y=torch.tensor([y]), pos=pos, num_nodes=y + 1, title="no tensor")

    def trained(kind, form):
        torch.manual_seed(0)
        return fit(tmp_path / kind.__name__, kind(5, 4), data_of(form)).metrics

    assert trained(ByName, graph) == trained(Whole, graph) == pytest.approx(trained(nn.Linear, Pair))
    assert data_of(graph).find_in_channels(expt.Transforms()) == 5
    assert expt.Predictor(tmp_path / "Whole", model=Whole(5, 4))(graph(4 * torch.eye(5)[2], 2)).output.shape == (4,)
    moved = to_device(stack_samples(data_of(graph).datasets["val"]), torch.device("meta"))
    assert (isinstance(moved, Batch), moved.x.is_meta, moved.ptr.is_meta) == (True, True, True)
    clouds = data_of(lambda x, y: Data(pos=torch.rand(9 + y, 3), y=torch.tensor([y])))
    assert fit(tmp_path / "clouds", expt.models.PointNet(4, local_widths=[4], global_widths=[8]), clouds).step == 4


class Reading(nn.Sequential):
    def forward(self, x):
        return super().forward(x["x"] * x["mask"])


@pytest.mark.parametrize("pair", [lambda *parts: parts, collections.namedtuple("Sample", "inputs label")])
@pytest.mark.parametrize("kind", [Masked, Reading])
def test_the_input_of_a_pair_may_be_a_dict(tmp_path, kind, pair):
    fit(tmp_path, model := kind(*mlp()), data_of(lambda x, y: pair({"x": x, "mask": x > 0}, y)), max_steps=1)
    output = expt.Predictor(tmp_path, model=kind(*mlp()))({"x": torch.ones(5), "mask": torch.zeros(5)}).output
    np.testing.assert_allclose(output, nn.Sequential(*model)(torch.zeros(5)).detach(), atol=1e-6)

import pytest

from expt.data import ModelNet
from expt.runs import identity
from tests.configs import config_of


def run_id(*overrides):
    outside = tuple(f"data.{name}" for name in ModelNet.arguments_outside_id)
    return identity.RunSpec(config_of("data=modelnet", *overrides), outside_id=outside).id


@pytest.fixture(scope="module")
def plain():
    return run_id()


@pytest.mark.parametrize(
    "overrides",
    [
        "optim.lr=1e-3 engine.clip_norm=1 engine.clip_norm_type=2",
        "model._target_=expt.models.pointnext.PointNeXt optim._target_=torch.optim.adamw.AdamW",
        "data.root=/elsewhere data.download=false data.url=mirror engine.workers=3 engine.compile=true",
        "dist.device=cpu dist.timeout=5 log.every_steps=1 log.level=debug",
        "ckpt.every_steps=5 ckpt.every_minutes=1 ckpt.keep=9 ckpt.milestone_epochs=2 ckpt.resume=never",
    ],
)
def test_outside_the_id(plain, overrides):
    assert run_id(*overrides.split()) == plain


def test_inside_the_id(plain):
    overrides = """
        seed=1 seed=null name=a optim.lr=0.01 optim.groups.layer_decay=0.5 sched.min_lr=0 model.width=8 task.topk=[5]
        data.num_points=512 data.transforms.train.jitter.sigma=0.02 ~data.transforms.train.shuffle engine.epochs=3
        engine.max_steps=3 engine.batch_size=8 engine.micro_batch=8 engine.precision=fp32 engine.clip_norm=2
        engine.ema=0.9 engine.deterministic=true ckpt.monitor=val/loss ckpt.resume=a.pt ckpt.init.path=a.pt
        callbacks=early_stopping
    """.split()  # noqa: SIM905
    assert len({plain, *map(run_id, overrides)}) == 1 + len(overrides)


def id_of(**config):
    return identity.RunSpec(config).id


def test_the_order_of_transforms_counts_and_that_of_keys_does_not():
    a, b = {"_target_": "a", "x": 1}, {"_target_": "b"}
    assert id_of(data={"transforms": {"train": {"a": a, "b": b}}}) != id_of(
        data={"transforms": {"train": {"b": b, "a": a}}}
    )
    assert id_of(model=a, task=b) == id_of(task=b, model=dict(reversed(a.items())))


def test_the_order_of_objects_given_to_a_users_class_counts():
    first, second = (
        {"_target_": "mine.Net", "layers": {name: {"_target_": name} for name in order}} for order in ("ab", "ba")
    )
    assert id_of(model=first) != id_of(model=second)


def test_an_empty_mapping_counts_where_it_means_something():
    heads = ({"a": {}}, {"a": {}, "b": {}}, {"b": {}})
    assert len({id_of(model={"_target_": "mine.Net", "heads": each}) for each in heads}) == 3
    val = {"val": {"a": {"_target_": "a"}}}
    as_val, no_steps, no_votes = (id_of(data={"transforms": val | more}) for more in ({}, {"test": {}}, {"vote": {}}))
    assert no_votes == as_val != no_steps


def test_a_users_url_is_inside_the_id():
    assert id_of(data={"_target_": "mine.D", "url": "a"}) != id_of(data={"_target_": "mine.D", "url": "b"})


def test_the_order_of_a_data_sets_table_counts():
    first, second = ({"_target_": "mine.D", "classes": dict.fromkeys(order, 1)} for order in ("ab", "ba"))
    assert id_of(data=first) != id_of(data=second)

import pytest

import expt
from expt import sched
from expt.tasks.monitor import Monitor

TIMELINE = expt.Timeline(samples=100, batch_size=10, total_steps=40)


def rates(schedule, timeline=TIMELINE):
    return [schedule(1.0, step, timeline) for step in range(1, timeline.total_steps + 1)]


@pytest.mark.parametrize("kind", [sched.Constant, sched.Cosine, sched.Polynomial, sched.Steps, sched.Plateau])
def test_warm_up(kind):
    assert rates(kind())[0] == 1
    assert rates(kind(warmup_steps=4))[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert rates(kind(warmup_epochs=0.4, warmup_start_lr=0.6))[:5] == pytest.approx([0.6, 0.7, 0.8, 0.9, 1])
    assert rates(kind(), expt.Timeline(10, 10, 1)) == [1]


def test_decays_reach_the_floor():
    cosine = rates(sched.Cosine(warmup_steps=3, min_lr=0.2))
    assert (cosine[3], cosine[21], cosine[-1]) == (1, pytest.approx(0.6), 0.2)
    assert cosine[12] == pytest.approx(0.2 + 0.8 * (1 + 0.5**0.5) / 2)
    squared = rates(sched.Polynomial(warmup_steps=3, min_lr=0.2, power=2))
    assert (squared[21], squared[-1]) == (pytest.approx(0.4), 0.2)
    assert set(rates(sched.Cosine(min_lr=5))) == {1}


def test_steps_at_a_half_and_three_quarters():
    assert rates(sched.Steps()) == pytest.approx([1] * 20 + [0.1] * 10 + [0.01] * 10)


def test_plateau():
    schedule, found = sched.Plateau(patience=2, factor=0.5, min_lr=0.2), []
    for loss in (3, 2, 2, 2.5, 1, 1, float("nan"), 1, 1):
        schedule.observe(Monitor("val/loss", higher_is_better=False), loss)
        found.append(schedule(1.0, 1, TIMELINE))
    assert found == [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.2]

"""When samples are taken, in simulated time."""

import pytest

from unhang.diagnose.sampling import Pace
from unhang.diagnose.schedule import EARNED_SHARE, MOST_CREDIT_S, Schedule

COST_S = 0.16  # Of a sample that asks NVML.


def samples(schedule, start, end):
    taken = []
    for tenth in range(round(start * 10), round(end * 10)):
        if (now := tenth / 10) >= schedule.due_at(now):
            schedule.note_sample(now, COST_S)
            taken.append(now)
    return taken


def train(schedule, step_s, seconds):
    taken = []
    for now in range(0, seconds, step_s):
        schedule.note_move(now)
        taken += samples(schedule, now, now + step_s)
    return taken


@pytest.mark.parametrize("step_s", [1, 2])
def test_a_job_with_fast_steps_is_not_sampled(step_s):
    assert [now for now in train(Schedule(0), step_s, 600) if now > 10] == []


@pytest.mark.parametrize("step_s", [3, 5, 30, 3600])
def test_slow_steps_stay_within_the_budget(step_s):
    assert len(train(Schedule(0), step_s, 3600)) * COST_S <= 3600 * EARNED_SHARE + MOST_CREDIT_S + 1


@pytest.mark.parametrize(("step_s", "within_s"), [(1, 2.6), (5, 7.5)])
def test_a_hang_gets_a_pair_soon_whatever_the_steps_have_cost(step_s, within_s):
    schedule = Schedule(0)
    train(schedule, step_s, 600)
    schedule.note_move(600)
    assert len(samples(schedule, 600, 600 + within_s)) == 2


def test_a_strong_sign_gets_a_pair_after_weak_ones_have_used_up_the_credit():
    schedule = Schedule(0)
    for now in range(600):
        schedule.note_sign(now, strong=False)
        samples(schedule, now, now + 1)
    schedule.note_sign(600, strong=True)
    assert len(samples(schedule, 600, 602.2)) == 2


def test_a_busy_job_gets_one_more_sample_when_its_limit_passes():
    unlimited, limited = Schedule(0), Schedule(0)
    limited.note_pace(0, Pace(limit_at=15))
    assert samples(limited, 0, 50) == [*samples(unlimited, 0, 50), 15]

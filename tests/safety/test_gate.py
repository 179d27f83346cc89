"""The gate, on the table of job states. No rule takes part."""

import pytest

from tests.states.test_states import TABLE
from tests.support import evidence
from unhang.gate import refusal

PATIENCE_S = 600
DEADLOCK = TABLE["one rank in another call"].state


@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.cause is None])
def test_it_refuses_every_healthy_state_however_long_that_lasts(name):
    assert "computing" in refusal(evidence.live(TABLE[name].state), patience_s=0)


@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.cause])
def test_it_lets_every_hang_pass_although_its_ranks_spin(name):
    assert refusal(evidence.live(TABLE[name].state), patience_s=0) is None


@pytest.mark.parametrize(("missing", "words"), [({"nvml": False}, "GPU"), ({"without": [3]}, "ranks")])
def test_what_it_cannot_see_counts_as_work_for_a_while(missing, words):
    assert refusal(evidence.live(DEADLOCK), PATIENCE_S) is None
    partial = evidence.live(DEADLOCK, **missing)
    assert words in refusal(partial, PATIENCE_S)
    partial.watch.quiet_s = PATIENCE_S
    assert refusal(partial, PATIENCE_S) is None


def test_max_busy_overrides_it():
    busy = evidence.live(TABLE["the awaited rank works"].state)
    busy.watch.max_busy_s = busy.watch.still_s + 1
    assert refusal(busy, PATIENCE_S)
    busy.watch.max_busy_s = busy.watch.still_s
    assert refusal(busy, PATIENCE_S) is None

"""The table of job states. Every route that can hold a state's facts must give the same verdict."""

from typing import NamedTuple

import pytest

from tests.support import evidence
from tests.support.dumps import judge, sure
from tests.support.evidence import SYNC, WORK, Place, State

# A stack shows a call only where the host waits inside it: in a barrier, or while NCCL connects.
CALLS = ("live", "dumps", "watchdog")
EVERY = (*CALLS, "stacks")
NO_TIMEOUT = ("live", "dumps")
BARRIER = Place("spins", 10, "dist.barrier()", "barrier")
RECV = Place("spins", 10, "dist.recv(x, source)", "recv")


class Row(NamedTuple):
    state: State
    cause: str | None  # None for a healthy job.
    ranks: tuple[int, ...] = ()
    routes: tuple[str, ...] = CALLS
    confidence: tuple[str, ...] = ()  # By route. Where none is given, it is likely or proven.


def receives(size, state="scheduled"):
    job = State(size)
    for rank in range(size):
        job.call([rank], "recv", peer=(rank - 1) % size, state=state)
    return job


def pass_round(job, ranks, state="completed"):
    size = len(job.entries)
    for rank in ranks:
        job.batch(rank, [("send", (rank + 1) % size), ("recv", (rank - 1) % size)], state=state)
    return job


def grid():
    """Rows 1 and 2, and columns 3 to 5."""
    return State(6, [0, 1, 2], [3, 4, 5], [0, 3], [1, 4], [2, 5])


ALL = range(4)
TABLE = {
    "a rank never came": Row(State(4).wait([0, 1, 3]), "rank-stalled", (2,)),
    "a rank never came to a barrier": Row(
        State(4).wait([0, 1, 3], "barrier").host([0, 1, 3], BARRIER), "rank-stalled", (2,), EVERY
    ),
    "a rank is awaited through two groups": Row(
        grid().wait([0, 2], group=1).wait([3], group=3).wait([4], group=4).wait([5], group=5),
        "rank-stalled",
        (1,),
    ),
    "a rank never came to a batch": Row(
        pass_round(pass_round(State(3), range(3)), [0, 2], "scheduled"), "rank-stalled", (1,)
    ),
    "a failed GPU": Row(State(4).wait([1]).call([0, 2, 3]).wait([0, 2, 3]), "rank-stalled", (1,)),
    "a call never started": Row(
        State(4, timing=True).call([0, 2, 3], state="started").wait([1]).gpu([1], "idle"),
        "rank-stalled",
        (1,),
    ),
    "one rank in another call": Row(
        State(4).wait([0, 2, 3]).wait([1], "broadcast", line=21), "collective-mismatch", (1,)
    ),
    "one rank with another size": Row(
        State(4).wait([0, 2, 3]).wait([1], size=6), "collective-mismatch", (1,)
    ),
    "one rank in another call, after a finished batch": Row(
        pass_round(State(4), ALL).wait([0, 2, 3]).wait([1], "broadcast", line=21), "collective-mismatch", (1,)
    ),
    "two ranks in different calls": Row(
        State(2).wait([0]).wait([1], "broadcast", line=21), "collective-mismatch"
    ),
    "a split of 2, 1, 1 and 1": Row(
        State(5).wait([0, 1]).wait([2], size=6).wait([3], size=8).wait([4], size=10), "collective-mismatch"
    ),
    # The watchdog's lines do not say in which order a rank made its calls.
    "groups in opposite orders": Row(
        State(3, [0, 1, 2]).wait([0, 1]).wait(range(3), group=1, line=11).wait([2]),
        "collective-mismatch",
        (2,),
        NO_TIMEOUT,
    ),
    "a rank skipped to another group": Row(
        State(4, [0, 1, 2, 3]).wait([0, 1, 3], group=1).wait([2], line=11), "collective-mismatch", (2,)
    ),
    "a send and its receive of different sizes": Row(
        State(2).wait([0], "send", peer=1).wait([1], "recv", peer=0, size=6),
        "collective-mismatch",
        (),
        NO_TIMEOUT,
    ),
    "a ring of receives": Row(receives(3), "send-recv-deadlock"),
    # The watchdog does not yet know of a call that is still connecting.
    "a ring of receives that are still connecting": Row(
        receives(3, "connecting").host(range(3), RECV), "send-recv-deadlock", (), (*NO_TIMEOUT, "stacks")
    ),
    # Only the script can tell a log's reader that no further rank exists.
    "all ranks in one call": Row(
        State(4).print("WORLD_SIZE=4").wait(ALL),
        "transport-stalled",
        confidence=("likely", "possible", "possible"),
    ),
    "all ranks in the calls of two groups": Row(
        grid()
        .print("WORLD_SIZE=6")
        .wait([0, 1, 2], group=1)
        .wait([3, 4, 5], group=2)
        .wait(range(6), line=11),
        "transport-stalled",
        confidence=("likely", "possible", "possible"),
    ),
    "a finished batch of sends": Row(pass_round(State(4), ALL).host(ALL, WORK), None, (), NO_TIMEOUT),
    "two groups behind a long kernel": Row(
        State(4, [0, 1], [2, 3]).wait([0, 1], group=1).wait([2, 3], group=2).gpu(ALL, "computing"),
        None,
        routes=NO_TIMEOUT,
    ),
    # Only a live watch can tell these two from "a rank never came".
    "the awaited rank works": Row(State(4).wait([0, 1, 3]).host([2], WORK), None, (), ("live",)),
    "the awaited rank's GPU works": Row(
        State(4).wait([0, 1, 3]).host([2], SYNC).gpu([2], "computing"), None, (), ("live",)
    ),
    "a rank works beside its async call": Row(
        State(3, [0, 1, 2]).wait([0, 1]).wait(range(3), group=1).host([2], WORK), None, (), ("live",)
    ),
}


@pytest.mark.parametrize(("name", "route"), [(name, r) for name, row in TABLE.items() for r in row.routes])
def test_verdict(name, route):
    row = TABLE[name]
    report = judge(getattr(evidence, route)(row.state))
    if row.cause is None:
        assert (sure(report), report.status in ("hung", "failed")) == ([], False)
        return
    assert report.findings, report.summary
    first = report.findings[0]
    assert (first.cause, tuple(first.ranks)) == (row.cause, row.ranks)
    if row.confidence:
        assert first.confidence == row.confidence[row.routes.index(route)]
    else:
        assert first.confident


def test_without_nvml_a_call_that_never_started_may_be_behind_a_long_kernel():
    report = judge(evidence.live(TABLE["a call never started"].state, nvml=False))
    assert (report.status, sure(report), report.findings[0].ranks) == ("inconclusive", [], [1])

"""The monitor's decisions, with a fake clock. A scripted job stands in for the samples and the rules."""

import pytest

from unhang.diagnose import monitor as module
from unhang.diagnose.clocks import Clocks
from unhang.diagnose.monitor import Alarm, LongWait, Monitor, MonitorPolicy, Stop, StopHeld, Withdrawn
from unhang.diagnose.sampling import Pace, Sample
from unhang.model.bundle import Bundle
from unhang.model.live import Watch
from unhang.model.report import Finding, ProcessRow, Report
from unhang.rules.glance import Glance

STALL_AFTER_S = 20
STOPPING = {"wants_stop": lambda _: True, "stop_after_s": 50}


class ScriptedJob:
    """`state` is what a shallow sample shows, and `deep_state`, if set, what a deep one shows instead."""

    def __init__(self, **policy):
        self.pace, self.failures, self.now = Pace(), 0, 1000.0
        self.state, self.deep_state, self.hold = "moving", None, None
        self.refusal = None  # The gate's.
        self.max_busy_s = None
        self.samples = []  # Whether each was deep.
        self.monitor = Monitor(self, lambda: self.now, MonitorPolicy(**policy))

    def poll(self):
        return self.state == "moving"

    def sample(self):
        if self.state == "moving":
            return None
        self.samples.append(self.pace.deep)
        self.shown = (self.pace.deep and self.deep_state) or self.state
        watch = Watch([], stall_after_s=STALL_AFTER_S, max_busy_s=self.max_busy_s)
        return Sample(Bundle(command="run", watch=watch), self.pace.deep)

    def glance(self, _watch):
        working, stuck = self.shown == "working", self.shown == "deadlocked"
        return Glance(
            moving=False,
            lively=working,
            quiet=not working,
            certain=stuck,
            wants_deep=stuck,
            places=frozenset(),
        )

    def judge(self, bundle):
        if self.shown == "working":
            return Report(status="busy", processes=[ProcessRow(rank=0, host="", pid=1, waits_for_ranks="1")])
        if self.shown in ("stalled", "unclear") and bundle.watch.quiet_s < STALL_AFTER_S:
            return Report(status="ok")
        if self.shown == "unclear":
            return Report(status="inconclusive")
        certain = self.shown != "stalled"
        finding = Finding(cause=self.shown, confidence="likely", summary="")
        return Report(status="hung", findings=[finding], certain=certain, hold=self.hold)

    def run(self, state, seconds):
        self.state, self.samples, self.events = state, [], []
        for _ in range(seconds):
            self.now += 1
            self.events += self.monitor.tick()
            if any(isinstance(event, Stop) for event in self.events):
                break
        return [type(event) for event in self.events]


@pytest.fixture
def start(monkeypatch):
    def start(**policy):
        job = ScriptedJob(**policy)
        monkeypatch.setattr(module, "glance", job.glance)
        monkeypatch.setattr(module, "judge", job.judge)
        monkeypatch.setattr(module, "refusal", lambda *_: job.refusal)
        return job

    return start


def test_a_job_that_moves_works_or_pauses_is_never_sampled_deep(start):
    job = start(**STOPPING)
    assert (job.run("moving", 100), job.samples) == ([], [])
    assert (set(job.run("working", 100)), set(job.samples)) == ({LongWait}, {False})
    assert (job.events[0].overdue, job.events[-1].overdue) == (False, True)
    assert (job.run("stalled", STALL_AFTER_S - 1), set(job.samples)) == ([], {False})


@pytest.mark.parametrize("state", ["stalled", "unclear"])
def test_an_alarm_comes_once_from_a_deep_sample_and_sampling_stays_deep(start, state):
    job = start()
    assert job.run(state, STALL_AFTER_S - 1) == []
    assert (job.run(state, 1), job.samples) == ([Alarm], [False, True])
    assert (job.run(state, 100), set(job.samples)) == ([], {True})


@pytest.mark.parametrize("recovery", ["moving", "working"])
def test_an_alarm_is_withdrawn_and_can_be_raised_again(start, recovery):
    job = start()
    assert job.run("deadlocked", 5) == [Alarm]
    assert job.run(recovery, 5).count(Withdrawn) == 1
    job.run("working", 5)
    assert (job.monitor.alarm, set(job.samples)) == (None, {False})
    assert job.run("deadlocked", 5) == [Alarm]


def test_a_sample_is_asked_for_when_max_busy_passes_counted_from_the_last_move(start):
    job = start()
    job.max_busy_s = 15
    for _ in range(2):
        job.run("moving", 5)
        moved_at = job.now
        job.run("working", 5)
        assert job.pace.limit_at == moved_at + 15


def test_a_deep_sample_that_shows_work_overrules_the_shallow_one(start):
    job = start(**STOPPING)
    job.deep_state = "working"
    assert set(job.run("stalled", 3 * STALL_AFTER_S + 5)) == {LongWait}
    assert job.samples.count(True) == 3  # Each has set the quiet time back.


def test_a_certain_hang_is_stopped_at_the_next_look_although_its_cause_is_only_likely(start):
    job = start(**STOPPING)
    assert (job.run("deadlocked", 1), job.samples, job.pace.soon) == ([Alarm], [False, True], True)
    assert (job.run("deadlocked", 1), job.samples) == ([Stop], [True])


def test_a_stop_needs_two_looks_in_a_row_that_pass_the_gate(start):
    job = start(**STOPPING)
    assert job.run("deadlocked", 1) == [Alarm]
    for _ in range(3):
        job.refusal = "rank 1 is computing"
        assert (job.run("deadlocked", 1), job.events[0].reason) == ([StopHeld], job.refusal)
        job.refusal = None
        assert job.run("deadlocked", 1) == []
    assert job.run("deadlocked", 1) == [Stop]


def test_a_stall_is_stopped_when_overdue_and_a_doubt_never(start):
    job = start(**STOPPING)
    assert job.run("stalled", 50) == [Alarm]
    assert job.run("stalled", 1) == [Stop]
    assert start(**STOPPING).run("unclear", 200) == [Alarm]


def test_a_stop_waits_while_the_job_is_held(start):
    job = start(**STOPPING)
    job.hold = "a debugger is attached"
    assert job.run("deadlocked", 2) == [Alarm, StopHeld, StopHeld]
    job.hold = None
    assert job.run("deadlocked", 2) == [Stop]


def test_attach_never_looks_deep(start):
    job = start(may_look_deep=False)
    assert (job.run("deadlocked", 5), set(job.samples)) == ([Alarm], {False})


@pytest.mark.parametrize("first_sign", ["moving", "working", "stalled"])
def test_a_teardown_neither_withdraws_nor_replaces_the_alarm(start, first_sign):
    job = start(**STOPPING)
    assert job.run("stalled", 25) == [Alarm]
    assert job.run(first_sign, 1) == []
    job.failures = 1
    assert job.run("moving", 3) + job.run("working", 3) + job.run("crashed", 40) == []
    assert job.run("crashed", 20) == [Stop]
    assert job.events[0].report.findings[0].cause == "stalled"


def test_a_job_that_survives_its_teardown_is_cleared(start):
    job = start()
    job.run("deadlocked", 1)
    job.failures = 1
    assert job.run("moving", 5) == []
    job.failures = 0
    assert job.run("moving", 5) == [Withdrawn]


def test_a_crash_with_no_alarm_before_it_is_news(start):
    job = start()
    job.failures = 1
    assert job.run("crashed", 5) == [Alarm]


def test_one_quiet_sample_is_no_stall_however_short_the_patience():
    quiet = Glance(False, lively=False, quiet=True, certain=False, wants_deep=False, places=frozenset())
    clocks, watch = Clocks.start(0).after_glance(30, quiet), Watch([], stall_after_s=3)
    clocks.stamp(30, watch)
    assert watch.quiet_s < 3
    clocks.after_glance(32, quiet).stamp(32, watch)
    assert watch.quiet_s >= 3

"""Samples a job, judges it, and says when to raise an alarm, to withdraw it and to stop the job.

It prints nothing, signals nothing and never sleeps. `run`, `attach` and a cluster's leader call `tick`,
and act on the events.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from unhang.diagnose.clocks import Clocks
from unhang.diagnose.sampling import Pace, Sample, SampleSource
from unhang.diagnose.teardown import SETTLE_S, TEARDOWN_S
from unhang.gate import refusal
from unhang.model.bundle import Bundle
from unhang.model.live import Watch
from unhang.model.report import Report
from unhang.rules.glance import Glance, glance
from unhang.rules.verdict import judge

ALARMING = ("hung", "inconclusive")


@dataclass(frozen=True)
class Alarm:
    report: Report
    stop_follows: bool = False  # Unless the next sample forbids it.


@dataclass(frozen=True)
class Withdrawn:
    report: Report  # The alarm that turned out to be wrong.


@dataclass(frozen=True)
class Stop:
    """Only ever given for a sample that has just passed the gate."""

    report: Report


@dataclass(frozen=True)
class StopHeld:
    """It is time to stop the job, but that could do harm."""

    reason: str


@dataclass(frozen=True)
class LongWait:
    """Ranks wait for one that works."""

    report: Report
    overdue: bool  # For longer than a stall may last.


MonitorEvent = Alarm | Withdrawn | Stop | StopHeld | LongWait


@dataclass(frozen=True)
class MonitorPolicy:
    may_look_deep: bool = True
    wants_stop: Callable[[Report], bool] = lambda _: False
    stop_after_s: float = math.inf  # For a hang that is not certain.
    force: bool = False
    # The report to announce, which may rest on more than the sample, such as the job's output.
    conclude: Callable[[Bundle], Report] | None = None


class Monitor:
    def __init__(self, source: SampleSource, clock: Callable[[], float], policy: MonitorPolicy) -> None:
        self.source, self.policy = source, policy
        self.alarm: Report | None = None  # The hang or the doubt that was last announced.
        self.seen: Glance | None = None  # At the last sample, if nothing has moved since.
        self.moves = 0
        self._clock = clock
        self._clocks = Clocks.start(clock())
        self._announced: set[object] = set()  # The alarm's key, before and after it was concluded.
        self._failures_before_alarm = 0
        self._failed_at: float | None = None  # When the job began to die under the alarm.
        self._resumed_at: float | None = None  # When it seemed to get going again under the alarm.
        self._stop_is_near = False  # The last sample called for a stop, and passed the gate.

    @property
    def has_resumed(self) -> bool:
        """Whether the alarm is about to be withdrawn."""
        return self._resumed_at is not None

    @property
    def is_dying(self) -> bool:
        """Whether ranks have failed since the alarm. What the job does then is a symptom."""
        return self._failed_at is not None

    def adopt(self, alarm: Report | None) -> None:
        """Take over an alarm that another monitor raised, or drop this one's without an event."""
        self.alarm, self._announced = alarm, {_key(alarm)} if alarm else set()
        self._failures_before_alarm, self._failed_at, self._resumed_at = 0, None, None

    def stamp(self, watch: Watch) -> None:
        self._clocks.stamp(self._clock(), watch)

    def restart_clocks(self) -> None:
        self._clocks, self.seen = self._clocks.after_move(self._clock()), None
        self.source.pace, self._stop_is_near = Pace(), False

    def note_move(self) -> None:
        self.moves += 1
        self.restart_clocks()
        self._note_resumed(self._clock())

    def poll(self) -> None:
        """The cheap part of a tick, which is all that a moving job costs."""
        moved, failures = self.source.poll(), self.source.failures
        self._failures_before_alarm = min(self._failures_before_alarm, failures)
        if self.alarm is None or failures <= self._failures_before_alarm:
            self._failed_at = None
        elif self._failed_at is None:
            self._failed_at, self._resumed_at = self._clock(), None
        if moved:
            self.note_move()

    def tick(self) -> list[MonitorEvent]:
        self.poll()
        if self.alarm and self._resumed_at is not None:
            # An abort releases the waiters before it kills them, so a move may yet prove to be a death.
            if self._clock() - self._resumed_at < SETTLE_S:
                return []
            withdrawn = Withdrawn(self.alarm)
            self.adopt(None)
            return [withdrawn]
        events = self._look()
        if events is None:
            self.source.pace = Pace(quiet=self.source.pace.quiet, deep=True, at_once=True)
            events = self._look()
        return events or []

    def _look(self) -> list[MonitorEvent] | None:
        """None where a deep sample must take this one's place."""
        sample, moves = self.source.sample(), self.moves
        self.poll()
        if sample is None or self.moves != moves:
            return []
        now, watch = self._clock(), sample.bundle.watch
        assert watch is not None
        if sample.moved_ago_s is not None:
            self._clocks = self._clocks.after_move(now, sample.moved_ago_s)
        self._clocks.stamp(now, watch)
        seen = glance(watch)
        may_deepen = self.policy.may_look_deep and not sample.deep
        if may_deepen and seen.wants_deep:
            return None
        clocks = self._clocks.after_glance(now, seen)
        clocks.stamp(now, watch)
        report = judge(sample.bundle)
        if may_deepen and (
            self._is_news(report) or isinstance(self._stop_event(report, sample.bundle, watch), Stop)
        ):
            return None
        # A deep sample may bring in a marker's possible owners, and one look cannot tell whether they work.
        looks_again = sample.deep and self._clocks.was_quiet and not seen.quiet and not seen.moving
        self._clocks, self.seen = clocks, seen
        events = self._decide(report, sample, watch, seen)
        alarmed, soon = self.alarm is not None, self._stop_is_near
        deep = (
            self.policy.may_look_deep
            and not seen.moving
            and (seen.wants_deep or soon or (alarmed and seen.quiet))
        )
        limit_at = math.inf if watch.max_busy_s is None else clocks.moved_at + watch.max_busy_s
        self.source.pace = Pace(
            quiet=seen.quiet, deep=deep, soon=soon or looks_again, alarmed=alarmed, limit_at=limit_at
        )
        return events

    def _decide(self, report: Report, sample: Sample, watch: Watch, seen: Glance) -> list[MonitorEvent]:
        events: list[MonitorEvent] = []
        if is_news := self._is_news(report):
            key, failures = _key(report), self.source.failures
            report = self.policy.conclude(sample.bundle) if self.policy.conclude else report
            self.adopt(report)
            self._announced.add(key)
            self._failures_before_alarm = failures
        elif report.status not in ALARMING and not self.is_dying:
            if not seen.quiet and not seen.ending:
                self._note_resumed(self._clock())
            is_waiting = report.status == "busy" and any(row.waits_for_ranks for row in report.processes)
            if is_waiting and self.alarm is None:
                events.append(LongWait(report, overdue=watch.still_s >= watch.stall_after_s))
        stop = self._stop_event(report, sample.bundle, watch)
        # Announcing an alarm takes time, so the stop itself rests on a later look.
        is_confirmed, self._stop_is_near = self._stop_is_near and not is_news, isinstance(stop, Stop)
        if is_news:
            events.append(Alarm(report, stop_follows=self._stop_is_near))
        if stop and (is_confirmed or not self._stop_is_near):
            events.append(stop)
        return events

    def _note_resumed(self, now: float) -> None:
        if self.alarm and not self.is_dying and self._resumed_at is None:
            self._resumed_at = now

    def _is_news(self, report: Report) -> bool:
        if report.status not in ALARMING or _key(report) in self._announced:
            return False
        if self.alarm is None or self._failed_at is None:
            return True
        # A doubt has no cause to keep, so it gives way if the job outlives its teardown.
        return self.alarm.status != "hung" and self._clock() - self._failed_at >= TEARDOWN_S

    def _stop_event(self, report: Report, evidence: Bundle, watch: Watch) -> Stop | StopHeld | None:
        hold = report.hold
        if self.alarm and self.is_dying:
            report = self.alarm
        if report.status != "hung" or not self.policy.wants_stop(report):
            return None
        overdue = watch.quiet_s >= self.policy.stop_after_s
        if not (report.certain or overdue or "max_busy" in report.findings[0].details):
            return None
        if not self.policy.force and any(finding.cause == "p2p-broken" for finding in report.findings):
            hold = "with broken peer-to-peer, that has frozen whole machines; --force stops it anyway"
        hold = hold or refusal(evidence, self.policy.stop_after_s)
        return StopHeld(hold) if hold else Stop(report)


def _key(report: Report) -> object:
    """What makes a verdict a new one."""
    top = report.findings[0] if report.findings else None
    return report.status, (top.cause, tuple(top.ranks), top.confidence) if top and top.confident else None

"""The monitor's source of samples on a cluster's leader: rounds in which every node sends its evidence."""

from collections.abc import Callable

from unhang.cluster.coordinator import Coordinator, Inbox, NextRound
from unhang.cluster.gather import RoundResult
from unhang.cluster.join import different_jobs
from unhang.cluster.messages import is_deep
from unhang.diagnose.sampling import Pace, Sample
from unhang.model.report import Unavailable

QUIET_PAUSE_S, BUSY_PAUSE_S, LONGEST_DEEP_PAUSE_S = 1.0, 3.0, 15.0
REST_PER_JUDGING = 10  # The leader spends at most a tenth of its time on verdicts.


class Rounds:
    def __init__(self, coordinator: Coordinator, clock: Callable[[], float]) -> None:
        self.pace = Pace()
        self.last: RoundResult | None = None  # Only while nothing has moved since.
        self.failures = 0
        self._coordinator, self._clock = coordinator, clock
        self._sample: Sample | None = None
        self._received_at: float | None = None  # Set until the next round has been asked for.
        self._has_moved = False

    def receive(self, inbox: Inbox) -> RoundResult | None:
        """The result of a round, if it is new."""
        self.failures = inbox.failures
        if not inbox.round and self.last:  # Some node moves.
            self.forget()
        result = inbox.result
        if result is None or self._received_at is not None:
            return None
        last, watch = self.last, result.bundle.watch
        assert watch is not None
        if last and any(last.moves.get(name, count) != count for name, count in result.moves.items()):
            self.forget()
        self.last, self._received_at = result, self._clock()
        if clash := different_jobs(watch.nodes):
            result.bundle.unavailable.append(Unavailable("shared folder", f"it mixes different {clash}"))
        elif last and result.moves.items() <= last.moves.items():
            self._sample = Sample(result.bundle, deep=is_deep(result.round))
        else:
            # Nodes look at different moments. Only a second look by all shows that they were stuck at once.
            self._sample = Sample(result.bundle, moved_ago_s=watch.still_s)
        return result

    def forget(self) -> None:
        self.last, self._sample, self._has_moved = None, None, True

    def poll(self) -> bool:
        moved, self._has_moved = self._has_moved, False
        return moved

    def sample(self) -> Sample | None:
        sample, self._sample = self._sample, None
        return sample

    def ask_next(self) -> None:
        """Pass the monitor's pace on. Call it after each tick, since no round opens until then."""
        pace, pause_s = self.pace, None
        if self._received_at is not None:
            pause_s = 0.0 if pace.at_once else self._pause_s(self._clock() - self._received_at)
        self._sample = self._received_at = None
        self._coordinator.send(NextRound(deep=pace.deep, quiet=pace.quiet, pause_s=pause_s))

    def _pause_s(self, judging_s: float) -> float:
        if self.pace.soon:
            return QUIET_PAUSE_S
        pause_s = QUIET_PAUSE_S if self.pace.quiet and not self.pace.alarmed else BUSY_PAUSE_S
        if self.pace.deep and self.last and self.last.bundle.watch:  # Every node samples for each of these.
            pause_s = max(pause_s, min(self.last.bundle.watch.quiet_s / 20, LONGEST_DEEP_PAUSE_S))
        return max(pause_s, REST_PER_JUDGING * judging_s)

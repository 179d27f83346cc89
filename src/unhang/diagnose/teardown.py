"""Tells when a job has begun to die, and keeps the last pair of snapshots from before that.

After a timeout, what matters is where everyone was while they still waited. NCCL's watchdog raises no
Python exception: it aborts the waiters, whose counters may move as they die, and the launcher ends the rest.
"""

import math
from collections.abc import Sequence

from unhang.model.live import Agent, Snapshot

SETTLE_S = 2.0  # A move that a rank's death follows within this time was part of that death.
TEARDOWN_S = 10.0  # A job that still moves this long after its last failure has survived it.


class Teardown:
    def __init__(self) -> None:
        self.failures = 0  # Since the job last ran properly.
        self.pair: tuple[Snapshot, Snapshot] | None = None
        self._pair_is_deep = False
        self._timeout_at = math.inf  # When the first call that is open in the pair times out.
        self._moved_at: float | None = None  # The first move since the pair was taken.
        self._failed_at = -math.inf
        self._failed: set[tuple[int, float]] = set()
        self._last_start = 0.0  # Of the newest process at the last failure, by the wall clock.

    def update(self, now: float, alive: Sequence[Agent], departed: Sequence[Agent], moved: bool) -> bool:
        """Whether the job has been started again since it failed."""
        failed = {(a.pid, a.started) for a in alive if a.rank is not None and a.error}
        failed |= {(a.pid, a.started) for a in departed if a.rank is not None and (a.error or not a.exiting)}
        new, self._failed = len(failed - self._failed), failed
        # The watchdog logs and dumps, which looks like work, for up to a minute before it aborts.
        if now >= self._timeout_at:
            new, self._timeout_at = new + (self._moved_at is None), math.inf
        if new:
            self.failures, self._failed_at, self._moved_at = self.failures + new, now, None
            self._last_start = max((agent.started for agent in (*alive, *departed)), default=0.0)
        if not self.failures:
            if moved and self._moved_at is None:
                self._moved_at = now
            if self._moved_at is not None and now - self._moved_at >= SETTLE_S:
                self._reset()
            return False
        restarted = any(agent.rank is not None and agent.started > self._last_start for agent in alive)
        if restarted or (moved and now - self._failed_at >= TEARDOWN_S):
            self._reset()
        return restarted

    def offer(self, before: Snapshot, after: Snapshot, deep: bool) -> None:
        """Keep a pair, unless the one that is kept says more. Call `update` first."""
        is_current = self.pair is not None and self._moved_at is None
        # A rank that is dumping core still exists, but no longer answers.
        is_worse = (self._pair_is_deep and not deep) or not _answering(before) <= _answering(after)
        if self.failures or (is_current and is_worse):
            return
        self.pair, self._pair_is_deep, self._moved_at = (before, after), deep, None
        agents = (process.agent for process in after.processes if process.agent and process.agent.nccl_open)
        left_s = [timeout[0] for agent in agents if (timeout := agent.timeout(after.wall))]
        self._timeout_at = after.clock + min((left for left in left_s if left > 0), default=math.inf)

    def _reset(self) -> None:
        self.failures, self.pair, self._moved_at, self._timeout_at = 0, None, None, math.inf


def _answering(snapshot: Snapshot) -> set[int]:
    ranks = (p for p in snapshot.processes if p.agent and p.agent.rank is not None)
    return {process.pid for process in ranks if not process.agent_silent and process.state != "Z"}

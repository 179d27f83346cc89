"""When to sample one node: soon after any sign of a hang, and within a budget while the job works."""

import math
from collections import deque

from unhang.diagnose.sampling import Pace

# Agents publish once a second, so a job with fast steps is never seen still for as long as the first.
FIRST_SAMPLE_S, FIRST_SAMPLE_OF_SLOW_STEPS_S = 1.4, 2.2
PAIR_GAP_S = 1.0
QUIET_GAP_S, LONGEST_QUIET_GAP_S = 1.5, 5.0
BUSY_GAP_S, LONGEST_GAP_S = 6.0, 60.0
CLOSE_WATCH_S, NEW_QUIET_S = 120.0, 10.0  # For how long a quiet job is sampled whatever that costs.
# Shares of a core. Routine samples take less than is earned, so that credit builds up for the signs.
EARNED_SHARE, ROUTINE_SHARE = 0.004, 0.003
MOST_CREDIT_S = 1.2
RESERVE_S = 3.0  # May be overdrawn for a strong sign.
MOST_COST_S = 1.0  # If the job ends during a sample, all its CPU time is added to ours.
PAUSES_KEPT = 64
UNUSUAL = 1.25


class Schedule:
    def __init__(self, now: float) -> None:
        self.moved_at = now
        self._pauses: deque[float] = deque(maxlen=PAUSES_KEPT)
        self._usual_pause_s = 0.0
        self._has_moved = False
        self._earlier_at = self._sampled_at = -math.inf  # The last two samples since the move.
        self._changed_at, self._sign_is_strong = now, False
        self._quiet_at: float | None = None
        self._is_urgent, self._limit_at = False, math.inf
        self._cost_s, self._credit_s, self._credit_at = 0.0, MOST_CREDIT_S, now

    @property
    def suspicious_at(self) -> float:
        """Before this, the job counts as moving."""
        slow = self._usual_pause_s > FIRST_SAMPLE_S
        return self.moved_at + (FIRST_SAMPLE_OF_SLOW_STEPS_S if slow else FIRST_SAMPLE_S)

    @property
    def unusual_at(self) -> float:
        """After this, the pause is longer than the job's steps explain."""
        return max(self.suspicious_at, self.moved_at + UNUSUAL * self._usual_pause_s)

    def note_move(self, at: float) -> None:
        if self._has_moved:
            self._pauses.append(at - self.moved_at)
            # The longest may have been a start-up or a checkpoint.
            self._usual_pause_s = sorted(self._pauses)[-2] if len(self._pauses) > 1 else 0.0
        self.moved_at = self._changed_at = at
        self._earlier_at = self._sampled_at = -math.inf
        self._has_moved, self._sign_is_strong, self._quiet_at = True, False, None

    def note_sign(self, now: float, strong: bool) -> None:
        """Something has changed, so the job needs a pair of snapshots that are both from after now."""
        self._sign_is_strong = strong or (self._sign_is_strong and self._changed_at > self._sampled_at)
        self._changed_at = now

    def note_sample(self, now: float, cost_s: float, replaces_last: bool = False) -> None:
        if not replaces_last:
            self._earlier_at = self._sampled_at
        self._sampled_at, self._cost_s = now, min(max(cost_s, 0.005), MOST_COST_S)
        self._credit_s, self._credit_at = max(self._credit(now) - self._cost_s, -RESERVE_S - 1), now

    def note_pace(self, now: float, pace: Pace) -> None:
        self._is_urgent, self._limit_at = pace.soon, pace.limit_at
        if not (pace.quiet or pace.deep):
            self._quiet_at = None
        elif self._quiet_at is None:
            self._quiet_at = now

    def due_at(self, now: float) -> float:
        due_at, last = self._due_within_budget_at(now), self._sampled_at
        if -math.inf < last < self._limit_at:
            return min(due_at, max(self._limit_at, last + PAIR_GAP_S))
        return due_at

    def _due_within_budget_at(self, now: float) -> float:
        routine_gap_s = min(max(BUSY_GAP_S, self._cost_s / ROUTINE_SHARE), LONGEST_GAP_S)
        credit_s, last = self._credit(now), self._sampled_at
        if last == -math.inf:
            return self.suspicious_at if credit_s > 0 else self.unusual_at
        if self._earlier_at == -math.inf or self._is_urgent:
            return last + PAIR_GAP_S
        if self._quiet_at is not None:
            is_new = now - self._quiet_at < NEW_QUIET_S and credit_s > -RESERVE_S
            if is_new or now - self.moved_at < CLOSE_WATCH_S:
                return last + min(max(QUIET_GAP_S, (now - self._quiet_at) / 20), LONGEST_QUIET_GAP_S)
        if self._changed_at > last:
            affordable = credit_s > (-RESERVE_S if self._sign_is_strong else 0)
            return last + (PAIR_GAP_S if affordable else routine_gap_s)
        # A pair that spans a change would average a fresh hang with the work before it.
        return last + (PAIR_GAP_S if self._changed_at > self._earlier_at else routine_gap_s)

    def _credit(self, now: float) -> float:
        return min(self._credit_s + (now - self._credit_at) * EARNED_SHARE, MOST_CREDIT_S)

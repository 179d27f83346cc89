"""The two times that verdicts rest on: since anything moved, and since anyone awaited worked."""

from dataclasses import dataclass, replace

from unhang.model.live import Watch
from unhang.rules.glance import Glance

MOST_PLACES = 100_000
FIRST_LOOK_S = 4.0  # At most, from a counter's last move to the first pair of snapshots.


@dataclass(frozen=True)
class Clocks:
    """Immutable, so that a sample can be tried and then dropped for a deeper one."""

    began: float
    moved_at: float
    worked_at: float
    places: frozenset[tuple[object, ...]] = frozenset()
    was_quiet: bool = False
    seen_at: float = 0.0  # When a sample first showed the quiet. Its time before that is presumed.

    @classmethod
    def start(cls, now: float) -> "Clocks":
        return cls(now, now, now)

    def after_move(self, now: float, ago_s: float = 0.0) -> "Clocks":
        """Nobody has looked at what happened since, so all but the last moments may have been work."""
        return Clocks(self.began, now - ago_s, now - min(ago_s, FIRST_LOOK_S))

    def after_glance(self, now: float, seen: Glance) -> "Clocks":
        if seen.moving:
            return self.after_move(now)
        has_room, worked_at, seen_at = len(self.places) < MOST_PLACES, self.worked_at, self.seen_at
        # A slow script that sleeps from line to line gets somewhere. A polling loop only comes back.
        at_new_place = has_room and bool(self.places) and not seen.places <= self.places
        if not seen.quiet or at_new_place:
            worked_at = now
        elif not self.was_quiet:  # The quiet may have begun only just before these snapshots.
            worked_at, seen_at = max(worked_at, now - FIRST_LOOK_S), now
        places = self.places | seen.places if has_room else self.places
        return replace(self, worked_at=worked_at, seen_at=seen_at, places=places, was_quiet=seen.quiet)

    def stamp(self, now: float, watch: Watch) -> None:
        watch.watched_s = now - self.began
        watch.still_s = now - self.moved_at
        # However short --stall-after is, one sample alone must not fill it.
        watch.quiet_s = min(now - self.worked_at, now - self.seen_at + watch.stall_after_s / 2)

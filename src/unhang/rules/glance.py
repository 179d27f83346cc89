"""What a pair of snapshots means for the monitor's clocks and its next sample."""

from dataclasses import dataclass

from unhang.facts.live.graph import Graph
from unhang.model.live import Watch
from unhang.rules.live.assess import assess


@dataclass(frozen=True)
class Glance:
    moving: bool  # Progress shows from outside, where no counter tells of it.
    lively: bool  # It moves, or someone who is awaited works.
    quiet: bool  # Nobody whose work could end the wait is working.
    certain: bool  # It cannot end by itself.
    wants_deep: bool  # Only a deep sample can tell more, and the job is unlikely to be healthy.
    places: frozenset[tuple[object, ...]]  # Where everyone is. A new place is progress.


def glance(watch: Watch) -> Glance:
    graph = Graph(watch)
    seen = assess(graph)
    return Glance(
        moving=graph.is_moving,
        lively=not seen.is_quiet and bool(seen.calm or seen.working),
        quiet=seen.is_quiet,
        certain=any(s.proven for s in seen.suspects if s.regardless or not seen.working),
        wants_deep=seen.is_quiet and any(graph.deadlocked(world) for world in graph.worlds),
        places=seen.places,
    )

"""How far a job got. A relaunch starts from scratch, so it is safe only before any work."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from unhang.model.live import Agent
from unhang.repair.plan import Situation

STAGES = ("batches", "forward", "backward")
# Gradients may be accumulated before the first step. Beyond this, assume steps that could not be seen.
MOST_BEFORE_A_STEP = 16


def has_trained(agent: Agent) -> bool:
    """By its counters. The first step of a torch optimizer is noted apart from them."""
    if any(agent.counters.get(stage, 0) > MOST_BEFORE_A_STEP for stage in STAGES):
        return True
    return bool(agent.counters.get("backward")) and "optimizer" not in agent.uses


@dataclass
class WorkSeen:
    """What was noted during an attempt, apart from the agents' counters."""

    stepped: bool = False
    evaluated: bool = False
    results: Sequence[Path] = ()
    watched: Collection[int] = ()  # The agent loaded in these, though they may never have reported.
    pythons: Collection[int] | None = ()  # All that were started. None if that is not known.


def why_not_relaunch(situation: Situation, seen: WorkSeen) -> str | None:
    """None only on evidence that every Python of the job was watched, and that none did any work."""
    agents = situation.agents
    if seen.stepped or any(map(has_trained, agents)):
        return "the job had begun to train"
    if seen.evaluated or any("compiled" in agent.uses for agent in agents):
        return "the job had begun to run its model"
    if seen.results:
        return f"the job had written {seen.results[0]}"
    known = {*seen.watched, *(agent.pid for agent in agents)}
    started = {*(seen.pythons or ()), *(p.pid for p in situation.processes if p.has_torch and not p.forked)}
    unseen = seen.pythons is None or not started <= known
    if unseen or not any(agent.torch for agent in agents) or situation.hides_from_agent:
        return "unhang could not see whether the job had begun to train"
    return None


def reach(agents: Iterable[Agent]) -> tuple[int, ...]:
    """Figures that grow as a job gets on."""
    seen = list(agents)
    return sum(agent.joined for agent in seen), sum(agent.progress for agent in seen)


def is_further(now: tuple[int, ...], before: tuple[int, ...]) -> bool:
    return any(new > old for new, old in zip(now, before, strict=True))

"""Every rule, and the one way in which they are run."""

from collections.abc import Callable, Iterable
from functools import partial

from unhang.facts.job.model import Job
from unhang.facts.job.ranks import Source
from unhang.rules import (
    collectives,
    crashes,
    endings,
    gpu,
    locks,
    network,
    rendezvous,
    stalls,
    stuck,
    transport,
)
from unhang.rules.faults import broken
from unhang.rules.hypothesis import Hypothesis, Strength
from unhang.rules.stillness import why_calm

# For the calls of each world, whichever source shows them.
CALL_RULES = (collectives.mismatches, collectives.leavers, collectives.late_arrivals, stalls.stalls)
# For processes that stand still.
STALL_RULES = (
    crashes.departed,
    locks.locks,
    rendezvous.joining,
    network.cut_links,
    network.silence,
    gpu.lost_gpus,
    gpu.data_parallel,
    stuck.stuck,
    stuck.slow_rank,
)
# For how processes ended.
ENDING_RULES = (network.offered_loopback, network.lost_node, endings.endings)


def from_the_job(job: Job) -> list[Hypothesis]:
    """What the ranks' calls and processes suggest."""
    found = [
        each for rule in ENDING_RULES for each in run(job, rule.__name__, partial(rule, job), Source.LIVE)
    ]
    calm = job.watch is not None and bool(why_calm(job))
    for rule in () if calm else STALL_RULES:
        found += run(job, rule.__name__, partial(rule, job), Source.LIVE)
    for world in (world for world in job.worlds if not (world.watched and calm)):
        rules = [partial(rule, world) for rule in CALL_RULES] + [partial(transport.stalled_calls, job, world)]
        for each in (each for rule in rules for each in run(job, rule.func.__name__, rule, world.source)):
            each.hung = True
            found.append(each.doubtful(world.is_moving and each.strength is not Strength.PROVEN))
    return found


def from_the_logs(job: Job) -> list[Hypothesis]:
    """What the words of the texts suggest."""
    if job.read_logs is None:
        return []
    from unhang.rules.log_hints import RULES  # Their tables are slow to load.

    return [each for rule in RULES for each in run(job, rule.__module__, partial(rule, job), Source.LOG)]


def run(job: Job, name: str, rule: Callable[[], Iterable[Hypothesis]], source: Source) -> list[Hypothesis]:
    try:
        found = list(rule())
    except Exception as error:
        job.blind_spots.append(broken(name, error))
        return []
    for each in found:
        each.source = source
    return found

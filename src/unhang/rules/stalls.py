"""The ranks at which the waits end, where nothing shows what those ranks are doing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from unhang.facts.job import CallState, GpuState, MatchedCall, Presence, World, gpu_state, group_by
from unhang.facts.job.anomalies import only_leaders
from unhang.model.report import Evidence
from unhang.rules.hypothesis import Hypothesis, Strength
from unhang.rules.words import cite_calls, label, made_at, sentence, verb, where, whom

MOST_LINES = 3
IDLE, UNCONFIRMED, UNSTARTED, STOPPED, SILENT = "idle", "unconfirmed", "unstarted", "stopped", "silent"
# Why such ranks stop, which their calls cannot tell.
GUESSES = {
    "gpu-fault": ((UNCONFIRMED, UNSTARTED), "may have hit a CUDA error, or a kernel that never ends"),
    "rank-crashed": ((SILENT, STOPPED), "may have crashed or been killed"),
    "node-unreachable": ((SILENT,), "may be on a machine that died"),
    "slow-rank": ((IDLE,), "may have been busy for longer than the timeout"),
    "collective-mismatch": ((IDLE,), "may have skipped the call"),
    "dataloader-stuck": ((IDLE,), "may have been waiting for a batch"),
}


@dataclass
class Ends:
    """Each rank with what sets it apart."""

    sure: dict[int, str] = field(default_factory=dict)
    maybe: dict[int, str] = field(default_factory=dict)
    outnumbered: bool = False  # Fewer ranks wait than are awaited, so the call itself may be the mistake.

    def add(self, ranks: dict[int, str], sure: bool) -> None:
        (self.sure if sure else self.maybe).update(ranks)


def stalls(world: World) -> Iterator[Hypothesis]:
    # Ranks that are out of step can leave any other awaited.
    if any(clash.blocks for clash in world.clashes):
        return
    ends = find_ends(world)
    if ends.outnumbered:
        yield _extra_call(world)
    if ends.sure:
        yield _stalled(world, ends.sure, Strength.WHO)
    if maybe := {number: why for number, why in ends.maybe.items() if number not in ends.sure}:
        yield _stalled(world, maybe, Strength.HINT if world.unseen.isdisjoint(maybe) else Strength.GUESS)
    for cause, (reasons, text) in GUESSES.items():
        if fit := [number for number, why in (ends.sure or maybe).items() if why in reasons]:
            yield Hypothesis(cause, f"{whom(fit)} {text}", ranks=fit, strength=Strength.GUESS)


def find_ends(world: World) -> Ends:
    waits, found = world.waits, Ends()
    awaited = {number for each in waits.stuck for number in each.awaited}
    ends = awaited - waits.blocked.keys()
    for number in ends & world.halted.keys():
        why, process = _why_halted(world, number), world.ranks[number].process
        # Without the GPU's readings, a long kernel before the call looks the same.
        unread = why == UNSTARTED and process is not None and gpu_state(process) is GpuState.UNKNOWN
        found.add({number: why}, sure=not unread)
    if world.watched:  # The rules for processes speak for the rest.
        return found
    idle = {number: IDLE for number in ends if not world.ranks[number].open}
    # Gloo records no send or receive, and a watchdog names no peer, so one of these may wait for another.
    blind = any(group.backend == "gloo" and group.has_p2p for group in world.groups)
    blind |= all(each.call.is_blind for each in waits.stuck)
    found.outnumbered = len(idle) > len(waits.blocked) and not world.halted
    found.add(idle, sure=(not blind or len(idle) == 1) and not found.outnumbered)
    _add_missing(world, found)
    _add_unseen_members(world, found)
    behind = {n: lag for n, lag in world.laggards.items() if n in awaited and n not in found.sure}
    few = all(2 * len(behind) < len(lag.twin.group.members) for lag in behind.values())
    alone = not found.sure and not found.maybe and ends.issuperset(behind)
    found.add(dict.fromkeys(behind, STOPPED), sure=few and alone and not only_leaders(behind))
    return found


def _why_halted(world: World, number: int) -> str:
    return UNCONFIRMED if number in world.unconfirmed else UNSTARTED if number in world.unstarted else STOPPED


def _add_missing(world: World, found: Ends) -> None:
    """A silent rank is to blame where it alone holds up a call, and could be in no earlier one."""
    stuck = [each for each in world.waits.stuck if not each.unknown.isdisjoint(world.missing)]
    elsewhere: dict[int, list[set[int]]] = defaultdict(list)
    for each in stuck:
        for number in each.unknown if each.awaited else ():
            elsewhere[number].append(each.awaited)
    may_wait = _may_wait_unseen(world) if stuck else set()
    for each in sorted((each for each in stuck if not each.awaited), key=lambda each: each.call.p2p):
        for number in (each.unknown & world.missing) - found.sure.keys():
            # A call that also awaits those who wait here comes later than this one.
            earlier = any(awaited.isdisjoint(each.arrived) for awaited in elsewhere.get(number, ()))
            # A neighbour in a pipeline waits for a rank whether that is at fault or only held up.
            weak = each.call.p2p and (bool(found.sure) or len(world.missing) > 1)
            if number in world.ranks or len(world.unseen) == 1:
                excused = earlier or weak or number in may_wait
                found.add({number: SILENT}, sure=number in world.ranks and not excused)
    for each in stuck:
        if each.awaited and each.awaited <= found.sure.keys():  # It may wait there, or be a second culprit.
            found.add(dict.fromkeys((each.unknown & world.missing) - world.unseen, SILENT), sure=False)


def _may_wait_unseen(world: World) -> set[int]:
    """Silent ranks that could be waiting for an idle one, where no third rank's calls would show it."""
    idle = {number for number, rank in world.ranks.items() if rank.recorded and not rank.open}
    found: set[int] = set()
    for group in world.groups:
        present = group.members - world.missing
        pipeline = group.has_p2p and len(group.members) < len(world.everyone)
        if present and (present <= idle or (pipeline and present & idle)):
            found |= group.members - present
    return found


def _add_unseen_members(world: World, found: Ends) -> None:
    """Where a group's members are not listed, a rank that never made its call seems not to belong to it."""
    calls = [each.call for each in (*world.waits.agreed, *world.waits.stuck) if not each.call.group.complete]
    if found.sure or not any(not c.group.is_default and (c.seq == 1 or c.group.inferred) for c in calls):
        return
    rest = {n: IDLE if rank.recorded else SILENT for n, rank in world.ranks.items() if not rank.open}
    named = {n: why for n, why in rest.items() if why == IDLE or world.ranks[n].presence is Presence.SILENT}
    found.add(named, sure=len(rest) == 1 and not world.unseen)


def _stalled(world: World, ranks: dict[int, str], strength: Strength) -> Hypothesis:
    waits, them = world.waits, whom(ranks)
    held = [each for each in waits.stuck if not ranks.keys().isdisjoint(each.awaited | each.unknown)]
    held = held or waits.agreed or waits.stuck
    held = sorted(held, key=lambda each: (each.call.p2p, -len(each.arrived), each.call.created))
    summary = f"{them} may be what the others wait for"
    if strength is Strength.WHO:
        others = len(waits.blocked.keys() - ranks.keys()) or len(held[0].calls)
        waiting = "1 other rank waits" if others == 1 else f"{others} other ranks wait"
        first = world.ranks[min(ranks)]
        did = first.remark if ranks.keys() <= world.missing else "stopped"
        summary = f"{them} {did}, and {waiting} as a result"
    blamed = [rank.process for number in ranks if (rank := world.ranks.get(number)) and rank.process]
    found = Hypothesis("rank-stalled", summary, blamed, ranks=list(ranks), strength=strength)
    found.location = blamed[0].wait.location if blamed else None
    found.evidence = [_held_up(world, each) for each in held[:MOST_LINES]]
    for alike in group_by(sorted(ranks), ranks.__getitem__):
        found.because(world.source.value, sentence(_reason(world, ranks[alike[0]], alike)))
    found.advise(f"Read the end of the log of {them}, and dmesg there. The others' timeouts only follow.")
    if not world.watched:
        found.advise("While the job is stuck, this shows each rank's line:", "unhang", "attach")
    return found


def _held_up(world: World, matched: MatchedCall) -> Evidence:
    calls = [matched.calls[number] for number in sorted(matched.arrived)]
    evidence = cite_calls(world.ranks[calls[0].rank], calls)
    if calls[0].state is CallState.TIMED_OUT and not calls[0].quote:
        return Evidence(evidence.source, f"{evidence.text} It timed out.")
    return evidence


def _reason(world: World, why: str, numbers: list[int]) -> str:
    them, rank = whom(numbers), world.ranks.get(numbers[0])
    if why == SILENT or rank is None:
        did = f"{them} {rank.remark if rank else 'left nothing'}"
        return f"{did}, as happens when a process is dead or wedged. Check that no file was left out."
    if why == IDLE:
        last = f"; the last was {label(rank.calls[-1])}{where(rank, rank.calls[-1])}" if rank.calls else ""
        return rank.remark or f"{verb(them, 'is', 'are')} in no recorded call{last}."
    call = label(world.halted.get(rank.number) or world.laggards[rank.number].twin)
    if why == UNCONFIRMED:
        return f"on {them}, calls that the peers finished still show as unfinished, such as {call}."
    if why == UNSTARTED:
        return f"on {them}, the GPU never started {call}: it is stuck in earlier work."
    return f"{them} made no more calls, while a peer with the same unfinished ones went on to {call}."


def _extra_call(world: World) -> Hypothesis:
    waiting = sorted(world.waits.blocked)
    rank, call = world.ranks[waiting[0]], world.waits.blocked[waiting[0]][0].calls[waiting[0]]
    summary = f"{whom(waiting)} may have made a call that the others do not make"
    found = Hypothesis("collective-mismatch", summary, [], made_at(rank, call), [cite_calls(rank, [call])])
    found.ranks = waiting
    return found.doubtful()

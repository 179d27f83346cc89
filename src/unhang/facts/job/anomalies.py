"""What sets a rank's calls apart from its peers', whoever waits for whom."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from unhang.facts.job.calls import Call, CallState, ProcessGroup, disagreeing, group_by, minority
from unhang.facts.job.ranks import Rank
from unhang.facts.job.waits import passes

Ranks = Mapping[int, Rank]
# A root's small broadcasts fit in NCCL's buffers, so it can finish a few that a member has not begun.
MOST_LEAD = 8


class Clash(NamedTuple):
    sides: list[list[Call]]  # The calls that agree with each other, the most numerous first.
    blocks: bool  # Otherwise the job got past it.


class Laggard(NamedTuple):
    last: Call
    twin: Call  # A later call, by a peer that had the same unfinished calls before it.


class Latecomer(NamedTuple):
    call: Call
    first: Call


def clashes(groups: Iterable[ProcessGroup], has_failed: bool) -> list[Clash]:
    """Each group's first number at which ranks made different calls, the earliest first."""
    found = [clash for group in groups if (clash := next(_clashes_in(group, has_failed), None))]
    return sorted(found, key=lambda clash: (not clash.blocks, clash.sides[0][0].created))


def _clashes_in(group: ProcessGroup, has_failed: bool) -> Iterator[Clash]:
    heads = [call for rank, seq in group.first_open.items() if (call := group.calls[seq].get(rank))]
    by_seq = group_by(heads if group.inferred else (), lambda call: call.seq)
    if len(by_seq) > 1:
        # A watchdog shows only each rank's oldest call. One rank left behind in the very call that the
        # others go on making is unconfirmed. Any other difference means that they are out of step.
        left_behind = (by_seq[0][0].seq or 0) > max(call.seq or 0 for call in minority(by_seq) or heads)
        by_kind = group_by(heads, lambda call: call.kind)
        if not left_behind or disagreeing(heads):
            yield Clash(by_kind if len(by_kind) > 1 else by_seq, blocks=True)
    for seq in sorted(group.calls.keys() - group.batched):
        if not (sides := disagreeing(group.calls[seq].values())):
            continue
        unfinished = any(group.done(rank) < seq for rank in group.calls[seq])
        # Gloo marks a call that failed as finished, but a rank seldom goes on after one.
        last = group.backend == "gloo" and any(group.issued.get(rank) == seq for rank in group.calls[seq])
        derailed = bool(group.first_open) and len({side[0].kind for side in sides}) > 1
        blocks = unfinished or (last and has_failed) or derailed
        if blocks or (has_failed and seq == max(group.calls)):
            yield Clash(sides, blocks)


def first_divergence(group: ProcessGroup, before: int) -> list[list[Call]]:
    """The sides of the earliest recorded call at which the ranks did different things and went on."""
    histories = [group.calls[seq] for seq in sorted(group.calls)]
    sites: dict[int, set[object]] = {}
    for call in (call for calls in histories for call in calls.values()):
        sites.setdefault(call.rank, set()).add(call.location)
    # Code that branches on the rank calls from different lines and is sound. A line that all use,
    # met by some other line, is a rank out of step.
    shared = set.intersection(*sites.values()) - {None} if sites else set()
    for seq in sorted(seq for seq in group.calls if seq < before and seq not in group.batched):
        calls = group.calls[seq].values()
        by_line = group_by((call for call in calls if call.stack), lambda call: call.location)
        out_of_step = len(by_line) > 1 and any(side[0].location in shared for side in by_line)
        if sides := disagreeing(calls):
            return sides
        if out_of_step and not any(passes(call.stack, "algorithms/join") for call in calls):
            return by_line
    return []


def breaks_the_pattern(rank: Rank, call: Call) -> bool:
    """Whether the rank has never before gone from its previous call to this one."""
    calls = rank.calls[: rank.calls.index(call) + 1]
    sites = [(each.op.rpartition("_barrier")[0] or each.op, each.group, each.location) for each in calls]
    moves = list(pairwise(sites))
    return not moves or moves[-1] not in moves[:-1]


def skippers(ranks: Ranks) -> set[int]:
    """Ranks that went from one line to another as no other rank did, although others call from both."""
    # The oldest calls are left out where the record may begin at another point than the others'.
    paths = {n: [c.location for c in rank.calls[2 * rank.has_gaps :] if c.stack] for n, rank in ranks.items()}
    sites = Counter(site for path in paths.values() for site in set(path))
    moves = Counter(move for path in paths.values() for move in set(pairwise(path)))
    odd = {move for move, count in moves.items() if count == 1 and min(map(sites.__getitem__, move)) > 2}
    return {number for number, path in paths.items() if not odd.isdisjoint(pairwise(path))}


def unconfirmed(ranks: Ranks, groups: Iterable[ProcessGroup]) -> dict[int, Call]:
    """Ranks that show as unfinished a call which a peer has finished, and so wait for nobody in it.

    After a CUDA error a rank can no longer query its events, and all its recent calls look like this.
    """
    reached = {g: max(map(g.done, g.issued), default=-1) for g in groups if g.backend != "gloo"}
    found: dict[int, Call] = {}
    for call in (call for rank in ranks.values() for call in rank.open):
        behind = call.seq is not None and call.seq <= reached.get(call.group, -1)
        if behind and call.needs_everyone:
            found.setdefault(call.rank, call)
    return found


def unstarted(ranks: Ranks) -> dict[int, Call]:
    """Ranks whose GPU has not reached a call that their peers are running, with no other call before it."""
    heads = [rank.open[0] for rank in ranks.values() if rank.open and not rank.open[0].p2p]
    running = {(call.group, call.seq) for call in heads if call.state is CallState.STARTED}
    return {c.rank: c for c in heads if (c.group, c.seq) in running and c.state is not CallState.STARTED}


def laggards(ranks: Ranks, groups: Iterable[ProcessGroup]) -> dict[int, Laggard]:
    """Ranks that stopped issuing calls where a peer, with the same unfinished ones, went on.

    NCCL's calls only join a queue, so an unfinished one need not be what holds a rank's Python.
    This guesses at that Python, so it is not asked where the Python can be seen.
    """
    found: dict[int, Laggard] = {}
    for group in (group for group in groups if group.first_open):
        twin = ranks[max(group.first_open, key=lambda number: group.issued.get(number, 0))]
        had = {(call.op, call.seq) for call in twin.open}
        last = [call for call in twin.open if call.group is group and not call.p2p][-1]
        for number, issued in group.issued.items():
            queue = ranks[number].open if ranks[number].wait is None else []
            if issued < (last.seq or 0) and queue and all((call.op, call.seq) in had for call in queue):
                found.setdefault(number, Laggard(queue[-1], last))
    return found


def only_leaders(lagging: Mapping[int, Laggard]) -> bool:
    """Ranks that log, such as rank 0, wait for their GPU sooner than the rest, and so look stopped."""
    return {min(group.members) for group in {each.twin.group for each in lagging.values()}} >= lagging.keys()


def latecomers(ranks: Ranks, groups: Iterable[ProcessGroup]) -> dict[int, Latecomer]:
    """Ranks that reached a group's last call after the first to arrive had timed out."""
    found: dict[int, Latecomer] = {}
    early: set[int] = set()
    for group in groups:
        calls = group.calls.get(min(group.issued.values(), default=-1), {}).values()
        first = min(calls, key=lambda call: call.created, default=None)
        if not first or not first.timeout_s or (first.finished and group.backend != "gloo"):
            continue
        deadline = first.created + first.timeout_s
        if late := [c for c in calls if c.created >= deadline and _paused_before(ranks[c.rank], c)]:
            found.update((call.rank, Latecomer(call, first)) for call in late)
            early.update(call.rank for call in calls if call.created < deadline)
    waited = {n for n, late in found.items() if ranks[n].open and ranks[n].open[0] is not late.call}
    return {number: late for number, late in found.items() if number not in early | waited}


def _paused_before(rank: Rank, call: Call) -> bool:
    """By the rank's own clock, since the clocks of two nodes may differ."""
    index = rank.calls.index(call)
    return index > 0 and call.created - rank.calls[index - 1].created >= call.timeout_s


def explain_leads(ranks: Ranks, group: ProcessGroup) -> set[int]:
    """A rank shows as finished what another never issued: it timed out, or the other's record is older.

    Reopens the calls that Gloo gave up on, and returns the ranks whose records are outdated.
    """
    floor = min(group.issued.values(), default=0)
    leaders = [number for number in group.issued if group.done(number) > floor]
    if not leaders:
        return set()
    reached = max(map(group.done, leaders))
    if group.backend != "gloo":
        finished = (c for calls in group.calls.values() for c in calls.values() if c.finished)
        together = max((call.seq or 0 for call in finished if call.needs_everyone), default=0)
        reached = together if group.has_p2p else max(together, reached - MOST_LEAD)
    elif all(failed := [_timed_out(ranks[number].calls, group, floor) for number in leaders]):
        for number, calls in zip(leaders, failed, strict=True):
            for call in calls:
                call.state = CallState.TIMED_OUT
            ranks[number].open = [call for call in ranks[number].calls if not call.finished]
            group.first_open[number] = floor + 1
        return set()
    return {number for number, issued in group.issued.items() if issued < reached}


def _timed_out(history: list[Call], group: ProcessGroup, floor: int) -> list[Call]:
    """A rank's calls after the floor, unless it went on from the first as if that had worked."""
    beyond = [call for call in history if call.group is group and (call.seq or 0) > floor]
    if not beyond or beyond[0].seq != floor + 1:
        return []
    first, later = beyond[0], history[history.index(beyond[0]) + 1 :]
    waited = any(call.created - first.created >= first.timeout_s > 0 for call in later[:1])
    # DDP starts a step's buckets together. The same size again would more likely be the next step.
    by_ddp = all(call.stack and call.by_torch for call in [first, *later])
    return beyond if not later or waited or (by_ddp and len({c.sizes for c in beyond}) > len(later)) else []

"""The ranks that a log shows: the watchdog's lines as calls, and stack dumps as waits."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import pairwise

from unhang.facts.job import (
    Call,
    CallState,
    Presence,
    ProcessGroup,
    ProcessGroups,
    Rank,
    Source,
    Wait,
    WaitKind,
    World,
    wait_in,
)
from unhang.facts.job.calls import DESTROY, JOIN
from unhang.facts.job.waits import in_backward
from unhang.facts.sources.logs.citing import cite
from unhang.facts.sources.logs.parsed import ParsedLogs
from unhang.facts.sources.logs.stacks import PrintedStack
from unhang.facts.sources.logs.timeouts import Timeout

# With fewer witnesses, the launcher may have killed the last rank just before its own timeout.
FEWEST_WITNESSES = 3
RUNS_APART = 1000  # One rank's timeouts, this many calls apart, are of different runs.
_P2P = {"SEND": "send", "RECV": "recv", "RECVANYSOURCE": "recv"}


def read(logs: ParsedLogs, groups: ProcessGroups) -> Iterator[World]:
    """The two kinds of text are of different moments, so each gives a world of its own."""
    if logs.first_timeouts:
        yield _from_watchdogs(logs, groups)
    calls = [(stack, wait) for stack in logs.main_threads if (wait := communication_in(stack))]
    if len(calls := [(stack, wait) for stack, wait in calls if stack.error or stack.is_picture]) > 1:
        yield _from_stacks(calls, logs.main_threads)


def communication_in(stack: PrintedStack) -> Wait | None:
    wait = wait_in(stack.frames)
    if wait and wait.kind is WaitKind.IN_CALL and wait.call not in (JOIN, DESTROY):
        return wait
    return Wait(WaitKind.BEHIND_CALLS, call="backward") if in_backward(stack.frames) else None


def _from_stacks(calls: list[tuple[PrintedStack, Wait]], mains: list[PrintedStack]) -> World:
    world, group = World(Source.LOG, size_is_known=False), ProcessGroup("", "0", inferred=True)
    for stack, wait in calls:
        number = -1 - len(world.ranks) if stack.rank is None or stack.rank in world.ranks else stack.rank
        call = Call(number, group, None, wait.op or wait.call, stack=stack.frames, quote=cite(stack))
        world.ranks[number] = Rank(number, Source.LOG, calls=[call], wait=wait)
    away = [stack for stack in mains if stack.is_picture and stack.rank not in (None, *world.ranks)]
    if len(away) == 1 and away[0].rank is not None and min(world.ranks) >= 0:
        world.ranks[away[0].rank] = Rank(away[0].rank, Source.LOG, remark=cite(away[0]).text)
    return world


def _from_watchdogs(logs: ParsedLogs, groups: ProcessGroups) -> World:
    world, firsts = World(Source.LOG, size_is_known=bool(logs.setup.world_size)), logs.first_timeouts
    speakers: dict[int, object] = {}
    for index, members in enumerate(_by_group(firsts)):
        is_global, first = _numbers_are_global(members), members[0]
        name = next((timeout.name.partition("(")[0] for timeout in members if timeout.name), "")
        is_default = is_global and (name == "0" or all(timeout.group in ("", "0") for timeout in members))
        group = groups.get("nccl", "0" if is_default else name or f"{first.group or '?'}.{index}")
        group.inferred, group.ambiguous = True, not _is_one_group(members, logs.timeouts)
        group.members = group.members.union(_between(members))
        for timeout in members:
            number = timeout.who if is_global else timeout.rank
            if number is None or speakers.setdefault(number, timeout.speaker) != timeout.speaker:
                number = -1 - len(world.ranks)
            rank = world.ranks.setdefault(number, Rank(number, Source.LOG, recorded=True))
            rank.calls.append(call := _call(number, group, timeout))
            rank.issued |= {} if call.p2p else {group: timeout.seq or 0}
    if min(world.ranks) >= 0:
        _add_the_others(world, logs, groups.get("nccl", "0"))
    return world


def _between(timeouts: list[Timeout]) -> Iterator[int]:
    """Members that printed nothing for this group, where the numbers of those that did leave no choice."""
    seen = sorted((t.member, t.rank) for t in timeouts if t.member is not None and t.rank is not None)
    for (member, rank), (next_member, next_rank) in pairwise([(-1, -1), *seen]):
        if next_member - member == next_rank - rank:
            yield from range(rank + 1, next_rank)


def _call(number: int, group: ProcessGroup, timeout: Timeout) -> Call:
    counts = tuple(map(int, re.findall(r"\d+", timeout.size)))
    # A batch of sends and receives is COALESCED with no size. With one, it is a batch of collectives.
    is_batch = timeout.op == "COALESCED" and not (timeout.size.isdigit() and 0 < counts[0] < 1 << 62)
    op = "recv" if is_batch else _P2P.get(timeout.op, timeout.op.lower())
    return Call(
        number,
        group,
        timeout.seq or 0,
        op,
        CallState.STARTED if timeout.seq and timeout.started == timeout.seq else CallState.TIMED_OUT,
        sizes=(counts,) if counts else (),
        tag="batch" * is_batch,
        quote=cite(timeout.hit),
    )


def _add_the_others(world: World, logs: ParsedLogs, default: ProcessGroup) -> None:
    """Ranks that did not time out: they told their counters, died waiting, or are silent."""
    for status in logs.timeouts:
        if (number := status.who) is None or number in world.ranks:
            continue
        world.ranks[number] = rank = Rank(number, Source.LOG)
        if not status.is_waiting and status.completed is not None and status.group in ("", "0"):
            rank.recorded, rank.issued, rank.remark = True, {default: status.completed}, cite(status.hit).text
    for hit in logs.log.printed(r"\[Rank (?P<rank>\d{1,6})\] (?:Some NCCL operations|To avoid data)"):
        world.ranks.setdefault(int(hit.details["rank"]), Rank(int(hit.details["rank"]), Source.LOG))
    printed = (line.rank for line in logs.log.lines if line.rank is not None)
    world.size = max(logs.setup.world_size, max([*printed, *world.ranks]) + 1)
    # A rank that is told to dump says so, whether or not it has timed out.
    all_were_told = logs.log.has("Received a dump signal") and len(world.ranks) > 1
    if world.size - 1 == len(world.ranks) and (all_were_told or len(world.ranks) >= FEWEST_WITNESSES):
        number = next(number for number in range(world.size) if number not in world.ranks)
        world.ranks[number] = Rank(number, Source.LOG, Presence.SILENT, remark="did not time out")


def _numbers_are_global(timeouts: list[Timeout]) -> bool:
    """The watchdog numbers ranks within their group."""
    if all(timeout.rank is not None for timeout in timeouts):
        return all(timeout.rank == timeout.member for timeout in timeouts)
    members = [timeout.member for timeout in timeouts]
    return len(set(members)) == len(members) and all(t.group in ("", "0") for t in timeouts)


def _by_group(timeouts: list[Timeout]) -> list[list[Timeout]]:
    """Sequence numbers mean something only within one group."""

    def key(timeout: Timeout) -> tuple[str, int]:
        offset = 0 if timeout.rank is None or timeout.member is None else timeout.rank - timeout.member
        return (timeout.name, 0) if timeout.name else (timeout.group, offset)

    named = {key(timeout) for timeout in timeouts if timeout.group}
    groups: dict[Hashable, list[Timeout]] = {}
    for timeout in timeouts:
        # The line that names a rank's group is often lost, when the launcher kills the rank first.
        adopted = len(named) == 1 and key(timeout) == ("", next(iter(named))[1])
        groups.setdefault(next(iter(named)) if adopted else key(timeout), []).append(timeout)
    return list(groups.values())


def _is_one_group(members: list[Timeout], timeouts: list[Timeout]) -> bool:
    """Not if a number occurs twice: then there are several groups, or several runs."""
    waits = [timeout for timeout in timeouts if timeout.timed_out]
    numbers = [timeout.member for timeout in members]
    unplaced = Counter(t.member for t in waits if t.rank is None and t.op)
    first = {timeout.speaker: timeout for timeout in members}
    again = [(t, first[t.speaker]) for t in waits if t.speaker in first]
    runs_again = any(
        t.name == its.name and abs((t.seq or 0) - (its.seq or 0)) > RUNS_APART for t, its in again
    )
    same_limit = len({timeout.timeout_s for timeout in members} - {None}) <= 1
    is_distinct = len(set(numbers)) == len(numbers) and max(unplaced.values(), default=0) <= 1
    return is_distinct and same_limit and not runs_again

"""The report's line for each rank and process, and the table of their GPUs."""

from collections.abc import Collection
from functools import lru_cache

from unhang.facts.job import (
    ON_LOCK_FILES,
    Call,
    Departure,
    Job,
    JobProcess,
    MatchedCall,
    Presence,
    Rank,
    Source,
    WaitKind,
    World,
    gpus_of,
)
from unhang.facts.job.calls import disagreeing
from unhang.facts.job.gpus import figures
from unhang.facts.machine import cards
from unhang.model.frames import Stack, locate, own_frame
from unhang.model.live import Frame
from unhang.model.ranks import name_ranks, pack
from unhang.model.report import CollectiveRow, Location, ProcessRow, Table
from unhang.rules.crashes import signal_name
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.words import arguments, made_at

LAST_CALLS = 6
MOST_FRAMES = 40
MOST_GPUS = 8
NO_DUMP = "left no dump"
MOST_NAMED = 64  # A rank is taken out of the set that it waits for only while that stays cheap.

_shared_row = lru_cache(maxsize=4096)(CollectiveRow)
Names = dict[MatchedCall, tuple[str, str]]  # Whom each call awaits: packed, and in words.


def rows(job: Job, top: Hypothesis | None) -> list[ProcessRow]:
    if job.ended:
        return [_departed(each, top) for each in job.departures if each.rank is not None]
    blamed, live = top.blamed if top else [], job.live
    culprits = set(top.blamed_ranks() if top and not blamed else ())
    found, names = [], Names()
    for world in (world for world in job.worlds if world.source is not Source.LOG):
        for number in sorted(world.ranks if world.watched else world.everyone):
            rank = world.ranks.get(number) or Rank(number, world.source, Presence.SILENT, remark=NO_DUMP)
            if rank.presence is not Presence.EXITED:
                found.append(_rank(job, world, rank, number in culprits or rank.process in blamed, names))
    helpers = [each for each in live.working if each.owner and each.rank is None]
    others = [*(twin for world in job.worlds for twin in world.twins), *blamed, *helpers[:4]]
    others += [] if live.ranks else [each for each in live.involved if each.main.frames]
    shown = {process for world in job.worlds for process in world.processes}
    return found + [_process(job, p, p in blamed) for p in dict.fromkeys(others) if p not in shown]


def _rank(job: Job, world: World, rank: Rank, culprit: bool, names: Names) -> ProcessRow:
    if rank.process:
        row = _process(job, rank.process, culprit)
    else:
        row = ProcessRow(rank=rank.number, host=None, pid=None, culprit=culprit)
    held = [] if rank.is_elsewhere else world.waits.blocked.get(rank.number, [])
    call = held[0].calls[rank.number] if held else next(iter(rank.open), None)
    doing = rank.remark or (f"in {call.op}" if call and call.op else "in no recorded call")
    if held:
        row.waits_for_ranks, them = _awaited(rank, held, names)
        doing = f"waiting for {them}" + (f" in {call.op}" if call and not rank.process else "")
    elif call and rank.process and not rank.is_elsewhere:  # Every party has made it.
        row.waits_for_ranks, doing = _packed(call.group.members), "waiting for other ranks"
    if not rank.process or (rank.process.wait.on_peers and not culprit and not rank.process.work):
        row.doing = doing
    if call and not rank.process:
        row.location, row.stack = call.location, _locations(call.stack)
    elif call and not rank.is_elsewhere and made_at(rank, call) not in (None, row.location):
        row.location, row.source = made_at(rank, call), ""
    row.collectives = _last_calls(rank, call)
    return row


def _awaited(rank: Rank, held: list[MatchedCall], names: Names) -> tuple[str, str]:
    first = held[0]
    if len(held) == 1 and rank.number not in first.awaited:
        if first not in names:
            names[first] = _named(first.awaited or first.unknown)
        return names[first]
    if len(first.calls) > MOST_NAMED:
        return _packed(first.call.group.members), "other ranks"
    sides = disagreeing(first.calls.values()) if first.clashes else []
    alike = {call.rank for side in sides if first.calls[rank.number] in side for call in side}
    return _named(set().union(*(each.awaited or each.unknown for each in held)) - alike - {rank.number})


def _named(ranks: Collection[int]) -> tuple[str, str]:
    return pack(ranks), name_ranks(ranks, most_runs=3) if ranks else "other ranks"


_packed = lru_cache(maxsize=256)(pack)


def _last_calls(rank: Rank, current: Call | None) -> list[CollectiveRow]:
    """Up to the call after the one that blocks: what was queued behind that says little."""
    end = rank.calls.index(current) + 2 if current else len(rank.calls)
    calls = rank.calls[max(end - LAST_CALLS - 1, 0) : end]
    found = [_shared_row(c.group.name, c.seq, arguments(c), c.finished) for c in calls if c.seq is not None]
    return found[-LAST_CALLS:]


def _process(job: Job, process: JobProcess, culprit: bool) -> ProcessRow:
    wait, error = process.wait, process.agent.error if process.agent and culprit else None
    frames = error.frames if error else wait.thread.frames
    frame: Frame | None = own_frame(frames)
    stuck = "crashed here" if error else "stuck here" if culprit and not process.work else ""
    names_pids = wait.kind in (WaitKind.BATCH, WaitKind.CHILD, *ON_LOCK_FILES)
    return ProcessRow(
        rank=process.rank,
        host=process.node.host,
        pid=process.pid,
        role=process.role,
        name=process.name,
        location=locate(frames),
        source=frame.source if frame else "",
        doing=stuck or (process.work or wait.kind.value).partition(" (")[0],
        culprit=culprit,
        waits_for_pids=[other.pid for other in job.live.awaited_processes(process)][:8] if names_pids else [],
        stack=_locations(frames),
    )


def _departed(gone: Departure, top: Hypothesis | None) -> ProcessRow:
    error, code = gone.agent.error, gone.exit_code
    culprit = top is not None and gone.rank in top.blamed_ranks()
    doing = f"raised {error.type}" if error else "timed out" if gone.gave_up else ""
    if top and not doing:
        doing = "exited" if gone.agent.exiting else "ended"
        doing = f"ended by {signal_name(-code)}" if code and code < 0 else doing
    frames = error.frames if error else []
    location = locate(frames) or (top.location if top and culprit else None)
    row = ProcessRow(rank=gone.rank, host=gone.node.host, pid=gone.agent.pid, doing=doing, culprit=culprit)
    row.location, row.stack = location, _locations(frames)
    return row


def _locations(stack: Stack) -> list[Location]:
    frames = stack[:MOST_FRAMES]
    return [f if isinstance(f, Location) else Location(f.file, f.line, f.function) for f in frames]


def gpu_tables(job: Job, top: Hypothesis | None) -> list[Table]:
    """Who is on which GPU, and what it is doing."""
    from unhang.rules.machine.check import size

    found = []
    for process in dict.fromkeys([*(top.blamed if top else ()), *(job.live.ranks or job.live.involved)]):
        own = gpus_of(process)
        for gpu in own.gpus:
            name = f"{gpu.index}{'' if own.certain else '?'} {cards.model(gpu)}"
            memory = "" if gpu.memory_used is None else size(gpu.memory_used)
            found.append([process.name, name, gpu.uuid[:12], figures(gpu), memory])
    guessed = " (? where the driver does not list the pid)" if any("? " in row[1] for row in found) else ""
    title = f"GPUs{guessed}{f', first {MOST_GPUS} of {len(found)}' if found[MOST_GPUS:] else ''}"
    columns = ["Process", "GPU", "UUID", "Activity", "Memory"]
    return [Table("gpus", title, columns, found[:MOST_GPUS])] if found else []

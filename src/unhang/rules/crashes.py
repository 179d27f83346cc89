"""Ranks that have crashed or left, while the job still runs or after it has ended."""

import re
import signal
from collections.abc import Iterator

from unhang.facts.job.processes import JobProcess
from unhang.facts.job.departures import Departure
from unhang.facts.live.graph import Graph
from unhang.facts.live.waits import is_exiting
from unhang.facts.sources.logs.signatures import cause_of_error, is_follow_on, is_timeout
from unhang.model.frames import is_user, locate
from unhang.model.live import Agent, Error
from unhang.model.ranks import name_ranks
from unhang.rules.live.found import Hypothesis, at, listed, quote

# Long enough for a rank that is merely slow to die, after which its launcher takes over.
LINGER_S = 5
_ECHOES = (
    "ChildFailedError",
    "ProcessRaisedException",
    "ProcessExitedException",
    "SignalException",
    "KeyboardInterrupt",
)
SIGKILL = 9


def full_text(error: Error) -> str:
    return f"{error.type}: {error.message}"


def is_own_fault(error: Error | None) -> bool:
    """False for an error that only follows from what happened on another rank."""
    if error is None or error.type in _ECHOES:
        return False
    text = full_text(error)
    return cause_of_error(text) is not None or not (is_follow_on(text) or is_timeout(text))


def raised(name: str, error: Error, rank: int | None, then: str = "") -> Hypothesis:
    cause = cause_of_error(full_text(error)) or "rank-crashed"
    found = Hypothesis(
        cause, f"{name} raised {quote(error, 120)}".rstrip(".") + then, location=locate(error.frames)
    )
    found.ranks = [] if rank is None else [rank]
    found.details["error"] = full_text(error)
    if cause == "port-in-use" and (port := re.search(r"(?:port: |\]:|\.0:)(\d+)", error.message)):
        found.details["port"] = port[1]
    found.because("exception", f"At {at(error.frames)}: {quote(error, 400)}")
    # A build's error has the compiler's own verdict far down.
    lines = [line.strip() for line in error.message.splitlines()[1:] if "error" in line.lower()]
    return found.because("exception", lines[-1][:300]) if lines else found


def lingering(graph: Graph, process: JobProcess) -> Hypothesis | None:
    """A rank whose program has failed, but whose process and sockets live on."""
    error = process.agent.error if process.agent else None
    if error is None and is_exiting(process):
        error = process.main.handling
    if error is None or not is_own_fault(error):
        return None
    thread = process.wait.thread
    held_by = f"its thread {thread.name}" if thread is not process.main else f"a call at {at(thread.frames)}"
    found = raised(
        process.name, error, process.owner.rank if process.owner else None, ", and its process cannot exit"
    )
    found.blamed, found.firm = [process], True
    lingered = process.node.after is not None and process.node.after.wall - error.at >= LINGER_S
    found.proven = (
        lingered
        and not process.work
        and (not graph.restarts_remain(process) or not process.wait.timed)
    )
    return found.because("stack", f"It is kept alive by {held_by}, so no launcher and no peer has noticed.")


def swallowed(graph: Graph, cycle: list[JobProcess]) -> Hypothesis | None:
    """A rank that is blocked in an except or finally clause, with an error that nobody has seen."""
    for process in cycle:
        error = (process.agent and process.agent.error) or process.wait.thread.handling
        if error and is_own_fault(error) and any(is_user(frame.file) for frame in error.frames):
            found = raised(process.name, error, process.rank, ", and is blocked while handling it")
            found.blamed = [process]
            return found
    return None


def departed(graph: Graph) -> Iterator[Hypothesis]:
    """Ranks that the living still wait for."""
    for world in graph.worlds:
        gone = [each for rank, each in world.departed.items() if rank in graph.awaited[world]]
        # A child of multiprocessing that fails before init_process_group never says which rank it is.
        unnamed = [
            d for d in graph.departures if d.rank is None and d.agent.torch and is_own_fault(d.agent.error)
        ]
        joining = any(process.wait.kind == "init" for process in world.ranks.values())
        found = first_failure(gone + (unnamed if joining and world.absent else []))
        if found and not found.ranks and len(world.absent) == 1:
            found.ranks = sorted(world.absent)
        if found is None and gone and not joining:
            found = left_early(gone, [process.agent for process in world.ranks.values() if process.agent])
        if found:
            found.firm = True
            # A store or a poll may be waiting for someone else, and a launcher may start it again.
            sure = any(
                graph.meetings(a) or a.wait.kind in ("init", "p2p") for a in world.ranks.values()
            )
            found.proven = found.regardless = sure and not any(
                map(graph.restarts_remain, world.ranks.values())
            )
            yield found


def first_failure(gone: list[Departure]) -> Hypothesis | None:
    """The earliest error of a rank's own or, failing that, the first sudden death."""
    errors = [
        (each.agent.error, each) for each in gone if each.agent.error and is_own_fault(each.agent.error)
    ]
    if errors:
        error, first = min(
            errors, key=lambda pair: (pair[1].rank is None and not pair[1].agent.torch, pair[0].at)
        )
        found = raised(_name(first), error, first.rank)
        same = [
            each.rank
            for other, each in errors
            if each.rank is not None and (other.type, locate(other.frames)) == (error.type, found.location)
        ]
        if len(same) > 1:
            found.because("exception", f"{name_ranks(same).capitalize()} raised it at the same line.")
        if found.cause == "unused-parameters" and first.agent.unreduced:
            found.summary = (
                f"{_name(first)} got no gradient for {listed(first.agent.unreduced)}, so DDP raised"
            )
            found.details["parameters"] = ",".join(first.agent.unreduced)
        found.proven = True
        return found
    sudden = [each for each in gone if each.abrupt and each.rank is not None and not each.agent.error]
    if not sudden:
        return None
    first = min(sudden, key=lambda each: (each.exit_code is None, each.agent.written))
    code = first.exit_code
    how = (
        "died without a word"
        if code is None
        else f"exited with status {code}"
        if code > 0
        else f"was killed by {signal_name(-code)}"
    )
    if first.node.oom_kills and code in (None, -SIGKILL, 128 + SIGKILL):
        found = Hypothesis(
            "host-out-of-memory", f"{_name(first)} was killed when memory ran out", ranks=[first.rank or 0]
        )
        return found.because(
            "kernel", f"The out-of-memory killer struck {first.node.oom_kills} times during the job."
        )
    found = Hypothesis(
        "rank-crashed", f"{_name(first)} {how}", ranks=[first.rank or 0], proven=code is not None
    )
    return found.because("process", f"Process {first.agent.pid} raised no Python exception.")


def left_early(gone: list[Departure], others: list[Agent]) -> Hypothesis | None:
    """Ranks that ended normally while the others still needed them."""
    early = [each for each in gone if each.agent.exiting and not each.agent.error and each.rank is not None]
    if not early or not others:
        return None
    ranks = sorted(each.rank or 0 for each in early)
    steps = max(each.agent.counters.get("forward", 0) for each in early)
    most = max(agent.counters.get("forward", 0) for agent in others)
    if steps < most:
        summary = (
            f"{name_ranks(ranks)} ran out of batches after {steps} steps and "
            f"exited, while others are in step {most}"
        )
        return Hypothesis("uneven-inputs", summary, ranks=ranks).because(
            "DDP", f"Forward passes: {steps} against {most}."
        )
    found = Hypothesis(
        "collective-mismatch",
        f"{name_ranks(ranks)} exited while other ranks still needed it in a call",
        ranks=ranks,
    )
    return found.because("process", "It raised no error, so it skipped a call that the others made.")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _name(gone: Departure) -> str:
    return f"process {gone.agent.pid}" if gone.rank is None else f"rank {gone.rank}"

"""One process that holds the others up."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from unhang.facts.job.processes import JobProcess
from unhang.facts.job.departures import Departure
from unhang.facts.live.graph import Graph
from unhang.facts.live.waits import ON_PEERS, Wait, classify, is_exiting
from unhang.model.frames import is_user, locate
from unhang.model.ranks import name_ranks
from unhang.model.report import Fix
from unhang.rules.live.failures import is_own_fault, left_early, lingering, raised
from unhang.rules.live.found import Hypothesis, at, stuck_at
from unhang.rules.live.threads import blocked_threads

MOST_SUSPECTS = 64


def stuck(graph: Graph) -> Iterator[Hypothesis]:
    idle = [process for process in graph.roots if not process.wait.on_peers]
    awaited = [process for process in idle if graph.is_awaited(process)]
    alike: dict[object, list[Hypothesis]] = defaultdict(list)
    for process in awaited or idle:
        if found := examine(graph, process, set()):
            alike[found.cause, found.location].append(found)
    for first, *others in list(alike.values())[:MOST_SUSPECTS]:
        if others:
            first.blamed += [process for other in others for process in other.blamed]
            first.proven = first.proven and all(other.proven for other in others)
            if len(first.blamed_ranks()) > 1:
                first.because("stack", f"The same holds for {name_ranks(first.blamed_ranks())}.")
        yield first


def examine(graph: Graph, process: JobProcess, seen: set[JobProcess]) -> Hypothesis | None:
    """Follow a process's wait to whatever is at the end of it. None where another rule speaks for it."""
    seen.add(process)
    wait = process.wait
    if wait.kind == "stopped":
        return _stopped(graph, process, wait)
    if crashed := lingering(graph, process):
        return crashed
    if wait.kind in ("build-lock", "file-lock", "serve") and not is_exiting(process):
        return None
    if wait.kind in ON_PEERS:
        return _inherited_group(process, wait)
    if wait.kind == "loader":
        return _loader(graph, process, wait, seen)
    if wait.kind == "input":
        return _prompt(process, wait)
    if is_exiting(process) and process.now.is_python:
        return _exit(graph, process, wait)
    if wait.kind in ("child", "shared") or not process.now.is_python:
        below = [
            child for child in graph.awaited_processes(process) if child not in seen and child.parent is process
        ]
        found = [examine(graph, child, seen) for child in below]
        telling = [
            found for found in found if found and (found.location or found.cause != "rank-stalled")
        ]
        if telling and (
            wait.kind == "child" or telling[0].cause != "rank-stalled" or not process.now.is_python
        ):
            best = min(telling, key=lambda found: (found.cause == "rank-stalled", not found.firm))
            if not (best.location and is_user(best.location.file)):
                best.location = locate(wait.thread.frames) or best.location
            return best
        if found and None in found:
            return None
    if not graph.is_awaited(process) and any(classify(process, t).kind == "serve" for t in process.python_threads):
        return None  # A service whose main thread only keeps it alive.
    return (
        _in_a_handler(graph, process, wait)
        or blocked_threads(process, wait)
        or _io(graph, process, wait)
        or _stalled(graph, process, wait)
    )


def _in_a_handler(graph: Graph, process: JobProcess, wait: Wait) -> Hypothesis | None:
    """An error was caught, and the handler sleeps for good. A loop that retries would wake."""
    error = wait.thread.handling
    if (
        error is None
        or not graph.is_awaited(process)
        or not process.slept_through(wait.thread)
        or wait.kind == "io"
    ):
        return None
    if not is_own_fault(error) or not error.frames or not is_user(error.frames[-1].file):
        return None
    found = raised(
        process.name, error, process.owner.rank if process.owner else None, ", and is blocked while handling it"
    )
    found.blamed = [process]
    return found.because("stack", f"The handler waits at {at(wait.thread.frames)}.")


def _stopped(graph: Graph, process: JobProcess, wait: Wait) -> Hypothesis:
    by = "a debugger" if process.now.traced else "a signal such as SIGSTOP"
    found = stuck_at("rank-stopped", f"{process.name} is suspended, by {by}", process, wait)
    found.fixes = (
        [Fix("Detach the debugger.")]
        if process.now.traced
        else [Fix("Resume it.", ["kill", "-CONT", str(process.pid)])]
    )
    found.regardless = graph.is_awaited(process)
    return found.because("process", f"Process {process.pid} is in state {process.now.state}.")


def _prompt(process: JobProcess, wait: Wait) -> Hypothesis:
    debugging = any(frame.function in ("cmdloop", "do_wait_suspend") for frame in wait.thread.frames)
    found = stuck_at(
        "waiting-for-input",
        f"{process.name} waits {'in a debugger' if debugging else 'for an answer on standard input'}",
        process,
        wait,
    )
    where = "a terminal" if wait.target == "terminal" else "not a terminal, so nobody may be there to answer"
    return found.because("stack", f"Its input is {where}.")


def _inherited_group(process: JobProcess, wait: Wait) -> Hypothesis | None:
    if process.communicates or not process.now.forked or wait.kind == "init":
        return None
    return stuck_at(
        "fork-unsafe",
        f"{process.name} calls {wait.call} on a process group that it inherited by fork",
        process,
        wait,
    )


def _loader(graph: Graph, process: JobProcess, wait: Wait, seen: set[JobProcess]) -> Hypothesis | None:
    workers = [each for each in process.descendants() if each.role == "worker" or each.pid in wait.pids]
    # A worker with nothing to do waits for its next index, in torch's own loop.
    fetching = [worker for worker in workers if _is_fetching(worker) or worker.now.state == "T"]
    fetching = fetching or [w for w in workers if not w.main.frames and w.pid in wait.pids[:1]]
    if not fetching:
        found = stuck_at(
            "dataloader-stuck",
            f"{process.name} waits for a batch that no worker is preparing",
            process,
            wait,
            firm=False,
        )
        found.details["idle"] = str(len(workers))
        return found.because(
            "stack", f"Its {len(workers)} workers are idle or cannot be read. One may have printed an error."
        )
    worker = min(fetching, key=lambda each: each.pid not in wait.pids[:1])
    inner = examine(graph, worker, seen)
    if inner is None or inner.cause in ("fork-unsafe", "rank-stopped", "waiting-for-input"):
        return inner
    held = worker.wait
    found = stuck_at(
        "dataloader-stuck",
        f"{process.name} waits for a batch from a DataLoader worker that is blocked",
        worker,
        held,
        inner.firm,
    )
    in_own_code = inner.location is not None and is_user(inner.location.file)
    found.location = inner.location if in_own_code else locate(wait.thread.frames)
    found.evidence = []
    found.because("stack", f"{inner.summary[:1].upper()}{inner.summary[1:]}.")
    found.evidence += inner.evidence
    return found


def _is_fetching(worker: JobProcess) -> bool:
    frames = worker.main.frames
    inside = frames[: next((i for i, frame in enumerate(frames) if frame.function == "_worker_loop"), 0)]
    return any(frame.function == "fetch" or is_user(frame.file) for frame in inside)


def _exit(graph: Graph, process: JobProcess, wait: Wait) -> Hypothesis:
    peers = [rank.agent for rank in graph.ranks if rank.agent and graph.meetings(rank)]
    if process.agent and process.rank is not None and graph.is_awaited(process):
        gone = Departure(process.node, replace(process.agent, exiting=True), process.rank, None)
        if skipped := left_early([gone], peers):  # That it cannot exit only keeps its peers from noticing.
            skipped.blamed, skipped.firm = [process], True
            return skipped
    if wait.thread is not process.main:
        what = f"its thread {wait.thread.name or wait.thread.tid} is not a daemon and does not end"
    elif wait.kind == "child":
        what = "it waits for a child process that does not end"
    else:
        what = "its clean-up does not return"
    found = stuck_at(
        "exit-hang", f"{process.name} has finished but cannot exit: {what}", process, wait, firm=not wait.timed
    )
    if wait.kind == "child":
        lines = (
            locate(child.main.frames)
            for child in process.children
            if any(is_user(f.file) for f in child.main.frames)
        )
        found.location = next(lines, found.location)
    return found


def _io(graph: Graph, process: JobProcess, wait: Wait) -> Hypothesis | None:
    # Any program may idle in a read. One that cannot get rid of its output is stuck.
    if wait.kind != "io" or not (process.now.is_python or wait.call == "write" or wait.thread.state == "D"):
        return None
    call = wait.thread.syscall
    peer = next((s.remote for s in process.now.sockets if wait.target == f"socket:[{s.inode}]"), None)
    target = f"a connection to {peer[0]}:{peer[1]}" if peer else wait.target or "a file or a connection"
    doing = {"open": "opening", "read": "reading", "write": "writing to", "connect": "opening"}.get(
        wait.call, "on"
    )
    found = stuck_at("stuck-io", f"{process.name} is blocked {doing} {target}", process, wait, firm=False)
    if call and call.name == "open" and call.target_kind == "fifo":
        found.firm = True
        found.because("kernel", "It is a FIFO, and nothing has opened the other end.")
    elif wait.thread.state == "D":
        found.because(
            "kernel",
            "The wait cannot be interrupted "
            f"({wait.thread.wchan or 'state D'}): a disk or a mount does not answer.",
        )
    else:
        found.because("kernel", "No data has moved on it.")
    return found


def _stalled(graph: Graph, process: JobProcess, wait: Wait) -> Hypothesis:
    doing = {"sleep": "sleeps", "child": "waits for a child process", "shared": "waits for another process"}
    found = stuck_at(
        "rank-stalled",
        f"{process.name} {doing.get(wait.kind, 'does not move')}, and does no work",
        process,
        wait,
        firm=False,
    )
    if wait.kind == "child" and process.children:
        found.because("process", f"Its child is idle: {' '.join(process.children[0].now.argv)[:160]}")
    if wait.thread.frames and wait.thread.frames[0].loop:
        found.because("source", f"It polls: {wait.thread.frames[0].loop}")
    # With no counters, a slow loop that mostly sleeps looks the same, unless other ranks are kept waiting.
    uncounted = not process.is_counted and not graph.is_awaited(process) and not process.slept_through(wait.thread)
    found.doubtful = uncounted or wait.kind in ("gpu", "running")
    return found.because("process", "It used no CPU, disk or network worth counting.")

"""One look at every process of a job, from outside and, where there is an agent, from inside."""

import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from unhang.collect import pyspy, source
from unhang.collect.agents import Agents
from unhang.collect.bounded import within
from unhang.collect.container import is_in_pod
from unhang.collect.ray import add_rank
from unhang.collect.system import ptrace, system
from unhang.model.faults import unreadable
from unhang.model.frames import polled_work
from unhang.model.live import Agent, Process, Snapshot, Thread
from unhang.model.report import Unavailable

if TYPE_CHECKING:
    from unhang.collect.memory.recorders import Recorders

T = TypeVar("T")
READ_TIMEOUT_S = 5
MOST_PROCESSES = 1024
CLOCK_SLACK_S = 2  # A process's start time is known only roughly.
RECORDER = "flight recorder"
PTRACE_DENIED = Unavailable(
    "ptrace",
    "denied, so less can be seen from outside; "
    + (
        "start the job with unhang run, or add SYS_PTRACE to the container's securityContext.capabilities"
        if is_in_pod()
        else "run unhang as root, or give the container --cap-add SYS_PTRACE"
    ),
)


class Sampler:
    def __init__(self, agents: Agents | None) -> None:
        self.agents = agents
        self.unavailable: dict[str, Unavailable] = {}
        self._known: dict[tuple[int, float], tuple[Thread, list[Thread]]] = {}
        self._recorders: dict[tuple[int, float], Recorders] = {}
        self._pollers: set[int] = set()  # Their main threads run Python, yet only to ask after open calls.
        self._silencers: dict[int, Thread] = {}  # By process, the thread that keeps its agent from answering.

    def guarded(self, name: str, collect: Callable[[], T]) -> T | None:
        """A collector that fails or blocks costs only what it would have read."""
        try:
            return within(READ_TIMEOUT_S, collect)
        except Exception as error:
            self.note(name, error)
            return None

    def note(self, name: str, error: Exception) -> None:
        self.unavailable[name] = unreadable(name, error)

    def take(self, pids: list[int], deep: bool = False) -> Snapshot:
        self.unavailable.clear()
        statuses = dict(self.agents.alive) if self.agents else {}
        asked = [pid for pid in pids if pid in statuses and statuses[pid].thread_tid]
        on_gpus = {pid: statuses[pid].thread_tid for pid in asked if deep and "cuda" in statuses[pid].uses}
        spins = self._probe(on_gpus, may_pause=self.agents is not None and not self.agents.guest)
        # A main thread that turns out to work means that the job may be healthy, so CUDA is left alone.
        deep = deep and all(spins.get(pid, True) for pid in asked if pid not in self._pollers)
        able = [pid for pid in asked if not self._is_still_silenced(pid)]
        answers = self.agents.ask(able, deep) if self.agents and able else {}
        snapshot = Snapshot(clock=time.monotonic(), wall=time.time())
        snapshot.processes = self.read(pids, statuses)
        missed = set(pids) - {process.pid for process in snapshot.processes}
        snapshot.unread = sum(system.cpu_s(pid) is not None for pid in missed)
        for process in snapshot.processes:
            agent = answers.get(process.pid) or statuses.get(process.pid)
            if agent and agent.started > process.created - CLOCK_SLACK_S:
                process.agent, process.forked = agent, process.forked or agent.forked
                process.agent_silent = process.pid in asked and process.pid not in answers
                process.closed_socket_bytes = agent.closed_socket_bytes
                _merge(process, agent.threads)
                agent.threads = []
            for thread in process.threads:
                thread.spins = spins.get(thread.tid or 0)
        if any(p.agent and p.state != "Z" and ptrace.is_denied(p.pid) for p in snapshot.processes[-2:]):
            self.unavailable["ptrace"] = PTRACE_DENIED
        rest = [p for p in snapshot.processes if p.is_python and p.state != "Z" and p.pid not in answers]
        self._dump_the_rest(rest)
        # A silent agent's peers give their calls only in a deep sample, and all must be known alike.
        self._look_inside([p for p in rest if p.has_torch and (deep or p.pid not in asked)], asked)
        self.guarded("source files", lambda: source.describe(snapshot, with_outlines=deep or not asked))
        mains = ((p.pid, thread) for p in snapshot.processes for thread in p.threads if thread.is_main)
        self._pollers = {pid for pid, thread in mains if polled_work(thread.frames)}
        self._silencers = {p.pid: found for p in snapshot.processes if (found := _silencer(p))}
        return snapshot

    def _is_still_silenced(self, pid: int) -> bool:
        """Waiting for an answer that cannot come would put off the verdict by seconds at every sample."""
        earlier = self._silencers.get(pid)
        found = self.guarded(f"process {pid}", partial(system.process, pid, None)) if earlier else None
        threads = found.threads if found else []
        return earlier is not None and any(_has_not_run(earlier, now) for now in threads)

    def read(self, pids: list[int], statuses: dict[int, Agent] | None = None) -> list[Process]:
        """From outside, without stacks."""
        processes = []
        for pid in pids[:MOST_PROCESSES]:
            agent_tid = statuses[pid].thread_tid if statuses and pid in statuses else None
            if process := self.guarded(f"process {pid}", partial(system.process, pid, agent_tid)):
                processes.append(process)
        sockets = self.guarded("sockets", lambda: system.sockets(process.pid for process in processes)) or {}
        for process in processes:
            process.sockets = sockets.get(process.pid, [])
            add_rank(process)
        return processes

    def _probe(self, agent_threads: dict[int, int | None], may_pause: bool) -> dict[int, bool]:
        """For each running thread of these processes, whether it only spins."""
        if sys.platform != "linux" or not agent_threads:
            return {}
        from unhang.collect import spinning

        return self.guarded("native code", lambda: spinning.probe(agent_threads, may_pause)) or {}

    def _look_inside(self, processes: list[Process], asked: list[int]) -> None:
        """What a deep sample would give, for processes that no agent speaks for. Nothing is paused."""
        if sys.platform != "linux" or not processes:
            return
        from unhang.collect.machine.in_use import loaded
        from unhang.collect.memory.recorders import Recorders

        known = self._recorders
        self._recorders = {
            (p.pid, p.created): known.get((p.pid, p.created)) or Recorders() for p in processes
        }
        on_gpus = [
            process
            for process in processes
            if (process.pid, process.created) in known and process.pid not in asked
            if any(thread.state == "R" for thread in process.threads)
            if any(self.guarded("loaded libraries", partial(loaded, process.pid)) or ())
        ]
        spins = self._probe({process.pid: None for process in on_gpus}, may_pause=False)
        for thread in (thread for process in on_gpus for thread in process.threads):
            thread.spins = spins.get(thread.tid or 0)
        for process in processes:
            self._read_recorders(process, self._recorders[process.pid, process.created], process.pid in asked)

    def _read_recorders(self, process: Process, recorders: "Recorders", at_once: bool) -> None:
        try:
            found = within(READ_TIMEOUT_S, partial(recorders.read, process, at_once))
            process.recorder_progress, process.dumps = found
            loss = recorders.lacks_stacks and f"{recorders.lacks_stacks}, so its calls have no lines"
        except PermissionError:
            self.unavailable["ptrace"] = PTRACE_DENIED
            return
        except OSError as error:
            loss = f"{error}, so calls are compared by their stacks alone; unhang run does not depend on that"
        except Exception as error:
            self.note(RECORDER, error)
            return
        # A launcher or a lone process has no use for one.
        has_group = any(re.search("gloo|nccl", thread.name, re.IGNORECASE) for thread in process.threads)
        if loss and has_group and not process.agent and system.cpu_s(process.pid) is not None:
            self.note(RECORDER, OSError(loss))

    def _dump_the_rest(self, processes: list[Process]) -> None:
        processes = [process for process in processes if not process.is_bookkeeper]
        with ThreadPoolExecutor(max(2, min(os.cpu_count() or 1, 8))) as pool:
            dumps = list(pool.map(self._dump, processes))
        self._known = {}
        for process, threads in zip(processes, dumps, strict=True):
            _merge(process, threads)
            if threads and process.threads:
                self._known[process.pid, process.created] = (process.threads[0], threads)

    def _dump(self, process: Process) -> list[Thread]:
        main, threads = self._known.get((process.pid, process.created), (None, []))
        # A lone Python thread that has not run since the last dump is where it was.
        if main and len(threads) == 1 and process.threads and _has_not_run(main, process.threads[0]):
            return threads
        try:
            return pyspy.dump(process.pid)
        except PermissionError:
            self.unavailable["ptrace"] = PTRACE_DENIED
            return []
        except Exception as error:
            if system.cpu_s(process.pid) is not None:
                self.note("py-spy", OSError(str(error)) if isinstance(error, pyspy.StacksError) else error)
            return []


def _silencer(process: Process) -> Thread | None:
    """The agent needs the GIL, and a process that is not suspended."""
    threads = process.threads if process.agent_silent else []
    return next((thread for thread in threads if thread.holds_gil or thread.state == "T"), None)


def _has_not_run(earlier: Thread, now: Thread) -> bool:
    is_same = (now.tid, now.wakes, now.cpu_s) == (earlier.tid, earlier.wakes, earlier.cpu_s)
    return is_same and now.wakes is not None and now.state != "R"


def _merge(process: Process, python_threads: list[Thread]) -> None:
    by_tid = {thread.tid: thread for thread in process.threads}
    for seen in python_threads:
        thread = (by_tid.get(process.pid) if seen.is_main else None) or by_tid.get(seen.tid)
        if thread is None or thread.frames:
            process.threads.append(thread := Thread(tid=seen.tid))
        thread.frames = [frame for frame in seen.frames if "unhang_agent" not in frame.file]
        # A forked child of multiprocessing has its parent's frames below its own.
        starts = (
            i
            for i, f in enumerate(thread.frames)
            if f.function == "_bootstrap" and "multiprocessing" in f.file
        )
        if process.forked and (start := next(starts, None)) is not None:
            del thread.frames[start + 1 :]
        thread.name = seen.name or ("MainThread" if seen.is_main else thread.name)
        thread.is_main, thread.daemon = seen.is_main, seen.daemon
        thread.holds_gil, thread.handling = seen.holds_gil, seen.handling
        thread.awaits, thread.channels = seen.awaits, seen.channels

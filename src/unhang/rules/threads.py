"""A process whose threads wait for each other, or for one that a fork left behind."""

import re

from unhang.facts.job.processes import JobProcess
from unhang.facts.job.waits import ON_THREADS, Wait, WaitKind
from unhang.model.frames import is_user, locate
from unhang.model.report import Fix
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.words import at, quote


def stuck_at(cause: str, summary: str, process: JobProcess, wait: Wait, firm: bool = True) -> Hypothesis:
    """At the line of that wait, with any error that the process's threads have met."""
    found = Hypothesis(cause, summary, [process], locate(wait.thread.frames)).firm(firm)
    if (error := wait.thread.handling) and error.frames and is_user(error.frames[-1].file):
        found.because("exception", f"It is handling {quote(error)}")
    for error in process.agent.thread_errors if process.agent else []:
        found.because(
            "exception", f"Its thread {error.thread} died at {at(error.frames)} with {quote(error)}"
        )
    return found


def blocked_threads(process: JobProcess, wait: Wait) -> Hypothesis | None:
    # The agent needs the GIL to answer. A thread that sleeps all the while has gone to sleep with it.
    gil = next((t for t in process.python_threads if t.holds_gil and process.slept_through(t)), None)
    if (
        gil is None
        and process.now.agent_silent
        and not process.python_threads
        and process.slept_through(process.main)
    ):
        gil = process.main if process.main.syscall and process.main.syscall.name == "futex" else None
    if gil is not None:
        summary = (
            f"{process.name} is blocked in C code while it holds the GIL, so none of its threads can run"
        )
        found = stuck_at(
            "thread-deadlock",
            summary,
            process,
            next(each for each in process.waits if each.thread is gil),
            firm=bool(gil.syscall and gil.syscall.untimed),
        )
        found.fixes = [
            Fix("Make that call release the GIL while it waits, and find who holds what it waits for.")
        ]
        return found
    if wait.kind not in ON_THREADS or not wait.thread.frames:
        return None
    if (
        wait.timed
        and wait.thread.syscall
        and wait.thread.syscall.name == "futex"
        and not process.slept_through(wait.thread)
    ):
        return None  # It polls.
    waits = [
        each for each in process.waits if each.thread is process.main or each.thread in process.user_threads
    ]
    on_locks = [each for each in waits if each.kind is WaitKind.LOCK]
    if inherited := _after_fork(process, wait, on_locks):
        return inherited
    frozen = all(
        each.kind in ON_THREADS and not each.timed and process.slept_through(each.thread) for each in waits
    )
    sleepers = [each for each in waits if each.kind is WaitKind.SLEEP]
    if wait.kind is WaitKind.NATIVE and not re.search(r"\.(get|join|wait)\(", wait.thread.frames[0].source):
        return None
    if (
        wait.kind is WaitKind.EVENT
        and not frozen
        and (wait.timed or any(each.kind is WaitKind.IO for each in waits) or len(sleepers) > 1)
    ):
        return None
    if len(on_locks) > 1:
        summary = f"{len(on_locks)} threads of {process.name} each wait for a lock that is never released"
    else:
        summary = (
            f"{process.name} waits for "
            f"{'a lock' if wait.kind is WaitKind.LOCK else 'an event or a queue'} that no thread will release"
        )
    found = stuck_at("thread-deadlock", summary, process, wait, firm=frozen or len(on_locks) > 1)
    for each in waits[:4]:
        found.because(
            "stack",
            f"Thread {each.thread.name or each.thread.tid} is at "
            f"{at(each.thread.frames)}{'' if each.timed else ', with no timeout'}.",
        )
    # Any thread at all, even a library's, could release a plain lock.
    return found.proven(
        frozen
        and bool(on_locks)
        and all(
            t.syscall and t.syscall.untimed and not t.syscall.shared
            for t in process.python_threads
            if t.name != "tqdm_monitor"
        )
    )


def _after_fork(process: JobProcess, wait: Wait, on_locks: list[Wait]) -> Hypothesis | None:
    if not process.now.forked or wait.timed or len(on_locks) > 1 or process.user_threads:
        return None
    had_threads = (
        process.agent.forked_from_threads > 0
        if process.agent
        else bool(process.parent and process.parent.user_threads)
    )
    if wait.kind is WaitKind.LOCK and had_threads:
        what = "a lock that was held when it was forked"
    elif wait.kind is WaitKind.NATIVE and not re.search(r"\.(get|join|wait)\(", wait.thread.frames[0].source):
        what = "a thread pool, such as OpenMP's, whose threads did not survive the fork"
    else:
        return None
    found = stuck_at("fork-unsafe", f"{process.name} waits for {what}", process, wait)
    return found.because("process", "It was forked without exec, and has no thread that could wake it.")

"""A process whose threads wait for each other, or for one that a fork left behind."""

import re
from collections import Counter

from unhang.facts.job import ON_THREADS, JobProcess, Wait, WaitKind
from unhang.model.frames import is_user, locate
from unhang.model.live import Thread
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.words import at, quote


def stuck_at(cause: str, does: str, process: JobProcess, firm: bool = True) -> Hypothesis:
    """At the line of its wait, with any error that its threads have met."""
    found = Hypothesis(cause, f"{process.name} {does}", [process], process.wait.location).firm(firm)
    if (error := process.wait.thread.handling) and error.frames and is_user(error.frames[-1].file):
        found.because("exception", f"It is handling {quote(error)}")
    for error in process.agent.thread_errors if process.agent else []:
        text = f"Its thread {error.thread} died at {at(error.frames)} with {quote(error)}"
        found.because("exception", text)
    return found


def held_gil(process: JobProcess) -> Hypothesis | None:
    """The agent needs the GIL to answer. A thread that sleeps all the while has gone to sleep with it."""
    gil = next((t for t in process.python_threads if t.holds_gil and process.slept_through(t)), None)
    is_mute = process.now.agent_silent and not process.python_threads
    if is_mute and _is_in_a_futex(process.main) and process.slept_through(process.main):
        gil = process.main
    if gil is None:
        return None
    does = "is blocked in C code while it holds the GIL, so none of its threads can run"
    found = stuck_at("thread-deadlock", does, process, firm=bool(gil.syscall and gil.syscall.untimed))
    found.location = locate(gil.frames)
    return found.advise(
        "Make that call release the GIL while it waits, and find who holds what it waits for."
    )


def blocked_threads(process: JobProcess) -> Hypothesis | None:
    wait = process.wait
    polls = wait.timed and _is_in_a_futex(wait.thread) and not process.slept_through(wait.thread)
    if wait.kind not in ON_THREADS or not wait.thread.frames or polls:
        return None
    waits = [w for w in process.waits if w.thread is process.main or w.thread in process.user_threads]
    kinds = Counter(each.kind for each in waits)
    several = kinds[WaitKind.LOCK] > 1
    if not several and (inherited := _after_fork(process)):
        return inherited
    frozen = all(w.kind in ON_THREADS and not w.timed and process.slept_through(w.thread) for w in waits)
    may_be_set = wait.timed or kinds[WaitKind.IO] or kinds[WaitKind.SLEEP] > 1
    if _is_in_a_library(wait) or (wait.kind is WaitKind.EVENT and not frozen and may_be_set):
        return None
    what = "a lock" if wait.kind is WaitKind.LOCK else "an event or a queue"
    found = stuck_at(
        "thread-deadlock", f"waits for {what} that no thread will release", process, frozen or several
    )
    if several:
        threads = f"{kinds[WaitKind.LOCK]} threads of {process.name}"
        found.summary = f"{threads} each wait for a lock that is never released"
    for each in waits[:4]:
        text = f"Thread {each.thread.name or each.thread.tid} is at {at(each.thread.frames)}"
        found.because("stack", f"{text}{'' if each.timed else ', with no timeout'}.")
    # Any thread at all, even a library's, could release a plain lock.
    calls = [thread.syscall for thread in process.python_threads if thread.name != "tqdm_monitor"]
    return found.proven(
        frozen and kinds[WaitKind.LOCK] and all(c and c.untimed and not c.shared for c in calls)
    )


def _is_in_a_futex(thread: Thread) -> bool:
    return thread.syscall is not None and thread.syscall.name == "futex"


def _is_in_a_library(wait: Wait) -> bool:
    """In native code other than Python's own queues and events."""
    return wait.kind is WaitKind.NATIVE and not re.search(
        r"\.(get|join|wait)\(", wait.thread.frames[0].source
    )


def _after_fork(process: JobProcess) -> Hypothesis | None:
    wait, agent, parent = process.wait, process.agent, process.parent
    if not process.now.forked or wait.timed or process.user_threads:
        return None
    had_threads = agent.forked_from_threads if agent else parent and parent.user_threads
    if wait.kind is WaitKind.LOCK and had_threads:
        what = "a lock that was held when it was forked"
    elif _is_in_a_library(wait):
        what = "a thread pool, such as OpenMP's, whose threads did not survive the fork"
    else:
        return None
    found = stuck_at("fork-unsafe", f"waits for {what}", process)
    return found.because("process", "It was forked without exec, and has no thread that could wake it.")

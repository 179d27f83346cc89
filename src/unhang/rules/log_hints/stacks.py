"""Hypotheses from where processes stood: stack dumps, and the tracebacks of a Ctrl-C."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from unhang.facts.job import WaitKind, wait_in
from unhang.facts.sources.logs import ParsedLogs, PrintedStack
from unhang.facts.sources.logs.ranks import communication_in
from unhang.rules.hypothesis import Hypothesis, Strength
from unhang.rules.log_hints.suggest import suggest
from unhang.rules.log_hints.timeouts import AT_START

_LOCKS = ("acquire", "_acquireLock", "__enter__", "_acquire_restore")
_BUILDING = ("_run_ninja_build", "Building extension module", r"\[\d{1,3}/\d{1,3}\] \S{0,80}nvcc")
_NATIVE = (
    (
        "gomp_team_barrier|__kmp_(?:lock|free|join)",
        "fork-unsafe thread-deadlock",
        "waits in OpenMP, whose threads do not survive a fork",
    ),
    (
        "take_gil|PyCOND_TIMEDWAIT|PyEval_(?:AcquireThread|RestoreThread)",
        "thread-deadlock exit-hang",
        "waits for the GIL",
    ),
    ("bootstrap[A-Z]|ncclSocket|socketProgress", "wrong-interface missing-ranks", "waits for NCCL's peers"),
    ("TCPStore|tcputil", "missing-ranks rendezvous-unreachable slow-rank", "waits at the rendezvous store"),
    ("ncclCommAbort|ncclCommDestroy|commDestroy", "exit-hang collective-mismatch", "cannot shut NCCL down"),
    ("~ProcessGroup|Py_Finalize|__run_exit_handlers", "exit-hang thread-deadlock", "is stuck at exit"),
    ("lll_lock_wait|pthread_mutex_lock", "thread-deadlock fork-unsafe", "waits for a mutex"),
    ("nccl|cuda[A-Z]|cu[A-Z]", "collective-mismatch p2p-broken uneven-inputs", "waits for its GPU"),
)


def _places(logs: ParsedLogs) -> Iterator[Hypothesis]:
    standing, mains = logs.standing, logs.main_threads
    is_main = set(map(id, mains))
    locked = Counter(stack.process for stack in standing if _locked(stack))
    # A Ctrl-C that ends the program leads to a wait at exit, which then says nothing.
    interrupted = any(s.error and not _exits(s) and not _is_launcher(s) for s in mains)
    interrupted |= len(logs.log.every(r"\^C")) > 1 and any(s.error and _is_launcher(s) for s in mains)
    for stack in standing:
        hint = _lock_file(logs, stack)
        if hint is None and id(stack) in is_main:
            hint = _place(stack, locked[stack.process], interrupted)
        elif hint is None and (_locked(stack) or stack.passes("rich/", depth=1)):
            hint = _hint(stack, "thread-deadlock", Strength.VAGUE, "has a thread that waits for a lock")
        if hint := hint or _native(logs, stack):
            yield hint


def _leaving(logs: ParsedLogs) -> Iterator[Hypothesis]:
    """Where another rank is still in a collective, or has raised, this wait is only a symptom."""
    leaving = [s for s in logs.main_threads if s.is_picture and s.passes("", "destroy_process_group")]
    raised = any(stack.error and not stack.is_picture for stack in logs.framed)
    if leaving and not (raised or logs.gave_up or any(map(_collective, logs.main_threads))):
        ids = "exit-hang collective-mismatch"
        yield _hint(leaving[0], ids, Strength.SECONDARY, "cannot leave its process group")


def _cuda_after_fork(logs: ParsedLogs) -> Iterator[Hypothesis]:
    for stack in (s for s in logs.framed if not s.error and s.passes("cuda/__init__", "_lazy_init", depth=1)):
        in_notebook = stack.passes("multiprocessing/spawn", "_wrap") and stack.passes("ipykernel")
        if stack.passes("popen_fork") or stack.passes("", "_worker_loop") or in_notebook:
            does = "was forked, and failed to start CUDA"
            yield _hint(stack, "fork-unsafe", Strength.SECONDARY, does, hung=False)


def _at_the_end(logs: ParsedLogs) -> Iterator[Hypothesis]:
    finish = logs.progress.finish
    for stack in logs.framed:
        finished = finish and finish.precedes(stack.start) and not logs.progress.steps_after(finish)
        if finished and stack.is_picture and stack.is_traceback:
            ids = "exit-hang uneven-inputs collective-mismatch"
            yield _hint(stack, ids, Strength.ENDED, "was interrupted after training had finished")
            return
        if stack.ignored and stack.passes("", "__del__") and stack.passes("threading.py", depth=2):
            yield _hint(stack, "exit-hang thread-deadlock", Strength.VAGUE, "failed to end a thread at exit")
            return


def _is_launcher(stack: PrintedStack) -> bool:
    return stack.passes("multiprocessing/spawn", "join") or stack.passes("distributed/launch")


def _hint(stack: PrintedStack, ids: str, strength: Strength, does: str, hung: bool = True) -> Hypothesis:
    # A traceback that is cut off may have gone deeper, and ended in any error.
    if strength == Strength.OBSERVED and not stack.error and not stack.is_picture:
        strength = Strength.SECONDARY if ids.startswith(("stale-build-lock", "file-lock")) else Strength.HINT
    found = suggest(
        ids, strength, f"{'A process' if stack.rank is None else f'Rank {stack.rank}'} {does}", stack
    )
    found.ranks, found.hung = [stack.rank] if stack.rank is not None and found.decides else [], hung
    return found


def _cut_at_baton(logs: ParsedLogs, stack: PrintedStack) -> bool:
    return stack.passes("cpp_extension", "_jit_compile", depth=1) and logs.log.has(r"baton\.wait\(\)")


def _lock_file(logs: ParsedLogs, stack: PrintedStack) -> Hypothesis | None:
    if _waits_for(stack, WaitKind.BUILD_LOCK) or _cut_at_baton(logs, stack):
        strength = Strength.HINT if logs.log.has(*_BUILDING) else Strength.OBSERVED
        does = "waits for an extension's build lock"
        return _hint(stack, "stale-build-lock extension-build-race", strength, does)
    if _waits_for(stack, WaitKind.FILE_LOCK):
        # A wait sleeps in acquire. A traceback that is cut off below it more likely ended in an error.
        failed = not (stack.is_picture or stack.error) and stack.passes("filelock", "_acquire", depth=1)
        strength = Strength.HINT if failed else Strength.OBSERVED
        return _hint(stack, "file-lock-held file-lock-unsupported", strength, "waits for a lock file")
    return None


def _place(stack: PrintedStack, threads_at_locks: int, interrupted: bool) -> Hypothesis | None:
    here = partial(_hint, stack)
    if _prompts(stack):
        return here("waiting-for-input", Strength.OBSERVED, "waits for an answer on standard input")
    if stack.passes("", "_worker_loop"):
        return _worker(stack)
    if _exits(stack):
        strength = Strength.HINT if interrupted else Strength.OBSERVED
        return here("exit-hang thread-deadlock", strength, "cannot exit: it waits for a thread or child")
    # Before torch 0.4, the loader read its queue in __next__ itself.
    at_queue = stack.passes("dataloader.py", "__next__") and stack.passes("queue", "get", depth=4)
    if at_queue or _waits_for(stack, WaitKind.BATCH):
        return here(
            "dataloader-stuck fork-unsafe", Strength.OBSERVED, "waits for a batch from its DataLoader"
        )
    if stack.passes("dataloader.py", "_shutdown_workers"):
        strength = Strength.SECONDARY if stack.is_picture else Strength.VAGUE
        return here("dataloader-stuck exit-hang", strength, "waits for its DataLoader workers to end")
    if _locked(stack) and not stack.passes("parallel_apply"):
        if stack.passes("popen_fork"):
            return here("fork-unsafe thread-deadlock", Strength.OBSERVED, "was forked with a lock held")
        is_brief = not stack.passes("threading.py", depth=1)  # Libraries hold their own locks for moments.
        telling = is_brief or (threads_at_locks > 1 and not stack.is_traceback)
        strength = Strength.OBSERVED if telling else Strength.HINT
        return here("thread-deadlock fork-unsafe", strength, "waits for a lock inside the process")
    if stack.passes("socket.py", depth=1) or stack.passes("ssl.py", depth=1):
        strength = Strength.OBSERVED if stack.passes("http") or stack.passes("urllib") else Strength.HINT
        return here("stuck-io", strength, "waits for an answer from the network")
    return _undecided(stack)


def _prompts(stack: PrintedStack) -> bool:
    asking = ("resolve_trust_remote_code", "prompt_choices", "_prompt_choice", "prompt_func", "raw_input")
    in_debugger = stack.passes("", "cmdloop", "_cmdloop", depth=4)
    return in_debugger or stack.passes("getpass.py", depth=2) or stack.passes("", *asking, depth=4)


def _exits(stack: PrintedStack) -> bool:
    return (
        stack.passes("threading.py", "_shutdown")
        or stack.passes("", "_exit_function", "_python_exit", "_finalize_join")
        or stack.passes("tqdm/_monitor", "exit")
    )


def _locked(stack: PrintedStack) -> bool:
    inner = next((frame for frame in stack.frames if frame.line), None)
    files = ("threading.py", "logging/", "logging\\", "tqdm", "importlib")
    return bool(inner and inner.function in _LOCKS and any(file in inner.file for file in files))


def _worker(stack: PrintedStack) -> Hypothesis | None:
    depth = next(index for index, frame in enumerate(stack.frames) if frame.function == "_worker_loop")
    if not stack.passes("", "fetch", "__getitem__", "__next__", "__iter__", depth=depth):
        return None
    blocked = "(idle)" in stack.heading or _locked(stack) or stack.passes("socket.py", depth=2)
    strength = Strength.OBSERVED if blocked else Strength.HINT
    hint = _hint(stack, "dataloader-stuck fork-unsafe thread-deadlock stuck-io", strength, "")
    hint.summary = f"A DataLoader worker {'is blocked' if blocked else 'was'} inside the dataset's code"
    hint.location = PrintedStack(stack.start, stack.frames[:depth]).location or hint.location
    return hint


def _undecided(stack: PrintedStack) -> Hypothesis | None:
    joining = ("init_process_group", "_create_c10d_store", "_store_based_barrier", "next_rendezvous")
    first_exchange = (
        "_verify_param_shape_across_processes",
        "_sync_module_states",
        "_sync_params_and_buffers",
    )
    if stack.passes("", *joining, "_rendezvous", "_env_rendezvous_handler"):
        ids, does = (
            "missing-ranks rendezvous-unreachable wrong-interface port-in-use",
            "waits for others to join",
        )
    elif stack.passes("", "destroy_process_group"):
        ids, does = "exit-hang collective-mismatch rank-crashed uneven-inputs", "waits to leave its group"
    elif stack.passes("", *first_exchange):
        ids, does = " ".join(AT_START), "waits in DDP's first exchange"
    elif stack.passes("parallel/data_parallel") or stack.passes("parallel_apply") or stack.passes("/comm.py"):
        ids = "p2p-broken thread-deadlock nccl-known-bug"
        does = "waits in DataParallel, which copies between GPUs"
    elif stack.passes("cpp_extension"):
        ids, does = "stale-build-lock extension-build-race build-tool-missing", "is loading an extension"
    elif (call := _collective(stack)) and re.search("send|recv", call):
        ids, does = "send-recv-deadlock collective-mismatch p2p-broken", f"waits in {call}"
    elif call == "backward":
        ids, does = "unused-parameters uneven-inputs collective-mismatch p2p-broken", "waits in backward"
    elif call:
        ids, does = "collective-mismatch uneven-inputs slow-rank p2p-broken rank-crashed", f"waits in {call}"
    elif stack.passes("threading.py", "wait", "join", "_wait_for_tstate_lock", depth=2):
        ids, does = "thread-deadlock exit-hang dataloader-stuck", "waits for one of its threads"
    elif stack.passes("rich/", depth=1):
        ids, does = "thread-deadlock fork-unsafe", "waits for the lock of Rich's console"
    elif any(stack.passes(f"multiprocessing/{file}") for file in ("pool", "queues", "synchronize")):
        ids, does = "fork-unsafe thread-deadlock rank-crashed exit-hang", "waits for a child process"
    elif stack.passes("", "synchronize", depth=2):
        ids, does = "collective-mismatch uneven-inputs p2p-broken send-recv-deadlock", "waits for its GPU"
    else:
        return None
    return _hint(stack, ids, Strength.HINT if stack.is_picture or stack.error else Strength.VAGUE, does)


def _native(logs: ParsedLogs, stack: PrintedStack) -> Hypothesis | None:
    functions = " ".join(frame.function for frame in stack.frames[:24] if not frame.line)
    for pattern, ids, does in _NATIVE if functions else ():
        if re.search(pattern, functions):
            # The watchdog also shuts NCCL down, after a timeout or an error, and a crash ends in a handler.
            follows = logs.gave_up or re.search(r"(?i)watchdog|\braise\b|terminate", functions)
            decides = ids.startswith("exit-hang") and not follows and not logs.log.has("SIGSEGV", "SIGABRT")
            strength = Strength.SECONDARY if decides else Strength.VAGUE
            return _hint(stack, ids, strength, f"has a thread that {does}")
    return None


def _collective(stack: PrintedStack) -> str | None:
    wait = communication_in(stack)
    return wait.call if wait else None


def _waits_for(stack: PrintedStack, kind: WaitKind) -> bool:
    wait = wait_in(stack.frames)
    return wait is not None and wait.kind is kind


def _elsewhere(logs: ParsedLogs) -> Iterator[Hypothesis]:
    """The others wait in a collective, and one process is not in any."""
    pictures = [stack for stack in logs.main_threads if stack.is_picture and not _is_launcher(stack)]
    away = [stack for stack in pictures if not _collective(stack) and not stack.passes("", "_worker_loop")]
    if len(away) == 1 and any(map(_collective, pictures)):
        functions = " ".join(frame.function for frame in away[0].frames)
        ids = "collective-mismatch slow-rank uneven-inputs"
        ids = "slow-rank stuck-io collective-mismatch" if re.search("save|eval|valid", functions) else ids
        hint = _hint(away[0], ids, Strength.HINT, "is elsewhere, while the others wait in a collective")
        hint.ranks = [] if away[0].rank is None else [away[0].rank]
        yield hint


RULES = (_places, _elsewhere, _at_the_end, _leaving, _cuda_after_fork)

"""Hypotheses from the point at which a log falls silent."""

from collections.abc import Iterator

from unhang.facts.sources.logs import Hit, ParsedLogs, cite
from unhang.rules.hypothesis import Hypothesis, Strength
from unhang.rules.log_hints.suggest import suggest_hang

_LOADING = (
    r"Setting up PyTorch plugin \"(?P<name>\w{1,60})\"\.\.\.",
    r"Loading (?P<name>\w{1,60}) extension \(set",
    r"Using (?P<root>\S{1,300}) as PyTorch extensions root",
    r"compiling and loading fused kernels",
    r"Emitting ninja build file",
)
_LOADED = (
    r"\.\.\. (?:Done|Failed)",
    r"^(?:Done\.|Failed!)",
    r"Loading extension module",
    r"Emitting ninja build",
)


def _extension(logs: ParsedLogs) -> Iterator[Hypothesis]:
    hits = logs.log.printed(*_LOADING)
    if not hits or logs.progress.steps_after(last_line := hits[-1].line):
        return
    last = hits[-1]
    if any(hit.line.index >= last_line.index for hit in logs.log.find(*_LOADED)):
        ids = "stale-build-lock stale-extension-cache extension-build-race"
        says = "The log ends soon after extensions were loaded, and the next one may wait for a lock"
        yield suggest_hang(ids, Strength.VAGUE, says, last)
        return
    loads = [int(hit.details["load"]) for hit in logs.setup.gpu_loads]
    one_idle = loads.count(0) == 1 and loads.count(100) == len(loads) - 1 > 0
    # In torch's own words, a process that builds says so at once. One that stays silent waits for the lock.
    ends = [hit.line for hit in logs.gave_up] + [s.start for s in logs.stacks if s.is_picture]
    stayed_silent = "root" in last.details and any(last_line.precedes(line) for line in ends)
    nobody_builds = not logs.log.has("Emitting ninja build", "Building extension module")
    folder = last.details.get("root", "~/.cache/torch_extensions")
    advice = f"If no compiler is running, delete the file named lock under {folder}, and start the job again."
    ids = "stale-build-lock extension-build-race stale-extension-cache"
    says = "The log stops while an extension is loaded, as it does when a killed build left its lock"
    strength = Strength.SECONDARY if stayed_silent and nobody_builds else Strength.HINT
    found = suggest_hang(ids, strength, says, last).advise(advice)
    if one_idle:
        text = "One GPU is idle, while the others spin at 100% as waiting ranks do"
        found.because(logs.setup.gpu_loads[0].line.source, text)
    yield found


def _members(logs: ParsedLogs) -> Iterator[Hypothesis]:
    """Lightning prints a line for each rank that reaches the rendezvous."""
    hits = logs.log.every(r"GLOBAL_RANK: \d{1,6}, MEMBER: (?P<member>\d{1,6})/(?P<size>\d{1,6})")
    if not hits or logs.progress.steps_after(hits[-1].line):
        return
    size = int(hits[-1].details["size"])
    members = {int(hit.details["member"]) for hit in hits if int(hit.details["size"]) == size}
    devices = logs.log.find(r"LOCAL_RANK: \d{1,3} - CUDA_VISIBLE")  # Old releases print this first.
    if logs.log.has("processes registered") or (devices and hits[-1].line.precedes(devices[-1].line)):
        return
    complete = len(members) >= size
    # Without rank 0's line this is another node's log, which cannot show who else has joined.
    decides = not complete and 1 in members and logs.log.lines_after(hits[-1].line) < 30
    ids = "rendezvous-unreachable wrong-interface"
    ids = f"{ids} p2p-broken" if complete else f"missing-ranks {ids}"
    says = f"{len(members)} of {size} ranks reached the rendezvous, and it never completed"
    strength = Strength.ENDED if decides and not _failed(logs) else Strength.HINT
    found = suggest_hang(ids, strength, says, *hits[-2:])
    found.details = {"joined": str(len(members)), "world_size": str(size)}
    yield found


def _failed(logs: ParsedLogs) -> bool:
    raised = any(stack.error not in ("", "KeyboardInterrupt") for stack in logs.stacks)
    return raised or bool(logs.exits or logs.peer_gone)


def _phase(logs: ParsedLogs) -> Iterator[Hypothesis]:
    log, steps = logs.log, logs.progress.training
    if not log.lines:
        return
    ids, says = "collective-mismatch uneven-inputs p2p-broken dataloader-stuck missing-ranks", ""
    last: Hit | None = None
    if calls := log.printed(r"NCCL INFO (?:Send|Recv): opCount"):
        last, says = calls[-1], "in sends and receives"
        ids = "send-recv-deadlock collective-mismatch p2p-broken"
    elif steps and logs.progress.finishes:
        ids, says = "exit-hang uneven-inputs collective-mismatch thread-deadlock", "after its work"
    elif steps:
        ids = "collective-mismatch uneven-inputs dataloader-stuck unused-parameters slow-rank"
        says = "during training"
    elif nccl := log.printed(r"NCCL INFO", r"NCCL version \d", r"processes registered\. Starting with"):
        last, says = nccl[-1], "while NCCL connects the ranks"
        between_nodes = len(logs.setup.hosts) > 1 or log.has("via NET/")
        ids = "p2p-broken wrong-interface collective-mismatch nccl-known-bug missing-ranks"
        if between_nodes:
            ids = "wrong-interface infiniband-fault p2p-broken collective-mismatch missing-ranks"
    elif joining := log.printed(
        r"Setting OMP_NUM_THREADS",
        r"Added key: store_based_barrier",
        r"Initializing TorchBackend",
        r"distributed init \(rank",
        r"Rendezvous'ing worker group",
        r"\[c10d\]",
    ):
        last, says = joining[-1], "while the ranks look for each other"
        ids = "missing-ranks rendezvous-unreachable p2p-broken wrong-interface collective-mismatch"
    if last and any(last.line.precedes(line) for line in logs.progress.finishes):
        says = ""
    says = f"If the job is stuck, {f'it stopped {says}' if says else 'this text does not show where'}"
    shown = last or (log.lines[steps[-1]] if steps else None)
    yield suggest_hang(ids, Strength.GUESS, says, shown and cite(shown))


RULES = (_extension, _members, _phase)

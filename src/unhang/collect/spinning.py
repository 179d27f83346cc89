"""Tells a thread that spins in CUDA or NCCL from one that works in a long C call.

From outside, both keep their Python line at full CPU. Only the native code that they run differs.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from unhang.collect.bounded import run_helper
from unhang.collect.system import procfs

CHILD = Path(__file__).parent / "system" / "ptrace_child.py"
TIMEOUT_S = 3
FEWEST_SAMPLES = 4
# A spin polls the driver or the network, reads the clock, and takes the C library's locks.
_WAITING_CODE = re.compile(r"/lib(cuda|cudart|nccl|ibverbs|mlx\d|fabric|efa|ucp|uct)\b[^/]*$|\[vdso\]")
_C_LIBRARY = re.compile(r"/lib(c|pthread)[.-][^/]*$")


def probe(agent_threads: Mapping[int, int | None]) -> dict[int, bool]:
    """By thread id, for the running threads of these pids but their agent's. Empty without ptrace."""
    owners = {
        tid: pid
        for pid, own in agent_threads.items()
        for tid in map(int, procfs.listing(f"/proc/{pid}/task"))
        if tid != own and procfs.stat_fields(f"/proc/{pid}/task/{tid}")[1][:1] == ["R"]
    }
    if not owners:
        return {}
    done = run_helper([sys.executable, "-I", "-S", str(CHILD), *map(str, owners)], TIMEOUT_S)
    maps = {pid: _code(pid) for pid in set(owners.values())}
    votes: dict[int, list[bool | None]] = defaultdict(list)
    for tid, number, *_, address in (line.split() for line in done.stdout.decode().splitlines()):
        place = int(address, 16)
        file = next((name for start, end, name in maps[owners[int(tid)]] if start <= place < end), "")
        votes[int(tid)].append(is_waiting_code(file, procfs.syscall_name(int(number))))
    return {tid: spins for tid, cast in votes.items() if (spins := weigh(cast)) is not None}


def is_waiting_code(file: str, syscall: str) -> bool | None:
    """None for a moment that tells nothing: a sleep, or the C library's own code, which both use."""
    if syscall == "yield" or _WAITING_CODE.search(file):
        return True
    return None if _C_LIBRARY.search(file) and syscall not in ("read", "write") else False


def weigh(votes: list[bool | None]) -> bool | None:
    if len(votes) < FEWEST_SAMPLES:
        return None  # It did not stay running.
    return votes.count(True) > votes.count(False)


def _code(pid: int) -> list[tuple[int, int, str]]:
    spans = re.findall(r"(?m)^(\w+)-(\w+) ..x. \S+ \S+ \S+ *(.*)$", procfs.read(f"/proc/{pid}/maps"))
    return [(int(start, 16), int(end, 16), name) for start, end, name in spans]

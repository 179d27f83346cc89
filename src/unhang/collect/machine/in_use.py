"""GPUs and NCCL as a running job uses them. NCCL's RAS port is never asked: that has crashed jobs."""

import os
import re
import time
from functools import lru_cache

from unhang.collect.gpus import read_nvml
from unhang.collect.machine.libraries import nccl_in
from unhang.collect.machine.root import read_file
from unhang.model.gpu import Nccl, Nvml

TIMEOUT_S = 3.0  # GPUs that are in use need no starting.
REST_S = 60.0
MOST_MAPS = 8 << 20
_LIBNCCL = re.compile(rb"(?m) (/[^\n]*/libnccl(?:-[0-9a-f]{8})?\.so[.\d]*)( \(deleted\))?$")
_PRELOAD = re.compile(rb"(?:^|\0)LD_PRELOAD=([^\0]*)")

_last_failure: tuple[float, Nvml] | None = None


def loaded(pid: int) -> tuple[bool, Nccl | None]:
    """Whether a process has opened a GPU, and the NCCL that it has mapped."""
    maps = read_file(f"/proc/{pid}/maps", MOST_MAPS) or b""
    match = _nccl_in_effect(pid, maps)
    # After an upgrade, the path leads to another build than the one that is mapped.
    nccl = _version(pid, os.fsdecode(match[1])) if match and not match[2] else None
    return b"/dev/nvidia" in maps or b"/dev/dxg" in maps, nccl


def _nccl_in_effect(pid: int, maps: bytes) -> re.Match[bytes] | None:
    """torch 2.14 maps its wheel's library even beside a preloaded one, to which the calls then go."""
    first, last = maps.find(b"/libnccl"), maps.rfind(b"/libnccl")
    if first < 0:
        return None
    span = (maps.rfind(b"\n", 0, first) + 1, maps.find(b"\n", last) + 1 or len(maps))
    mapped = {match[1]: match for match in _LIBNCCL.finditer(maps, *span)}
    if len(mapped) > 1 and (preload := _PRELOAD.search(read_file(f"/proc/{pid}/environ", MOST_MAPS) or b"")):
        for path in filter(None, re.split(rb"[: ]", preload[1])):
            if match := mapped.get(path) or mapped.get(os.path.realpath(path)):
                return match
    return next(iter(mapped.values()), None)


@lru_cache(maxsize=256)
def _version(pid: int, path: str) -> Nccl | None:
    nccl = nccl_in(f"/proc/{pid}/root{path}", "loaded")  # As its own container sees it.
    if nccl:
        nccl.path = nccl.path.removeprefix(f"/proc/{pid}/root")
    return nccl


def sample_nvml() -> Nvml:
    """A driver that has just failed is left alone for a while, so that it does not slow every sample."""
    global _last_failure
    if _last_failure and time.monotonic() - _last_failure[0] < REST_S:
        return _last_failure[1]
    nvml = read_nvml(TIMEOUT_S, everything=False)
    if nvml.problem:
        _last_failure = (time.monotonic(), Nvml(problem=nvml.problem, error=nvml.error))
    return nvml

"""Reads the calls of a bundle from before agents handed over torch's own dump."""

import re
from collections import defaultdict

from unhang.model.dumps import RecorderDump
from unhang.model.live import Agent, Collective
from unhang.model.ranks import unpack
from unhang.model.recorder import Raw, cut_down


def dumps_of(agent: Agent, now: float) -> list[RecorderDump]:
    """The entries are put back as torch had them, so that they are settled as all others are."""
    blocking = any(
        re.search("NCCL_BLOCKING_WAIT$", name) and value != "0" for name, value in agent.env.items()
    )
    config = {group.name: {"ranks": str(sorted(unpack(group.members)))} for group in agent.groups}
    entries: dict[str, list[Raw]] = defaultdict(list)
    counts: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
    for call in agent.collectives:
        backend = call.backend or ("nccl" if any("nccl" in g.backend for g in agent.groups) else "gloo")
        counts[backend, call.group][call.p2p] = call.seq
        entries[backend].append(_entry(call, backend, counts[backend, call.group], now))
    # Those agents called an entry finished once it was retired, and a watchdog retires them all.
    unwatched = not agent.nccl_progress and any(map(_is_overtaken, entries.values()))
    status = {"0": {"last_enqueued_collective": -1, "last_completed_collective": -1}}
    extra = {"pg_status": status} if blocking or unwatched else {}
    return [
        cut_down({"entries": own, "pg_config": config, **extra}, history=True) for own in entries.values()
    ]


def _is_overtaken(entries: list[Raw]) -> bool:
    """Whether an unfinished collective has a finished one after it in its group, which NCCL never allows."""
    open_groups = set()
    for entry in (entry for entry in entries if entry["input_sizes"] and not entry["is_p2p"]):
        if not entry["retired"]:
            open_groups.add(entry["pg_id"])
        elif entry["pg_id"] in open_groups:
            return True
    return False


def _entry(call: Collective, backend: str, counts: list[int], now: float) -> Raw:
    return {
        "pg_id": call.group,
        "process_group": (call.group, ""),
        "profiling_name": f"{backend}:{call.op}",
        "collective_seq_id": counts[0],
        "p2p_seq_id": counts[1],
        "is_p2p": call.p2p,
        "state": "completed" if call.finished else "started" if call.started else "scheduled",
        "retired": call.finished,
        "input_sizes": tuple(map(tuple, call.sizes)),
        "input_dtypes": tuple(call.dtypes),
        "time_created_ns": (now - call.age_s) * 1e9,
        "timeout_ms": (call.timeout_s or 0) * 1000,
        "frames": [{"filename": f.file, "line": f.line, "name": f.function} for f in call.frames],
    }

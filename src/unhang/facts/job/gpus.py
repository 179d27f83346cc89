"""A process's GPUs, and what they are doing.

NVML's load is the share of time in which any kernel ran, so an NCCL kernel that only waits shows 100%.
Memory traffic and power tell it from a kernel that works.
"""

from dataclasses import dataclass
from enum import Enum, auto

from unhang.facts.job.processes import JobProcess, number
from unhang.facts.machine.visible import select
from unhang.model.gpu import Gpu
from unhang.model.live import Snapshot

IDLE_LOAD = 5
BUSY_LOAD = 50  # More than a desktop on the same GPU adds.
WORKING_MEMORY_LOAD = 3
WORKING_POWER_SHARE = 0.75


class GpuState(Enum):
    """Where a process has several GPUs, or two readings, the earliest of these counts."""

    COMPUTING = auto()
    UNKNOWN = auto()
    SPINNING = auto()
    IDLE = auto()


@dataclass
class OwnGpus:
    gpus: list[Gpu]
    certain: bool  # The driver lists its pid. In a container it seldom does, and the variables must serve.
    shared: bool = False  # With a process that is not of the job, whose load cannot be told from its own.


def gpus_of(process: JobProcess, snapshot: Snapshot | None = None) -> OwnGpus:
    snapshot = snapshot or process.node.after
    if snapshot is None or not snapshot.gpus:
        return OwnGpus([], certain=False)
    held = [(p.memory or 0, gpu) for gpu in snapshot.gpus for p in gpu.processes if p.pid == process.pid]
    if held:
        # A rank often has a small context on GPU 0 beside its own.
        most = max(memory for memory, _ in held)
        gpus = [gpu for memory, gpu in held if process.rank is None or memory * 2 >= most]
        job = {each.pid for each in snapshot.processes if not each.outside}
        return OwnGpus(gpus, True, shared=any(p.pid not in job for gpu in gpus for p in gpu.processes))
    if not process.uses_gpu:
        return OwnGpus([], certain=False)
    visible, local = select(snapshot.gpus, process.env), _local_rank(process)
    if process.rank is not None and local is not None and local < len(visible.gpus) and visible.certain:
        return OwnGpus([visible.gpus[local]], certain=False)
    return OwnGpus(visible.gpus, certain=False)


def _local_rank(process: JobProcess) -> int | None:
    """SLURM_LOCALID numbers tasks, so ranks that one task has started all share it."""
    task = process.env.get("SLURM_LOCALID")
    kin = [*process.descendants(), *process.lineage(), *(process.parent.children if process.parent else ())]
    shared = any(k is not process and k.rank is not None and k.env.get("SLURM_LOCALID") == task for k in kin)
    return number(process.env.get("LOCAL_RANK"), None if shared else task)


def readings(process: JobProcess) -> list[Gpu]:
    """Its GPUs in both snapshots. Empty if the last one lacks a load."""
    now = gpus_of(process).gpus
    if not now or any(gpu.load is None for gpu in now):
        return []
    earlier = gpus_of(process, process.node.before).gpus if process.node.before else []
    return now + [gpu for gpu in earlier if gpu.load is not None]


def state_of(gpu: Gpu) -> GpuState:
    if (gpu.load or 0) < IDLE_LOAD:
        return GpuState.IDLE
    hot = bool(gpu.power_w and gpu.power_limit_w and gpu.power_w >= WORKING_POWER_SHARE * gpu.power_limit_w)
    if hot or (gpu.memory_load or 0) >= WORKING_MEMORY_LOAD:
        return GpuState.COMPUTING
    # A GB10 shares the host's memory: it has no total and no limit, and shows no traffic under any load.
    tells = gpu.power_limit_w or (gpu.memory_total and gpu.memory_load is not None)
    return GpuState.SPINNING if tells else GpuState.UNKNOWN


def gpu_state(process: JobProcess) -> GpuState:
    return min(map(state_of, readings(process)), key=lambda state: state.value, default=GpuState.UNKNOWN)


def gpu_work(process: JobProcess, waits_for_gpu: bool, may_spin: bool) -> str | None:
    """What its GPUs are busy with, in words. `may_spin` is whether a wait alone could explain their load."""
    own = gpus_of(process)
    if not waits_for_gpu and (own.shared or not own.certain):
        return None  # The load may be another process's.
    for gpu in readings(process):
        loaded = (gpu.load or 0) >= (IDLE_LOAD if waits_for_gpu else BUSY_LOAD)
        if loaded and (state_of(gpu) is GpuState.COMPUTING or not may_spin):
            return f"computing on GPU {gpu.index} ({figures(gpu)})"
    return None


def figures(gpu: Gpu) -> str:
    parts = [] if gpu.load is None else [f"{gpu.load}% load"]
    parts += [] if gpu.memory_load is None else [f"{gpu.memory_load}% memory traffic"]
    if gpu.power_w is not None:
        parts.append(f"{gpu.power_w:.0f}{f' of {gpu.power_limit_w:.0f}' if gpu.power_limit_w else ''} W")
    return ", ".join(parts) or "no readings"

"""Known-bad combinations, as data. Each row names its source."""

from dataclasses import dataclass

from unhang.model.report import Confidence

Version = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class NcclBug:
    since: Version = ()
    fixed: Version  # The first version without it.
    needs: str  # A condition of rules/machine/nccl.py.
    fixed_by_cuda: Version = ()  # The last bad version is good when compiled with this CUDA.
    last_bad: Version = ()
    confidence: Confidence
    effect: str
    source: str
    upgrade_to: str = ""
    variable: tuple[str, str] | None = None
    advice: str = ""  # What to do, with its cost.


NCCL_BUGS = (
    NcclBug(
        fixed=(2, 26, 3),
        last_bad=(2, 26, 2),
        fixed_by_cuda=(12, 8),
        needs="sm_120",
        confidence="likely",
        effect="is known to hang or fail with an illegal memory access on these GPUs (sm_120)",
        source="pytorch/pytorch#152780, NVIDIA/nccl#1637 and #2418",
        upgrade_to="2.26.5",
    ),
    NcclBug(
        since=(2, 24),
        fixed=(2, 26, 3),
        needs="no_numa",
        confidence="possible",
        effect="may fail to allocate host memory, because this container or VM refuses NUMA calls",
        source="NCCL user guide, troubleshooting of runtime issues",
        variable=("NCCL_CUMEM_HOST_ENABLE", "0"),
        advice="Keep NCCL's host buffers in /dev/shm, which must then be large enough; aborts become less "
        "reliable. Or start the container with --cap-add SYS_NICE.",
    ),
    NcclBug(
        since=(2, 27),
        fixed=(2, 29),
        needs="nvswitch_error",
        confidence="possible",
        effect="can hang when its NVLS memory cannot be set up on some ranks, and this fabric reports errors",
        source="NCCL user guide, NCCL_NVLS_ENABLE",
        variable=("NCCL_NVLS_ENABLE", "0"),
        advice="Do without reductions in the switch, which makes large all-reduces somewhat slower.",
    ),
    NcclBug(
        fixed=(2, 28),
        needs="unlimited_stack",
        confidence="possible",
        effect="can crash on multi-node NVLink under ulimit -s unlimited, which shrinks its threads' stacks",
        source="NCCL 2.27.6 release notes",
        advice="Run ulimit -s 8192 before the launch. Only very deep recursion would notice.",
    ),
)


@dataclass(frozen=True)
class BadDriver:
    """A driver that offers GeForce cards peer-to-peer copies that do not work."""

    since: Version
    fixed: Version
    capability: int
    confidence: Confidence
    source: str


BAD_DRIVERS = (
    BadDriver((520,), (525, 105), 89, "likely", "NVIDIA/nccl-tests#117"),
    BadDriver((545,), (546,), 89, "likely", "pytorch/pytorch#119638, Lightning-AI/pytorch-lightning#19425"),
    BadDriver((545,), (546,), 86, "possible", "pytorch/pytorch#119638"),
)

# The oldest driver for each CUDA, from NVIDIA's compatibility guide. From 11 on, minor versions share one.
LEAST_DRIVER: dict[Version, dict[str, str]] = {
    (10, 0): {"linux": "410.48", "win32": "411.31"},
    (10, 1): {"linux": "418.39", "win32": "418.96"},
    (10, 2): {"linux": "440.33", "win32": "441.22"},
    (11,): {"linux": "450.80.02", "win32": "452.39"},
    (12,): {"linux": "525", "win32": "527"},
    (13,): {"linux": "580", "win32": "580"},
}

# The first CUDA that can compile for each major architecture, and the first that no longer can.
CUDA_FOR: dict[int, tuple[Version, Version]] = {
    3: ((), (12,)),
    5: ((), (13,)),
    6: ((), (13,)),
    8: ((11,), (99,)),
    9: ((11, 8), (99,)),
    10: ((12, 8), (99,)),
    12: ((12, 8), (99,)),
}

# What each setting costs, from the NCCL user guide.
COSTS = {
    ("NCCL_P2P_DISABLE", "1"): "sends NCCL's traffic through host memory, and gives up NVLink",
    ("NCCL_P2P_LEVEL", "NVL"): "gives up direct copies over PCIe, and keeps NVLink",
    ("NCCL_SHM_DISABLE", "1"): "makes GPUs without direct copies talk through the network stack",
    ("NCCL_IB_DISABLE", "1"): "uses TCP in place of InfiniBand between nodes",
    ("NCCL_NVLS_ENABLE", "0"): "gives up reductions in the NVSwitch",
    ("NCCL_CUMEM_HOST_ENABLE", "0"): "needs room in /dev/shm, and makes aborts less reliable",
    ("NCCL_CUMEM_ENABLE", "0"): "uses the older allocator, which rules out registered buffers",
    ("NCCL_SOCKET_IFNAME", "lo"): "keeps NCCL to this one machine",
    ("GLOO_SOCKET_IFNAME", "lo"): "keeps Gloo to this one machine",
    ("CUDA_LAUNCH_BLOCKING", "1"): "makes every kernel launch wait, which is slow and can deadlock NCCL",
}

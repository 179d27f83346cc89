"""Evidence about how a job is laid out over machines."""

from msgspec import Struct


class SlurmStep(Struct, kw_only=True, omit_defaults=True):
    """What Slurm's variables say about the task that a supervisor runs in."""

    job: str
    step: str = ""  # Empty in a batch script or an allocation's shell: srun did not start it.
    restarts: int = 0
    task: int = 0
    tasks: int = 1  # In this step.
    job_nodes: int = 1
    job_tasks: int | None = None
    node_list: str = ""


class LaunchOptions(Struct, kw_only=True, omit_defaults=True):
    """What a command line and its variables say about the job that it will be part of."""

    program: str = ""  # The script's file name.
    address: str = ""  # Of the rendezvous.
    port: int | None = None
    run_id: str = ""
    nodes: int | None = None  # The fewest launchers that must meet.
    node_rank: int | None = None
    per_node: int | None = None


class Member(Struct, kw_only=True, omit_defaults=True):
    """One supervisor of a job. With one task for each rank, a host has several."""

    host: str
    root: int = 0  # With the host, it names the Node that this one watches.
    step: SlurmStep | None = None
    launch: LaunchOptions | None = None
    interfaces: dict[str, list[str]] = {}  # Addresses with prefix lengths, by name.
    versions: dict[str, str] = {}  # Of the driver and NCCL.
    ranks: str = ""  # Those that it has ever had, as ranks.pack writes them.
    world_size: int | None = None
    joined: bool = False
    silent_s: float | None = None  # For how long it has not answered the others.


class LinkTest(Struct, kw_only=True, omit_defaults=True):
    """One node's attempt to exchange data with another."""

    source: str
    target: str
    interface: str = ""  # The target's, as Gloo or NCCL would choose it.
    address: str = ""
    chosen_by: str = ""  # Such as "GLOO_SOCKET_IFNAME=eth1".
    outcome: str  # "ok", "no-connection", "stalled", "corrupt", "no-interface" or "absent".
    detail: str = ""
    megabytes_per_s: float | None = None
    works_over: str = ""  # Another interface of the target, where the chosen one failed.

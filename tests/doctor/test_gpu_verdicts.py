"""Live verdicts from written bundles, for states that need a real GPU's threads and a real sysfs."""

import pytest
from msgspec.structs import replace

from tests.doctor import machines as m
from tests.doctor.machines import causes
from unhang.collect.machine.hardware import read_hardware
from unhang.collect.machine.root import Root
from unhang.model.bundle import Bundle, decode, encode
from unhang.model.gpu import GPU_LOST, Gpu, GpuProcess, Nccl
from unhang.model.live import Agent, Collective, Frame, Group, Node, Process, Snapshot, Syscall, Thread, Watch
from unhang.model.machine import Machine
from unhang.rules.verdict import judge

STALLED = ("transport-stalled", "likely")
BACKWARD = [
    Frame(file="/venv/site-packages/torch/autograd/__init__.py", line=350, function="backward"),
    Frame(file="/home/u/train.py", line=40, function="main", source="loss.backward()"),
]


def rank(number, clock, size, seq, nccl, env):
    """Asleep in backward() while autograd's thread spins, with an all-reduce unfinished."""
    call = Collective(group="0", seq=seq, op="all_reduce", backend="nccl", finished=False, sizes=[[size]])
    agent = Agent(pid=100 + number, rank=number, world_size=2, joined=True, has_recorder=True, answered=1)
    agent.groups, agent.collectives = [Group(name="0", members="0-1", backend="nccl", issued=seq)], [call]
    asleep = Syscall(name="futex", untimed=True)
    threads = [
        Thread(tid=1, is_main=True, state="S", syscall=asleep, wakes=5, frames=BACKWARD),
        Thread(tid=2, name="pt_autograd_0", state="R", cpu_s=clock, wakes=9),
    ]
    process = Process(pid=agent.pid, parent=99, is_python=True, cpu_s=clock, threads=threads, agent=agent)
    process.env = env
    process.has_torch, process.has_cuda, process.nccl = True, True, Nccl(version=nccl, found_by="loaded")
    return process


@pytest.fixture
def verdict(tmp_path):
    def run(
        iommu="DMA",
        sizes=(8, 8),
        seq=3,
        nccls=("2.27.3",) * 2,
        env=None,
        pids=(100, 101),
        ahead=False,
        own=({"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}),
        **second,
    ):
        def snapshot(clock):
            gpus = [
                Gpu(index=n, address=f"0000:{10 + n:02x}:00.0", processes=[GpuProcess(pid=pids[n])], load=100)
                for n in range(2)
            ]
            for gpu in gpus:
                gpu.memory_load, gpu.memory_total, gpu.power_w, gpu.power_limit_w = 0, 24 << 30, 90, 450
            for name, value in second.items():
                setattr(gpus[1], name, value)
            ranks = [rank(n, clock, sizes[n], seq, nccls[n], own[n] | (env or {})) for n in range(2)]
            if ahead:
                call = ranks[1].agent.collectives[0]
                ranks[1].agent.collectives = [replace(call, finished=True), replace(call, seq=seq + 1)]
            return Snapshot(clock=clock, processes=[Process(pid=99), *ranks], gpus=gpus)

        node = Node(host="rig", before=snapshot(10.0), after=snapshot(12.0))
        hardware = read_hardware(Root(str(m.sysroot(tmp_path / "root", iommu=iommu))))
        watch = Watch(nodes=[node], watched_s=99, still_s=70, quiet_s=70)
        bundle = Bundle(command="run", watch=watch, machines=[Machine(host="rig", hardware=hardware)])
        return judge(decode(encode(bundle), "bundle"))

    return run


@pytest.mark.parametrize(
    ("state", "status", "first"),
    [
        ({}, "hung", ("p2p-broken", "likely")),
        ({"sizes": (8, 4)}, "hung", ("collective-mismatch", "proven")),  # The program, on the same machine.
        ({"iommu": "identity"}, "hung", STALLED),
        ({"seq": 90_000}, "hung", STALLED),  # The links have worked for long.
        ({"env": {"NCCL_P2P_DISABLE": "1"}}, "hung", STALLED),
        ({"iommu": None, "nccls": ("2.21.5", "2.27.3")}, "hung", ("nccl-library-mismatch", "likely")),
        ({"error": GPU_LOST, "load": None}, "hung", ("gpu-fault", "likely")),
        ({"memory_load": 40}, "busy", None),
        ({"memory_load": 40, "pids": (70_000, 70_001)}, "busy", None),  # In a container.
    ],
)
def test_a_hang_in_backward_is_the_machine_or_the_program(verdict, state, status, first):
    report = verdict(**state)
    assert report.status == status
    assert first is None or causes(report)[0] == first


def test_the_machines_fault_comes_with_its_repair_and_blames_no_rank(verdict):
    finding = verdict().findings[0]
    assert (finding.ranks, finding.location.line) == ([], 40)
    assert finding.details["variable"] == "NCCL_P2P_DISABLE"


def test_a_rank_that_finished_the_call_in_which_another_is_stuck_proves_no_mismatch(verdict):
    report = verdict(ahead=True)
    assert (report.status, [f.cause for f in report.findings if f.confident]) == ("inconclusive", [])


@pytest.mark.parametrize(("tasks", "gpus"), [("00", "0101"), ("01", "01")])
def test_slurm_places_ranks_on_gpus_only_where_each_is_a_task(verdict, tasks, gpus):
    report = verdict(pids=(70_000, 70_001), own=[{"SLURM_LOCALID": task} for task in tasks])
    assert "".join(row[1][0] for row in report.tables[0].rows) == gpus


def test_a_lost_gpu_names_its_rank(verdict):
    assert verdict(error=GPU_LOST, load=None).findings[0].ranks == [1]


def test_in_a_container_the_match_of_rank_to_gpu_is_marked_as_a_guess(verdict):
    rows = verdict(pids=(70_000, 70_001)).tables[0].rows
    assert [(row[0], row[1][:2]) for row in rows] == [("rank 0", "0?"), ("rank 1", "1?")]

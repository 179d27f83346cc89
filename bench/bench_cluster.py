"""The leader's cost of one verdict on a large job. This is a simulation: the evidence is synthetic.

Each node has a torchrun and 8 NCCL ranks with 4 loader workers each. A rank has 24 threads, 40 sockets,
a stack of 42 frames and 40 recorded collectives. All wait in an all_reduce, but for one rank that calls
broadcast. Each node's evidence is cut down as its supervisor would do, and written to a real folder.

What is timed, in a process of its own, is the real path of the leader: it reads every node's files,
joins them, runs the rules twice, and renders the report. Saving the bundle is timed apart.
The file operations are counted by running the real exchange for all nodes of a job that moves.

    python bench/bench_cluster.py [NODES...]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from unhang.cluster.exchange import Exchange
from unhang.cluster.folder import Folder
from unhang.cluster.gather import Gatherer
from unhang.cluster.messages import Answer, Heartbeat, home_key
from unhang.cluster.slurm import placement_of
from unhang.facts.trim import trim_for_sending
from unhang.model.bundle import Bundle, encode
from unhang.model.cluster import LaunchOptions, Member, SlurmStep
from unhang.model.dumps import DumpEntry, DumpGroup, RecorderDump
from unhang.model.live import (
    Agent,
    Frame,
    Group,
    Node,
    Process,
    Snapshot,
    Socket,
    Syscall,
    Thread,
    Watch,
)
from unhang.model.ranks import pack
from unhang.model.report import Location
from unhang.report.terminal import render
from unhang.rules.glance import glance
from unhang.rules.verdict import judge

PER_NODE = 8
LIB = "/opt/conda/envs/train/lib/python3.11/site-packages"
ASLEEP = Syscall(name="futex", untimed=True)


def stack(call, line):
    layers = [
        Frame(f"{LIB}/torch/nn/modules/module.py", 1784, "_call_impl"),
        Frame(f"{LIB}/torch/nn/modules/module.py", 1773, "_wrapped_call_impl"),
        Frame(f"{LIB}/transformers/models/llama/modeling_llama.py", 310, "forward"),
    ]
    return [
        Frame(f"{LIB}/torch/distributed/distributed_c10d.py", 2935, call, "work.wait()"),
        Frame(f"{LIB}/torch/distributed/c10d_logger.py", 81, "wrapper"),
        Frame("/home/me/project/layers.py", line, "forward", f"dist.{call}(hidden)"),
        *layers * 12,
        Frame("/home/me/project/train.py", 88, "step"),
        Frame("/home/me/project/train.py", 120, "main"),
        Frame("/home/me/project/train.py", 130, "<module>"),
    ]


def culprit(nodes):
    return nodes * PER_NODE * 2 // 3


def rank_processes(local, rank, nodes):
    pid, world = 100 + 10 * local, nodes * PER_NODE
    usual = stack("all_reduce", 40)
    call, frames = ("broadcast", stack("broadcast", 37)) if rank == culprit(nodes) else ("all_reduce", usual)
    done = DumpEntry(group="0", seq=0, op="all_reduce", sizes=((8, 4096),), dtypes=("Float",), stack=0)
    entries = [replace(done, seq=seq) for seq in range(1, 40)]
    dump = RecorderDump(
        name="",
        backend="nccl",
        groups=(DumpGroup(name="0", members=((0, world, 1),), issued=40),),
        entries=(*entries, replace(done, seq=40, op=call, finished=False, stack=1)),
        stacks=tuple(tuple(Location(f.file, f.line, f.function) for f in each) for each in (usual, frames)),
    )
    env = {"RANK": str(rank), "WORLD_SIZE": str(world), "MASTER_ADDR": "node0000", "MASTER_PORT": "29500"}
    env |= {
        "NCCL_IB_HCA": "mlx5",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
    }
    agent = Agent(
        pid,
        torch="2.8.0",
        rank=rank,
        world_size=world,
        joined=True,
        rendezvous="node0000:29500",
        env=env,
        counters={"batches": 39},
        groups=[Group("0", f"0-{world - 1}", "nccl", 40)],
        has_recorder=True,
        answered=1,
        dumps=[dump],
    )
    threads = [Thread(pid, "MainThread", True, state="S", syscall=ASLEEP, wakes=9, frames=frames)]
    threads += [Thread(pid * 100 + n, "pt_nccl_watchdg" if n < 3 else "python", state="S") for n in range(23)]
    sockets = [Socket(n, "ESTABLISHED", ("192.0.2.1", 40000 + n), ("192.0.2.2", 50000)) for n in range(40)]
    common = {"name": "python", "state": "S", "is_python": True, "has_torch": True, "env": env}
    yield Process(
        pid, 1, argv=["python", "train.py"], sockets=sockets, threads=threads, agent=agent, **common
    )
    idle = [Frame(f"{LIB}/torch/utils/data/_utils/worker.py", 310, "_worker_loop"), *usual[-3:]]
    for worker in range(pid + 1, pid + 5):
        main = Thread(worker, "MainThread", True, state="S", syscall=Syscall(name="poll"), frames=idle)
        yield Process(worker, pid, forked=True, threads=[main], **common)


def member(index, nodes):
    return Member(
        host=f"node{index:04}",
        root=1,
        step=SlurmStep(job="1", step="0", task=index, tasks=nodes, job_nodes=nodes),
        launch=LaunchOptions(program="train.py", address="node0000", port=29500, nodes=nodes),
        ranks=pack(range(index * PER_NODE, (index + 1) * PER_NODE)),
        world_size=nodes * PER_NODE,
        joined=True,
    )


def evidence(index, nodes):
    launcher = Process(1, name="pt_elastic", argv=["python", "torchrun"], state="S", is_python=True)
    ranks = [p for local in range(PER_NODE) for p in rank_processes(local, index * PER_NODE + local, nodes)]
    before, after = (Snapshot(clock, processes=[launcher, *ranks]) for clock in (10.0, 11.5))
    return trim_for_sending(Node(f"node{index:04}", root=1, before=before, after=after), nodes * PER_NODE)


def renumbered(node, index):
    """Cutting down is each node's own work, so it is done once for all that are alike."""
    processes = [
        replace(p, agent=replace(p.agent, rank=index * PER_NODE + p.agent.rank)) if p.agent else p
        for p in node.after.processes
    ]
    return replace(node, host=f"node{index:04}", after=replace(node.after, processes=processes))


def write_answers(shared, nodes):
    folder, usual = Folder(shared), evidence(0, nodes)
    for index in range(nodes):
        node = evidence(index, nodes) if index == culprit(nodes) // PER_NODE else renumbered(usual, index)
        who = member(index, nodes)
        bundle = Bundle(command="run", watch=Watch([node], still_s=6), members=[who])
        folder.write(f"job/step/{index}.evidence", Answer(round="r", bundle=bundle))
        folder.write(f"job/step/{index}.heartbeat", Heartbeat(member=who, answered="r"))


def lead(shared, nodes):
    began, cpu = time.perf_counter(), time.process_time()
    bundle = Gatherer(Folder(shared), "job/step").collect("r", 0, 0).bundle
    glance(bundle.watch)
    report = judge(bundle)
    lines = render(report, 100, False).count("\n")
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    began = time.perf_counter()
    size = len(encode(bundle))
    saving = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    top = report.findings[0]
    assert (top.cause, top.ranks) == ("collective-mismatch", [culprit(nodes)]), top
    print(
        f"{nodes:5} nodes: {seconds:5.2f} s ({cpu:.2f} s CPU, {cpu / nodes * 1e3:.2f} ms a node), "
        f"peak {peak:.0f} MB, {lines} lines; bundle {size / 1e6:.1f} MB, saved in {saving:.2f} s"
    )


class Counting(Folder):
    operations = 0

    def read(self, name, kind):
        self.operations += 1
        return super().read(name, kind)

    def write(self, name, value):
        self.operations += 1
        super().write(name, value)

    def names(self, folder=""):
        found = super().names(folder)
        self.operations += len(found)
        return found


def steady_state(shared, nodes, seconds=10):
    exchanges = [
        Exchange(Counting(shared), lambda m: home_key(m, {}, 1), who, placement_of(who))
        for who in (member(index, nodes) for index in range(nodes))
    ]
    due = [0.0] * nodes
    for exchange in exchanges:
        exchange.heartbeat = replace(exchange.heartbeat, state="moving")
    for now in range(4 + seconds):
        for index, exchange in enumerate(exchanges):
            if now == 4:
                exchange.store.operations = 0
            if now >= due[index]:
                exchange.step(now)
                due[index] = now + exchange.interval_s
    leader, *others = (exchange.store.operations / seconds for exchange in exchanges)
    print(
        f"{nodes:5} nodes: files read or written a second: leader {leader:g}, others at most {max(others):g}"
    )


def main(sizes):
    print("A simulation, on synthetic evidence, with 8 ranks a node.")
    for nodes in sizes:
        with tempfile.TemporaryDirectory() as shared:
            write_answers(Path(shared), nodes)
            subprocess.run([sys.executable, __file__, "--lead", shared, str(nodes)], check=True)
    for nodes in (2, sizes[-1]):
        with tempfile.TemporaryDirectory() as shared:
            steady_state(Path(shared), nodes)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--lead"]:
        lead(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main([int(size) for size in sys.argv[1:]] or [512, 1024, 2048])

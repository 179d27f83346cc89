"""One state of an NCCL job, as each kind of evidence shows it. The shapes were taken from the rig."""

import time
from typing import NamedTuple

import msgspec

from tests.support.dumps import C10D, FRAMES, SCRIPT, START_S, TIMEOUT_S, Job, description
from unhang.model import ranks as rank_sets
from unhang.model.bundle import Bundle
from unhang.model.dumps import RecorderDump
from unhang.model.gpu import Gpu, GpuProcess, Nccl
from unhang.model.live import Agent, Error, Frame, Group, Node, Process, Snapshot, Syscall, Thread, Watch
from unhang.model.recorder import cut_down
from unhang.model.texts import Text

LAUNCHER_PID = 4000
INTERVAL_S = 2.0  # Between the two snapshots.
# Load, memory load and watts.
GPU_READINGS = {"idle": (0, 0, 60.0), "spinning": (100, 0, 90.0), "computing": (100, 40, 350.0)}
OP_TYPES = {
    "all_reduce": "ALLREDUCE",
    "all_reduce_barrier": "ALLREDUCE",
    "all_to_all": "ALLTOALL_BASE",
    "_all_gather_base": "_ALLGATHER_BASE",
}
# Functions of torch in which the host can stand: their frames, and the text of the innermost.
INSIDE = {
    "barrier": (FRAMES["barrier"], "work = group.barrier(opts=opts)"),
    "all_reduce": (FRAMES["all_reduce"], "work = group.allreduce([tensor], opts)"),
    "recv": (FRAMES["recv"], "return group.recv([tensor], group_src, tag)"),
    "synchronize": (
        [("synchronize", C10D.replace("distributed/distributed_c10d", "cuda/__init__"), 1180)],
        "return torch._C._cuda_synchronize()",
    ),
    "destroy_process_group": ([("destroy_process_group", C10D, 3020)], "pg_to_shutdown.shutdown()"),
}


class Place(NamedTuple):
    """Where a rank's main thread is.

    It "spins" in the driver, "sleeps", works in "python" or in one long "native" call, "raised" an
    exception and exited, or was "killed".
    """

    doing: str
    line: int
    source: str
    inside: str = ""  # A key of INSIDE.
    loop: tuple[int, int] | None = None  # The lines of a `for` around it, which has no break or continue.


SYNC = Place("spins", 50, "print(loss.item())")
SLEEP = Place("sleeps", 8, "time.sleep(3600)")
WORK = Place("python", 60, "score += evaluate(sample)")


class State(Job):
    """The calls of a job, and what each host and GPU does.

    Unless told otherwise, a rank with an open call waits for its spinning GPU, and any other sleeps.
    """

    def __init__(self, size, *groups, timing=False):
        super().__init__(size, *groups, timing=timing)
        self.places = {}
        self.gpus = {}
        self.still_s = 90.0
        self.printed = []  # The script's own lines, at the start of its log.
        self._packed = {}

    def host(self, ranks, place):
        self.places |= dict.fromkeys(ranks, place)
        return self

    def gpu(self, ranks, activity):
        self.gpus |= dict.fromkeys(ranks, activity)
        return self

    def print(self, line):
        self.printed.append(f"{line}\n")
        return self

    def place_of(self, rank):
        return self.places.get(rank) or (SYNC if self.open_work(rank) else SLEEP)

    def gpu_of(self, rank):
        return self.gpus.get(rank) or ("spinning" if self.open_work(rank) else "idle")

    def is_dead(self, rank):
        return self.place_of(rank).doing in ("raised", "killed")

    def dump_of(self, rank, history=False):
        """Packed and unpacked as the loader does it, which turns lists into tuples."""
        key = rank, history, len(self.entries[rank])
        if key not in self._packed:
            self._packed[key] = msgspec.msgpack.encode(cut_down(self.raw(rank), history=history))
        return msgspec.msgpack.decode(self._packed[key], type=RecorderDump)

    def open_work(self, rank):
        """The entries that the watchdog still follows. It does not follow the members of a batch."""
        return [
            entry
            for entry in self.entries[rank]
            if entry["state"] != "completed"
            and not (entry["is_p2p"] and entry["frames"][1]["name"] == "batch_isend_irecv")
        ]


def dumps(state, without=()):
    """Flight-recorder dumps. A dead rank writes none."""
    found = []
    for rank in _writers(state, without):
        dump = state.dump_of(rank)
        dump.name, dump.rank = f"dumps/trace_{rank}", rank
        found.append(dump)
    return Bundle(command="explain", dumps=found)


def watchdog(state, without=()):
    """The log up to the abort. Each group's watchdog reports its oldest open call, and then stops."""
    timed_out = [rank for rank in state.entries if state.open_work(rank)]
    lines = list(state.printed)
    for rank in _writers(state, without):
        oldest = {entry["pg_id"]: entry for entry in reversed(state.open_work(rank))}
        for entry in reversed(oldest.values()):
            lines += _timeout_lines(state, rank, entry)
    for rank in _writers(state, without) if timed_out else ():
        lines += _dump_signal_lines(state, rank, rank if rank in timed_out else timed_out[0])
    return Bundle(command="explain", texts=[Text(name="train.log", text="".join(lines))])


def stacks(state, without=()):
    """What `py-spy dump` prints, in one file for each rank."""
    texts = []
    for rank in _writers(state, without):
        place, pid = state.place_of(rank), _pid(rank)
        lines = [
            f"Process {pid}: /env/bin/python3 -u train.py",
            "Python v3.11.7 (/usr/bin/python3.11)",
            "",
            f'Thread {pid} ({"idle" if place.doing == "sleeps" else "active"}): "MainThread"',
        ]
        for frame in _frames(place):
            file = frame.file.rpartition("site-packages/")[2].replace(SCRIPT, "train.py")
            lines.append(f"    {frame.function} ({file}:{frame.line})")
        texts.append(Text(name=f"stacks/rank{rank}.txt", text="\n".join(lines) + "\n"))
    return Bundle(command="explain", texts=texts)


def live(state, without=(), nvml=True, recorder=True):
    """What `unhang run` saves. Nodes hold up to eight ranks; those `without` are on nodes that are silent.

    quiet_s equals still_s, so that the clocks give away nothing that the snapshots do not show.
    """
    shown = [rank for rank in state.entries if rank not in without]
    nodes = [
        _node(state, f"node{first // 8}", shown[first : first + 8], nvml, recorder)
        for first in range(0, len(shown), 8)
    ]
    watch = Watch(
        nodes=nodes,
        complete=not without,
        watched_s=state.still_s + 100,
        still_s=state.still_s,
        quiet_s=state.still_s,
    )
    return Bundle(command="run", argv=["python", "launch.py"], watch=watch)


def _writers(state, without):
    return [rank for rank in state.entries if rank not in without and not state.is_dead(rank)]


def _pid(rank):
    return LAUNCHER_PID + 100 * (rank + 1)


def _frames(place, lines_on=0):
    inner, source = INSIDE.get(place.inside, ([], ""))
    frames = [Frame(file=file, line=line, function=name) for name, file, line in inner]
    if frames:
        frames[0].source = source
    own = Frame(file=SCRIPT, line=place.line, function="main", source=place.source)
    if place.loop:
        own.loop_lines, own.loop_depth, own.loop_is_plain = place.loop, 1, True
    if place.doing == "python":
        frames.append(Frame(file=SCRIPT, line=300 + lines_on, function="evaluate", source="hits += match(a)"))
    return [*frames, own, Frame(file=SCRIPT, line=400, function="<module>", source="main()")]


def _log_line(rank, at_s, source_line, text):
    clock = time.strftime("%m%d %H:%M:%S", time.gmtime(at_s))
    return f"[rank{rank}]:[E{clock}.{int(at_s % 1 * 1e9):09} ProcessGroupNCCL.cpp:{source_line}] {text}\n"


def _op_type(entry):
    op = entry["profiling_name"].removeprefix("nccl:").split()[0]
    return OP_TYPES.get(op, op.upper())


def _timeout_lines(state, rank, entry):
    group = int(entry["process_group"][0])
    who = (
        f"PG GUID {group}{'' if group else f'({description(group)})'} Rank {state.groups[group].index(rank)}"
    )
    op_type = _op_type(entry)
    begun = [
        e for e in state.entries[rank] if e["pg_id"] == entry["pg_id"] and e["time_discovered_started_ns"]
    ]
    # Unlike its entry in the recorder, a batch's work has the number of a transfer.
    seq = entry["p2p_seq_id" if entry["is_p2p"] or op_type == "COALESCED" else "collective_seq_id"]
    numel_in, numel_out = (sum(size for (size,) in entry[key]) for key in ("input_sizes", "output_sizes"))
    enqueued, started, completed = state.status[rank][str(entry["pg_id"])].values()
    last_type = _op_type(begun[-1]) if begun else ""
    at_s = entry["time_created_ns"] / 1e9 + TIMEOUT_S + 0.032
    caught = (
        f"[{who}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op_type}, "
        f"NumelIn={numel_in}, NumelOut={numel_out}, Timeout(ms)={TIMEOUT_S * 1000}) "
        f"ran for {TIMEOUT_S * 1000 + 32} milliseconds before timing out."
    )
    status = (
        f"[PG ID {entry['pg_id']} {who}]  failure detected by watchdog at work sequence id: {seq} PG status: "
        f"last enqueued work: {enqueued}, last started work: {started} ({last_type}), "
        f"last completed work: {completed}"
    )
    stack = "".join(
        f"#{depth} {frame['name']} from {frame['filename']}:{frame['line']}\n"
        for depth, frame in enumerate(entry["frames"])
    )
    return [
        _log_line(rank, at_s, 741, caught),
        _log_line(rank, at_s, 2390, status),
        _log_line(rank, at_s, 785, f"Stack trace of the failed collective: \n{stack}"),
    ]


def _dump_signal_lines(state, rank, sender):
    """Every living rank hears of a timeout through the store, also one that has no call open."""
    who = f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}]"
    enqueued, _, completed = state.status[rank]["0"].values()
    at_s = state.now + TIMEOUT_S + 1
    observed = f"{who} Observed flight recorder dump signal from another rank via TCPStore."
    received = (
        f"{who} Received a dump signal due to a collective timeout from "
        f"{'this local rank' if sender == rank else f' rank {sender}'} and we will try our best to dump the "
        f"debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is "
        "most likely caused by incorrect usages of collectives, e.g., wrong sizes used across ranks, the "
        "order of collectives is not same for all ranks or the scheduled collective, for some reason, didn't "
        "run. Additionally, this can be caused by GIL deadlock or other reasons such as network errors or "
        "bugs in the communications library (e.g. NCCL), etc. "
    )
    lines = [_log_line(rank, at_s, 1917, observed), _log_line(rank, at_s, 1982, received)]
    return lines[sender == rank :]


def _node(state, host, ranks, nvml, recorder):
    wall = state.now + state.still_s
    agents = {rank: _agent(state, rank, ranks.index(rank), wall, recorder) for rank in ranks}
    dead = [rank for rank in ranks if state.is_dead(rank)]
    exits = {_pid(rank): -9 if state.place_of(rank).doing == "killed" else 1 for rank in dead}
    before, after = (
        Snapshot(
            clock=1000 + look * INTERVAL_S,
            wall=wall + (look - 1) * INTERVAL_S,
            processes=[
                _launcher(exits, wall),
                *(_process(state.place_of(r), agents[r], look) for r in ranks if r not in dead),
            ],
            gpus=[_gpu(state, rank, index) for index, rank in enumerate(ranks)] if nvml else [],
        )
        for look in (0, 1)
    )
    return Node(host=host, root=LAUNCHER_PID, before=before, after=after, departed=[agents[r] for r in dead])


def _agent(state, rank, local_rank, wall, recorder):
    rows = state.status[rank].values()
    agent = Agent(
        pid=_pid(rank),
        parent=LAUNCHER_PID,
        started=START_S - 10,
        written=wall,
        moved=state.entries[rank][-1]["time_created_ns"] / 1e9,
        python="3.11.7",
        torch="2.14.1+cu130",
        thread_tid=_pid(rank) + 1,
        rank=rank,
        world_size=len(state.entries),
        joined=True,
        rendezvous="127.0.0.1:29500",
        env={"RANK": str(rank), "LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(len(state.entries))},
        counters={"backward": 0, "forward": 0, "batches": 0, "epochs": 0},
        uses=["cuda"],
        groups=[
            Group(
                name=str(group),
                members=rank_sets.pack(state.groups[group]),
                backend="nccl",
                issued=state.counts[rank, group, "collective"],
            )
            for group in state.pg_ids[rank]
        ],
    )
    if recorder:  # pg_status is part of the recorder.
        counters = [(row["last_enqueued_collective"], row["last_completed_collective"]) for row in rows]
        agent.nccl_progress = sum(enqueued + max(completed, 0) for enqueued, completed in counters)
        agent.nccl_open = any(enqueued != completed for enqueued, completed in counters)
    place = state.place_of(rank)
    if state.is_dead(rank):
        agent.written = state.now
        if place.doing == "raised":
            agent.error = Error(type="ValueError", message="bad sample", frames=_frames(place), at=state.now)
            agent.exiting = True
    elif recorder:
        agent.has_recorder, agent.recorders = True, ["nccl"]
        agent.dumps = [state.dump_of(rank, history=True)]
    else:
        agent.recorder_is_off = True
    return agent


def _sleeper(tid, name, syscall="sleep", **more):
    wchan = {"sleep": "hrtimer_nanosleep", "wait": "do_wait"}[syscall]
    return Thread(tid=tid, name=name, state="S", wchan=wchan, syscall=Syscall(name=syscall), **more)


def _launcher(exits, wall):
    """One that leaves the other ranks running when one dies, as bare multiprocessing and srun do."""
    frames = [Frame(file="/home/me/launch.py", line=12, function="<module>", source="child.wait()")]
    return Process(
        pid=LAUNCHER_PID,
        parent=1,
        created=START_S - 11,
        name="python3",
        argv=["python", "launch.py"],
        state="S",
        is_python=True,
        threads=[_sleeper(LAUNCHER_PID, "MainThread", "wait", is_main=True, wakes=9, frames=frames)],
        agent=Agent(pid=LAUNCHER_PID, parent=1, started=START_S - 11, written=wall, child_exits=exits),
    )


def _process(place, agent, look):
    pid, runs = agent.pid, place.doing != "sleeps"
    cpu_s = 20 + runs * look * INTERVAL_S
    common = {"is_main": True, "daemon": False, "cpu_s": cpu_s, "wakes": 50, "frames": _frames(place, look)}
    if runs:
        spins = place.doing == "spins"
        main = Thread(tid=pid, name="MainThread", state="R", spins=spins, **common)
    else:
        main = _sleeper(pid, "MainThread", **common)
    return Process(
        pid=pid,
        parent=LAUNCHER_PID,
        created=agent.started,
        name="python3",
        argv=["/env/bin/python3", "-u", "train.py"],
        state=main.state,
        is_python=True,
        cpu_s=cpu_s,
        env=agent.env,
        has_torch=True,
        has_cuda=True,
        nccl=Nccl(version="2.30.7", cuda="13.3", found_by="loaded"),
        threads=[main, _sleeper(pid + 2, "pt_nccl_watchdg", wakes=500 + 20 * look)],
        agent=agent,
    )


def _gpu(state, rank, index):
    load, memory_load, power_w = GPU_READINGS[state.gpu_of(rank)]
    processes = [] if state.is_dead(rank) else [GpuProcess(pid=_pid(rank), memory=400 << 20)]
    return Gpu(
        address=f"0000:{16 + index:02x}:00.0",
        name="NVIDIA A100-SXM4-80GB",
        uuid=f"GPU-{rank:08x}-0000-0000-0000-000000000000",
        index=index,
        capability=80,
        load=load,
        memory_load=memory_load,
        power_w=power_w,
        power_limit_w=400.0,
        memory_used=len(processes) * (400 << 20),
        memory_total=80 << 30,
        processes=processes,
    )

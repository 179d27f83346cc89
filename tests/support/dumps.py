"""NCCL dumps as torch 2.14 writes them. The GPUs are the fake: tests say which calls they finished."""

import json
import pickle
from collections import Counter
from functools import cache

from unhang.collect.dumps import read_dump
from unhang.model.bundle import Bundle, decode, encode
from unhang.rules import verdict

START_S = 1_700_000_000
TIMEOUT_S = 600
SCRIPT = "/home/me/train.py"
TORCH = "/env/lib/python3.11/site-packages/torch/"
C10D = TORCH + "distributed/distributed_c10d.py"
WRAPPER = ("wrapper", TORCH + "distributed/c10d_logger.py", 83)
RECORDED_AS = {
    "all_gather_single": "_all_gather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "all_to_all",
    "barrier": "all_reduce_barrier",
}
# torch's frames above the user's, innermost first.
FRAMES = {
    "all_reduce": [("all_reduce", C10D, 3906), WRAPPER],
    "broadcast": [("broadcast", C10D, 3781), WRAPPER],
    "all_gather_single": [("all_gather_single", C10D, 5161), WRAPPER],
    "reduce_scatter_single": [("reduce_scatter_single", C10D, 5916), WRAPPER],
    "all_to_all_single": [("all_to_all_single", C10D, 6122), WRAPPER],
    "barrier": [("barrier", C10D, 6364), WRAPPER],
    "send": [("isend", C10D, 3286), ("send", C10D, 3385), WRAPPER],
    "recv": [("irecv", C10D, 3343), ("recv", C10D, 3430), WRAPPER],
    "isend": [("isend", C10D, 3286)],
    "irecv": [("irecv", C10D, 3343)],
    "batched send": [("isend", C10D, 3286), ("batch_isend_irecv", C10D, 3689)],
    "batched recv": [("irecv", C10D, 3343), ("batch_isend_irecv", C10D, 3689)],
    "coalesced": [
        ("_coalescing_manager", C10D, 3562),
        ("__exit__", "/usr/lib/python3.11/contextlib.py", 144),
        ("batch_isend_irecv", C10D, 3687),
    ],
    "backward": [("_engine_run_backward", TORCH + "autograd/graph.py", 865)],
}


class Job:
    """Groups are named "0" (everyone), "1", "2"... in the order given. Each has finished one all_reduce.

    A call's state is "completed", "scheduled", "started" (known only with `timing`, which stands for
    TORCH_NCCL_ENABLE_TIMING), or "connecting": NCCL has not returned, and the entry looks completed.
    """

    def __init__(self, size, *groups, start_s=START_S, timing=False):
        self.timing = timing
        self.groups = [list(range(size)), *groups]
        self.entries = {rank: [] for rank in range(size)}
        self.status = {rank: {} for rank in range(size)}
        self.counts = Counter()
        self.now = start_s
        # Each process numbers only the groups that it belongs to.
        self.pg_ids = {rank: {} for rank in range(size)}
        for group, members in enumerate(self.groups):
            for rank in members:
                self.pg_ids[rank][group] = len(self.pg_ids[rank])
            self.call(members, group=group, line=5)

    def call(self, ranks, op="all_reduce", group=0, size=4, state="completed", line=10, peer=None, **more):
        self.now += 0.01
        for rank in ranks:
            if peer is None:
                self._collective(rank, op, group, size, state, line, **more)
            else:
                self._transfer(rank, op, group, size, state, line, peer, **more)
        return self

    def wait(self, ranks, op="all_reduce", **options):
        return self.call(ranks, op, state="scheduled", **options)

    def batch(self, rank, calls, group=0, state="completed", size=4, line=10):
        """batch_isend_irecv. Its members stay "scheduled" for ever, and a closing entry holds the state.

        That entry is not marked as p2p, and has the number of the group's previous collective.
        """
        self.counts[rank, group, "p2p"] += 1
        for op, peer in calls:
            name = self._transfer_name(rank, op, group, peer)
            self._record(rank, group, name, frames(f"batched {op}", line), "scheduled", size, size, p2p=True)
        self._record(rank, group, "coalesced", frames("coalesced", line), state, None, None)
        self._enqueue(rank, group, "p2p", state)
        return self

    def _collective(self, rank, op, group, size, state, line, ddp=False, dtype="Float"):
        whole = size * len(self.groups[group])
        sizes = {
            "all_gather_single": (size, whole),
            "reduce_scatter_single": (whole, size),
            "all_to_all_single": (whole, whole),
            "barrier": (1, 1),
        }.get(op, (size, size))
        self.counts[rank, group, "collective"] += 1
        stack = frames("backward" if ddp else op, line)
        self._record(rank, group, RECORDED_AS.get(op, op), stack, state, *sizes, dtype=dtype)
        self._enqueue(rank, group, "collective", state)

    def _transfer(self, rank, op, group, size, state, line, peer, dtype="Float"):
        self.counts[rank, group, "p2p"] += 1
        name = self._transfer_name(rank, op.removeprefix("i"), group, peer)
        self._record(rank, group, name, frames(op, line), state, size, size, dtype=dtype, p2p=True)
        self._enqueue(rank, group, "p2p", state)

    def _transfer_name(self, rank, op, group, peer):
        members = self.groups[group]
        return f"{op} {members.index(rank)}{'->' if op == 'send' else '<-'}{members.index(peer)}"

    def _record(self, rank, group, name, stack, state, inputs, outputs, dtype="Float", p2p=False):
        self.counts[rank, group, "op"] += name != "coalesced"
        created = int(self.now * 1e9)
        looks_done = state in ("completed", "connecting")
        self.entries[rank].append(
            {
                "frames": stack,
                "record_id": len(self.entries[rank]),
                "pg_id": self.pg_ids[rank][group],
                "process_group": (str(group), description(group)),
                "thread_name": "python3",
                "thread_id": "140059774929856",
                "collective_seq_id": self.counts[rank, group, "collective"],
                "p2p_seq_id": self.counts[rank, group, "p2p"],
                "op_id": self.counts[rank, group, "op"],
                "profiling_name": f"nccl:{name}",
                "time_created_ns": created,
                "input_sizes": [[inputs]] if inputs else [],
                "input_dtypes": [dtype] if inputs else [],
                "output_sizes": [[outputs]] if outputs else [],
                "output_dtypes": [dtype] if outputs else [],
                "state": "completed" if looks_done else state,
                "time_discovered_started_ns": created + 10**6 if self._shows_start(state) else None,
                "time_discovered_completed_ns": created + 10**6 if looks_done else None,
                "retired": state == "completed",
                "timeout_ms": TIMEOUT_S * 1000,
                "is_p2p": p2p,
            }
        )

    def _enqueue(self, rank, group, counter, state):
        """pg_status has one set of numbers, which collectives and transfers overwrite with their own."""
        if state == "connecting":
            return
        fresh = {f"last_{stage}_collective": -1 for stage in ("enqueued", "started", "completed")}
        status = self.status[rank].setdefault(str(self.pg_ids[rank][group]), fresh)
        status["last_enqueued_collective"] = self.counts[rank, group, counter]
        if self._shows_start(state):
            status["last_started_collective"] = self.counts[rank, group, counter]
        if state == "completed":
            status["last_completed_collective"] = self.counts[rank, group, counter]

    def _shows_start(self, state):
        return state == "started" or (self.timing and state == "completed")

    def raw(self, rank, only_active=False):
        return {
            "version": "2.10",
            "pg_config": {
                str(group): {"name": str(group), "desc": description(group), "ranks": str(self.groups[group])}
                for group in self.pg_ids[rank]
            },
            "comm_lib_version": "2.30.7",
            "pg_status": {pg_id: dict(status) for pg_id, status in self.status[rank].items()},
            "entries": [e for e in self.entries[rank] if not only_active or e["state"] != "completed"],
        }

    def files(self, form="pickle", without=(), folder="dumps"):
        ranks = [rank for rank in self.entries if rank not in without]
        if form == "json":
            return {f"{folder}/trace_{rank}.json": as_json(self.raw(rank)) for rank in ranks}
        return {f"{folder}/trace_{r}": pickle.dumps(self.raw(r, form == "only-active"), 2) for r in ranks}


def description(group):
    return "undefined" if group else "default_pg"


@cache
def frames(op, line):
    stack = [*FRAMES.get(op, [(op, C10D, 3000), WRAPPER]), ("main", SCRIPT, line)]
    return [{"name": name, "filename": file, "line": number} for name, file, number in stack]


def as_json(raw):
    raw["entries"] = [{k: v for k, v in entry.items() if k != "frames"} for entry in raw["entries"]]
    raw["pg_status"] = {k: {name: str(n) for name, n in row.items()} for k, row in raw["pg_status"].items()}
    return json.dumps(raw, sort_keys=True).encode()


def judge(bundle):
    """The report. The verdict turns a rule's exception into a note, which must not pass for an answer."""
    report = verdict.judge(bundle)
    failures = [item for item in report.unavailable if "please report" in item.reason]
    assert not failures, failures
    return report


def explain(files):
    """The report, which must be the same in any order of files, and from a saved bundle."""
    dumps = [read_dump(name, data) for name, data in files.items()]
    bundle = Bundle(command="explain", dumps=dumps)
    report = judge(bundle)
    assert judge(decode(encode(Bundle(command="explain", dumps=dumps[::-1])), "bundle")) == report
    return report


def sure(report):
    return [(finding.cause, finding.ranks) for finding in report.findings if finding.confident]

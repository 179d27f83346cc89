"""NCCL dumps as torch writes them. The GPUs are the fake: tests say which calls they finished."""

import json
import pickle

from unhang.collect.dumps import read_dump
from unhang.model.bundle import Bundle, decode, encode
from unhang.rules import recorder, verdict

START_S = 1_700_000_000
TIMEOUT_S = 600
TORCH = "/env/lib/python3.11/site-packages/torch/"


class Job:
    """Groups are named "0" (everyone), "1", "2"... in the order given."""

    def __init__(self, size, *groups, start_s=START_S):
        self.groups = [list(range(size)), *groups]
        self.entries = {rank: [] for rank in range(size)}
        self.counts = {}
        self.status = {rank: {} for rank in range(size)}
        self.now = start_s
        for group in range(len(self.groups)):
            self.call(self.groups[group], group=group)

    def call(self, ranks, op="all_reduce", group=0, size=4, state="completed", line=10, peer=None, **more):
        self.now += 0.01
        for rank in ranks:
            self._add(rank, op, group, size, state, line, peer, **more)
        return self

    def wait(self, ranks, op="all_reduce", **options):
        return self.call(ranks, op, state="scheduled", **options)

    def batch(self, rank, calls, group=0, state="completed"):
        """batch_isend_irecv: its members stay "scheduled" for ever, and a last entry holds the state."""
        for index, (op, peer) in enumerate(calls):
            self._add(rank, op, group, 4, "scheduled", 10, peer, bump=index == 0)
        self._add(rank, "coalesced", group, None, state, 10, None, bump=False)
        return self

    def _add(self, rank, op, group, size, state, line, peer, bump=True, ddp=False, dtype="Float"):
        members = self.groups[group]
        p2p = op in ("send", "recv", "coalesced")
        counts = self.counts.setdefault((rank, group), [0, 0])
        counts[p2p] += bump
        # Each process numbers only the groups that it belongs to.
        pg_id = sum(rank in earlier for earlier in self.groups[:group])
        status = self.status[rank].setdefault(str(pg_id), [0, -1])
        status[0] = counts[p2p]
        if state == "completed":
            status[1] = counts[p2p]
        if peer is not None:
            op += f" {members.index(rank)}{'->' if op == 'send' else '<-'}{members.index(peer)}"
        inner = "autograd/graph.py" if ddp else "distributed/distributed_c10d.py"
        self.entries[rank].append(
            {
                "frames": [
                    {"name": "call", "filename": TORCH + inner, "line": 3000},
                    {"name": "main", "filename": "/home/me/train.py", "line": line},
                ],
                "record_id": len(self.entries[rank]),
                "pg_id": pg_id,
                "process_group": (str(group), "undefined" if group else "default_pg"),
                "collective_seq_id": counts[0],
                "p2p_seq_id": counts[1],
                "profiling_name": f"nccl:{op}",
                "time_created_ns": int(self.now * 1e9),
                "input_sizes": [[size]] if size else [],
                "input_dtypes": [dtype] if size else [],
                "state": state,
                "retired": state == "completed",
                "timeout_ms": TIMEOUT_S * 1000,
                "is_p2p": p2p,
            }
        )

    def raw(self, rank, only_active=False):
        return {
            "version": "2.10",
            "pg_config": {
                str(name): {
                    "name": str(name),
                    "desc": "undefined" if name else "default_pg",
                    "ranks": str(ranks),
                }
                for name, ranks in enumerate(self.groups)
                if rank in ranks
            },
            "comm_lib_version": "2.27.5",
            "pg_status": {
                pg_id: {"last_enqueued_collective": issued, "last_completed_collective": done}
                for pg_id, (issued, done) in self.status[rank].items()
            },
            "entries": [e for e in self.entries[rank] if not only_active or e["state"] != "completed"],
        }

    def files(self, form="pickle", without=(), folder="dumps"):
        ranks = [rank for rank in self.entries if rank not in without]
        if form == "json":
            return {f"{folder}/trace_{rank}.json": as_json(self.raw(rank)) for rank in ranks}
        return {f"{folder}/trace_{r}": pickle.dumps(self.raw(r, form == "only-active"), 2) for r in ranks}


def as_json(raw):
    raw["entries"] = [{k: v for k, v in entry.items() if k != "frames"} for entry in raw["entries"]]
    raw["pg_status"] = {k: {name: str(n) for name, n in row.items()} for k, row in raw["pg_status"].items()}
    return json.dumps(raw, sort_keys=True).encode()


def explain(files):
    """The report, which must be the same in any order of files, and from a saved bundle."""
    dumps = [read_dump(name, data) for name, data in files.items()]
    bundle = Bundle(command="explain", dumps=dumps)
    recorder.judge(bundle)  # The verdict would hide an exception.
    report = verdict.judge(bundle)
    assert verdict.judge(decode(encode(Bundle(command="explain", dumps=dumps[::-1])), "bundle")) == report
    return report


def sure(report):
    return [(finding.cause, finding.ranks) for finding in report.findings if finding.confident]

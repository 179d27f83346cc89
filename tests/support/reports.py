"""Made-up reports, of sizes and with texts that no test could get from a real job."""

import msgspec

from unhang.model.report import (
    CollectiveRow,
    Evidence,
    Finding,
    Fix,
    Location,
    ProcessRow,
    Repair,
    Report,
    Table,
    Unavailable,
)

SCRIPT = "/home/alice/proj/train.py"
TORCH = "/home/alice/venv/lib/python3.11/site-packages/torch"
OUTER = [Location(SCRIPT, 60, "<module>")]


def _torch(*functions):
    return [Location(f"{TORCH}/distributed/distributed_c10d.py", 100 + len(name), name) for name in functions]


def mismatch(world=2, culprit=1):
    """One rank is in all_reduce, and the rest are in broadcast."""
    rows = []
    for rank in range(world):
        odd = rank == culprit
        call = "all_reduce" if odd else "broadcast"
        own = Location(SCRIPT, 19, "log_loss") if odd else Location(SCRIPT, 33, "step")
        rows.append(
            ProcessRow(
                rank=rank,
                host=f"gpunode{rank // 8:03}",
                pid=1000 + rank % 8,
                location=own,
                source=f"dist.{call}(loss)",
                doing=f"in {call} #7" if odd else f"waiting for rank {culprit}",
                culprit=odd,
                waits_for_ranks=("0" if world == 2 else f"0-{culprit - 1}") if odd else str(culprit),
                stack=[*_torch("wait", call, "wrapper", "inner"), own, Location(SCRIPT, 48, "main"), *OUTER],
                collectives=[
                    *(CollectiveRow("0", seq, "all_reduce(float32[1024])", True) for seq in (4, 5, 6)),
                    CollectiveRow("0", 7, f"{call}(float32[4])", False),
                ],
            )
        )
    finding = Finding(
        cause="collective-mismatch",
        confidence="proven",
        ranks=[culprit],
        location=rows[culprit].location,
        summary=f"Rank {culprit} calls all_reduce where the others call broadcast.",
        evidence=[
            Evidence("flight recorder", "Call #7 of group 0 differs, and every rank is blocked in it.")
        ],
        fixes=[Fix("Make every rank call the same collectives.", ["python", "my train.py"], {"DEBUG": "1"})],
    )
    return Report(
        status="hung",
        stalled_s=6.2,
        summary=finding.summary,
        findings=[finding],
        processes=rows,
        environment={"torch": "2.7.1+cu128", "cudnn": "9.1.0.70", "gpus": "8 x NVIDIA H100"},
        tables=[topology(min(world, 8))],
        bundle="/home/alice/.local/state/unhang/bundles/1.unhang",
    )


def topology(count):
    names = [f"GPU{n}" for n in range(count)]
    links = [
        ["X" if a == b else "NV18" if a // 4 == b // 4 else "SYS" for b in range(count)] for a in range(count)
    ]
    return Table(
        "topology", "GPU topology", ["", *names], [[n, *row] for n, row in zip(names, links, strict=True)]
    )


def ring(world):
    """Every rank waits for the next, so no two do the same thing."""
    report = mismatch(world)
    for row in report.processes:
        peer = (row.rank + 1) % world
        row.culprit, row.doing, row.waits_for_ranks = False, f"waiting for rank {peer}", str(peer)
        row.location, row.stack = OUTER[0], OUTER
    return report


def scattered(world):
    """Every rank is at a line of its own, and has a group of its own."""
    report = mismatch(world, world - 3)
    for row in report.processes:
        row.location = Location(SCRIPT, 100 + row.rank, "step")
        row.stack = [row.location, *OUTER]
        row.collectives = [CollectiveRow(name, row.rank, "barrier", False) for name in ("0", f"g{row.rank}")]
    return report


def full():
    """Something in every field, and more than a screen takes."""
    report = mismatch(4)
    top = report.findings[0]
    top.evidence += [Evidence("log", f"Piece {n} of evidence, " + "at some length, " * 8) for n in range(9)]
    top.fixes += [Fix(f"Remedy {n}, " + "in detail, " * 9) for n in range(3)]
    report.findings += [
        Finding(cause="shm-too-small", confidence=sure, summary=f"Finding {n}.", fixes=[Fix("Enlarge it.")])
        for n, sure in enumerate(["likely", "possible"] * 3)
    ]
    worker = Location(SCRIPT, 7, "__getitem__")
    report.processes[1].waits_for_pids = [77]
    report.processes.append(
        ProcessRow(
            rank=1, host="gpunode000", pid=77, role="worker", name="worker of rank 1", location=worker,
            source="lock.acquire()", doing="waiting for a lock", stack=[worker],
        )
    )  # fmt: skip
    report.withdrawn = [Finding(cause="rank-stalled", confidence="likely", summary="Rank 2 was still.")]
    report.notes = [f"Note {n}." for n in range(10)]
    report.unavailable = [Unavailable(f"source {n}", "denied; run as the job's user") for n in range(10)]
    report.repairs = [Repair("port-in-use", "Use port 29501", "failed", "It hung again")]
    return report


def with_text(report, text):
    """The report with `text` at the end of everything that a job or a log could have written."""
    fixed = ("status", "confidence", "outcome", "role", "waits_for_ranks", "cause", "id")

    def walk(value):
        if isinstance(value, dict):
            return {key: item if key in fixed else walk(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [walk(item) for item in value]
        return value + text if isinstance(value, str) else value

    changed = msgspec.convert(walk(msgspec.to_builtins(report)), Report)
    changed.environment = {name + text: value for name, value in changed.environment.items()}
    return changed

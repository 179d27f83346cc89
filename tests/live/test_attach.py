"""Jobs that unhang did not start."""

import json
import subprocess

import psutil
import pytest

from tests.support.harness import UNHANG, marked_line, wait_for
from tests.support.jobs import job

pytestmark = pytest.mark.slow
READY = 'dist.barrier()\nopen(f"ready{me}", "w").write(str(os.getpid()))\n'


def start(lab, body, size=2, **options):
    script, argv = job(lab, READY + body, size, **options)
    process = lab.start(argv)
    wait_for(lambda: sum(bool(path.read_text()) for path in lab.folder.glob("ready?")) == size)
    return script, process, [int((lab.folder / f"ready{rank}").read_text()) for rank in range(size)]


def attach(*arguments):
    done = subprocess.run(
        [*UNHANG, "attach", *map(str, arguments), "--json", "-"], capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "fork", "shell"])
def test_a_deadlock_is_found_from_any_process_and_the_job_is_untouched(lab, launcher):
    script, process, ranks = start(
        lab, "if me == 1:\n    dist.barrier()  # here\ndist.all_reduce(torch.ones(1))", 3, launcher=launcher
    )
    for pid in (ranks[2], process.pid):
        status, report = attach(pid)
        top = report["findings"][0]
        assert (status, top["cause"], top["confidence"], top["ranks"]) == (
            1,
            "collective-mismatch",
            "proven",
            [1],
        )
        assert top["location"]["line"] == marked_line(script)
        assert {row["rank"]: row["pid"] for row in report["processes"]} == dict(enumerate(ranks))
        assert any(note.startswith("Watched for") for note in report["notes"])
    assert [psutil.Process(pid).status() for pid in ranks] == ["sleeping"] * 3


@pytest.mark.quick
def test_a_stale_build_lock_needs_no_agent(lab):
    body = """
from torch.utils.cpp_extension import load
os.makedirs(f"build{me}")
open(f"build{me}/lock", "w").close()
if me == 0:
    open("op.cpp", "w").close()
    load("op", ["op.cpp"], build_directory="build0")  # here
dist.barrier()
"""
    script, _, ranks = start(lab, body)
    report = wait_for(lambda: (found := attach(ranks[1]))[0] == 1 and found[1])
    top = report["findings"][0]
    assert (top["cause"], top["confidence"], top["ranks"]) == ("stale-build-lock", "proven", [0])
    assert (top["details"]["path"], top["location"]["line"]) == (
        str(lab.folder / "build0/lock"),
        marked_line(script),
    )


def test_a_sleeping_rank_takes_a_longer_watch(lab):
    _, process, _ = start(lab, "time.sleep(1000 * me)\ndist.barrier()")
    status, report = attach(process.pid)
    assert (status, report["findings"][0]["confidence"]) == (3, "possible")
    assert "--watch" in report["summary"]
    status, report = attach(process.pid, "--watch", 8)
    assert (status, report["findings"][0]["cause"], report["findings"][0]["ranks"]) == (
        1,
        "rank-stalled",
        [1],
    )


@pytest.mark.parametrize(
    "body",
    [
        "compute(1000 * me)\ndist.barrier()",
        "while True:\n    time.sleep(2 * me)\n    dist.barrier()",
        "while True:\n    dist.all_reduce(torch.ones(1))",
    ],
    ids=["busy", "slow", "fast"],
)
def test_a_healthy_job(lab, body):
    status, report = attach(start(lab, body)[1].pid)
    assert (status, report["findings"]) == (0, [])


@pytest.mark.quick
def test_without_a_pid_it_finds_the_job(lab):
    """In a PID namespace of its own, where no other test's job can be seen."""
    _, argv = job(lab, READY + "dist.recv(torch.ones(1), 1 - me)")
    attaching = " ".join([*UNHANG, "attach", "--json", str(lab.report_path)])
    shell = f'{attaching}; "$@" & while [ ! -e ready1 ]; do sleep 0.1; done; {attaching}'
    private = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    assert lab.finish(lab.start([*private, "sh", "-c", shell, "sh", *argv])) == 1, lab.output()
    assert "no PyTorch job of yours is running" in lab.output()
    assert lab.report()["findings"][0]["cause"] == "send-recv-deadlock"

"""With part of the evidence out of reach, the stuck process and its line are still named."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness import TOOLS, UNHANG, marked_line, variant
from tests.support.jobs import job

pytestmark = pytest.mark.slow
MISMATCH = """
    dist.all_reduce(torch.ones(4))
    if me == 1:
        dist.barrier()  # here
    dist.all_reduce(torch.ones(4))
    """
LOADER = """
    def collate(batch):
        if me == 1:
            threading.Event().wait()  # here
        return torch.ones(1)
    for batch in DataLoader([0, 1], num_workers=1, collate_fn=collate):
        dist.all_reduce(batch)
    """
HANGS = pytest.mark.parametrize(
    ("body", "size", "cause"),
    [(MISMATCH, 3, "collective-mismatch"), (LOADER, 2, "dataloader-stuck")],
    ids=["mismatch", "loader"],
)
# The user keeps only the right to read, because the test's Python may be in root's home.
AS_NOBODY = [
    "setpriv",
    "--reuid=54321",
    "--regid=54321",
    "--clear-groups",
    "--inh-caps=+dac_read_search",
    "--ambient-caps=+dac_read_search",
]


def check(lab, script, result, cause, missing=None):
    status, report = result
    assert status == 124, lab.output()
    top = report["findings"][0]
    assert (top["cause"], top["ranks"], top["location"]["line"]) == (cause, [1], marked_line(script)), (
        lab.output()
    )
    assert missing is None or missing in [item["source"] for item in report["unavailable"]]


@HANGS
def test_ptrace_denied(lab, body, size, cause):
    """A process that is not dumpable refuses ptrace, and its /proc files, to all without CAP_SYS_PTRACE."""
    script, argv = job(lab, body, size, top="import ctypes\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)")
    without = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"] if os.geteuid() == 0 else []
    check(lab, script, lab.run(argv, unhang=[*without, *UNHANG]), cause, missing="ptrace")


@HANGS
def test_agent_lost(lab, body, size, cause):
    script, argv = job(lab, body, size, launcher="spawn" if size == 3 else "fork")
    check(lab, script, lab.run([*argv[:-1], "-I", script]), cause, missing="agent")


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(10):\n    time.sleep(me)\n    dist.barrier()",
        "for _ in DataLoader(range(5), num_workers=1, collate_fn=lambda _: "
        "time.sleep(2 * me)):\n    pass\ndist.barrier()",
    ],
    ids=["slow steps", "slow loader"],
)
def test_a_slow_healthy_job_without_an_agent(lab, body):
    script, argv = job(lab, body)
    status, report = lab.run([*argv[:-1], "-I", script])
    assert (status, report["status"], report["withdrawn"]) == (0, "ok", []), lab.output()


@pytest.mark.quick
def test_not_root(lab):
    script, argv = job(lab, MISMATCH, 3)
    lab.folder.chmod(0o777)
    prefix = AS_NOBODY if os.geteuid() == 0 else []
    env = {"UNHANG_STATE_DIR": str(lab.folder / "state"), "HOME": str(lab.folder)}
    check(lab, script, lab.run(argv, unhang=[*prefix, *UNHANG], env=env), "collective-mismatch")


def test_another_users_process_is_refused():
    prefix = AS_NOBODY if os.geteuid() == 0 else []
    done = subprocess.run([*prefix, *UNHANG, "attach", "1"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "belongs to another user" in done.stderr


@pytest.mark.quick
def test_the_recorder_switched_off_by_the_user(lab):
    script, argv = job(lab, MISMATCH, 3)
    check(
        lab,
        script,
        lab.run(argv, env={"TORCH_FR_BUFFER_SIZE": "0"}),
        "collective-mismatch",
        "flight recorder",
    )


@HANGS
@pytest.mark.parametrize(("version", "missing"), [("3.7", "agent"), ("3.8", "flight recorder")])
def test_old_pythons(lab, version, missing, body, size, cause):
    script, argv = job(lab, body, size, python=TOOLS / "pythons" / version / "bin/python")
    check(lab, script, lab.run(argv), cause, missing)


def test_a_fork_warns_of_the_programs_threads_and_never_of_the_agents(lab):
    script = lab.script("""
        import os, threading, warnings
        import numpy  # Its threads end inside fork(), after Python's own hooks have run.

        def count_warnings():
            with warnings.catch_warnings(record=True, action="always") as seen:
                os.waitpid(os.fork() or os._exit(0), 0)
            return len(seen)

        alone = sum(count_warnings() for _ in range(50))
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(alone, count_warnings())
        """)
    env = {"UNHANG_AGENT_THREAD": "always", "OMP_NUM_THREADS": "2"}
    process = lab.watch([TOOLS / "pythons/3.14/bin/python", script], env=env)
    assert (lab.finish(process), lab.output()) == (0, "0 1\n")


@pytest.mark.huge
@HANGS
def test_torch_2_2(lab, body, size, cause):
    venv = TOOLS / "torch-2.2"
    if not (venv / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", "torch==2.2.2", "numpy<2"], check=True)
        (venv / ".ready").touch()
    script, argv = job(lab, body, size, launcher="torchrun", python=venv / "bin/python")
    check(lab, script, lab.run(argv), cause, "flight recorder")


@pytest.mark.parametrize("source", ["wheel", variant("git")])
def test_an_install_without_torch_watches_a_job_in_another_venv(lab, source):
    checkout, venv = Path(__file__).parents[2], lab.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [venv / "bin/pip", "--quiet"]
    package = f"git+{checkout.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", lab.folder, checkout], check=True)
        package = next(lab.folder.glob("unhang-*.whl"))
    subprocess.run([*pip, "install", package], check=True)
    assert subprocess.run([venv / "bin/python", "-c", "import torch"], capture_output=True).returncode == 1
    script, argv = job(lab, MISMATCH, 3, launcher="torchrun")
    result = lab.run(argv, unhang=[venv / "bin/unhang"], env={"PATH": os.defpath})
    check(lab, script, result, "collective-mismatch")
    assert not {"agent", "py-spy"} & {item["source"] for item in result[1]["unavailable"]}

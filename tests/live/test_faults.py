"""Bad input gets one clear line. A fault in unhang costs neither the job nor the rest of the report."""

import json
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness import UNHANG
from tests.support.jobs import job
from unhang.diagnose import store
from unhang.model.bundle import Bundle

DEADLOCK = "dist.recv(torch.ones(1), 1 - me)"


def unhang(*arguments, cwd):
    return subprocess.run(
        [*UNHANG, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=60
    )


def with_a_fault(patch):
    return [
        sys.executable,
        "-c",
        f"def fail(*_): raise RuntimeError('injected')\n{patch}\nfrom unhang.cli.main import main; main()",
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run"], 125, "no command"),
        (["run", "--", "no-such-command"], 127, "no-such-command: command not found"),
        (["run", "--", "/dev/null"], 126, "Permission denied"),
        (["run", "--json", "missing/report.json", "--", "touch", "started"], 125, "cannot be written"),
        (["run", "--json", ".", "--", "touch", "started"], 125, "is a folder"),
        (["run", "--json", "-", "--", "touch", "started"], 125, "belongs to the job"),
        (["run", "--stall-after", "nan", "--", "touch", "started"], 125, "not a number of seconds"),
        (["run", "--on-hang", "explode", "--", "touch", "started"], 125, "--on-hang"),
        (["attach", "99999999"], 2, "no process 99999999"),
        (["attach", "abc"], 2, "abc"),
        (["demo", "--python", "/bin/false"], 2, "not a Python that has torch"),
    ],
)
def test_bad_input(tmp_path, arguments, status, words):
    done = unhang(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1), done.stderr
    assert words in done.stderr
    assert not (tmp_path / "started").exists()


def test_a_bundle_repeats_the_commands_that_were_offered(lab):
    _, argv = job(lab, "pass", launcher="torchrun")
    with socket.create_server(("127.0.0.1", int(argv[-2].rpartition("=")[2]))):
        _, live = lab.run(argv)
    assert live["findings"][0]["fixes"][0]["argv"]
    assert json.loads(unhang("explain", live["bundle"], "--json", "-", cwd=lab.folder).stdout) == live


def test_a_bundle_is_private_holds_no_secret_and_repeats_the_verdict(lab):
    _, argv = job(lab, f'print("password=swordfish", flush=True)\n{DEADLOCK}')
    _, live = lab.run([*argv, "--api-key", "opensesame"], env={"MY_TOKEN": "letmein", "NCCL_DEBUG": "WARN"})
    assert stat.S_IMODE(os.stat(live["bundle"]).st_mode) == 0o600
    saved = subprocess.run(
        ["gzip", "-dc"], input=Path(live["bundle"]).read_bytes(), capture_output=True
    ).stdout
    assert b"NCCL_DEBUG" in saved
    assert not any(secret in saved for secret in (b"swordfish", b"opensesame", b"letmein"))
    (lab.folder / "train.py").unlink()
    again = unhang("explain", live["bundle"], "--json", "-", cwd=lab.folder)
    assert (again.returncode, json.loads(again.stdout)) == (1, live)


@pytest.mark.parametrize(
    ("patch", "source"),
    [
        ("import unhang.collect.system as s; s.system.sockets = fail", "sockets"),
        ("import unhang.diagnose.watcher as w; w.follow_up = fail", "follow-up"),
        (
            "import unhang.rules.registry as r; r.STALL_RULES = (fail, *r.STALL_RULES)",
            "rule fail",
        ),
    ],
    ids=["collector", "follow-up", "rule"],
)
def test_a_broken_part_costs_only_itself(lab, patch, source):
    status, report = lab.run(job(lab, DEADLOCK)[1], unhang=with_a_fault(patch))
    assert (status, report["findings"][0]["cause"]) == (124, "send-recv-deadlock")
    assert source in [item["source"] for item in report["unavailable"]]


def test_a_broken_watcher_leaves_the_job_alone(lab):
    patch = "import unhang.diagnose.watcher as w; w.Watcher.poll = fail"
    assert lab.finish(lab.watch(["sh", "-c", "sleep 2; exit 9"], unhang=with_a_fault(patch))) == 9


@pytest.mark.parametrize("redirection", [">&-", "2>&-", ">&- 2>&- <&-", "| true", "2>/dev/full"])
def test_closed_or_full_streams(lab, redirection):
    script = lab.script(
        "import sys, time\nfor _ in range(15):\n    print('x' * 99999, "
        "flush=True)\n    time.sleep(0.1)\nopen('finished', 'w')"
    )
    command = [
        "sh",
        "-c",
        f'"$@" {redirection}',
        "sh",
        *UNHANG,
        "run",
        "--json",
        lab.report_path,
        "--",
        sys.executable,
        script,
    ]
    assert lab.finish(lab.start(command)) == 0
    assert (lab.folder / "finished").exists()
    assert lab.report()["status"] == "ok"


def test_a_full_disk(lab):
    """Both of unhang's folders are on a real filesystem of 64 kB, which the job then fills."""
    (small := lab.folder / "small").mkdir()
    fill = f'subprocess.run("cat /dev/zero > {small}/fill", shell=True)\n'
    inside = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=64k none {small} && exec "$@"',
        "sh",
    ]
    env = {"TMPDIR": str(small), "UNHANG_STATE_DIR": str(small / "state")}
    status, report = lab.run(job(lab, fill + DEADLOCK)[1], unhang=[*inside, *UNHANG], env=env)
    assert (status, report["findings"][0]["cause"], report["bundle"]) == (124, "send-recv-deadlock", None), (
        lab.output()
    )
    assert "bundle" in [item["source"] for item in report["unavailable"]]


def test_old_bundles_are_pruned_and_other_files_are_not(monkeypatch):
    monkeypatch.setattr(store, "MOST_BUNDLES", 3)
    paths = []
    for age in range(6):
        paths.append(Path(store.conclude(Bundle(command="run")).bundle))
        os.utime(paths[-1], (age, age))
        (paths[-1].parent / "notes.txt").touch()
    assert set(paths[0].parent.iterdir()) == {*paths[-3:], paths[0].parent / "notes.txt"}

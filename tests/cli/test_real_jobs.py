"""Reports, notifications and the Python API, on jobs that really run and really hang."""

import gzip
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import pytest

import unhang
from tests.support import command
from tests.support.webhook import SECRET, webhook

pytestmark = pytest.mark.usefixtures("no_proxy")
TOKEN = "hf_" + "Ab3" * 11


@pytest.mark.slow
def test_a_hang_is_posted_once_and_shared_without_secrets(tmp_path):
    home = tmp_path / "home" / "annlee"
    home.mkdir(parents=True)
    shutil.copy(command.SCRIPT, home)
    argv, env = command.hanging_job(2)
    files = ("--json", "r.json", "--html", "r.html", "--markdown", "r.md")
    with webhook() as server:
        options = ("--on-hang", "stop", "--notify", server.url, *files)
        result = command.unhang("run", *options, "--", *argv, "--token", TOKEN, cwd=home, **env)
    assert result.returncode == 124, result.stderr
    assert [(post["status"], post["cause"]) for post in server.posts] == [("hung", "collective-mismatch")]

    page, pasted, saved = ((home / name).read_text() for name in ("r.html", "r.md", "r.json"))
    for part in ('id="waits"', 'id="stacks"', 'class="differs"', "dist.all_reduce(loss)", "dist.barrier()"):
        assert part in page
    assert "~/train.py:" in pasted and "- torch: " in pasted and "annlee" not in pasted
    report = json.loads(saved)
    bundle = gzip.decompress(Path(report["bundle"]).read_bytes()).decode()
    for text in (bundle, page, pasted, saved, json.dumps(server.posts)):
        assert SECRET not in text and TOKEN not in text
    assert SECRET not in result.stderr

    again = msgspec.json.decode(msgspec.json.encode(unhang.explain(Path(report["bundle"]))))
    assert (again["status"], again["processes"]) == (report["status"], report["processes"])


@pytest.mark.parametrize(("status", "posts"), [(0, 0), (7, 1)])
def test_a_failing_webhook_changes_nothing_for_the_job(status, posts):
    job = f"import os; print(os.environ.get('UNHANG_NOTIFY')); raise SystemExit({status})"
    with webhook(500) as server:
        result = command.unhang("run", "--", sys.executable, "-c", job, UNHANG_NOTIFY=server.url)
    assert (result.returncode, result.stdout, len(server.posts)) == (status, "None\n", posts)
    assert result.stderr.count("not delivered") == posts


@pytest.mark.slow
def test_attach_from_python_finds_the_hang_and_leaves_the_job(tmp_path, capfd):
    shutil.copy(command.SCRIPT, tmp_path)
    argv, env = command.hanging_job(2)
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    job = psutil.Popen(argv, cwd=tmp_path, env=command.environment(**env), **quiet)
    try:
        deadline = time.monotonic() + 200
        while (report := unhang.attach(job.pid, watch=7)).status != "hung":
            assert time.monotonic() < deadline, report
        assert isinstance(report, unhang.Report)
        assert {"log_loss", "train"} <= {row.location.function for row in report.processes if row.location}
        assert job.poll() is None
    finally:
        for process in (*job.children(recursive=True), job):
            with suppress(psutil.Error):
                process.kill()
        job.wait()
    assert capfd.readouterr() == ("", "")


def test_explain_takes_paths_singly_or_in_a_list(tmp_path):
    log = tmp_path / "job.log"
    log.write_text("RuntimeError: CUDA error: invalid device ordinal\n")
    for paths in (log, str(log), [log]):
        assert unhang.explain(paths).findings[0].cause == "invalid-device"


def test_doctor_from_python_reports_on_the_interpreter_given():
    assert sys.version.split()[0] in unhang.doctor(python=Path(sys.executable)).environment["python"]


@pytest.mark.parametrize(
    "call",
    [
        unhang.explain,
        lambda: unhang.explain("no-such.log"),
        lambda: unhang.doctor(sysroot="no-such-folder"),
        lambda: unhang.attach(2**31 - 2, watch=float("nan")),
        lambda: unhang.attach(2**31 - 2),
    ],
)
def test_bad_input_raises_input_error(call):
    with pytest.raises(unhang.InputError):
        call()

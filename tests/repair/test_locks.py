"""A lock is removed only when nobody owns it or waits for it. Owners and waiters are real processes."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.harness import UNHANG
from unhang.collect import pyspy
from unhang.collect.system import system
from unhang.model.report import Finding, Report
from unhang.repair import doctor, journal, locks
from unhang.repair.plan import JobCommand, Refusal, Situation
from unhang.repair.planners import plan_for

OWNER = "import os, sys; os.open(sys.argv[1], os.O_RDONLY); print(flush=True); input()"
WAITER = """
import sys
from torch.utils.file_baton import FileBaton
def compile(build_directory):
    print(flush=True)
    FileBaton(build_directory + "/lock").wait()
compile(sys.argv[1])
"""


@pytest.fixture
def lock(tmp_path):
    (tmp_path / "op").mkdir()
    (tmp_path / "op/op.so").touch()
    (tmp_path / "op/lock").touch()
    return tmp_path / "op/lock"


def finding(lock):
    return Finding(cause="stale-build-lock", confidence="proven", summary="", details={"path": str(lock)})


def fix(lock):
    (repair,) = doctor.fix(Report(status="failed", findings=[finding(lock)]))
    return repair


def plan(lock):
    return plan_for(finding(lock), Situation(JobCommand(["python"], {})))


def ready(start, code, argument):
    child = start([sys.executable, "-c", code, argument], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    return child


def test_only_that_one_file_goes_and_the_journal_says_so(lock):
    assert fix(lock).outcome == "worked"
    assert os.listdir(lock.parent) == ["op.so"]
    entries = journal.read(journal.journal_path())
    assert [(e.event, e.action) for e in entries] == [
        ("begun", f"remove {lock}"),
        ("worked", f"remove {lock}"),
    ]


def test_an_owner_keeps_its_lock_even_one_that_came_after_the_plan(lock, start):
    planned = plan(lock)
    owner = ready(start, OWNER, lock)
    with pytest.raises(Refusal, match=f"process {owner.pid} holds"):
        planned.apply(JobCommand(["python"], {}))
    assert fix(lock).outcome == "skipped"
    assert lock.exists()


def test_a_compiler_that_outlived_its_job_keeps_the_lock(lock, start, tmp_path):
    compiler = start([shutil.copy(shutil.which("sleep"), tmp_path / "cc1plus"), "300"], cwd=lock.parent)
    assert f"process {compiler.pid} is still compiling" in fix(lock).reason
    assert lock.exists()


def test_another_waiting_job_means_private_folders(lock, start, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    other = Path(shutil.copy(lock, tmp_path / "other"))
    waiter = ready(start, WAITER, lock.parent)
    assert f"process {waiter.pid} of another job waits" in fix(lock).reason
    assert plan(lock).in_job == ("extension-folders",)
    assert fix(other).outcome == "worked"

    def denied(pid):
        raise pyspy.StacksError("ptrace is denied")

    monkeypatch.setattr(pyspy, "dump", denied)
    assert "may be waiting" in fix(lock).reason
    assert lock.exists()
    assert waiter.poll() is None


def test_a_job_with_a_baton_of_its_own_counts_only_for_locks_within_its_reach(lock, start, tmp_path_factory):
    elsewhere = Path(shutil.copy(lock, tmp_path_factory.mktemp("elsewhere")))
    ready(start, WAITER.replace("build_directory", "folder"), lock.parent)
    assert (fix(lock).outcome, fix(elsewhere).outcome) == ("skipped", "worked")


def test_a_network_filesystem_means_private_folders(lock, monkeypatch):
    monkeypatch.setattr(system, "filesystem", lambda path: ("nfs4", False))
    assert "nfs4" in plan(lock).action
    assert plan(lock).in_job == ("extension-folders",)
    assert fix(lock).outcome == "skipped"
    assert lock.exists()


def test_what_is_not_a_build_lock_is_never_removed(lock):
    lock.write_text("data")
    assert fix(lock).outcome == fix(lock.with_name("op.so")).outcome == "skipped"
    lock.unlink()
    lock.symlink_to("op.so")
    assert fix(lock).outcome == "skipped"
    assert sorted(os.listdir(lock.parent)) == ["lock", "op.so"]


def test_two_repairs_at_once_spare_the_lock_that_the_first_job_takes(lock):
    taken = []

    def repair_and_build():
        try:
            locks.remove(str(lock))
            taken.append(os.open(lock, os.O_CREAT | os.O_EXCL))
        except (Refusal, FileExistsError):
            pass

    threads = [threading.Thread(target=repair_and_build) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (descriptor,) = taken
    assert os.fstat(descriptor).st_ino == lock.stat().st_ino
    os.close(descriptor)


def test_doctor_fix_leaves_a_healthy_machine(tmp_path):
    lock = tmp_path / "extensions/op/lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    done = subprocess.run([*UNHANG, "doctor", "--fix", "--json", "-"], capture_output=True)
    report = json.loads(done.stdout)
    assert [(r["cause"], r["outcome"]) for r in report["repairs"]] == [("stale-build-lock", "worked")]
    assert "stale-build-lock" not in [finding["cause"] for finding in report["findings"]]
    assert not lock.exists()

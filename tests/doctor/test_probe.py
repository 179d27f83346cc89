"""The real probe, in real children with real torch. Faults and GPUs come from faulty/sitecustomize.py."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.doctor import machines as m
from tests.doctor.machines import causes, words
from unhang.collect.machine import trial
from unhang.diagnose.doctor import doctor
from unhang.diagnose.explain import explain

UNHANG = [sys.executable, "-m", "unhang", "doctor", "--probe", "--json", "-"]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def probe(monkeypatch):
    def run(fault="", gpus=0, cure="", **options):
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("faulty")))
        for name, value in {"FAULT": fault, "FAKE_GPUS": str(gpus), "CURE": cure}.items():
            monkeypatch.setenv(name, value)
        report = doctor(sys.executable, probe=True, **options)
        assert not [child for child in psutil.Process().children() if "probe.py" in " ".join(child.cmdline())]
        return report

    return run


def table(report, name):
    return next(table.rows for table in report.tables if table.id == name)


@pytest.mark.slow
def test_it_passes_over_gloo(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = subprocess.run(UNHANG, capture_output=True, text=True, check=False)
    tables = {table["id"]: table for table in json.loads(result.stdout)["tables"]}
    assert result.returncode == 0
    assert tables["probe"]["rows"] == [["compute", "passed"], ["all-reduce", "passed"], ["DDP", "passed"]]
    assert [tables["bandwidth"]["columns"][end] for end in (0, -1)] == ["4 B", "64 MiB"]
    assert "probing all_reduce" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "result"), [("zeros", "gave wrong values"), ("hang", "hung"), ("abort", "failed")]
)
def test_a_collective_that_fails_only_from_512_kib(probe, what, result):
    report = probe(f"all_reduce:{what}", deadline_s=8)
    assert (report.status, causes(report)[0]) == ("failed", ("collective-broken", "likely"))
    assert table(report, "probe")[1] == ["all-reduce", f"{result} (512 KiB)"]


@pytest.mark.slow
def test_a_setting_that_cures_nccl_leaves_plain_copies_corrupt(probe):
    report = probe("copy+all_reduce:zeros", gpus=2, cure="NCCL_P2P_DISABLE")
    finding = report.findings[0]
    assert causes(report)[0] == ("p2p-broken", "proven")
    assert finding.details == {"variable": "NCCL_P2P_DISABLE", "value": "1", "copies": "corrupt"}
    assert "still corrupt under it" in words(finding)
    pairs = table(report, "pairs")
    assert pairs[0][2].endswith("B/s")
    assert pairs[1] == ["1", "WRONG", "-"]
    assert explain([report.bundle]).findings == report.findings


@pytest.mark.slow
def test_the_least_costly_setting_is_found(probe):
    report = probe("all_reduce:Cuda failure 1", gpus=2, cure="NCCL_CUMEM_HOST_ENABLE")
    assert report.findings[0].details == {
        "variable": "NCCL_CUMEM_HOST_ENABLE",
        "value": "0",
        "copies": "intact",
    }
    assert not any("P2P" in name for name, _ in table(report, "probe"))


@pytest.mark.slow
def test_passing_tests_outweigh_a_passive_risk(probe, tmp_path):
    report = probe(gpus=2, sysroot=str(m.sysroot(tmp_path / "root")), yes=True)
    assert [result for _, result in table(report, "probe")] == ["passed"] * 5
    assert report.status == "ok"
    assert ("p2p-broken", "possible") in causes(report)


@pytest.mark.slow
def test_nothing_runs_after_a_child_that_will_not_die(probe, monkeypatch):
    """Only a driver can make a process unkillable, so that one answer is faked."""
    end, answers = trial._end, iter([[], [4242]])
    monkeypatch.setattr(trial, "_end", lambda children: end(children) or next(answers))
    report = probe("copy:hang", gpus=2, deadline_s=5)
    assert table(report, "probe") == [["compute", "passed"], ["copies", "hung (GPU 1 to 0)"]]
    assert causes(report)[0] == ("p2p-broken", "likely")
    assert "cannot be killed" in words(report.findings[0])


def test_a_cuda_error_names_its_cause(probe):
    report = probe("compute:CUDA error: no kernel image is available for execution on the device", gpus=1)
    assert causes(report)[0] == ("gpu-unsupported", "likely")


def test_a_torch_that_cannot_be_imported_decides_nothing(tmp_path):
    report = doctor(m.environment(tmp_path / "venv"), str(m.sysroot(tmp_path / "root", [])), probe=True)
    assert report.status == "inconclusive"
    assert "a fake" in next(item.reason for item in report.unavailable if item.source == "probe")


@pytest.mark.parametrize(
    ("answer", "runs"), [(None, False), ("n", False), ("", False), ("y", True), ("--yes", True)]
)
def test_a_risky_probe_needs_consent(tmp_path, answer, runs):
    python = m.environment(tmp_path / "venv")
    argv = [*UNHANG, "--python", python, "--sysroot", str(m.sysroot(tmp_path / "root"))]
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    stdin = subprocess.DEVNULL if answer in (None, "--yes") else terminal
    argv += ["--yes"] * (answer == "--yes")
    result = subprocess.run(argv, stdin=stdin, capture_output=True, text=True, check=False)
    os.close(keyboard)
    os.close(terminal)
    assert "frozen whole machines" in result.stderr
    assert (tmp_path / "venv/imported").exists() == runs
    assert json.loads(result.stdout)["findings"][0]["cause"] == "p2p-broken"

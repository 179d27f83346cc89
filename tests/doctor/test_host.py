"""Shared memory, limits, interfaces, settings and build locks, and the command itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.doctor import machines as m
from tests.doctor.machines import causes, sure
from unhang.diagnose.doctor import doctor, nccl_version

UNHANG = [sys.executable, "-m", "unhang", "doctor"]
NETWORK = {"sys/class/net/lo/operstate": "unknown", "sys/class/net/eth0/operstate": "up"}
NETWORK |= {"sys/class/net/ib0/operstate": "down"}
INFINIBAND = {"sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE"}


def unhang(*arguments, prefix=()):
    return subprocess.run([*prefix, *UNHANG, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def check(tmp_path):
    def run(files, python=None, gpus=()):
        return doctor(python, str(m.sysroot(tmp_path / "root", gpus, iommu=None, files=files)))

    return run


def test_with_no_gpu_it_says_so_and_checks_the_rest(tmp_path):
    result = unhang("--sysroot", str(m.sysroot(tmp_path / "root", [])), "--json", "-")
    report = json.loads(result.stdout)
    assert (result.returncode, report["status"]) == (0, "ok")
    assert "No NVIDIA GPU" in result.stderr
    assert report["environment"]["torch"].startswith("2.")


@pytest.mark.parametrize(
    ("option", "value", "reason"),
    [
        ("--python", "missing", "no such program"),
        ("--python", ".", "is a folder"),
        ("--python", "text", "is not executable"),
        ("--python", "/bin/true", "is not a working Python"),
        ("--python", "./garbage", "does not run as Python"),
        ("--sysroot", "missing", "no such folder"),
        ("--sysroot", "text", "is not a folder"),
        ("--sysroot", ".", "has neither sys nor proc"),
        ("--deadline", "nan", "must be above 0"),
    ],
)
def test_bad_input_gets_one_line(option, value, reason):
    Path("text").write_text("hello")
    m.write(Path("garbage"), b"\x01\x02").chmod(0o755)
    result = unhang(option, value)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith(f"unhang: {option} {value}: {reason}")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "expected"), [("1m", True), ("2g", False)])
def test_a_real_private_dev_shm(size, expected):
    script = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    result = unhang("--json", "-", prefix=["unshare", "-rm", "sh", "-c", script, "sh"])
    found = [(f["cause"], f["confidence"]) for f in json.loads(result.stdout)["findings"]]
    assert (("shm-too-small", "likely") in found) == expected


def test_a_real_low_limit():
    result = unhang("--json", "-", prefix=["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh"])
    assert result.returncode == 1
    assert {"limit": "nofile"} in [finding["details"] for finding in json.loads(result.stdout)["findings"]]


@pytest.mark.parametrize(("gpus", "confidence"), [(2, "likely"), (1, "possible")])
def test_dockers_default_dev_shm(check, gpus, confidence):
    mounts = {"proc/mounts": "shm /dev/shm tmpfs rw,nosuid,size=65536k 0 0\n"}
    assert ("shm-too-small", confidence) in causes(check(mounts, gpus=[m.A6000] * gpus))


@pytest.mark.parametrize(("adapters", "expected"), [(INFINIBAND, [("resource-limit", "possible")]), ({}, [])])
def test_locked_memory_matters_with_infiniband(check, adapters, expected):
    limits = "Max open files  1024  524288  files\nMax locked memory  65536  65536  bytes\n"
    assert causes(check({"proc/self/limits": limits, **adapters})) == expected


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("NCCL_SOCKET_IFNAME", "eth", []),
        ("NCCL_SOCKET_IFNAME", "^docker,lo", []),
        ("NCCL_SOCKET_IFNAME", "bond0,eth0", []),
        ("NCCL_SOCKET_IFNAME", "=eth", [("wrong-interface", "likely")]),
        ("NCCL_SOCKET_IFNAME", "ib0", [("wrong-interface", "likely")]),
        ("GLOO_SOCKET_IFNAME", "eth0", []),
        ("GLOO_SOCKET_IFNAME", "eth", [("wrong-interface", "likely")]),
        ("NCCL_IB_HCA", "=mlx5_0:1", []),
        ("NCCL_IB_HCA", "mlx4", [("infiniband-fault", "possible")]),
    ],
)
def test_interface_filters(check, monkeypatch, variable, value, expected):
    monkeypatch.setenv(variable, value)
    assert causes(check(NETWORK | INFINIBAND)) == expected


@pytest.mark.parametrize(("nodes", "expected"), [("2", [("wrong-interface", "possible")]), ("1", [])])
def test_a_host_name_on_loopback_matters_between_nodes(check, monkeypatch, nodes, expected):
    monkeypatch.setenv("SLURM_NNODES", nodes)
    assert causes(check(NETWORK | {"etc/hosts": "127.0.1.1 rig # Debian's default\n"})) == expected


@pytest.mark.parametrize(
    ("nccl", "interface", "found"),
    [("2.27.7+cuda12.9", "virbr0", [("wrong-interface", "possible")]), ("2.28.3+cuda12.9", "wan0", [])],
)
def test_libvirts_bridge_matters_to_an_older_nccl(check, tmp_path, monkeypatch, nccl, interface, found):
    monkeypatch.setenv("SLURM_NNODES", "2")
    files = {f"sys/class/net/{name}/operstate": "up" for name in ("lo", "virbr0", "wan0")}
    python = m.environment(tmp_path / "venv", nccl=nccl)
    report = check(files, python, gpus=[m.A6000])
    assert (report.environment["nccl interface"], causes(report)) == (interface, found)
    assert nccl_version(python) == nccl.partition("+")[0]
    assert nccl_version(str(tmp_path / "no-python")) == ""


@pytest.mark.parametrize(("override", "expected"), [(None, ["wrong-interface"]), ("eth0", [])])
def test_nccl_conf_counts_unless_the_environment_overrides_it(check, monkeypatch, override, expected):
    Path(".nccl.conf").write_text("# old cluster\nNCCL_SOCKET_IFNAME=bond0\n")
    if override:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", override)
    assert sure(check(NETWORK)) == expected


def test_costly_and_useless_settings_are_noted(check, monkeypatch):
    for name, value in {"NCCL_IB_DISABLE": "1", "NCCL_SHM_DISABLE": "true", "NCCL_P2P_DISABLED": "1"}.items():
        monkeypatch.setenv(name, value)
    notes = " ".join(check({}).notes)
    for expected in ("uses TCP", "has no effect", "misspelling of NCCL_P2P_DISABLE"):
        assert expected in notes


@pytest.fixture
def lock():
    tag = f"py{sys.version_info.major}{sys.version_info.minor}_cu128"
    return m.write(Path.cwd() / ".cache/torch_extensions" / tag / "bias_act/3cb5-rtx/lock", "")


def test_a_lock_with_no_owner(check, tmp_path, lock):
    report = check({}, m.environment(tmp_path / "venv"))
    assert sure(report) == ["stale-build-lock"]
    assert report.findings[0].details == {"path": str(lock)}
    assert lock.exists()


def test_fix_removes_the_lock_and_judges_what_is_left(tmp_path, lock):
    where = ("--python", m.environment(tmp_path / "venv"), "--sysroot", str(m.sysroot(tmp_path / "root", [])))
    result = unhang("--fix", "--json", "-", *where)
    assert (result.returncode, lock.exists()) == (0, False)
    assert [repair["outcome"] for repair in json.loads(result.stdout)["repairs"]] == ["worked"]


def test_a_lock_that_a_live_build_holds(check, tmp_path, lock):
    with lock.open() as held, subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[held.fileno()]):
        held.close()
        assert check({}, m.environment(tmp_path / "venv")).findings == []


def test_the_file_that_torch_2_14_leaves_is_harmless(check, tmp_path, lock):
    report = check({}, m.environment(tmp_path / "venv", torch="2.14.0+cu128"))
    assert report.findings == []
    assert any(str(lock) in note for note in report.notes)


def test_a_finished_build_of_another_environment_is_only_possible(check, tmp_path, lock):
    lock.with_name("bias_act.so").touch()
    python = m.environment(tmp_path / "venv", torch="2.7.1+cu126", cuda="12.6")
    assert causes(check({}, python)) == [("stale-build-lock", "possible")]


def test_pipes_and_odd_names_in_a_sysroot_do_no_harm(tmp_path):
    root = m.sysroot(tmp_path / "root", [("GeForce \x1b[2J GTX 1080 Ti", 0x1B06)] * 2)
    (root / "proc/cmdline").unlink()
    os.mkfifo(root / "proc/cmdline")
    m.write(root / os.fsdecode(b"sys/class/net/\xff/operstate"), "up")
    result = unhang("--sysroot", str(root))
    assert result.returncode == 1
    assert "p2p-broken" in result.stdout
    assert "\x1b" not in result.stdout

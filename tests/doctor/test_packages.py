"""The job's Python: its torch, the NCCL that would load, and what pip left behind."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.doctor import machines as m
from tests.doctor.machines import causes, sure, words
from tests.support.harness import wait_for
from unhang.collect.machine import in_use, libraries
from unhang.collect.machine.packages import python_of, read_python
from unhang.diagnose.doctor import doctor
from unhang.diagnose.preflight import inspect_behind, inspect_for, warnings
from unhang.model.live import Node, Process, Snapshot

TOOLS = Path(os.environ.get("UNHANG_TOOLS") or Path.home() / ".cache/unhang-test-tools") / "doctor"
GOOD = "2.27.3+cuda12.9"


@pytest.fixture
def check(tmp_path):
    def run(gpus=(m.RTX_5090,) * 2, driver="570.86.15", python=None, **packages):
        root = m.sysroot(tmp_path / "root", gpus, iommu=None, driver=driver)
        return doctor(python or m.environment(tmp_path / "venv", **packages), str(root))

    return run


def test_two_5090s_on_nccl_2_26_2(check, tmp_path):
    # What the unquoted command really does.
    subprocess.run("echo Requirement already satisfied: nvidia-nccl-cu12>2.26.2", shell=True, check=True)
    report = check()
    finding = report.findings[0]
    assert causes(report) == [("nccl-known-bug", "likely")]
    assert "2.26.2+cuda12.2" in finding.summary
    assert "upgraded nothing" in words(finding)
    assert "peer-to-peer" in words(finding)
    assert shlex.join(finding.fixes[0].argv).endswith("--upgrade 'nvidia-nccl-cu12>=2.26.5'")
    assert not (tmp_path / "venv/imported").exists()


@pytest.mark.parametrize(
    "twin",
    [
        {"nccl": "2.26.2+cuda12.8"},
        {"nccl": "2.26.5+cuda12.9"},
        {"nccl": GOOD},
        {"gpus": [m.RTX_5090]},
        {"gpus": [m.RTX_4090] * 2},
        {"gpus": []},
    ],
)
def test_its_healthy_twins(check, twin):
    assert sure(check(**twin)) == []


def test_a_file_that_is_only_named_like_a_version_is_no_stray(check):
    Path("2.26.2").write_text("Release notes\n")
    assert "upgraded nothing" not in words(check().findings[0])


def test_a_stray_file_of_another_package_is_a_note(check):
    Path("=1.26").write_text("Requirement already satisfied: numpy in ./site-packages\n")
    report = check(nccl=GOOD)
    assert report.findings == []
    assert any("pip install numpy>=1.26" in note for note in report.notes)


@pytest.mark.parametrize(
    ("tags", "variable", "expected"),
    [
        ("--disable-new-dtags", "LD_LIBRARY_PATH", "2.26.2"),  # RPATH, as in PyPI's wheels.
        ("--enable-new-dtags", "LD_LIBRARY_PATH", "2.27.3"),
        ("--disable-new-dtags", "LD_PRELOAD", "2.27.3"),
    ],
)
def test_the_nccl_named_is_the_one_that_the_real_loader_picks(tmp_path, tags, variable, expected):
    def nccl(folder, build):
        source = m.write(tmp_path / "n.c", f'const char *version() {{ return "NCCL version {build}"; }}')
        return m.compile_library(folder / "libnccl.so.2", source, "-Wl,-soname,libnccl.so.2")

    python = m.environment(tmp_path / "venv")
    site = m.site_of(python)
    own, other = nccl(site / "nvidia/nccl/lib", "2.26.2+cuda12.2"), nccl(tmp_path / "other", GOOD)
    source = m.write(tmp_path / "t.c", "const char *version(); const char *ask() { return version(); }")
    flags = f"-Wl,{tags},-rpath,$ORIGIN/../../nvidia/nccl/lib"
    torch = m.compile_library(site / "torch/lib/libtorch_cuda.so", source, str(own), flags)
    env = {**os.environ, variable: str(other if variable == "LD_PRELOAD" else other.parent)}
    ask = f"import ctypes as c; print(c.CFUNCTYPE(c.c_char_p)(('ask', c.CDLL({str(torch)!r})))())"
    assert expected in subprocess.check_output([python, "-c", ask], env=env, text=True)
    assert read_python(python, env).nccl.version == expected


def test_an_older_preloaded_nccl_is_a_mismatch(check, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(m.libnccl(tmp_path / "old/libnccl.so.2", "2.18.1+cuda12.1")))
    report = check([m.A6000] * 2)
    assert causes(report) == [("nccl-library-mismatch", "possible")]
    assert "LD_PRELOAD" in words(report.findings[0])


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"driver": "470.256.02"}, ["driver-mismatch"]),
        ({"driver": "535.154.05"}, []),  # An older minor version of CUDA is fine.
        ({"cuda": "13.0"}, ["driver-mismatch"]),
        ({"gpus": [m.RTX_5090], "cuda": "12.6"}, ["gpu-unsupported"]),
        ({"gpus": [m.RTX_5090], "architectures": "sm_50 sm_86 sm_90"}, ["gpu-unsupported"]),
        ({"gpus": [m.RTX_5090], "architectures": "sm_86 sm_90 compute_90"}, []),
        ({"gpus": [m.RTX_4090], "architectures": "sm_75 sm_86 sm_120"}, []),
        ({"gpus": [m.GTX_1080_TI], "torch": "2.8.0+cu128"}, ["gpu-unsupported"]),
        ({"gpus": [m.GTX_1080_TI], "cuda": "12.6"}, []),
        ({"gpus": [m.GTX_1080_TI, m.A6000], "torch": "2.8.0+cu128"}, []),
    ],
)
def test_torch_against_the_driver_and_the_gpus(check, machine, expected):
    assert sure(check(**{"gpus": [m.A6000], "nccl": GOOD, **machine})) == expected


@settings(max_examples=25)
@given(st.integers(-40, 40))
def test_a_version_is_found_across_the_edge_of_a_piece(tmp_path_factory, shift):
    data = bytes(libraries.CHUNK + shift) + b"NCCL version 2.26.2+cuda12.8\0"
    found = libraries.nccl_in(str(m.write(tmp_path_factory.getbasetemp() / "edge", data)), "torch")
    assert (found.version, found.cuda) == ("2.26.2", "12.8")


@given(st.binary(max_size=300))
def test_a_damaged_library_is_not_an_error(tmp_path_factory, garbage):
    path = m.write(tmp_path_factory.getbasetemp() / "damaged", b"\x7fELF\x02\x01" + garbage)
    assert libraries.read_dynamic(str(path)) is None


@pytest.mark.slow
@pytest.mark.parametrize(("wheel", "expected"), [("2.26.2", ["nccl-known-bug"]), ("2.26.2.post1", [])])
def test_the_real_wheels(check, tmp_path, wheel, expected):
    python = m.environment(tmp_path / "venv", nccl=None)
    assert (TOOLS / f"nccl-{wheel}/.ready").exists(), "run make tools"
    (m.site_of(python) / "nvidia").symlink_to(TOOLS / f"nccl-{wheel}/nvidia")
    report = check(python=python)
    assert report.environment["nccl"] == ("2.26.2+cuda12.2" if expected else "2.26.2+cuda12.8")
    assert sure(report) == expected


def test_the_python_of_a_command(tmp_path):
    python = m.environment(tmp_path / "a venv")
    tools = tmp_path / "tools"
    m.write(tools / "torchrun", f'#!/bin/sh\n\'\'\'exec\' "{python}" "$0" "$@"\n').chmod(0o755)
    m.write(tools / "plain", f"#!{sys.executable}\n").chmod(0o755)
    m.write(tools / "train.sh", "#!/bin/bash\n").chmod(0o755)
    env = {"PATH": f"{tools}:{Path(python).parent}:/usr/bin:/bin"}
    assert python_of(["torchrun", "train.py"], env) == python
    assert python_of(["env", "A=1", "nice", "-n", "5", "python", "x.py"], env) == python
    assert python_of(["plain"], env) == sys.executable
    assert python_of(["train.sh", "python"], env) is None
    assert python_of(["no-such-command"], env) is None


def test_a_launch_is_warned_of_what_bears_on_it(tmp_path, nvml):
    nvml(name="NVIDIA GeForce RTX 5090", sm=120, p2p=5)
    python = m.environment(tmp_path / "venv")

    def warned(*argv):
        found = warnings(inspect_for(argv, os.environ))
        return [finding.cause for finding in found if finding.cause != "shm-too-small"]

    assert warned(python, "train.py") == ["nccl-known-bug"]
    assert inspect_behind(Node(host="", after=Snapshot(clock=0, processes=[Process(pid=1)]))) == []
    on_gpu = Process(pid=1, has_cuda=True, env={"NCCL_ALGO": "Ring"})
    (machine,) = inspect_behind(Node(host="", after=Snapshot(clock=0, processes=[on_gpu])))
    assert (machine.env["NCCL_ALGO"], machine.nvml) == ("Ring", None)
    assert warned("env", "CUDA_VISIBLE_DEVICES=0", python, "train.py") == []
    assert warned(m.environment(tmp_path / "cpu", torch="2.7.1+cpu", cuda=None), "train.py") == []


@pytest.mark.parametrize(("preloads", "version"), [(True, "2.27.3"), (False, "2.26.2")])
def test_a_preloaded_nccl_is_in_effect_although_torch_maps_its_own(lab, tmp_path, preloads, version):
    def library(build):
        source = m.write(tmp_path / f"{build}.c", f'const char *version = "NCCL version {build}+cuda12.9";')
        return m.compile_library(tmp_path / build / "libnccl.so.2", source)

    script = lab.script("import ctypes, sys; ctypes.CDLL(sys.argv[1]); print('mapped', flush=True); input()")
    env = {"LD_PRELOAD": str(library("2.27.3"))} if preloads else {}
    process = lab.start([sys.executable, script, library("2.26.2")], env=env, stdin=subprocess.PIPE)
    wait_for(lambda: "mapped" in lab.output())
    assert in_use.loaded(process.pid)[1].version == version

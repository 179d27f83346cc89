"""Five hangs that people reported, from start to finish. The one on Windows is in tests/windows."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.doctor import machines
from tests.repair.support import TRAIN, fix, outcomes
from tests.support.harness import UNHANG, marked_line, torchrun, wait_for
from unhang.repair import nccl

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def on(lab, gpus, **traits):
    sysroot = machines.sysroot(lab.folder / "machine", gpus, **traits)
    return [sys.executable, HERE / "simulated.py", sysroot]


def test_1_a_build_killed_in_mid_compile(lab):
    argv = [sys.executable, TRAIN, "--build"]
    lock = lab.folder / "extensions/early_op/lock"
    os.mkfifo(lab.folder / "header.h")  # The real compiler waits at it, so it is surely caught at work.
    (lab.folder / "early_op.cpp").write_text('#include "header.h"\nextern "C" int one() { return 1; }\n')
    lab.start(argv)
    wait_for(lambda: any(process.name() == "cc1plus" for process in lab.processes()), "the compiler")
    lab.close()
    (lab.folder / "header.h").unlink()
    (lab.folder / "header.h").touch()
    assert lock.exists()

    bare = lab.start(argv)
    dump = ["py-spy", "dump", "--nonblocking", "--pid", str(bare.pid)]
    wait_for(lambda: b"file_baton.py" in subprocess.run(dump, capture_output=True).stdout, "the hang")
    bare.send_signal(signal.SIGKILL)
    bare.wait()

    status, report = fix(lab, argv)
    assert (status, report["status"], outcomes(report)) == (0, "ok", [("stale-build-lock", "worked")])
    assert (lock.parent / "early_op.so").exists()
    assert "TRAINED" in lab.output()


def test_3_data_parallel_on_a_threadripper_is_refused_with_the_reason(lab):
    script = lab.script("""
        import os, torch
        model = torch.nn.DataParallel(torch.nn.Linear(1, 1))  # here
        print("SETTING", os.environ.get("NCCL_P2P_DISABLE"))
    """)
    unhang = on(lab, [machines.GTX_1080_TI] * 4, cpu=machines.THREADRIPPER)
    _, report = fix(lab, [sys.executable, script], unhang=unhang)
    assert outcomes(report) == [("p2p-broken", "skipped")]
    assert f"train.py:{marked_line(script)}" in report["repairs"][0]["reason"]
    assert "wrong results" in lab.output()
    assert "SETTING None" in lab.output()


def test_4_ddp_on_a_ryzen_trains_without_peer_to_peer(lab):
    status, report = fix(lab, torchrun(TRAIN), unhang=on(lab, [machines.GTX_1080_TI] * 2))
    assert (status, report["job"]["attempt"], outcomes(report)) == (0, 1, [("p2p-broken", "worked")])
    assert lab.output().count("'NCCL_P2P_DISABLE': '1'") == 2


def test_4_its_healthy_twin_is_left_alone(lab):
    unhang = on(lab, [machines.GTX_1080_TI] * 2, iommu="identity")
    status, report = fix(lab, ["sh", "-c", "echo SETTING $NCCL_P2P_DISABLE."], unhang=unhang)
    assert (status, report["repairs"], lab.output()) == (0, [], "SETTING .\n")


# What torch would say of a process with tensors on two GPUs.
TWO_GPUS = """
        torch.cuda.is_initialized, torch.cuda.device_count = lambda: True, lambda: 2
        torch.cuda.max_memory_reserved = lambda index: 1 << 20
        torch.save(model.state_dict(), "wrong.pt")  # here
"""
HIDDEN_DATA_PARALLEL = """
        getattr(torch.nn, "Data" + "Parallel")(model)  # here
        torch.save(model.state_dict(), "wrong.pt")
"""


@pytest.mark.parametrize("ending", [TWO_GPUS, HIDDEN_DATA_PARALLEL], ids=["tensors", "data-parallel"])
def test_3_a_second_gpu_that_shows_only_after_launch_ends_the_attempt(lab, ending):
    script = lab.script(f"        import torch\n        model = torch.nn.Linear(1, 1){ending}")
    status, report = fix(lab, [sys.executable, script], unhang=on(lab, [machines.GTX_1080_TI] * 2))
    assert (status, report["status"], report["findings"][0]["cause"]) == (124, "failed", "p2p-broken")
    assert outcomes(report) == [("p2p-broken", "skipped")]
    assert f"train.py:{marked_line(script)}" in report["repairs"][0]["reason"]
    assert not (lab.folder / "wrong.pt").exists()


def listing(folder):
    files = (path for path in folder.rglob("*") if "__pycache__" not in path.parts and not path.is_dir())
    return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in files}


@pytest.mark.huge
@pytest.mark.timeout(3600)
def test_5_the_ranks_of_torch_2_7_map_a_good_nccl(lab):
    home = Path(subprocess.check_output(["bash", HERE / "install_torch_2_7.sh"], text=True).splitlines()[-1])
    script = lab.script("""
        import ctypes, multiprocessing, os, torch, torch.distributed as dist

        def rank(number):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=number, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            model(torch.ones(1)).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            mapped = {line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}
            version = ctypes.c_int()
            library = os.path.join(os.path.dirname(torch.__file__), "lib/libtorch_cuda.so")
            ctypes.CDLL(library).ncclGetVersion(ctypes.byref(version))
            os.write(1, f"MAPPED {version.value} {' '.join(mapped)}\\n".encode())
            dist.barrier()

        if __name__ == "__main__":
            for number in range(2):
                multiprocessing.get_context("spawn").Process(target=rank, args=(number,)).start()
    """)
    argv, before = [home / "bin/python", script], listing(home)
    assert lab.finish(lab.watch(argv, "--fix", unhang=UNHANG)) == 0  # This machine has no such GPU.
    assert lab.output().count("MAPPED 22602 ") == 2

    watching = lab.watch(argv, "--fix", unhang=on(lab, [machines.RTX_5090] * 2, iommu="identity"))
    assert watching.wait(3000) == 0, lab.output()
    assert outcomes(lab.report()) == [("nccl-known-bug", "worked")]
    assert lab.output().count(f"MAPPED 22605 {nccl.library_path()}\n") == 2
    assert listing(home) == before

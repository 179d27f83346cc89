"""What the GPUs and the machine add to the verdict on a real NCCL job, on the rig."""

import re
import subprocess

import pytest

from tests.doctor import machines as m
from tests.support.harness import UNHANG, marked_line, wait_for

pytestmark = pytest.mark.slow
RTX_5090 = {"name": "NVIDIA GeForce RTX 5090", "sm": 120, "p2p": 5, "load": 100, "watts": 90}
STUCK_COLLECTIVE = {"RIG_STUCK_COLLECTIVE": "2"}
STUCK_COPY = {"RIG_STUCK_PEER_COPY": "1"}
LONG_KERNEL = {"RIG_SLOW_MATMUL": "1", "RIG_SLOW_SECONDS": "3600"}
NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}
JOIN = """
    import os, time, torch, torch.distributed as dist
    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    dist.barrier()
    x = torch.ones(8, 8, device="cuda")
"""
ONE_COLLECTIVE = f"""{JOIN}
    dist.all_reduce(loss := (x @ x).sum())
    loss.item()  # here
"""
DATA_PARALLEL = """
    import torch
    model = torch.nn.DataParallel(torch.nn.Linear(8, 8).cuda(), device_ids=[0, 1])
    x = torch.ones(8, 8, device="cuda")
    model(x @ x).sum().item()  # here
"""


@pytest.fixture
def verdict(lab, rig):
    """Run a job until unhang gives a verdict of that status. Off the rig, unhang sees the stub's GPUs."""

    def run(source, status, env, ranks=2, flags=(), unhang=rig.unhang, before=()):
        script = lab.script(source)
        argv = rig.forked(script, ranks) if ranks else [rig.python, script]
        lab.watch([*before, *rig.command(argv)], "--stall-after", "4", *flags, unhang=unhang, env=env)

        def concluded():
            report = lab.report() or {}
            at_line = any(
                frame["line"] == marked_line(script) and frame["file"] == str(script)
                for row in report.get("processes", [])
                for frame in row["stack"]
            )
            ended = report.get("job", {}).get("exit_code") is not None
            return report if ended or (at_line and report["status"] in ("hung", "inconclusive")) else None

        report = wait_for(concluded, "a verdict at the marked line")
        assert report["status"] == status, lab.output()
        return report, [(finding["cause"], finding["confidence"]) for finding in report["findings"]]

    return run


@pytest.fixture
def on_rtx_5090(rig, nvml, tmp_path):
    """Options for `verdict`: two spinning RTX 5090, and an NCCL in the job that has no code for them."""
    nvml(**RTX_5090)
    # It takes the place of the wheel's library. The rig supplies the functions that are ever called.
    real = m.site_of(rig.python) / "nvidia/nccl/lib/libnccl.so.2"
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", real], text=True)
    code = [f"void {name}(void) {{}}" for name in re.findall(r"(?m) [TW] (\w*nccl\w+)$", symbols)]
    code.append('const char *version = "NCCL version 2.26.2+cuda12.2";')
    source = m.write(tmp_path / "nccl.c", "\n".join(code))
    library = m.compile_library(tmp_path / "lib/libnccl.so.2", source, "-Wl,-soname,libnccl.so.2")
    return {"unhang": UNHANG, "before": ["env", f"LD_PRELOAD={library}"]}


def test_a_rank_that_spins_on_a_pending_collective_only_waits(verdict):
    source = f"""{JOIN}
    if rank == 1:
        time.sleep(3600)  # here
    dist.all_reduce(x)
    x.sum().item()
    """
    report, found = verdict(source, "hung", {})
    assert (found[0], report["findings"][0]["ranks"]) == (("rank-stalled", "likely"), [1])
    assert [row[:3] for row in report["tables"][0]["rows"]] == [
        ["rank 1", "1 A100-SXM4-80GB", "GPU-00000001"],
        ["rank 0", "0 A100-SXM4-80GB", "GPU-00000000"],
    ]


def test_the_loaded_nccl_explains_a_collective_that_never_ends(verdict, on_rtx_5090):
    report, found = verdict(ONE_COLLECTIVE, "hung", STUCK_COLLECTIVE, **on_rtx_5090)
    assert (found[0], report["findings"][0]["ranks"]) == (("nccl-known-bug", "likely"), [])
    assert report["environment"]["nccl loaded"] == "2.26.2+cuda12.2"


def test_on_a_sound_machine_the_transport_is_named_and_its_causes_stay_possible(verdict):
    _, found = verdict(ONE_COLLECTIVE, "hung", STUCK_COLLECTIVE)
    assert found[0] == ("transport-stalled", "likely")
    assert {confidence for _, confidence in found[1:]} <= {"possible"}


def test_with_no_recorder_even_a_bad_nccl_is_only_possible(verdict, on_rtx_5090):
    _, found = verdict(ONE_COLLECTIVE, "inconclusive", STUCK_COLLECTIVE | NO_RECORDER, **on_rtx_5090)
    assert ("nccl-known-bug", "possible") in found


def test_data_parallel_in_a_copy_with_idle_gpus(verdict, lab):
    _, found = verdict(DATA_PARALLEL, "hung", STUCK_COPY, ranks=0, flags=["--on-hang", "stop"])
    assert found[0] == ("p2p-broken", "likely")
    wait_for(lambda: "--force" in lab.output())
    assert not lab.report()["job"]["stopped_by_unhang"]


def test_a_copy_whose_gpus_cannot_be_read_is_inconclusive(verdict):
    only_the_job_has_nvml = ["env", "RIG_NVML=1"]
    env = STUCK_COPY | {"RIG_NVML": "0"}
    report, _ = verdict(DATA_PARALLEL, "inconclusive", env, ranks=0, before=only_the_job_has_nvml)
    assert "nvml" in [item["source"] for item in report["unavailable"]]


@pytest.mark.parametrize(
    ("source", "ranks", "env"),
    [(ONE_COLLECTIVE, 2, {}), (ONE_COLLECTIVE, 2, NO_RECORDER), (DATA_PARALLEL, 0, {})],
    ids=["before a collective", "with no recorder", "before a copy"],
)
def test_a_long_honest_kernel_is_work(verdict, source, ranks, env):
    """--max-busy makes unhang say that it found the job busy, well after it would call a stall."""
    report, found = verdict(source, "hung", LONG_KERNEL | env, ranks, flags=["--max-busy", "10"])
    assert found[0][0] == "slow-rank"
    assert "computing on GPU" in report["findings"][0]["evidence"][0]["text"]

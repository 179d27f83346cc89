"""Real jobs that really spin, under unhang run. Only CUDA, NCCL and NVML are stand-ins."""

import sys
from pathlib import Path

import pytest

from tests.doctor import machines as m
from tests.support.harness import marked_line, torchrun, wait_for

pytestmark = pytest.mark.slow
SPINNING = {"load": 100, "memory_load": 0, "watts": 90}
COMPUTING = {"load": 100, "memory_load": 60, "watts": 290}
ONE_COLLECTIVE = """
    import fake_cuda
    fake_cuda.init_process_group({})
    loss = fake_cuda.all_reduce(arrives=False)
    loss.item()  # here
"""
DATA_PARALLEL = """
    import fake_cuda, torch
    scatter = fake_cuda.copy_that_never_ends()
    scatter(torch.ones(4), [0, 1])  # here
"""


@pytest.fixture
def verdict(lab, nvml, tmp_path, monkeypatch):
    """Run a job until unhang gives a verdict of that status. The job loads `nccl` as its NCCL."""

    def run(source, status, gpus, ranks=2, nccl="2.27.3+cuda12.9", flags=()):
        code = f'const char *v = "NCCL version {nccl}"; void spin(void) {{ for (volatile int on = 1; on;); }}'
        library = m.compile_library(tmp_path / "lib/libnccl.so.2", m.write(tmp_path / "runtime.c", code))
        (tmp_path / "pids").mkdir()
        nvml(pids=tmp_path / "pids", **gpus)
        script = lab.script(source)
        env = {"FAKE_RUNTIME": str(library), "PYTHONPATH": str(Path(__file__).parent)}
        argv = torchrun(script, ranks) if ranks else [sys.executable, script]
        lab.watch(argv, "--stall-after", "4", *flags, env=env)

        def concluded():
            report = lab.report() or {}
            at_line = any(
                (row["location"] or {}).get("line") == marked_line(script)
                for row in report.get("processes", [])
            )
            ended = report.get("job", {}).get("exit_code") is not None
            return report if ended or (at_line and report["status"] in ("hung", "inconclusive")) else None

        report = wait_for(concluded, "a verdict at the marked line", deadline_s=100)
        assert report["status"] == status, lab.output()
        return report, [(finding["cause"], finding["confidence"]) for finding in report["findings"]]

    return run


def test_a_rank_that_spins_on_a_pending_collective_only_waits(verdict):
    source = """
        import fake_cuda, time
        if fake_cuda.init_process_group() == 1:
            time.sleep(3600)  # here
        fake_cuda.all_reduce().item()
    """
    report, found = verdict(source, "hung", SPINNING)
    assert (found[0], report["findings"][0]["ranks"]) == (("rank-stalled", "likely"), [1])
    assert [row[:3] for row in report["tables"][0]["rows"]] == [
        ["rank 1", "1 RTX A6000", "GPU-00000001"],
        ["rank 0", "0 RTX A6000", "GPU-00000000"],
    ]


def test_the_loaded_nccl_explains_a_collective_that_never_ends(verdict):
    gpus = {**SPINNING, "name": "NVIDIA GeForce RTX 5090", "sm": 120, "p2p": 5}
    report, found = verdict(ONE_COLLECTIVE.format(""), "hung", gpus, nccl="2.26.2+cuda12.2")
    assert (found[0], report["findings"][0]["ranks"]) == (("nccl-known-bug", "likely"), [])
    assert report["environment"]["nccl loaded"] == "2.26.2+cuda12.2"


def test_on_a_sound_machine_its_causes_stay_possible(verdict):
    _, found = verdict(ONE_COLLECTIVE.format(""), "inconclusive", SPINNING)
    assert found[0] == ("p2p-broken", "possible")


def test_with_no_recorder_even_a_bad_nccl_is_only_possible(verdict):
    gpus = {**SPINNING, "name": "NVIDIA GeForce RTX 5090", "sm": 120, "p2p": 5}
    source = ONE_COLLECTIVE.format("recorder=False")
    _, found = verdict(source, "inconclusive", gpus, nccl="2.26.2+cuda12.2")
    assert ("nccl-known-bug", "possible") in found


def test_data_parallel_in_a_copy_with_idle_gpus(verdict, lab):
    _, found = verdict(DATA_PARALLEL, "hung", {"load": 0}, ranks=0, flags=["--on-hang", "stop"])
    assert found[0] == ("p2p-broken", "likely")
    wait_for(lambda: "--force" in lab.output())
    assert not lab.report()["job"]["stopped_by_unhang"]


def test_a_copy_whose_gpus_cannot_be_read_is_inconclusive(verdict):
    report, _ = verdict(DATA_PARALLEL, "inconclusive", {"init": 9}, ranks=0)
    assert "nvml" in [item["source"] for item in report["unavailable"]]


@pytest.mark.parametrize(
    ("source", "ranks"),
    [(ONE_COLLECTIVE.format(""), 2), (ONE_COLLECTIVE.format("recorder=False"), 2), (DATA_PARALLEL, 0)],
    ids=["before a collective", "with no recorder", "before a copy"],
)
def test_a_long_honest_kernel_is_work(verdict, source, ranks):
    """--max-busy makes unhang say that it found the job busy, well after it would call a stall."""
    report, found = verdict(source, "hung", COMPUTING, ranks, flags=["--max-busy", "10"])
    assert found[0][0] == "slow-rank"
    assert "computing on GPU" in report["findings"][0]["evidence"][0]["text"]

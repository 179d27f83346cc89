"""What NCCL jobs leave behind: the watchdog's log and the flight recorder's dumps."""

import os
import pickle
from contextlib import suppress

import pytest

from tests.support.harness import variant, wait_for
from tests.support.nccl_jobs import WATCHDOG

pytestmark = [pytest.mark.slow, pytest.mark.torchrun]
NO_STACKS = {"TORCH_INCLUDE_STACK_TRACE": "0"}  # For stacks, torch first imports its whole compiler.
STALLED, MISMATCH = "rank-stalled", "collective-mismatch"


@pytest.fixture
def dumps(lab, monkeypatch):
    folder = lab.folder / "dumps"
    folder.mkdir()
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(folder / "trace_"))
    monkeypatch.setenv("TORCH_NCCL_DEBUG_INFO_PIPE_FILE", str(lab.folder / "dump_"))
    return folder


def ask_for_dump(dumps, rank):
    """The entries of a rank, through the pipe on which torch takes such requests."""
    path, pipe = dumps / f"trace_{rank}", dumps.parent / f"dump_{rank}.pipe"

    def ask():
        with suppress(OSError):  # Until the rank has opened it.
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
            os.write(descriptor, b"1")
            os.close(descriptor)
            return True

    def read():
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return pickle.loads(path.read_bytes())

    path.unlink(missing_ok=True)
    wait_for(ask, "the pipe")
    return wait_for(read, "a dump").get("entries", [])


def dump_once_there_are(count, dumps):
    for rank in range(2):
        wait_for(lambda rank=rank: len(ask_for_dump(dumps, rank)) >= count, "the calls")


@pytest.mark.parametrize(
    ("job", "ranks", "env", "causes", "culprits", "marked"),
    [
        ("loader_stuck.py", 2, {}, STALLED, [1], False),
        ("rank_only_barrier.py", 3, {}, MISMATCH, [0], True),
        variant("shape_mismatch.py", 3, {}, MISMATCH, [2], True),
    ],
    ids=["loader_stuck", "rank_only_barrier", "shape_mismatch"],
)
def test_after_a_timeout_the_dumps_and_the_log_agree(
    nccl, lab, dumps, job, ranks, env, causes, culprits, marked
):
    assert lab.finish(nccl.start(job, ranks, WATCHDOG | env)) != 0
    assert "Watchdog caught collective operation timeout" in lab.output()
    nccl.assert_blames(nccl.explain(dumps), causes, culprits, marked and job)
    nccl.assert_blames(nccl.explain(dumps, lab.output_path), causes, culprits, marked and job)
    top = nccl.explain(lab.output_path)["findings"][0]
    assert (top["cause"], top["ranks"]) == (causes, culprits), top


def test_after_a_timeout_in_one_call_the_transport_is_the_first_candidate(nccl, lab, dumps):
    """Only the GPUs' load could rule out a long kernel before the call."""
    assert lab.finish(nccl.start("training.py 5", env=WATCHDOG | {"RIG_STUCK_COLLECTIVE": "12"})) != 0
    for paths in ([dumps], [dumps, lab.output_path]):
        top = nccl.explain(*paths)["findings"][0]
        assert (top["cause"], top["confidence"], top["ranks"]) == ("transport-stalled", "possible", [])
    # The log does not give the job's size, so a rank that it does not show may be at fault too.
    found = {each["cause"]: each["confidence"] for each in nccl.explain(lab.output_path)["findings"]}
    assert ("transport-stalled" in found, set(found.values())) == (True, {"possible"})


@pytest.mark.parametrize("job", ["recv_first.py", variant("recv_first.py connected")])
def test_dumps_show_receives_that_wait_for_each_other(nccl, dumps, job):
    """Unless the ranks are connected, the receives block in NCCL and are recorded as completed."""
    nccl.start(job, env=NO_STACKS)
    dump_once_there_are(4 if "connected" in job else 1, dumps)
    nccl.assert_blames(nccl.explain(dumps), "send-recv-deadlock", [])


def test_dumps_and_log_of_a_healthy_job_blame_nobody(nccl, lab, dumps):
    script = """
        import os, time, torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(4, device="cuda"))
        time.sleep(3600)
    """
    lab.start(nccl.rig.command(nccl.rig.torchrun(lab.script(script))), env=NO_STACKS)
    for rank in range(2):
        wait_for(lambda rank=rank: any(entry["retired"] for entry in ask_for_dump(dumps, rank)), "the call")
    assert nccl.explain(dumps)["status"] == "ok"
    assert nccl.explain(dumps, lab.output_path)["findings"] == []


def test_the_watchdogs_abort_does_not_replace_the_cause(nccl, lab):
    assert lab.finish(nccl.watch("loader_stuck.py", env=WATCHDOG)) != 0
    assert "SIGABRT" in lab.output()
    assert not lab.report()["job"]["stopped_by_unhang"]
    nccl.assert_blames(lab.report(), "dataloader-stuck", [1], "loader_stuck.py")


def test_an_abort_that_is_not_the_watchdogs_is_a_crash(nccl, lab):
    script = """
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        dist.barrier()
        if rank == 0:
            os.abort()
        dist.barrier()
    """
    argv = nccl.rig.torchrun(lab.script(script))
    assert lab.finish(lab.watch(argv, unhang=nccl.rig.unhang)) != 0
    nccl.assert_blames(lab.report(), "rank-crashed", [0])

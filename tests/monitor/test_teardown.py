"""Which snapshots outlast a job's death, and real jobs whose waiters are aborted as by NCCL's watchdog."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.harness import Lab, torchrun, wait_for
from unhang.collect.agents import Agents
from unhang.diagnose.teardown import SETTLE_S, TEARDOWN_S, Teardown
from unhang.model.bundle import decode
from unhang.model.live import Agent, Group, Process, Snapshot

RANKS = [Agent(pid=10 + rank, rank=rank, started=1.0) for rank in range(2)]
JOB = """
    import os, time, torch.distributed as dist
    dist.init_process_group("gloo")
    open(f"pid{dist.get_rank()}", "w").write(str(os.getpid()))
    while dist.get_rank() and not os.path.exists("go"):
        time.sleep(0.2)
    while True:
        dist.barrier()
    """


def pair(clock, silent=False, **fields):
    agent = Agent(pid=10, rank=0, **fields)
    before = Snapshot(clock - 1, processes=[Process(10, agent=agent)])
    return before, Snapshot(clock, wall=1000, processes=[Process(10, agent=agent, agent_silent=silent)])


def waiting(deep=True, **options):
    teardown = Teardown()
    teardown.offer(*pair(5, **options), deep=deep)
    return teardown


def test_the_pair_outlasts_moves_before_and_after_an_abort():
    teardown = waiting()
    teardown.update(6, RANKS, [], moved=True)
    teardown.update(7, RANKS[1:], RANKS[:1], moved=False)
    teardown.update(9, RANKS[1:], RANKS[:1], moved=True)
    teardown.offer(*pair(12), deep=True)
    assert (teardown.failures, teardown.pair[1].clock) == (1, 5)


def test_a_real_move_drops_the_pair():
    teardown = waiting()
    teardown.update(6, RANKS, [], moved=True)
    teardown.update(6 + SETTLE_S, RANKS, [], moved=False)
    assert teardown.pair is None


@pytest.mark.parametrize(
    ("kept_is_deep", "silent", "clock"), [(True, False, 5), (False, True, 5), (False, False, 7)]
)
def test_a_pair_that_says_less_is_not_kept(kept_is_deep, silent, clock):
    teardown = waiting(kept_is_deep)
    teardown.offer(*pair(7, silent), deep=False)
    assert teardown.pair[1].clock == clock


def test_the_teardown_begins_when_an_open_call_times_out():
    teardown = waiting(nccl_open=True, moved=988, groups=[Group("0", "0-1", timeout_s=20)])
    teardown.update(12.9, RANKS, [], moved=False)
    assert teardown.failures == 0
    teardown.update(13, RANKS, [], moved=False)
    assert teardown.failures == 1


@pytest.mark.parametrize("restarted", [False, True])
def test_a_job_that_runs_on_leaves_its_failure_behind(restarted):
    teardown = waiting()
    teardown.update(6, RANKS[1:], RANKS[:1], moved=False)
    alive = [Agent(pid=20, rank=0, started=2.0)] if restarted else RANKS[1:]
    teardown.update(7 if restarted else 6 + TEARDOWN_S, alive, RANKS[:1], moved=not restarted)
    assert (teardown.failures, teardown.pair) == (0, None)


def test_a_sudden_death_is_dated_before_the_errors_that_it_causes(lab):
    rank, agents, began = lab.start(["sleep", "1000"]), Agents(lab.folder), time.time()
    (lab.folder / f"{rank.pid}.status").write_text(json.dumps({"pid": rank.pid, "rank": 0}))
    agents.refresh()
    rank.kill()
    rank.wait()
    launcher_fails_at = time.time()
    agents.refresh()
    assert began <= agents.departed[0].written < launcher_fails_at


@pytest.fixture
def stalled(tmp_path):
    lab = Lab(tmp_path)
    try:
        process = lab.watch(torchrun(lab.script(JOB)), "--stall-after", "3")
        wait_for(lambda: (lab.report() or {}).get("status") == "hung", "the alarm")
        yield lab, process
    finally:
        lab.close()


def test_an_aborted_waiter_leaves_the_evidence_of_the_wait(stalled):
    lab, process = stalled
    os.kill(int((lab.folder / "pid0").read_text()), signal.SIGABRT)
    assert lab.finish(process) == 1
    assert "moving again" not in lab.output()
    assert lab.output().count("unhang: hung") == 1
    bundle = decode(Path(lab.report()["bundle"]).read_bytes(), "bundle")
    node = bundle.watch.nodes[0]
    ranks = {p.agent.rank: p.agent for p in node.after.processes if p.agent and p.agent.rank is not None}
    assert (node.ended, node.before is not None, sorted(ranks), bundle.withdrawn) == (True, True, [0, 1], [])
    assert ranks[0].gloo_open


def test_a_job_that_recovers_has_its_alarm_withdrawn(stalled):
    lab, _ = stalled
    (lab.folder / "go").touch()
    wait_for(lambda: lab.report()["status"] == "ok", "the withdrawal")
    assert "moving again" in lab.output()
    assert [finding["ranks"] for finding in lab.report()["withdrawn"]] == [[1]]

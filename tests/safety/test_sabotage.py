"""Real jobs under a rule that is always wrong, and real hangs beside what only spins."""

import sys
from pathlib import Path

import pytest

from tests.live.test_healthy import HEALTHY
from tests.support.jobs import job
from tests.support.nccl_jobs import LONG_S, NcclJobs

pytestmark = pytest.mark.slow
SABOTAGED = [sys.executable, Path(__file__).parents[1] / "support/sabotaged.py"]
DEADLOCK = "dist.recv(torch.ones(1), 1 - me)"
NEVER = 1000


def assert_refused(lab, status):
    assert (status, lab.report()["job"]["stopped_by_unhang"]) == (0, False), lab.output()
    assert "DONE" in lab.output()
    assert "not stopping the job: " in lab.output()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("a thread that makes the missing call", marks=pytest.mark.quick),
        *(
            "a grandchild at work",
            "a checkpoint on a slow disk",
            "a busy loader worker",
            "an upload after the work",
        ),
    ],
)
def test_a_wrong_rule_stops_no_job_that_works(lab, name):
    assert_refused(lab, lab.run(job(lab, HEALTHY[name])[1], stall_after=NEVER, unhang=SABOTAGED)[0])


def test_a_wrong_rule_stops_no_job_whose_gpu_works(lab, rig):
    env = {"RIG_SLOW_SECONDS": str(LONG_S), "RIG_SLOW_MATMUL": "1", "RIG_SLOW_GPU": "0"}
    argv = NcclJobs(lab, rig, rig.forked).argv("ok_long_kernel.py", 2)
    assert_refused(lab, lab.run(argv, stall_after=NEVER, unhang=rig.command(SABOTAGED), env=env)[0])


def test_a_wrong_rule_relaunches_no_job_that_works(lab):
    argv = job(lab, HEALTHY["a long call in C"])[1]
    process = lab.watch(
        argv, "--fix", "--restarts", "1", unhang=SABOTAGED, env={"SABOTAGE_CAUSE": "port-in-use"}
    )
    assert_refused(lab, lab.finish(process))
    assert lab.report()["job"]["attempt"] == 1


def test_the_sabotage_does_stop_an_idle_job(lab):
    status, report = lab.run(job(lab, "threading.Event().wait()")[1], stall_after=NEVER, unhang=SABOTAGED)
    assert (status, report["summary"]) == (124, "A wrong rule says so")


def test_a_deadlock_is_stopped_beside_a_heartbeat_a_poller_and_chatty_logs(lab):
    body = f"""
        def chatter():
            with open(f"rank{{me}}.log", "w", buffering=1) as log:
                while not os.path.exists("never"):
                    print("still alive " * 40, file=log)
                    print("still alive " * 40, flush=True)
                    dist.distributed_c10d._get_default_store().set("beat", "still alive " * 40)
                    time.sleep(0.05)
        threading.Thread(target=chatter, daemon=True).start()
        {DEADLOCK}
        """
    status, report = lab.run(["sh", "-c", '"$@" | tee copy.txt', "sh", *job(lab, body)[1]])
    assert (status, report["findings"][0]["cause"]) == (124, "send-recv-deadlock")


def test_a_deadlock_is_stopped_only_once_a_child_has_finished_its_work(lab):
    body = f"""
        if me == 0:
            upload = "import time\\nend = time.time() + 15\\nwhile time.time() < end: pass"
            subprocess.Popen([sys.executable, "-c", upload + "\\nprint('UPLOADED')"])
        {DEADLOCK}
        """
    assert lab.run(job(lab, body)[1], stall_after=NEVER)[0] == 124
    output = lab.output()
    assert (
        output.index("not stopping the job: ") < output.index("UPLOADED") < output.index("unhang: stopping")
    )

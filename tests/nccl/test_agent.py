"""What watching does to a job: the variables that it sets, and the calls that the agent makes."""

import re
import sys

import pytest

from tests.support.harness import torchrun, wait_for
from tests.support.nccl_jobs import JOBS


def risky_calls(lab):
    return set((lab.folder / "risky_calls.txt").read_text().split())


@pytest.mark.parametrize(("chosen", "seen"), [(None, "1"), ("0", "0")])
def test_nccl_names_its_threads_unless_the_user_chose(lab, monkeypatch, chosen, seen):
    monkeypatch.delenv("NCCL_SET_THREAD_NAME", raising=False)
    script = lab.script("import os; print('names:', os.environ.get('NCCL_SET_THREAD_NAME'))")
    lab.run([sys.executable, script], env={"NCCL_SET_THREAD_NAME": chosen} if chosen else {})
    assert f"names: {seen}\n" in lab.output()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "env"),
    [("training.py 1", {"RIG_SLOW_MATMUL": "22", "RIG_SLOW_GPU": "0"}), ("ok_rank0_works.py save", {})],
    ids=["a long kernel", "rank 0 works alone"],
)
def test_a_healthy_job_is_asked_nothing_that_could_block(nccl, lab, job, env):
    nccl.assert_left_alone(f"spy.py {job}", env=env)
    assert risky_calls(lab) == set()


@pytest.mark.slow
def test_a_hung_job_is_asked_for_its_calls_and_gradients(nccl, lab):
    nccl.stopped("spy.py unused_parameters.py")
    assert risky_calls(lab) >= {"_dump_nccl_trace", "_check_reducer_finalized"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batches", "call"), [(1, "broadcast"), (3, "all_reduce")], ids=["rebuilding buckets", "in backward"]
)
def test_a_rank_that_holds_the_reducers_lock_still_tells_its_calls(lab, batches, call):
    _, report = lab.run([*torchrun(JOBS / "gloo_uneven.py"), batches])
    row = next(row for row in report["processes"] if (row["role"], row["rank"]) == ("rank", 1))
    assert report["status"] == "hung"
    assert [each["call"].partition("(")[0] for each in row["collectives"] if not each["finished"]] == [call]
    assert any(each["finished"] for each in row["collectives"])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "kept"), [("5", "5"), ("unset", "20")])
def test_the_recorder_has_the_size_that_the_script_chose(nccl, lab, size, kept):
    nccl.assert_left_alone(f"recorder_size.py nccl {size}")
    assert re.findall(r"kept (\d+) entries", lab.output()) == [kept, kept]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "size"), [("nccl", "0"), ("gloo", "0"), ("nccl", "5")])
def test_the_report_says_when_the_script_turned_the_recorder_off(nccl, lab, backend, size):
    nccl.watch(f"recorder_size.py {backend} {size} hangs")

    def has_verdict():
        return (report := lab.report()) and report["findings"] and report

    missing = wait_for(has_verdict, "a verdict")["unavailable"]
    said = any(item["source"] == "flight recorder" and "off" in item["reason"] for item in missing)
    assert said == (size == "0"), missing

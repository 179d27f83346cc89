"""Where NCCL's record of a call misleads. Each test has a twin that differs only in the point at issue."""

import pytest

pytestmark = pytest.mark.slow
LONG_KERNEL = {"RIG_SLOW_MATMUL": "1", "RIG_SLOW_GPU": "0"}
BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": "1"}


def calls_of(report, rank):
    return next(r["collectives"] for r in report["processes"] if (r["role"], r["rank"]) == ("rank", rank))


@pytest.mark.parametrize(
    ("job", "env"),
    [("odd_call.py", {}), ("odd_call.py after-batch", {}), ("odd_call.py", BLOCKING)],
    ids=["plain", "after batches, whose sends are never retired", "blocking, where nothing is retired"],
)
def test_finished_calls_do_not_hide_a_mismatch(nccl, job, env):
    report = nccl.stopped(job, 3, env)
    nccl.assert_blames(report, "collective-mismatch", [2], "odd_call.py")
    assert report["findings"][0]["confidence"] == "proven"


def test_blocking_waits_behind_a_long_kernel_are_healthy(nccl):
    nccl.assert_left_alone("ok_two_groups.py", 3, BLOCKING | LONG_KERNEL | {"RIG_SLOW_MATMUL": "5"})


def test_a_call_in_which_nccl_still_connects_is_unfinished(nccl):
    report = nccl.stopped("first_call.py sleeps")
    nccl.assert_blames(report, "rank-stalled", [1], "first_call.py")
    newest = calls_of(report, 0)[-1]
    assert newest["call"].startswith("all_reduce") and not newest["finished"]


def test_connecting_to_a_rank_that_works_is_healthy(nccl):
    nccl.assert_left_alone("first_call.py works")


def test_another_shape_with_the_same_count_is_healthy(nccl):
    nccl.assert_left_alone("other_shape.py 32", 3, LONG_KERNEL)


@pytest.mark.parametrize("asks", ["work", "event"])
def test_a_mismatch_behind_a_busy_poll_is_named(nccl, asks):
    nccl.assert_blames(nccl.stopped(f"polling.py {asks} odd", 3), "collective-mismatch", [2], "polling.py")


def test_a_busy_poll_behind_a_long_kernel_is_healthy(nccl):
    nccl.assert_left_alone("polling.py work", 2, LONG_KERNEL)


def test_another_count_is_a_mismatch(nccl):
    nccl.assert_blames(nccl.stopped("other_shape.py 33", 3), "collective-mismatch", [2], "other_shape.py")


def test_nccl_calls_of_the_same_number_do_not_hide_a_mismatch_on_gloo(nccl):
    nccl.assert_blames(nccl.stopped("two_backends.py odd", 3), "collective-mismatch", [2], "two_backends.py")


def test_a_rank_that_is_late_on_one_of_two_backends_is_healthy(nccl):
    nccl.assert_left_alone("two_backends.py late", 3)


def test_host_work_beside_open_calls_on_two_groups_is_healthy(nccl):
    nccl.assert_left_alone("async_on_two_groups.py works", env={"RIG_SLOW_SECONDS": "15"})


def test_waiting_for_open_calls_on_two_groups_is_a_mismatch(nccl):
    nccl.assert_blames(nccl.stopped("async_on_two_groups.py waits"), "collective-mismatch", [])

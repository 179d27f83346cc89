"""Verdicts from NCCL dumps, in each form that torch writes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.dumps import START_S, TIMEOUT_S, Job, explain, sure

FORMS = ["pickle", "json", "only-active"]
every_form = pytest.mark.parametrize("form", FORMS)


def grid():
    """Eight ranks: tensor groups 1 and 2, and pipelines 3 to 6."""
    return Job(8, [0, 1, 2, 3], [4, 5, 6, 7], [0, 4], [1, 5], [2, 6], [3, 7])


@every_form
def test_a_finished_job_is_ok(form):
    report = explain(grid().files(form))
    assert (report.status, report.findings) == ("ok", [])


@every_form
def test_the_rank_that_never_came_is_blamed(form):
    report = explain(Job(4).wait([0, 1, 3], line=33).files(form))
    assert (report.status, sure(report)) == ("hung", [("rank-stalled", [2])])
    assert [row.waits_for_ranks for row in report.processes] == ["2", "2", "", "2"]
    assert [row.culprit for row in report.processes] == [False, False, True, False]
    last = report.processes[0].collectives[-1]
    assert (last.seq, last.call, last.finished) == (2, "all_reduce(float32[4])", False)
    assert form == "json" or report.processes[0].location.line == 33


@every_form
def test_a_lone_caller_does_not_convict_all_the_others(form):
    report = explain(Job(4).wait([0]).files(form))
    assert report.status == "inconclusive"
    guesses = [(finding.cause, finding.ranks) for finding in report.findings]
    assert guesses[0] == ("collective-mismatch", [0])
    assert ("rank-stalled", [1, 2, 3]) in guesses


def test_the_default_group_may_list_no_ranks():
    job = Job(3).wait([0], "recv", peer=1).wait([2], "send", peer=1)
    files = {name: data.replace(b'"[0, 1, 2]"', b'"[]"') for name, data in job.files("json").items()}
    assert sure(explain(files)) == [("rank-stalled", [1])]


@every_form
def test_waits_are_followed_through_overlapping_groups(form):
    job = Job(5, [0, 1], [1, 2], [2, 3]).wait([2], group=3).wait([1], group=2).wait([0], group=1).wait([4])
    assert sure(explain(job.files(form))) == [("rank-stalled", [3])]


@every_form
def test_a_rank_held_by_a_peers_queue_is_not_blamed(form):
    """Rank 2's call has been issued by rank 1, but behind one that waits for rank 0."""
    job = Job(4, [0, 1], [1, 2], [2, 3]).wait([1], group=1).wait([1, 2], group=2).wait([3], group=3)
    assert sure(explain(job.files(form))) == [("rank-stalled", [0])]


@every_form
def test_two_separate_faults_are_both_found(form):
    job = grid().wait([0, 2, 3], group=1).wait([4, 5, 6], group=2)
    assert sure(explain(job.files(form))) == [("rank-stalled", [1, 7])]


@every_form
def test_a_rank_whose_gpu_failed_is_not_taken_to_be_waiting(form):
    job = grid().wait([6], group=2).call([4, 5, 7], group=2).wait([6], "recv", group=5, peer=2)
    job.wait([4, 5, 7], group=2).wait([0, 1, 2, 3])
    report = explain(job.files(form))
    assert sure(report) == [("rank-stalled", [6])]
    assert report.findings[1].cause == "gpu-fault"


@every_form
def test_a_receive_posted_ahead_does_not_excuse_a_rank(form):
    job = grid()
    for rank in range(4):
        job.wait([rank], "recv", group=3 + rank, peer=rank + 4)
    job.wait([0, 1, 3], group=1).wait([4, 5, 6, 7])
    assert sure(explain(job.files(form))) == [("rank-stalled", [2])]


@every_form
def test_a_pipeline_is_followed_to_its_silent_stage(form):
    job = Job(8, [1, 3, 5, 7])
    for rank in (5, 7):
        job.wait([rank], "recv", group=1, peer=rank - 2)
    assert sure(explain(job.wait([1], "send", group=1, peer=3).files(form))) == [("rank-stalled", [3])]


@every_form
def test_a_rank_that_waits_for_its_gpu_to_log_is_not_blamed(form):
    job = Job(4).wait([0, 1, 2]).wait([1, 2]).wait([1, 2])
    assert sure(explain(job.files(form))) == [("rank-stalled", [3])]
    job = Job(4).wait([0, 1, 2, 3]).wait([1, 2, 3])
    assert sure(explain(job.files(form))) == []


@every_form
def test_a_rank_that_alone_stopped_issuing_calls_is_blamed(form):
    assert sure(explain(Job(4).wait(range(4)).wait([0, 1, 3]).files(form))) == [("rank-stalled", [2])]


@every_form
def test_timing_shows_the_gpu_that_never_started(form):
    job = Job(4).call([0, 2, 3], state="started").wait([1])
    assert sure(explain(job.files(form))) == [("rank-stalled", [1])]


@every_form
def test_all_in_one_call_blames_nobody(form):
    report = explain(Job(4).wait(range(4)).wait(range(4), "broadcast").files(form))
    assert report.status == "inconclusive"
    assert "p2p-broken" in [finding.cause for finding in report.findings]
    assert not any(finding.ranks or finding.confident for finding in report.findings)


@every_form
@pytest.mark.parametrize("odd", [{"op": "broadcast"}, {"size": 5}, {"dtype": "Half"}])
def test_the_minority_in_a_mismatch_is_blamed(form, odd):
    report = explain(Job(4).wait([0, 2, 3]).wait([1], line=21, **odd).files(form))
    assert sure(report) == [("collective-mismatch", [1])]
    assert form == "json" or report.findings[0].location.line == 21


@pytest.mark.parametrize("op", ["all_to_all", "scatter", "gather"])
def test_sizes_may_differ_in_some_calls(op):
    assert sure(explain(Job(3).wait([0, 1], op).wait([2], op, size=9).files())) == []


def test_a_tie_blames_the_users_call_over_ddps_or_else_nobody():
    assert sure(explain(Job(2).wait([0], ddp=True).wait([1], size=1).files())) == [
        ("collective-mismatch", [1])
    ]
    assert sure(explain(Job(2).wait([0]).wait([1], size=1).files())) == [("collective-mismatch", [])]


def test_a_mismatch_that_the_job_got_past_is_no_alarm():
    job = Job(3).call([0, 1], "broadcast").call([2], "broadcast", dtype="Int").call(range(3))
    assert explain(job.files()).status == "ok"


@every_form
def test_a_rank_that_skipped_to_another_group_is_blamed(form):
    job = grid().wait([0, 2, 3], group=1).wait([1, 4, 5, 6, 7], line=40)
    assert sure(explain(job.files(form))) == [("collective-mismatch", [1])]


@every_form
def test_groups_in_opposite_orders(form):
    job = Job(3, [0, 1, 2]).wait([0, 1]).wait(range(3), group=1).wait([2])
    assert sure(explain(job.files(form))) == [("collective-mismatch", [2])]
    job = Job(3, [0, 1, 2]).call([0, 1]).call(range(3), group=1).call([2])
    assert explain(job.files(form)).status == "ok"


@every_form
def test_two_sends_deadlock_unless_they_are_batched(form):
    job, batched = Job(2), Job(2)
    for rank in (0, 1):
        job.wait([rank], "send", peer=1 - rank).wait([rank], "recv", peer=1 - rank)
        batched.batch(rank, [("send", 1 - rank), ("recv", 1 - rank)], state="scheduled")
    assert sure(explain(job.files(form))) == [("send-recv-deadlock", [])]
    assert sure(explain(batched.files(form))) == []


@every_form
def test_the_members_of_a_finished_batch_are_finished(form):
    job = Job(3)
    for _ in range(3):
        for rank in range(3):
            job.batch(rank, [("send", (rank + 1) % 3), ("recv", (rank - 1) % 3)])
    assert explain(job.files(form)).status == "ok"
    job.batch(0, [("send", 1), ("recv", 2)], state="scheduled")
    job.batch(1, [("send", 2), ("recv", 0)], state="scheduled")
    assert sure(explain(job.files(form))) == [("rank-stalled", [2])]


@every_form
def test_a_receive_stays_open_though_a_later_send_has_finished(form):
    job = Job(4).wait([1], "recv", peer=0).call([1], "send", peer=2).call([2], "recv", peer=1)
    assert sure(explain(job.wait([2], "recv", peer=1).files(form))) == [("rank-stalled", [0])]


@every_form
def test_a_count_of_sends_is_not_read_as_one_of_collectives(form):
    job = Job(4)
    for _ in range(20):
        job.call([2], "send", peer=3).call([3], "recv", peer=2)
    assert sure(explain(job.wait([0, 1, 2]).files(form))) == [("rank-stalled", [3])]


def test_a_rank_that_came_after_the_timeout_is_slow():
    job, in_time = Job(3).wait([0, 2]), Job(3).wait([0, 2])
    job.now += TIMEOUT_S + 5
    in_time.now += TIMEOUT_S - 5
    assert sure(explain(job.wait([1]).files())) == [("slow-rank", [1])]
    assert sure(explain(in_time.wait([1]).files())) == []


def test_a_wrong_clock_makes_no_rank_slow():
    job = Job(3).wait(range(3))
    for entry in job.entries[1]:
        entry["time_created_ns"] += 2 * TIMEOUT_S * 10**9
    assert sure(explain(job.files())) == []


@every_form
@pytest.mark.parametrize("steps", [[30, 60, 90, 120], [5, 6, 7, 8], [40, 90, 90, 90], [5, 6]])
def test_dumps_of_a_moving_job_blame_nobody(form, steps):
    job = Job(len(steps))
    for rank, count in enumerate(steps):
        for _ in range(count):
            job.call([rank])
        job.wait([rank])
    report = explain(job.files(form))
    assert (report.status, sure(report)) == ("inconclusive", [])


@every_form
@pytest.mark.parametrize("empty", [False, True])
def test_a_missing_or_empty_dump_is_evidence(form, empty):
    files = grid().wait([4, 5, 6], group=2).wait([0, 1, 2, 3]).files(form, without=[7])
    if empty:
        files[next(iter(files)).replace("_0", "_7")] = b""
    report = explain(files | {"dumps/stderr_9.log": b""})
    assert sure(report) == [("rank-stalled", [7])]
    assert report.processes[-1].doing == ("left an empty dump" if empty else "left no dump")


@every_form
@pytest.mark.parametrize("lost", [0, 4, 5])
def test_a_lost_dump_of_a_waiting_rank_does_not_move_the_blame(form, lost):
    job = grid().wait([4, 5, 6], group=2).wait([0, 1, 2, 3])
    assert sure(explain(job.files(form, without=[lost]))) == [("rank-stalled", [7])]


def test_a_lost_dump_in_the_middle_of_a_chain_is_only_suspected():
    job = Job(4, [0, 1], [1, 2, 3]).wait([1], group=1).wait([2, 3], group=2)
    assert sure(explain(job.files(without=[1]))) == []


def test_one_machines_dumps_do_not_convict_the_other_machine():
    report = explain(Job(8).wait(range(8)).files(without=range(4, 8)))
    assert (report.status, sure(report)) == ("inconclusive", [])
    assert "ranks 4-7" in report.unavailable[0].reason


def test_missing_dumps_of_a_finished_job_are_unknown_not_healthy():
    report = explain(Job(4).files(without=[1]))
    assert (report.status, report.findings) == ("inconclusive", [])


def test_only_empty_dumps_say_how_to_get_better_ones():
    report = explain({"trace_0": b"", "trace_1": b""})
    assert report.status == "inconclusive"
    assert any("TORCH_FR_BUFFER_SIZE" in item.reason for item in report.unavailable)


def test_the_latest_of_two_runs_is_judged():
    first = Job(4).wait([0, 1, 2]).files(folder="a")
    second = Job(4, start_s=START_S + 60).wait([0, 2, 3]).files(folder="b", without=[1])
    assert sure(explain(first | second)) == [("rank-stalled", [1])]


def test_a_leftover_of_an_earlier_run_counts_as_missing():
    earlier = Job(4).call(range(4)).call(range(4)).wait([1], "broadcast").files()
    latest = Job(4, start_s=START_S + 86400).wait([0, 2, 3]).files(without=[1])
    assert sure(explain(earlier | latest)) == [("rank-stalled", [1])]


def test_folders_of_nodes_and_copies_in_two_forms_are_joined():
    job = Job(4).wait([0, 1, 2])
    files = job.files(folder="n0", without=[2, 3]) | job.files(folder="n1", without=[0, 1])
    report = explain(files | job.files("json", folder="json"))
    assert (sure(report), report.notes) == ([("rank-stalled", [3])], [])


@given(st.data())
def test_whatever_the_groups_only_the_rank_that_stopped_is_blamed(data):
    """Ranks run one program. Each queues a few calls past its first that cannot finish."""
    size = data.draw(st.integers(2, 7))
    subsets = st.sets(st.integers(0, size - 1), min_size=2).map(sorted)
    job = Job(size, *data.draw(st.lists(subsets, max_size=4)))
    culprit = data.draw(st.integers(0, size - 1))
    room = dict(enumerate(data.draw(st.lists(st.integers(1, 3), min_size=size, max_size=size)))) | {
        culprit: 0
    }
    behind = {culprit}
    for group in [*data.draw(st.lists(st.integers(0, len(job.groups) - 1), max_size=12)), 0]:
        members = job.groups[group]
        if behind.isdisjoint(members):
            job.call(members, group=group)
            continue
        behind.update(members)
        issuing = [rank for rank in members if room[rank]]
        room.update((rank, room[rank] - 1) for rank in issuing)
        job.wait(issuing, group=group)
    assert sure(explain(job.files(data.draw(st.sampled_from(FORMS))))) == [("rank-stalled", [culprit])]

import socket

import pytest

from tests.support import reports
from tests.support.webhook import SECRET, webhook
from unhang.model.errors import InputError
from unhang.model.report import Report
from unhang.supervise.notify import Notifier

pytestmark = pytest.mark.usefixtures("no_proxy")
PATIENT_S = 60
BUSY = Report(status="busy", summary="Rank 1 is working.")


def deliver(*sent, answer=200, deadline_s=PATIENT_S, change_url=str):
    warnings = []
    with webhook(answer) as server:
        notifier = Notifier(change_url(server.url), warnings.append, deadline_s)
        for report in sent:
            notifier.send(report)
        notifier.close()
    return server, warnings


def test_a_verdict_is_posted_as_slack_takes_it():
    server, warnings = deliver(reports.mismatch())
    [post], [(path, headers)] = server.posts, server.heard
    assert (path, headers["Content-Type"], warnings) == (f"/hook/{SECRET}", "application/json", [])
    assert (post["status"], post["cause"], post["ranks"]) == ("hung", "collective-mismatch", [1])
    for part in (
        "hung for 6 s. Rank 1 calls all_reduce",
        "rank 1  train.py:19 in log_loss",
        "Fix: Make every",
    ):
        assert part in post["text"]


def test_each_new_verdict_is_posted_once_and_in_order():
    later, relaunched = reports.mismatch(), reports.mismatch()
    later.stalled_s, later.job.stopped_by_unhang = 600, True
    relaunched.job.attempt = 2
    first = reports.mismatch()
    server, _ = deliver(first, later, reports.mismatch(4, 2), first, relaunched, BUSY, BUSY, first)
    assert [(post["status"], post["ranks"], post["attempt"]) for post in server.posts] == [
        ("hung", [1], 1),
        ("hung", [2], 1),
        ("hung", [1], 2),
        ("busy", [], 1),
        ("hung", [1], 1),
    ]


def test_a_healthy_job_posts_nothing():
    assert deliver(BUSY, Report(status="ok"))[0].posts == []


def test_a_jobs_text_pages_nobody_and_leaks_no_token():
    server, _ = deliver(reports.with_text(reports.full(), " <!channel> @all ``` hf_" + "a" * 30))
    text = server.posts[0]["text"]
    assert "&lt;!channel&gt;" in text
    assert not any(part in text for part in ("<", "@all", "hf_a"))
    assert text.count("```") == 2


@pytest.mark.parametrize("answer", ["silence", "trickle"])
def test_a_server_that_never_finishes_is_left_behind(answer):
    _, warnings = deliver(reports.mismatch(), reports.mismatch(4, 2), answer=answer, deadline_s=0.5)
    assert warnings == ["--notify: a verdict was not delivered: no answer within 0.5 s"]


def test_send_does_not_wait_for_the_answer():
    warnings = []
    with webhook("silence") as server:
        notifier = Notifier(server.url, warnings.append, 10_000)
        notifier.send(reports.mismatch())
        assert warnings == []
        server.answer = 200


@pytest.mark.parametrize(
    ("answer", "reason"), [(404, "404"), (500, "500"), (302, "302"), ("echo", "BadStatus")]
)
def test_a_refusal_is_told_once_without_the_url_and_not_followed(answer, reason):
    server, [warning] = deliver(reports.mismatch(), reports.mismatch(4, 2), answer=answer)
    assert reason in warning and SECRET not in warning
    assert [path for path, _ in server.heard] == [f"/hook/{SECRET}"] * 2


def test_a_dead_endpoint_raises_nothing():
    warnings = []
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        notifier = Notifier(f"http://127.0.0.1:{deaf.getsockname()[1]}/{SECRET}", warnings.append, PATIENT_S)
        notifier.send(reports.mismatch())
        notifier.close()
    [warning] = warnings
    assert "refused" in warning and SECRET not in warning


def test_https_is_never_downgraded():
    server, [warning] = deliver(reports.mismatch(), change_url=lambda url: url.replace("http", "https"))
    assert "TLS failed" in warning and server.posts == []


def test_a_login_in_the_url_becomes_a_header():
    server, _ = deliver(reports.mismatch(), change_url=lambda url: url.replace("//", "//ann:p%40ss@"))
    assert server.heard[0][1]["Authorization"] == "Basic YW5uOnBAc3M="


@pytest.mark.parametrize(
    "url",
    [
        "",
        "hook/{}",
        "file:///{}",
        "http:///{}",
        "http://127.0.0.1:x/{}",
        "http://[/{}",
        "http://127.0.0.1/a {}",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match="--notify needs") as refusal:
        Notifier(url.format(SECRET))
    assert SECRET not in str(refusal.value)

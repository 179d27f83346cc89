"""Verdicts from the dumps of real Gloo jobs."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.dumps import explain, sure

JOB = Path(__file__).with_name("gloo_job.py")
CASES = {
    "healthy": ("ok", []),
    "moving": ("inconclusive", []),
    "chain": ("hung", [("rank-stalled", [2])]),
    "first_call": ("hung", [("rank-stalled", [2])]),
    "mismatch": ("hung", [("collective-mismatch", [1])]),
    "skipped": ("hung", [("collective-mismatch", [0])]),
    "timed_out": ("hung", [("rank-stalled", [1])]),
    "late": ("hung", [("slow-rank", [1])]),
}
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the job forks its ranks")


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    subprocess.run([sys.executable, JOB, folder, *CASES], check=True, timeout=240)
    return lambda case, form: {str(path): path.read_bytes() for path in (folder / case / form).iterdir()}


@pytest.mark.parametrize("form", ["pickle", "json"])
@pytest.mark.parametrize("case", CASES)
def test_verdict(dumps, case, form):
    report = explain(dumps(case, form))
    assert (report.status, sure(report)) == CASES[case]


@pytest.mark.parametrize("case", ["mismatch", "late"])
def test_the_location_is_the_users_line(dumps, case):
    location = explain(dumps(case, "pickle")).findings[0].location
    assert Path(location.file) == JOB
    assert JOB.read_text().splitlines()[location.line - 1].endswith(f"# {case}")


def test_the_last_ranks_dump_cannot_be_missed_so_nobody_is_blamed(dumps):
    files = {name: data for name, data in dumps("chain", "pickle").items() if not name.endswith("2")}
    report = explain(files)
    assert (report.status, sure(report)) == ("inconclusive", [])

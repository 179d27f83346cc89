"""What the tests of several nodes share."""

import json
import re
import shutil
from pathlib import Path

from unhang.facts.trim import trim_for_sending
from unhang.model.bundle import decode
from unhang.rules.verdict import judge

JOBS = Path(__file__).with_name("jobs.py")


def install_job(folder):
    shutil.copy(JOBS, folder / "train.py")


def line_of(mark):
    lines = JOBS.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def alarms(output):
    return re.findall(r"unhang: (?:hung|failed)\b.*", output)


def check(report, status, cause, ranks, mark=None):
    top = report["findings"][0] if report["findings"] else {}
    assert (report["status"], top.get("cause"), top.get("ranks")) == (status, cause, ranks), report["summary"]
    if mark:
        assert top["location"]["line"] == line_of(mark)


def check_cut_down(report):
    """The evidence of a very large job is cut down, which must not change its verdict."""
    bundle = decode(Path(report["bundle"]).read_bytes(), "bundle")
    whole = judge(bundle).findings[0]
    bundle.watch.nodes = [trim_for_sending(node, 16_384) for node in bundle.watch.nodes]
    cut = judge(bundle).findings[0]
    assert (cut.summary, cut.confidence, cut.location) == (whole.summary, whole.confidence, whole.location)


def hosts_by_rank(report):
    return {row["rank"]: row["host"] for row in report["processes"] if row["role"] == "rank"}

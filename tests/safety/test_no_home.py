"""A container's user may have no name, no home, or one that cannot be written."""

import json
import os
import sys

import pytest

from tests.support.harness import UNHANG

# The namespace gives it an id that no password file knows, and takes root's right to write anywhere.
STRANGER = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]


@pytest.fixture(params=["no home", "a read-only home"])
def unhang(request, lab, monkeypatch):
    for name in [
        name for name in os.environ if name.startswith(("UNHANG_", "XDG_", "HOME", "USER", "LOGNAME"))
    ]:
        monkeypatch.delenv(name)
    (lab.folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(lab.folder / "tmp"))
    if request.param == "a read-only home":
        (lab.folder / "home").mkdir(mode=0o500)
        monkeypatch.setenv("HOME", str(lab.folder / "home"))
    return [*STRANGER, *UNHANG]


@pytest.mark.parametrize("flags", [[], ["--fix"]], ids=["run", "fix"])
def test_run_gives_its_verdict_and_saves_the_bundle(lab, unhang, flags):
    status = lab.finish(lab.watch([sys.executable, "-c", "1 / 0"], *flags, unhang=unhang))
    report = lab.report()
    assert (status, report["findings"][0]["cause"]) == (1, "rank-crashed"), lab.output()
    assert report["bundle"].startswith(str(lab.folder / "tmp")) and os.path.exists(report["bundle"])
    assert "internal error" not in lab.output()


def test_doctor_works(lab, unhang):
    assert lab.finish(lab.start([*unhang, "doctor", "--json", lab.report_path])) in (0, 1), lab.output()
    assert "please report" not in json.dumps(lab.report())
    assert not (lab.folder / "~").exists()

import re
from pathlib import Path

import pytest

from tests.gpu.machine import ON_THE_RIG, ONE_GPU, ThisMachine, save
from tests.support.nccl_jobs import NcclJobs


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A GPU is seldom at hand, so a test that skips on one must not pass for a test that ran."""
    report = yield
    if report.skipped and not ON_THE_RIG:
        report.outcome, report.longrepr = "failed", f"skipped on a GPU machine: {report.longrepr}"
    return report


@pytest.fixture
def nccl(lab, monkeypatch, request):
    """Runs jobs on the one GPU, and saves what they leave, also when the test fails."""
    for name, value in ONE_GPU.items():
        monkeypatch.setenv(name, value)
    yield NcclJobs(lab, ThisMachine())
    folder = re.sub(r"\W+", "_", request.node.name).removeprefix("test_").strip("_")
    for path in (lab.output_path, lab.report_path, lab.folder / "dumps"):
        save(f"{folder}/{path.name}", path)
    if bundle := (lab.report() or {}).get("bundle"):
        save(f"{folder}/bundle.unhang", Path(bundle))

"""Runs NCCL jobs, on the rig or on a GPU, and checks the verdicts on them."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.harness import DEADLINE_S, UNHANG, marked_line, wait_for

JOBS = Path(__file__).parents[1] / "nccl/jobs"
STALL_AFTER_S = 4
# Long enough for the stall clock to run out, and for several samples after it.
LONG_S = 12
STOPPED = 124
# After a timeout the watchdog gives the ranks four times this long to dump, and then aborts.
WATCHDOG = {"TIMEOUT_S": "20", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2500"}


def cases(table, **marked):
    """A test's parameters. Each keyword is a marker, with the names of the cases that get it."""
    marks = {name: [] for name in table}
    for marker, names in marked.items():
        for name in names.split():
            marks[name].append(getattr(pytest.mark, marker))
    return [pytest.param(case, id=name, marks=marks[name]) for name, case in table.items()]


class NcclJobs:
    """A job is a script of tests/nccl/jobs with its arguments, such as "training.py 5"."""

    def __init__(self, lab, rig, launch=None):
        self.lab, self.rig, self.launch = lab, rig, launch or rig.torchrun

    def argv(self, job, ranks):
        """With no ranks, it is one plain process. A script from elsewhere comes in a list."""
        words = job if isinstance(job, list) else [JOBS / w if w.endswith(".py") else w for w in job.split()]
        return self.launch(words[0], ranks, *words[1:]) if ranks else [self.rig.python, *words]

    def start(self, job, ranks=2, env=None):
        """Without unhang."""
        return self.lab.start(self.rig.command(self.argv(job, ranks)), env=env)

    def watch(self, job, ranks=2, env=None):
        flags = ("--stall-after", str(STALL_AFTER_S))
        return self.lab.watch(self.argv(job, ranks), *flags, unhang=self.rig.unhang, env=env)

    def run(self, job, ranks=2, env=None):
        env = {"RIG_SLOW_SECONDS": str(LONG_S), **(env or {})}
        return self.lab.run(self.argv(job, ranks), stall_after=STALL_AFTER_S, unhang=self.rig.unhang, env=env)

    def stopped(self, job, ranks=2, env=None):
        """The report on a job that unhang must stop."""
        status, report = self.run(job, ranks, env)
        assert (status, report["status"]) == (STOPPED, "hung"), self.lab.output()
        wait_for(lambda: not self.lab.processes(), "the job's processes to end", deadline_s=30)
        return report

    def reported(self, job, ranks=2, env=None):
        """The report on a job that hangs, and that may be unsafe to stop."""
        process = self.watch(job, ranks, env)

        def is_hung():
            assert process.poll() is None, self.lab.output()
            return (report := self.lab.report()) and report["status"] == "hung" and report

        return wait_for(is_hung, "a report of the hang")

    def assert_left_alone(self, job, ranks=2, env=None):
        status, report = self.run(job, ranks, env)
        assert (status, report["status"], report["withdrawn"]) == (0, "ok", []), self.lab.output()
        assert "DONE" in self.lab.output()

    def explain(self, *paths):
        argv = [*UNHANG, "explain", *paths, "--json", "-"]
        result = subprocess.run(argv, capture_output=True, text=True, timeout=DEADLINE_S)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    @staticmethod
    def assert_blames(report, causes, ranks, marked_in=None):
        """`causes` is one id or several. `ranks` None takes any; `marked_in` is the script with "# here"."""
        assert report["findings"], report["summary"]
        top = report["findings"][0]
        assert top["cause"] in causes.split(), top
        assert top["confidence"] != "possible", top
        assert ranks is None or sorted(top["ranks"]) == ranks, top
        assert top["fixes"]
        if marked_in:
            assert top["location"], top
            place = (Path(top["location"]["file"]).name, top["location"]["line"])
            assert place == (marked_in, marked_line(JOBS / marked_in)), top

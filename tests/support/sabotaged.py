"""The unhang command, with its rules replaced by one that calls every pause a proven hang."""

import os

from unhang.cli.main import main
from unhang.rules import registry, stillness
from unhang.rules.hypothesis import Hypothesis


def always_proven(job):
    # Under --fix it names a cause that has a repair.
    found = Hypothesis(os.environ.get("SABOTAGE_CAUSE", "collective-mismatch"), "a wrong rule says so")
    found.despite_work = True
    return [found.proven()] if job.running else []


registry.from_the_job = always_proven
stillness.reason_to_hold = lambda *_: None
main()

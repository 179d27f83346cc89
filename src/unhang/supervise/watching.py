"""Gives a launched attempt its supervisor."""

from unhang.model.faults import caught
from unhang.supervise.attempt import Attempt, AttemptResult


def watch(attempt: Attempt) -> AttemptResult | None:
    """None after a fault of our own: whatever has gone wrong, the job runs on and its status is told."""
    with caught("the watch, which has ended"):
        # Imported only now, so that the job's start does not wait for the rules.
        if attempt.settings.shared_dir or "SLURM_JOB_ID" in attempt.env:
            from unhang.supervise.cluster_supervisor import supervisor_for

            return supervisor_for(attempt).run()
        from unhang.supervise.supervisor import Supervisor

        return Supervisor(attempt).run()
    attempt.processes.ended.wait()
    return None

"""Where a scheduler has put this supervisor, in terms that fit any scheduler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    job: str = ""  # Empty without a scheduler. It changes when a job is requeued, and is safe in a file name.
    launch: str = ""  # Shared by the tasks that were started together, and never used again.
    task: int = 0
    tasks: int = 1
    nodes: int = 1  # Allotted to the job, whether or not a task runs there.

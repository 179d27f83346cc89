"""What the monitor asks of whatever takes its samples: one node's watcher, or a cluster's rounds."""

import math
from dataclasses import dataclass
from typing import Protocol

from unhang.model.bundle import Bundle


@dataclass(frozen=True)
class Pace:
    """How closely to look."""

    quiet: bool = False  # Nobody who is awaited worked at the last sample.
    deep: bool = False  # Read the recorded calls too, which asks CUDA and takes torch's locks.
    at_once: bool = False  # A verdict waits for this sample.
    soon: bool = False  # A stop waits for the next one, which must cover a new stretch of time.
    alarmed: bool = False
    limit_at: float = math.inf  # When --max-busy passes. No sign in the job would tell of that.


@dataclass(frozen=True)
class Sample:
    bundle: Bundle  # Its watch has two snapshots of each running node, with no counter moved between them.
    deep: bool = False
    moved_ago_s: float | None = None  # Set where the source could not see all moves since its last sample.


class SampleSource(Protocol):
    pace: Pace  # Set by the monitor.

    @property
    def failures(self) -> int:
        """How many signs there are that the job is dying. It returns to 0 if the job runs on."""

    def poll(self) -> bool:
        """Whether the job has moved since the last call."""

    def sample(self) -> Sample | None:
        """None unless one is due, and the job has stayed still while it was taken."""

"""One rank, as one source saw it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from unhang.facts.job.calls import Call, ProcessGroup
from unhang.facts.job.departures import Departure
from unhang.facts.job.processes import JobProcess
from unhang.facts.job.waits import Wait
from unhang.model.live import Agent


class Source(Enum):
    LIVE = "stack"
    DUMP = "flight recorder"
    LOG = "log"
    MACHINE = "machine"


class Presence(Enum):
    """A rank of which there is no evidence has no Rank at all: that is not absence."""

    RUNNING = auto()
    EXITED = auto()
    SILENT = auto()  # It left nothing, where nearly all of its peers did.


@dataclass(eq=False, slots=True)
class Rank:
    number: int  # Negative for a process whose rank is not known, as in a pasted stack.
    source: Source
    presence: Presence = Presence.RUNNING
    calls: list[Call] = field(default_factory=list)  # Oldest first.
    open: list[Call] = field(default_factory=list)  # The unfinished part of that.
    issued: dict[ProcessGroup, int] = field(default_factory=dict)  # Its last collective in each group.
    recorded: bool = False  # Its calls are known, so one that is not among them was not made.
    has_gaps: bool = False  # Its earliest calls are not, so its sends and receives cannot be counted.
    wait: Wait | None = None  # None where nothing shows what its Python does.
    inside: Call | None = None  # The call that its Python has not returned from.
    process: JobProcess | None = None
    departure: Departure | None = None
    remark: str = ""  # What shows that it is silent or idle.

    @property
    def agent(self) -> Agent | None:
        return self.process.agent if self.process else self.departure.agent if self.departure else None

    @property
    def is_elsewhere(self) -> bool:
        """Whether it is seen not to be waiting for its peers."""
        return self.presence is Presence.EXITED or (self.wait is not None and not self.wait.on_peers)

    def count(self, counter: str) -> int:
        return self.agent.counters.get(counter, 0) if self.agent else 0

"""The oracle: runs a program by the rules of CUDA's streams and NCCL, until nothing can move.

- A call or a kernel returns at once, and starts on the GPU after what its rank's stream holds.
- A communicator runs its calls one at a time. An async call joins the rank's stream only at its wait.
- The Nth collective of a group ends once all members have started theirs, with one kind and size.
- The Nth send between two ranks and the Nth receive end together, if their sizes agree.
- The host blocks in a barrier and in `.item()` for its stream, and in `synchronize` for its whole GPU.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tests.generated.programs import Step

NEVER_RETURN = ("sleep", "raise", "kill", "destroy")


class Meeting(NamedTuple):
    """The Nth collective of a group, or its Nth transfer from one rank to another."""

    group: int
    channel: tuple[int, int] | None  # The sender and the receiver.
    number: int
    on_pair: bool = False  # On the pair's own communicator, which calls on the group's never meet.


@dataclass(eq=False)
class Work:
    """A call or a kernel on a GPU."""

    rank: int
    step: Step
    after: list["Work"]
    meetings: list[Meeting]
    is_paused: bool
    started: bool = False
    done: bool = False


class Rank:
    def __init__(self, number, steps):
        self.number, self.steps = number, steps
        self.position = 0
        self.open = []
        self.stream = []  # What the next work on the current stream must wait for.
        self.unwaited = []
        self.last_on = {}  # By communicator.
        self.counts = Counter()
        self.barrier_at = None

    @property
    def step(self):
        return self.steps[self.position]

    @property
    def open_calls(self):
        return [work for work in self.open if work.step.is_call]


class Run:
    """With a pause, the state while that statement lasts. Without, the state in which the job ends."""

    def __init__(self, program, pause=None):
        self.program, self.pause = program, pause
        self.ranks = [Rank(number, steps) for number, steps in enumerate(program.steps)]
        self.calls = []  # Of all ranks, in an order in which they could have been made.
        self._arrivals = defaultdict(list)
        self._met, self._done = set(), set()
        while sum(self._run_host(rank) + self._run_gpu(rank) for rank in self.ranks):
            pass

    @property
    def finished(self):
        return all(rank.step.kind == "destroy" for rank in self.ranks)

    def _run_host(self, rank):
        before = rank.position, rank.barrier_at
        while self._take_step(rank, rank.step):
            rank.position += 1
        return before != (rank.position, rank.barrier_at)

    def _take_step(self, rank, step):
        """Whether the host gets past the step."""
        if step.op == "barrier":
            if rank.barrier_at != rank.position:
                rank.barrier_at = rank.position
                self._launch(rank, step)
            return self._done.issuperset(rank.stream)
        if step.is_call or step.kind == "kernel":
            self._launch(rank, step)
        elif step.kind == "wait":
            rank.stream, rank.unwaited = rank.stream + rank.unwaited, []
        elif step.kind == "item":
            return self._done.issuperset(rank.stream)
        elif step.kind == "synchronize":
            return not rank.open
        else:
            return step.kind not in NEVER_RETURN and not self._is_paused(rank, step)
        return True

    def _launch(self, rank, step):
        work = Work(rank.number, step, list(rank.stream), [], self._is_paused(rank, step))
        if step.is_call:
            on_pair = step.kind == "transfer" and not self.program.eager
            communicator = (step.group, step.peers[0][1] if on_pair else None)
            work.after += rank.last_on.get(communicator, [])
            rank.last_on[communicator] = [work]
            for channel in channels(rank.number, step):
                rank.counts[communicator, channel] += 1
                work.meetings.append(
                    Meeting(step.group, channel, rank.counts[communicator, channel], on_pair)
                )
            self.calls.append(work)
        rank.open.append(work)
        if step.is_async:
            rank.unwaited.append(work)
        else:
            rank.stream = [work]

    def _run_gpu(self, rank):
        moved = False
        for work in rank.open:
            if not work.started and self._done.issuperset(work.after):
                work.started = moved = True
                for meeting in work.meetings:
                    self._arrive(meeting, work.step)
            if work.started and not work.is_paused and self._met.issuperset(work.meetings):
                work.done = moved = True
                self._done.add(work)
        if moved:
            rank.open = [work for work in rank.open if not work.done]
        return moved

    def _arrive(self, meeting, step):
        shapes = self._arrivals[meeting]
        shapes.append(shape(step))
        if shapes.count(shapes[0]) == len(meeting.channel or self.program.groups[meeting.group]):
            self._met.add(meeting)

    def _is_paused(self, rank, step):
        pause = self.pause
        return (
            bool(pause) and (step.line, step.turn) == (pause.line, pause.turn) and rank.number in pause.ranks
        )


def channels(rank, step):
    """The sender and the receiver of each transfer in the call, or None for a collective."""
    return [(rank, peer) if way == "send" else (peer, rank) for way, peer in step.peers] or [None]


def shape(step):
    """What must be equal among the ranks that meet."""
    return (step.op if step.kind == "collective" else "transfer", step.size)

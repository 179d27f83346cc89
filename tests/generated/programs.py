"""Seeded random NCCL programs, each healthy or with one fault.

Every rank runs its share of one sequence of statements, so a program without its fault cannot hang.
"""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

COLLECTIVES = ("all_reduce", "broadcast", "all_gather_single", "reduce_scatter_single", "all_to_all_single")
SIZES = (4, 8, 64, 1024)
CALL_FAULTS = ("skipped", "extra", "swapped", "resized")
FAULTS = (*CALL_FAULTS, "stalls", "dies")
FIRST_LINE = 10


class Step(NamedTuple):
    """One statement, as one rank runs it once.

    The calls are "collective", "transfer" and "batch". The others are "kernel", "python", "native", "wait"
    (for the async calls so far), "item", "synchronize", "sleep", "raise", "kill" and "destroy".
    """

    kind: str
    line: int
    op: str = ""
    group: int = 0
    size: int = 0
    peers: tuple[tuple[str, int], ...] = ()  # ("send" or "recv", global rank)
    is_async: bool = False
    turn: int = 0  # Of the loop. What follows the loop counts as one more.

    @property
    def is_call(self):
        return self.kind in ("collective", "transfer", "batch")


class Fault(NamedTuple):
    kind: str
    rank: int
    line: int
    turn: int


class Pause(NamedTuple):
    """A statement that takes long on these ranks in this turn. A healthy run is looked at meanwhile."""

    kind: str
    ranks: frozenset[int]
    line: int
    turn: int


@dataclass
class Program:
    size: int
    groups: list[list[int]]  # The first is everyone. Each has made one all_reduce before the steps begin.
    eager: bool  # With device_id=, a group's sends share its communicator. Otherwise each pair gets one.
    timing: bool  # TORCH_NCCL_ENABLE_TIMING
    steps: list[list[Step]] = field(default_factory=list)  # By rank.
    source: dict[int, str] = field(default_factory=dict)  # By line.
    loop: tuple[int, int] = (0, 0)
    fault: Fault | None = None
    pause: Pause | None = None


def generate(seed, most_ranks=16):
    rng = random.Random(seed)
    size = rng.choice([n for n in (2, 3, 3, 4, 4, 4, 5, 6, 6, 7, 8, 8, 9, 12, 16) if n <= most_ranks])
    program = Program(size, [list(range(size))], eager=rng.random() < 0.4, timing=rng.random() < 0.15)
    writer = _Writer(program, rng)
    body = writer.block(rng.randint(1, 5))
    program.loop = (FIRST_LINE, max(program.source))
    ending = writer.ending()
    turns = rng.randint(2, 5)
    program.steps = [
        [step._replace(turn=turn) for turn in range(turns) for step in body[rank]]
        + [step._replace(turn=turns) for step in ending[rank]]
        for rank in range(size)
    ]
    if rng.random() < 0.65:
        _inject(program, rng)
    program.pause = _choose_pause(program, rng)
    return program


class _Writer:
    """Writes statements. A family is a set of disjoint groups that one statement serves."""

    def __init__(self, program, rng):
        self.program, self.rng = program, rng
        self.families = [[0], *(self._add_groups(groups) for groups in self._layout())]
        self.steps = []

    def block(self, statements):
        self.steps = [[] for _ in range(self.program.size)]
        calls = [self.collective] * 4 + [self.overlap, self.overlap, self.pipeline, self.ring, self.barrier]
        for _ in range(statements):
            if self.rng.random() < 0.4:
                self.compute()
            self.rng.choice(calls)()
            if self.rng.random() < 0.25:
                self.sync()
        return self.steps

    def ending(self):
        """Only collectives, since a transfer between two new peers would block the host to connect."""
        self.steps = [[] for _ in range(self.program.size)]
        for _ in range(self.rng.choice([0, 0, 1, 3])):
            self.collective()
        self.barrier([0])
        self.everyone("synchronize", "torch.cuda.synchronize()")
        self.everyone("destroy", "dist.destroy_process_group()")
        return self.steps

    def collective(self, is_async=False):
        op, size = self.rng.choice(("all_reduce", *COLLECTIVES)), self.rng.choice(SIZES)
        family = self.rng.choice(self.families)
        call = f"dist.{op}(x{size}, group=groups{family}"
        line = self._line(f"works.append({call}, async_op=True))" if is_async else f"{call})")
        for group, _, rank in self._members(family):
            self.steps[rank].append(Step("collective", line, op, group, size, is_async=is_async))

    def barrier(self, family=None):
        family = family or self.rng.choice(self.families)
        line = self._line(f"dist.barrier(group=groups{family})")
        for group, _, rank in self._members(family):
            self.steps[rank].append(Step("collective", line, "barrier", group, 1))

    def overlap(self):
        for _ in range(self.rng.randint(1, 3)):
            self.collective(is_async=True)
        self.rng.choice([self.compute, self.compute, self.collective])()
        self.everyone("wait", "wait_for_all(works)")

    def pipeline(self):
        family, size = self.rng.choice(self.families), self.rng.choice(SIZES)
        way, is_async = self.rng.choice([1, -1]), self.rng.random() < 0.3
        for op, offset in (("recv", -way), ("isend" if is_async else "send", way)):
            line = self._line(f"dist.{op}(x{size}, stage {offset:+}, group=groups{family})")
            for group, index, rank in self._members(family):
                members = self.program.groups[group]
                if 0 <= index + offset < len(members):
                    peers = ((op.removeprefix("i"), members[index + offset]),)
                    self.steps[rank].append(Step("transfer", line, op, group, size, peers, op == "isend"))
        if is_async:
            self.everyone("wait", "wait_for_all(works)")

    def ring(self):
        family, size, way = self.rng.choice(self.families), self.rng.choice(SIZES), self.rng.choice([1, -1])
        line = self._line(f"works += dist.batch_isend_irecv(ring(x{size}, {way:+}, groups{family}))")
        for group, index, rank in self._members(family):
            members = self.program.groups[group]
            after, before = (members[(index + offset) % len(members)] for offset in (way, -way))
            peers = (("send", after), ("recv", before))
            self.steps[rank].append(Step("batch", line, "", group, size, peers, is_async=True))
        if self.rng.random() < 0.4:
            self.compute()
        self.everyone("wait", "wait_for_all(works)")

    def compute(self):
        kernel = ("kernel", "loss = model(batch)")
        host = [("python", "score = evaluate(samples)"), ("native", "order = numpy.argsort(keys)")]
        self.everyone(*self.rng.choice([kernel, kernel, *host]))

    def sync(self):
        items = [("item", "print(loss.item())"), ("item", "if not torch.isfinite(loss):")]
        self.everyone(*self.rng.choice([*items, ("synchronize", "torch.cuda.synchronize()")]))

    def everyone(self, kind, source):
        line = self._line(source)
        for steps in self.steps:
            steps.append(Step(kind, line))

    def _line(self, source):
        """Every other line is left free for a fault."""
        line = FIRST_LINE + 2 + 2 * len(self.program.source)
        self.program.source[line] = source
        return line

    def _members(self, family):
        return [(g, index, rank) for g in family for index, rank in enumerate(self.program.groups[g])]

    def _layout(self):
        size, ranks = self.program.size, self.program.groups[0]
        widths = [width for width in range(2, size) if size % width == 0]
        shape = self.rng.choice(["one", "twin", "subsets", "subsets", *["grid"] * 4 * bool(widths)])
        if shape == "grid":
            width = self.rng.choice(widths)
            rows = [ranks[first : first + width] for first in range(0, size, width)]
            return [rows, [ranks[first::width] for first in range(width)]]
        if shape == "subsets":
            sizes = [self.rng.randint(2, size) for _ in range(self.rng.randint(1, 3))]
            return [[sorted(self.rng.sample(ranks, count))] for count in sizes]
        return [[ranks]] if shape == "twin" else []

    def _add_groups(self, groups):
        self.program.groups += groups
        return list(range(len(self.program.groups) - len(groups), len(self.program.groups)))


def _inject(program, rng):
    """Never in the first turn, in which NCCL connects the ranks and so blocks their hosts."""
    kind, rank = rng.choice(FAULTS), rng.randrange(program.size)
    steps = program.steps[rank]
    calls = [index for index, step in enumerate(steps) if step.is_call and step.turn > 0]
    resizable = [index for index in calls if steps[index].op != "barrier"]
    if (kind == "swapped" and len(calls) < 2) or (kind == "resized" and not resizable):
        kind = "skipped"
    index = rng.choice({"swapped": calls[:-1], "resized": resizable}.get(kind, calls))
    step = steps[index]
    line = step.line if kind in ("skipped", "swapped", "resized") else step.line - 1
    program.fault = Fault(kind, rank, line, step.turn)
    if kind == "skipped":
        del steps[index]
    elif kind == "swapped":
        later = calls[calls.index(index) + 1]
        steps[index], steps[later] = steps[later], step
    elif kind == "resized":
        steps[index] = step._replace(size=step.size + 2)
    elif kind == "extra":
        extra = steps[rng.choice(calls)]
        if rng.random() < 0.5:
            op = rng.choice(("barrier", *COLLECTIVES))
            extra = Step("collective", line, op, extra.group, 1 if op == "barrier" else rng.choice(SIZES))
        op = extra.op.replace("isend", "send")
        program.source[line] = f"dist.{op or 'batch_isend_irecv'}(x{extra.size}, group=groups[{extra.group}])"
        steps.insert(index, extra._replace(line=line, op=op, turn=step.turn, is_async=False))
    elif kind == "stalls":
        program.source[line] = "time.sleep(3600)"
        steps[index:] = [Step("sleep", line, turn=step.turn)]
    else:
        # Its earlier calls end first, or what its peers got of them would be a matter of timing.
        program.source[line] = "batch = load(sample)"
        last = [Step("synchronize", line), Step(rng.choice(["raise", "kill"]), line)]
        steps[index:] = [each._replace(turn=step.turn) for each in last]


def _choose_pause(program, rng):
    rank = rng.randrange(program.size)
    steps = [step for step in program.steps[rank] if step.turn > 0]
    work = [step for step in steps if step.kind in ("kernel", "python", "native")]
    collectives = [step for step in steps if step.kind == "collective"]
    if not work and not collectives:
        return None
    step = rng.choice(work if work and (not collectives or rng.random() < 0.9) else collectives)
    everyone = program.groups[0]
    if step.kind == "collective":
        ranks = program.groups[step.group]
    else:
        ranks = rng.choice([[rank], [rank], everyone, [rank, *rng.sample(everyone, program.size // 2)]])
    return Pause(step.kind, frozenset(ranks), step.line, step.turn)

"""Who waits for whom: every rank's open calls are played forward until nothing more can finish."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from unhang.facts.job.calls import DESTROY, Call, ProcessGroup, disagreeing, sizes_differ
from unhang.facts.job.ranks import Presence, Rank


@dataclass(eq=False)
class MatchedCall:
    """One collective, or one send with its receive."""

    calls: dict[int, Call] = field(default_factory=dict)  # By the ranks that have it open.
    absent: set[int] = field(default_factory=set)  # Ranks that are known not to have made it.
    unknown: set[int] = field(default_factory=set)  # Ranks of whose calls there is no evidence.
    arrived: set[int] = field(default_factory=set)  # Ranks with nothing before it.
    clashes: bool = False  # Its calls disagree, so it never ends.
    served: bool = False  # The peer has finished its side, so only the rest of its batch can hold it.
    over: bool = False

    @property
    def call(self) -> Call:
        return next(iter(self.calls.values()))

    @cached_property
    def awaited(self) -> set[int]:
        """Once the play has ended. Of the ranks that are known."""
        late = self.absent | (self.calls.keys() - self.arrived)
        return late | self.calls.keys() if self.clashes else late


Step = list[MatchedCall]  # Several for a batch of sends and receives, which proceed together.
Lane = Callable[[Call], Hashable]


def one_stream(call: Call) -> Hashable:
    """NCCL's calls usually follow each other, whatever their group. Gloo's groups run side by side."""
    unordered = call.group.backend == "gloo" or call.group.inferred  # A log does not keep the order.
    return own_streams(call) if unordered else None


def own_streams(call: Call) -> Hashable:
    """Only the order that holds even for asynchronous calls: within a group, and for each peer."""
    flushes = call.op == DESTROY and call.group.backend == "nccl"
    return (call.group, call.peer) if call.seq is not None or flushes else call


class WaitGraph:
    def __init__(
        self, ranks: Mapping[int, Rank], halted: Collection[int] = (), lane: Lane = one_stream
    ) -> None:
        """Halted ranks get no further than they are."""
        self._ranks, self._matched = ranks, dict[Hashable, MatchedCall]()
        self.is_exact = not any(rank.has_gaps for rank in ranks.values())
        plans = {number: self._plan(rank, lane) for number, rank in ranks.items() if rank.open}
        self._plans = {number: lanes for number, lanes in plans.items() if number not in halted}
        self.agreed: list[MatchedCall] = []  # Every party is in them alike, with nothing before.
        self.advanced: set[int] = set()  # Ranks with an open call that could still finish.
        self._play()
        self.agreed.sort(key=lambda matched: matched.call.rank)
        # For each rank, the step at which each of its lanes is held up.
        self.stuck_at: dict[int, list[Step]] = {}
        for number, lanes in self._plans.items():
            steps = [[each for each in plan[-1] if not each.over] for plan in lanes.values() if plan]
            if steps:
                self.stuck_at[number] = steps
        self.blocked = {number: sum(steps, []) for number, steps in self.stuck_at.items()}  # noqa: RUF017
        self.stuck = list(dict.fromkeys(each for matched in self.blocked.values() for each in matched))
        self._own_lane = {
            n: lane(rank.inside) for n, rank in ranks.items() if rank.inside and n in self._plans
        }

    @cached_property
    def awaited(self) -> set[int]:
        """The ranks on which some open call depends."""
        return set().union(*(each.awaited for each in self.stuck), *(each.calls for each in self.agreed))

    def holding(self, number: int) -> list[Step]:
        """The steps that a rank's Python may be waiting for. Inside a call, only that call's."""
        if number not in self._own_lane:
            return self.stuck_at.get(number, [])
        plan = self._plans[number].get(self._own_lane[number])
        return [[each for each in plan[-1] if not each.over]] if plan else []

    def deadlocked(self, waiting: Iterable[int]) -> set[int]:
        """Those of these ranks that cannot go on before one of them does."""
        held = {number for number in waiting if self.holding(number)}
        while True:
            dead = {each for each in self.stuck if _needs_one_of(each, held)}
            still = {n for n in held if all(not dead.isdisjoint(step) for step in self.holding(n))}
            if still == held:
                return held
            held = still

    def cycle(self, among: Collection[int]) -> set[int]:
        """The ranks that wait for each other in a ring, without those that only wait for the ring."""
        edges: list[tuple[object, object]] = [(n, each) for n in among for s in self.holding(n) for each in s]
        edges += [(each, number) for each in {each for _, each in edges} for number in _awaited_by(each)]
        edges = _without_sources([(target, source) for source, target in _without_sources(edges)])
        return {source for source, _ in edges if isinstance(source, int)}

    def _plan(self, rank: Rank, lane: Lane) -> dict[Hashable, list[Step]]:
        """A rank's steps in each lane, last first."""
        lanes: dict[Hashable, list[Step]] = defaultdict(list)
        seen: dict[Hashable, int] = {}
        batch, step = None, Step()
        for call in rank.open:
            key: Hashable = (call.group, call.seq)
            if call.is_blind:
                key = call
            elif call.p2p:
                # A pair's numbers need not agree, since each counts its traffic with all peers. Order does.
                way = (call.rank, call.peer) if call.op == "send" else (call.peer, call.rank)
                counted = call.nth if self.is_exact else 0
                nth = seen[call.group, way] = counted or self._count(rank, call, seen.get((call.group, way)))
                key = (call.group, way, nth, call.tag)
            elif call.seq is None:
                key = (call.group, call.op, call.tag)
            matched = self._matched.get(key) or self._matched.setdefault(key, MatchedCall())
            matched.calls.setdefault(call.rank, call)
            if batch != (batch := (call.group, call.p2p, call.seq)):
                lanes[lane(call)].append(step := [])
            step.append(matched)
        return {name: steps[::-1] for name, steps in lanes.items()}

    def _count(self, rank: Rank, call: Call, previous: int | None) -> int:
        """The number of a send or receive that has none of its own."""
        return 1 + (previous or (_last_count(rank, call.group, call.op, call.peer) if self.is_exact else 0))

    def _play(self) -> None:
        first = {n: [plan[-1] for plan in lanes.values()] for n, lanes in self._plans.items()}
        ready = list(self._plans)
        while ready:
            number = ready.pop()
            for plan in self._plans[number].values():
                while plan and all(each.over for each in plan[-1]):
                    plan.pop()
                    self.advanced.add(number)
                for each in plan[-1] if plan else ():
                    if number not in each.arrived and self._arrive(each, number):
                        ready.extend(each.calls)
        # A batch stays open until all of it has ended, so a stuck one says nothing of its other calls.
        free = (step for steps in first.values() for step in steps if all(each.over for each in step))
        heads = Counter(each for step in free for each in step if not each.served)
        self.agreed = [each for each, count in heads.items() if count == len(each.calls)]

    def _arrive(self, matched: MatchedCall, number: int) -> bool:
        """Whether that completes the call."""
        if not matched.arrived:
            self._call_the_roll(matched)
        matched.arrived.add(number)
        whole = len(matched.arrived) == len(matched.calls) and not matched.absent and not matched.unknown
        matched.over = whole and not matched.clashes and not matched.call.is_blind
        return matched.over

    def _call_the_roll(self, matched: MatchedCall) -> None:
        call, group = matched.call, matched.call.group
        others = set(group.members).difference(matched.calls)
        if call.p2p and call.peer is not None:
            others = {call.peer} - matched.calls.keys() if group.complete or group.is_default else set()
            peer, answer = self._ranks.get(call.peer), "recv" if call.op == "send" else "send"
            answered = _last_count(peer, group, answer, call.rank) if self.is_exact and others and peer else 0
            if 0 < call.nth <= answered:
                others, matched.served = set(), True
            matched.clashes = sizes_differ(matched.calls.values())
        elif call.seq is not None and not call.p2p:
            others = {number for number in others if group.issued.get(number, -1) < call.seq}
            matched.clashes = call.seq not in group.batched and bool(disagreeing(matched.calls.values()))
        for number in others:
            rank = self._ranks.get(number)
            seen = rank is not None and rank.presence is not Presence.SILENT
            shown = rank is not None and (rank.recorded or rank.is_elsewhere or call.seq is None)
            (matched.absent if seen and shown else matched.unknown).add(number)


def _last_count(rank: Rank, group: ProcessGroup, op: str, peer: int | None) -> int:
    alike = (c.nth for c in reversed(rank.calls) if c.nth and (c.group, c.op, c.peer) == (group, op, peer))
    return next(alike, 0)


def _awaited_by(matched: object) -> set[int]:
    assert isinstance(matched, MatchedCall)
    return matched.awaited


def _needs_one_of(matched: MatchedCall, ranks: set[int]) -> bool:
    call = matched.call
    if call.is_blind or (call.seq is None and not call.p2p):
        # Any of those that it awaits may be the one that ends it, since a stack gives no sure members.
        return bool(matched.awaited) and not matched.unknown and matched.awaited <= ranks
    return not matched.awaited.isdisjoint(ranks)


def _without_sources(edges: list[tuple[object, object]]) -> list[tuple[object, object]]:
    """Strip the nodes that nothing points to, again and again."""
    incoming = Counter(target for _, target in edges)
    outgoing = defaultdict(list)
    for source, target in edges:
        outgoing[source].append(target)
    stripped = [node for node in outgoing if not incoming[node]]
    for node in stripped:
        for target in outgoing.get(node, ()):
            incoming[target] -= 1
            if not incoming[target]:
                stripped.append(target)
    return [edge for edge in edges if incoming[edge[0]]]

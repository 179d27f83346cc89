"""What one node tells the others: its heartbeat, and its evidence when the leader asks."""

import time
from copy import deepcopy

from msgspec.structs import replace

from unhang.cluster.coordinator import Coordinator
from unhang.cluster.member import with_ranks
from unhang.cluster.messages import LAST, Answer, Heartbeat, is_whole
from unhang.cluster.placement import Placement
from unhang.facts.trim import trim_for_sending
from unhang.model.bundle import Bundle
from unhang.model.cluster import Member
from unhang.model.live import Agent, Node

MOVING_S = 2.0
MOST_WITH_OUTPUT = 64  # In a larger job, nodes send neither their output nor their machine's readings.


class NodeReporter:
    def __init__(self, coordinator: Coordinator, member: Member, placement: Placement) -> None:
        self.heartbeat = Heartbeat(member=member)
        self.may_send_output = placement.tasks <= MOST_WITH_OUTPUT
        self._coordinator, self._placement = coordinator, placement
        self._moved_at = time.monotonic() - MOVING_S

    @property
    def has_ended(self) -> bool:
        return self.heartbeat.state == "ended"

    def note_move(self) -> None:
        self._moved_at = time.monotonic()
        if self.heartbeat.state == "still":
            self._update(state="moving", moves=self.heartbeat.moves + 1)

    def describe(self, bundle: Bundle, node: Node, alive: list[Agent], failures: int) -> None:
        """Bring the heartbeat, and the bundle's member, up to date."""
        member = with_ranks(self.heartbeat.member, alive, node.departed, node)
        for machine in bundle.machines:
            if machine.python and machine.python.nccl:
                member = replace(member, versions={**member.versions, "NCCL": machine.python.nccl.version})
        moving = time.monotonic() - self._moved_at < MOVING_S
        self._update(
            member=member,
            alone=member.world_size is not None and is_whole([member]),
            state="ended" if self.has_ended else "moving" if moving else "still",
            failures=failures,
        )
        bundle.members = [member]

    def owes_answer(self, round: str) -> bool:
        return round not in ("", self.heartbeat.answered) and self.heartbeat.state == "still"

    def answer(self, round: str, evidence: Bundle, with_output: bool) -> None:
        member, watch = self.heartbeat.member, evidence.watch
        assert watch is not None
        nodes = [trim_for_sending(node, member.world_size or self._placement.tasks) for node in watch.nodes]
        bundle = Bundle(
            command="run",
            watch=deepcopy(replace(watch, nodes=nodes)),
            members=[member],
            unavailable=evidence.unavailable,
        )
        if with_output:
            bundle.texts, bundle.machines = evidence.texts, evidence.machines
        self._coordinator.send(Answer(round=round, bundle=bundle))
        self._update(answered=round, state="ended" if round == LAST else self.heartbeat.state)

    def _update(self, **changes: object) -> None:
        self.heartbeat = replace(self.heartbeat, **changes)
        self._coordinator.send(self.heartbeat)

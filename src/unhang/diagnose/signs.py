"""Signs that a busy job may have begun to hang, each far cheaper than a sample."""

from collections.abc import Iterable, Mapping, Sequence

from unhang.collect.agents import Agents
from unhang.collect.system import system
from unhang.model.live import Agent, Snapshot, Thread

BUSY_SHARE = 0.05
CPU_GAP_S, STACK_GAP_S = 0.9, 1.9
FRAMES_COMPARED = 8
MOST_PLACES = 10_000


class IdleSign:
    """A process that begins to wait on the CPU stops computing."""

    def __init__(self) -> None:
        self.busy: set[int] = set()
        self._cpu: dict[int, float] = {}
        self._looked_at: float | None = None

    def is_due(self, now: float) -> bool:
        return self._looked_at is None or now - self._looked_at >= CPU_GAP_S

    def look(self, now: float, pids: Iterable[int]) -> bool:
        """Whether a process has gone idle since the last look."""
        least_s = BUSY_SHARE * (0 if self._looked_at is None else now - self._looked_at)
        cpu = {pid: used for pid in pids if (used := system.cpu_s(pid)) is not None}
        busy = {pid for pid, used in cpu.items() if used - self._cpu.get(pid, used) > least_s}
        gone_idle = bool(self.busy - busy)
        self._cpu, self.busy, self._looked_at = cpu, busy, now
        return gone_idle


class SpinSign:
    """A rank that waits for a GPU spins and never goes idle, but its stack stops changing."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._examined: set[int] = set()
        self._looked_at: float | None = None

    def is_due(self, now: float) -> bool:
        return self._looked_at is None or now - self._looked_at >= STACK_GAP_S

    def look(self, now: float, agents: Agents) -> bool:
        """Whether all users of a GPU have settled in places where no pair of snapshots has seen them."""
        self._looked_at = now
        pids = [pid for pid, agent in agents.alive.items() if _can_spin(agent)]
        if not pids:
            return False
        answers = agents.ask(pids)
        places = _places({pid: answers[pid].threads if pid in answers else [] for pid in pids})
        settled, self._last = places == self._last, places
        return settled and self._examine(places)

    def note_pair(self, before: Snapshot, after: Snapshot) -> None:
        self._last, self._looked_at = _places_in(after), after.clock
        if self._last == _places_in(before):
            self._examine(self._last)

    def _examine(self, places: int) -> bool:
        is_new = places not in self._examined and len(self._examined) < MOST_PLACES
        if is_new:
            self._examined.add(places)
        return is_new


def _can_spin(agent: Agent) -> bool:
    on_gpu = "cuda" in agent.uses or any("nccl" in group.backend for group in agent.groups)
    return on_gpu and agent.thread_tid is not None


def _places_in(snapshot: Snapshot) -> int:
    spinners = [p for p in snapshot.processes if p.agent and _can_spin(p.agent)]
    return _places({p.pid: [] if p.agent_silent else p.threads for p in spinners})


def _places(threads: Mapping[int, Sequence[Thread]]) -> int:
    mains = ((pid, thread) for pid in sorted(threads) for thread in threads[pid] if thread.is_main)
    return hash(tuple((pid, f.file, f.line) for pid, main in mains for f in main.frames[:FRAMES_COMPARED]))

"""Whether evidence singles out a rank. This looks only at what the evidence shows, never at the fault."""

from collections import Counter, defaultdict, deque

from tests.generated.simulator import channels, shape

DEAD = ("raise", "kill")


def singled_out(run, route, hidden=frozenset(), recorder=True):
    """The rank that this evidence of a hang singles out, or None. `hidden` ranks left no evidence.

    A rank is singled out if one of these holds:

    1. It is seen to have died, which only a live watch shows.
    2. It is alone in its open collective against two or more that agree on that one.
    3. It is the only end of all waits: every other rank is seen to wait, and it is not. That takes two
       waiters, since a lone one may have made a call too many, unless the rank is seen asleep. A rank
       whose evidence was only lost might wait too, so none may be hidden.
    4. It is the only rank whose fault would explain the calls; see `Replay.ends_without`. Ranks
       that left no evidence may have made any call. The watchdog's lines name no peers and no order, so
       this is not asked of them.
    """
    dead = {rank.number for rank in run.ranks if rank.step.kind in DEAD}
    if route == "live" and dead - hidden:
        return min(dead - hidden)
    shown = [rank for rank in run.ranks if rank.number not in hidden | dead]
    if recorder and (odd := _odd_one(shown, only_oldest=route == "watchdog")) is not None:
        return odd
    others = set(range(run.program.size)) - {rank.number for rank in shown if rank.open_calls}
    replay = Replay(run, shown) if recorder and route != "watchdog" else None
    if len(others) == 1 and not hidden:
        (end,) = others
        is_shown = any(rank.number == end for rank in shown)
        is_asleep = route == "live" and is_shown and run.ranks[end].step.kind == "sleep"
        if replay:
            is_clear = replay.ends_without({end}) and not replay.ends_without(set())
        else:
            # A log does not say how many ranks there are, so a dead last rank leaves no gap in it.
            is_clear = is_asleep if route == "live" else is_shown or end < run.program.size - 1
        if is_clear and (is_asleep or run.program.size > 2):
            return end
    if replay:
        suspects = [r for r in range(run.program.size) if replay.ends_without(replay.unknown | {r})]
        if len(suspects) == 1:
            return suspects[0]
    return None


def _odd_one(ranks, only_oldest):
    """The watchdog prints only the oldest open call of each group."""
    meetings = defaultdict(dict)
    for rank in ranks:
        calls = rank.open_calls
        for work in {w.step.group: w for w in reversed(calls)}.values() if only_oldest else calls:
            if work.step.kind == "collective":
                meetings[work.meetings[0]][rank.number] = _visible_shape(work.step)
    for shapes in meetings.values():
        counts = Counter(shapes.values())
        if len(shapes) > 2 and len(counts) == 2 and 1 in counts.values():
            return next(rank for rank, each in shapes.items() if counts[each] == 1)
    return None


def _visible_shape(step):
    """An all_to_all may rightly differ in size from rank to rank."""
    return (step.op, 0) if step.op == "all_to_all_single" else shape(step)


class Replay:
    """The recorded calls of the ranks that are shown, matched by their numbers."""

    def __init__(self, run, shown):
        self.groups = run.program.groups
        self.unknown = set(self.groups[0]) - {rank.number for rank in shown}
        self.finished = defaultdict(dict)  # For each meeting, the shape that each rank brought to it.
        self.queues = defaultdict(list)
        counts = Counter()
        for work in run.calls:
            if work.rank in self.unknown:
                continue
            step, meetings = work.step, []
            for channel in channels(work.rank, step):
                counts[work.rank, step.group, channel] += 1
                meetings.append((step.group, channel, counts[work.rank, step.group, channel]))
            if not work.done:
                self.queues[work.rank].append((meetings, _visible_shape(step)))
            elif step.peers:  # A collective ends for all its members or for none.
                for meeting in meetings:
                    self.finished[meeting][work.rank] = _visible_shape(step)

    def ends_without(self, suspects):
        """Whether all open calls could end if the suspects did whatever the others need.

        Each rank's calls end in the order of their making, which is what NCCL asks of a program. A rank
        that gets through its open calls may go on to make any other. One that had none makes no more.
        """
        free = set(suspects)
        queues = {rank: deque(calls) for rank, calls in self.queues.items() if rank not in free}
        made = {}

        def can_end(meeting, own):
            group, channel, _ = meeting
            return all(
                rank in free or made[meeting].get(rank) == own for rank in channel or self.groups[group]
            )

        while queues:
            for rank, queue in queues.items():
                for meeting in queue[0][0]:
                    made.setdefault(meeting, dict(self.finished[meeting]))[rank] = queue[0][1]
            ready = [r for r, queue in queues.items() if all(can_end(m, queue[0][1]) for m in queue[0][0])]
            if not ready:
                return False
            for rank in ready:
                queues[rank].popleft()
                if not queues[rank]:
                    del queues[rank]
                    free.add(rank)
        return True

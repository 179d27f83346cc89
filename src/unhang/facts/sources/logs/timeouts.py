"""What NCCL's watchdog says about each rank's place among the collectives."""

import re

from msgspec import Struct

from unhang.facts.sources.logs.lines import Line
from unhang.facts.sources.logs.log import Hit, Log
from unhang.facts.sources.logs.patterns import compiled

_WORK = (
    r"aught collective operation timeout: WorkNCCL\((?:SeqNum=(?P<seq>\d{1,12}), )?OpType=(?P<op>\w{1,40})"
    r"(?=[,)])"
    r"(?:, NumelIn=(?P<size>\d{1,20}), NumelOut=\d{1,20})?"
    r"(?:, TensorShape=(?P<shape>\[[\[\]\d,\s]{0,200}\]))?"
    r"(?:, Timeout\(ms\)=(?P<ms>\d{1,12}))?"
)
_COUNTS = (
    r"ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,20}), "
    r"(?:last started (?:NCCL )?work: (?P<started>-?\d{1,20})"
    r"(?: \([^()]{0,80}\))?, )?"
    r"last completed (?:NCCL )?work: (?P<completed>-?\d{1,20})"
)
_AT = r"(?:at NCCL work|at work|sequence id): (\d{1,12})"
_WHO = re.compile(r"\[?(?:PG ?(?:ID ?)?(\d{1,5}) ?(?:PG ?GUID ?(\S{1,80}?) ?)?)?Rank ?(\d{1,6})\]")
_GLOBAL = re.compile(r"\[rank(\d{1,6})\]:")


class Timeout(Struct, kw_only=True):
    """One rank's state in one group. The watchdog numbers ranks within the group."""

    hit: Hit
    member: int | None
    rank: int | None  # Global, where a prefix says so.
    group: str = ""  # Its number in this process.
    name: str = ""  # Its name, which is the same in every process.
    seq: int | None = None
    op: str = ""
    size: str = ""
    timeout_s: float | None = None
    enqueued: int | None = None
    started: int | None = None  # Counted only with TORCH_NCCL_ENABLE_TIMING.
    completed: int | None = None
    timed_out: bool = True  # Or it only answered another rank's call for a dump.
    is_waiting: bool = True

    @property
    def line(self) -> Line:
        return self.hit.line

    @property
    def who(self) -> int | None:
        return self.member if self.rank is None else self.rank

    @property
    def speaker(self) -> object:
        """Tells the processes apart, even where no prefix gives their ranks."""
        return self.rank if self.rank is not None else (self.line.stream, self.member)


def read_timeouts(log: Log) -> list[Timeout]:
    """In order, with the several lines that one rank prints about one timeout merged."""
    merged: dict[tuple[object, ...], Timeout] = {}
    prefixed: dict[tuple[object, ...], list[Timeout]] = {}
    hits = sorted([*log.every(_WORK), *log.every(_COUNTS)], key=lambda hit: hit.match.start())
    for hit in hits:
        if hit.line.kind != "log":
            continue
        new = _timeout(hit)
        # The C++ runtime repeats the message as "what(): ...", without the rank's prefix.
        place = (hit.line.source, new.member, new.seq, new.op, new.size)
        if new.rank is None and place in prefixed:
            twins = [each for each in prefixed[place] if each.name in ("", new.name)]
            for each in twins if len(twins) == 1 else ():
                each.group, each.name = each.group or new.group, each.name or new.name
            continue
        key: tuple[object, ...] = (hit.line.source, new.rank, new.member, new.seq)
        if new.name and merged.get(key, new).name not in ("", new.name):  # Each group counts for itself.
            key += (new.name,)
        if new.rank is not None:
            prefixed.setdefault(place, []).append(merged.get(key, new))
        old = merged.setdefault(key, new)
        if new.op and old.op and (new.op, new.size) != (old.op, old.size):
            merged.setdefault((*key, new.op, new.size), new)
            continue
        if new.op and not old.op:
            old.hit, old.op, old.size, old.timeout_s = new.hit, new.op, new.size, new.timeout_s
        old.group, old.name = old.group or new.group, old.name or new.name
        if old.enqueued is None:
            old.enqueued, old.started, old.completed = new.enqueued, new.started, new.completed
    return list(merged.values())


def _timeout(hit: Hit) -> Timeout:
    found, start = hit.details, hit.match.start()
    lead = hit.match.string[max(start - 400, 0) : start].rpartition("\n")[2]
    lead = lead.rpartition("before timing out")[2]
    who = _WHO.findall(lead)[-2:]
    glued = _GLOBAL.findall(lead)
    group, name, _ = next((one for one in who if one[0] and one[2] == who[-1][2]), ("", "", ""))
    bare = re.findall(r"Rank (\d{1,6})", lead)
    timeout = Timeout(
        hit=hit,
        member=int(who[-1][2]) if who else int(bare[-1]) if bare else None,
        rank=int(glued[-1]) if glued else hit.line.rank,
        group=group,
        name=name,
    )
    if "op" in found:
        timeout.op, timeout.size = found["op"], found.get("size") or found.get("shape", "")
        timeout.seq = int(found["seq"]) if "seq" in found else None
        timeout.timeout_s = int(found["ms"]) / 1000 if "ms" in found else None
        return timeout
    # Some releases print -1 as an unsigned number.
    counts = [int(found[name]) for name in ("enqueued", "completed")]
    timeout.enqueued, timeout.completed = (count if count < 1 << 62 else -1 for count in counts)
    timeout.started = int(found["started"]) if "started" in found else None
    at = compiled(_AT).findall(lead)
    timeout.seq, timeout.timed_out = (int(at[-1]), True) if at else (None, False)
    timeout.is_waiting = timeout.timed_out or timeout.enqueued != timeout.completed or "local rank" in lead
    return timeout

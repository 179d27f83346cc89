"""Hypotheses from comparing the ranks' timeouts. They come from the ranks that waited, not from the culprit."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from unhang.facts.sources.logs.log import precedes
from unhang.facts.sources.logs.messages.noise import COLLECTIVE_TIMEOUT
from unhang.facts.sources.logs.progress import PREPARING, Bar
from unhang.facts.sources.logs.parsed import ParsedLogs
from unhang.facts.sources.logs.timeouts import Timeout
from unhang.model.ranks import name_ranks
from unhang.model.report import Evidence
from unhang.rules.logs.hint import Hypothesis, Strength, causes, cite, cite_line

MIDWAY = causes("collective-mismatch uneven-inputs slow-rank rank-crashed dataloader-stuck")
AT_START = causes("p2p-broken wrong-interface slow-rank collective-mismatch nccl-known-bug")
EARLY_SEQ = 20  # DDP's constructor and a few barriers come before the first step.
LONGEST_DEFAULT_TIMEOUT_S = 1800
PAIRED = ("SEND", "RECV", "RECVANYSOURCE")
SIZES_MAY_DIFFER = ("ALLTOALL", "ALLTOALL_BASE", "SCATTER", "GATHER", *PAIRED)
_ANNOUNCES = re.compile(
    r"(?i)\b(?:evaluating|validating|saving|tokenizing|preprocessing|downloading|running (?:per image )?eval"
    r"|evaluate annotation|accumulating eval)"
)
_EVALUATING = re.compile(r"(?i)\bval|eval|\btest|mAP|sampling|predict|infer")


def hints(logs: ParsedLogs) -> Iterator[Hypothesis]:
    yield from _named_by_torch(logs)
    waits = [timeout for timeout in logs.timeouts if timeout.timed_out]
    if not waits:
        yield from _without_details(logs)
        return
    firsts = list({_who(timeout): timeout for timeout in reversed(waits)}.values())[::-1]
    firsts.sort(key=lambda timeout: timeout.line.index)
    groups = _groups(firsts)
    for members in groups:
        yield from _disagreement(logs, members, trusted=_is_one_group(members, waits))
    absent = _absent(logs, firsts) if len(groups) == 1 and _is_world(firsts) else None
    yield from _still_working(logs, firsts[0], absent.ranks if absent else [])
    yield from _last_words(logs, firsts[0], absent)
    yield from [absent] if absent else []
    yield from _left_early(logs, firsts)
    yield _bare(logs, firsts, absent)


def at_start(logs: ParsedLogs) -> bool:
    """Whether the ranks timed out before any collective had worked."""
    waits = [timeout for timeout in logs.timeouts if timeout.timed_out]
    in_constructor = any(s.passes("", "_verify_param_shape_across_processes") for s in logs.stacks)
    first = bool(waits) and all(timeout.seq in (0, 1) for timeout in waits) and not logs.progress.training
    return first or (in_constructor and bool(logs.gave_up))


def _who(timeout: Timeout) -> Hashable:
    return timeout.rank if timeout.rank is not None else (timeout.line.stream, timeout.member)


def _rank(timeout: Timeout) -> int | None:
    return timeout.member if timeout.rank is None else timeout.rank


def _is_world(timeouts: list[Timeout]) -> bool:
    """Whether the watchdog's numbers are global ranks."""
    if all(timeout.rank is not None for timeout in timeouts):
        return all(timeout.rank == timeout.member for timeout in timeouts)
    members = [timeout.member for timeout in timeouts]
    return len(set(members)) == len(members) and all(t.group in ("", "0") for t in timeouts)


def _groups(timeouts: list[Timeout]) -> list[list[Timeout]]:
    """Sequence numbers mean something only within one group."""

    def key(timeout: Timeout) -> tuple[str, int]:
        offset = 0 if timeout.rank is None or timeout.member is None else timeout.rank - timeout.member
        return (timeout.name, 0) if timeout.name else (timeout.group, offset)

    named = {key(timeout) for timeout in timeouts if timeout.group}
    groups: dict[tuple[str, int], list[Timeout]] = {}
    for timeout in timeouts:
        # The line that names a rank's group is often lost, when the launcher kills the rank first.
        adopted = len(named) == 1 and key(timeout) == ("", next(iter(named))[1])
        groups.setdefault(next(iter(named)) if adopted else key(timeout), []).append(timeout)
    return list(groups.values())


def _is_one_group(members: list[Timeout], waits: list[Timeout]) -> bool:
    """Not if a number occurs twice: then there are several groups, or several runs."""
    numbers = [timeout.member for timeout in members]
    unplaced = Counter(t.member for t in waits if t.rank is None and t.op)
    first_seq = {_who(timeout): timeout.seq or 0 for timeout in members}
    runs_again = any(abs((t.seq or 0) - first_seq.get(_who(t), t.seq or 0)) > 1000 for t in waits)
    same_limit = len({timeout.timeout_s for timeout in members} - {None}) <= 1
    is_distinct = len(set(numbers)) == len(numbers) and max(unplaced.values(), default=0) <= 1
    return is_distinct and same_limit and not runs_again


def _is_paired(timeout: Timeout) -> bool:
    """A batch of sends and receives is COALESCED with no size. With one, it is a batch of collectives."""
    has_size = timeout.size.isdigit() and 0 < int(timeout.size) < 1 << 62
    return timeout.op in PAIRED or (timeout.op == "COALESCED" and not has_size)


def _disagreement(logs: ParsedLogs, members: list[Timeout], trusted: bool) -> Iterator[Hypothesis]:
    paired = list(filter(_is_paired, members))
    if paired:
        both_alike = len(members) == len(paired) == 2 and paired[0].op == paired[1].op in ("SEND", "RECV")
        alone = {_rank(timeout) for timeout in logs.timeouts} == {0, 1} and logs.setup.world_size <= 2
        yield Hypothesis(
            causes="send-recv-deadlock collective-mismatch p2p-broken rank-crashed slow-rank",
            strength=Strength.OBSERVED if both_alike and alone else Strength.HINT,
            summary=f"Both ranks wait in {paired[0].op}"
            if both_alike
            else "A send or receive was never answered",
            line=paired[0].line,
            evidence=[cite(timeout.hit) for timeout in paired[:2]],
            hung=True,
        )
        return
    described = [timeout for timeout in members if timeout.op]
    sized = [t for t in described if t.size and t.op not in SIZES_MAY_DIFFER]
    aspects: tuple[tuple[str, list[Timeout], Callable[[Timeout], Hashable]], ...] = (
        ("different collectives", described, lambda timeout: timeout.op),
        ("different points in their sequence of collectives", members, lambda timeout: timeout.seq),
        ("one collective with different sizes", sized, lambda timeout: timeout.size),
    )
    for aspect, compared, value in aspects:
        counts = Counter(map(value, compared)).most_common()
        if len(counts) < 2:
            continue
        odd = [timeout for timeout in compared if value(timeout) != counts[0][0]]
        is_minority = trusted and 2 * len(odd) < len(compared)
        known = [timeout.rank for timeout in odd] if not _is_world(members) else list(map(_rank, odd))
        examples = {value(timeout): timeout for timeout in reversed(compared)}
        yield Hypothesis(
            causes="collective-mismatch uneven-inputs unused-parameters",
            strength=Strength.OBSERVED if trusted else Strength.HINT,
            summary=f"The ranks timed out {'at' if 'points' in aspect else 'in'} {aspect}",
            line=members[0].line,
            evidence=[cite(examples[key].hit) for key, _ in counts[:3]],
            ranks=sorted(rank for rank in known if rank is not None) if is_minority else [],
            hung=True,
        )
        return


def _absent(logs: ParsedLogs, waits: list[Timeout]) -> Hypothesis | None:
    waiting = {rank for rank in map(_rank, waits) if rank is not None}
    seqs = {timeout.seq for timeout in waits}
    if not waiting or len(seqs) > 1:
        return None
    seq = seqs.pop() or 0
    idle = [t for t in logs.timeouts if not t.is_waiting and t.completed == seq - 1]
    idle = [
        t for t in idle if _rank(t) not in waiting and (t.group in ("", "0") or t.group == waits[0].group)
    ]
    ranks = sorted({rank for rank in map(_rank, idle) if rank is not None})
    if ranks and waits[0].group in ("", idle[0].group):
        says = f"{name_ranks(ranks).capitalize()} never began collective {seq}, in which the others timed out"
        return _stalled(waits[0], ranks, Strength.WHO, says, [cite(idle[0].hit)])
    waiting |= {rank for t in logs.timeouts if t.is_waiting and (rank := _rank(t)) is not None}
    dying = logs.log.printed(r"\[Rank (?P<rank>\d{1,6})\] (?:Some NCCL operations|To avoid data)")
    waiting |= {int(hit.details["rank"]) for hit in dying}
    seen = {line.rank for line in logs.log.lines if line.rank is not None} | waiting
    world = max(logs.setup.world_size, max(seen) + 1)
    if world - len(waiting) != 1:
        return None
    ranks = [next(rank for rank in range(world) if rank not in waiting)]
    # With few witnesses, the launcher may have killed the last rank just before its own timeout.
    strength = Strength.WHO if len(waiting) >= 3 else Strength.GUESS
    says = f"Rank {ranks[0]} is the only one that did not time out, so the others waited for it"
    return _stalled(
        waits[0], ranks, strength, says, [Evidence(waits[0].line.source, f"{name_ranks(waiting)} timed out")]
    )


def _stalled(first: Timeout, ranks: list[int], strength: Strength, says: str, evidence: list[Evidence]) -> Hypothesis:
    evidence = [*evidence, cite(first.hit)]
    stalled = causes("rank-stalled")
    return Hypothesis(
        causes=stalled, strength=strength, summary=says, line=first.line, evidence=evidence, ranks=ranks, hung=True
    )


def _still_working(logs: ParsedLogs, first: Timeout, ranks: list[int]) -> Iterator[Hypothesis]:
    """A progress bar that ran while the others waited."""
    bars = [bar for bar in logs.progress.bars if bar.line.source == first.line.source]
    before = [bar for bar in bars if first.line.index - 40 <= bar.line.index <= first.line.index][-8:]
    after = [bar for bar in bars if precedes(first.line, bar.line)][:50]
    latest = {bar.total: bar for bar in before if bar.done}
    for bar in sorted(latest.values(), key=lambda bar: -bar.elapsed_s) or after[:1]:
        later = next((other for other in after if other.total == bar.total and other.done > bar.done), None)
        if strength := _strength_of_bar(bar, first, moved=later is not None):
            who = name_ranks(ranks).capitalize() if ranks else "One rank"
            yield Hypothesis(
                causes="slow-rank",
                strength=strength,
                summary=f"{who} was still working when the others' wait ran out",
                line=first.line,
                evidence=[*(cite_line(b.line, _bar_text(b)) for b in (bar, later) if b), cite(first.hit)],
                ranks=ranks,
            )
            return


def _last_words(logs: ParsedLogs, first: Timeout, absent: Hypothesis | None) -> Iterator[Hypothesis]:
    """The last thing printed announces a long task, which scripts usually leave to rank 0."""
    before = logs.log.lines[max(first.line.index - 2, 0) : first.line.index]
    for line in reversed(before):
        if line.source == first.line.source and line.kind == "log" and _ANNOUNCES.search(line.text):
            waiting = {_rank(timeout) for timeout in logs.timeouts if timeout.timed_out}
            # Ranks wait for rank 0's result in a broadcast.
            await_result = first.op == "BROADCAST" and len(waiting) >= 3 and not waiting & {0, None}
            decides = await_result or (absent is not None and absent.decides and absent.ranks == [0])
            # A sharded checkpoint makes collectives of its own, so saving on one rank is a mismatch.
            decides &= "saving" not in line.text.lower() or first.size in ("", "1")
            yield Hypothesis(
                causes=causes("slow-rank" if decides else "slow-rank collective-mismatch"),
                strength=Strength.OBSERVED if decides else Strength.HINT,
                summary=f"{'Rank 0' if decides else 'A rank'} began a long task, and the others' wait ran out",
                line=first.line,
                evidence=[cite_line(line), *(absent.evidence if absent else [cite(first.hit)])],
                ranks=[0] if decides else [],
                hung=True,
            )
            return


def _left_early(logs: ParsedLogs, waits: list[Timeout]) -> Iterator[Hypothesis]:
    """A rank warns at its exit that its group still exists. Those that time out later waited for it."""
    raised = {stack.rank for stack in logs.stacks}
    excused = raised | set(map(_rank, waits)) | {None}
    exits = logs.log.printed(r"process group has NOT been destroyed", r"destroy_process_group\(\) was not")
    left = [hit for hit in exits if hit.line.rank not in excused and precedes(hit.line, waits[0].line)]
    if ranks := sorted({hit.line.rank or 0 for hit in left}):
        is_early = (waits[0].seq or 0) <= EARLY_SEQ
        yield Hypothesis(
            causes="collective-mismatch uneven-inputs"[:: 1 if is_early else -1],
            strength=Strength.SECONDARY,
            summary=f"{name_ranks(ranks).capitalize()} reached the end of the program while the others went on",
            line=left[0].line,
            evidence=[cite(left[0]), cite(waits[0].hit)],
            ranks=ranks,
            hung=True,
        )


def _strength_of_bar(bar: Bar, first: Timeout, moved: bool) -> Strength | None:
    share = bar.elapsed_s / (first.timeout_s or LONGEST_DEFAULT_TIMEOUT_S)
    early = first.seq is not None and first.seq <= EARLY_SEQ
    preparing = bool(PREPARING.search(bar.label))
    aside = preparing or bool(_EVALUATING.search(bar.label))
    unfinished = bar.done < 0.97 * bar.total
    fills_the_wait = 0.8 <= share <= 1.25
    if re.search(r"(?i)epoch|training", bar.label) and not aside:
        return None  # Training steps need the others, so this bar cannot have run without them.
    if moved and (aside or early or fills_the_wait):
        return Strength.OBSERVED
    # A bar that has run for just as long as the others waited began when they did.
    began_with_it = 0.97 <= share <= 1.03 and bar.elapsed_s >= 300
    if unfinished and began_with_it:
        return Strength.OBSERVED
    outlasts_it = early and share >= 0.8  # With so few collectives, the bar has run without any.
    if unfinished and ((fills_the_wait and aside) or outlasts_it or (preparing and share >= 0.25)):
        return Strength.OBSERVED
    return Strength.HINT if moved or (aside and unfinished) or fills_the_wait else None


def _bar_text(bar: Bar) -> str:
    label = re.split(r"\d{1,3}%", bar.label)[0].strip(" :|") or "A progress bar"
    return f"{label}: {bar.done} of {bar.total} after {bar.elapsed_s} s"


def _bare(logs: ParsedLogs, waits: list[Timeout], absent: Hypothesis | None) -> Hypothesis:
    first = waits[0]
    says = "A collective timed out, which does not say why"
    candidates = MIDWAY
    everyone = len(waits) > 1 and len(waits) >= logs.setup.world_size and not absent
    if at_start(logs):
        says = "The very first collective timed out, so the ranks never exchanged anything"
        candidates = AT_START
        if len(logs.setup.hosts) > 1:
            candidates = ("wrong-interface", "infiniband-fault", *AT_START)
        elif absent and absent.decides:
            candidates = ("slow-rank", *AT_START)
    elif first.seq is not None and first.seq <= EARLY_SEQ and not logs.progress.training:
        candidates = causes("collective-mismatch slow-rank p2p-broken uneven-inputs rank-crashed")
    elif logs.progress.bars and logs.progress.bars[-1].done >= 0.97 * logs.progress.bars[-1].total:
        says = "A collective timed out at the end of a loop, which does not say why"
        candidates = ("uneven-inputs", *(cause for cause in MIDWAY if cause != "uneven-inputs"))
    elif everyone and len({(t.seq, t.op, t.size) for t in waits}) == 1:
        candidates = (*MIDWAY[:3], "p2p-broken", "rank-crashed", "gpu-fault")
    evidence = [cite(timeout.hit) for timeout in waits[:2]]
    return Hypothesis(causes=candidates, strength=Strength.HINT, summary=says, line=first.line, evidence=evidence, hung=True)


def _without_details(logs: ParsedLogs) -> Iterator[Hypothesis]:
    patterns = (
        *COLLECTIVE_TIMEOUT,
        r"Timed out waiting \d{1,12}ms for",
        r"Some NCCL operations have failed or timed out",
        r"NCCL communicator was aborted",
        r"Operation timed out!",
        r"ast enqueued (?:NCCL )?work",
    )
    for hit in logs.gave_up[:1]:
        limit = re.search(r"(?:waiting|after) (\d{1,12}) ?ms", hit.line.text)
        wait = Timeout(hit=hit, member=None, rank=None, timeout_s=int(limit[1]) / 1000 if limit else None)
        yield from _still_working(logs, wait, [])
    for hit in logs.log.find(*patterns)[:1]:
        candidates = AT_START if at_start(logs) else MIDWAY
        says = "A collective timed out, which does not say why"
        yield Hypothesis(
            causes=candidates, strength=Strength.HINT, summary=says, line=hit.line, evidence=[cite(hit)], hung=True
        )


def _named_by_torch(logs: ParsedLogs) -> Iterator[Hypothesis]:
    patterns = (
        r"Ranks? (?P<ranks>\d[\d,\s]{0,400}?) failed to pass monitoredBarrier",
        r"\[(?P<ranks>\d[\d,\s]{0,400})\] finished collective #\d{1,12}, but didn't join",
    )
    for hit in logs.log.printed(*patterns)[:1]:
        ranks = sorted({int(rank) for rank in re.findall(r"\d{1,6}", hit.details["ranks"])})
        says = f"{name_ranks(ranks).capitalize()} did not reach the collective in which the others waited"
        yield Hypothesis(
            causes=("rank-stalled", *MIDWAY),
            strength=Strength.WHO,
            summary=says,
            line=hit.line,
            evidence=[cite(hit)],
            ranks=ranks,
            hung=True,
        )

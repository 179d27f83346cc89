"""Puts a finding's fixes into the words of the framework that the job uses."""

from collections.abc import Iterator, Sequence

from unhang.facts.job import Job
from unhang.model.causes import CAUSES
from unhang.model.causes.frameworks import FRAMEWORKS, OUT_OF_STEP, Framework, Trap
from unhang.model.frames import Stack, is_user, posix_path
from unhang.model.report import Finding, Fix
from unhang.model.texts import Text


def tailor(finding: Finding, job: Job, texts: Sequence[Text]) -> None:
    """The order is: the call at fault, what the rule advised, the framework's advice, general advice."""
    relevant = [f for f in FRAMEWORKS if finding.cause in f.fixes or finding.cause in OUT_OF_STEP]
    if not relevant:
        return
    stacks = list(_stacks(job))
    files = {file.replace("\\", "/") for file in {frame.file for _, _, stack in stacks for frame in stack}}
    seen = [f for f in FRAMEWORKS if _is_used(f, files, texts)]
    used = [f for f in seen if f in relevant and not any(f.name in other.wraps for other in seen)]
    calls = [(rank, stack) for rank, current, stack in stacks if current and finding.cause in OUT_OF_STEP]
    # The culprit's call comes first. Failing that, it may have skipped the one that the others are in.
    culprits = [stack for rank, stack in calls if rank in finding.ranks]
    others = [stack for _, stack in calls if finding.cause == "collective-mismatch"]
    trap = _trap(used, culprits + others)
    advice = [framework.fixes[finding.cause] for framework in used if finding.cause in framework.fixes]
    if not trap and not advice:
        return
    general = CAUSES[finding.cause].fixes
    ours = [*([trap.fix] if trap else []), *advice, *general]
    own = [fix for fix in finding.fixes if fix.text not in ours]
    first = 1 if trap else 0
    finding.fixes = [*map(Fix, ours[:first]), *own, *map(Fix, ours[first:])]


def _stacks(job: Job) -> Iterator[tuple[int | None, bool, Stack]]:
    """Each with its rank, and whether the rank is held up there or only passed through."""
    for rank in (rank for world in job.worlds for rank in world.ranks.values()):
        # Under NCCL the call that holds a rank up has returned, so only its record shows who made it.
        yield from ((rank.number, True, call.stack) for call in rank.open[:1])
        yield from ((rank.number, False, call.stack) for call in rank.calls[-2:])
    for process in job.live.processes:
        yield from ((process.rank, thread.is_main, thread.frames) for thread in process.python_threads)
    yield from ((each.rank, False, each.agent.error.frames) for each in job.departures if each.agent.error)


def _is_used(framework: Framework, files: set[str], texts: Sequence[Text]) -> bool:
    for path in framework.paths:
        if any(f"/{path}" in f"/{file}" for file in files):
            return True
        # In a log, only a path into an installed package counts: prose may name any framework.
        spellings = (f"-packages/{path}", f"-packages/{path}".replace("/", "\\"))
        if any(spelling in text.text for text in texts for spelling in spellings):
            return True
    return False


def _trap(frameworks: list[Framework], stacks: list[Stack]) -> Trap | None:
    """The innermost one, between a rank's wait and the user's code that led there."""
    for stack in stacks:
        for frame in stack:
            if is_user(file := posix_path(frame)):
                break
            for trap in (trap for framework in frameworks for trap in framework.traps):
                if frame.function in trap.functions and file.endswith(trap.file):
                    return trap
    return None

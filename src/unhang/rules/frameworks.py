"""Puts a finding's fixes into the words of the framework that the job uses."""

from collections.abc import Iterator

from unhang.model.bundle import Bundle
from unhang.model.causes import CAUSES
from unhang.model.causes.frameworks import FRAMEWORKS, OUT_OF_STEP, Framework, Trap
from unhang.model.frames import Stack, is_user
from unhang.model.report import Finding, Fix


def tailor(finding: Finding, bundle: Bundle) -> None:
    """The order is: the call at fault, what the rule advised, the framework's advice, general advice."""
    relevant = [f for f in FRAMEWORKS if finding.cause in f.fixes or finding.cause in OUT_OF_STEP]
    if not relevant:
        return
    stacks = list(_stacks(bundle))
    files = {frame.file.replace("\\", "/") for _, _, stack in stacks for frame in stack}
    seen = [f for f in FRAMEWORKS if _is_used(f, files, bundle)]
    used = [f for f in seen if f in relevant and not any(f.name in other.wraps for other in seen)]
    calls = [(rank, stack) for rank, current, stack in stacks if current and finding.cause in OUT_OF_STEP]
    # The culprit's call comes first. Failing that, it may have skipped the one that the others are in.
    culprits = [stack for rank, stack in calls if rank in finding.ranks]
    trap = _trap(used, culprits) or (
        finding.cause == "collective-mismatch" and _trap(used, [stack for _, stack in calls])
    )
    advice = [framework.fixes[finding.cause] for framework in used if finding.cause in framework.fixes]
    if not trap and not advice:
        return
    general = CAUSES[finding.cause].fixes
    ours = [*([trap.fix] if trap else []), *advice, *general]
    own = [fix for fix in finding.fixes if fix.text not in ours]
    first = 1 if trap else 0
    finding.fixes = [*map(Fix, ours[:first]), *own, *map(Fix, ours[first:])]


def _stacks(bundle: Bundle) -> Iterator[tuple[int | None, bool, Stack]]:
    """Each with its rank, and whether the rank is there now or only passed through."""
    for node in bundle.watch.nodes if bundle.watch else ():
        processes = node.after.processes if node.after else []
        for process in processes:
            rank = process.agent.rank if process.agent else None
            yield from ((rank, thread.is_main, thread.frames) for thread in process.threads)
        for agent in [*node.departed, *(process.agent for process in processes if process.agent)]:
            yield from ((agent.rank, False, call.frames) for call in agent.collectives)
            yield from ((agent.rank, False, stack) for dump in agent.dumps for stack in dump.stacks)
            if agent.error:
                yield agent.rank, False, agent.error.frames
    distinct: set[tuple[bool, Stack]] = set()
    for dump in bundle.dumps:
        call = next((entry for entry in dump.entries if not entry.finished), None)
        for index, stack in enumerate(dump.stacks):
            current = call is not None and call.stack == index
            if (current, stack) not in distinct:
                distinct.add((current, stack))
                yield dump.rank, current, stack


def _is_used(framework: Framework, files: set[str], bundle: Bundle) -> bool:
    for path in framework.paths:
        if any(f"/{path}" in f"/{file}" for file in files):
            return True
        # In a log, only a path into an installed package counts: prose may name any framework.
        spellings = (f"-packages/{path}", f"-packages/{path}".replace("/", "\\"))
        if any(spelling in text.text for text in bundle.texts for spelling in spellings):
            return True
    return False


def _trap(frameworks: list[Framework], stacks: list[Stack]) -> Trap | None:
    """The innermost one, between a rank's wait and the user's code that led there."""
    for stack in stacks:
        for frame in stack:
            file = frame.file.replace("\\", "/")
            if is_user(file):
                break
            for trap in (trap for framework in frameworks for trap in framework.traps):
                if frame.function in trap.functions and file.endswith(trap.file):
                    return trap
    return None

"""What one check of a machine has to say."""

from collections.abc import Callable, Iterator

from unhang.facts.machine.view import MachineView
from unhang.model.report import Unavailable
from unhang.rules.hypothesis import Hypothesis

# A fault, a note for the reader, or something that could not be checked.
Remarks = Iterator[Hypothesis | str | Unavailable]
Check = Callable[[MachineView], Remarks]


def risk(cause: str, summary: str, sure: object) -> Hypothesis:
    return Hypothesis(cause, summary).doubtful(not sure)


def size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} B"

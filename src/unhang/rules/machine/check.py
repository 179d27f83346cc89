"""What one check of a machine has to say."""

from collections.abc import Callable, Iterator

from unhang.facts.machine.view import MachineView
from unhang.model.report import Finding, Unavailable

# A finding, a note for the reader, or something that could not be checked.
Remarks = Iterator[Finding | str | Unavailable]
Check = Callable[[MachineView], Remarks]


def size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} B"


def age(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"

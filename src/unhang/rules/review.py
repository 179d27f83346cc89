"""What the checks of a machine, or of the links between machines, come to."""

from dataclasses import dataclass, field

from unhang.model.report import Table, Unavailable
from unhang.rules.hypothesis import Hypothesis


@dataclass
class Review:
    hypotheses: list[Hypothesis] = field(default_factory=list)
    is_incomplete: bool = False  # Something that matters could not be checked.
    summary: str = ""  # Used where no fault is likely.
    notes: list[str] = field(default_factory=list)
    unavailable: list[Unavailable] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)

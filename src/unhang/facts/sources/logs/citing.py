"""Lines of a log as evidence."""

from unhang.facts.sources.logs.lines import Line
from unhang.facts.sources.logs.log import Hit, shortened
from unhang.facts.sources.logs.stacks import PrintedStack
from unhang.model.frames import posix_path
from unhang.model.report import Evidence


def cite(what: Hit | Line | PrintedStack, text: str = "") -> Evidence:
    """With the rank that printed it. `text` stands in for a line's own."""
    if isinstance(what, PrintedStack):
        names = (f"{f.function} ({posix_path(f).rpartition('/')[2]}:{f.line})" for f in what.frames[:4])
        text = "in " + ", called from ".join(name.replace(" (:0)", "").replace(":0)", ")") for name in names)
    line = line_of(what)
    rank = what.rank if isinstance(what, PrintedStack) else line.rank
    text = what.quote if isinstance(what, Hit) else shortened(text or line.text)
    return Evidence(line.source, text if rank is None else f"rank {rank}: {text}")


def line_of(what: Hit | Line | PrintedStack) -> Line:
    return what.line if isinstance(what, Hit) else what.start if isinstance(what, PrintedStack) else what

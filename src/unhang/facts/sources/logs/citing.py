"""Lines of a log as evidence."""

from unhang.facts.sources.logs.lines import Line
from unhang.facts.sources.logs.log import Hit, shortened
from unhang.facts.sources.logs.stacks import PrintedStack
from unhang.model.report import Evidence


def cite(hit: Hit) -> Evidence:
    return Evidence(hit.line.source, _with_rank(hit.quote, hit.line.rank))


def cite_line(line: Line, text: str = "") -> Evidence:
    return Evidence(line.source, _with_rank(shortened(text or line.text), line.rank))


def cite_stack(stack: PrintedStack) -> Evidence:
    names = (
        f"{f.function} ({f.file.replace(chr(92), '/').rpartition('/')[2]}:{f.line})" for f in stack.frames[:4]
    )
    text = ", called from ".join(name.replace(" (:0)", "").replace(":0)", ")") for name in names)
    return Evidence(stack.start.source, _with_rank(shortened(f"in {text}"), stack.rank))


def _with_rank(text: str, rank: int | None) -> str:
    return text if rank is None else f"rank {rank}: {text}"

"""A text as lines: who printed each, and which ones only continue the line before."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from unhang.facts.sources.logs.prefixes import split_prefixes, unescaped, unquoted
from unhang.model.texts import GAP, Text

LONGEST_LINE = 8192  # A longer line is read in pieces.
NARROWEST, WIDEST = 38, 320  # Of the windows in which lines get wrapped.
USUAL_WIDTHS = (40, 60, 72, 78, 79, 80, 100, 120, 132)

_STARTS = re.compile(
    r"\s{2}|\s?(?:File:? \"|Traceback |\[[EWI][\d ]|\[rank|#\d{1,3} |frame #|Thread |Process \d|\^C|\.\.\.$"
    r"|[\w.]{0,80}(?:Error|Exception|Interrupt)(?::|$)|\S{1,80}:\d{1,8}:\d{1,8} \[|(?:WARNING|ERROR|INFO)\b"
    r"|During handling|The above exception|terminate called|[|+╭╰]|\(Pdb|Killed$|```)"
)
_PROSE = re.compile(
    r"(?<![\w/\[-])(?:[Ii] (?:am|was|have|had|get|got|see|saw|use|tried|think|ran|run|do|did|can)"
    r"|I'[mvd]|I [a-z]{2}|[Mm]y [a-z]|[Ww]e (?:tried|get|got|see|saw|had|hit|used to)|[Aa]nyone|[Tt]hanks"
    r"|(?:This|It) is not (?:an?|the) |[Ss]imilar to #|used to |[Uu]nlike )"
)
_MACHINE = re.compile(r"[a-z_]{1,20}: |\[|File \"|[\w.]{1,80}(?:Error|Exception): |WARNING|INFO|ERROR")
_CODE = re.compile(r"(?:if|elif|except|assert|echo|grep|\$|#|//) |(?:print|logger\.\w{1,9})\(|>>>")
_FENCE = re.compile(r"(?m)^[ >]{0,8}```\w{0,20} {0,8}\r?$")
_RANK_IN_NAME = re.compile(r"(?i)rank[_-]?(\d{1,6})(?!\d)[^/\\]{0,20}$")
_RANK_KEYS = ("rank", "mpi")


class Line(Struct):
    index: int  # Among the lines of all texts.
    source: str
    text: str  # With single spaces.
    rank: int | None = None  # Global.
    stream: str = ""  # Tells apart the processes that share a log.
    indented: bool = False
    boxed: bool = False
    uncaught: bool = False  # A traceback's first line, as torch's exception hook prints it.
    unfenced: bool = False  # Between the code blocks of a bug report.
    joins: bool = False  # It may continue the line before.
    wrapped: bool = False  # The line before is so full that it surely does.
    kind: str = "log"  # Or "prose", a person's sentence, or "code", a pasted program or command.

    def precedes(self, other: "Line") -> bool:
        """Lines of different texts are in no known order."""
        return self.source == other.source and self.index < other.index


def read_lines(texts: Sequence[Text]) -> list[Line]:
    lines: list[Line] = []
    for text in sorted(texts, key=lambda text: (text.name, text.text)):
        # The blocks of a bug report may come from different runs, and in any order.
        parts = _FENCE.split(text.text)
        if len(parts) < 3:
            _read(text, text.name, lines)
            continue
        for number, part in enumerate(parts):
            first = len(lines)
            _read(Text(name=text.name, text=part), f"{text.name}, part {number + 1}", lines)
            for line in lines[first:]:
                line.unfenced = number % 2 == 0
    return lines


def _read(text: Text, source: str, lines: list[Line]) -> None:
    pieces = list(_pieces(text.text))
    width = _window_width(pieces)
    named = _RANK_IN_NAME.search(text.name)
    first = len(lines)
    tasks: dict[int, int] = {}
    room = 0  # The length of the line before.
    for piece in pieces:
        own, found = split_prefixes(piece)
        words = own.split()
        if not words:
            room = 0
            continue
        line = Line(len(lines), source, " ".join(words), indented=own[0] in " \t", boxed="box" in found)
        line.stream = " ".join(value for key, value in found.items() if key != "tag" and value)
        line.rank = next((int(found[key]) for key in _RANK_KEYS if key in found), None)
        line.uncaught = line.rank is not None and f"[rank{line.rank}]: Traceback" in piece
        if "task" in found:
            tasks[line.index] = int(found["task"])
        is_full = room == LONGEST_LINE or (room > 0 and 0 < width < room + 1 + len(words[0]))
        is_long = room >= NARROWEST or (room > 0 and lines[-1].text.endswith(("-", " in", "File")))
        if (is_full or is_long) and own != GAP and not _STARTS.match(own):
            before = lines[-1]
            line.joins = not line.stream or line.stream == before.stream
            if line.joins and is_full and own == piece and line.text[:16] != before.text[:16]:
                line.wrapped = True
                line.rank, line.stream, line.kind = before.rank, before.stream, before.kind
                if before.index in tasks:
                    tasks[line.index] = tasks[before.index]
        if not found and line.kind == "log":
            line.kind = _kind(line.text)
        room = len(piece)
        lines.append(line)
    # A Slurm task is a rank only where no launcher runs inside it.
    labelled = len(tasks) * 2 > len(lines) - first and not re.search(r"distributed[./]elastic", text.text)
    if labelled and all(line.rank in (None, tasks.get(line.index)) for line in lines[first:]):
        for index, task in tasks.items():
            lines[index].rank = task
    if named and all(line.rank in (None, int(named[1])) for line in lines[first:]):
        for line in lines[first:]:
            line.rank = int(named[1])


def _kind(text: str) -> str:
    if _CODE.match(text):
        return "code"
    return "prose" if _PROSE.search(text, 0, 2000) and not _MACHINE.match(text) else "log"


def _window_width(pieces: list[str]) -> int:
    """The width at which the text was wrapped, or 0. Every text has a longest line, so one proves little."""
    width = max(map(len, pieces), default=0)
    if not NARROWEST <= width <= WIDEST:
        return 0
    full = {re.sub(r"\d", "", piece) for piece in pieces if len(piece) >= width - 8}
    return width if len(full) > 1 or width in USUAL_WIDTHS else 0


def _pieces(text: str) -> Iterator[str]:
    for line in unescaped(text).split("\n"):
        line = unquoted(line)
        if "\\n  File " in line:  # A traceback inside a repr.
            yield from (part[:LONGEST_LINE] for part in line.replace('\\"', '"').split("\\n"))
        elif len(line) <= LONGEST_LINE:
            yield line
        else:
            yield from (line[start : start + LONGEST_LINE] for start in range(0, len(line), LONGEST_LINE))

"""Signs that a job was getting somewhere."""

import re
from bisect import bisect_left, bisect_right

from msgspec import Struct

from unhang.facts.sources.logs.lines import Line
from unhang.facts.sources.logs.log import Log

_BAR = re.compile(r"(?<!\d)(\d{1,12})/(\d{1,12}) ?\[(?:(\d{1,4}):)?(\d\d):(\d\d)<")
_STEP = re.compile(
    r"(?:loss|Loss|LOSS)\w{0,12}['\"]? ?[:=|]? ?-?\d"
    r"|(?:[Ss]tep|[Ii]ter(?:ation)?|tick|[Bb]atch)['\"]?[:= ] ?\[?"
    r"0{0,8}[1-9]|[Ee]poch:? ?\[?\d{1,6}\]? ?[\[/,|]|Avg bus bandwidth"
)
PREPARING = re.compile(
    r"(?i)tokeniz|\bmap\b|filter|generating|grouping|download|preprocess|cach|extract|scanning|convert|packing"
    r"|saving|upload|loading|fetching|formatting|applying"
)
_WISH = re.compile(r"(?i)\b(?:should|expect|until|after|when|before|once|but|not|never|echo|print)")
_FINISHED = (
    r"(?:Training|training|Run|Job) (?:has |is )?(?:finished|completed?|done|ended)\b(?! with (?:err|exit))",
    r"Finished [tT]raining",
    r"done training in \d",
    r"exits successfully",
    r"'train_runtime':",
    r"`Trainer\.fit` stopped: `max_",
    r"worker group successfully finished",
    r"Avg bus bandwidth : [\d.]{0,8}[1-9]",
)


class Bar(Struct):
    line: Line
    label: str
    done: int
    total: int
    elapsed_s: int


class Progress:
    def __init__(self, log: Log) -> None:
        self.bars: list[Bar] = []
        self.steps: list[int] = []  # The indices of the lines that show a step.
        self.training: list[int] = []  # Without those that only load or prepare data.
        self._log = log
        self._first_index = {line.source: line.index for line in reversed(log.lines)}
        for line in log.lines:
            text = line.text
            bars = list(_BAR.finditer(text)) if "<" in text else []
            for match in bars[-4:]:
                done, total, hours, minutes, seconds = (int(part or 0) for part in match.groups())
                label = text[: match.start()].rpartition("]")[2][:120]
                self.bars.append(Bar(line, label, done, total, hours * 3600 + minutes * 60 + seconds))
            is_printed = line.kind == "log" and not line.unfenced
            if is_printed and (self.bars[-1].done if bars else _STEP.search(text, 0, 400)):
                self.steps.append(line.index)
                if not (bars and PREPARING.search(self.bars[-1].label)):
                    self.training.append(line.index)
        self.finishes = [hit.line for hit in log.find(*_FINISHED) if not _is_wish(hit.line)]
        self.finish = self.finishes[-1] if self.finishes else None
        self._last_finish = {line.source: line.index for line in self.finishes}

    def steps_after(self, line: Line) -> int:
        last = self._log.last_index[line.source]
        return bisect_right(self.steps, last) - bisect_right(self.steps, line.index)

    def training_before(self, line: Line) -> int:
        first = self._first_index[line.source]
        return bisect_right(self.training, line.index) - bisect_left(self.training, first)

    def finished_after(self, line: Line) -> bool:
        """Scripts announce the end whatever happened, so there must have been steps on the way."""
        return self._last_finish.get(line.source, -1) > line.index and self.steps_after(line) > 0


def _is_wish(line: Line) -> bool:
    return line.kind == "prose" or line.unfenced or bool(_WISH.search(line.text))

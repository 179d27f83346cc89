"""The patterns in which library messages are written down.

A pattern is a regular expression with no `|` outside brackets, and two changes. A space also matches
nothing, because a wrapped line loses one. `~` is a gap of up to 200 characters. Every repeat is bounded, so
the time is linear.
"""

import re
from collections.abc import Iterator
from functools import cache

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]])+\]|\{[\d,]+\}|.")


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(" ", " ?").replace("~", ".{0,200}?"))


@cache
def needle(pattern: str) -> str:
    """The longest text, without spaces, that every match holds. Looking for it saves compiling the rest."""
    runs, depth = [""], 0
    for token in _TOKEN.findall(pattern):
        if token in "()":
            depth += 1 if token == "(" else -1
            runs.append("")
        elif depth or token == " ":
            continue
        elif token in "?*+" or token[0] == "{":
            runs[-1] = runs[-1][:-1]
            runs.append("")
        elif token in ".~^$" or token[0] == "[" or (token[0] == "\\" and token[1].isalpha()):
            runs.append("")
        else:
            runs[-1] += token[-1]
    return max(runs, key=len)


@cache
def literal(pattern: str) -> str:
    """The one text, without spaces, that the pattern matches. Empty if it matches several."""
    return needle(pattern) if needle(pattern) == re.sub(r"[\\ ]", "", pattern) else ""


class Haystack:
    """Text that many patterns are tried on."""

    def __init__(self, text: str, squeezed: str | None = None) -> None:
        self.text = text
        self.squeezed = "".join(text.split()) if squeezed is None else squeezed

    def matches(self, pattern: str) -> Iterator[re.Match[str]]:
        if needle(pattern) in self.squeezed:
            yield from compiled(f"(?m){pattern}").finditer(self.text)

    def has(self, *patterns: str) -> bool:
        return any(next(self.matches(pattern), None) for pattern in patterns)

"""The examples in the manual. A comment on the line before a fence says what to do with it.

<!-- run -->            Run it (sh, console or python), and expect status 0.
<!-- run exit=1 -->     The same, with another status.
<!-- file train.py -->  Write it to the folder in which the page's examples run.
<!-- from PATH -->      Its lines, but for "...", are in that file of the project, in that order.

In a console fence, lines that start with "$ " run and the others must be in the output; ... matches anything.
"""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support.command import run

SHELLS = ("sh", "bash", "shell", "console")


@dataclass
class Example:
    line: int
    language: str
    text: str
    marker: list[str]

    @property
    def lines(self):
        return re.sub(r"\\\n\s*", " ", self.text).splitlines()

    @property
    def commands(self):
        if self.language == "console":
            return [line[2:] for line in self.lines if line.startswith("$ ")]
        return self.lines

    @property
    def output(self):
        shown = self.lines if self.language == "console" else []
        return [line for line in shown if line.strip() and not line.startswith("$ ")]


def examples(page):
    found, marker = [], []
    for token in MarkdownIt().parse(page):
        if token.type == "fence":
            found.append(Example(token.map[0] + 1, token.info.strip(), token.content, marker))
        else:
            assert not marker, f"<!-- {' '.join(marker)} --> is not followed by a fence"
        comment = token.type == "html_block" and re.fullmatch(
            r"\s*<!-- ((?:run|file|from)\b.*?) -->\s*", token.content
        )
        marker = comment[1].split() if comment else []
    return found


def perform(example, folder):
    action, *arguments = example.marker
    if action == "file":
        (folder / arguments[0]).write_text(example.text, "utf-8")
        return
    if action == "from":
        source = iter((Path(__file__).parents[2] / arguments[0]).read_text("utf-8").splitlines())
        absent = [line for line in example.text.splitlines() if line.strip() != "..." and line not in source]
        assert not absent, f"line {example.line}: {arguments[0]} lacks {absent[0]!r}"
        return
    status = int(arguments[0].removeprefix("exit=")) if arguments else 0
    assert example.language in (*SHELLS, "python"), f"line {example.line}: cannot run {example.language!r}"
    if example.language == "python":
        result = run(sys.executable, "-c", example.text, cwd=folder)
    else:
        result = run("bash", "-e", "-c", "\n".join(example.commands), cwd=folder)
    said = result.stdout + result.stderr
    assert result.returncode == status, f"line {example.line}: status {result.returncode}\n{said}"
    for line in example.output:
        pattern = ".*".join(re.escape("".join(part.split())) for part in line.split("..."))
        assert re.search(pattern, "".join(said.split())), f"line {example.line}: no {line!r} in\n{said}"


def invocations(example):
    """The arguments of each unhang command in a shell example."""
    for line in example.commands if example.language in SHELLS else ():
        if match := re.search(r"(?:^|[\s(])(?<!install )unhang ([^#|;&<>)]*)", line.partition("#")[0]):
            try:
                yield shlex.split(match[1])
            except ValueError:  # A quotation that goes on past a pipe or a bracket.
                yield match[1].split()

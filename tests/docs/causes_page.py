"""Writes docs/causes.md from the catalogue: python -m tests.docs.causes_page"""

import re
from pathlib import Path

from unhang.model.causes import CAUSES

PAGE = Path(__file__).parents[2] / "docs" / "causes.md"
INTRODUCTION = """\
<!-- Generated from src/unhang/model/causes by: python -m tests.docs.causes_page -->
# Causes

Every cause that unhang can name. `unhang causes ID` prints one in the terminal.

Search this page for your error message; `...` stands for a part that varies. One message can have several
causes, and a timeout comes from the ranks that waited, so let `unhang explain LOG` weigh the whole log."""


def prose(text):
    """Escaped, except for what the catalogue already marks as code."""
    pieces = re.split(r"(`[^`]+`)", text)
    pieces[::2] = [re.sub(r"[\\*<\[|~$]|(?<![A-Za-z0-9])_", r"\\\g<0>", piece) for piece in pieces[::2]]
    return "".join(pieces)


def render():
    groups = {}
    for cause in CAUSES.values():
        groups.setdefault(cause.group, []).append(cause)
    index = [
        f"| {group} | {', '.join(f'[{cause.id}](#{cause.id})' for cause in causes)} |"
        for group, causes in groups.items()
    ]
    blocks = [INTRODUCTION, "\n".join(["| Group | Causes |", "|---|---|", *index])]
    for group, causes in groups.items():
        blocks.append(f"## {group}")
        for cause in causes:
            blocks += [f"### {cause.id}", f"**{prose(cause.title)}.** {prose(cause.explanation)}"]
            if cause.messages:
                blocks.append("\n".join(["```text", *cause.messages, "```"]))
            blocks.append("\n".join(f"- {prose(fix)}" for fix in cause.fixes))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")

import os
import re
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from tests.support import reports
from unhang.cli.output import show
from unhang.model.report import Report
from unhang.report.terminal import render

COLOUR = re.compile(r"\x1b\[[\d;]*m")


def test_ranks_at_one_line_share_a_row_and_the_culprit_leads():
    assert render(reports.mismatch(8, 3)).splitlines() == [
        "unhang: hung for 6 s. Rank 3 calls all_reduce where the others call broadcast "
        "(collective-mismatch, proven)",
        "",
        "  rank 3         train.py:19 in log_loss  dist.all_reduce(loss)  <- in all_reduce #7",
        "  ranks 0-2,4-7  train.py:33 in step      dist.broadcast(loss)   waiting for rank 3",
        "",
        "  Why     Call #7 of group 0 differs, and every rank is blocked in it.",
        "  Fix     Make every rank call the same collectives.",
        "          DEBUG=1 python 'my train.py'",
        "  Bundle  /home/alice/.local/state/unhang/bundles/1.unhang",
    ]


@pytest.mark.parametrize(
    "report", [reports.full(), reports.mismatch(1024, 517), reports.ring(1024), reports.scattered(1024)]
)
def test_it_fits_80_by_24_and_keeps_the_verdict_and_the_fix(report):
    text = render(report, 80, height=24)
    assert sum(max(1, -(-cell_len(line) // 80)) for line in text.splitlines()) < 24
    assert "collective-mismatch" in text
    assert "DEBUG=1 python 'my train.py'" in text


def test_what_is_cut_is_pointed_to():
    assert "--html FILE" in render(reports.full(), 80, height=24)
    assert "--html FILE" not in render(reports.mismatch(), 80, height=24)


def test_a_ring_is_one_row():
    assert render(reports.ring(1024)).count("waiting for") == 1
    assert "ranks 0-1023" in render(reports.ring(1024))


@pytest.mark.parametrize("width", [20, 30, 40, 50, 60, 72, 80, 120])
def test_a_narrow_terminal_wraps_all_but_what_is_copied(width):
    report = reports.mismatch(8)
    report.findings[0].summary += " 損失が一致しません" * 5
    lines = render(report, width).splitlines()
    copied = [line for line in lines if "DEBUG=1 python 'my train.py'" in line or report.bundle in line]
    assert len(copied) == 2
    assert max(cell_len(line) for line in lines if line not in copied) <= width
    assert "dist.all_reduce(loss)" in "".join("".join(lines).split())


@pytest.mark.parametrize("width", [30, 80, None])
def test_a_wide_table_loses_no_cell(width):
    text = render(Report(status="ok", summary="Fine.", tables=[reports.topology(16)]), width, height=24)
    assert (text.count("NV18"), text.count("SYS")) == (48, 192)
    assert max(map(len, text.splitlines())) <= (width or 200)


def test_a_guess_is_not_stated_as_the_cause():
    report = reports.mismatch()
    report.status, report.summary, report.findings[0].confidence = "inconclusive", "Unclear.", "possible"
    text = render(report)
    assert text.startswith("unhang: inconclusive. Unclear.\n")
    assert "  Maybe   Rank 1 calls" in text
    assert "  Try " in text and "  Fix " not in text


def test_markup_and_emoji_codes_stay_text():
    odd = "[bold red]x[/] [link=y] :smile:"
    assert render(reports.with_text(reports.mismatch(), odd), colour=True).count(odd) >= 8


@settings(max_examples=30)
@given(st.text(st.sampled_from("\x1b\x07\x08\r\n\x9b\x00\u202e\u2028[]2J;m") | st.characters(), max_size=20))
def test_no_text_can_act_on_the_terminal(text):
    report = reports.with_text(reports.full(), text)
    report.processes = report.processes if len(text) % 2 else []
    output = render(report, 80).replace("\n", "")
    assert not [c for c in output if unicodedata.category(c) in ("Cc", "Cs", "Zl") or c == "\u202e"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(
    ("env", "coloured"),
    [({}, True), ({"NO_COLOR": ""}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)],
)
def test_a_real_terminal_gets_its_width_and_colour_unless_refused(monkeypatch, env, coloured):
    import fcntl
    import struct
    import termios

    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"TERM": "xterm", **env}.items():
        monkeypatch.setenv(name, value)
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 70, 0, 0))
    with open(theirs, "w") as stream, open(ours, "rb", buffering=0) as screen:
        show(reports.mismatch(), stream)
        seen = b""
        while b"1.unhang" not in seen:
            seen += screen.read(4096)
    assert (b"\x1b" in seen) == coloured
    assert 60 < max(map(len, COLOUR.sub("", seen.decode()).splitlines())) <= 70


def test_a_file_gets_plain_unwrapped_text_whatever_its_encoding(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "40")
    report = reports.mismatch()
    report.notes = ["naïve"]
    with open(tmp_path / "log", "w", encoding="ascii") as stream:
        show(report, stream)
    text = (tmp_path / "log").read_text()
    assert "\x1b" not in text
    assert text.splitlines()[0].endswith("(collective-mismatch, proven)")
    assert r"na\xefve" in text

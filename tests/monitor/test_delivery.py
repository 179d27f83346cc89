"""A report that cannot be delivered."""

import pytest

from unhang.model import faults
from unhang.model.report import Report
from unhang.supervise.settings import Audience


@pytest.mark.parametrize("debug", ["", "1"])
def test_a_failed_delivery_is_told_and_costs_no_other(monkeypatch, debug):
    def broken_renderer(_report):
        raise ValueError("no such\ncolumn")

    monkeypatch.setenv("UNHANG_DEBUG", debug)
    said, shown = [], []
    faults.show_with(said.append)
    Audience(say=said.append, show=shown.append, listeners=[broken_renderer]).deliver(
        Report(status="ok"), True
    )
    assert (len(said), len(shown)) == (1, 1)
    assert "ValueError" in said[0]
    assert ("\n" in said[0], "broken_renderer" in said[0]) == (bool(debug), bool(debug))

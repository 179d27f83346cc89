"""Logs and pasted text, parsed."""

from unhang.facts.sources.logs.citing import cite
from unhang.facts.sources.logs.lines import Line
from unhang.facts.sources.logs.log import Hit
from unhang.facts.sources.logs.parsed import ParsedLogs
from unhang.facts.sources.logs.stacks import PrintedStack
from unhang.facts.sources.logs.timeouts import Timeout

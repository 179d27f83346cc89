"""A hypothesis that rests on lines of a text."""

from unhang.facts.sources.logs import Hit, Line, PrintedStack, cite
from unhang.facts.sources.logs.citing import line_of
from unhang.model.report import Evidence
from unhang.rules.hypothesis import Hypothesis, Strength

Cited = Hit | Line | PrintedStack | Evidence | None


def suggest(
    causes: str, strength: Strength, summary: str, *cited: Cited, ranks: list[int] | None = None
) -> Hypothesis:
    """It stands at the first line that it cites, and takes its location from the first stack."""
    found = Hypothesis(causes, summary, ranks=ranks, strength=strength)
    shown = [each for each in cited if each]
    found.evidence = list(dict.fromkeys(each if isinstance(each, Evidence) else cite(each) for each in shown))
    found.line = next((line_of(each) for each in shown if not isinstance(each, Evidence)), None)
    found.location = next((each.location for each in shown if isinstance(each, PrintedStack)), None)
    return found


def suggest_hang(
    causes: str, strength: Strength, summary: str, *cited: Cited, ranks: list[int] | None = None
) -> Hypothesis:
    found = suggest(causes, strength, summary, *cited, ranks=ranks)
    found.hung = True
    return found

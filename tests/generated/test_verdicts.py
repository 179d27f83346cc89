"""The quick part of `python -m tests.generated.score`, whose --show prints any seed named here."""

from tests.generated.score import Score

PROGRAMS = 250


def test_generated_programs_get_true_verdicts():
    score = Score(range(PROGRAMS))
    assert score.total["healthy"] > PROGRAMS and score.total["singled out"] > PROGRAMS
    assert score.passed, f"\n{score}"

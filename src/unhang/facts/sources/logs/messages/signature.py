"""A message that libraries print, and how much it says."""

from typing import Literal

from msgspec import Struct

# proven:  the message states the cause.
# likely:  it nearly always has this cause.
# second:  it has this cause, unless something else failed too: a dead peer brings it about as well.
# waiting: it has this cause if the job gets no further: healthy jobs print it and go on.
# hint:    it only suggests its causes.
Weight = Literal["proven", "likely", "second", "waiting", "hint"]


class Signature(Struct, frozen=True):
    causes: tuple[str, ...]  # Best first. Any after the first are only candidates.
    weight: Weight
    says: str
    patterns: tuple[str, ...]  # Named groups become the finding's details.
    fix: str = ""  # Where the catalogue's advice is too general.
    env: tuple[tuple[str, str], ...] = ()
    details: tuple[tuple[str, str], ...] = ()
    repeats: int = 1  # How often it must be printed to decide.
    unless: tuple[str, ...] = ()  # Patterns that, anywhere in the texts, leave it a hint.
    overrules: bool = False  # A hint that keeps later rows from deciding on its line.


def row(
    causes: str,
    weight: Weight,
    says: str,
    *patterns: str,
    fix: str = "",
    env: dict[str, str] | None = None,
    repeats: int = 1,
    unless: tuple[str, ...] = (),
    overrules: bool = False,
    **details: str,
) -> Signature:
    settings, facts = tuple((env or {}).items()), tuple(details.items())
    return Signature(
        tuple(causes.split()), weight, says, patterns, fix, settings, facts, repeats, unless, overrules
    )

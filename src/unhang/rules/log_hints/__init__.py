"""What the words of logs and pasted text suggest, beyond the calls and waits that they show."""

from unhang.facts.sources.logs.messages.noise import HARMLESS
from unhang.facts.sources.logs.parsed import ParsedLogs
from unhang.rules import messages
from unhang.rules.log_hints import crashes, endings, places, setup, stacks, timeouts

RULES = tuple(module.hints for module in (messages, setup, places, crashes, timeouts, stacks, endings))


def ran_to_its_end(logs: ParsedLogs) -> bool:
    last = logs.progress.finishes[-1] if logs.progress.finishes else None
    went_on = last and (
        logs.progress.steps_after(last) > 5 or any(s.start.index > last.index for s in logs.stacks)
    )
    return last is not None and not went_on


def notes(logs: ParsedLogs) -> list[str]:
    names = list(dict.fromkeys(name for pattern, name in HARMLESS if logs.log.has(pattern)))
    found = [f"Harmless, and printed by healthy jobs too: {'; '.join(names)}."] if names else []
    if logs.gave_up and logs.log.has(r"Root Cause \(first observed failure\)"):
        found.append('torchrun\'s "Root Cause" is only the first process that exited, here one that waited.')
    return found

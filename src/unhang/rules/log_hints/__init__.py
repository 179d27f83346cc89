"""What the words of logs and pasted text suggest, beyond the calls and waits that they show."""

from unhang.facts.sources.logs import ParsedLogs
from unhang.facts.sources.logs.messages.noise import HARMLESS
from unhang.rules import messages
from unhang.rules.log_hints import crashes, endings, places, setup, stacks

RULES = (messages.known_messages, *setup.RULES, places.places, *crashes.RULES, *stacks.RULES, *endings.RULES)


def ran_to_its_end(logs: ParsedLogs) -> bool:
    if not (last := logs.progress.finish):
        return False
    return logs.progress.steps_after(last) <= 5 and all(s.start.index <= last.index for s in logs.stacks)


def notes(logs: ParsedLogs) -> list[str]:
    names = list(dict.fromkeys(name for pattern, name in HARMLESS if logs.log.has(pattern)))
    found = [f"Harmless, and printed by healthy jobs too: {'; '.join(names)}."] if names else []
    if logs.gave_up and logs.log.has(r"Root Cause \(first observed failure\)"):
        found.append('torchrun\'s "Root Cause" is only the first process that exited, here one that waited.')
    return found

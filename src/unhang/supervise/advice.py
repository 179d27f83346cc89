"""From a verdict to a plan, and the plan as commands to paste where --fix was not given."""

from difflib import SequenceMatcher
from shlex import join

from msgspec.structs import replace

from unhang.collect.redact import printable, redact_argv
from unhang.facts.sources.logs.messages import SIGNATURES
from unhang.facts.sources.logs.patterns import Haystack
from unhang.model.bundle import Bundle
from unhang.model.frames import is_user
from unhang.model.report import Finding, Fix, Report
from unhang.repair.plan import JobCommand, Refusal, Situation
from unhang.repair.planners import PLANNERS, plan_for


def situation_of(launch: JobCommand, report: Report, bundle: Bundle) -> Situation:
    files = (place.file for row in report.processes for place in row.stack if is_user(place.file))
    return Situation(launch, bundle.watch, tuple(dict.fromkeys(files)))


def culprit(report: Report) -> Finding | None:
    """The finding to repair, with all the details that its twins and its exception give."""
    if report.status not in ("hung", "failed") or not report.findings:
        return None
    top = report.findings[0]
    details: dict[str, str] = {}
    error = Haystack(" ".join(top.details.get("error", "").split()))
    for signature in reversed(SIGNATURES):
        for pattern in signature.patterns if signature.causes[0] == top.cause else ():
            if match := next(error.matches(pattern), None):
                details |= dict(signature.details) | {k: v for k, v in match.groupdict().items() if v}
    for twin in reversed(report.findings):
        details |= twin.details if twin.cause == top.cause else {}
    return replace(top, details=details)


def advise(report: Report, launch: JobCommand, bundle: Bundle) -> None:
    """Put the repair that --fix would make first among the fixes."""
    finding = culprit(report)
    if finding is None or finding.cause not in PLANNERS:
        return
    try:
        plan = plan_for(finding, situation_of(launch, report, bundle))
    except Refusal as refusal:
        report.notes.append(printable(f"--fix would change nothing: {refusal}."))
        return
    top = report.findings[0]
    new = [fix for fix in plan.by_hand if not any(_says_the_same(fix, other) for other in top.fixes)]
    top.fixes = [_pasteable(fix, launch.argv) for fix in new] + top.fixes


def _pasteable(fix: Fix, given: list[str]) -> Fix:
    """A command with its secrets hidden would not work, so then only the change to it is told."""
    shown, text = redact_argv(fix.argv or []), printable(fix.text)
    if shown == list(map(printable, fix.argv or [])):
        return Fix(text, shown or None, fix.env)
    before, changes = redact_argv(given), []
    for kind, start, end, new_start, new_end in SequenceMatcher(None, before, shown, False).get_opcodes():
        # A value is named with its option.
        back = int(
            kind == "replace" and start > 0 and before[start - 1].startswith("-") and before[start][:1] != "-"
        )
        old, new = (join(words) for words in (before[start - back : end], shown[new_start - back : new_end]))
        if kind == "insert":
            changes.append(f"add `{new}` after `{before[start - 1]}`" if start else f"put `{new}` in front")
        elif kind != "equal":
            changes.append(f"change `{old}` to `{new}`")
    return Fix(f"{text} In your command, {' and '.join(changes)}.", None, fix.env)


def _says_the_same(fix: Fix, other: Fix) -> bool:
    if fix.argv and other.argv:
        return fix.argv[-1] == other.argv[-1]
    return bool(fix.env) and fix.env == other.env

"""From a bundle to a report: asks each kind of evidence for its opinion, and weighs them."""

from importlib import import_module

from unhang.model.bundle import Bundle
from unhang.model.causes import CAUSES
from unhang.model.causes.cause import BETWEEN
from unhang.model.report import CONFIDENCE_ORDER, Finding, Fix, Report, Status
from unhang.rules.opinion import Opinion, broken

# A bundle's field, and the package whose judge(bundle) reads it. Imported late, to keep start-up short.
SUBJECTS = {"watch": "live", "texts": "logs", "dumps": "recorder", "links": "links", "machines": "machine"}
# These say which rank, not why, so any more specific cause goes first.
VAGUE = ("rank-stalled", "rank-crashed")
STATUS_ORDER: tuple[Status, ...] = ("hung", "failed", "inconclusive", "busy", "ok")


def judge(bundle: Bundle) -> Report:
    unavailable = list(bundle.unavailable)
    opinions: dict[str, Opinion] = {}
    for field, subject in SUBJECTS.items():
        if not getattr(bundle, field) or (subject == "logs" and _output_is_beside_the_point(opinions)):
            continue
        try:
            opinions[subject] = import_module(f"unhang.rules.{subject}").judge(bundle)
        except Exception as error:
            unavailable.append(broken(subject, error))
            opinions[subject] = Opinion(status="inconclusive", summary="A fault in unhang hid the verdict.")
        if subject == "live" and opinions["live"].status not in ("ok", "busy"):
            try:
                import_module("unhang.rules.cluster").refine(bundle, opinions["live"])
            except Exception as error:
                unavailable.append(broken("cluster", error))
    status, findings = _weigh(opinions)
    if "live" in opinions and "logs" in opinions and findings and findings[0].confident:
        opinions["logs"].notes = []  # Which warnings are harmless no longer matters.
    try:
        _give_fixes(findings, bundle)
    except Exception as error:
        unavailable.append(broken("frameworks", error))
    sure = next((finding for finding in findings if finding.confident), None)
    voices = list(opinions.values())
    notes = list(dict.fromkeys(note for opinion in voices for note in opinion.notes))
    if bundle.advice and findings:
        findings[0].fixes = bundle.advice.fixes
        notes += bundle.advice.notes
    lead = next((opinion for opinion in voices if opinion.status == status), Opinion(status=status))
    return Report(
        status=status,
        findings=findings,
        withdrawn=bundle.withdrawn,
        job=bundle.job,
        processes=next((opinion.processes for opinion in voices if opinion.processes), []),
        unavailable=list(dict.fromkeys(unavailable + [u for opinion in voices for u in opinion.unavailable])),
        repairs=bundle.repairs,
        summary=sure.summary if sure and status in ("hung", "failed") else lead.summary,
        notes=notes,
        stalled_s=lead.stalled_s,
        certain=status == "hung" and findings[0].confidence == "proven",
        hold=next((opinion.hold for opinion in voices if opinion.hold), None),
        environment={k: v for opinion in voices for k, v in opinion.environment.items()},
        tables=[table for opinion in voices for table in opinion.tables],
    )


def _output_is_beside_the_point(opinions: dict[str, Opinion]) -> bool:
    """Healthy jobs print errors too, so what a job prints never raises an alarm by itself."""
    return "live" in opinions and opinions["live"].status in ("ok", "busy")


def _weigh(opinions: dict[str, Opinion]) -> tuple[Status, list[Finding]]:
    live = opinions.get("live")
    findings = [finding for opinion in opinions.values() for finding in opinion.findings]
    if live is None:
        said = {opinion.status for opinion in opinions.values()}
        status: Status = next((status for status in STATUS_ORDER if status in said), "inconclusive")
        findings = _merge(sorted(findings, key=lambda f: (not f.confident, f.confident and f.cause in VAGUE)))
    else:
        status = live.status
        findings = _merge(_beside_live(opinions))
        ended_badly = status == "inconclusive" and live.stalled_s is None
        if ended_badly and any(finding.confident for finding in findings):
            status = "failed"
    if status in ("hung", "failed") and not any(finding.confident for finding in findings):
        status = "inconclusive"
    return status, findings


def _beside_live(opinions: dict[str, Opinion]) -> list[Finding]:
    """What was seen happening outranks what was printed, and the machine's faults are only risks."""
    live = opinions["live"]
    findings = list(live.findings)
    top = findings[0] if findings and findings[0].confident else None
    printed = opinions["logs"].findings if "logs" in opinions else []
    specific = next((f for f in printed if f.confident and f.cause != "rank-stalled"), None)
    if specific and _overrules(specific, top, ended=live.stalled_s is None):
        if top:  # The same event, now with its reason.
            findings.remove(top)
            specific.evidence += top.evidence
        # The rank that dies of a mismatch is only the one that noticed it.
        if top and CAUSES[specific.cause].group != BETWEEN:
            specific.ranks, specific.location = top.ranks, top.location or specific.location
        findings.insert(0, specific)
    # A log's guesses add nothing to what was seen, but an error that it shows may.
    hints = [
        f for f in printed if f not in findings and (top is None or (top.cause in VAGUE and f.confident))
    ]
    findings += [_as_possible(f) for f in hints if top is None or f.cause not in VAGUE]
    if "machine" in opinions and live.status not in ("ok", "busy"):
        findings += [_as_possible(f) for f in opinions["machine"].findings if f.confident]
    return findings


def _overrules(printed: Finding, seen: Finding | None, ended: bool) -> bool:
    if ended and seen and printed.cause == "host-out-of-memory" and "error" not in seen.details:
        return False  # A log guesses that from a SIGKILL. The watcher has asked the kernel.
    if ended:
        return seen is None or (seen.cause in VAGUE and printed.cause not in VAGUE)
    # A hung job's output may hold old errors that it survived. But a worker that cannot hand over a
    # batch only prints why, and its rank then waits for ever.
    lost_a_batch = printed.cause in ("shm-too-small", "resource-limit")
    return lost_a_batch and seen is not None and seen.cause == "dataloader-stuck" and "idle" in seen.details


def _as_possible(finding: Finding) -> Finding:
    finding.confidence = "possible"
    return finding


def _merge(findings: list[Finding]) -> list[Finding]:
    """One finding for each cause and set of ranks, with the evidence of all."""
    merged: list[Finding] = []
    for finding in findings:
        twin = next((kept for kept in merged if _same(kept, finding)), None)
        if twin is None:
            merged.append(finding)
            continue
        twin.evidence += [item for item in finding.evidence if item not in twin.evidence]
        twin.location = twin.location or (finding.location if finding.ranks == twin.ranks else None)
        twin.confidence = min(twin.confidence, finding.confidence, key=CONFIDENCE_ORDER.__getitem__)
    return merged


def _same(kept: Finding, other: Finding) -> bool:
    agree = other.ranks == kept.ranks or not other.ranks
    return kept.cause == other.cause and agree and (not other.details or other.details == kept.details)


def _give_fixes(findings: list[Finding], bundle: Bundle) -> None:
    for finding in findings:
        if not finding.fixes and finding.cause in CAUSES:
            finding.fixes = [Fix(text) for text in CAUSES[finding.cause].fixes]
    for finding in findings:
        import_module("unhang.rules.frameworks").tailor(finding, bundle)

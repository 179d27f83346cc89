"""One case in a few lines: the program, where it stands, and each report."""

from unhang.model.ranks import pack
from unhang.rules.verdict import judge

MOST_CALLS = 5


def show(case, grade, route=None):
    program = case.program
    modes = ["eager" if program.eager else "lazy", *["timing"] * program.timing]
    yield f"{program.size} ranks, {', '.join(modes)}; groups {dict(enumerate(map(pack, program.groups)))}"
    for line, source in sorted(program.source.items()):
        yield f"{line:4} {'|' if line <= program.loop[1] else ' '} {source}"
    yield f"{program.fault or 'No fault'}: {'hangs' if case.hangs else 'ends'}"
    if not case.hangs:
        yield f"Seen after {case.state.still_s:.0f} s of {program.pause}"
    for rank in case.run.ranks:
        place = case.state.place_of(rank.number)
        calls = [_call(work) for work in rank.open_calls]
        listed = ", ".join(calls[:MOST_CALLS] + ["..."] * (len(calls) > MOST_CALLS)) or "nothing open"
        gpu = case.state.gpu_of(rank.number)
        yield f"rank {rank.number}: {place.doing} at {place.line}, GPU {gpu}; {listed}"
    for view in case.views:
        report = judge(view.bundle)
        name = f"{view.name} {pack(view.hidden)}".strip()
        yield f"\n{name}: {report.status} [{', '.join(grade(case, view, report))}]"
        for finding in report.findings[:3]:
            yield f"  {finding.confidence} {finding.cause} {finding.ranks}: {finding.summary}"
            if view.route == route:
                yield from (f"    {item.text}" for item in finding.evidence)
        yield from (f"  {item.reason}" for item in report.unavailable if "please report" in item.reason)
        if view.route == route and not view.missing:
            yield from (text.text for text in view.bundle.texts)


def _call(work):
    """Such as "g1#4 all_reduce[8]@12". A star marks a call that has started, and a tilde an async one."""
    step = work.step
    name = "+".join(f"{way}:{peer}" for way, peer in step.peers) or step.op
    # The recorder also counts the all_reduce that precedes the program.
    number = "/".join(str(meeting.number + (not step.peers)) for meeting in work.meetings)
    return f"{'*' * work.started}g{step.group}#{number} {name}[{step.size}]@{step.line}{'~' * step.is_async}"

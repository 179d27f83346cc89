"""Why a job that was watched to its end failed, if it did."""

from collections.abc import Iterator

from unhang.facts.job import Departure, Job, Presence, Rank, Source
from unhang.model.ranks import name_ranks
from unhang.rules.crashes import first_failure, signal_name
from unhang.rules.ddp import left_early
from unhang.rules.hypothesis import Hypothesis, Strength
from unhang.rules.words import quote

SIGINT = 2


def exit_code(job: Job) -> int:
    return next((node.exit_code for node in job.cluster.nodes if node.exit_code), 0)


def ending_signal(job: Job) -> int | None:
    return next((node.signalled for node in job.cluster.nodes if node.signalled), None)


def was_ended_on_purpose(job: Job) -> bool:
    number = ending_signal(job)
    return number == SIGINT or (number is not None and not exit_code(job))


def complaints(job: Job) -> list[Departure]:
    """The ranks that raised an error."""
    errors = ((each, each.agent.error) for each in job.departures if each.rank is not None)
    return [each for each, error in errors if error and error.type != "KeyboardInterrupt"]


def how_they_gave_up(job: Job) -> str:
    first = min((each for each in job.departures if each.gave_up), key=lambda each: each.failed_at)
    if first.agent.error:
        return f"The others gave up with {quote(first.agent.error)}"
    return f"NCCL's watchdog aborted rank {first.rank} after its timeout, which only follows from this."


def endings(job: Job) -> Iterator[Hypothesis]:
    if not job.ended or was_ended_on_purpose(job):
        return
    ranks = [each for each in job.departures if each.rank is not None]
    if number := ending_signal(job):
        if ranks:
            summary = f"the job was ended by {signal_name(number)} from outside"
            yield Hypothesis("launcher-signalled", summary).proven()
    elif job.timed_out:  # The cause is whatever was wrong while the ranks waited, which other rules tell.
        silent = [each.rank or 0 for each in ranks if not each.gave_up and not each.agent.error]
        if len(silent) == 1:
            summary = f"{name_ranks(silent)} did not arrive before the others' timeout"
            yield Hypothesis("rank-stalled", summary, ranks=silent, strength=Strength.WHO)
    else:
        # Where all went well in the end, only a rank's crash counts, and only one that is certain.
        certain = [each for each in ranks if complaints(job) or each.exit_code is not None]
        if found := first_failure(_that_matter(job) if exit_code(job) else certain) or _abandoned(job, ranks):
            yield found


def _that_matter(job: Job) -> list[Departure]:
    """A helper that the job ran may fail without harm, as a check for an optional package does."""
    pids = {each.agent.pid for each in job.departures if each.rank is not None}
    users = [
        e for e in job.departures if e.rank is not None or (e.agent.torch and e.agent.parent not in pids)
    ]
    return users or sorted(job.departures, key=lambda each: each.agent.written)[-1:]


def _abandoned(job: Job, ranks: list[Departure]) -> Hypothesis | None:
    """Ranks lost their connection to one that had simply finished."""
    failed = complaints(job)
    first_error = min((each.failed_at for each in failed), default=0.0)
    early = [each for each in ranks if each.finished and each.agent.written <= first_error + 1]
    gone, others = (
        [Rank(e.rank or 0, Source.LIVE, Presence.EXITED, departure=e) for e in own] for own in (early, failed)
    )
    return left_early(gone, others) if gone and others else None

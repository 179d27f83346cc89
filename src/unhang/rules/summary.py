"""The report's one sentence where no finding gives it, and the notes beside it."""

from unhang.facts.job import Job, Source, World
from unhang.facts.job.cluster import differences, name_hosts
from unhang.model.live import Watch
from unhang.model.ranks import name_ranks
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.words import age, at, sentence

TIMEOUT_NEAR = 0.5
MOST_DIFFERENCES = 3
LONGEST_VALUE = 40
WATCH_LONGER = "unhang attach --watch 60 decides."


def busy_line(job: Job, watch: Watch) -> str:
    live = job.live
    worker = next((each for each in live.working if live.is_awaited(each)), live.working[0])
    process = worker.owner or worker
    frames = process.wait.thread.frames
    line = f"{sentence(process.name)} is {worker.work}{f' at {at(frames)}' if frames else ''}"
    waiting = [each for each in live.ranks if each.wait.on_peers and not each.work]
    if waiting:
        line += f", and {len(waiting)} {'ranks wait' if len(waiting) > 1 else 'rank waits'} for it"
    timeouts = (
        each.agent.timeout(each.node.after.wall, each.wait.group or "0")
        for each in waiting
        if each.agent and each.node.after
    )
    if (soonest := min(filter(None, timeouts), default=None)) and soonest[0] < TIMEOUT_NEAR * soonest[1]:
        line += f". Their timeout ends the job in {age(max(soonest[0], 0))}"
    return f"{line}."


def doubt(job: Job, watch: Watch, hypotheses: list[Hypothesis]) -> str:
    """For a running job that is still, with no cause that is likely."""
    silence = next((each for each in hypotheses if each.cause == "node-unreachable"), None)
    if silence and job.cluster.silent:
        return f"{silence.summary}."
    if job.cluster.is_blind and any(each.wait.is_joining for each in job.live.processes):
        return "The ranks here wait for nodes that cannot be seen from here, and may be starting."
    if any(not each.unknown.isdisjoint(world.unseen) for world in job.worlds for each in world.waits.stuck):
        return "The ranks here wait for ranks that cannot be seen from here."
    if watch.attached and any(each.decides for each in hypotheses):
        return f"Nothing moved, but a short look cannot tell a pause from a hang. {WATCH_LONGER}"
    return f"Nothing has moved for {age(watch.still_s)}, and the evidence does not say why."


def of_dumps(job: Job, world: World, has_candidates: bool) -> tuple[bool, str]:
    """Whether they show a job whose calls have all finished, and what they show where they do not decide."""
    read = [number for number, rank in world.ranks.items() if rank.recorded]
    unread = world.missing or any(item.source == Source.DUMP.value for item in job.blind_spots)
    if has_candidates or any(rank.open for rank in world.ranks.values()):
        return False, "The dumps show unfinished or unequal calls, but not who is to blame."
    if world.outdated:
        return False, "No dump shows an unfinished call, but they end at different points."
    if unread and not any(rank.calls for rank in world.ranks.values()):
        return False, "The dumps record no call of a known rank."
    if unread:
        count = f"{len(read)} of {world.size} ranks"
        return False, f"No call is unfinished in the dumps that were read ({count})."
    return True, f"Every recorded call has finished on {name_ranks(read)}."


def notes(job: Job, is_decided: bool, is_troubled: bool) -> list[str]:
    found = list(job.notes)
    if job.watch and job.watch.attached:
        found.append(f"Watched for {job.watch.watched_s:.1f} s; --watch SECONDS watches for longer.")
    for world in (world for world in job.worlds if world.source is Source.DUMP):
        if world.is_moving:
            found.append(
                f"Other ranks finished calls that are not finished in the dump of "
                f"{name_ranks(world.outdated or world.unconfirmed)}, so the dumps may have been taken at "
                "different moments of a job that was moving."
            )
        if not is_decided and any(group.backend == "gloo" for group in world.groups):
            found.append(
                "Gloo records no send, recv or monitored_barrier, no world size, and a call that failed as"
                " finished. If the job is stuck, unhang attach sees more."
            )
    return found + (_differences(job) if is_troubled else [])


def _differences(job: Job) -> list[str]:
    found = differences(job.cluster.nodes, job.cluster.members)
    names, said = sorted(found, key=lambda name: name.startswith("NCCL_")), []
    for name in names[:MOST_DIFFERENCES]:
        values = [f"{text[:LONGEST_VALUE]} on {name_hosts(hosts, 2)}" for text, hosts in found[name].items()]
        said.append(f"The nodes differ: {name} is {'; '.join(values[:3])}{'; ...' * (len(values) > 3)}.")
    if rest := names[MOST_DIFFERENCES:]:
        said.append(f"They also differ in {name_hosts(rest, 4)}.")
    return said

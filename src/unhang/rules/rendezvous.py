"""Ranks that are still trying to meet."""

from collections.abc import Iterator

from unhang.facts.job import Job, JobProcess, Source, World
from unhang.facts.job.cluster import is_loopback
from unhang.model.launchers import split_address
from unhang.model.live import Rendezvous
from unhang.model.ranks import name_ranks
from unhang.rules.hypothesis import Hypothesis, Strength
from unhang.rules.rendezvous_nodes import across_nodes, is_connected
from unhang.rules.words import verb, who


def joining(job: Job) -> Iterator[Hypothesis]:
    """What each node's own view says, unless the view across nodes says more."""
    waiting = [process for process in job.live.processes if process.wait.is_joining]
    waiting = [process for process in waiting if process.rank is not None] or waiting
    local = list(_on_each_node(job, waiting))
    sure = next((each for each in local if each.decides), None)
    if not waiting or (sure and sure.cause == "port-in-use"):
        yield from local
    elif job.cluster.is_blind:  # The other nodes may be starting.
        for each in local:
            each.ranks = [] if each.cause == "missing-ranks" else each.ranks
            yield each.doubtful()
    elif found := across_nodes(job, waiting, is_explained=bool(sure)):
        first = next((each for each in found.blamed or waiting if each.rank is not None), None)
        found.location, found.strength = first.wait.location if first else None, Strength.SECONDARY
        yield found.firm()
    else:
        yield from local


def _on_each_node(job: Job, waiting: list[JobProcess]) -> Iterator[Hypothesis]:
    for world in (world for world in job.worlds if world.watched):
        members = [*world.processes, *world.twins]
        gone = [rank.departure for rank in world.ranks.values() if rank.departure]
        if all(p.wait.is_joining for p in members) and not any(
            each.agent.error or each.abrupt for each in gone
        ):
            yield from _why_not(job, world, members)
    if waiting and not job.live.ranks:
        yield from _why_not(job, World(Source.LIVE), waiting)


def _why_not(job: Job, world: World, waiting: list[JobProcess]) -> Iterator[Hypothesis]:
    places = {process: process.meeting_place or Rendezvous(address=process.rendezvous) for process in waiting}
    location, addresses = waiting[0].wait.location, sorted({place.address for place in places.values()})
    ours = {process.pid for process in job.live.processes if not process.now.outside}
    present = {process.rank for process in world.processes}
    lost = [process for process, place in places.items() if _unanswered(process, place)]
    foreign = [a for a, place in places.items() if place.listening and place.listener not in ours]
    if lost:
        place = places[lost[0]]
        why = "nothing listens there" if place.local else "it does not answer"
        why = "its name does not resolve" if place.resolved is False else why
        summary = f"{verb(who(lost), 'keeps')} dialling the rendezvous at {place.address}, but {why}"
        found = Hypothesis("rendezvous-unreachable", summary, lost, lost[0].wait.location).firm()
        if others := [address for address in addresses if address != place.address]:
            found.because("environment", f"Other ranks use {', '.join(others)}.")
        elif 0 not in present:
            found.because("processes", "Rank 0, which opens that port, is not among this job's processes.")
        yield found.noting(address=place.address)
    elif foreign and (0 in present or not _is_torch(places[foreign[0]])):
        place = places[foreign[0]]
        holder = (
            f"{place.listener_name} (pid {place.listener})"
            if place.listener
            else "a process outside this job"
        )
        summary = f"the rendezvous port of {place.address} belongs to {holder}"
        found = Hypothesis("port-in-use", summary, [], location).noting(port=foreign[0].rendezvous_port)
        yield found.firm().doubtful(0 not in present and not place.listener)
    elif world.size and (missing := world.everyone - present):
        yield _missing(job, world, waiting, missing, list(places.values()))
    elif not world.size:
        summary = "the launcher waits for other nodes to join"
        yield Hypothesis("missing-ranks", summary).doubtful(not all(map(_is_loopback, places.values())))
    else:
        sizes = sorted({process.world_size or 0 for process in waiting})
        summary = f"all {world.size} ranks are in init_process_group, and cannot connect to each other"
        if len(sizes) > 1 or len(addresses) > 1:
            found = Hypothesis("rendezvous-unreachable", summary, [], location)
            yield found.because("environment", f"They use {', '.join(addresses)} with world sizes {sizes}.")
        else:
            dialling = [s for process in waiting for s in process.now.sockets if s.state == "SYN_SENT"]
            found = Hypothesis("wrong-interface", summary, [], location).doubtful(not dialling)
            yield found.because("TCP", f"{dialling[0].remote[0]} does not answer.") if dialling else found


def _unanswered(process: JobProcess, place: Rendezvous) -> bool:
    port = process.rendezvous_port
    if place.resolved is None or not port.isdigit():
        return False
    return place.listening is False if place.local else not is_connected(process, port)


def _is_torch(place: Rendezvous) -> bool:
    return place.listener_name.startswith(("python", "pt_", "torchrun"))


def _is_loopback(place: Rendezvous) -> bool:
    return is_loopback(split_address(place.address)[0])


def _missing(
    job: Job, world: World, waiting: list[JobProcess], missing: frozenset[int], places: list[Rendezvous]
) -> Hypothesis:
    came, waits = (
        f"the world size is {world.size}, and {len(world.processes)} came",
        verb(who(waiting), "waits"),
    )
    found = Hypothesis("missing-ranks", f"{name_ranks(missing)} never joined: {came}", ranks=sorted(missing))
    found.firm().because("stack", f"{waits} in init_process_group at {waiting[0].rendezvous or 'its store'}.")
    if world.twins:
        found.because("environment", f"More than one process claims to be {who(world.twins)}.")
    if gone := missing & world.ranks.keys():
        found.because("processes", f"{name_ranks(gone)} started, and exited without joining.")
    ours = {process.pid for process in job.live.processes}
    alone = all(
        (_is_loopback(place) and not place.outside_clients and place.listener in ours)
        or (place.address.startswith("file://") and place.local)
        for place in places
    )
    if not (alone or (job.watch and job.watch.complete) or missing <= world.ranks.keys()):
        found.summary = f"{waits} for ranks that cannot be seen from here, in a world of {world.size}"
        found.doubtful().ranks = []
        found.advise("To see every node, give each the same folder: unhang run --shared-dir DIR.")
    return found

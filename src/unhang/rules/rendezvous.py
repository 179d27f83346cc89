"""Ranks that are still trying to meet."""

from collections.abc import Iterator

from unhang.facts.job.processes import JobProcess
from unhang.facts.live.graph import Graph, World
from unhang.model.frames import locate
from unhang.model.live import Rendezvous
from unhang.model.ranks import name_ranks
from unhang.model.report import Fix
from unhang.rules.live.found import Hypothesis, verb, who


def joining(graph: Graph) -> Iterator[Hypothesis]:
    for world in graph.worlds:
        members = [*world.ranks.values(), *world.twins]
        waiting = [process for process in members if process.wait.kind == "init"]
        if (
            waiting
            and len(waiting) == len(members)
            and not any(d.agent.error or d.abrupt for d in world.departed.values())
        ):
            yield from _why_not(graph, world, waiting)
    launchers = [a for a in graph.processes if a.rank is None and a.wait.kind == "init"]
    if launchers and not graph.ranks:
        yield from _why_not(graph, World(size=0), launchers)


def _why_not(graph: Graph, world: World, waiting: list[JobProcess]) -> Iterator[Hypothesis]:
    places = {process: graph.rendezvous(process) or Rendezvous(address=process.rendezvous) for process in waiting}
    location = locate(waiting[0].wait.thread.frames)
    ours = {process.pid for process in graph.processes if not process.now.outside}
    lost = [process for process, place in places.items() if _unanswered(process, place)]
    foreign = [a for a, place in places.items() if place.listening and place.listener not in ours]
    if lost:
        place = places[lost[0]]
        why = (
            "its name does not resolve"
            if place.resolved is False
            else "nothing listens there"
            if place.local
            else "it does not answer"
        )
        summary = f"{verb(who(lost), 'keeps')} dialling the rendezvous at {place.address}, but {why}"
        found = Hypothesis(
            "rendezvous-unreachable", summary, lost, locate(lost[0].wait.thread.frames), firm=True
        )
        if others := sorted({p.address for p in places.values()} - {place.address}):
            found.because("environment", f"Other ranks use {', '.join(others)}.")
        elif 0 not in world.ranks:
            found.because("processes", "Rank 0, which opens that port, is not among this job's processes.")
        found.details["address"] = place.address
        yield found
    elif foreign and (0 in world.ranks or not _is_torch(places[foreign[0]])):
        place = places[foreign[0]]
        holder = (
            f"{place.listener_name} (pid {place.listener})"
            if place.listener
            else "a process outside this job"
        )
        found = Hypothesis(
            "port-in-use",
            f"the rendezvous port of {place.address} belongs to {holder}",
            [],
            location,
            firm=True,
        )
        found.details["port"] = place.address.rpartition(":")[2]
        found.doubtful = 0 not in world.ranks and not place.listener
        yield found
    elif world.size and (missing := world.everyone - world.ranks.keys()):
        yield _missing(graph, world, waiting, missing, list(places.values()))
    elif not world.size:
        summary = "the launcher waits for other nodes to join"
        yield Hypothesis(
            "missing-ranks", summary, [], None, doubtful=not all(map(_is_loopback, places.values()))
        )
    else:
        sizes = sorted({process.world_size or 0 for process in waiting})
        summary = f"all {world.size} ranks are in init_process_group, and cannot connect to each other"
        if len(sizes) > 1 or len({place.address for place in places.values()}) > 1:
            found = Hypothesis("rendezvous-unreachable", summary, [], location)
            yield found.because(
                "environment",
                "They use "
                f"{', '.join(sorted({p.address for p in places.values()}))} with world sizes {sizes}.",
            )
        else:
            dialling = [s for process in waiting for s in process.now.sockets if s.state == "SYN_SENT"]
            found = Hypothesis("wrong-interface", summary, [], location, doubtful=not dialling)
            yield found.because("TCP", f"{dialling[0].remote[0]} does not answer.") if dialling else found


def _unanswered(process: JobProcess, place: Rendezvous) -> bool:
    port = place.address.rpartition(":")[2]
    if place.resolved is None or not port.isdigit():
        return False
    if place.local:
        return place.listening is False
    return not any(s.state == "ESTABLISHED" and s.remote[1] == int(port) for s in process.now.sockets)


def _is_torch(place: Rendezvous) -> bool:
    return place.listener_name.startswith(("python", "pt_", "torchrun"))


def _is_loopback(place: Rendezvous) -> bool:
    return place.address.startswith(("127.", "localhost:", "[::1]", "::1"))


def _missing(
    graph: Graph, world: World, waiting: list[JobProcess], missing: frozenset[int], places: list[Rendezvous]
) -> Hypothesis:
    summary = (
        f"{name_ranks(missing)} never joined: the world size is {world.size}, and {len(world.ranks)} came"
    )
    found = Hypothesis("missing-ranks", summary, ranks=sorted(missing), firm=True)
    found.because(
        "stack",
        f"{verb(who(waiting), 'waits')} in init_process_group at {waiting[0].rendezvous or 'its store'}.",
    )
    if world.twins:
        found.because("environment", f"More than one process claims to be {who(world.twins)}.")
    if gone := missing & world.departed.keys():
        found.because("processes", f"{name_ranks(gone)} started, and exited without joining.")
    ours = {process.pid for process in graph.processes}
    alone = all(
        (_is_loopback(place) and not place.outside_clients and place.listener in ours)
        or (place.address.startswith("file://") and place.local)
        for place in places
    )
    if not (alone or graph.watch.complete or missing <= world.departed.keys()):
        found.summary = (
            f"{verb(who(waiting), 'waits')} for ranks that cannot be seen "
            f"from here, in a world of {world.size}"
        )
        found.ranks, found.doubtful = [], True
        found.fixes = [Fix("To see every node, give each the same folder: unhang run --shared-dir DIR.")]
    return found

"""Nodes that have died, and links that are cut."""

from collections import Counter

from unhang.facts.job.cluster import (
    name_hosts,
)
from unhang.facts.sources.logs.signatures import is_follow_on, is_timeout
from unhang.model.cluster import Member
from unhang.model.ranks import name_ranks, unpack
from unhang.model.report import Fix
from unhang.rules.cluster.view import View
from unhang.rules.live.failures import full_text
from unhang.rules.live.found import Hypothesis, age, quote


def cut_link(view: View, partial: bool) -> Hypothesis | None:
    links = [
        link
        for link in view.dead
        if not link.opening and (view.far_host(link) or (partial and link.looks_like_a_peer))
    ]
    if not links:
        return None
    pairs = sorted({tuple(sorted((link.host, view.far_host(link) or link.address))) for link in links})
    ends = Counter(host for pair in pairs for host in pair)
    host, count = ends.most_common(1)[0]
    if dead := [member for member in view.silent if member.host in ends]:
        found = _gone(view, dead, "has died or is cut off")
    elif count == len(pairs) > 1 and (members := [member for member in view.members if member.host == host]):
        found = _gone(view, members, f"is cut off from {count} other nodes")
    else:
        more = f", and so are {len(pairs) - 1} more" if len(pairs) > 1 else ""
        summary = f"the link between {pairs[0][0]} and {pairs[0][1]} is cut{more}"
        found = Hypothesis("node-unreachable", summary, ranks=[], details={"hosts": ",".join(sorted(ends))})
        found.fixes = [
            Fix("Test the links between the nodes.", ["srun", "unhang", "doctor", "--probe"])
        ] * bool(view.step)
    link = links[0]
    text = f"{link.host} has sent the same packet to {link.address} {link.socket.retransmits + 1} times"
    return found.because("TCP", f"{text}, with no answer.")


def silence(view: View) -> Hypothesis:
    """Its ranks may be hard at work, and only its supervisor or its mount dead."""
    found = _gone(view, view.silent, "has stopped reporting, and may be down")
    found.doubtful, found.ranks = True, []
    host = view.silent[0].host
    argv = ["scontrol", "show", "node", host] if view.step else ["ping", "-c", "3", host]
    found.fixes = [Fix("See whether the node is up.", argv)]
    return found


def lost_node(view: View) -> Hypothesis | None:
    """The ranks here lost their connections, and the node at the far end no longer reports."""
    errors = [agent.error for node in view.nodes for agent in node.departed if agent.error]
    if not view.silent or not errors or any(node.signalled for node in view.nodes):
        return None
    ranked = [
        a.error for node in view.nodes for a in node.departed if a.error and a.rank is not None
    ] or errors
    if not all(is_follow_on(text) or is_timeout(text) for text in map(full_text, ranked)):
        return None
    answering = {node.host for node in view.nodes}
    if dead := [member for member in view.silent if member.host not in answering]:
        found = _gone(view, dead, "has died or is cut off")
    else:
        found = _gone(view, view.silent, "was killed, with its supervisor")
        found.cause = "rank-crashed"
    return found.because("exception", f"The others raised {quote(ranked[0], 160)}")


def _gone(view: View, members: list[Member], what: str) -> Hypothesis:
    hosts, ranks = sorted({member.host for member in members}), _ranks_of(members)
    others = [member for member in view.members if member.host not in hosts]
    if not ranks and view.step and len(view.members) == view.step.tasks and all(m.ranks for m in others):
        # It died before it could tell its ranks, so they are those that nobody else has.
        ranks = sorted(
            set(range(max((m.world_size or 0 for m in others), default=0))) - set(_ranks_of(others))
        )
    summary = f"{name_hosts(hosts)}{f' ({name_ranks(ranks)})' if ranks else ''} {what}"
    found = Hypothesis("node-unreachable", summary, ranks=ranks, details={"hosts": ",".join(hosts)})
    if silent_s := min(member.silent_s or 0 for member in members):
        found.because("shared folder", f"No heartbeat has come from there for {age(silent_s)}.")
    return found


def _ranks_of(members: list[Member]) -> list[int]:
    return sorted({rank for member in members for rank in unpack(member.ranks)})

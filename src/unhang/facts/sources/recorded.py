"""A flight recorder's entries as a rank's calls, whether they come from a file or from an agent."""

from collections.abc import Mapping
from functools import lru_cache

from unhang.facts.job import Call, CallState, ProcessGroups, Rank
from unhang.model.dumps import Members, RecorderDump


def add_calls(
    rank: Rank, dump: RecorderDump, backend: str, groups: ProcessGroups, known: Mapping[str, frozenset[int]]
) -> None:
    """`known` has the members of groups by name, which Gloo's recorder lacks."""
    by_name = {}
    for own in dump.groups:
        group = by_name[own.name] = groups.get(
            backend, own.name, known.get(own.name) or members_of(own.members)
        )
        group.description = group.description or own.description
        group.has_p2p |= own.has_p2p
        if own.issued is not None:
            rank.issued[group] = own.issued
    for entry in dump.entries:
        state = (
            CallState.FINISHED if entry.finished else CallState.STARTED if entry.started else CallState.QUEUED
        )
        stack = () if entry.stack is None else dump.stacks[entry.stack]
        rank.calls.append(
            Call(
                rank.number,
                by_name[entry.group],
                entry.seq,
                entry.op,
                state,
                entry.peer,
                entry.sizes,
                entry.dtypes,
                stack,
                entry.created,
                entry.timeout_s,
                entry.nth,
            )
        )
    rank.recorded = True
    rank.has_gaps |= backend != "gloo" and not dump.from_the_start


@lru_cache(maxsize=4096)
def members_of(runs: Members) -> frozenset[int]:
    return frozenset(member for run in runs for member in range(*run))

"""Judges the test of the links between nodes."""

from collections import Counter

from unhang.facts.job.cluster import name_hosts
from unhang.model.cluster import LinkTest
from unhang.model.report import Evidence, Table, Unavailable
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.rendezvous_nodes import use_interface
from unhang.rules.review import Review

MOST_ROWS = 12
PROBLEMS = {
    "no-connection": "cannot connect",
    "stalled": "connects, but 8 MB do not get through",
    "corrupt": "connects, but the data is corrupted",
    "no-interface": "has no address to connect to",
}


def examine(links: list[LinkTest]) -> Review:
    absent = [test for test in links if test.outcome == "absent"]
    tested = [test for test in links if test.outcome != "absent"]
    failed = [test for test in tested if test.outcome != "ok"]
    misled = [test for test in failed if test.works_over or test.outcome == "no-interface"]
    broken = [test for test in failed if not test.works_over and test.outcome != "no-interface"]
    review = Review(is_incomplete=bool(absent))
    review.hypotheses = ([_wrong_interface(misled)] if misled else []) + ([_cut(broken)] if broken else [])
    if absent:
        missing = name_hosts(test.target for test in absent)
        review.summary = f"The links of {missing} were not tested."
        advice = "give --shared-dir a folder that all nodes share"
        reason = f"{missing} wrote nothing in {absent[0].detail}; {advice}"
        review.unavailable.append(Unavailable("links", reason))
    elif not failed:
        review.summary = f"The TCP links between {name_hosts(test.target for test in tested)} work."
        review.notes.append(review.summary)
    if tested:
        worst = sorted(tested, key=lambda test: test.megabytes_per_s or 0)[:MOST_ROWS]
        rows = [[t.source, t.target, f"{t.interface} {t.address}".strip(), _result(t)] for t in worst]
        title = "Links between nodes" + (f" (the worst of {len(tested)})" if len(tested) > MOST_ROWS else "")
        review.tables.append(Table("links", title, ["from", "to", "over", "result"], rows))
    return review


def _result(test: LinkTest) -> str:
    return f"{test.megabytes_per_s or 0:.0f} MB/s" if test.outcome == "ok" else test.outcome


def _evidence(tests: list[LinkTest]) -> list[Evidence]:
    return [
        Evidence(
            "link probe",
            f"{test.source} {PROBLEMS.get(test.outcome, test.outcome)} ({test.target}"
            f"{f', {test.interface} {test.address}' if test.address else ''}, chosen by {test.chosen_by}"
            f"{f'; {test.detail}' if test.detail else ''}).",
        )
        for test in tests[:4]
    ]


def _wrong_interface(tests: list[LinkTest]) -> Hypothesis:
    hosts = sorted({test.target for test in tests})
    chosen = f"the interface that is chosen by {tests[0].chosen_by}"
    found = Hypothesis("wrong-interface", f"The other nodes cannot reach {name_hosts(hosts)} on {chosen}.")
    found.evidence, good = _evidence(tests), {test.works_over for test in tests}
    if len(good) == 1 and (name := good.pop()):
        found.fixes = [use_interface(name, "over which the test passed")]
    return found.noting(hosts=",".join(hosts)).proven()


def _cut(tests: list[LinkTest]) -> Hypothesis:
    pairs = sorted({tuple(sorted((test.source, test.target))) for test in tests})
    ends = Counter(host for pair in pairs for host in pair)
    host, count = ends.most_common(1)[0]
    more = f", and so do {len(pairs) - 1} more" if len(pairs) > 1 else ""
    hosts, summary = sorted(ends), f"The link between {pairs[0][0]} and {pairs[0][1]} fails{more}."
    if count == len(pairs) > 1:
        hosts, summary = [host], f"{host} is at one end of all {count} links that fail."
    found = Hypothesis("node-unreachable", summary, evidence=_evidence(tests)).noting(hosts=",".join(hosts))
    if all(test.outcome == "stalled" for test in tests):
        found.advise("Small packets pass and large ones do not: compare the MTU (ip link) along the path.")
    return found

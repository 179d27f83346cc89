"""Rules for several machines, on made-up evidence: what two real nodes cannot show, and the lookalikes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unhang.cluster.join import combine
from unhang.cluster.remote import as_lines, from_lines
from unhang.model.bundle import Bundle
from unhang.model.cluster import LinkTest, Member, SlurmStep
from unhang.model.live import (
    Agent,
    Collective,
    Frame,
    Node,
    Process,
    Rendezvous,
    Snapshot,
    Socket,
    Syscall,
    Thread,
    Watch,
)
from unhang.model.texts import Text
from unhang.rules.verdict import judge

STACK = [
    Frame("/lib/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce"),
    Frame("t.py", 5, "f"),
]


def part(rank, world=4, unanswered=(), quiet_s=90, torch="2.8.0", env=None, driver="570"):
    """A node whose one rank waits in the same NCCL all_reduce as all the others."""
    call = Collective("0", 7, "all_reduce", "nccl", finished=False)
    agent = Agent(5, torch=torch, rank=rank, world_size=world, joined=True, env=env or {}, nccl_progress=1)
    agent.has_recorder, agent.collectives = True, [call]
    sockets = [Socket(1, "ESTABLISHED", (f"192.0.2.{rank}", 40000), to, retransmits=6) for to in unanswered]
    main = Thread(5, is_main=True, state="S", syscall=Syscall("futex", untimed=True), wakes=1, frames=STACK)
    process = Process(5, is_python=True, has_torch=True, agent=agent, threads=[main], sockets=sockets)
    before, after = (Snapshot(clock, processes=[process]) for clock in (1, 3))
    member = Member(host=f"n{rank}", root=5, ranks=str(rank), world_size=world, joined=True)
    member.interfaces, member.versions = {"eth0": [f"192.0.2.{rank}/24"]}, {"driver": driver}
    node = Node(f"n{rank}", root=5, before=before, after=after)
    return Bundle(command="run", watch=Watch([node], still_s=quiet_s, quiet_s=quiet_s), members=[member])


def sure(report):
    return [(finding.cause, finding.ranks) for finding in report.findings if finding.confident]


def test_the_node_at_one_end_of_every_dead_link_is_named():
    report = judge(combine([part(r, unanswered=[("192.0.2.2", 41000)] * (r != 2)) for r in range(4)]))
    assert sure(report) == [("node-unreachable", [2])]
    assert report.summary == "n2 (rank 2) is cut off from 3 other nodes"


def test_a_short_outage_raises_no_alarm():
    parts = [part(0, 2, [("192.0.2.1", 41000)], quiet_s=9), part(1, 2, quiet_s=9)]
    assert judge(combine(parts)).status == "ok"


def test_a_dead_connection_to_a_service_is_no_cut_link():
    parts = [part(0, 2, [("203.0.113.9", 443)]), part(1, 2)]
    assert sure(judge(parts[0])) == sure(judge(combine(parts))) == []


def test_differences_are_shown_and_not_blamed():
    parts = [part(rank, env={"NCCL_DEBUG_FILE": f"log{rank}", "NCCL_ALGO": "ring"}) for rank in range(3)]
    assert judge(combine(parts)).notes == []
    report = judge(combine([*parts, part(3, torch="2.7.1", driver="550")]))
    assert sure(report) == []
    assert report.notes == [
        "The nodes differ: driver is 550 on n3; 570 on n0, n1 and 1 more.",
        "The nodes differ: torch is 2.7.1 on n3; 2.8.0 on n0, n1 and 1 more.",
        "The nodes differ: NCCL_ALGO is unset on n3; ring on n0, n1 and 1 more.",
    ]


@pytest.mark.parametrize(
    ("bad", "summary"),
    [
        ({"c"}, "c is at one end of all 3 links that fail."),
        ({"b", "d"}, "The link between b and d fails."),
    ],
)
def test_the_probe_tells_a_bad_node_from_a_bad_link(bad, summary):
    links = [
        LinkTest(source=a, target=b, outcome="no-connection" if bad <= {a, b} else "ok")
        for a in "abcd"
        for b in "abcd"
        if a != b
    ]
    assert judge(Bundle(command="doctor", links=links)).summary == summary


def test_a_node_that_the_probe_never_heard_from_is_not_healthy():
    report = judge(Bundle(command="doctor", links=[LinkTest(source="", target="node 1", outcome="absent")]))
    assert (report.status, report.findings) == ("inconclusive", [])


@given(st.randoms(use_true_random=False), st.binary())
def test_bundles_survive_the_mixing_of_srun_output(random, noise):
    text = bytes(range(256)).hex() + "".join(str(n * 7919 % 10007) for n in range(900))
    bundles = {name: Bundle(command="attach", texts=[Text(name, text)]) for name in ("a", "b", "cut")}
    queues = [as_lines(bundle, name).encode().splitlines(keepends=True) for name, bundle in bundles.items()]
    assert len(queues[2]) > 1
    queues[2].pop()
    queues.append([noise + b"\n"])
    output = b""
    while queues := [queue for queue in queues if queue]:
        output += random.choice(queues).pop(0)
    assert from_lines(output) == {name: bundles[name] for name in "ab"}


@pytest.mark.parametrize(("tasks", "expected"), [(1, [("rendezvous-unreachable", [1])]), (2, [])])
def test_a_rendezvous_on_a_task_that_cannot_be_seen_may_be_starting(tasks, expected):
    bundle = part(1, 2)
    bundle.members[0].step, bundle.members[0].joined = SlurmStep(job="1", step="0", tasks=tasks), False
    snapshot = bundle.watch.nodes[0].after
    process = snapshot.processes[0]
    process.agent = Agent(5, rank=1, world_size=2, rendezvous="n0:1")
    process.threads[0].frames = [Frame(STACK[0].file, 9, "init_process_group"), STACK[1]]
    snapshot.rendezvous = [Rendezvous("n0:1", resolved=True)]
    assert sure(judge(bundle)) == expected

"""The exchange, through a real folder. Time is passed in, and each node's clock has its own origin."""

import os
import random
import stat
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from unhang.cluster.exchange import Exchange
from unhang.cluster.folder import Folder
from unhang.cluster.links import nccl_interface, partners
from unhang.cluster.member import read_launch
from unhang.cluster.messages import Answer, Heartbeat, SharedVerdict, home_key
from unhang.cluster.slurm import placement_of, read_step
from unhang.model.bundle import Bundle
from unhang.model.cluster import LaunchOptions, Member, SlurmStep
from unhang.model.launchers import meeting_place
from unhang.model.live import Node, Watch
from unhang.model.report import Report


class Counting(Folder):
    operations = 0

    def read(self, name, kind):
        self.operations += 1
        return super().read(name, kind)

    def write(self, name, value):
        self.operations += 1
        super().write(name, value)

    def names(self, folder=""):
        found = super().names(folder)
        self.operations += len(found)
        return found


def node(shared, index, count=2, slurm=None, host=None, **launch):
    launch = {"program": "train.py", "address": "n0", "port": 1, "nodes": count, "node_rank": index} | launch
    step = (
        SlurmStep(**{"job": "7", "step": "0", "task": index, "tasks": count} | slurm)
        if slurm is not None
        else None
    )
    member = Member(host=host or f"n{index}", root=1, step=step, launch=LaunchOptions(**launch))
    exchange = Exchange(
        Counting(shared), lambda member: home_key(member, {}, 1), member, placement_of(member)
    )
    exchange.now = random.Random(index).uniform(0, 1e6)
    return exchange


def run(nodes, seconds):
    """Stand in for the supervisors. A verdict's summary lists who answered and who fell silent."""
    for _ in range(int(seconds / 0.5)):
        for one in nodes:
            one.now += 0.5
            one.step(one.now)
            if one.asked not in ("", one.heartbeat.answered) and one.heartbeat.state == "still":
                watch = Watch(nodes=[Node(host=one.heartbeat.member.host, root=1)])
                one.answer = Answer(round=one.asked, bundle=Bundle(command="run", watch=watch))
                one.heartbeat = replace(one.heartbeat, answered=one.asked)
            if found := one.gathered:
                hosts = [node.host for node in found.bundle.watch.nodes]
                hosts += [f"-{member.host}" for member in found.bundle.members if member.silent_s]
                report = Report(status="hung", summary=" ".join(hosts))
                one.own_verdict, one.gathered = SharedVerdict(id=found.round, report=report), None
    return [one.verdict.report.summary if one.verdict else None for one in nodes]


@pytest.mark.parametrize("slurm", [None, {}])
def test_one_leads_all_get_its_verdict_and_another_takes_over(tmp_path, slurm):
    nodes = [node(tmp_path, index, 3, slurm) for index in range(3)]
    assert run(nodes, 8) == ["n0 n1 n2"] * 3
    assert [one.leading for one in nodes] == [True, False, False]
    assert run(nodes[1:], 35) == ["n1 n2 -n0"] * 2
    assert run(nodes, 8) == ["n0 n1 n2"] * 3
    assert sum(one.leading for one in nodes) == 1


def test_no_verdict_is_reached_while_any_node_moves(tmp_path):
    nodes = [node(tmp_path, index) for index in range(2)]
    assert run(nodes, 8) == ["n0 n1"] * 2
    nodes[1].heartbeat = replace(nodes[1].heartbeat, state="moving")
    run(nodes, 5)
    last = nodes[0].own_verdict
    run(nodes, 30)
    assert nodes[0].own_verdict is last
    assert run(nodes[:1], 15) == ["n0 -n1"]  # Killed in mid-run: its heartbeat says "moving" for ever.


def test_what_a_killed_launch_left_is_not_believed(tmp_path):
    run([node(tmp_path, index, host=f"old{index}") for index in range(2)], 8)
    nodes = [node(tmp_path, index) for index in range(2)]
    seen = {summary for _ in range(40) for summary in run(nodes, 0.5)}
    assert "n0 n1" in seen
    assert seen <= {None, "n0", "n1", "n0 n1"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({}, {"port": 2}), ({}, {"run_id": "x"})]
    + [({"slurm": {}}, {"slurm": other}) for other in ({"job": "8"}, {"step": "1"}, {"restarts": 1})],
)
def test_jobs_steps_and_requeues_are_kept_apart(tmp_path, ours, theirs):
    nodes = [node(tmp_path, index, **ours) for index in range(2)]
    nodes += [node(tmp_path, index, host=f"x{index}", **theirs) for index in range(2)]
    assert run(nodes, 20) == ["n0 n1"] * 2 + ["x0 x1"] * 2


@pytest.mark.parametrize("spelling", [{"address": "localhost"}, {"port": 2}])
def test_nodes_that_name_the_rendezvous_differently_still_meet(tmp_path, spelling):
    nodes = [node(tmp_path, 0, **spelling), node(tmp_path, 1)]
    assert {summary for _ in range(40) for summary in run(nodes, 0.5)} == {None, "n0 n1"}


@pytest.mark.parametrize(("program", "expected"), [("train.py", ["n0 n1"] * 2), ("other.py", ["n0", None])])
def test_a_node_that_has_yet_to_name_its_rendezvous_finds_its_job(tmp_path, program, expected):
    late = node(tmp_path, 1, address="", port=None, nodes=None, node_rank=None, program=program)
    assert run([node(tmp_path, 0), late], 20) == expected


def test_halves_of_different_programs_do_not_meet(tmp_path):
    assert run([node(tmp_path, 0), node(tmp_path, 1, port=2, program="other.py")], 20) == ["n0", "n1"]


@pytest.mark.parametrize("leader_moves", [True, False])
def test_file_operations_of_a_working_job_do_not_grow_with_it(tmp_path, leader_moves):
    def busiest(count):
        nodes = [node(tmp_path / str(count), index, count, {}) for index in range(count)]
        for one in nodes[0 if leader_moves else 1 :]:
            one.heartbeat = replace(one.heartbeat, state="moving")
        run(nodes, 4)
        for one in nodes:
            one.store.operations = 0
        run(nodes, 10)
        return max(one.store.operations for one in nodes)

    assert 0 < busiest(40) == busiest(2)


def test_files_are_private_and_the_last_one_out_clears_up(tmp_path):
    nodes = [node(tmp_path, index) for index in range(2)]
    run(nodes, 8)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}
    for one in nodes:
        assert any(one.store.root.iterdir())
        one.heartbeat = replace(one.heartbeat, left=True)
        one.step(one.now)
        one.leave()
    assert not any(nodes[0].store.root.iterdir())


def test_a_link_in_place_of_the_folder_is_refused(tmp_path):
    folder = Folder(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    folder.root.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError, match="is a link"):
        folder.write("key/lead", 1)
    assert not any((tmp_path / "elsewhere").iterdir())


@pytest.mark.parametrize("damage", [b"", b"\x00" * 99, zlib.compress(b'{"run": 1}'), "half", "pipe"])
def test_damaged_files_are_skipped_and_replaced(tmp_path, damage):
    nodes = [node(tmp_path, index) for index in range(2)]
    run(nodes, 8)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    for path in [*files, max(files, key=lambda path: len(path.parts)).with_name("stranger.heartbeat")]:
        content = path.read_bytes() if path.exists() else b""
        path.unlink(missing_ok=True)
        if damage == "pipe":
            os.mkfifo(path)
        else:
            path.write_bytes(content[: len(content) // 2] if damage == "half" else damage)
    before = nodes[1].verdict.id
    assert run(nodes, 20) == ["n0 n1"] * 2
    assert nodes[1].verdict.id != before


def test_any_bytes_read_as_no_heartbeat(tmp_path):
    folder = Folder(tmp_path)
    folder.write("heartbeat", 1)

    @given(st.binary(), st.booleans())
    def check(data, packed):
        (folder.root / "heartbeat").write_bytes(zlib.compress(data) if packed else data)
        assert folder.read("heartbeat", Heartbeat) is None

    check()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("torchrun --nnodes=2:4 --rdzv_endpoint [::1]:5 --rdzv-id 9 a/t.py", ("::1", 5, "9", 2, None)),
        ("torchrun --nnodes 2 --node_rank=1 --master-addr h --master_port 6 t.py", ("h", 6, "", 2, 1)),
        ("accelerate launch --num_machines 3 --machine_rank 2 t.py", ("env", 7, "", 3, 2)),
        ("python t.py --dist-url tcp://h:8", ("h", 8, "", None, None)),
    ],
)
def test_launch_options(command, expected):
    launch = read_launch(command.split(), {"MASTER_ADDR": "env", "MASTER_PORT": "7"})
    assert (launch.address, launch.port, launch.run_id, launch.nodes, launch.node_rank) == expected
    assert launch.program == "t.py"


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("python /bin/torchrun --nnodes 2 --master_addr h --master-port=6 t.py --master_port 9", "h:6"),
        ("python -m torch.distributed.run --nnodes=2 -m pkg.train --dist-url tcp://h:8", "127.0.0.1:29500"),
        ("torchrun --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint h t.py", "h:29400"),
        ("torchrun --nnodes 2 --rdzv-backend etcd --rdzv-endpoint h t.py", ""),
        ("torchrun --standalone t.py --nnodes 2", ""),
        ("accelerate launch --num_machines 2 t.py", ""),
    ],
)
def test_where_launchers_meet(command, place):
    assert meeting_place(command.split(), {}) == place


@given(st.lists(st.sampled_from(["--nnodes", "--rdzv-endpoint", "--master-port=", "²"]) | st.text()))
def test_any_command_line_can_be_read(argv):
    launch = read_launch(argv, {})
    assert launch.nodes is None or launch.nodes >= 0
    assert ":" in (meeting_place(argv, {}) or ":")


def test_a_batch_script_is_not_a_step():
    env = {"SLURM_JOB_ID": "3", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NUM_NODES": "2"}
    assert read_step(env) == SlurmStep(job="3", job_nodes=2, job_tasks=8)
    assert read_step(env | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"}).step == ""
    assert read_step(env | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8"}).tasks == 8


@pytest.mark.parametrize(
    ("setting", "name"),
    [("", "ib0"), ("eth", "eth10"), ("=eth1", "eth1"), ("^lo,docker", "eth10"), ("bond", "")],
)
def test_nccl_chooses_an_interface(setting, name):
    assert nccl_interface(["lo", "docker0", "eth10", "eth1", "ib0"], setting) == name


@pytest.mark.parametrize("count", [2, 9, 10, 2048])
def test_the_probe_tests_every_node_from_others(count):
    pairs = [(index, other) for index in range(count) for other in partners(index, count)]
    assert {other for _, other in pairs} == set(range(count))
    assert all(index != other for index, other in pairs)
    assert len(set(pairs)) == len(pairs) <= 8 * count

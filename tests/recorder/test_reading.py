"""Dumps come from strangers: whatever the bytes, the result is a dump or one clear line."""

import json
import pickle
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.dumps import Job, as_json, explain, sure
from unhang.collect import dumps
from unhang.collect.dumps import DumpReader, looks_like_dump, rank_in_name, read_dump
from unhang.model.errors import InputError

JOB = Job(3, [2, 0]).wait([0, 1]).wait([0], "send", group=1, peer=2)
GOOD = JOB.files()["dumps/trace_0"]


def refusal(data):
    with pytest.raises(InputError) as caught:
        read_dump("trace_0", data)
    message = str(caught.value)
    assert message.startswith("trace_0: ") and message.isprintable()
    assert read_dump("trace_0", GOOD).entries  # The next file does not suffer.
    return message


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_pickle_that_names_a_function_is_refused_and_nothing_runs(tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    data = pickle.dumps(JOB.raw(0) | {"extra": Payload()}, protocol)
    assert looks_like_dump(data[:1024])
    assert "io.open" in refusal(data)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x80\x02(icollections\nOrderedDict\n.", id="instance"),
        pytest.param(b"\x80\x02\x82\x01.", id="extension"),
        pytest.param(b"\x80\x02K\x01Q.", id="persistent"),
        pytest.param(b"\x80\x02c\x1b[2J\nx\n.", id="escapes"),
        pytest.param(pickle.dumps({"weights": [1, 2]}), id="other"),
        pytest.param(GOOD[:-40], id="cut-short"),
        pytest.param(b'{"pg_config": ' + b"[" * 100_000, id="deep-json"),
        pytest.param(b'{"pg_config": {"0": {"ranks": "[0, 99999999999]"}}}', id="huge-rank"),
    ],
)
def test_other_input_gets_one_line(data):
    assert refusal(data)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x80\x02}r\xff\xff\xff\x7f.", id="memory"),
        pytest.param(b"\x80\x02})" + b"\x85" * 2_000_000 + b"Ns.", id="stack"),
        pytest.param(b"\x80\x02})" + b"2\x86" * 90 + b"Ns.", id="time"),
    ],
)
def test_a_pickle_of_plain_data_cannot_exhaust_the_machine(data):
    assert "refused" in refusal(data)


def test_of_many_dumps_each_keeps_its_name_and_only_the_bad_are_lost(monkeypatch):
    monkeypatch.setattr(dumps, "FEW_BYTES", 8)
    files = Job(12).wait(range(1, 12, 2)).files()
    fatal = b"\x80\x02})" + b"\x85" * 2_000_000 + b"Ns."
    reader = DumpReader()
    for name, data in (files | {"dumps/trace_3": GOOD[:99], "dumps/trace_4": fatal}).items():
        reader.add(name, data)
    read, failures = reader.finish()
    assert [name for name, _ in failures] == ["dumps/trace_3", "dumps/trace_4"]
    assert read == [read_dump(name, data) for name, data in files.items() if name not in dict(failures)]


def test_the_size_limit_is_named(monkeypatch):
    monkeypatch.setattr(dumps, "MAX_DUMP_BYTES", 1 << 20)
    assert "1 MiB" in refusal(GOOD + bytes(1 << 20))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_as_people_save_it(encoding, indent):
    plain = as_json(JOB.raw(0))
    data = json.dumps(json.loads(plain), indent=indent).replace("\n", "\r\n").encode(encoding)
    assert looks_like_dump(data[:1024])
    assert read_dump("trace_0", data) == read_dump("trace_0", plain)


@pytest.mark.parametrize(
    "head", [b"", b"[rank0]: pg_config", b'{"version": 1, "loss": 2}', b'{"msg": "pg_id"}']
)
def test_other_files_are_not_dumps(head):
    assert not looks_like_dump(head)


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("/tmp/nccl_trace_rank_12", 12),
        ("run7/_dump_3.json.gz", 3),
        ("job42_rank5_step100.pkl", 5),
        ("logs\\rank-6\\trace.pkl", 6),
        ("attempt_0/2/trace", 2),
        ("run7/trace.pkl", None),
        ("trace_20250101120000", None),
    ],
)
def test_the_rank_comes_from_the_name(name, rank):
    assert rank_in_name(name) == rank


def test_a_send_tells_the_rank_and_its_peer_in_the_groups_own_order():
    dump = read_dump("stdin", GOOD)
    assert (dump.rank, dump.entries[-1].peer) == (0, 2)


def test_a_dump_of_no_known_rank_is_reported():
    report = explain({"trace.pkl": JOB.files()["dumps/trace_1"]})
    assert report.status == "inconclusive"
    assert "trace.pkl" in report.unavailable[0].reason


def test_the_oldest_form_is_a_bare_list_with_no_groups():
    kept = ("frames", "pg_id", "profiling_name", "time_created_ns", "input_sizes", "state")
    files = {
        f"trace_{rank}": pickle.dumps(
            [{k: e[k] for k in kept} | {"seq_id": e["collective_seq_id"]} for e in entries]
        )
        for rank, entries in Job(3).wait([0, 2]).entries.items()
    }
    assert sure(explain(files)) == [("rank-stalled", [1])]


@given(st.lists(st.tuples(st.integers(0, len(GOOD) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes_give_a_verdict_or_an_input_error(changes):
    data = bytearray(GOOD)
    for index, value in changes:
        data[index] = value
    with suppress(InputError):
        assert explain(JOB.files() | {"dumps/trace_0": bytes(data)}).summary


@given(
    st.integers(0, 3),
    st.sampled_from(sorted(JOB.entries[0][0])),
    st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3),
)
def test_a_field_of_any_value_gives_a_verdict_or_an_input_error(index, field, value):
    raw = pickle.loads(GOOD)
    raw["entries"][index][field] = value
    with suppress(InputError):
        assert explain(JOB.files() | {"dumps/trace_0": pickle.dumps(raw)}).summary

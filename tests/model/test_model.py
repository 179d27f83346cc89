import gzip

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unhang.model import bundle as bundles
from unhang.model.bundle import Bundle, decode, encode, looks_like_bundle
from unhang.model.errors import InputError
from unhang.model.ranks import name_ranks, pack, unpack
from unhang.model.texts import Text

rank_sets = st.sets(st.integers(0, 40) | st.integers(0, 20_000))
SAVED = encode(Bundle(command="explain", texts=[Text(name="a.log", text="line\n" * 50)]))


@given(rank_sets)
def test_ranks_survive_packing(ranks):
    assert unpack(pack(ranks)) == ranks


@given(rank_sets.filter(bool))
def test_a_name_accounts_for_every_rank_and_stays_short(ranks):
    name = name_ranks(ranks)
    _, shown, *rest = name.split()
    assert unpack(shown) <= ranks
    assert len(unpack(shown)) + (int(rest[1]) if rest else 0) == len(ranks)
    assert len(name) < 100


def test_ranks_read_well():
    assert pack([8, 3, 1, 2, 0, 3]) == "0-3,8"
    assert [name_ranks(r) for r in ([], [3, 3], range(16384))] == ["no rank", "rank 3", "ranks 0-16383"]


@given(st.lists(st.text(), max_size=3), st.text())
def test_a_bundle_survives_saving_packed_or_not(argv, text):
    bundle = Bundle(command="run", argv=argv, texts=[Text(name="log", text=text)])
    for data in (encode(bundle), gzip.decompress(encode(bundle))):
        assert looks_like_bundle(data[:1024])
        assert decode(data, "b") == bundle


@given(st.integers(0, len(SAVED) - 1), st.integers(1, 255))
def test_a_damaged_bundle_is_refused_in_a_line_or_read_right(index, flip):
    changed = SAVED[:index] + bytes([SAVED[index] ^ flip]) + SAVED[index + 1 :]
    for data in (changed, SAVED[:index]):
        try:
            assert decode(data, "b") == decode(SAVED, "b")
        except InputError as error:
            assert str(error).startswith("b: ") and "\n" not in str(error)


@given(st.binary(max_size=40).filter(lambda data: bundles.MAGIC not in data))
def test_other_files_are_no_bundles(data):
    for other in (data, b"\x1f\x8b" + data, gzip.compress(data)):
        assert not looks_like_bundle(other)
        with pytest.raises(InputError):
            decode(other, "b")


def test_new_fields_are_passed_over_and_a_new_format_is_refused():
    fields = msgspec.to_builtins(Bundle(command="run"))
    assert decode(msgspec.json.encode(fields | {"later": [1]}), "b") == Bundle(command="run")
    with pytest.raises(InputError, match="newer unhang"):
        decode(msgspec.json.encode({"unhang_bundle": bundles.FORMAT + 1}), "b")


def test_a_bundle_that_unpacks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(bundles, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more"):
        decode(gzip.compress(bundles.MAGIC + b" " * 1_000_000), "b")

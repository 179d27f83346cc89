"""Each cause has a text that decides it, and a lookalike that does not."""

import re

import pytest

from tests.explain.samples import CASES, sure, verdict
from unhang.facts.sources.logs.messages import SIGNATURES, VAGUE_SIGNATURES
from unhang.facts.sources.logs.patterns import compiled, needle
from unhang.facts.sources.logs.signatures import cause_of_error, is_follow_on, is_timeout
from unhang.model.causes import CAUSES


@pytest.mark.parametrize("cause", CASES)
def test_a_failing_text_names_its_cause(cause):
    report = verdict(CASES[cause][0])
    assert sure(report) == [cause]
    assert report.status in ("hung", "failed")
    assert report.findings[0].evidence and report.findings[0].fixes


@pytest.mark.parametrize("cause", CASES)
def test_a_lookalike_decides_nothing(cause):
    report = verdict(CASES[cause][1])
    assert sure(report) == []
    assert report.status in ("inconclusive", "ok")


def test_the_tables_name_real_causes_and_each_has_a_case():
    named = {cause for signature in (*SIGNATURES, *VAGUE_SIGNATURES) for cause in signature.causes}
    assert named <= CASES.keys() <= CAUSES.keys()


def test_every_pattern_is_bounded_and_can_be_found_by_its_needle():
    for signature in (*SIGNATURES, *VAGUE_SIGNATURES):
        for pattern in signature.patterns:
            compiled(pattern)
            bare = re.sub(r"\\.|\[(?:\\.|[^\]])+\]", "x", pattern)
            assert not re.search(r"[*+]|,\}", bare), pattern
            assert " " not in "".join(re.findall(r"(?<!\\)\[(?:\\.|[^\]])+\]", pattern)), pattern
            while "(" in bare:
                bare = re.sub(r"\([^()]*\)", "", bare)
            assert "|" not in bare and needle(pattern), pattern


@pytest.mark.parametrize(
    ("text", "cause", "follow_on", "timeout"),
    [
        (
            "RuntimeError: Expected to have finished reduction in the prior iteration",
            "unused-parameters",
            0,
            0,
        ),
        ("RuntimeError: Address already in use", "port-in-use", 0, 0),
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB", "gpu-out-of-memory", 0, 0),
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory", None, 0, 0),
        ("RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:4411", None, 1, 0),
        ("RuntimeError: Timed out waiting 1800000ms for recv operation to complete", None, 0, 1),
        ("ValueError: bad shape", None, 0, 0),
    ],
)
def test_one_error_by_itself(text, cause, follow_on, timeout):
    assert (cause_of_error(text), is_follow_on(text), is_timeout(text)) == (cause, follow_on, timeout)


@pytest.mark.parametrize(
    ("cause", "details"),
    [
        ("port-in-use", {"port": "29500"}),
        ("resource-limit", {"limit": "nofile"}),
        ("backend-unavailable", {"variable": "USE_LIBUV", "value": "0"}),
        ("extension-build-race", {"variable": "TORCH_EXTENSIONS_DIR", "path": "warp_plugin.pyd"}),
        ("file-lock-held", {"path": "/data/cache/shard.lock"}),
        ("missing-ranks", {"joined": "1", "world_size": "4"}),
    ],
)
def test_details_hold_what_a_repair_needs(cause, details):
    assert verdict(CASES[cause][0]).findings[0].details == details

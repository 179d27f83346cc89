"""Where torch, NCCL or NVML behave otherwise than one would think. The inputs follow their source.

They were written, not captured. A "-control" twin differs only in the point at issue. The bundles are of
format 1 as its first release wrote it, so they also show that those still open.
"""

from pathlib import Path

import pytest

from unhang.diagnose.explain import explain

INPUTS = Path(__file__).with_name("inputs")
BUSY = ("busy", None)
MISMATCH = ("hung", ("collective-mismatch", "proven", []))
STALLED = ("hung", ("transport-stalled", "likely", []))
RANK_0_STOPPED = ("hung", ("rank-stalled", "likely", [0]))


def twins(name):
    stem, dot, suffix = name.rpartition(".") if "." in name else (name, "", "")
    return [name, f"{stem}-control{dot}{suffix}"]


# What is so upstream: the inputs that show it, and the status and first finding that each must get.
FACTS = {
    "calls of several groups queue behind work": (
        ["two-groups-healthy.unhang", "grid-queued-behind-work.unhang"],
        BUSY,
    ),
    "calls of several groups queue behind a stuck one": (["grid-transport-hang.unhang"], STALLED),
    "NCCL's network thread spins, named or not": (["proxy-unnamed.unhang", "proxy-named.unhang"], STALLED),
    "the sends of a batch never retire: healthy": (twins("batched-p2p-healthy.unhang"), BUSY),
    "the sends of a batch never retire: hung": (twins("batched-p2p-mismatch.unhang"), MISMATCH),
    "the truth of a tensor waits for the GPU": (twins("implicit-sync.unhang"), MISMATCH),
    "a call that still connects looks completed: live": (twins("connecting-live.unhang"), STALLED),
    "a call that still connects looks completed: dumps": (
        ["connecting-dump"],
        ("inconclusive", ("transport-stalled", "possible", [])),
    ),
    "a receive that still connects looks completed": (
        ["connecting-p2p-dump"],
        ("hung", ("send-recv-deadlock", "likely", [])),
    ),
    "blocking waits retire nothing": (twins("blocking-wait.unhang"), MISMATCH),
    "the watchdog names the last started work": (
        twins("watchdog-2.14.log"),
        ("hung", ("collective-mismatch", "likely", [4])),
    ),
    "NCCL compares counts, not shapes": (["same-count-other-shape.unhang"], BUSY),
    "each backend of a group counts for itself": (twins("mixed-backends.unhang"), MISMATCH),
    "functional collectives have other names": (
        twins("functional-sizes"),
        ("hung", ("collective-mismatch", "proven", [0])),
    ),
    "a GB10 shows no work": (
        ["gb10-working.unhang"],
        ("inconclusive", ("transport-stalled", "possible", [])),
    ),
    "other GPUs show their work": (["gb10-working-control.unhang"], BUSY),
    "torch 2.2 counts microseconds": (["torch-2.2-dump"], RANK_0_STOPPED),
    "a batch's closing entry has several names": (twins("uneven-gather-active-only"), RANK_0_STOPPED),
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param(name, want, id=f"{fact} ({name})")
        for fact, (names, want) in FACTS.items()
        for name in names
    ],
)
def test_verdict(name, expected):
    report = explain([INPUTS / name])
    top = next(((each.cause, each.confidence, each.ranks) for each in report.findings), None)
    assert (report.status, top) == expected
    assert not any(each.confident for each in report.findings[1:])

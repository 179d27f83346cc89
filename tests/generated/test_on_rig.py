"""Real torch on the rig must end where the simulator does, and record what the renderer writes."""

import json
import pickle
import time
from pathlib import Path

import pytest

from tests.generated.cases import state_of
from tests.generated.programs import FAULTS, generate
from tests.generated.simulator import Run
from tests.support.harness import DEADLINE_S, variant

pytestmark = pytest.mark.slow

INTERPRETER = Path(__file__).with_name("interpreter.py")
STEADY_S = 2.0  # A program that does not hang is through in a fraction of this.
UNCOMPARED = ("frames", "thread_", "time_", "duration_")
# Each as a fault, whether the program hangs, and whether its communicators are eager.
SAMPLE = [
    *((fault, True, False) for fault in FAULTS),
    *(variant(fault, True, True) for fault in ("skipped", "extra", "swapped")),
    variant("swapped", False, False),
    variant(None, False, False),
    (None, False, True),
]


def first_program(fault, hangs, eager):
    """One with several groups, transfers and async calls, so that few jobs cover much."""
    for seed in range(10_000):
        program = generate(seed, most_ranks=4)
        steps = [step for steps in program.steps for step in steps]
        is_rich = len(program.groups) > 1 and any(s.peers for s in steps) and any(s.is_async for s in steps)
        kind = program.fault.kind if program.fault else None
        if is_rich and (kind, program.eager) == (fault, eager) and Run(program).finished != hangs:
            return program
    raise AssertionError("the generator makes no such program")


def comparable(rank, position, dump):
    """Flat, so that a failure shows the one entry that differs."""
    entries = [{k: v for k, v in e.items() if not k.startswith(UNCOMPARED)} for e in dump["entries"]]
    enqueued = {pg_id: row["last_enqueued_collective"] for pg_id, row in dump["pg_status"].items()}
    parts = {
        "position": position,
        "enqueued": enqueued,
        "groups": dump["pg_config"],
        **dict(enumerate(entries)),
    }
    return {(rank, name): part for name, part in parts.items()}


def check_on_rig(program, lab, rig):
    run = Run(program)
    state = state_of(run)
    alive = [rank.number for rank in run.ranks if not state.is_dead(rank.number)]
    expected = {}
    for rank in alive:
        expected |= comparable(rank, run.ranks[rank].position, state.raw(rank))
    steps = [[step._asdict() for step in steps] for steps in program.steps]
    text = json.dumps({"groups": program.groups, "eager": program.eager, "steps": steps})
    argv = rig.forked(INTERPRETER, program.size, lab.script(text, "program.json"), lab.folder)
    job = lab.start(rig.command(argv), env={"TORCH_NCCL_ENABLE_TIMING": str(int(program.timing))})

    def seen():
        found = {}
        for rank in alive:
            if (path := lab.folder / str(rank)).exists():
                found |= comparable(rank, *pickle.loads(path.read_bytes()))
        return found

    if run.finished:
        assert lab.finish(job) == 0, lab.output()
        assert seen() == expected
        return
    deadline, agreed_at = time.monotonic() + DEADLINE_S, None
    while not agreed_at or time.monotonic() < agreed_at + STEADY_S:
        assert job.poll() is None, lab.output()
        if agreed_at or time.monotonic() > deadline:
            assert seen() == expected
        if not agreed_at and seen() == expected:
            agreed_at = time.monotonic()
        time.sleep(0.1)


@pytest.mark.parametrize(("fault", "hangs", "eager"), SAMPLE)
def test_the_rig_agrees_with_the_simulator(lab, rig, fault, hangs, eager):
    check_on_rig(first_program(fault, hangs, eager), lab, rig)

"""The oracle must be right before it can judge the product."""

from itertools import product

from tests.generated.programs import FAULTS, generate
from tests.generated.simulator import Run
from tests.generated.suspects import singled_out

SEEDS = range(400)


def test_only_a_fault_makes_a_program_hang_and_each_kind_can():
    hung = [program for program in map(generate, SEEDS) if not Run(program).finished]
    assert all(program.fault for program in hung)
    assert {program.fault.kind for program in hung} == set(FAULTS)


def test_evidence_never_singles_out_an_innocent_rank():
    for seed in SEEDS:
        program = generate(seed)
        if not (run := Run(program)).finished:
            for route, hidden in product(("live", "dumps", "watchdog"), (set(), {seed % program.size})):
                assert singled_out(run, route, hidden) in (None, program.fault.rank), (seed, route, hidden)

"""From a seed to the bundles that the product is given, each with what the oracle knows of it."""

import random
from typing import NamedTuple

from tests.generated.programs import Program, generate
from tests.generated.simulator import Run
from tests.generated.suspects import singled_out
from tests.support import evidence
from tests.support.evidence import Place, State
from unhang.model.bundle import Bundle

RENDERERS = {"live": evidence.live, "dumps": evidence.dumps, "watchdog": evidence.watchdog}
# What the host does in a step that it does not get past, and the function of torch that it is in.
HOST = {
    "collective": ("spins", "barrier"),
    "item": ("spins", ""),
    "synchronize": ("spins", "synchronize"),
    "destroy": ("sleeps", "destroy_process_group"),
    "sleep": ("sleeps", ""),
    "python": ("python", ""),
    "native": ("native", ""),
    "raise": ("raised", ""),
    "kill": ("killed", ""),
}


class View(NamedTuple):
    route: str
    missing: str  # "rank", "node", "nvml", "recorder" or nothing.
    hidden: frozenset[int]
    bundle: Bundle
    singled_out: int | None

    @property
    def name(self):
        return f"{self.route}, no {self.missing}" if self.missing else self.route


class Case(NamedTuple):
    program: Program
    hangs: bool
    run: Run  # Of a hang, its end. Otherwise the moment at which the job is looked at.
    state: State
    views: list[View]


def make_case(seed):
    """Each route whole, and often with one part missing too. A healthy job prints no watchdog lines."""
    program, rng = generate(seed), random.Random(f"views {seed}")
    run = Run(program)
    hangs = not run.finished
    if not hangs:
        run = Run(program, program.pause)
    state = state_of(run)
    if not hangs:
        # A long transfer looks just like a stuck one, and only the time tells them apart.
        is_work = program.pause and program.pause.kind != "collective" and not run.finished
        state.still_s = rng.choice([6.0, 30.0, 90.0, 400.0] if is_work else [6.0, 30.0])
    everyone = program.groups[0]
    half = program.size // 2
    node = rng.choice([everyone[:half], everyone[half:]])
    views = []
    for route in RENDERERS if hangs else ("live", "dumps"):
        part = rng.choice(["node", "nvml", "recorder"] if route == "live" else ["node", "rank", "rank"])
        for missing in ("", part) if rng.random() < 0.5 else ("",):
            hidden = frozenset({"node": node, "rank": [rng.choice(everyone)]}.get(missing, ()))
            options = {missing: False} if missing in ("nvml", "recorder") else {}
            bundle = RENDERERS[route](state, hidden, **options)
            if bundle.watch or bundle.dumps or (bundle.texts and bundle.texts[0].text):
                rank = singled_out(run, route, hidden, missing != "recorder") if hangs else None
                views.append(View(route, missing, hidden, bundle, rank))
    return Case(program, hangs, run, state, views)


def state_of(run):
    program = run.program
    state = State(program.size, *program.groups[1:], timing=program.timing)
    for work in run.calls:
        step = work.step
        stage = "completed" if work.done else "started" if work.started and program.timing else "scheduled"
        options = {"group": step.group, "size": step.size, "state": stage, "line": step.line}
        if step.kind == "batch":
            state.batch(work.rank, step.peers, **options)
        else:
            state.call([work.rank], step.op, peer=step.peers[0][1] if step.peers else None, **options)
    for rank in run.ranks:
        (doing, inside), line = HOST[rank.step.kind], rank.step.line
        loop = program.loop if line <= program.loop[1] else None
        state.host([rank.number], Place(doing, line, program.source[line], inside, loop))
        running = {work.step.kind for work in rank.open if work.started}
        state.gpu([rank.number], "computing" if "kernel" in running else "spinning" if running else "idle")
    return state

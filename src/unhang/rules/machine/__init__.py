"""Judges a machine. A reading shows a risk, so it is at most `likely`; only a probe can prove a fault."""

from unhang.facts.machine.view import MachineView
from unhang.model.faults import caught
from unhang.model.machine import Machine
from unhang.model.report import Unavailable
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.machine import health, host, nccl, p2p, probe, software, tables
from unhang.rules.machine.check import Check
from unhang.rules.review import Review

# Among equals the order stands: what stops CUDA, then what stops NCCL, then what may stop a job.
CHECKS: tuple[Check, ...] = (
    health.faults,
    software.driver,
    health.fabric,
    software.build,
    health.access,
    nccl.known_bugs,
    p2p.peer_to_peer,
    nccl.library_mismatch,
    software.build_locks,
    host.interfaces,
    host.shared_memory,
    host.limits,
    host.infiniband,
    health.occupants,
    p2p.link_width,
    host.settings,
)


def examine_all(machines: list[Machine]) -> Review:
    reviews = [examine(machine) for machine in machines]
    return reviews[0] if len(reviews) == 1 else _together(machines, reviews)


def examine(machine: Machine) -> Review:
    view = MachineView(machine)
    review = Review(unavailable=list(machine.unavailable))
    for check in CHECKS:
        with caught(f"rule {check.__name__}", review.unavailable.append):
            for remark in check(view):
                if isinstance(remark, Hypothesis):
                    review.hypotheses.append(remark)
                elif isinstance(remark, Unavailable):
                    review.unavailable.append(remark)
                else:
                    review.notes.append(remark)
    review.environment = tables.environment(view)
    review.tables = [tables.gpu_table(view)] if view.gpus else []
    review.tables += [tables.topology_table(view)] if len(view.gpus) > 1 else []
    names = ("python", "torch", "cuda", "nccl", "driver", "/dev/shm")
    if seen := [f"{name} {review.environment[name]}" for name in names if name in review.environment]:
        review.notes.append(f"Checked: {', '.join(seen)}.")
    answered = machine.probe is None or probe.weigh(view, machine.probe, review)
    review.hypotheses.sort(key=lambda fault: fault.strength)
    _conclude(view, review, answered)
    return review


def _conclude(view: MachineView, review: Review, probe_answered: bool) -> None:
    nvml = view.nvml
    unanswered = nvml is not None and bool(nvml.problem) and nvml.error is None
    review.is_incomplete = not probe_answered or unanswered or view.machine.hardware is None
    if not probe_answered:
        review.summary = "The probe did not run in full; the passive checks show no clear fault."
    elif review.is_incomplete:
        review.summary = "The GPUs could not be read in full; the rest shows no clear fault."
    else:
        found = "no clear fault" if review.hypotheses else "no fault"
        review.summary = f"No NVIDIA GPU was found; the other checks show {found}."
        if view.gpus:
            review.summary = f"The checks show {found} on this machine with {view.models(view.gpus)}."
        if view.machine.probe:
            review.summary += f" {probe.passed_summary(view.machine.probe)}"


def _together(machines: list[Machine], reviews: list[Review]) -> Review:
    whole = Review(summary=f"The checks show no clear fault on {len(machines)} machines.")
    for node, review in zip((machine.host for machine in machines), reviews, strict=True):
        for fault in review.hypotheses:
            fault.summary = f"On {node}: {fault.summary}"
            fault.details["host"] = node
        for table in review.tables:
            table.title = f"{node}: {table.title}"
        whole.hypotheses += review.hypotheses
        whole.tables += review.tables
        whole.notes += [f"{node}: {note}" for note in review.notes]
        whole.unavailable += [Unavailable(u.source, f"{node}: {u.reason}") for u in review.unavailable]
        if review.is_incomplete:
            whole.is_incomplete, whole.summary = True, f"On {node}: {review.summary}"
    whole.hypotheses.sort(key=lambda fault: fault.strength)
    for name in dict.fromkeys(name for review in reviews for name in review.environment):
        values = (review.environment.get(name) for review in reviews)
        whole.environment[name] = "; ".join(dict.fromkeys(filter(None, values)))
    return whole

"""Judges a machine. A reading shows a risk, so it is at most `likely`; only a probe can prove a fault."""

from unhang.facts.machine.view import MachineView
from unhang.model.bundle import Bundle
from unhang.model.machine import Machine
from unhang.model.report import CONFIDENCE_ORDER, Finding, Unavailable
from unhang.rules.machine import health, host, nccl, p2p, probe, software, tables
from unhang.rules.machine.check import Check
from unhang.rules.opinion import Opinion, broken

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


def judge(bundle: Bundle) -> Opinion:
    opinions = [examine(machine) for machine in bundle.machines]
    whole = opinions[0] if len(opinions) == 1 else _together(bundle.machines, opinions)
    if bundle.watch:  # Beside a job's own verdict, the machine gets no room unless it is at fault.
        return Opinion(status=whole.status, findings=whole.findings, environment=whole.environment)
    return whole


def examine(machine: Machine) -> Opinion:
    view = MachineView(machine)
    opinion = Opinion(status="ok", unavailable=list(machine.unavailable))
    for check in CHECKS:
        try:
            for remark in check(view):
                if isinstance(remark, Finding):
                    opinion.findings.append(remark)
                elif isinstance(remark, Unavailable):
                    opinion.unavailable.append(remark)
                else:
                    opinion.notes.append(remark)
        except Exception as error:
            opinion.unavailable.append(broken(check.__name__, error))
    opinion.environment = tables.environment(view)
    opinion.tables = [tables.gpu_table(view)] if view.gpus else []
    opinion.tables += [tables.topology_table(view)] if len(view.gpus) > 1 else []
    names = ("python", "torch", "cuda", "nccl", "driver", "/dev/shm")
    if seen := [f"{name} {opinion.environment[name]}" for name in names if name in opinion.environment]:
        opinion.notes.append(f"Checked: {', '.join(seen)}.")
    answered = machine.probe is None or probe.weigh(view, machine.probe, opinion)
    opinion.findings.sort(key=lambda finding: CONFIDENCE_ORDER[finding.confidence])
    _conclude(view, opinion, answered)
    return opinion


def _conclude(view: MachineView, opinion: Opinion, probe_answered: bool) -> None:
    nvml = view.nvml
    unanswered = nvml is not None and bool(nvml.problem) and nvml.error is None
    if any(finding.confident for finding in opinion.findings):
        opinion.status, opinion.summary = "failed", opinion.findings[0].summary
    elif not probe_answered:
        opinion.status = "inconclusive"
        opinion.summary = "The probe did not run in full; the passive checks show no clear fault."
    elif unanswered or view.machine.hardware is None:
        opinion.status = "inconclusive"
        opinion.summary = "The GPUs could not be read in full; the rest shows no clear fault."
    else:
        found = "no clear fault" if opinion.findings else "no fault"
        opinion.summary = f"No NVIDIA GPU was found; the other checks show {found}."
        if view.gpus:
            opinion.summary = f"The checks show {found} on this machine with {view.models(view.gpus)}."
        if view.machine.probe:
            opinion.summary += f" {probe.passed_summary(view.machine.probe)}"


def _together(machines: list[Machine], opinions: list[Opinion]) -> Opinion:
    whole = Opinion(status="ok", summary=f"The checks show no clear fault on {len(machines)} machines.")
    for machine, opinion in zip(machines, opinions, strict=True):
        for finding in opinion.findings:
            finding.summary = f"On {machine.host}: {finding.summary}"
            finding.details["host"] = machine.host
        for table in opinion.tables:
            table.title = f"{machine.host}: {table.title}"
        whole.findings += opinion.findings
        whole.tables += opinion.tables
        whole.notes += [f"{machine.host}: {note}" for note in opinion.notes]
        whole.unavailable += [
            Unavailable(u.source, f"{machine.host}: {u.reason}") for u in opinion.unavailable
        ]
        if opinion.status != "ok" and whole.status != "failed":
            whole.status, whole.summary = opinion.status, f"On {machine.host}: {opinion.summary}"
    whole.findings.sort(key=lambda finding: CONFIDENCE_ORDER[finding.confidence])
    for name in dict.fromkeys(name for opinion in opinions for name in opinion.environment):
        values = (opinion.environment.get(name) for opinion in opinions)
        whole.environment[name] = "; ".join(dict.fromkeys(filter(None, values)))
    return whole

"""What the probe's results show, and how they bear on the passive faults."""

import re

from unhang.facts.machine.known import COSTS
from unhang.facts.machine.view import MachineView
from unhang.model.probe import Probe, ProbeStep, ProbeTrial
from unhang.model.report import Table, Unavailable
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.machine.check import size
from unhang.rules.review import Review

STAGES = {
    "compute": "compute",
    "copy": "copies",
    "comm": "torch.cuda.comm",
    "all_reduce": "all-reduce",
    "ddp": "DDP",
}
_VERBS = {"wrong": "gave wrong values", "hung": "hung", "error": "failed", "passed": "passed"}
_BY_MESSAGE = (
    (r"no kernel image", "gpu-unsupported"),
    (r"Error 802|system not yet initialized", "fabric-manager-down"),
    (r"driver on your system is too old|driver version is insuff", "driver-mismatch"),
    (r"Error 80[34]|no NVIDIA driver", "driver-mismatch"),
    (r"out of memory", "gpu-out-of-memory"),
    (r"busy or unavailable|No CUDA GPUs are available|invalid device ordinal", "invalid-device"),
    (r"undefined symbol: nccl|libnccl\.so", "nccl-library-mismatch"),
    (r"/dev/shm|shared memory segment", "shm-too-small"),
    (r"Too many open files|ibv_reg_mr|ibv_create_qp", "resource-limit"),
    (r"no socket interface|Unable to find address", "wrong-interface"),
    (r"Duplicate GPU", "duplicate-gpu"),
    (r"uncorrectable ECC", "gpu-fault"),
)
_TESTED = ("p2p-broken", "nccl-known-bug", "driver-mismatch", "gpu-unsupported")
_BY_CURE = {
    "NCCL_SOCKET_IFNAME": "wrong-interface",
    "GLOO_SOCKET_IFNAME": "wrong-interface",
    "NCCL_IB_DISABLE": "infiniband-fault",
    "NCCL_CUMEM_HOST_ENABLE": "nccl-known-bug",
    "NCCL_CUMEM_ENABLE": "nccl-known-bug",
    "NCCL_NVLS_ENABLE": "nccl-known-bug",
    "NCCL_P2P_LEVEL": "p2p-broken",
    "NCCL_P2P_DISABLE": "p2p-broken",
}


def weigh(view: MachineView, probe: Probe, review: Review) -> bool:
    """Add the probe's word to a review. Returns whether the probe came to an answer."""
    review.tables += [*([_stages(probe)] if probe.trials else []), *_pairs(probe), *_bandwidth(probe)]
    if probe.not_run:
        review.unavailable.append(Unavailable("probe", probe.not_run))
    failed = [trial for trial in probe.trials if trial.result != "passed"]
    if failed:
        step = _culprit(failed[0])
        if step.name == "import torch" and not _by_message(failed[0]):
            review.unavailable.append(Unavailable("probe", f"torch could not be imported: {step.detail}"))
            return False
        _merge(review, _fault(view, probe, failed, review.hypotheses))
    elif probe.trials and not probe.backend:
        review.unavailable.append(Unavailable("probe", "this torch has no torch.distributed"))
        return False
    elif probe.trials and view.visible and not probe.devices:
        review.unavailable.append(Unavailable("probe", "this torch sees no GPU, so only Gloo was tested"))
        return bool(view.machine.sysroot) and not probe.not_run  # A sysroot's GPUs may be elsewhere.
    elif not probe.not_run and len(probe.devices) >= max(len(view.visible), 2):
        _acquit(review.hypotheses)
    return not probe.not_run


def passed_summary(probe: Probe) -> str:
    where = f"on {len(probe.devices)} GPU{'s' * (len(probe.devices) > 1)}" if probe.devices else "on the CPU"
    return f"The probe passed {where}, over {'NCCL' if probe.backend == 'nccl' else 'Gloo'}."


def _acquit(faults: list[Hypothesis]) -> None:
    for fault in faults:
        logged = any(item.source == "kernel log" for item in fault.evidence)
        if fault.cause in _TESTED and not logged:
            fault.doubtful().because("probe", "Every test passed, though such faults can come and go.")
            fault.fixes = [fix for fix in fault.fixes if "--probe" not in (fix.argv or [])]
            if fault.cause == "p2p-broken":
                fault.details["copies"] = "intact"


def _merge(review: Review, found: Hypothesis) -> None:
    """The test's word goes first; the passive fault of the same cause says why."""
    twin = next((fault for fault in review.hypotheses if fault.cause == found.cause), None)
    if twin:
        review.hypotheses.remove(twin)
        found.evidence += twin.evidence
        found.fixes += [fix for fix in twin.fixes if not fix.env and "--probe" not in (fix.argv or [])]
        if found.cause != "p2p-broken":
            found.details = twin.details | found.details
    review.hypotheses.insert(0, found)


def _culprit(trial: ProbeTrial) -> ProbeStep:
    return next(step for step in trial.steps if step.result == trial.result)


def _by_message(trial: ProbeTrial) -> str | None:
    return next((cause for pattern, cause in _BY_MESSAGE if re.search(pattern, trial.detail)), None)


def _spelled(setting: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())


def _where(trial: ProbeTrial) -> str:
    step = _culprit(trial)
    return size(step.size) if step.name.endswith(" bytes") else step.name


def _under(trial: ProbeTrial) -> str:
    return f" with {_spelled(trial.setting)}" if trial.setting else ""


def _told(trial: ProbeTrial) -> str:
    return f"The {STAGES[trial.stage]} test {_VERBS[trial.result]}{_under(trial)} ({_where(trial)})"


def _fault(
    view: MachineView, probe: Probe, failed: list[ProbeTrial], passive: list[Hypothesis]
) -> Hypothesis:
    first = failed[0]
    cure = next((t.setting for t in probe.trials if t.stage == "ddp" and t.result == "passed"), {})
    sure = [fault.cause for fault in passive if fault.decides]
    if named := _by_message(first):
        cause = named
    elif first.stage == "compute":
        cause = "gpu-fault" if probe.devices or view.visible else "collective-broken"
    elif first.stage == "copy":
        cause = "p2p-broken"
    elif "nccl-known-bug" in sure and probe.backend == "nccl":
        cause = "nccl-known-bug"  # torch.cuda.comm uses NCCL too.
    elif cure:
        cause = _BY_CURE.get(next(iter(cure)), "collective-broken")
    else:
        cause = "p2p-broken" if first.stage == "comm" and "p2p-broken" in sure else "collective-broken"
    found = Hypothesis(cause, f"{_told(first)}.")
    # A deadline can be missed on a crowded machine; wrong values cannot be argued with.
    found.proven(first.result == "wrong" and first.stage == "copy")
    for trial in (first, *(trial for trial in failed[1:] if not trial.setting)):
        found.because("probe", f"{_told(trial)}: {_culprit(trial).detail.rstrip('.')}.")
    if survivors := [pid for trial in probe.trials for pid in trial.survivors]:
        found.because("probe", f"Process {survivors[0]} cannot be killed: it is stuck in the driver.")
    if cure:
        found.because("probe", f"The collectives pass with {_spelled(cure)}, the least costly setting tried.")
        cost = " and ".join(COSTS.get(item, "keeps the job to this one machine") for item in cure.items())
        found.advise(f"Set this, which {cost}.", **cure)
        if len(cure) == 1:
            found.details = dict(zip(("variable", "value"), *cure.items(), strict=True))
    elif tried := {_spelled(trial.setting) for trial in failed if trial.setting}:
        found.because("probe", f"None of the {len(tried)} settings helped.")
    copies = [trial for trial in probe.trials if trial.stage == "copy"]
    if copies and (cause == "p2p-broken" or cure):
        found.noting(copies="intact" if all(trial.result == "passed" for trial in copies) else "corrupt")
        if found.details["copies"] == "corrupt":
            found.advise("Avoid DataParallel, and copy between GPUs through the CPU, which is slower.")
        if cure:
            found.because("probe", _copies_under_cure(copies))
    return found


def _copies_under_cure(copies: list[ProbeTrial]) -> str:
    if copies[0].result == "passed":
        return "Plain copies between the GPUs are intact."
    if not copies[-1].setting:
        return (
            "That setting does not reach plain copies, as in DataParallel or tensor.to(): they stay broken."
        )
    if copies[-1].result == "passed":
        return "Plain copies passed once under it, but it does not reach them: their fault comes and goes."
    return "Plain copies, as in DataParallel or tensor.to(), are still corrupt under it."


def _rate(rate: float | None) -> str:
    if not rate:
        return "ok"
    return f"{rate / 1e9:.1f} GB/s" if rate >= 1e9 else f"{rate / 1e6:.3g} MB/s"


def _stages(probe: Probe) -> Table:
    rows = [
        [STAGES[t.stage] + _under(t), _VERBS[t.result] + ("" if t.result == "passed" else f" ({_where(t)})")]
        for t in probe.trials
    ]
    return Table("probe", "Probe", ["Test", "Result"], rows)


def _pairs(probe: Probe) -> list[Table]:
    trial = next((trial for trial in probe.trials if trial.stage == "copy"), None)
    if trial is None:
        return []
    cells = {
        tuple(step.devices): _rate(step.rate) if step.result == "passed" else step.result.upper()
        for step in trial.steps
    }
    numbers = range(len(probe.devices))
    rows = [[str(a), *("-" if a == b else cells.get((a, b), "not run") for b in numbers)] for a in numbers]
    return [Table("pairs", "Copies from row to column, by CUDA's numbers", ["GPU", *map(str, numbers)], rows)]


def _bandwidth(probe: Probe) -> list[Table]:
    passed = [t for t in probe.trials if t.stage == "all_reduce" and t.result == "passed"]
    if not passed or not (steps := [step for step in passed[-1].steps if step.rate]):
        return []
    over = f"{probe.ranks} ranks over {probe.backend} {_spelled(passed[-1].setting)}".strip()
    sizes, rates = [size(step.size) for step in steps], [_rate(step.rate) for step in steps]
    return [Table("bandwidth", f"All-reduce bus bandwidth, {over}", sizes, [rates])]

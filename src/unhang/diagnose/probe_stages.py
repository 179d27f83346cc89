"""Runs the probe's stages and, where a collective fails, looks for the least costly setting that passes."""

from collections.abc import Callable

from unhang.collect.machine.trial import Runner
from unhang.facts.machine.view import MachineView
from unhang.model.machine import Machine
from unhang.model.probe import Probe, ProbeTrial
from unhang.rules.machine import examine

Setting = dict[str, str]


class _Wedged(Exception):
    """A child outlived SIGKILL. One more could freeze the machine."""


def danger(machine: Machine) -> str | None:
    """Why a probe could wedge this machine, if it could."""
    for fault in examine(machine).hypotheses:
        if fault.cause in ("p2p-broken", "gpu-fault") and fault.decides:
            return fault.summary
    view = MachineView(machine)
    if view.nvml and view.nvml.stuck_in:
        return "The NVIDIA driver does not answer."
    over_pcie = [link for link in view.links if not link.nvlink and link.p2p is not False]
    # Wider than the finding: a patched driver may copy between cards that a stock one does not.
    if not view.hardware.virtual and any(view.iommu(link.first) == "translating" for link in over_pcie):
        return "The IOMMU is on, and the GPUs may copy directly over PCIe."
    return None


def run_stages(runner: Runner, machine: Machine) -> Probe:
    probe = Probe()

    def run(stage: str, setting: Setting | None = None, *options: str) -> ProbeTrial:
        probe.trials.append(trial := runner.run(stage, setting, *options))
        if trial.survivors:
            raise _Wedged
        return trial

    view = MachineView(machine)
    try:
        if run("compute", None, *(["--expect-gpus"] if view.visible else [])).result == "passed":
            _between(run, runner, view)
    except _Wedged:
        probe.not_run = "stopped, because a test's process cannot be killed; the machine may need a reboot"
    except OSError as error:
        probe.not_run = f"a test could not be started: {error}"
    probe.devices, probe.backend, probe.ranks = runner.devices, runner.backend, runner.ranks
    return probe


def _between(run: Callable[..., ProbeTrial], runner: Runner, view: MachineView) -> None:
    copies = "passed"
    if len(runner.devices) > 1:
        copies = run("copy").result
        if copies != "hung":
            run("comm")
    if not runner.backend:
        return
    tried = settings(view, runner.backend, len(runner.devices), copies)
    # Each hang is one more chance to wedge the machine, so none is asked for twice.
    for setting in tried if copies == "hung" else [{}, *tried]:
        if all(run(stage, setting).result == "passed" for stage in ("all_reduce", "ddp")):
            if setting and copies == "wrong":
                run("copy", setting)
            return


def settings(view: MachineView, backend: str, gpus: int, copies: str) -> list[Setting]:
    """Those that could matter here and are not set already, from the least costly on one machine."""
    direct = gpus > 1
    # Where the links are under suspicion, each other setting would be one more risky hang.
    at_risk = any(f.cause == "p2p-broken" and f.decides for f in examine(view.machine).hypotheses)
    general = copies not in ("hung", "wrong") and not (at_risk and backend == "nccl")
    loopback = "lo0" if view.machine.system == "darwin" else "lo"
    candidates = [
        (general, {"NCCL_SOCKET_IFNAME": "lo"}),
        (general and bool(view.resources.infiniband), {"NCCL_IB_DISABLE": "1"}),
        (general, {"NCCL_CUMEM_HOST_ENABLE": "0"}),
        (general, {"NCCL_CUMEM_ENABLE": "0"}),
        (general and any(link.nvlink for link in view.links), {"NCCL_NVLS_ENABLE": "0"}),
        (direct and any(link.nvlink for link in view.links), {"NCCL_P2P_LEVEL": "NVL"}),
        (direct, {"NCCL_P2P_DISABLE": "1"}),
        (direct and general, {"NCCL_SHM_DISABLE": "1"}),
        (direct, {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}),
    ]
    if backend == "gloo":
        candidates = [(general and view.machine.system != "win32", {"GLOO_SOCKET_IFNAME": loopback})]
    return [
        setting
        for applies, setting in candidates
        if applies and (copies == "hung" or any(view.setting(k) != v for k, v in setting.items()))
    ]

"""Whether direct copies between GPUs are at risk: the IOMMU, ACS and the driver."""

from unhang.facts.machine import cards
from unhang.facts.machine.kernel import events
from unhang.facts.machine.known import BAD_DRIVERS
from unhang.facts.machine.view import Link, MachineView, numbers
from unhang.model.gpu import Gpu
from unhang.model.report import Confidence, Evidence, Finding, Fix, Unavailable
from unhang.rules.machine.check import Remarks

PROBE = Fix(
    "Test the copies by value. Save your work first: where they are broken, the test can freeze the machine.",
    ["unhang", "doctor", "--probe"],
)


def workaround(view: MachineView) -> tuple[str, str]:
    """The least costly setting that keeps NCCL off PCIe peer-to-peer."""
    with_nvlink = any(link.nvlink for link in view.links)
    return ("NCCL_P2P_LEVEL", "NVL") if with_nvlink else ("NCCL_P2P_DISABLE", "1")


def iommu_fixes(view: MachineView) -> list[Fix]:
    if view.is_arm:  # The other options exist only on x86.
        text = (
            "Add iommu.passthrough=1 to the kernel's command line and reboot, unless the machine's maker "
            "advises against it. The host's memory is then no longer shielded from faulty or hostile devices."
        )
        return [Fix(text)]
    off = "amd_iommu=off" if "AMD" in view.hardware.cpu_vendor + view.hardware.cpu else "intel_iommu=off"
    x2apic = ", and x2APIC, so CPU threads beyond 255 stay offline" if off.startswith("amd") else ""
    return [
        Fix(
            "Add iommu=pt to the kernel's command line and reboot. It costs no speed and virtual machines "
            "keep device passthrough, but the host's memory is no longer shielded from faulty or hostile "
            f"devices. If hangs remain, use {off} or turn the IOMMU off in the BIOS: that also loses "
            f"passthrough{x2apic}."
        )
    ]


def peer_to_peer(view: MachineView) -> Remarks:
    if view.machine.system != "linux":
        return
    over_pcie = [link for link in view.links if not link.nvlink and link.p2p is not False]
    found = [*_drivers(view, over_pcie), *_iommu(view, over_pcie), *_acs(view, over_pcie)]
    if found:
        first, *others = sorted(found, key=lambda finding: not finding.confident)
        first.evidence += [item for other in others for item in other.evidence if item not in first.evidence]
        variable, value = workaround(view)
        if view.setting(variable) == value or view.setting("NCCL_P2P_DISABLE") == "1":
            text = "NCCL is already told to avoid these copies. DataParallel and tensor.to() still make them."
            first.evidence.append(Evidence("environment", text))
        else:
            text = (
                "Without a reboot, send NCCL's traffic through host memory, which is slower. This does not "
                "cover DataParallel or tensor.to() between GPUs, whose copies may be silently wrong."
            )
            first.fixes.append(Fix(text, env={variable: value}))
        first.fixes += [PROBE, *(fix for other in others for fix in other.fixes)]
        first.details = {"variable": variable, "value": value, "copies": "unknown"}
        yield first
    bridges = {bridge for link in over_pcie for bridge in link.bridges}
    if not view.hardware.virtual and any(view.hardware.acs.get(bridge) is None for bridge in bridges):
        yield Unavailable("acs", "the bridges' settings could not be read; run as root to check them")


def _ends(links: list[Link]) -> list[Gpu]:
    return [gpu for link in links for gpu in (link.first, link.second)]


def _uses_p2p(link: Link) -> bool:
    """The driver's claim, or else what such cards are known to do."""
    if link.p2p is not None:
        return link.p2p
    kinds = {cards.capability(link.first), cards.capability(link.second)} - {None}
    return len(kinds) <= 1 and not cards.lacks_p2p(link.first) and not cards.lacks_p2p(link.second)


def _finding(confidence: Confidence, summary: str, evidence: list[Evidence], fixes: list[Fix]) -> Finding:
    return Finding(cause="p2p-broken", confidence=confidence, summary=summary, evidence=evidence, fixes=fixes)


def _iommu(view: MachineView, links: list[Link]) -> list[Finding]:
    devices = {gpu.address[:-2] for gpu in view.visible}
    faults = [e for e in events(view.machine.kernel_log) if e.kind == "iommu" and e.device in devices]
    logged = [Evidence("kernel log", event.line.text) for event in faults[-2:]]
    translated = [link for link in links if "translating" in map(view.iommu, (link.first, link.second))]
    if view.hardware.virtual or not translated:
        if not faults or len(view.visible) < 2:
            return []
        summary = "The IOMMU has blocked a GPU's transfers, so copies between GPUs may hang or be corrupted."
        fixes = [] if view.hardware.virtual else iommu_fixes(view)
        return [_finding("likely" if links else "possible", summary, logged, fixes)]
    exposed = [link for link in translated if _uses_p2p(link)]
    gpus = _ends(exposed or translated)
    kind = next(gpu.iommu for gpu in gpus if view.iommu(gpu) == "translating")
    option = "iommu.passthrough=1" if view.is_arm else "iommu=pt"
    mode = f"no {option} on the kernel's command line" if kind == "untyped" else f"group type {kind}"
    cpu = f" ({view.hardware.cpu})" if view.hardware.cpu else ""
    place = "This is bare metal" if view.hardware.virtual is False else "If this is bare metal"
    evidence = [
        Evidence("sysfs", f"The IOMMU translates addresses for {view.label(gpus)} ({mode})."),
        Evidence(
            "sysfs", f"{place}{cpu}, where NVIDIA does not support PCIe peer-to-peer with the IOMMU on."
        ),
        *logged,
    ]
    if not exposed:
        evidence.append(Evidence("sysfs", "A stock driver makes no direct copies between these models."))
    sure = bool(faults) or (bool(exposed) and view.hardware.virtual is False)
    summary = (
        f"The IOMMU is on, so direct copies between {view.label(gpus)} risk hanging or being silently "
        "corrupted."
    )
    if not sure and not exposed:
        summary = f"The IOMMU is on, a risk only if the driver copies directly between {view.label(gpus)}."
    return [_finding("likely" if sure else "possible", summary, evidence, iommu_fixes(view))]


def _acs(view: MachineView, links: list[Link]) -> list[Finding]:
    if view.hardware.virtual:
        return []
    # The kernel turns ACS on in root ports along with the IOMMU; that traffic passes the CPU anyway.
    links = [
        link
        for link in links
        if _uses_p2p(link) and view.redirecting(link) and (link.shared > 1 or view.iommu(link.first) == "off")
    ]
    if not links:
        return []
    bridges = sorted({bridge for link in links for bridge in view.redirecting(link)})
    # In passthrough mode the detour is slow, but usually arrives.
    sure = any(link.shared > 1 and view.iommu(link.first) != "passthrough" for link in links)
    summary = (
        f"ACS sends traffic between {view.label(_ends(links))} round through the CPU, which slows it and "
        "risks hanging it."
    )
    fix = Fix(
        "Turn ACS off in the BIOS, or until the next reboot with this command for each bridge. Devices under "
        "them can then reach each other unchecked, so do not where they are passed to virtual machines.",
        ["sudo", "setpci", "-s", bridges[0], "ECAP_ACS+0x6.w=0000"],
    )
    evidence = Evidence("sysfs", f"ACS redirection is on in {', '.join(bridges)}.")
    return [
        _finding(
            "likely" if sure and view.hardware.virtual is False else "possible", summary, [evidence], [fix]
        )
    ]


def _drivers(view: MachineView, links: list[Link]) -> list[Finding]:
    links = [link for link in links if cards.is_geforce(link.first) and cards.is_geforce(link.second)]
    for bad in BAD_DRIVERS:
        hit = [k for k in links if cards.capability(k.first) == cards.capability(k.second) == bad.capability]
        if hit and bad.since <= numbers(view.driver) < bad.fixed:
            summary = (
                f"Driver {view.driver} offers direct copies between {view.label(_ends(hit))} that risk "
                "hanging or being silently corrupted."
            )
            text = f"Drivers of this series are reported to do so on the {cards.model(hit[0].first)}"
            fix = Fix(
                "Install a current driver and reboot. It makes no direct copies between these cards, so they "
                "pass through host memory, which is slower but correct."
            )
            return [_finding(bad.confidence, summary, [Evidence("driver", f"{text} ({bad.source}).")], [fix])]
    odd = [link for link in links if link.p2p and cards.lacks_p2p(link.first)]
    if not odd:
        return []
    summary = f"The driver offers direct copies between {view.label(_ends(odd))}, which may not work."
    text = f"Stock drivers offer none on the {cards.model(odd[0].first)}; patched or faulty ones do."
    return [_finding("possible", summary, [Evidence("nvml", text)], [])]


def link_width(view: MachineView) -> Remarks:
    narrow = [gpu for gpu in view.visible if gpu.width and gpu.width < max(gpu.max_width or 0, 16)]
    if not narrow or not any(not link.nvlink for link in view.links):
        return
    widths = ", ".join(f"x{width}" for width in sorted({gpu.width or 0 for gpu in narrow}))
    idle = any((gpu.width or 0) < (gpu.max_width or 0) for gpu in narrow)
    yield (
        f"The PCIe link of {view.label(narrow)} is {widths} wide. A narrow link makes copies slower; it does "
        "not make them hang."
        + (" Idle GPUs narrow their links to save power, so look again under load." if idle else "")
    )

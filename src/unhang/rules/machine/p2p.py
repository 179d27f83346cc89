"""Whether direct copies between GPUs are at risk: the IOMMU, ACS and the driver."""

from unhang.facts.machine import cards
from unhang.facts.machine.kernel import events
from unhang.facts.machine.known import BAD_DRIVERS, numbers
from unhang.facts.machine.view import Link, MachineView
from unhang.model.gpu import Gpu
from unhang.model.report import Evidence, Fix, Unavailable
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.machine.check import Remarks, risk

PROBE = Fix(
    "Test the copies by value. Save your work first: where they are broken, the test can freeze the machine.",
    ["unhang", "doctor", "--probe"],
)


def workaround(view: MachineView) -> tuple[str, str]:
    """The least costly setting that keeps NCCL off PCIe peer-to-peer."""
    with_nvlink = any(link.nvlink for link in view.links)
    return ("NCCL_P2P_LEVEL", "NVL") if with_nvlink else ("NCCL_P2P_DISABLE", "1")


def _iommu_advice(view: MachineView) -> str:
    if view.is_arm:  # The other options exist only on x86.
        return (
            "Add iommu.passthrough=1 to the kernel's command line and reboot, unless the machine's maker "
            "advises against it. The host's memory is then no longer shielded from faulty or hostile devices."
        )
    off = "amd_iommu=off" if "AMD" in view.hardware.cpu_vendor + view.hardware.cpu else "intel_iommu=off"
    x2apic = ", and x2APIC, so CPU threads beyond 255 stay offline" if off.startswith("amd") else ""
    return (
        "Add iommu=pt to the kernel's command line and reboot. It costs no speed and virtual machines keep "
        "device passthrough, but the host's memory is no longer shielded from faulty or hostile devices. If "
        f"hangs remain, use {off} or turn the IOMMU off in the BIOS: that also loses passthrough{x2apic}."
    )


def peer_to_peer(view: MachineView) -> Remarks:
    if view.machine.system != "linux":
        return
    over_pcie = [link for link in view.links if not link.nvlink and link.p2p is not False]
    if found := [fault for check in (_drivers, _iommu, _acs) if (fault := check(view, over_pcie))]:
        first, *others = sorted(found, key=lambda fault: not fault.decides)
        first.evidence += [item for other in others for item in other.evidence if item not in first.evidence]
        variable, value = workaround(view)
        if view.setting(variable) == value or view.setting("NCCL_P2P_DISABLE") == "1":
            text = "NCCL is already told to avoid these copies. DataParallel and tensor.to() still make them."
            first.because("environment", text)
        else:
            text = (
                "Without a reboot, send NCCL's traffic through host memory, which is slower. This does not "
                "cover DataParallel or tensor.to() between GPUs, whose copies may be silently wrong."
            )
            first.advise(text, **{variable: value})
        first.fixes += [PROBE, *(fix for other in others for fix in other.fixes)]
        yield first.noting(variable=variable, value=value, copies="unknown")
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


def _iommu(view: MachineView, links: list[Link]) -> Hypothesis | None:
    devices = {gpu.address[:-2] for gpu in view.visible}
    faults = [e for e in events(view.machine.kernel_log) if e.kind == "iommu" and e.device in devices]
    translated = [link for link in links if "translating" in map(view.iommu, (link.first, link.second))]
    if translated and not view.hardware.virtual:
        found = _translation(view, translated, has_blocked=bool(faults))
    elif faults and len(view.visible) > 1:
        summary = "The IOMMU has blocked a GPU's transfers, so copies between GPUs may hang or be corrupted."
        found = risk("p2p-broken", summary, sure=links)
    else:
        return None
    found.evidence += [Evidence("kernel log", event.line.text) for event in faults[-2:]]
    return found if view.hardware.virtual else found.advise(_iommu_advice(view))


def _translation(view: MachineView, links: list[Link], has_blocked: bool) -> Hypothesis:
    exposed = [link for link in links if _uses_p2p(link)]
    gpus, bare = _ends(exposed or links), view.hardware.virtual is False
    them = view.label(gpus)
    kind = next(gpu.iommu for gpu in gpus if view.iommu(gpu) == "translating")
    option = "iommu.passthrough=1" if view.is_arm else "iommu=pt"
    mode = f"no {option} on the kernel's command line" if kind == "untyped" else f"group type {kind}"
    cpu = f" ({view.hardware.cpu})" if view.hardware.cpu else ""
    place = "This is bare metal" if bare else "If this is bare metal"
    summary = f"The IOMMU is on, so direct copies between {them} risk hanging or being silently corrupted."
    if not has_blocked and not exposed:
        summary = f"The IOMMU is on, a risk only if the driver copies directly between {them}."
    found = risk("p2p-broken", summary, sure=has_blocked or (exposed and bare))
    found.because("sysfs", f"The IOMMU translates addresses for {them} ({mode}).")
    found.because(
        "sysfs", f"{place}{cpu}, where NVIDIA does not support PCIe peer-to-peer with the IOMMU on."
    )
    if not exposed:
        found.because("sysfs", "A stock driver makes no direct copies between these models.")
    return found


def _acs(view: MachineView, links: list[Link]) -> Hypothesis | None:
    links = [link for link in links if _uses_p2p(link) and view.redirecting(link)]
    # The kernel turns ACS on in root ports along with the IOMMU; that traffic passes the CPU anyway.
    links = [link for link in links if link.shared > 1 or view.iommu(link.first) == "off"]
    if view.hardware.virtual or not links:
        return None
    bridges = sorted({bridge for link in links for bridge in view.redirecting(link)})
    # In passthrough mode the detour is slow, but usually arrives.
    sure = any(link.shared > 1 and view.iommu(link.first) != "passthrough" for link in links)
    them = view.label(_ends(links))
    summary = f"ACS sends traffic between {them} round through the CPU, which slows it and risks hanging it."
    fix = (
        "Turn ACS off in the BIOS, or until the next reboot with this command for each bridge. Devices under "
        "them can then reach each other unchecked, so do not where they are passed to virtual machines."
    )
    found = risk("p2p-broken", summary, sure and view.hardware.virtual is False)
    found.because("sysfs", f"ACS redirection is on in {', '.join(bridges)}.")
    return found.advise(fix, "sudo", "setpci", "-s", bridges[0], "ECAP_ACS+0x6.w=0000")


def _drivers(view: MachineView, links: list[Link]) -> Hypothesis | None:
    links = [link for link in links if cards.is_geforce(link.first) and cards.is_geforce(link.second)]
    for bad in BAD_DRIVERS:
        hit = [k for k in links if cards.capability(k.first) == cards.capability(k.second) == bad.capability]
        if hit and bad.since <= numbers(view.driver) < bad.fixed:
            offer = f"Driver {view.driver} offers direct copies between {view.label(_ends(hit))}"
            text = f"Drivers of this series are reported to do so on the {cards.model(hit[0].first)}"
            found = risk(
                "p2p-broken", f"{offer} that risk hanging or being silently corrupted.", bad.is_established
            )
            return found.because("driver", f"{text} ({bad.source}).").advise(
                "Install a current driver and reboot. It makes no direct copies between these cards, so they "
                "pass through host memory, which is slower but correct."
            )
    if not (odd := [link for link in links if link.p2p and cards.lacks_p2p(link.first)]):
        return None
    summary = f"The driver offers direct copies between {view.label(_ends(odd))}, which may not work."
    text = f"Stock drivers offer none on the {cards.model(odd[0].first)}; patched or faulty ones do."
    return risk("p2p-broken", summary, sure=False).because("nvml", text)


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

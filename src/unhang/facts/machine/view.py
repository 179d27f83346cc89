"""One machine with its sources joined: NVML with sysfs, and the environment with nccl.conf."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import msgspec

from unhang.facts.machine import cards
from unhang.facts.machine.visible import Selection, select
from unhang.model.gpu import Gpu
from unhang.model.machine import Hardware, Host, Machine, Python

ACS_REDIRECTS = 0x04 | 0x08  # ReqRedir and CmpltRedir.
FABRIC_COMPLETED = 3  # NVML's state once a GPU has tried to join. Its status says whether it did.
_OTHER_OWNERS = ("vfio-pci", "pci-stub", "pciback", "nouveau")


def numbers(version: str) -> tuple[int, ...]:
    """(2, 7, 1) from "2.7.1+cu128"; empty if it starts with no number."""
    match = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


@dataclass
class Link:
    first: Gpu
    second: Gpu
    nvlink: bool
    p2p: bool | None  # The driver's claim.

    @property
    def shared(self) -> int:
        """How much of the path from the CPU they have in common: 1 for only the root complex."""
        steps = zip(self.first.path, self.second.path, strict=False)
        same = [mine == theirs for mine, theirs in steps]
        return same.index(False) if False in same else len(same)

    @property
    def bridges(self) -> list[str]:
        """Those that a copy between the two crosses."""
        start = max(self.shared, 1)
        return self.first.path[start:] + self.second.path[start:] or self.first.path[1:][-1:]

    @property
    def kind(self) -> str:
        if self.nvlink:
            return "NVLink"
        if not self.first.path or not self.second.path:
            return "PCIe"
        return ("between CPU roots", "host bridge", "switch")[min(self.shared, 2)]


class MachineView:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.hardware = machine.hardware or Hardware()
        self.resources = machine.resources or Host()
        self.python = machine.python or Python(executable="")
        self.nvml = machine.nvml
        self.driver = self.hardware.driver or (self.nvml.driver if self.nvml else "")

    @cached_property
    def gpus(self) -> list[Gpu]:
        """Those that CUDA could use. In a container sysfs shows all the host's, so NVML's list decides."""
        on_bus = {gpu.address: gpu for gpu in self.hardware.gpus if gpu.bound_to not in _OTHER_OWNERS}
        nvml = self.nvml
        if nvml is None or nvml.count is None:
            return list(on_bus.values())
        by_uuid = {gpu.uuid: gpu for gpu in on_bus.values() if gpu.uuid}
        joined = [_join(gpu, on_bus.get(gpu.address) or by_uuid.get(gpu.uuid)) for gpu in nvml.gpus]
        if len(joined) < nvml.count or (nvml.stuck_in and not all(gpu.address for gpu in joined)):
            known = {gpu.address: gpu for gpu in joined if gpu.address}
            return list({**on_bus, **known}.values()) or joined
        return joined

    @cached_property
    def selection(self) -> Selection:
        return select(self.gpus, self.machine.env)

    @property
    def visible(self) -> list[Gpu]:
        return self.selection.gpus

    def number(self, gpu: Gpu) -> int:
        """As nvidia-smi numbers it."""
        return next(index for index, other in enumerate(self.gpus) if other is gpu)

    def label(self, gpus: list[Gpu]) -> str:
        found = sorted({self.number(gpu) for gpu in gpus})
        return f"GPU{'s' if len(found) > 1 else ''} {', '.join(map(str, found))}"

    def models(self, gpus: list[Gpu]) -> str:
        return ", ".join(f"{count} x {name}" for name, count in Counter(map(cards.model, gpus)).items())

    def link(self, first: Gpu, second: Gpu) -> Link:
        pair = {first.index, second.index}
        claim = next((p for p in (self.nvml.peers if self.nvml else []) if {p.first, p.second} == pair), None)
        if any(cards.capability(gpu) in cards.NO_NVLINK for gpu in (first, second)):
            nvlink = False
        elif second.address and second.address in first.nvlinks:
            nvlink = True
        elif claim and claim.nvlink is not None:
            nvlink = claim.nvlink
        else:
            nvlink = bool(self.hardware.nvswitches) or (cards.is_module(first) and cards.is_module(second))
        return Link(first, second, nvlink, claim.p2p if claim else None)

    @cached_property
    def links(self) -> list[Link]:
        """Between the GPUs that the job can see."""
        return [self.link(first, second) for first, second in combinations(self.visible, 2)]

    def iommu(self, gpu: Gpu) -> str:
        """ "translating", "passthrough" or "off"."""
        if gpu.iommu != "untyped":
            return "translating" if gpu.iommu.startswith("DMA") else "passthrough" if gpu.iommu else "off"
        # Only a kernel that does not give the type leaves it to the command line. The last word wins.
        for option in reversed(self.hardware.cmdline):
            name, _, value = option.partition("=")
            values = value.lower().split(",")
            if name == "iommu.passthrough":
                return "passthrough" if values[0] in ("1", "on", "y") else "translating"
            if name == "iommu" and {"pt", "nopt"} & set(values):
                return "passthrough" if "pt" in values else "translating"
            if name.endswith("iommu") and {"off", "soft"} & set(values):
                return "off"
        return "translating"

    def redirecting(self, link: Link) -> list[str]:
        return [bridge for bridge in link.bridges if (self.hardware.acs.get(bridge) or 0) & ACS_REDIRECTS]

    @cached_property
    def settings(self) -> dict[str, tuple[str, str]]:
        """Each variable's value and where it was set. The environment beats the files."""
        found: dict[str, tuple[str, str]] = {}
        for source, values in (("the environment", self.machine.env), *self.machine.nccl_conf.items()):
            for name, value in values.items():
                found.setdefault(name, (value, source))
        return found

    def setting(self, name: str) -> str | None:
        return self.settings[name][0] if name in self.settings else None

    @property
    def is_arm(self) -> bool:
        return self.hardware.cpu_vendor == "Arm"

    @property
    def failed_to_join_fabric(self) -> list[Gpu]:
        return [gpu for gpu in self.visible if gpu.fabric_state == FABRIC_COMPLETED and gpu.fabric_status]

    @property
    def in_fabric(self) -> bool:
        return any(gpu.fabric_state == FABRIC_COMPLETED and not gpu.fabric_status for gpu in self.visible)

    @property
    def several_nodes(self) -> bool:
        counts = (self.setting(name) or "" for name in ("SLURM_NNODES", "GROUP_WORLD_SIZE"))
        return any(numbers(count) > (1,) for count in counts)


def _join(asked: Gpu, on_bus: Gpu | None) -> Gpu:
    if on_bus is None:
        return asked
    known = {
        name: value for name, value in msgspec.structs.asdict(asked).items() if value not in (None, "", [])
    }
    return msgspec.structs.replace(on_bus, **known)

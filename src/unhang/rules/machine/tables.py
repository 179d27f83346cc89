"""The machine's versions and GPUs, for the reader."""

from unhang.facts.machine import cards
from unhang.facts.machine.view import MachineView
from unhang.model.gpu import Gpu
from unhang.model.report import Table
from unhang.rules.machine.check import size
from unhang.rules.machine.host import chosen_interface

_SHORT = {"NVLink": "NVL", "switch": "SW", "host bridge": "HB", "between CPU roots": "SYS", "PCIe": "PCIe"}


def environment(view: MachineView) -> dict[str, str]:
    python, hardware = view.python, view.hardware
    values = {
        "host": view.machine.host,
        "system": f"{view.machine.system} {hardware.kernel}".strip(),
        "sysroot": view.machine.sysroot,
        "machine": {True: "virtual", False: "bare metal", None: ""}[hardware.virtual],
        "cpu": hardware.cpu,
        "gpus": view.models(view.gpus) or ("none" if view.machine.hardware else ""),
        "driver": view.driver,
        "iommu": ", ".join(sorted({view.iommu(gpu) for gpu in view.gpus if gpu.path or gpu.iommu})),
        "python": f"{python.version} ({python.executable})" if python.version else "",
        "torch": python.torch,
        "cuda": python.cuda,
        "nccl": python.nccl.build if python.nccl else "",
        "nccl interface": chosen_interface(view) if view.gpus else "",
        "/dev/shm": size(view.resources.shm_total) if view.resources.shm_total else "",
    }
    return {name: value for name, value in values.items() if value}


def gpu_table(view: MachineView) -> Table:
    def row(gpu: Gpu) -> list[str]:
        sm = cards.capability(gpu)
        used = f"{size(gpu.memory_used)} of " if gpu.memory_used else ""
        return [
            str(view.number(gpu)),
            cards.model(gpu),
            gpu.address,
            f"sm_{sm}" if sm else "",
            f"x{gpu.width}" + (f" of x{gpu.max_width}" if gpu.max_width else "") if gpu.width else "",
            view.iommu(gpu) if gpu.path or gpu.iommu else "",
            used + size(gpu.memory_total) if gpu.memory_total else "",
            "" if gpu.load is None else f"{gpu.load}%",
        ]

    columns = ["GPU", "Model", "Address", "Arch", "PCIe", "IOMMU", "Memory", "Load"]
    rows = [row(gpu) for gpu in view.gpus]
    kept = [index for index in range(len(columns)) if any(cells[index] for cells in rows)]
    return Table("gpus", "GPUs", [columns[i] for i in kept], [[cells[i] for i in kept] for cells in rows])


def topology_table(view: MachineView) -> Table:
    kinds = {}

    def cell(first: Gpu, second: Gpu) -> str:
        if first is second:
            return "-"
        link = view.link(first, second)
        kinds[_SHORT[link.kind]] = link.kind
        if link.p2p is False:
            kinds["*"] = "no direct copies"
        return _SHORT[link.kind] + ("*" if link.p2p is False else "")

    rows = [[str(view.number(a)), *(cell(a, b) for b in view.gpus)] for a in view.gpus]
    legend = ", ".join(f"{short}: {kind}" for short, kind in kinds.items() if short != kind)
    title = f"Paths ({legend})" if legend else "Paths"
    return Table("topology", title, ["GPU", *(row[0] for row in rows)], rows)

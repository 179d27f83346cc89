"""Builds sysfs trees and site-packages like those of real machines. All of it is synthetic."""

import os
import struct
import subprocess
import venv
from pathlib import Path

GTX_1080_TI = ("NVIDIA GeForce GTX 1080 Ti", 0x1B06)
RTX_4090 = ("NVIDIA GeForce RTX 4090", 0x2684)
RTX_5090 = ("NVIDIA GeForce RTX 5090", 0x2B85)
A6000 = ("NVIDIA RTX A6000", 0x2230)
A100_SXM = ("NVIDIA A100-SXM4-80GB", 0x20B2)
RYZEN = "AMD Ryzen 7 1800X Eight-Core Processor"
THREADRIPPER = "AMD Ryzen Threadripper 1950X 16-Core Processor"
ARM = {"proc/cpuinfo": "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f\n"}


def write(path: Path, content: str | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def bridge_config(acs: int | None) -> bytes:
    """None gives the 64 bytes that a user may read. Otherwise ACS follows AER in the extended list."""
    if acs is None:
        return bytes(64)
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x0001 | 1 << 16 | 0x148 << 20)
    struct.pack_into("<IHH", config, 0x148, 0x000D | 1 << 16, 0x5F, acs)
    return bytes(config)


def sysroot(
    root: Path,
    gpus=(GTX_1080_TI, GTX_1080_TI),
    *,
    iommu="DMA-FQ",
    cpu=RYZEN,
    virtual=False,
    driver="570.86.15",
    cmdline="ro quiet",
    switch=False,
    acs=0,
    width=16,
    files=None,
) -> Path:
    """`iommu` is the groups' type, "" for groups with no type, or None for no groups."""
    vendor = "AuthenticAMD" if "AMD" in cpu else "GenuineIntel"
    flags = "fpu sse2 hypervisor avx" if virtual else "fpu sse2 avx"
    write(root / "proc/cpuinfo", f"vendor_id\t: {vendor}\nmodel name\t: {cpu}\nflags\t\t: {flags}\n")
    write(root / "proc/cmdline", cmdline + "\n")
    write(root / "proc/uptime", "500000.00 100.00\n")
    write(root / "proc/sys/kernel/hostname", "rig\n")
    version = (
        f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Thu Jan 23 2025\nGCC version: 12.3.0\n"
    )
    write(root / "proc/driver/nvidia/version", version)
    for index, (name, device_id) in enumerate(gpus):
        address = f"0000:{0x0A + index:02x}:00.0"
        above = ["0000:00:03.1", "0000:01:00.0", f"0000:02:{8 + index:02x}.0"]
        folder = root / "sys/devices/pci0000:00"
        for bridge in above if switch else [f"0000:00:03.{index + 1}"]:
            folder /= bridge
            _device(root, folder, vendor=0x1022, kind=0x060400, config=bridge_config(acs))
        _device(root, folder / f"{address[:-1]}1", vendor=0x10DE, kind=0x040300)  # Its audio function.
        folder /= address
        _device(root, folder, vendor=0x10DE, kind=0x030000, device=f"{device_id:#06x}\n")
        write(folder / "current_link_width", f"{width}\n")
        write(folder / "max_link_width", "16\n")
        link(folder / "driver", root / "sys/bus/pci/drivers/nvidia")
        if iommu is not None:
            group = root / f"sys/kernel/iommu_groups/{index}"
            link(group / "devices" / address, folder)
            link(folder / "iommu_group", group)
            if iommu:
                write(group / "type", iommu + "\n")
        information = f"Model: \t\t {name}\nGPU UUID: \t GPU-{index:08x}-aaaa\nBus Location: \t {address}\n"
        write(root / f"proc/driver/nvidia/gpus/{address}/information", information)
    for name, content in (files or {}).items():
        write(root / name, content)
    return root


def _device(root: Path, folder: Path, vendor: int, kind: int, **files) -> None:
    if folder.exists():
        return
    for name, content in {"vendor": f"{vendor:#06x}\n", "class": f"{kind:#08x}\n", **files}.items():
        write(folder / name, content)
    link(root / "sys/bus/pci/devices" / folder.name, folder)


def libnccl(path: Path, build: str) -> Path:
    return write(path, b"\x7fELF" + bytes(500) + f"NCCL version {build}\0".encode() + bytes(50))


def site_of(python: str) -> Path:
    return next(Path(python).parent.parent.glob("lib/python*/site-packages"))


def environment(
    folder: Path, torch="2.7.1+cu128", cuda="12.8", nccl="2.26.2+cuda12.2", pin="2.26.2", architectures=None
) -> str:
    """A real virtual environment with the files that describe torch. Importing that torch fails."""
    venv.create(folder, symlinks=True)
    python = str(folder / "bin/python")
    site = site_of(python)
    write(
        site / "torch/__init__.py", f"open({str(folder / 'imported')!r}, 'w')\nraise ImportError('a fake')\n"
    )
    write(site / "torch/version.py", f"__version__ = {torch!r}\ncuda: Optional[str] = {cuda!r}\nhip = None\n")
    requires = f'Requires-Dist: nvidia-nccl-cu12=={pin}; platform_system == "Linux"\n' if pin else ""
    write(site / f"torch-{torch}.dist-info/METADATA", f"Name: torch\nVersion: {torch}\n{requires}")
    if architectures:
        write(site / "torch/lib/libtorch_python.so", f"\0wasm_table\0{architectures}\0")
    if nccl:
        libnccl(site / "nvidia/nccl/lib/libnccl.so.2", nccl)
        write(
            site / f"nvidia_nccl_cu12-{nccl.partition('+')[0]}.dist-info/METADATA", "Name: nvidia-nccl-cu12\n"
        )
    return python


def compile_library(target: Path, source: Path, *flags: str) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", target, source, *flags], check=True)
    return target


def sure(report) -> list[str]:
    return [finding.cause for finding in report.findings if finding.confident]


def causes(report) -> list[tuple[str, str]]:
    return [(finding.cause, finding.confidence) for finding in report.findings]


def words(finding) -> str:
    return " ".join([finding.summary, *(item.text for item in [*finding.evidence, *finding.fixes])])

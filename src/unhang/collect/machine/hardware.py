"""The CPU, the kernel, the driver, and whether this is a virtual machine."""

import ctypes
import platform
import re
import sys

from unhang.collect.machine.pci import read_pci
from unhang.collect.machine.root import Root
from unhang.model.machine import Hardware

_HYPERVISORS = re.compile(
    r"(?i)qemu|kvm|vmware|virtualbox|innotek|\bxen\b|hvm domu|bochs|parallels|openstack|bhyve|firecracker"
    r"|virtual machine|cloud hypervisor|google compute engine|amazon ec2|alibaba cloud ecs"
)
_GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236}


def read_hardware(root: Root) -> Hardware:
    if root.live and sys.platform != "linux":
        return Hardware(kernel=platform.release())
    gpus, acs, switches = read_pci(root)
    cpuinfo = root.text("/proc/cpuinfo", 1 << 14)
    kernel = root.text("/proc/sys/kernel/osrelease") or _find(r"version (\S+)", root.text("/proc/version"))
    options = root.text("/proc/cmdline").split(" -- ")[0].split()
    return Hardware(
        kernel=kernel,
        cmdline=[option for option in options if re.match(r"(amd_|intel_)?iommu[=.]|pcie?[=_]", option)],
        cpu=_find(r"(?m)^model name\s*: *(.+)", cpuinfo),
        cpu_vendor=_find(r"(?m)^vendor_id\s*: *(.+)", cpuinfo)
        or ("Arm" if "CPU implementer" in cpuinfo else ""),
        virtual=_is_virtual(root, cpuinfo, kernel),
        driver=_find(r"NVRM version:.*?\s(\d{3,}\.\d+(?:\.\d+)?)\b", root.text("/proc/driver/nvidia/version"))
        or root.text("/sys/module/nvidia/version"),
        gpus=gpus,
        acs=acs,
        nvswitches=switches,
        fabric_manager=_fabric_manager_runs(root) if switches else None,
        numa_calls=_numa_calls_work() if root.live and gpus else None,
    )


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1].strip() if match else ""


def _is_virtual(root: Root, cpuinfo: str, kernel: str) -> bool | None:
    names = ("sys_vendor", "product_name")
    folders = ("/sys/class/dmi/id", "/sys/devices/virtual/dmi/id")
    maker = " ".join(root.text(f"{folder}/{name}") for folder in folders for name in names).strip()
    if "control_d" in root.text("/proc/xen/capabilities"):
        return False  # Xen's own host.
    if re.search(r"(?m)^flags\s*:.*\bhypervisor\b", cpuinfo) or root.text("/sys/hypervisor/type"):
        return True
    # Hosts that pass GPUs through often hide the flag, and Arm has none.
    if "microsoft" in kernel.lower() or (_HYPERVISORS.search(maker) and ".metal" not in maker):
        return True
    return False if cpuinfo or maker else None


def _fabric_manager_runs(root: Root) -> bool | None:
    names = {pid: root.text(f"/proc/{pid}/comm") for pid in root.list("/proc") if pid.isdigit()}
    if any(name.startswith("nv-fabricmanage") for name in names.values()):
        return True
    # Whoever sees the kernel's own threads is in no container, and is not blinded by hidepid.
    return False if names.get("2") == "kthreadd" else None


def _numa_calls_work() -> bool | None:
    """Docker refuses this call without SYS_NICE. With no arguments it changes nothing."""
    number = _GET_MEMPOLICY.get(platform.machine())
    if number is None:
        return None
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (number, 0, 0, 0, 0, 0))) == 0)

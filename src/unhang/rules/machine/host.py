"""Shared memory, limits, interfaces and settings."""

import difflib
import re

from unhang.facts.machine.known import COSTS
from unhang.facts.machine.view import MachineView
from unhang.model.interfaces import nccl_interface, nccl_matches
from unhang.model.machine import UNLIMITED
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.machine.check import Remarks, risk, size

DOCKER_SHM = 64 << 20
USELESS_SHM = 16 << 20  # Less than one batch of 32 images of 224 by 224.
SMALL_SHM = 512 << 20
# A limit, the values under which it is a likely and a possible cause, what it counts, and how to raise it.
LIMITS = (
    ("nofile", 128, 1024, "open files", "ulimit -n 65536"),
    ("nproc", 64, 1024, "processes and threads", "ulimit -u 16384"),
    ("pids", 64, 1024, "processes and threads in this cgroup", "--pids-limit=-1 in Docker, or TasksMax"),
)
LEAST_MEMLOCK = 1 << 30
_SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "NCCL_NVLS_ENABLE")
_OFTEN_TYPED = (*_SWITCHES, "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES")
_REAL_LOOKALIKES = ("NCCL_OOB_NET_IFNAME", "NCCL_MNNVL_ENABLE", "NCCL_PXN_DISABLE", "NCCL_RAS_ENABLE")
_LOCAL_ONLY = re.compile(r"br-|virbr|veth|cni|flannel|cali|lxc|lxd|vmnet|vboxnet|podman|usb|enx|idrac")


def shared_memory(view: MachineView) -> Remarks:
    total, free = view.resources.shm_total, view.resources.shm_free
    room = total if free is None else free
    if total is None or room is None or room >= SMALL_SHM:
        return
    sure = room < USELESS_SHM or (room <= DOCKER_SHM and len(view.visible) > 1)
    fix = (
        "Start the container with --shm-size=1g or more (on Kubernetes, an emptyDir with medium: Memory), or "
        "as root run mount -o remount,size=8g /dev/shm. It takes memory only as it fills."
    )
    if total >= SMALL_SHM:
        fix = "Delete what ended jobs left in /dev/shm. Deleting a running job's files there can break it."
    summary = f"/dev/shm has room for only {size(room)}, so DataLoader workers and NCCL risk running out."
    evidence = f"Its size is {size(total)}; NCCL's guide suggests 1 GiB."
    yield risk("shm-too-small", summary, sure).because("mounts", evidence).advise(fix)


def limits(view: MachineView) -> Remarks:
    def fault(name: str, summary: str, how: str, sure: bool) -> Hypothesis:
        low = risk("resource-limit", summary, sure).noting(limit=name)
        low.because("limits", f"The limit {name} is {found[name]}.")
        return low.advise(f"Raise it before the launch: {how}. A runaway job can then take that much more.")

    found = {name: value for name, value in view.resources.limits.items() if value != UNLIMITED}
    for name, hopeless, low, what, how in LIMITS:
        if found.get(name, low) < low:
            summary = f"Only {found[name]} {what} are allowed, which ranks and their workers may exceed."
            yield fault(name, summary, how, sure=found[name] < hopeless)
    uses_rdma = any(view.resources.infiniband.values()) and view.setting("NCCL_IB_DISABLE") != "1"
    if uses_rdma and found.get("memlock", LEAST_MEMLOCK) < LEAST_MEMLOCK:
        summary = f"Only {size(found['memlock'])} of memory can be locked, and InfiniBand may need more."
        yield fault("memlock", summary, "ulimit -l unlimited, or --ulimit memlock=-1 in Docker", sure=False)


def _usable(view: MachineView) -> list[str]:
    return [each.name for each in view.resources.interfaces if each.up and each.addresses != []]


def chosen_interface(view: MachineView) -> str:
    """The first that this machine's NCCL would try, or ""."""
    version = view.python.nccl.version if view.python.nccl else ""
    return nccl_interface(_usable(view), view.setting("NCCL_SOCKET_IFNAME") or "", version)


def interfaces(view: MachineView) -> Remarks:
    def fault(summary: str, variable: str, sure: bool) -> Hypothesis:
        fix = f"Set {variable} to the interface that links the nodes, or on one machine to lo, at no cost."
        found = risk("wrong-interface", summary, sure).noting(variable=variable).advise(fix)
        return found.because("interfaces", f"Those that are up are: {', '.join(names) or 'none'}.")

    if not view.resources.interfaces:
        return
    names, first = _usable(view), chosen_interface(view)
    nccl, gloo = view.setting("NCCL_SOCKET_IFNAME"), view.setting("GLOO_SOCKET_IFNAME")
    if nccl and not first:
        source = view.settings["NCCL_SOCKET_IFNAME"][1]
        summary = f"NCCL_SOCKET_IFNAME={nccl}, set in {source}, matches no interface, so NCCL cannot start."
        yield fault(summary, "NCCL_SOCKET_IFNAME", sure=True)
    elif view.several_nodes and first and (first == "lo" or (not nccl and _LOCAL_ONLY.match(first))):
        summary = f"NCCL would use the interface {first}, which other nodes may not reach."
        yield fault(summary, "NCCL_SOCKET_IFNAME", sure=False)
    own = view.resources.own_addresses
    if gloo and (missing := [name for name in gloo.split(",") if name and name not in names]):
        summary = f"GLOO_SOCKET_IFNAME names {missing[0]}, which is not up here, so Gloo cannot start."
        yield fault(summary, "GLOO_SOCKET_IFNAME", sure=True)
    elif not gloo and own and all(address.startswith("127.") or address == "::1" for address in own):
        summary = f"The host name {view.machine.host} stands for {own[0]}, which other nodes cannot reach."
        if view.several_nodes:
            yield fault(summary, "GLOO_SOCKET_IFNAME", sure=False)
        else:
            yield f"{summary} A job on several nodes needs GLOO_SOCKET_IFNAME."


def infiniband(view: MachineView) -> Remarks:
    adapters, wanted = view.resources.infiniband, view.setting("NCCL_IB_HCA")
    if view.setting("NCCL_IB_DISABLE") == "1" or not (wanted or (adapters and view.several_nodes)):
        return
    if not nccl_matches(wanted or "", [name for name, active in adapters.items() if active]):
        which = f"adapter that NCCL_IB_HCA={wanted} names" if wanted else "InfiniBand adapter"
        states = ", ".join(f"{name} ({'active' if active else 'down'})" for name, active in adapters.items())
        summary = f"No {which} is active, so NCCL would fall back to TCP, perhaps unlike other nodes."
        evidence = f"The adapters are: {states or 'none'}."
        yield risk("infiniband-fault", summary, sure=False).because("sysfs", evidence)


def settings(view: MachineView) -> Remarks:
    for name, (value, source) in view.settings.items():
        if cost := COSTS.get((name, value)):
            yield f"{name}={value}, set in {source}, {cost}."
        elif name in _SWITCHES and not re.match(r"\s*-?\d|$", value):
            yield f"{name}={value}, set in {source}, has no effect: NCCL takes only a number there."
        elif name not in _OFTEN_TYPED + _REAL_LOOKALIKES and (
            close := difflib.get_close_matches(name, _OFTEN_TYPED, n=1, cutoff=0.92)
        ):
            yield f"{name}, set in {source}, looks like a misspelling of {close[0]}."
        elif source != "the environment":
            yield f"{name}={value} is set in {source}."

"""Takes all the passive readings side by side, under one deadline."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

from unhang.collect.gpus import read_nvml
from unhang.collect.machine.hardware import read_hardware
from unhang.collect.machine.host import host_name, read_host, read_nccl_conf
from unhang.collect.machine.kernel_log import read_kernel_log
from unhang.collect.machine.leftovers import find_build_locks, find_strays, name_processes
from unhang.collect.machine.root import Root
from unhang.collect.redact import allowed_env, printable
from unhang.model.errors import InputError
from unhang.model.faults import unreadable
from unhang.model.gpu import Nvml
from unhang.model.machine import Machine, Python
from unhang.model.report import Unavailable

T = TypeVar("T")
DEADLINE_S = 7.0
NVML_TIMEOUT_S = 6.0


class _Reading(Generic[T]):
    """Runs in a thread that is left behind if a dead mount or driver blocks it."""

    def __init__(self, source: str, read: Callable[[], T]) -> None:
        self.source = source
        self.value: T | None = None
        self.error: Exception | None = None
        self.thread = threading.Thread(target=self._take, args=(read,), daemon=True)
        self.thread.start()

    def _take(self, read: Callable[[], T]) -> None:
        try:
            self.value = read()
        except Exception as error:
            self.error = error

    def result(self, deadline: float, machine: Machine) -> T | None:
        self.thread.join(max(deadline - time.monotonic(), 0))
        if self.thread.is_alive():
            machine.unavailable.append(Unavailable(self.source, f"no answer within {DEADLINE_S:g} s"))
        elif isinstance(self.error, InputError):
            raise self.error
        elif self.error:
            machine.unavailable.append(unreadable(self.source, self.error))
        return self.value


def survey(
    env: Mapping[str, str],
    find_python: Callable[[], Python | None],
    sysroot: str | None = None,
    ask_nvml: bool = True,
) -> Machine:
    """Raises only the InputError of `find_python`. What cannot be read is listed in the result."""
    deadline = time.monotonic() + DEADLINE_S
    root = Root(sysroot)
    machine = Machine(
        host=host_name(root),
        system=sys.platform if root.live else "linux",
        sysroot=printable(os.path.abspath(sysroot)) if sysroot else "",
        env=allowed_env(env),
    )
    folders = [env.get("HOME") or os.path.expanduser("~")]
    with suppress(OSError):  # The folder may have been deleted.
        folders.insert(0, os.getcwd())
    python = _Reading("python", find_python)
    nvml = _Reading("nvml", _read_nvml) if root.live and ask_nvml else None
    hardware = _Reading("sysfs", lambda: read_hardware(root))
    host = _Reading("limits and interfaces", lambda: read_host(root))
    conf = _Reading("nccl.conf", lambda: read_nccl_conf(root, env))
    strays = _Reading("working folder", lambda: find_strays(folders))
    locks = _Reading("build locks", lambda: find_build_locks(env))

    machine.python = python.result(deadline, machine)
    machine.hardware = hardware.result(deadline, machine)
    on_bus = bool(machine.hardware and machine.hardware.gpus)
    log = _Reading("kernel log", lambda: read_kernel_log(root)) if on_bus else None
    machine.resources = host.result(deadline, machine)
    machine.nccl_conf = conf.result(deadline, machine) or {}
    machine.strays = strays.result(deadline, machine) or []
    machine.build_locks = locks.result(deadline, machine) or []
    machine.nvml = nvml.result(deadline, machine) if nvml else None
    if log:
        lines = log.result(deadline, machine)
        machine.kernel_log = lines or []
        if lines is None and not log.thread.is_alive() and not log.error:
            remedy = "run as root to see" if root.live else "put it at var/log/kern.log in the sysroot to see"
            reason = f"not readable; {remedy} Xid errors and IOMMU faults"
            machine.unavailable.append(Unavailable("kernel log", reason))
    return machine


def _read_nvml() -> Nvml:
    nvml = read_nvml(NVML_TIMEOUT_S)
    name_processes(nvml)
    return nvml

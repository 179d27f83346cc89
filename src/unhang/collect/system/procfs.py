"""Threads and their system calls, from /proc."""

import os
import platform
import re
import stat
from contextlib import suppress

from unhang.collect.redact import printable, redact_text
from unhang.model.live import Syscall, Thread

# From the kernel's syscall_64.tbl and asm-generic/unistd.h, sorted by what a sleeper is waiting for.
_NUMBERS = {
    "x86_64": {
        "read": (0, 17, 19, 45, 47),
        "write": (1, 18, 20, 44, 46, 74, 75),
        "open": (2, 257, 437),
        "poll": (7, 23, 232, 270, 271, 281, 441),
        "sleep": (34, 35, 128, 130, 230),
        "connect": (42,),
        "accept": (43, 288),
        "wait": (61, 247),
        "flock": (72, 73),
        "futex": (202,),
        "yield": (24,),
    },
    "aarch64": {
        "read": (63, 65, 67, 207, 212),
        "write": (64, 66, 68, 82, 83, 206, 211),
        "open": (56, 437),
        "poll": (22, 72, 73, 441),
        "sleep": (101, 115, 133, 137),
        "connect": (203,),
        "accept": (202, 242),
        "wait": (95, 260),
        "flock": (25, 32),
        "futex": (98,),
        "yield": (124,),
    },
}
_SYSCALLS = {n: name for name, numbers in _NUMBERS.get(platform.machine(), {}).items() for n in numbers}
# Where ptrace is denied, so is the syscall file, but the kernel function still tells the kind.
_WCHANS = (
    (r"futex", "futex"),
    (r"nanosleep", "sleep"),
    (r"wait_for_partner|fifo_open", "open"),
    (r"pipe_read|n_tty_read|sk_wait_data|unix_stream_(read|data)", "read"),
    (r"pipe_write|sk_stream_wait_memory", "write"),
    (r"locks_|flock|fcntl_setlk", "flock"),
    (r"poll|do_select", "poll"),
    (r"^do_wait$|kernel_wait4", "wait"),
)
FUTEX_PRIVATE = 128
TICKS = os.sysconf("SC_CLK_TCK")


def read(path: str) -> str:
    """Empty where the process has gone or the file is not ours to read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode("utf-8", "replace")
    except OSError:
        return ""


def listing(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def stat_fields(folder: str) -> tuple[str, list[str]]:
    """The name, and the fields of proc_pid_stat(5) from the third on."""
    head, _, tail = read(f"{folder}/stat").rpartition(")")
    return head.partition("(")[2], tail.split()


def number(text: str, label: str) -> int:
    found = re.search(rf"^{label}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def thread(pid: int, tid: int) -> Thread | None:
    folder = f"/proc/{pid}/task/{tid}"
    name, fields = stat_fields(folder)
    if not fields:
        return None
    found = Thread(tid=tid, name=name, is_main=tid == pid, state=fields[0])
    schedule = read(f"{folder}/schedstat").split()
    if schedule and schedule[0] != "0":
        found.cpu_s, found.ready_s = int(schedule[0]) / 1e9, int(schedule[1]) / 1e9
    else:
        found.cpu_s = (int(fields[11]) + int(fields[12])) / TICKS
    status = read(f"{folder}/status")
    found.wakes = number(status, "voluntary_ctxt_switches") if "ctxt_switches" in status else None
    if found.state != "R":
        found.wchan = read(f"{folder}/wchan").strip("0")
        found.syscall = _syscall(pid, read(f"{folder}/syscall").split(), found.wchan)
    return found


def _syscall(pid: int, fields: list[str], wchan: str) -> Syscall | None:
    if len(fields) < 7 or not _SYSCALLS:
        return next((Syscall(name=name) for pattern, name in _WCHANS if re.search(pattern, wchan)), None)
    call = Syscall(name=syscall_name(int(fields[0])))
    arguments = [int(field, 16) for field in fields[1:7]]
    if call.name == "futex":
        call.untimed, call.shared = arguments[3] == 0, not arguments[1] & FUTEX_PRIVATE
    elif call.name in ("read", "write", "flock", "connect", "accept"):
        _name_descriptor(call, pid, arguments[0])
    elif call.name == "open":
        call.target = _path_argument(pid, arguments[0 if fields[0] == "2" else 1])
        call.target_kind = "fifo" if re.search("wait_for_partner|fifo_open|pipe_wait", wchan) else "file"
    elif call.name == "poll":
        _name_polled(call, pid, int(fields[0]), arguments)
    return call


def _name_polled(call: Syscall, pid: int, syscall: int, arguments: list[int]) -> None:
    is_select, is_poll = syscall in (23, 270, 72), syscall in (7, 271, 73)
    if is_select and arguments[0] == 0:  # How Python slept before 3.11.
        call.name = "sleep"
    elif is_select and arguments[0] == 1:  # Standard input alone, as readline waits for it.
        _name_descriptor(call, pid, 0)
    elif is_poll and arguments[1] == 1 and len(entry := _memory(pid, arguments[0], 4)) == 4:
        _name_descriptor(call, pid, int.from_bytes(entry, "little"))


def _name_descriptor(call: Syscall, pid: int, fd: int) -> None:
    target = link(f"/proc/{pid}/fd/{fd}")
    call.fd, call.target = fd, redact_text(target)
    if is_terminal(target):
        call.target_kind = "terminal"
    elif target.startswith("socket:"):
        call.target_kind = "socket"
    elif target.startswith(("/dev/", "anon_inode:")) and not target.startswith("/dev/shm/"):
        call.target_kind = "device"
    else:
        call.target_kind = "fifo" if target.startswith("pipe:") or _is_fifo(pid, fd) else "file"


def _is_fifo(pid: int, fd: int) -> bool:
    with suppress(OSError):
        return stat.S_ISFIFO(os.stat(f"/proc/{pid}/fd/{fd}").st_mode)
    return False


def syscall_name(number: int) -> str:
    return _SYSCALLS.get(number, "other")


def is_terminal(target: str) -> bool:
    return target.startswith(("/dev/pts/", "/dev/tty", "/dev/console"))


def _memory(pid: int, address: int, size: int) -> bytes:
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return b""


def _path_argument(pid: int, address: int) -> str:
    name = os.fsdecode(_memory(pid, address, 1024).partition(b"\0")[0])
    return printable(os.path.join(link(f"/proc/{pid}/cwd"), name)) if name else ""

"""What Linux adds: threads, system calls, sockets and the users of a file."""

import fcntl
import os
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress

import psutil

from unhang.collect.system import procfs, tcp
from unhang.collect.system.cgroup import oom_kills
from unhang.collect.system.portable import PYTHON, System
from unhang.collect.system.procfs import link, listing, number, read, stat_fields
from unhang.model.files import LOG_FILE
from unhang.model.live import Process, Socket

PF_FORKNOEXEC = 0x40
MOST_THREADS = 1024
# Anything else, FUSE included, may be shared with another machine.
LOCAL_FILESYSTEMS = frozenset(
    {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "ramfs", "overlay", "ntfs3"}
)


class Linux(System):
    def __init__(self) -> None:
        self._lists_children = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
        self._with_torch: set[tuple[int, float]] = set()

    def children(self, pid: int) -> list[int]:
        if not self._lists_children:
            return super().children(pid)
        tasks = f"/proc/{pid}/task"
        return [int(child) for tid in listing(tasks) for child in read(f"{tasks}/{tid}/children").split()]

    def cpu_s(self, pid: int) -> float | None:
        fields = stat_fields(f"/proc/{pid}")[1]
        return sum(map(int, fields[11:15])) / procfs.TICKS if fields and fields[0] != "Z" else None

    def is_new_python(self, pid: int) -> bool:
        # The flag first: a child is a copy of its parent's Python until it has run its own program.
        fields = stat_fields(f"/proc/{pid}")[1]
        return bool(fields) and not int(fields[6]) & PF_FORKNOEXEC and super().is_new_python(pid)

    def add_details(self, found: Process, source: psutil.Process, agent_tid: int | None) -> None:
        folder = f"/proc/{found.pid}"
        if not (fields := stat_fields(folder)[1]):
            return
        flags = int(fields[6])  # gVisor gives 0 for these and for the exit code, which Linux never does.
        found.forked = bool(flags & PF_FORKNOEXEC)
        found.major_faults = int(fields[9])
        if found.state == "Z" and len(fields) > 49:
            found.exit_code = os.waitstatus_to_exitcode(int(fields[49])) if flags else None
            return
        own, agent = read(f"{folder}/io"), read(f"{folder}/task/{agent_tid}/io") if agent_tid else ""
        found.io_bytes = sum(number(own, n) - number(agent, n) for n in ("rchar", "wchar"))
        found.disk_bytes = number(own, "read_bytes") - number(agent, "read_bytes")
        found.traced = number(read(f"{folder}/status"), "TracerPid") != 0
        _add_streams(found)
        found.is_python = bool(PYTHON.search(os.path.basename(link(f"{folder}/exe")) or found.name))
        found.has_torch = found.is_python and self._has_torch(found)
        tids = sorted(map(int, listing(f"{folder}/task")), key=lambda tid: tid != found.pid)[:MOST_THREADS]
        found.threads = [thread for tid in tids if (thread := procfs.thread(found.pid, tid))]

    def _has_torch(self, process: Process) -> bool:
        identity = (process.pid, process.created)
        if identity not in self._with_torch and "/torch/" in read(f"/proc/{process.pid}/maps"):
            if len(self._with_torch) > 4096:
                self._with_torch.clear()
            self._with_torch.add(identity)
        return identity in self._with_torch

    def sockets(self, pids: Iterable[int]) -> dict[int, list[Socket]]:
        moved = tcp.bytes_moved()
        tables: dict[str, dict[int, Socket]] = {}
        found = {}
        for pid in pids:
            inodes = [int(target[8:-1]) for _, target in _descriptors(pid) if target.startswith("socket:[")]
            if not inodes:
                continue
            if (namespace := link(f"/proc/{pid}/ns/net")) not in tables:
                tables[namespace] = tcp.table(pid)
            found[pid] = [tables[namespace][inode] for inode in inodes if inode in tables[namespace]]
            for each in found[pid]:
                each.moved = moved.get(each.inode, 0)
        return found

    def port(self, pid: int, port: int) -> tuple[list[Socket], int | None] | None:
        if not read(f"/proc/{pid}/net/tcp"):
            return None
        sockets = [each for each in tcp.table(pid).values() if each.local[1] == port]
        users = self.users(f"socket:[{each.inode}]" for each in sockets if each.state == "LISTEN")
        return sockets, min((user for found in users.values() for user, _ in found), default=None)

    def users(self, targets: Iterable[str]) -> dict[str, list[tuple[int, bool]]]:
        # Compared by name, because a stat on someone's dead NFS mount would never return.
        names = {os.path.realpath(target) if target.startswith("/") else target: target for target in targets}
        found: dict[str, list[tuple[int, bool]]] = {target: [] for target in names.values()}
        for pid in map(int, filter(str.isdigit, listing("/proc") if names else [])):
            for fd, target in _descriptors(pid):
                if target in names and pid != os.getpid():
                    held = re.search(r"^lock:\s+\d+: (?!->)", read(f"/proc/{pid}/fdinfo/{fd}"), re.MULTILINE)
                    found[names[target]].append((pid, bool(held)))
        return found

    def open_anywhere(self, path: str) -> bool | None:
        """A write lease is refused while anyone has the file open, in any container: see fcntl(2)."""
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError:
            return None
        try:
            # An open during the lease would send us SIGIO. SIGCHLD neither kills, nor is passed on.
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGCHLD)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except BlockingIOError:
            return True
        except OSError:
            return None
        finally:
            os.close(fd)
        return False

    def filesystem(self, path: str) -> tuple[str, bool]:
        path, kind, longest = os.path.realpath(path), "", -1
        for line in read("/proc/self/mounts").splitlines():
            _, mount, mount_kind = line.split()[:3]
            mount = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), mount)
            if len(mount) >= longest and f"{path}/".startswith(f"{mount.rstrip('/')}/"):
                kind, longest = mount_kind, len(mount)
        return kind, kind in LOCAL_FILESYSTEMS

    def build_locks(self, pid: int) -> list[str]:
        """torch's FileBaton keeps an empty file named lock open read-only, and takes no OS lock on it."""
        found = []
        for fd, target in _descriptors(pid):
            if target.endswith("/lock"):
                info = read(f"/proc/{pid}/fdinfo/{fd}")
                with suppress(OSError):
                    if not _is_for_writing(info) and "lock:" not in info:
                        found += [target] if os.stat(target).st_size == 0 else []
        return found

    def thread_id(self, pid: int, python_ident: int) -> int | None:
        """glibc keeps a thread's pthread_t at the top of its stack, just above its stack pointer."""
        gaps = {}
        for tid in listing(f"/proc/{pid}/task"):
            fields = read(f"/proc/{pid}/task/{tid}/syscall").split()
            if len(fields) > 2 and 0 < (gap := python_ident - int(fields[-2], 16)) < 1 << 20:
                gaps[gap] = int(tid)
        return gaps[min(gaps)] if gaps else None

    def oom_kills(self) -> int:
        return oom_kills()

    def agent_settings(self) -> dict[str, str]:
        scope = int(read("/proc/sys/kernel/yama/ptrace_scope") or 0)
        if scope == 1:
            return {"UNHANG_AGENT_TRACER": str(os.getpid())}
        return super().agent_settings() if scope else {}


def _add_streams(process: Process) -> None:
    targets = dict(_descriptors(process.pid))
    stdin, outputs = targets.get("0", ""), {targets.get(fd, "") for fd in "12"}
    process.stdin_is_terminal = procfs.is_terminal(stdin)
    process.stdin_pipe = stdin if stdin.startswith("pipe:") else ""
    process.output_pipes = sorted(target for target in outputs if target.startswith("pipe:"))
    ours = {link(f"/proc/self/fd/{fd}") for fd in "12"}  # Counted already, as the job's output.
    for fd in {
        target: fd for fd, target in targets.items() if LOG_FILE.search(target) and target not in ours
    }.values():
        info = read(f"/proc/{process.pid}/fdinfo/{fd}")
        process.logged_bytes += number(info, "pos") if _is_for_writing(info) else 0


def _is_for_writing(fdinfo: str) -> bool:
    flags = re.search(r"flags:\s+([0-7]+)", fdinfo)
    return flags is None or bool(int(flags[1], 8) & os.O_ACCMODE)


def _descriptors(pid: int) -> Iterator[tuple[str, str]]:
    for fd in listing(f"/proc/{pid}/fd"):
        yield fd, link(f"/proc/{pid}/fd/{fd}")

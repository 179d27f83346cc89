"""What psutil can tell on any system. Subclasses add what only their own system knows."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from unhang.collect.redact import allowed_env, printable, redact_argv
from unhang.model.live import Process, Socket, Thread

STATES = {"running": "R", "disk-sleep": "D", "stopped": "T", "tracing-stop": "t", "zombie": "Z"}
PYTHON = re.compile(r"python|pypy", re.IGNORECASE)
GONE = (psutil.Error, OSError)


class System:
    name: str = sys.platform

    def children(self, pid: int) -> list[int]:
        try:
            return [child.pid for child in psutil.Process(pid).children()]
        except GONE:
            return []

    def descendants(self, roots: Iterable[int]) -> list[int]:
        """The roots and all below them, parents first."""
        found = list(dict.fromkeys(roots))
        seen = set(found)
        for pid in found:
            new = [child for child in self.children(pid) if child not in seen]
            seen.update(new)
            found += new
        return found

    def cpu_s(self, pid: int) -> float | None:
        """None for a process that has ended."""
        try:
            process = psutil.Process(pid)
            return None if process.status() == psutil.STATUS_ZOMBIE else sum(process.cpu_times()[:2])
        except GONE:
            return None

    def is_new_python(self, pid: int) -> bool:
        """An interpreter that has started afresh. A venv's Scripts/python.exe only starts the real one."""
        try:
            folder, name = os.path.split(psutil.Process(pid).exe())
        except GONE:
            return False
        return bool(PYTHON.search(name)) and os.path.basename(folder) != "Scripts"

    def process(self, pid: int, agent_tid: int | None = None) -> Process | None:
        try:
            source = psutil.Process(pid)
            times = source.cpu_times()
            found = Process(
                pid=pid,
                parent=source.ppid(),
                created=source.create_time(),
                state=STATES.get(source.status(), "S"),
                cpu_s=times.user + times.system,
                reaped_cpu_s=times.children_user + times.children_system,
            )
        except GONE:
            return None
        with suppress(*GONE):
            found.name = printable(source.name())
        with suppress(*GONE):
            found.argv = redact_argv(source.cmdline()[:64])
        with suppress(*GONE):
            found.env = allowed_env(source.environ())
        found.is_python = "python" in found.name.lower()
        self.add_details(found, source, agent_tid)
        return found

    def add_details(self, found: Process, source: psutil.Process, agent_tid: int | None) -> None:
        with suppress(*GONE, AttributeError):
            counters = source.io_counters()
            found.io_bytes = counters.read_bytes + counters.write_bytes
        with suppress(*GONE):
            found.threads = [Thread(tid=t.id, cpu_s=t.user_time + t.system_time) for t in source.threads()]
        found.stdin_is_terminal = os.isatty(0)

    def sockets(self, pids: Iterable[int]) -> dict[int, list[Socket]]:
        found: dict[int, list[Socket]] = {}
        for pid in pids:
            with suppress(*GONE):
                found[pid] = [as_socket(c) for c in psutil.Process(pid).net_connections("tcp")]
        return found

    def port(self, pid: int, port: int) -> tuple[list[Socket], int | None] | None:
        """The sockets on a local port as that process sees them, and the listener if it can be seen."""
        try:
            found = [c for c in psutil.net_connections("tcp") if c.laddr and c.laddr.port == port]
        except GONE:
            return None
        sockets = [as_socket(c) for c in found]
        return sockets, next((c.pid for c in found if c.status == psutil.CONN_LISTEN), None)

    def users(self, targets: Iterable[str]) -> dict[str, list[tuple[int, bool]]]:
        """For each path, pipe or socket: who has its other end or the file open, and whether locked."""
        return {}

    def open_anywhere(self, path: str) -> bool | None:
        """Whether any process on this machine has the file open; None if that cannot be known."""
        return None

    def filesystem(self, path: str) -> tuple[str, bool]:
        """The type of the filesystem, and whether only this machine can use it."""
        return "", False

    def build_locks(self, pid: int) -> list[str]:
        """The locks of extension builds that this process owns."""
        with suppress(*GONE):
            return [f.path for f in psutil.Process(pid).open_files() if os.path.basename(f.path) == "lock"]
        return []

    def thread_id(self, pid: int, python_ident: int) -> int | None:
        """The system's id for a thread that Python knows by another."""
        return None

    def oom_kills(self) -> int:
        return 0

    def agent_settings(self) -> dict[str, str]:
        """Variables that tell the agent how much can be seen from outside."""
        return {"UNHANG_AGENT_THREAD": "always"}


def as_socket(connection: Any) -> Socket:
    return Socket(
        inode=0, state=connection.status, local=_address(connection.laddr), remote=_address(connection.raddr)
    )


def _address(address: tuple[str, int] | tuple[()]) -> tuple[str, int]:
    return (address[0], address[1]) if address else ("", 0)

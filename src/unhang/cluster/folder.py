"""The store that every cluster has: a folder that its machines share."""

import marshal
import os
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from unhang.cluster import disk
from unhang.cluster.store import Store
from unhang.collect.bounded import start_helper
from unhang.collect.files import state_dir

T = TypeVar("T")


def open_store(given: str | None) -> Store:
    return GuardedFolder(shared_dir(given))


def shared_dir(given: str | None) -> Path:
    """Home folders are what the nodes of a cluster most often share."""
    name = given or os.environ.get("UNHANG_SHARED_DIR")
    return (Path(name) if name else state_dir() / "shared").absolute()


class Folder:
    """Any method can block for as long as the file server does."""

    def __init__(self, shared: Path) -> None:
        self.root = shared / f"unhang-{os.getuid() if hasattr(os, 'getuid') else 'user'}"
        self.location = str(shared)
        self._disk = disk.Disk(str(self.root))

    def write(self, name: str, value: object) -> None:
        self.call("write", name, zlib.compress(msgspec.json.encode(value), 1))

    def read(self, name: str, kind: type[T]) -> T | None:
        """None for a file that is absent or damaged."""
        packed, unpacker = self.call("read", name), zlib.decompressobj()
        try:
            data = unpacker.decompress(packed, disk.MOST_BYTES)
            return msgspec.json.decode(data, type=kind) if unpacker.eof else None
        except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    def names(self, folder: str = "") -> list[str]:
        return list(self.call("names", folder))

    def remove(self, name: str) -> None:
        self.call("remove", name)

    def prune(self, current: str) -> None:
        self.call("prune", current)

    def silent_s(self) -> float:
        return 0.0

    def close(self) -> None:
        pass

    def call(self, method: str, *arguments: str | bytes) -> Any:
        return getattr(self._disk, method)(*arguments)


class GuardedFolder(Folder):
    """Works through a child, so that a caller blocks only on a pipe and can always exit."""

    def __init__(self, shared: Path) -> None:
        super().__init__(shared)
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._answered_at = time.monotonic()

    def call(self, method: str, *arguments: str | bytes) -> Any:
        with self._lock:
            child = self._child = self._child or self._start()
            assert child.stdin and child.stdout
            try:
                child.stdin.write(marshal.dumps((method, arguments)))
                child.stdin.flush()
                problem, result = marshal.load(child.stdout)
            except (OSError, EOFError, ValueError):
                self._child = None
                _end(child)
                raise OSError("the process that reads it was killed") from None
        self._answered_at = time.monotonic()
        if problem:
            raise OSError(problem)
        return result

    def silent_s(self) -> float:
        return time.monotonic() - self._answered_at

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        argv = [sys.executable, "-I", "-S", disk.__file__, str(self.root)]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        return start_helper(argv, stdin=pipe, stdout=pipe, stderr=nowhere, cwd=os.sep, start_new_session=True)


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    for stream in (child.stdin, child.stdout):
        with suppress(OSError):
            if stream:
                stream.close()

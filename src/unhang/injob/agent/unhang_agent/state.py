"""What the agent knows about this process, and how it tells the supervisor."""

from __future__ import annotations

import sys

from . import bound
from .bound import os, time

globals()["__builtins__"] = bound.BUILTINS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

FOLDER = bound.getenv("UNHANG_AGENT_DIR", "")
NOTES = bound.getenv("UNHANG_REPAIR_NOTES", "")
MOST_PROBLEMS = 5
# The supervisor applies its own, stricter list before it saves anything.
ENV_PREFIXES = (
    *("RANK", "LOCAL_", "GROUP_", "NODE_RANK", "WORLD_SIZE", "MASTER_", "USE_LIBUV"),
    *("NCCL_", "GLOO_", "CUDA_", "TORCH", "PYTORCH_", "TRITON_CACHE_DIR"),
)

facts: dict[str, Any] = {}
# Functions whose results join each message, by field.
readers: dict[str, Callable[[], Any]] = {}


def reset() -> None:
    """Begin again as a new process, at start-up or after a fork."""
    facts.clear()
    facts.update(pid=os.getpid(), parent=os.getppid(), started=time.time())
    facts["python"] = ".".join(map(str, sys.version_info[:3]))


def quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it. A fault in the agent is noted for the report and never reaches the job."""
    try:
        return function(*arguments)
    except Exception as error:
        problems = facts.setdefault("problems", [])
        problem = f"{getattr(function, '__name__', '')}: {type(error).__name__}: {str(error)[:200]}"
        if problem not in problems and len(problems) < MOST_PROBLEMS:
            problems.append(problem)
        return None


def message() -> dict[str, Any]:
    read = {field: quietly(reader) for field, reader in list(readers.items())}
    read.update(read.pop("backends", None) or {})  # One reading of the recorders gives several fields.
    return {**facts, **{field: value for field, value in read.items() if value is not None}}


def environment() -> dict[str, str]:
    return {name: bound.getenv(name, "") for name in list(os.environ) if name.startswith(ENV_PREFIXES)}


def write(kind: str, content: dict[str, Any]) -> None:
    text = bound.json().dumps({**content, "written": time.time()}, ensure_ascii=False)
    write_file(kind, text.encode("utf-8", "replace"))


def write_file(kind: str, data: bytes) -> bool:
    return write_whole(f"{FOLDER}{os.sep}{os.getpid()}.{kind}", data)


def write_whole(path: str, data: bytes) -> bool:
    partial = f"{path}.{os.getpid()}.{time.monotonic_ns()}.tmp"
    try:
        with open(partial, "wb") as file:
            file.write(data)
        _replace(partial, path)
    except OSError:  # A full disk, or the supervisor has gone.
        if bound.exists(partial):
            os.unlink(partial)
        return False
    return True


def _replace(partial: str, path: str) -> None:
    """Windows refuses while the supervisor has the target open, which is never for long."""
    for _ in range(20 if os.name == "nt" else 0):
        try:
            return os.replace(partial, path)
        except PermissionError:
            time.sleep(0.01)
    return os.replace(partial, path)


def publish() -> None:
    quietly(lambda: write("status", message()))

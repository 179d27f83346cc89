"""Python's library as it was when the agent loaded.

A program may swap any of it, as tests do with `open`, `os.stat` and the clock. The agent must neither call
the stand-ins nor be misled by them, so each module that runs in its thread takes `os`, `time` and its
builtins from here.
"""

from __future__ import annotations

import builtins
import functools
import os as os
import sys
import time as time

TYPE_CHECKING = False  # Importing typing would slow the start of every process.
if TYPE_CHECKING:
    from typing import Any


class _Copy:
    def __init__(self, module: Any) -> None:
        vars(self).update(vars(module))


def copy(module: Any) -> Any:
    return _Copy(module)


BUILTINS = dict(vars(builtins))
globals()["__builtins__"] = BUILTINS
current_frames = sys._current_frames
current_exceptions = getattr(sys, "_current_exceptions", dict)
getenv = os.environ.get
if not TYPE_CHECKING:
    os, time = copy(os), copy(time)
    os.path = copy(os.path)


def exists(path: str) -> bool:
    """os.path's own would look `os.stat` up afresh."""
    return os.access(path, os.F_OK)


@functools.lru_cache(maxsize=None)
def json() -> Any:
    """Imported late, since most processes never need it."""
    return copy(__import__("json"))

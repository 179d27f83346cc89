"""Which frames are the user's own."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from unhang.model.live import Frame
from unhang.model.report import Location

Stack = Sequence[Frame | Location]  # Innermost first.
Place = TypeVar("Place", bound=Frame | Location)

_NATIVE = r"\.(c|cc|cpp|h|so[.\d]*)$|^(\?\?)?$"
_LIBRARY = re.compile(
    r"(site|dist)-packages/(?!unhang/injob/demos/)"
    r"|/lib(64)?/(python|pypy)\d[\d.]*t?/(?!site-packages/)"
    r"|^[a-z]:/(.*/)?Lib/(?!site-packages/)"
    r"|^<(frozen|built-?in|__array|decorator|eval_with|string>)"
    r"|/bin/[\w-]+$|/Scripts/[\w-]+\.exe/__main__\.py$"  # An installed command.
    r"|/unhang_agent/"
    # As py-spy shortens them.
    r"|^(multiprocessing|concurrent|asyncio|logging|tqdm|rich|http|urllib3|requests|filelock|transformers"
    r"|accelerate|deepspeed|(pytorch_)?lightning|PIL|torch|torchvision|numpy)/"
    r"|^(threading|runpy|queue|selectors|socket|ssl|subprocess|warnings|contextlib|pdb|bdb|cmd)\.py$"
    r"|/python3[.\d]{0,4}/(?!site-packages/)|/(mini|ana)conda\d?/(envs/[^/]+/)?lib/(?!python)"
    rf"|{_NATIVE}"
    # From a source checkout.
    r"|/(accelerate|torchmetrics|transformers)/src/(accelerate|torchmetrics|transformers)/"
    r"|/src/lightning/(fabric|pytorch)/"
    r"|(^|/)torch/(_\w+|amp|autograd|cuda|distributed|multiprocessing|nn|optim|utils)(/|\.py$)",
    re.IGNORECASE,
)
_POLLS = re.compile(r"\.(is_completed|query|done)\(\)")
_PLUMBING = re.compile(r"(^|/)torch/|/lib(64)?/python[\d.]*t?/(?!(site|dist)-packages/)|^<", re.IGNORECASE)


@lru_cache(maxsize=4096)
def is_user(file: str) -> bool:
    return not _LIBRARY.search(file.replace("\\", "/"))


def posix_path(frame: Frame | Location) -> str:
    return frame.file.replace("\\", "/")


def is_plumbing(file: str) -> bool:
    """Whether it is torch's or Python's own."""
    return bool(_PLUMBING.search(file.replace("\\", "/")))


def user_frame(stack: Sequence[Place]) -> Place | None:
    """The innermost frame in the user's own code."""
    return next((frame for frame in stack if is_user(frame.file)), None)


def polled_work(stack: Sequence[Frame]) -> str:
    """The test of the loop that a thread is in, if that only asks whether some work has ended."""
    caller = next((frame for frame in stack if not _POLLS.match(f".{frame.function}()")), None)
    return caller.loop if caller and _POLLS.search(caller.loop) else ""


def own_frame(stack: Sequence[Place]) -> Place | None:
    """The user's frame; failing that, one in a framework; failing that, any."""
    if found := user_frame(stack):
        return found
    script = (f for f in stack if f.file == "<string>" and not any("spawn_main" in g.function for g in stack))
    framework = (f for f in stack if not is_plumbing(f.file) and not re.search(_NATIVE, f.file))
    return next(script, None) or next(framework, stack[0] if stack else None)


def locate(stack: Stack) -> Location | None:
    frame = own_frame(stack)
    return Location(frame.file, frame.line, frame.function) if frame else None

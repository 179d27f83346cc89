"""The one way in which the agent replaces a function: so that it looks, and pickles, like the original."""

from __future__ import annotations

import functools
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_OF_FUNCTIONS = ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__")
_unsigned: list[Any] = []


def patch(owner: Any, name: str) -> Callable[[Any], Any]:
    """A decorator that puts its function in the place of `owner.name`."""

    def install(stand_in: Any) -> Any:
        functools.update_wrapper(stand_in, getattr(owner, name))
        setattr(owner, name, stand_in)
        _unsigned.append(stand_in)
        if "inspect" in sys.modules:
            sign(sys.modules["inspect"])
        return stand_in

    return install


def count_calls(owner: Any, name: str) -> Any:
    """With no cache, lru_cache is a call counter written in C.

    It adds no frame to a traceback, gives torch.compile nothing to trace, and keeps no argument alive.
    """
    function = getattr(owner, name)
    counter = functools.lru_cache(maxsize=0)(function)
    vars(counter).update((each, getattr(function, each)) for each in _OF_FUNCTIONS if hasattr(function, each))
    return patch(owner, name)(counter)


def sign(inspect: Any) -> None:
    """getfullargspec does not follow __wrapped__. Nobody can ask before `inspect` has been imported."""
    while _unsigned:
        stand_in = _unsigned.pop()
        with suppress(Exception):  # Some functions written in C have none.
            stand_in.__signature__ = inspect.signature(stand_in.__wrapped__)

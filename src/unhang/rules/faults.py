"""A rule that raises costs its own findings and nothing else."""

import traceback

from unhang.model.report import Unavailable

MOST_FRAMES = 3


def broken(rule: str, error: Exception) -> Unavailable:
    """With the innermost frames of its traceback, so that a pasted report is enough to find the fault."""
    frames = traceback.extract_tb(error.__traceback__)[: -MOST_FRAMES - 1 : -1]
    trail = ", from ".join(f"{frame.filename.rpartition('unhang')[2][1:]}:{frame.lineno}" for frame in frames)
    return Unavailable(
        f"rule {rule}", f"failed with {error!r} at {trail}; please report this, with the bundle"
    )


def has_broken(unavailable: list[Unavailable]) -> bool:
    return any(item.source.startswith("rule ") for item in unavailable)

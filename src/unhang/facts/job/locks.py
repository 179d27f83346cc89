"""What the evidence about a lock file amounts to."""

from unhang.model.live import Lock


def is_ownerless(lock: Lock) -> bool:
    """Proof needs a local filesystem, the kernel's word that nobody has it open, and no compiler left."""
    is_unused = lock.open_anywhere is False and not lock.opened_by and not lock.builders
    return lock.exists and lock.local and is_unused

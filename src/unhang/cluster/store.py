"""What the nodes of a job need of the place where they leave messages for each other."""

from typing import Protocol, TypeVar

T = TypeVar("T")


class Store(Protocol):
    """Small records under names like paths. Any method may block for ever, or raise OSError."""

    @property
    def location(self) -> str:
        """What to call it in a message."""

    def write(self, name: str, value: object) -> None:
        """Replace a record whole, so that nobody reads half of it."""

    def read(self, name: str, kind: type[T]) -> T | None:
        """None for a record that is absent or damaged."""

    def names(self, folder: str = "") -> list[str]:
        """What lies directly under a name."""

    def remove(self, name: str) -> None:
        """Remove a name and all below it."""

    def prune(self, current: str) -> None:
        """Drop what jobs left long before the current one began."""

    def silent_s(self) -> float:
        """Since it last answered. This never blocks."""

    def close(self) -> None:
        """Let go of it. This never blocks."""

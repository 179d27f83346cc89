"""Counts the bytes of connections as they close. A short request is over before anyone outside can see it."""

from __future__ import annotations

import sys

from . import state
from .patches import patch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# From linux/tcp.h: tcpi_bytes_acked and tcpi_bytes_received, of 8 bytes each.
IPPROTO_TCP, TCP_INFO, BYTES_AT = 6, 11, 120


def watch(socket: Any) -> None:
    close, native = socket.socket._real_close, sys.modules["_socket"].socket

    @patch(socket.socket, "_real_close")
    def _real_close(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            moved = _bytes_moved(native, self)
        except (OSError, TypeError):  # It is no TCP connection.
            moved = 0
        state.facts["closed_socket_bytes"] = state.facts.get("closed_socket_bytes", 0) + moved
        return close(self, *arguments, **options)


def _bytes_moved(native: Any, connection: Any) -> int:
    if sys.platform != "linux":
        return len(native.getpeername(connection)) and 1
    info = native.getsockopt(connection, IPPROTO_TCP, TCP_INFO, BYTES_AT + 16)
    sent, received = (int.from_bytes(info[at : at + 8], sys.byteorder) for at in (BYTES_AT, BYTES_AT + 8))
    return sent + received if received > 1 else 0  # A handshake or a refusal is no answer.

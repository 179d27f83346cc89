"""Text that a job left behind."""

from unhang.model.live import Record

# Stands on a line of its own where lines were left out.
GAP = "[unhang: lines left out]"


class Text(Record):
    """A log or a paste, decoded, redacted and cut down to what can matter."""

    name: str
    text: str

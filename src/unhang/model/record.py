"""The base of all saved evidence."""

from msgspec import Struct


class Record(Struct, kw_only=True, omit_defaults=True):
    """A new field needs a default, so that older bundles still open."""

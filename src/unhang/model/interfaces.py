"""NCCL's choice of a network interface, after its src/misc/socket.cc."""

import re

VIRBR_LAST_SINCE = (2, 28)


def nccl_matches(pattern: str, names: list[str]) -> list[str]:
    """NCCL's filters: prefixes with commas between, after ^ to exclude them or = to match whole names."""
    exclude, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    wanted = [part.partition(":")[0] for part in pattern.split(",") if part]
    return [
        name
        for name in names
        if (not wanted or any(name == part if exact else name.startswith(part) for part in wanted)) != exclude
    ]


def nccl_interface(names: list[str], setting: str, version: str = "") -> str:
    """The first of the names that NCCL would try, or "". An unknown version counts as a recent one."""
    release = tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:2])) or VIRBR_LAST_SINCE
    last = ["docker", "lo", "virbr"] if release >= VIRBR_LAST_SINCE else ["docker", "lo"]
    patterns = [setting] if setting else ["ib", f"^{','.join(last)}", *last]
    return next((name for pattern in patterns for name in nccl_matches(pattern, names)), "")

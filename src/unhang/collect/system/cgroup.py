"""What Linux's control groups count."""

import re

from unhang.collect.system.procfs import number, read


def oom_kills(root: str = "") -> int:
    """In our own group. Only where that is not counted is it the machine's, with other jobs' kills in it."""
    groups = read(f"{root}/proc/self/cgroup")
    if version_1 := re.search(r"(?m)^\d+:(?:\w+,)*memory(?:,\w+)*:(.*)", groups):
        # A container often has its own group mounted in the place of the whole tree.
        files = [f"memory{version_1[1]}/memory.oom_control", "memory/memory.oom_control"]
    else:
        files = [f"{groups.rpartition('0::')[2].strip()}/memory.events"]
    texts = (read(f"{root}/sys/fs/cgroup/{name}") for name in files)
    counted = next((text for text in texts if "oom_kill " in text), "")
    return number(counted or read(f"{root}/proc/vmstat"), "oom_kill")

"""The machine on which `make test-gpu` runs: one real GPU, or the rig with the whole of pytest on it."""

import os
import shutil
import sys
from pathlib import Path

import msgspec
import pytest

from tests.support.harness import UNHANG, torchrun
from tests.support.nccl_jobs import JOBS

ON_THE_RIG = "librig.so" in os.environ.get("LD_PRELOAD", "")
JOB_PYTHON = os.environ.get("JOB_PYTHON", sys.executable)
OUT = Path(os.environ.get("OUT", "gpu-results")).absolute()
OWN_JOBS = Path(__file__).with_name("jobs")
# Two ranks share the first GPU, and talk through sockets on loopback.
ONE_GPU = {
    "ONE_GPU": "" if ON_THE_RIG else "1",  # The rig knows one host only, so there each rank has its own.
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(JOBS)])),
}


class ThisMachine:
    """Gives command lines as `Rig` does."""

    python, unhang = JOB_PYTHON, UNHANG

    def command(self, argv):
        return argv

    def torchrun(self, script, ranks=2, *script_args):
        return [*torchrun(script, ranks, python=self.python), *map(str, script_args)]


def lacking_on_the_rig(what):
    return pytest.mark.skipif(ON_THE_RIG, reason=f"the rig has no {what}")


def save(name, seen):
    """Keeps a file, a folder or a value, to become a fixture."""
    target = OUT / name
    target.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(seen, Path):
        target.write_bytes(msgspec.json.format(msgspec.json.encode(seen)))
    elif seen.is_dir():
        shutil.copytree(seen, target, dirs_exist_ok=True)
    elif seen.exists():
        shutil.copyfile(seen, target)

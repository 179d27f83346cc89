"""Command lines for jobs on the rig, which tests/rig/README.md describes."""

import os
from dataclasses import dataclass
from pathlib import Path

from tests.support.harness import TOOLS, UNHANG, free_port, torchrun


@dataclass(frozen=True)
class Rig:
    home: Path

    @classmethod
    def installed(cls):
        return cls(Path(os.environ.get("UNHANG_RIG") or TOOLS / "rig").absolute())

    def is_built(self):
        return (self.home / "build/python").exists()  # The build writes it last.

    @property
    def python(self):
        """The Python with the CUDA build of torch. It finds GPUs only behind `command`."""
        return str((self.home / "build/bin").readlink() / "python")

    @property
    def unhang(self):
        """unhang where it sees the rig's NVML. A job that it starts is on the rig too."""
        return self.command(UNHANG)

    def command(self, argv):
        return [str(self.home / "run.sh"), "--", *map(str, argv)]

    def torchrun(self, script, ranks=2, *script_args):
        return [*torchrun(script, ranks, python=self.python), *map(str, script_args)]

    def forked(self, script, ranks=2, *script_args):
        """Ranks that start several times as fast as under torchrun."""
        launcher = Path(__file__).with_name("forked_ranks.py")
        return [self.python, *map(str, (launcher, ranks, free_port(), script, *script_args))]

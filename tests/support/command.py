"""Runs unhang as a user would."""

import os
import socket
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("train.py")


def environment(**more):
    return os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]} | more


def run(*argv, cwd=None, **env):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 240}
    return subprocess.run([*map(str, argv)], cwd=cwd, env=environment(**env), **options)


def unhang(*arguments, cwd=None, **env):
    return run(sys.executable, "-m", "unhang", *arguments, cwd=cwd, **env)


def hanging_job(ranks):
    """A command that really hangs, and the variables that keep it on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    argv = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", "train.py"]
    return argv, {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

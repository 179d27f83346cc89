"""Fetches a good NCCL into unhang's cache. The job's own environment is never touched."""

import importlib.util
import os
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from unhang.collect.bounded import run_helper
from unhang.collect.files import cache_dir
from unhang.collect.redact import redact_text
from unhang.repair.plan import Refusal

PACKAGE = "nvidia-nccl-cu12"
# The nearest release to torch 2.7's 2.26.2 that has sm_120 code and the fallback for hosts without NUMA.
VERSION = "2.26.5"
LIBRARY = Path("nvidia", "nccl", "lib", "libnccl.so.2")
TIMEOUT_S = 1800  # The wheel has 300 MB.
ABANDONED_S = 2 * TIMEOUT_S


def library_path() -> Path:
    return _folder() / LIBRARY


def command_by_hand() -> list[str]:
    return ["pip", "install", "--no-deps", "--target", str(_folder()), f"{PACKAGE}=={VERSION}"]


def fetch() -> None:
    """The folder appears whole or not at all, so an interrupted or a parallel fetch does no harm."""
    if library_path().is_file():
        return
    folder = _folder()
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for leftover in folder.parent.glob(".fetch-*"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > ABANDONED_S:
                shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=folder.parent, ignore_cleanup_errors=True) as work:
        target = Path(work, "target")
        _install(target, work)
        if not (target / LIBRARY).is_file():
            raise Refusal(f"the wheel of {PACKAGE} {VERSION} has no {LIBRARY.name}")
        with suppress(OSError):
            folder.rmdir()
        try:
            target.rename(folder)
        except OSError:
            if not library_path().is_file():  # Else another unhang was quicker.
                raise Refusal(f"{folder} is damaged; delete it and try again") from None


def _folder() -> Path:
    return cache_dir() / "nccl" / f"{PACKAGE}-{VERSION}"


def _install(target: Path, scratch: str) -> None:
    """Through the user's own installer, so that their index, proxy and certificates apply."""
    options = ["--no-deps", "--only-binary", ":all:", "--target", str(target), f"{PACKAGE}=={VERSION}"]
    pip = ["install", "--disable-pip-version-check", "--no-input", "--no-compile", "--retries", "1"]
    if importlib.util.find_spec("pip"):
        argv = [sys.executable, "-m", "pip", *pip, *options]
    elif program := shutil.which("pip") or shutil.which("pip3"):
        argv = [program, *pip, *options]
    elif program := shutil.which("uv"):
        argv = [program, "pip", "install", "--python", sys.executable, *options]
    else:
        raise _offline("neither pip nor uv is installed")
    env = {**os.environ, "TMPDIR": scratch, "PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0"}
    env.pop("PIP_CONSTRAINT", None)  # It may pin the bad version, for the environment that we leave alone.
    try:
        done = run_helper(argv, TIMEOUT_S, env)
    except TimeoutError as error:
        raise _offline(str(error)) from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
        raise _offline(redact_text(lines[-1])[:200])


def _offline(why: str) -> Refusal:
    command = shlex.join(command_by_hand())
    return Refusal(f"it could not be fetched ({why}). Where the network is reachable, run: {command}")

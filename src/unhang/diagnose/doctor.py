"""A verdict on the machine, before any job runs."""

import os
from collections.abc import Callable
from contextlib import suppress

from unhang.collect.bounded import within
from unhang.collect.machine.packages import default_python, read_python
from unhang.collect.machine.root import Root
from unhang.collect.machine.survey import survey
from unhang.diagnose.store import conclude
from unhang.model.bundle import Bundle
from unhang.model.errors import InputError
from unhang.model.machine import Machine, Python
from unhang.model.probe import Probe
from unhang.model.report import Report

PACKAGES_S = 10


def doctor(
    python: str | None = None,
    sysroot: str | None = None,
    probe: bool = False,
    yes: bool = False,
    deadline_s: float | None = None,
) -> Report:
    """Check this machine, or the one whose sys and proc are under `sysroot`.

    A probe that could wedge the machine runs only with `yes`.
    """
    return conclude(examine(python, sysroot, probe, lambda _: yes, deadline_s=deadline_s))


def examine(
    python: str | None,
    sysroot: str | None,
    probe: bool,
    consent: Callable[[str], bool],
    progress: Callable[[str], None] = lambda _: None,
    deadline_s: float | None = None,
) -> Bundle:
    """The evidence, not yet judged. `consent` is given the danger of a probe, where there is one."""
    machine = inspect(python, sysroot)
    if probe:
        machine.probe = _probe(machine, consent, progress, deadline_s)
    return Bundle(command="doctor", machines=[machine])


def _probe(
    machine: Machine,
    consent: Callable[[str], bool],
    progress: Callable[[str], None],
    deadline_s: float | None,
) -> Probe:
    from unhang.collect.machine.trial import DEADLINE_S, Runner
    from unhang.diagnose.probe_stages import danger, run_stages

    if machine.python is None or not machine.python.torch:
        return Probe(not_run="not run: it needs a Python with torch; name the job's with --python")
    # The tests run here, whichever machine a sysroot describes.
    here = survey(os.environ, lambda: machine.python) if machine.sysroot else machine
    if (reason := danger(machine) or danger(here)) and not consent(reason):
        return Probe(not_run="not run, because it could freeze this machine; to accept that risk, add --yes")
    return run_stages(Runner(machine.python.executable, os.environ, deadline_s or DEADLINE_S, progress), here)


def inspect(python: str | None = None, sysroot: str | None = None) -> Machine:
    """The passive readings. Raises InputError for a bad interpreter or sysroot."""
    if sysroot is not None:
        try:
            problem = within(2, lambda: _sysroot_problem(sysroot))
        except TimeoutError as error:
            problem = str(error)
        if problem:
            raise InputError(f"--sysroot {sysroot}: {problem}")
    return survey(os.environ, lambda: _find_python(python), sysroot)


def nccl_version(python: str | None) -> str:
    """Of the NCCL that this Python would load. Empty where that fails, which `inspect` then reports."""
    with suppress(InputError, OSError):
        if nccl := within(PACKAGES_S, lambda: _find_python(python)).nccl:
            return nccl.version
    return ""


def _find_python(python: str | None) -> Python:
    if python is None:
        return default_python(os.environ)
    try:
        return read_python(python, os.environ)
    except InputError as error:
        raise InputError(f"--python {error}") from None


def _sysroot_problem(folder: str) -> str | None:
    if not os.path.isdir(folder):
        return "is not a folder" if os.path.exists(folder) else "no such folder"
    if not os.access(folder, os.X_OK):
        return "permission denied"
    root = Root(folder)
    if not any(os.path.isdir(root.real(name)) for name in ("/sys", "/proc")):
        return "has neither sys nor proc in it; name the folder that holds them"
    return None

"""The NCCL build that would load, against the known-bad combinations and against torch's own pin."""

import re
from collections.abc import Callable

from unhang.facts.machine import cards
from unhang.facts.machine.known import NCCL_BUGS, NcclBug, numbers
from unhang.facts.machine.view import MachineView
from unhang.model.gpu import Nccl
from unhang.model.machine import UNLIMITED, Stray
from unhang.model.report import Evidence, Unavailable
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.machine.check import Remarks, risk

CONDITIONS: dict[str, Callable[[MachineView], bool]] = {
    "sm_120": lambda view: any(cards.capability(gpu) == 120 for gpu in view.visible),
    "no_numa": lambda view: view.hardware.numa_calls is False and numbers(view.driver) >= (560,),
    "nvswitch_error": lambda view: bool(view.failed_to_join_fabric),
    # The crashes were seen where NVLink spans nodes. Those racks have Grace CPUs and a managed fabric.
    "unlimited_stack": lambda view: (
        view.resources.limits.get("stack") == UNLIMITED and view.is_arm and view.in_fabric
    ),
}
_FROM_ENV = ("LD_PRELOAD", "LD_LIBRARY_PATH")


def known_bugs(view: MachineView) -> Remarks:
    nccl = view.python.nccl
    strays = list(view.machine.strays)
    if nccl and not nccl.version:
        yield Unavailable("nccl", f"{nccl.path} holds no version string, so it was not checked")
    elif nccl and view.visible:
        for bug in NCCL_BUGS:
            if bug.affects(nccl) and CONDITIONS[bug.needs](view):
                if bug.variable and view.setting(bug.variable[0]) == bug.variable[1]:
                    continue
                attempts = [stray for stray in strays if bug.upgrade_to and _is_about_nccl(stray)]
                strays = [stray for stray in strays if stray not in attempts]
                yield _fault(view, nccl, bug, attempts)
    for stray in strays:
        if stray.package or _name(stray).startswith("="):
            yield _failed_upgrade(stray)


def _name(stray: Stray) -> str:
    return re.split(r"[/\\]", stray.path)[-1]


def _is_about_nccl(stray: Stray) -> bool:
    return "nccl" in stray.package if stray.package else numbers(_name(stray).lstrip("="))[:2] >= (2, 18)


def _failed_upgrade(stray: Stray) -> str:
    return (
        f"The file {stray.path} looks like the output of pip install {stray.package or 'PACKAGE'}>"
        f"{_name(stray)} without quotes. The shell took > as a redirection, so pip never saw the version "
        "and upgraded nothing."
    )


def _origin(nccl: Nccl) -> Evidence:
    if nccl.path:
        chosen = f", chosen by {nccl.found_by}" if nccl.found_by in _FROM_ENV else ""
        verb = "has loaded" if nccl.found_by == "loaded" else "would load"
        return Evidence("nccl", f"torch {verb} NCCL {nccl.build} from {nccl.path}{chosen}.")
    how = "torch asks for" if nccl.found_by == "pin" else "The installed package is"
    return Evidence("nccl", f"{how} NCCL {nccl.version}; the library itself could not be read.")


def package_name(view: MachineView) -> str:
    wanted = f"nvidia-nccl-cu{(numbers(view.python.cuda) or (12,))[0]}"
    installed = view.python.nccl_packages
    return wanted if wanted in installed or not installed else next(iter(installed))


def _fault(view: MachineView, nccl: Nccl, bug: NcclBug, attempts: list[Stray]) -> Hypothesis:
    # One GPU alone exchanges nothing.
    exposed = (len(view.visible) > 1 or view.several_nodes) and nccl.found_by != "pin"
    found = risk("nccl-known-bug", f"NCCL {nccl.build} {bug.effect}.", sure=bug.is_established and exposed)
    found.evidence = [_origin(nccl), *(Evidence("files", _failed_upgrade(stray)) for stray in attempts)]
    found.because("gpus", f"This machine has {view.models(view.visible)}; see {bug.source}.")
    if bug.advice:
        found.advise(bug.advice, **dict([bug.variable] if bug.variable else []))
    if not bug.upgrade_to:
        return found.noting(variable=bug.variable[0], value=bug.variable[1]) if bug.variable else found
    package, python = package_name(view), view.python.executable
    requirement, linked_in = f"{package}>={bug.upgrade_to}", nccl.path.endswith("libtorch_cuda.so")
    found.noting(package=package, requirement=requirement, python=python, version=nccl.version)
    found.noting(path="static" if linked_in else nccl.path)
    if linked_in:
        found.advise("This NCCL is part of torch itself, so install torch 2.8 or later.")
    else:
        if nccl.found_by in _FROM_ENV:
            found.advise(f"Take {nccl.path} out of {nccl.found_by}, or it will load whatever you install.")
        text = (
            "Install a newer NCCL, and keep the quotes. pip will warn that torch pins another version, which "
            "is harmless; reinstalling torch brings the old one back."
        )
        found.advise(text, python, "-m", "pip", "install", "--upgrade", requirement)
    text = "If it still hangs on the new NCCL, peer-to-peer copies are the next suspect. Test them."
    return found.advise(text, "unhang", "doctor", "--probe")


def library_mismatch(view: MachineView) -> Remarks:
    python, nccl = view.python, view.python.nccl
    if nccl is None or not nccl.version:
        return
    version = numbers(nccl.version)
    installed = {numbers(each) for each in python.nccl_packages.values()}
    wanted = numbers(python.nccl_pin) or min(installed, default=())
    if version[:2] < wanted[:2]:
        problem = f"is older than the {'.'.join(map(str, wanted))} that goes with torch {python.torch}"
    elif nccl.cuda and python.cuda and numbers(nccl.cuda)[:1] > numbers(python.cuda)[:1] >= (12,):
        problem = f"was built for a newer CUDA than torch's {python.cuda}"
    else:
        if nccl.found_by in _FROM_ENV:
            yield _origin(nccl).text
        return
    summary = f"NCCL {nccl.build} {problem}, so torch may fail to load or to start it."
    found = Hypothesis("nccl-library-mismatch", summary, evidence=[_origin(nccl)]).doubtful()
    if len(python.nccl_packages) > 1:
        found.because("packages", f"{' and '.join(python.nccl_packages)} overwrite each other.")
    if nccl.found_by in _FROM_ENV:
        found.advise(
            f"Take it out of {nccl.found_by}. Other programs that rely on it there may need it back."
        )
    else:
        requirement = package_name(view) + (f"=={python.nccl_pin}" if python.nccl_pin else "")
        argv = [python.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", requirement]
        found.advise("Reinstall the NCCL that torch asks for, a download of some 300 MB.", *argv)
    yield found

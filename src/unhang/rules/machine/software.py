"""The driver and the torch build against the GPUs, and locks left by builds."""

import re

from unhang.facts.job.locks import is_ownerless
from unhang.facts.machine import cards
from unhang.facts.machine.known import CUDA_FOR, LEAST_DRIVER, numbers
from unhang.facts.machine.view import MachineView
from unhang.model.gpu import DRIVER_NOT_LOADED, VERSION_MISMATCH
from unhang.model.machine import BuildLock, Python
from unhang.model.report import Evidence, Unavailable
from unhang.rules.hypothesis import Hypothesis
from unhang.rules.machine.check import Remarks, risk
from unhang.rules.words import age

FIRST_TORCH_WITH_OS_LOCKS = (2, 14)


def driver(view: MachineView) -> Remarks:
    def fault(summary: str, evidence: str, fix: str, sure: object) -> Hypothesis:
        return risk("driver-mismatch", summary, sure).because("driver", evidence).advise(fix)

    python, error = view.python, view.nvml.error if view.nvml else None
    if error == VERSION_MISMATCH:
        yield fault(
            "The NVIDIA driver's libraries do not match the kernel module that is loaded.",
            f"NVML reports a version mismatch; the loaded module is {view.driver or 'of unknown version'}.",
            "Reboot, which ends every job on the machine: the driver was probably upgraded while in use.",
            sure=True,
        )
    elif view.hardware.gpus and not view.driver and (error or not view.gpus):
        owners = ", ".join(sorted({gpu.bound_to or "no driver" for gpu in view.hardware.gpus}))
        yield fault(
            "This machine has NVIDIA GPUs, but NVIDIA's driver is not running them.",
            f"They are bound to: {owners}.",
            "Install the driver, or rebuild it for this kernel, and reboot. Secure Boot needs it signed.",
            sure=error == DRIVER_NOT_LOADED and python.cuda and view.gpus,
        )
    cuda = numbers(python.cuda)
    least = (LEAST_DRIVER.get(cuda[:2]) or LEAST_DRIVER.get(cuda[:1]) or {}).get(view.machine.system)
    if least and view.gpus and () < numbers(view.driver) < numbers(least):
        compat = f" The libraries in {python.cuda_compat} may bridge the gap." if python.cuda_compat else ""
        yield fault(
            f"Driver {view.driver} is too old for torch {python.torch}, so CUDA is unlikely to start.",
            f"This torch was built for CUDA {python.cuda}, which needs driver {least} or later.{compat}",
            "Install a torch built for an older CUDA (a download of gigabytes), or upgrade the driver, which "
            "needs root and a reboot.",
            sure=not compat,
        )


def build(view: MachineView) -> Remarks:
    python = view.python
    if view.machine.python and not python.torch:
        reason = f"not installed in {python.executable}; name the job's Python with --python"
        yield Unavailable("torch", reason)
    if not python.torch or not view.visible:
        return
    if not python.cuda:
        summary = f"torch {python.torch} is built without CUDA, so it cannot use these GPUs or NCCL."
        found = risk("backend-unavailable", summary, sure=False)
        found.because("packages", f"It is in {python.torch_dir}.")
        yield found.advise(
            "Install a CUDA build of torch, a download of gigabytes, or name another --python."
        )
        return
    known = [(gpu, sm) for gpu in view.visible if (sm := cards.capability(gpu))]
    lacking = [(gpu, sm) for gpu, sm in known if not _has_code(python, sm)]
    if not lacking:
        return
    gpu, sm = max(lacking, key=lambda item: item[1])
    portable = any(kind == "compute" and built <= sm for kind, built in _targets(python))
    # An old card beside newer ones is usually there for the display.
    spare = any(other > sm for _, other in known)
    has = " ".join(python.architectures) or f"what such a build for CUDA {python.cuda} can hold"
    evidence = f"The {cards.model(gpu)} is sm_{sm}, which is outside {has}."
    if portable:
        evidence += " The driver may be able to compile the build's PTX for it, slowly."
    older = "for CUDA 12.6 or earlier" if sm < 75 else "that is newer"
    summary = f"torch {python.torch} has no code for {view.label([gpu for gpu, _ in lacking])} (sm_{sm})."
    found = risk("gpu-unsupported", summary, sure=not (portable or spare)).because("packages", evidence)
    yield found.advise(
        f"Install a torch build {'for CUDA 12.8 or later' if sm >= 100 else older}: a download of gigabytes, "
        "after which extensions must be built again. Or hide the GPU with CUDA_VISIBLE_DEVICES."
    )


def _targets(python: Python) -> list[tuple[str, int]]:
    matches = (re.match(r"(sm|compute)_(\d+)", name) for name in python.architectures)
    return [(match[1], int(match[2])) for match in matches if match]


def _has_code(python: Python, sm: int) -> bool:
    if python.architectures:
        return any(built // 10 == sm // 10 and built <= sm for _, built in _targets(python))
    cuda = numbers(python.cuda)
    first, dropped = CUDA_FOR.get(6 if sm == 70 else sm // 10, ((), (99,)))
    # From 2.8 on, the wheels for CUDA 12.8 leave out Maxwell and Pascal.
    left_out = sm < 70 and cuda >= (12, 8) and numbers(python.torch) >= (2, 8)
    return not cuda or (first <= cuda < dropped and not left_out)


def concerns(python: Python, found: BuildLock) -> bool:
    """Whether this Python's torch would look in that lock's folder."""
    version = "".join(python.version.split(".")[:2])
    kind = f"cu{python.cuda.replace('.', '')}" if python.cuda else "cpu"
    return not found.tag or not python.torch or found.tag.replace("t_", "_") == f"py{version}_{kind}"


def build_locks(view: MachineView) -> Remarks:
    python = view.python
    for found in view.machine.build_locks:
        lock = found.lock
        if not lock.exists or lock.opened_by or lock.locked_by or lock.builders or lock.open_anywhere:
            continue
        if numbers(python.torch) >= FIRST_TORCH_WITH_OS_LOCKS:
            yield f"{lock.path} is harmless to torch {python.torch}, but would block 2.13 or older."
            continue
        evidence = [f"No process here has it open and no compiler is running. It is {age(lock.age_s)} old."]
        sure = is_ownerless(lock)
        if not sure:
            evidence.append(f"Its owner may be on another machine or out of sight ({lock.filesystem}).")
        if not (python.torch and concerns(python, found)) and found.built and not found.executable:
            sure = False
            evidence.append("torch 2.14 and later leave such a file after every build, and ignore it.")
        summary = f"A build left {lock.path} behind; a job that loads this extension would wait for ever."
        stale = risk("stale-build-lock", summary, sure).noting(path=lock.path)
        stale.evidence = [Evidence("files", text) for text in evidence]
        fix = (
            f"{'Delete' if sure else 'If no build is running anywhere, delete'} that one file. The next load "
            "builds the extension again; a job that already waits must be restarted."
        )
        yield stale.advise(fix, "del" if view.machine.system == "win32" else "rm", lock.path)

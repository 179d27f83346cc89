"""Repairs for extension builds: a lock that nobody owns, and ranks that share a build folder."""

import sys

from unhang.collect.files import cache_dir
from unhang.model.report import Finding, Fix
from unhang.repair import locks
from unhang.repair.plan import Plan, Refusal, Situation

EXTENSIONS = "extension-folders"
TRITON = "triton-folders"


def stale_lock(finding: Finding, situation: Situation) -> Plan:
    path = finding.details.get("path")
    if not path:
        raise Refusal("the lock's path is not known")
    own = {process.pid for process in situation.processes}
    try:
        locks.check(path, own)
    except locks.Doubt as doubt:
        try:
            plan = _own_folders(situation, EXTENSIONS)
        except Refusal as refusal:
            raise Refusal(f"{doubt}; and a private build folder will not do, as {refusal}") from None
        plan.action = f"build in private folders, since {doubt}"
        plan.permanent = f"Once no job on any machine builds there or waits for it, delete {path}."
        return plan
    return Plan(
        action=f"remove {path}",
        prepare=lambda: locks.remove(path),
        by_hand=[Fix("Delete the lock, then start the job again.", _delete_command(path))],
        permanent="The lock is gone for good. It returns only if a job is killed while it compiles.",
    )


def build_race(finding: Finding, situation: Situation) -> Plan:
    is_triton = finding.details.get("variable") == "TRITON_CACHE_DIR"
    return _own_folders(situation, TRITON if is_triton else EXTENSIONS)


def _own_folders(situation: Situation, kind: str) -> Plan:
    variable = "TRITON_CACHE_DIR" if kind == TRITON else "TORCH_EXTENSIONS_DIR"
    if kind in situation.launch.in_job:
        raise Refusal("each process has a build folder of its own already")
    if situation.hides_from_agent:
        raise Refusal("unhang's agent does not load in this Python, and it has to choose the folders")
    if kind == TRITON:
        situation.require_free(variable)
    elif line := situation.source.build_directory:
        raise Refusal(f"{line.place} chooses the build folder itself, so change it there: {line.text}")
    root = cache_dir() / "b"
    return Plan(
        action=f"give each process its own {'Triton cache' if kind == TRITON else 'build folder'} in {root}",
        env={"UNHANG_BUILD_ROOT": str(root)},
        in_job=(kind,),
        prepare=lambda: root.mkdir(mode=0o700, parents=True, exist_ok=True),
        by_hand=[
            Fix(
                "Let unhang give each process a short folder of its own, with no change to your code.",
                ["unhang", "run", "--fix", "--", *situation.launch.argv],
            )
        ],
        permanent="Keep starting this command with `unhang run --fix`: it now does this from the start, and "
        f"reuses the builds. Or have each rank set {variable} to a short folder of its own before it builds.",
    )


def _delete_command(path: str) -> list[str]:
    return ["del", path] if sys.platform == "win32" else ["rm", path]

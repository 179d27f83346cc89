"""Slurm's variables and commands."""

import os
import zlib
from collections.abc import Mapping

from unhang.cluster.placement import Placement
from unhang.collect.bounded import run_helper
from unhang.model.cluster import Member, SlurmStep
from unhang.model.errors import InputError

# Slurm numbers its batch, extern and interactive steps from here up.
FIRST_SPECIAL_STEP = 0xFFFFFFF0
ASK_TIMEOUT_S = 20


def read_step(env: Mapping[str, str]) -> SlurmStep | None:
    job = env.get("SLURM_JOB_ID", "")
    if not job.isdecimal():
        return None
    step = SlurmStep(
        job=job,
        restarts=number(env.get("SLURM_RESTART_COUNT")) or 0,
        job_nodes=number(env.get("SLURM_JOB_NUM_NODES")) or number(env.get("SLURM_NNODES")) or 1,
        job_tasks=number(env.get("SLURM_NTASKS")),
        node_list=env.get("SLURM_JOB_NODELIST", "")[:200],
    )
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, although it runs only once.
    index, tasks = number(env.get("SLURM_STEP_ID")), number(env.get("SLURM_STEP_NUM_TASKS"))
    if index is not None and index < FIRST_SPECIAL_STEP and tasks:
        step.step, step.tasks, step.task = str(index), tasks, number(env.get("SLURM_PROCID")) or 0
    return step


def placement_of(member: Member, env: Mapping[str, str] | None = None) -> Placement:
    """Without the member's variables, `launch` is unique only within one cluster."""
    step, env = member.step, env or {}
    if step is None:
        return Placement()
    # Job ids repeat between clusters, and after a controller's reset.
    origin = zlib.crc32(ascii((env.get("SLURM_CLUSTER_NAME"), env.get("SLURM_SRUN_COMM_PORT"))).encode())
    return Placement(
        job=f"slurm-{step.job}.{step.restarts}",
        launch=f"step-{step.step}-{origin:08x}" if step.tasks > 1 else "",
        task=step.task,
        tasks=step.tasks,
        nodes=step.job_nodes,
    )


def number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 12 else None


def running_job(job: str) -> tuple[str, list[str]]:
    """The plain id (an array's task has one of its own) and the nodes of a running job."""
    if not job.replace("_", "").replace("+", "").isdecimal():
        raise InputError(f"--slurm {job}: not a job id; squeue --me lists your jobs")
    lines = _ask(job, "squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%A %T %N")
    if len(lines) > 1:
        raise InputError(f"--slurm {job}: has {len(lines)} parts; name one, as squeue shows it")
    plain, state, nodes, *_ = [*lines[0].split(), "", ""]
    if state != "RUNNING":
        raise InputError(f"--slurm {job}: the job is {state}; unhang explain reads a finished job's output")
    return plain, _ask(job, "scontrol", "show", "hostnames", nodes)


def _ask(job: str, *argv: str) -> list[str]:
    try:
        done = run_helper(argv, ASK_TIMEOUT_S, env=outside_any_job())
    except FileNotFoundError:
        raise InputError(f"--slurm: {argv[0]} is not on the PATH; run this on a login node") from None
    except OSError as error:
        raise InputError(f"--slurm {job}: {argv[0]} failed: {error}") from None
    lines = done.stdout.decode(errors="replace").strip().splitlines()
    if done.returncode or not lines:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        raise InputError(f"--slurm {job}: {said[-1] if said else 'Slurm knows no such job'}")
    return lines


def outside_any_job() -> dict[str, str]:
    """Slurm's commands take options from the variables of whatever job they are typed in."""
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    return {
        name: value
        for name, value in os.environ.items()
        if name in kept or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_"))
    }

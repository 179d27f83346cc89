"""unhang attach --slurm: the login node's side, and each compute node's."""

import os
import socket
import sys
from contextlib import suppress

from unhang.cluster.join import combine
from unhang.cluster.member import describe
from unhang.cluster.remote import as_lines, gather, job_pids
from unhang.collect.jobs import find_roots
from unhang.collect.system import system
from unhang.diagnose.attach import DEFAULT_WATCH_S, observe
from unhang.diagnose.store import conclude
from unhang.facts.job.cluster import name_hosts
from unhang.facts.job.processes import identify_processes
from unhang.facts.trim import trim_for_sending
from unhang.model.bundle import Bundle
from unhang.model.cluster import Member
from unhang.model.errors import InputError
from unhang.model.report import Report, Unavailable
from unhang.rules.verdict import judge

SECOND_LOOK_S = 0.5


def attach_slurm(job: str, watch_s: float | None = None) -> Report:
    bundle = _look(job, watch_s)
    assert bundle.watch is not None
    if len(bundle.watch.nodes) > 1 and judge(bundle).status == "hung":
        # Each node looked at a moment of its own. From one look to the next, all share the time between.
        again = _look(job, SECOND_LOOK_S).watch
        later = {(node.host, node.root): node.after for node in again.nodes} if again else {}
        for node in bundle.watch.nodes:
            if after := later.get((node.host, node.root)):
                node.before, node.after = node.after, after
    return conclude(bundle)


def _look(job: str, watch_s: float | None) -> Bundle:
    argv = [sys.executable, "-m", "unhang", "attach", "--this-node"]
    argv += [f"--watch={watch_s}"] if watch_s else []
    bundles, failures = gather(job, argv, watch_s or DEFAULT_WATCH_S)
    bundle = combine(bundles)
    if bundle.watch is None:
        reason = f"; {bundle.unavailable[0].reason}" if bundle.unavailable else ""
        raise InputError(f"--slurm {job}: no PyTorch process of yours runs in that job{reason}")
    bundle.watch.complete = not failures and all(each.watch or not each.unavailable for each in bundles)
    bundle.members += [Member(host=host, silent_s=0.0) for host in failures]
    if failures:
        bundle.unavailable.append(
            Unavailable("srun", f"{name_hosts(failures)}: {next(iter(failures.values()))}")
        )
    return bundle


def this_node(watch_s: float | None) -> str:
    """Run by srun inside the job: this node's bundle, as lines for srun to carry."""
    host = socket.gethostname()
    bundle = Bundle(command="attach")
    try:
        if roots := _roots():
            bundle = observe(roots, watch_s)
            assert bundle.watch is not None
            node = bundle.watch.nodes[0]
            ranks = max((actor.world_size or 0 for actor in identify_processes(node)), default=0)
            bundle.watch.nodes = [trim_for_sending(node, ranks)]
            bundle.members = [describe(host, roots[0], bundle.argv, {})]
    except InputError as error:
        bundle.unavailable = [Unavailable(host, str(error))]
    return as_lines(bundle, os.environ.get("SLURMD_NODENAME", host))


def _roots() -> list[int]:
    roots: list[int] = []
    covered: set[int] = set()
    for pid in job_pids(os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_STEP_ID", "")):
        process = None if pid in covered else system.process(pid)
        if process and process.has_torch:
            with suppress(InputError):
                roots += find_roots(pid)
                covered.update(system.descendants(roots))
    return sorted(set(roots))

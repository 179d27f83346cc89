"""unhang doctor"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import click

from unhang.cli.output import Outputs, report_options, say
from unhang.model.errors import InputError

RISK = (
    "Testing such GPUs has left processes that cannot be killed, and has frozen whole machines until a "
    "reboot. Save your work, and warn other users."
)


@click.command()
@click.option("--python", metavar="EXE", help="The job's Python, whose packages are checked.")
@click.option("--sysroot", metavar="DIR", help="Read DIR/sys and DIR/proc in place of this machine's.")
@click.option("--probe", is_flag=True, help="Also run real copies and collectives, and check their values.")
@click.option("--yes", is_flag=True, help="Probe without asking, even where that could freeze the machine.")
@click.option("--fix", is_flag=True, help="Remove build locks that nobody owns or waits for.")
@click.option("--deadline", metavar="S", type=float, help="Seconds allowed for a step of the probe [20].")
@click.option("--shared-dir", metavar="DIR", help="Where nodes meet, when srun runs the probe on several.")
@report_options
def doctor(
    python: str | None,
    sysroot: str | None,
    probe: bool,
    yes: bool,
    fix: bool,
    deadline: float | None,
    shared_dir: str | None,
    outputs: Outputs,
) -> int:
    """Check this machine for what makes multi-GPU jobs hang.

    \b
    Examples:
      unhang doctor
      unhang doctor --python .venv/bin/python --probe
      unhang doctor --sysroot /host
      srun --nodes 4 unhang doctor --probe
    """
    from unhang.diagnose.doctor import examine, nccl_version
    from unhang.diagnose.store import conclude

    if deadline is not None and not 0 < deadline <= 86400:
        raise InputError(f"--deadline {deadline:g}: must be above 0 and at most 86400 seconds")
    outputs.check()
    links = None
    if probe and "SLURM_STEP_ID" in os.environ:  # First, while the nodes are still in step.
        from unhang.cluster.links import probe_step

        links = probe_step(shared_dir, nccl_version(python))
    with _progress() as progress:
        bundle = examine(python, sysroot, probe, lambda reason: _consent(reason, yes), progress, deadline)
    if links:
        bundle.links = links
    if fix:
        from unhang.repair.doctor import fix_bundle
        from unhang.rules.verdict import judge

        fix_bundle(bundle, judge(bundle))
    return outputs.finish(conclude(bundle))


def _consent(reason: str, yes: bool) -> bool:
    say(f"{reason} {RISK}")
    if yes or not (sys.stdin and sys.stdin.isatty()):
        return yes
    click.echo("Run the probe anyway? [y/N] ", err=True, nl=False)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere a line for each stage, so that a log shows where a machine froze."""
    with ExitStack() as stack:
        spinner = None
        last = ""

        def show(text: str) -> None:
            nonlocal spinner, last
            if not (sys.stderr and sys.stderr.isatty()):
                if (stage := text.partition(":")[0]) != last:
                    say(f"probing {(last := stage)}")
                return
            from rich.console import Console
            from rich.text import Text

            spinner = spinner or stack.enter_context(Console(stderr=True).status("", spinner="line"))
            spinner.update(Text(f"probing {text}"))

        yield show

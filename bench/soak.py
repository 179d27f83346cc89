"""Soak test: healthy jobs on an overloaded machine raise no alarm, and unhang's memory stays flat.

A busy loop runs on every core. One two-rank Gloo job lasts for the whole soak and goes round all the kinds of
work in soak_job.py. Beside it, short jobs start and end: by turns one of those kinds, and one of the tests'
healthy NCCL jobs on the rig (tests/rig). All run under `unhang run --on-hang stop`, with a --stall-after far
below the default. Last, under the same load, one real deadlock must be found, so that a blind unhang cannot
pass.

The long job's unhang is sampled every two seconds. After a warm-up of a third of the soak, the median of the
last third may exceed that of the middle third only by a small allowance. Under five minutes, the warm-up does
not cover every kind of work, so the figures are printed but not judged.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import psutil

from tests.nccl.test_healthy import HEALTHY
from tests.support.harness import JOB_ENV, UNHANG, torchrun
from tests.support.nccl_jobs import NcclJobs
from tests.support.rig import Rig

KINDS = (
    *("one_rank_works", "new_workers_each_epoch", "live_build", "noisy_training", "opposite_orders"),
    *("slow_loader", "uneven_inputs_joined", "idle_pipeline", "silent_training"),
)
STALL_AFTER_S = 10
OVERTIME_S = 300
RIG = Rig.installed()
SHORTEST_JUDGED_MINUTES = 5
ALLOWANCES = {"memory (MiB)": 3, "open files": 4, "threads": 2}
# It ends with this script, however that ends.
SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


class Job:
    def __init__(
        self, folder: Path, argv: list, env: dict[str, str] | None = None, seconds: float = 0
    ) -> None:
        """With `env`, which holds its settings, the job is on the rig."""
        self.folder, self.deadline = folder, time.monotonic() + seconds + OVERTIME_S
        folder.mkdir()
        watch = ["run", "--on-hang", "stop", "--json", "report.json", "--stall-after", str(STALL_AFTER_S)]
        argv = [*(UNHANG if env is None else RIG.unhang), *watch, "--", *argv]
        own = {name: value for name, value in os.environ.items() if not name.startswith("UNHANG_")}
        env = own | JOB_ENV | {"RIG_SLOW_SECONDS": str(2 * STALL_AFTER_S)} | (env or {})
        env |= dict.fromkeys(("UNHANG_STATE_DIR", "TORCH_EXTENSIONS_DIR", "RIG_STATE"), str(folder))
        with open(folder / "stdout", "wb") as out, open(folder / "stderr", "wb") as err:
            self.unhang = psutil.Popen(
                argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    def running(self) -> bool:
        if time.monotonic() > self.deadline:
            self.end()
        return self.unhang.poll() is None

    def end(self) -> None:
        if self.unhang.poll() is None:
            for process in (*self.unhang.children(recursive=True), self.unhang):
                with suppress(psutil.Error):
                    process.kill()
            self.unhang.wait()

    def report(self) -> dict:
        path = self.folder / "report.json"
        return json.loads(path.read_text()) if path.exists() else {"status": "without a report"}

    def faults(self) -> list[str]:
        report = self.report()
        said = (self.folder / "stderr").read_text(errors="replace").splitlines()
        alarms = ("unhang: hung", "unhang: failed", "unhang: inconclusive", "unhang: internal")
        faults = [line for line in said if line.startswith(alarms)]
        faults += [f"withdrew {finding['cause']}" for finding in report.get("withdrawn", ())]
        if (self.unhang.returncode, report["status"]) != (0, "ok"):
            faults.append(f"ended {report['status']}, with status {self.unhang.returncode}")
        elif b"DONE" not in (self.folder / "stdout").read_bytes():
            faults.append("it did not finish")
        print(f"{self.folder.name}: {'; '.join(faults) or 'no alarm'}", flush=True)
        return [f"{self.folder.name}: {fault}" for fault in faults]


def soak(root: Path, minutes: float, cleanup: ExitStack) -> list[str]:
    def start(name: str, seconds: float, *kinds: str) -> Job:
        script = Path(__file__).resolve().with_name("soak_job.py")
        job = Job(root / name, [*torchrun(script, 2), str(seconds), *kinds], seconds=seconds)
        cleanup.callback(job.end)
        return job

    def short_ones() -> Iterator[Job]:
        for n, (kind, name) in enumerate(zip(itertools.cycle(KINDS[::-1]), itertools.cycle(HEALTHY)), 1):
            yield start(f"{n}-{kind}", 0, kind)
            script, ranks, settings = HEALTHY[name]
            job = Job(root / f"{n}-nccl-{name}", NcclJobs(None, RIG).argv(script, ranks), settings)
            cleanup.callback(job.end)
            yield job

    for _ in range(len(psutil.Process().cpu_affinity())):
        spinner = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", SPIN, str(os.getpid())]))
        cleanup.callback(spinner.kill)
    end = time.monotonic() + 60 * minutes
    long_job = start("long", 60 * minutes, *KINDS)
    short_jobs = short_ones()
    short: Job | None = next(short_jobs)
    faults, samples = [], []
    while long_job.running() or short:
        with suppress(psutil.Error):
            if long_job.running():
                watcher = long_job.unhang
                samples.append((watcher.memory_info().rss / 2**20, watcher.num_fds(), watcher.num_threads()))
        if short and not short.running():
            faults += short.faults()
            short = next(short_jobs) if time.monotonic() < end and long_job.running() else None
        time.sleep(2)
    faults += long_job.faults() + growth(samples, minutes >= SHORTEST_JUDGED_MINUTES)

    control = start("control", 0, "deadlock")
    while control.running():
        time.sleep(0.2)
    status = control.report()["status"]
    print(f"control: a real deadlock ended {status}, with status {control.unhang.returncode}")
    return faults + (
        [] if (status, control.unhang.returncode) == ("hung", 124) else ["the deadlock was missed"]
    )


def growth(samples: list[tuple[float, int, int]], judged: bool) -> list[str]:
    third = len(samples) // 3
    if not third:
        return ["the long job ended before unhang could be measured"]
    faults = []
    for (name, allowance), values in zip(ALLOWANCES.items(), zip(*samples, strict=True), strict=True):
        middle, last = median(values[third : 2 * third]), median(values[2 * third :])
        figures = (
            f"{name}: {middle:.1f} in the middle third, {last:.1f} in the last, {max(values):.1f} at most"
        )
        print(figures if judged else f"{figures} (too short to judge)")
        if judged and last - middle > allowance:
            faults.append(f"{name} grew by {last - middle:.1f}")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30, help="how long to soak (default: 30)")
    minutes = parser.parse_args().minutes
    if not minutes > 0:
        parser.error("--minutes must be above 0")
    if not RIG.is_built():
        parser.error(f"no rig is built in {RIG.home}: run tests/install/rig.sh")
    root = Path(tempfile.mkdtemp(prefix="unhang-soak-"))
    with ExitStack() as cleanup:
        faults = soak(root, minutes, cleanup)
    if faults:
        print("FAILED", *faults, f"The logs and bundles are in {root}", sep="\n  ")
        return 1
    shutil.rmtree(root)
    print("passed")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Runs one stage of the probe in children of the job's Python, under deadlines."""

import json
import os
import queue
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from unhang.collect.bounded import start_helper
from unhang.collect.files import injob_path
from unhang.collect.redact import redact_text
from unhang.model.probe import ProbeStep, ProbeTrial, Result

MARK = b"@unhang "
DEADLINE_S = 20.0
SLOW_FACTOR = 3  # For steps that start CUDA or NCCL.
START_S = 90.0  # Importing torch from a cold network filesystem says nothing about the GPUs.
KILL_WAIT_S = 10.0
_TELLING = re.compile(r"NCCL WARN|[Ee]rror|Fatal")
_SEVERITY: tuple[Result, ...] = ("passed", "hung", "wrong", "error")

Message = tuple[int, dict[str, Any] | None]  # A rank, and what it said; None when its output ends.


@dataclass
class Runner:
    python: str
    env: Mapping[str, str]
    deadline_s: float = DEADLINE_S
    progress: Callable[[str], None] = lambda _: None
    # What the first stage found.
    devices: list[str] = field(default_factory=list)
    backend: str = ""

    @property
    def ranks(self) -> int:
        return len(self.devices) or 2

    def run(self, stage: str, setting: Mapping[str, str] | None = None, *options: str) -> ProbeTrial:
        trial = ProbeTrial(stage=stage, setting=dict(setting or {}), result="passed")
        env = {"NCCL_DEBUG": "WARN", **self.env, **trial.setting}
        children: list[subprocess.Popen[bytes]] = []
        messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        with tempfile.TemporaryDirectory(prefix="unhang-probe-", ignore_cleanup_errors=True) as folder:
            group = [str(self.ranks), self.backend, os.path.join(folder, "store")]
            together = stage in ("all_reduce", "ddp")
            try:
                for rank in range(self.ranks if together else 1):
                    arguments = [str(rank), *group] if together else options
                    child = start_helper(
                        [self.python, str(injob_path("probe.py")), stage, *arguments],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        env=env,
                        start_new_session=True,
                    )
                    children.append(child)
                    threading.Thread(target=_relay, args=(rank, child.stdout, messages), daemon=True).start()
                self._follow(trial, children, messages)
            finally:
                trial.survivors = _end(children)
        trial.result = max([trial.result, *(step.result for step in trial.steps)], key=_SEVERITY.index)
        return trial

    def _follow(
        self, trial: ProbeTrial, children: list[subprocess.Popen[bytes]], messages: queue.SimpleQueue[Message]
    ) -> None:
        steps: dict[str, ProbeStep] = {}
        # For each unfinished rank, the step that it is in and how long that may take.
        running = dict.fromkeys(range(len(children)), ("import torch", START_S))
        warning = ""
        moved = time.monotonic()

        def fail(rank: int, result: Result, detail: str) -> None:
            name = running[rank][0]
            if name not in steps:
                trial.steps.append(steps.setdefault(name, ProbeStep(name=name, result=result)))
            steps[name].result = result
            trial.detail = steps[name].detail = redact_text(f"{detail} {warning}".strip())

        while running:
            # The rank that is allowed longest is the one that the others may be waiting for.
            trial.deadline_s = max(allowed for _, allowed in running.values())
            try:
                rank, said = messages.get(timeout=max(moved + trial.deadline_s - time.monotonic(), 0))
            except queue.Empty:
                order = {name: index for index, name in enumerate(steps)}
                last = min(running, key=lambda rank: order.get(running[rank][0], -1))
                return fail(last, "hung", f"No answer within {trial.deadline_s:g} s.")
            if rank not in running:
                continue
            if said is None:
                with suppress(subprocess.TimeoutExpired):
                    children[rank].wait(2)
                return fail(rank, "error", f"The process ended with status {children[rank].returncode}.")
            if "text" in said:  # Output is not progress.
                warning = warning or said["text"]
                continue
            moved = time.monotonic()
            if "failed" in said:
                return fail(rank, "error", " ".join(said["failed"].split())[:500])
            if "done" in said:
                del running[rank]
            elif "found" in said:
                self.devices, self.backend = said["found"], said["backend"]
            elif name := said.get("begin"):
                allowed = self.deadline_s * (SLOW_FACTOR if said["slow"] else 1)
                running[rank] = (name, max(START_S, allowed) if name == "import torch" else allowed)
                if name not in steps:
                    steps[name] = ProbeStep(
                        name=name, result="passed", devices=said["devices"], size=said["size"]
                    )
                    trial.steps.append(steps[name])
                    under = "".join(f" with {variable}={value}" for variable, value in trial.setting.items())
                    self.progress(f"{trial.stage}{under}: {name}")
            elif (step := steps[said["end"]]).result == "passed":
                step.result, step.detail = said["result"], said.get("detail", "")
                step.rate = min(filter(None, (step.rate, said.get("rate"))), default=None)
        return None


def _relay(rank: int, output: IO[bytes], messages: queue.SimpleQueue[Message]) -> None:
    with output:
        while line := output.readline(1 << 14):
            if line.startswith(MARK):
                with suppress(ValueError):
                    messages.put((rank, json.loads(line[len(MARK) :])))
            elif _TELLING.search(text := line.decode(errors="replace").strip()):
                messages.put((rank, {"text": text[-300:]}))
    messages.put((rank, None))


def _end(children: list[subprocess.Popen[bytes]]) -> list[int]:
    """The pids of those that would not die."""
    for child in children:
        child.kill()
        if child.stdin:
            child.stdin.close()  # For the real interpreter, where the child is only a wrapper around it.
    deadline = time.monotonic() + KILL_WAIT_S
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
    return [child.pid for child in children if child.poll() is None]

"""The attempts of `unhang run --fix`: launch, watch, repair and launch again."""

import signal
import time
from contextlib import suppress
from pathlib import Path

from unhang.collect.agents import Agents
from unhang.diagnose.schedule import PAIR_GAP_S
from unhang.diagnose.store import conclude
from unhang.diagnose.watcher import Watcher
from unhang.gate import refusal
from unhang.model.bundle import Bundle
from unhang.model.faults import caught
from unhang.model.report import JobState, Report
from unhang.repair.plan import JobCommand
from unhang.supervise.attempt import STOPPED, Attempt, AttemptResult
from unhang.supervise.fixing import AppliedRepair, Fixer
from unhang.supervise.settings import Audience, Settings
from unhang.supervise.signals import Signals
from unhang.supervise.watching import watch


class Relauncher:
    def __init__(
        self,
        argv: list[str],
        env: dict[str, str],
        folder: Path | None,
        settings: Settings,
        audience: Audience,
        signals: Signals,
    ) -> None:
        self.folder, self.settings, self.audience, self.signals = folder, settings, audience, signals
        self.fixer = Fixer(JobCommand(argv, env), settings, audience)
        audience.prepare = self.fixer.decorate
        self._next_repair: AppliedRepair | None = None  # The repair for which the job is being stopped.
        self._said_when = False

    def run(self) -> int:
        try:
            self._before_launch()
            number = 1
            while (status := self._attempt(number)) is None:
                number += 1
        except KeyboardInterrupt:
            self.fixer.abandon("it was interrupted")
            self.audience.deliver(Report(status="inconclusive", summary="Interrupted during a repair."), True)
            return 128 + (self.signals.ending or signal.SIGINT)
        return status

    def _before_launch(self) -> None:
        with caught("repairs before the launch"), self.signals.between_jobs():
            self.fixer.before_launch(can_see_inside=self.folder is not None)

    def _attempt(self, number: int) -> int | None:
        """The status to exit with, or None to launch again."""
        folder, self._next_repair = self._subfolder(number), None
        launch, env = self.fixer.launch, self.fixer.environment(folder)
        attempt = Attempt(launch.argv, env, folder, self.settings, self.audience, self.signals)
        self.fixer.follow(attempt.processes)
        attempt.bundle.job.attempt, attempt.bundle.repairs = number, self.fixer.repairs
        attempt.wants_stop = lambda report: self._wants_stop(report, attempt)
        attempt.reason_to_abort = lambda agents: self._tick(agents, number)
        if number > 1:  # Else the report's file would go on saying that the job hangs.
            self._announce(number, "The job has been launched again.")
        result = watch(attempt)
        if result is None:
            return attempt.status
        if self.signals.ending:
            self.fixer.abandon("the job was ended before that could be checked")
        elif result.spans_nodes:
            self._weigh(result.report, attempt, ended=True)
            self._next_repair = None
        elif not (result.report.job.stopped_by_unhang and self._next_repair):
            self._next_repair = self._weigh(result.report, attempt, ended=True)
        if self._next_repair is None or self.signals.ending:
            return self._finish(result)
        self.audience.deliver(result.report, result.aloud)
        repaired = False
        with caught("repair"), self.signals.between_jobs():
            if obstacle := self._end_leftovers(attempt):
                self.fixer.give_up(self._next_repair, obstacle)
            else:
                repaired = self.fixer.relaunch_with(self._next_repair, result.report, attempt.bundle)
        if not repaired:
            result.aloud = False
            return self._finish(result)
        self.audience.tell(f"launching the job again (attempt {number + 1})")
        return None

    def _end_leftovers(self, attempt: Attempt) -> str | None:
        """A crash can leave processes behind, which may finish their work first. Tells why some remain."""
        processes = attempt.processes
        watcher = Watcher(Bundle(command="run"), processes.living, processes.process.pid, attempt.agents)
        deadline = time.monotonic() + self.settings.stop_after_s
        while processes.living() and not attempt.bundle.job.stopped_by_unhang:
            watcher.take()
            time.sleep(PAIR_GAP_S)
            sample = watcher.take()
            # The job is over, so only work that can be seen is waited for.
            if not (reason := refusal(sample.bundle, patience_s=0) if sample else "it makes progress"):
                break
            if time.monotonic() >= deadline:
                return f"a part of the job is still running, and {reason}"
        survivors = processes.stop(self.settings.grace_s)
        return f"processes {survivors} would not die" if survivors else None

    def _wants_stop(self, report: Report, attempt: Attempt) -> bool:
        self._next_repair = self._weigh(report, attempt, ended=False)
        if self._next_repair and not report.certain and not self._said_when:
            self._said_when = True
            wait = f"{self.settings.stop_after_s:g} s (--stall-after)"
            self.audience.tell(
                f"this hang is not proven, so its repair waits until nobody has worked for {wait}"
            )
        return self._next_repair is not None or self.settings.stop

    def _weigh(self, report: Report, attempt: Attempt, ended: bool) -> AppliedRepair | None:
        with caught("repair"):  # It must not cost the verdict or the job's status.
            return self.fixer.next_repair(report, attempt.bundle, ended)
        return None

    def _tick(self, agents: Agents, number: int) -> str | None:
        if self.fixer.tick(agents):
            self._announce(number, "The job trains.")
        if self.fixer.halted:
            self._next_repair = None
            return "It takes up a second GPU in one process."
        return None

    def _announce(self, number: int, summary: str) -> None:
        self.audience.deliver(Report(status="busy", summary=summary, job=JobState(attempt=number)), False)

    def _finish(self, result: AttemptResult) -> int:
        if self.fixer.repairs and result.report.bundle:
            conclude(result.bundle, Path(result.report.bundle))  # Again, with the last outcomes.
        self.audience.deliver(result.report, result.aloud or self.fixer.halted is not None)
        return STOPPED if self.fixer.halted else result.status

    def _subfolder(self, number: int) -> Path | None:
        """Evidence belongs to one attempt."""
        with suppress(OSError):
            if self.folder:
                (self.folder / str(number)).mkdir()
                return self.folder / str(number)
        return None

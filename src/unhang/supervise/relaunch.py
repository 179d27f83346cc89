"""The attempts of `unhang run --fix`: launch, watch, repair and launch again."""

import signal
from contextlib import suppress
from pathlib import Path

from unhang.collect.agents import Agents
from unhang.diagnose.store import conclude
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
        try:
            with self.signals.between_jobs():
                self.fixer.before_launch(can_see_inside=self.folder is not None)
        except Exception as error:
            self.audience.tell(f"no repairs before the launch, after an internal error: {error!r}")

    def _attempt(self, number: int) -> int | None:
        """The status to exit with, or None to launch again."""
        folder, self._next_repair = self._subfolder(number), None
        launch, env = self.fixer.launch, self.fixer.environment(folder)
        attempt = Attempt(launch.argv, env, folder, self.settings, self.audience, self.signals)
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
        if survivors := attempt.processes.stop(self.settings.grace_s):  # A crash can leave ranks behind.
            self.audience.tell(f"not launching again: processes {survivors} would not die")
            return result.status
        with self.signals.between_jobs():
            repaired = self.fixer.relaunch_with(self._next_repair)
        if not repaired:
            result.aloud = False
            return self._finish(result)
        self.audience.tell(f"launching the job again (attempt {number + 1})")
        return None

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
        try:
            return self.fixer.next_repair(report, attempt.bundle, ended)
        except Exception as error:  # It must not cost the verdict or the job's status.
            self.audience.tell(f"no repair, after an internal error: {error!r}")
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

"""One launch of a job, watched until it ends or is stopped."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from unhang.collect.agents import Agents
from unhang.collect.bounded import within
from unhang.collect.redact import redact_argv
from unhang.model.bundle import Bundle
from unhang.model.live import Watch
from unhang.model.report import Finding, Report, Unavailable
from unhang.supervise.output import Output
from unhang.supervise.process_tree import ProcessTree
from unhang.supervise.settings import Audience, Settings
from unhang.supervise.signals import Signals

if TYPE_CHECKING:
    from unhang.supervise.shared import Team

TICK_S = 1.0
STOPPED = 124
EVIDENCE = ("watch", "texts", "machines", "members", "unavailable")
MOST_WITHDRAWN = 20
OVERSLEPT_S = 5  # A longer gap between ticks means that we were suspended too.


@dataclass
class AttemptResult:
    status: int  # What unhang should exit with.
    report: Report
    bundle: Bundle
    aloud: bool  # Whether a person has yet to be shown this report.
    spans_nodes: bool = False  # Other supervisors have a part in the job.


class Attempt:
    def __init__(
        self,
        argv: list[str],
        env: dict[str, str],
        folder: Path | None,
        settings: Settings,
        audience: Audience,
        signals: Signals,
    ) -> None:
        """Starts the job at once. All that is not needed for that is imported afterwards."""
        self.settings, self.audience, self.signals = settings, audience, signals
        self.bundle = Bundle(command="run", argv=redact_argv(argv))
        self.agents = None
        with suppress(OSError):
            self.agents = Agents(folder) if folder else None
        self.output = Output(folder)
        self.processes = ProcessTree(argv, self.agents.environment(env) if self.agents else env, self.output)
        signals.job = self.processes.process
        signals.has_job.set()
        self.wants_stop: Callable[[Report], bool] = lambda _: settings.stop
        self.veto: Callable[[Agents], str | None] = lambda _: None  # A reason to end the attempt at once.
        self._inspect = threading.Thread(target=self._inspect_machine, args=(argv, env), daemon=True)
        self.alarm: Report | None = None  # The hang or the doubt that was last announced.
        self._seen_as: object = None  # What it looked like before the job's output was read.
        self._said: set[str] = set()
        self.faults: dict[str, Unavailable] = {}
        self.quiet = False
        self.team: Team | None = None
        self.whole: Bundle | None = None  # Every node's evidence, while this one leads.
        self._launch = (argv, env)

    def watch(self) -> AttemptResult:
        from unhang.diagnose.clocks import Clocks
        from unhang.diagnose.store import new_bundle_path
        from unhang.diagnose.watcher import Watcher

        self.watcher, self.clocks = (
            Watcher(self.processes.pids, self.processes.process.pid, self.agents),
            Clocks(),
        )
        self.watcher.output_bytes = self.output.total_bytes
        self.path = new_bundle_path("run")
        self.bundle.watch = self.evidence = Watch(
            nodes=[self.watcher.node],
            stall_after_s=self.settings.report_after_s,
            max_busy_s=self.settings.max_busy_s,
        )
        if self.settings.shared_dir or "SLURM_JOB_ID" in self._launch[1]:
            from unhang.supervise.shared import Team

            self.team = Team.form(self, *self._launch)
        try:
            result = self._watch()
            result.spans_nodes = self.team is not None and self.team.spans_nodes
            return result
        finally:
            if self.team:
                self.team.leave()

    def _watch(self) -> AttemptResult:
        ticked_at = time.monotonic()
        while not self.processes.ended.wait(0 if self.team and self.team.has_waited() else TICK_S):
            if self._inspect.ident is None:
                self._inspect.start()
            try:
                if time.monotonic() - ticked_at > OVERSLEPT_S:
                    self.watcher.forget()
                    self.clocks.moved()
                    if self.team:
                        self.team.forget()
                if result := self._tick():
                    return result
            except Exception as error:
                self.faults["watcher"] = Unavailable("watcher", f"failed with {error!r}; please report this")
            ticked_at = time.monotonic()
        return self.team.finish() if self.team else self.finish()

    def _tick(self) -> AttemptResult | None:
        self.processes.reap()
        if self.watcher.poll():
            self._moved()
        if self.agents and (reason := self.veto(self.agents)):
            self.watcher.evidence()
            self.whole = None
            self.conclude()
            return self.stop(reason)
        sampled = self.watcher.is_due(self.quiet) and self.sample()
        if self.team and self.team.decides():
            return self.team.work(TICK_S)
        if not sampled:
            return None
        report = self._judge()
        if report.status == "hung" and self._is_news(report):
            if not self.sample(deep=True):  # History and gradients are too costly to ask of a healthy job.
                return None
            report = self._judge()
        return None if self.processes.ended.is_set() else self.act(report)

    def sample(self, deep: bool = False) -> bool:
        """Whether there are now two snapshots, with no counter moved between them."""
        self.watcher.sample(deep)
        if self.watcher.poll():
            self._moved()
        return self.watcher.node.before is not None

    @property
    def _times(self) -> Watch:
        return (self.whole and self.whole.watch) or self.evidence

    def _judge(self) -> Report:
        from unhang.rules.verdict import judge

        self.watcher.evidence()
        self.quiet = self.clocks.observe(self.evidence).is_quiet
        self.bundle.texts = []
        self.list_unavailable()
        return judge(self.bundle)

    def list_unavailable(self) -> None:
        self.bundle.unavailable = [*self.watcher.sampler.unavailable.values(), *self.faults.values()]

    def act(self, report: Report) -> AttemptResult | None:
        if report.status in ("ok", "busy"):
            if not self.quiet:
                self.withdraw()
            self._mention_wait(report)
            return None
        if self._is_news(report):
            self._seen_as = verdict_key(report)
            self.alarm = report = self.conclude()
            stopping = self.is_time_to_stop(report) and not self.hold(report)
            # A dying job prints pages, so a report that comes with a stop is shown after them.
            self._deliver(report, aloud=not stopping)
        if not self.is_time_to_stop(report):
            return None
        if hold := self.hold(report):
            self._say_once(f"not stopping the job: {hold}")
            return None
        return self.team.stop_all(report) if self.team and self.whole else self.stop(report.summary)

    def _is_news(self, report: Report) -> bool:
        return self.alarm is None or verdict_key(report) not in (verdict_key(self.alarm), self._seen_as)

    def is_time_to_stop(self, report: Report) -> bool:
        if report.status != "hung" or not self.wants_stop(report) or self.signals.ending:
            return False
        top = report.findings[0]
        overdue = self._times.quiet_s >= self.settings.stop_after_s
        return top.confidence == "proven" or top.cause == "slow-rank" or overdue

    def hold(self, report: Report) -> str | None:
        if not self.settings.force and any(finding.cause == "p2p-broken" for finding in report.findings):
            return "with broken peer-to-peer, that has frozen whole machines; --force stops it anyway"
        return report.hold

    def stop(self, reason: str) -> AttemptResult:
        """The verdict is frozen first, so that the errors of a dying job cannot change it."""
        self.audience.tell(f"stopping the job. {reason}")
        self.end_processes()
        return AttemptResult(STOPPED, self.save_frozen(), self.bundle, aloud=True)

    def end_processes(self) -> None:
        self.bundle.job.stopped_by_unhang = True
        if survivors := self.processes.stop(self.settings.grace_s):
            self.audience.tell(
                f"processes {survivors} would not die, even by SIGKILL; a driver or a mount holds them"
            )
        self.output.drain()

    def save_frozen(self) -> Report:
        from unhang.diagnose.store import conclude

        for name in EVIDENCE:
            setattr(self.bundle, name, getattr(self._frozen, name))
        return conclude(self.bundle, self.path)

    def conclude(self, with_output: bool = True) -> Report:
        from copy import copy, deepcopy

        from unhang.diagnose.store import conclude

        if self.whole:
            self._frozen = copy(self.bundle)
            for name in EVIDENCE:
                setattr(self._frozen, name, getattr(self.whole, name))
        else:
            if with_output:
                self.read_output()
            self.list_unavailable()
            self._frozen = deepcopy(self.bundle)
        return conclude(self._frozen, self.path)

    def read_output(self) -> None:
        try:
            from unhang.collect.inputs import text_from_bytes

            data = within(5, self.output.excerpt)
            name = f"the job's output on {self.watcher.node.host}" if self.team else "the job's output"
            self.bundle.texts = [text_from_bytes(name, data)] if data.strip() else []
        except Exception as error:
            self.faults["output"] = Unavailable("the job's output", repr(error))

    def finish(self) -> AttemptResult:
        from unhang.rules.verdict import judge

        self.output.drain()
        status = self.processes.status or 0
        self.bundle.job.exit_code = status
        if self.alarm and self.alarm.status == "hung" and self.signals.ending and not self.watcher.poll():
            # It was ended by hand while it hung.
            return AttemptResult(status, self.save_frozen(), self.bundle, aloud=False)
        if self.watcher.poll() or not status:
            self.withdraw(deliver=False)
        node = self.watcher.evidence()
        node.ended, node.exit_code, node.signalled = (
            True,
            self.processes.process.returncode,
            self.signals.ending,
        )
        self.clocks.stamp(self.evidence)
        self.bundle.texts = []
        healthy = judge(self.bundle).status == "ok"
        if not healthy:
            self._inspect_done()
        report = self.conclude(with_output=not healthy)
        concerns_us = any(agent.torch for agent in node.departed) or any(
            f.confident and f.cause != "rank-crashed" for f in report.findings
        )
        return AttemptResult(
            status, report, self.bundle, aloud=bool(report.findings) and not healthy and concerns_us
        )

    def _moved(self) -> None:
        self.clocks.moved()
        self.signals.note_progress()
        self.quiet = False
        if self.team:
            self.team.moved()
        else:
            self.withdraw()

    def withdraw(self, deliver: bool = True) -> None:
        alarm, self.alarm = self.alarm, None
        if alarm is None:
            return
        wrong: list[Finding] = [finding for finding in alarm.findings if finding.confident]
        self.bundle.withdrawn = (self.bundle.withdrawn + wrong)[-MOST_WITHDRAWN:]
        if deliver:
            self.audience.tell("the job is moving again; the verdict above is withdrawn")
            self.clocks.stamp(self.evidence)
            self._deliver(self.conclude(with_output=False), aloud=False)

    def _deliver(self, report: Report, aloud: bool) -> None:
        self.audience.deliver(report, aloud)
        if self.team:
            self.team.publish(report)

    def _mention_wait(self, report: Report) -> None:
        """One line for a long wait on a busy rank, and one more when the others' timeout comes near."""
        near = "timeout" in report.summary
        waiting = any(row.waits_for_ranks for row in report.processes)
        if (
            report.status == "busy"
            and waiting
            and (near or self._times.still_s >= self.settings.report_after_s)
        ):
            where = [
                row.location and row.location.function for row in report.processes if row.waits_for_ranks
            ]
            if self._say_once(f"busy, not hung. {report.summary}", key=f"{near} {where[0]}"):
                self._deliver(report, aloud=False)

    def _say_once(self, line: str, key: str | None = None) -> bool:
        if (key or line) in self._said or len(self._said) > 100:
            return False
        self._said.add(key or line)
        self.audience.tell(line)
        return True

    def _inspect_machine(self, argv: list[str], env: dict[str, str]) -> None:
        """The passive checks run beside the job's start. They warn and never block."""
        try:
            from unhang.diagnose.preflight import inspect_for, warnings

            machine = inspect_for(argv, env)
            self.bundle.machines = [machine]
            for finding in warnings(machine):
                self.audience.tell(
                    f"warning: {finding.summary.rstrip('.')} ({finding.cause}); see unhang doctor"
                )
        except Exception as error:
            self.faults["machine"] = Unavailable(
                "machine checks", f"failed with {error!r}; please report this"
            )

    def _inspect_done(self) -> None:
        if self._inspect.ident is not None:
            self._inspect.join(2)


def verdict_key(report: Report | None) -> object:
    """What makes a verdict a new one."""
    if report is None:
        return None
    top = report.findings[0] if report.findings else None
    sure = top is not None and top.confident
    return (report.status, (top.cause, top.ranks, top.confidence) if top and sure else None)

"""An attempt's part in a job that spans machines: it answers the leader, or leads."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy

from msgspec.structs import replace

from unhang.cluster.exchange import Exchange
from unhang.cluster.folder import GuardedFolder, shared_dir
from unhang.cluster.gather import RoundResult
from unhang.cluster.join import different_jobs
from unhang.cluster.member import describe, with_ranks
from unhang.cluster.messages import DEEP, LAST, Answer, SharedVerdict, State, home_key, is_part, is_whole
from unhang.diagnose.clocks import Clocks
from unhang.facts.slim import slim
from unhang.model.bundle import Bundle
from unhang.model.cluster import Member
from unhang.model.report import Report, Unavailable
from unhang.rules.verdict import judge
from unhang.supervise.attempt import STOPPED, Attempt, AttemptResult, verdict_key

MOVING_S = 2.0
QUIET_PAUSE_S, BUSY_PAUSE_S = 1.0, 3.0
FOLDER_TIMEOUT_S = 10.0
# Long enough to find that another node is dead, and shorter than Slurm's default KillWait.
FINAL_WAIT_S, SIGNALLED_WAIT_S = 25.0, 10.0
LEAVING_S = 2.0
MOST_WITH_OUTPUT = 64  # In a larger job, nodes send neither their output nor their machine's readings.


class Team:
    @classmethod
    def form(cls, attempt: Attempt, argv: list[str], env: Mapping[str, str]) -> "Team | None":
        """None where there can be no other supervisor."""
        node = attempt.watcher.node
        member = describe(node.host, node.root, argv, env)
        step = member.step
        if step and os.path.basename(argv[0]) == "srun":
            attempt.audience.tell(
                "only srun can be seen from here; put unhang inside: srun unhang run -- ..."
            )
        elif attempt.settings.shared_dir or (step and (step.tasks > 1 or step.job_nodes > 1)):
            return cls(attempt, member, env)
        return None

    def __init__(self, attempt: Attempt, member: Member, env: Mapping[str, str]) -> None:
        self.attempt = attempt
        number = attempt.bundle.job.attempt
        self._folder = folder = GuardedFolder(shared_dir(attempt.settings.shared_dir))
        self.exchange = Exchange(folder, lambda member: home_key(member, env, number), member)
        self.clocks = Clocks()  # The whole job's.
        self._moved_at = time.monotonic() - MOVING_S
        self._error = ""
        self._waited = self._led = False
        self._last: RoundResult | None = None  # Only while nothing has moved since.
        self._heard: SharedVerdict | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()

    def _exchange(self) -> None:
        """All that touches the folder happens in this thread, which may block for ever."""
        while True:
            leaving = self.exchange.heartbeat.left
            try:
                self.exchange.step(time.monotonic())
                if leaving:
                    self.exchange.leave()
                self._error = ""
            except Exception as error:
                self._error = (error.strerror or str(error)) if isinstance(error, OSError) else repr(error)
            if leaving:
                return
            self._wake.wait(5 if self._error else self.exchange.interval_s)
            self._wake.clear()

    def _update(self, **changes: object) -> None:
        heartbeat = replace(self.exchange.heartbeat, **changes)
        if heartbeat != self.exchange.heartbeat:
            self.exchange.heartbeat = heartbeat
            self._wake.set()

    def moved(self) -> None:
        self._moved_at = time.monotonic()
        heartbeat = self.exchange.heartbeat
        if heartbeat.state == "still":
            self._update(state="moving", moves=heartbeat.moves + 1)
        self._last = self.attempt.whole = None
        self.attempt.withdraw()

    @property
    def spans_nodes(self) -> bool:
        heartbeat = self.exchange.heartbeat
        return not heartbeat.alone and (is_part(heartbeat.member) or self.exchange.heard_at is not None)

    def forget(self) -> None:
        """We were suspended, and so was the job: that time does not count."""
        self._last = None

    def has_waited(self) -> bool:
        """Whether the last tick has used up its time."""
        waited, self._waited = self._waited, False
        return waited

    def decides(self) -> bool:
        """Whether verdicts now come from the job's leader, and not from this node's view alone."""
        self._describe()
        attempt, exchange, now = self.attempt, self.exchange, time.monotonic()
        trouble = self._error or ("no answer" if now - self._folder.answered_at > FOLDER_TIMEOUT_S else "")
        attempt.faults.pop("shared", None)
        if trouble and not exchange.heartbeat.alone:
            reason = (
                f"{exchange.folder.root.parent}: {trouble}; give --shared-dir one that all nodes can write"
            )
            attempt.faults["shared"] = Unavailable("shared folder", reason)
        led = exchange.heard_at is not None and now - exchange.heard_at < exchange.patience_s
        if trouble or exchange.heartbeat.alone or not (led or exchange.may_lead):
            attempt.whole = self._last = None
            self._led = False
            self._echo(False)
            return False
        return True

    def _describe(self) -> None:
        attempt, heartbeat = self.attempt, self.exchange.heartbeat
        alive, departed = (attempt.agents.alive, attempt.agents.departed) if attempt.agents else ({}, [])
        member = with_ranks(heartbeat.member, list(alive.values()), departed, attempt.watcher.node)
        for machine in attempt.bundle.machines:
            if machine.python and machine.python.nccl:
                member = replace(member, versions={**member.versions, "NCCL": machine.python.nccl.version})
        state: State = "moving" if time.monotonic() - self._moved_at < MOVING_S else "still"
        alone = member.world_size is not None and is_whole([member])
        self._update(member=member, alone=alone, state="ended" if heartbeat.state == "ended" else state)
        attempt.bundle.members = [member]

    def work(self, seconds: float) -> AttemptResult | None:
        """Answer and decide without delay, for as long as a tick lasts."""
        self._waited = True
        if not self.exchange.asked:
            seconds, self._waited = 0, False
        deadline = time.monotonic() + seconds
        while True:
            self._answer()
            if result := self._lead() if self.exchange.leading else self._follow():
                return result
            if time.monotonic() >= deadline or self.attempt.processes.ended.wait(0.2):
                return None

    def _answer(self) -> None:
        attempt, asked, heartbeat = self.attempt, self.exchange.asked, self.exchange.heartbeat
        if (
            asked in ("", heartbeat.answered)
            or heartbeat.state != "still"
            or attempt.watcher.node.before is None
        ):
            return
        close = asked.endswith(DEEP)
        if not close or attempt.sample(deep=True):
            attempt.watcher.evidence()
            self._send(asked, with_output=close)

    def _send(self, round: str, with_output: bool) -> None:
        attempt, member = self.attempt, self.exchange.heartbeat.member
        attempt.clocks.stamp(attempt.evidence)
        attempt.list_unavailable()
        ranks = member.world_size or (member.step.tasks if member.step else 0)
        bundle = Bundle(
            command="run",
            watch=deepcopy(replace(attempt.evidence, nodes=[slim(attempt.watcher.node, ranks)])),
            members=[member],
            unavailable=attempt.bundle.unavailable,
        )
        if with_output and (member.step is None or member.step.tasks <= MOST_WITH_OUTPUT):
            attempt.read_output()
            bundle.texts, bundle.machines = attempt.bundle.texts, attempt.bundle.machines
        self.exchange.answer = Answer(round=round, bundle=bundle)
        self._update(answered=round, **({"state": "ended"} if round == LAST else {}))

    def _follow(self) -> AttemptResult | None:
        attempt, verdict, heartbeat = self.attempt, self.exchange.verdict, self.exchange.heartbeat
        self._led, self._last, attempt.whole, attempt.alarm = False, None, None, None
        attempt.quiet = self.exchange.quiet and bool(self.exchange.asked)
        if verdict is None or verdict is self._heard or verdict is self.exchange.own_verdict:
            return None
        self._heard = verdict
        self._echo(True)
        attempt.bundle.withdrawn = verdict.report.withdrawn
        report = self._as_ours(verdict.report)
        if heartbeat.state == "ended":
            covered = self.exchange.id in verdict.ended and (verdict.final or report.status == "hung")
            if covered:
                return self._result(attempt.processes.status or 0, report)
        # Our ranks may have died of the others' being stopped, which also moves their counters.
        judged = verdict.moves.get(self.exchange.id)
        in_force = judged == heartbeat.moves or (judged is not None and heartbeat.state == "ended")
        if verdict.stop and in_force and attempt.wants_stop(report):
            return self._obey(verdict)
        if verdict.stop:
            report.job.stopped_by_unhang = False
        attempt.audience.deliver(report, aloud=False)
        return None

    def _obey(self, verdict: SharedVerdict) -> AttemptResult:
        attempt = self.attempt
        attempt.bundle.job.stopped_by_unhang = True
        report = self._as_ours(verdict.report)
        attempt.audience.deliver(report, aloud=False)
        step = self.exchange.heartbeat.member.step
        if step is None or step.tasks == 1:
            attempt.audience.tell(f"stopping the job; the report is printed on {verdict.host}")
        self._send(LAST, with_output=False)
        attempt.end_processes()
        # With --kill-on-bad-exit, Slurm would kill the leader before it has printed.
        self._wait(lambda: self.exchange.leader_left or self.exchange.leading, attempt.settings.grace_s + 5)
        return self._result(STOPPED, report)

    def _echo(self, on: bool) -> None:
        """Reports that only repeat the leader's go to files, and to no webhook."""
        self.attempt.audience.follows = on

    def _as_ours(self, report: Report) -> Report:
        return replace(report, job=replace(self.attempt.bundle.job))

    def _result(self, status: int, report: Report, aloud: bool = False) -> AttemptResult:
        return AttemptResult(status, report, self.attempt.bundle, aloud)

    def _lead(self) -> AttemptResult | None:
        attempt, exchange = self.attempt, self.exchange
        if not self._led:
            if result := self._follow():  # The last leader's last word.
                return result
            earlier = self._heard.report if self._heard else None
            attempt.alarm = earlier if earlier and earlier.status in ("hung", "inconclusive") else None
            self._led = True
            self._echo(False)
        if not exchange.asked and self._last:  # Another node moves.
            self._last = None
            self._withdraw()
        if (gathered := exchange.gathered) is None:
            return None
        try:
            return self._judge(gathered)
        finally:
            exchange.gathered = None
            self._wake.set()

    def _withdraw(self) -> None:
        attempt = self.attempt
        attempt.whole, attempt.quiet, self.exchange.quiet, self.exchange.deep = None, False, False, False
        if attempt.alarm:
            attempt.watcher.forget()  # Its own snapshots alone would look like a wait for unseen ranks.
            attempt.withdraw()

    def _judge(self, gathered: RoundResult) -> AttemptResult | None:
        attempt, exchange, began = self.attempt, self.exchange, time.monotonic()
        whole, watch = gathered.bundle, gathered.bundle.watch
        assert watch is not None
        last, self._last = self._last, gathered
        unmoved = last is not None and gathered.moves.items() <= last.moves.items()
        if last and any(last.moves.get(name, count) != count for name, count in gathered.moves.items()):
            self._withdraw()
        if not unmoved:
            self.clocks.moved(ago_s=watch.still_s)
        if clash := different_jobs(watch.nodes):
            whole.unavailable.append(Unavailable("shared folder", f"it mixes different {clash}"))
        attempt.whole = whole
        if gathered.all_ended:
            return self._close(gathered)
        attempt.quiet = exchange.quiet = self.clocks.observe(watch).is_quiet
        report = judge(whole)
        # Nodes look at different moments. Only a second look by all shows that they were stuck at once.
        confirmed = unmoved and gathered.round.endswith(DEEP)
        news = report.status in ("hung", "inconclusive") and verdict_key(report) != verdict_key(attempt.alarm)
        decisive = news or (attempt.is_time_to_stop(report) and not attempt.hold(report))
        exchange.deep = decisive and not confirmed
        pause_s = QUIET_PAUSE_S if attempt.quiet and attempt.alarm is None else BUSY_PAUSE_S
        exchange.pause_s = 0 if exchange.deep else max(pause_s, 10 * (time.monotonic() - began))
        if exchange.deep or clash:
            return None
        result = attempt.act(report)
        if (
            result is None
            and exchange.id in gathered.ended
            and attempt.alarm
            and attempt.alarm.status == "hung"
        ):
            return self._result(attempt.processes.status or 0, self._as_ours(attempt.alarm))
        return result

    def _close(self, gathered: RoundResult) -> AttemptResult:
        attempt = self.attempt
        report = attempt.conclude()
        attempt.audience.deliver(report, aloud=self._local.aloud or any(f.confident for f in report.findings))
        self.publish(report, final=True)
        return self._result(attempt.processes.status or 0, attempt.save_frozen())

    def publish(self, report: Report, stop: bool = False, final: bool = False) -> None:
        if not self._led:
            return
        self.exchange.own_verdict = SharedVerdict(
            id=os.urandom(6).hex(),
            report=report,
            host=self.exchange.heartbeat.member.host,
            stop=stop,
            final=final,
            moves=self._last.moves if self._last else {},
            ended=self._last.ended if self._last else [],
        )
        self._wake.set()
        if stop or final:
            self._wait(lambda: self.exchange.delivered, FOLDER_TIMEOUT_S)

    def stop_all(self, report: Report) -> AttemptResult:
        attempt, ended = self.attempt, self.exchange.heartbeat.state == "ended"
        attempt.bundle.job.stopped_by_unhang = True
        self.publish(attempt.conclude(), stop=True)
        if not ended:
            self._send(LAST, with_output=False)
        result = attempt.stop(report.summary)
        attempt.audience.deliver(result.report, aloud=True)
        return self._result((attempt.processes.status or 0) if ended else STOPPED, result.report)

    def finish(self) -> AttemptResult:
        """The job has ended here. If it went badly, the cause may be on another node."""
        attempt = self.attempt
        attempt.bundle.job.exit_code = status = attempt.processes.status or 0
        attempt.watcher.poll()
        heard = self._heard if not self._led else None
        if heard and heard.report.status == "hung" and attempt.signals.ending:
            self._send(LAST, with_output=False)
            return self._result(status, self._as_ours(heard.report))
        if heard and not status:
            attempt.alarm = heard.report
        led, self._led, attempt.whole = self._led, False, None
        frozen = attempt.alarm is not None and attempt.alarm.status == "hung" and attempt.signals.ending
        self._local = local = attempt.finish()
        self._describe()
        self._send(LAST, with_output=local.report.status != "ok")
        if local.report.status == "ok" or frozen or not self.decides():
            return local
        self._led = led
        self._echo(True)
        attempt.audience.deliver(local.report, aloud=False)  # In case we are killed while we wait.
        self._echo(not led)
        deadline = time.monotonic() + (SIGNALLED_WAIT_S if attempt.signals.ending else FINAL_WAIT_S)
        signalled = attempt.signals.ending
        with suppress(Exception):
            while time.monotonic() < deadline and attempt.signals.ending == signalled and self.decides():
                if result := self._lead() if self.exchange.leading else self._follow():
                    return result
                time.sleep(0.1)
        self._echo(False)
        return local

    def leave(self) -> None:
        self._update(left=True)
        self._thread.join(LEAVING_S)
        self._folder.close()

    def _wait(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)

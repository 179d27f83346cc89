"""The supervisor's side of the files through which agents report."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from unhang.collect.bounded import within
from unhang.collect.files import injob_path, write_atomically
from unhang.collect.redact import allowed_env, redact_text
from unhang.collect.system import system
from unhang.model.live import Agent

ANSWER_TIMEOUT_S = 2.0
SOURCE_TIMEOUT_S = 2.0
MOST_DEPARTED = 256
BACKENDS = ("gloo", "nccl")
_decode = msgspec.json.Decoder(Agent).decode


class Agents:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.alive: dict[int, Agent] = {}
        self.departed: list[Agent] = []
        self._versions: dict[str, tuple[int, int]] = {}
        self._requests = 0
        self._refreshed_at = 0.0
        (folder / "request").touch()

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        """The job's environment, with what loads the agent."""
        paths = [str(injob_path("agent")), *filter(None, [env.get("PYTHONPATH")])]
        added = {"PYTHONPATH": os.pathsep.join(paths), "UNHANG_AGENT_DIR": str(self.folder)}
        # Unnamed, NCCL's threads that spin while they wait for the network look like work.
        return {"NCCL_SET_THREAD_NAME": "1", **env, **added, **system.agent_settings()}

    def refresh(self) -> bool:
        """Read what is new, and tell whether any process has got further."""
        moved, last_seen, self._refreshed_at = False, self._refreshed_at, time.time()
        try:
            names = [name for name in os.listdir(self.folder) if name.endswith(".status")]
        except OSError:
            return False
        for name in names:
            pid = int(name.partition(".")[0])
            ended = system.cpu_s(pid) is None  # Asked first, so that its last word is not missed.
            if agent := self._read_if_new(name):
                moved |= self._has_got_further(agent)
                self._load_calls(agent)
                self.alive[pid] = agent
            if ended:
                self._retire(pid, last_seen)
        return moved

    def ask(self, pids: Iterable[int], deep: bool = False) -> dict[int, Agent]:
        """Stacks from those that answer in time. `deep` adds their calls, which only a stall justifies."""
        self._requests += 1
        waiting, answers = set(pids), {}
        request = self.folder / "request"
        try:
            write_atomically(request, f"{self._requests}{' deep' * deep}".encode())
        except OSError:
            return {}
        deadline = time.monotonic() + ANSWER_TIMEOUT_S * (2 if deep else 1)
        while waiting and time.monotonic() < deadline:
            time.sleep(0.05)
            for pid in list(waiting):
                answer = self._read_if_new(f"{pid}.detail")
                if answer and abs(answer.answered) == self._requests:  # Negative while more is to come.
                    answers[pid] = answer
                if (answer and answer.answered == self._requests) or system.cpu_s(pid) is None:
                    waiting.remove(pid)
        with suppress(OSError):  # So that a process that resumes later is not made to answer.
            write_atomically(request, b"")
        for answer in answers.values():
            self._has_got_further(answer)
            self._load_calls(answer)
        return answers

    def _has_got_further(self, agent: Agent) -> bool:
        """Since its last status. Also sets the time at which it last did, which only we know."""
        earlier = self.alive.get(agent.pid)
        if earlier and earlier.started != agent.started:  # An exec, or the pid was used again.
            earlier = None
        further = agent.progress != (earlier.progress if earlier else 0)
        agent.moved = earlier.moved if earlier and not further else agent.written
        return further

    def _load_calls(self, agent: Agent) -> None:
        for backend in filter(agent.recorders.__contains__, BACKENDS):
            from unhang.collect.dump_loader import load

            try:
                dump = load((self.folder / f"{agent.pid}.{backend}").read_bytes(), history=True)
            except OSError as error:
                dump = str(error)
            if isinstance(dump, str):
                agent.has_recorder = False
                agent.problems.append(f"its recorder: {dump}")
            else:
                dump.backend = backend
                agent.dumps.append(dump)

    def _read_if_new(self, name: str) -> Agent | None:
        try:
            status = os.stat(self.folder / name)
            if self._versions.get(name) == (version := (status.st_ino, status.st_mtime_ns)):
                return None
            agent = _decode((self.folder / name).read_bytes())
        except (OSError, msgspec.DecodeError):
            return None
        self._versions[name] = version
        agent.env = allowed_env(agent.env)
        for error in (agent.error, *agent.thread_errors, *(thread.handling for thread in agent.threads)):
            if error:
                error.message = redact_text(error.message)
        return agent

    def _retire(self, pid: int, last_seen: float) -> None:
        agent = self.alive.pop(pid, None)
        # Loader workers come and go by the thousand, and say nothing of the job.
        if agent and (agent.rank is not None or agent.error or agent.child_exits or agent.progress):
            # A sudden death is dated to before it, so that the errors which it causes come later.
            agent.written = agent.written if agent.exiting else max(agent.written, last_seen)
            self.departed.append(agent)
            if error := agent.error:
                from unhang.collect.source import annotate_stack

                with suppress(TimeoutError):
                    within(SOURCE_TIMEOUT_S, lambda: annotate_stack(error.frames))
            with suppress(OSError):  # Its parent may not yet know how it ended, and tells only of our own.
                (self.folder / f"{pid}.gone").touch()
        self._remove(*(f"{pid}.{kind}" for kind in ("status", "detail", *BACKENDS)))
        if len(self.departed) > MOST_DEPARTED:
            oldest = next((each for each in self.departed if each.rank is None), self.departed[0])
            self.departed.remove(oldest)
            self._remove(f"{oldest.pid}.gone")

    def _remove(self, *names: str) -> None:
        for name in names:
            self._versions.pop(name, None)
            with suppress(OSError):
                (self.folder / name).unlink()

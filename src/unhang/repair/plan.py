"""What a repair is, and what a planner may know. Planning changes nothing."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from unhang.model.live import Agent, Process, Watch
from unhang.model.report import Fix
from unhang.repair.source import ScriptFacts, read_source


class Refusal(Exception):
    """No safe repair. The message says why, as the end of a sentence."""


@dataclass
class JobCommand:
    """How the job is started. Repairs change this, and never the user's files."""

    argv: list[str]
    env: dict[str, str]
    in_job: set[str] = field(default_factory=set)  # Repairs that the agent carries out.


@dataclass
class Situation:
    launch: JobCommand
    watch: Watch | None = None  # The last attempt; None before the first.
    stack_files: tuple[str, ...] = ()  # The user's files that were seen running.
    has_agent: bool = True  # False where it has no folder to report to.

    @cached_property
    def source(self) -> ScriptFacts:
        return read_source(self.launch.argv, self.stack_files)

    @property
    def processes(self) -> list[Process]:
        nodes = self.watch.nodes if self.watch else []
        return [p for node in nodes if node.after for p in node.after.processes if not p.outside]

    @property
    def agents(self) -> list[Agent]:
        departed = [agent for node in self.watch.nodes for agent in node.departed] if self.watch else []
        return [process.agent for process in self.processes if process.agent] + departed

    @property
    def hides_from_agent(self) -> bool:
        """Whether the command starts a Python that ignores PYTHONPATH, by which the agent loads."""
        words = [*self.launch.argv, *self.source.shell_words]
        ignores = any(
            re.search(r"python[\d.]*(\.exe)?$", program)
            and re.fullmatch(r"-[bBdOqsuvP]*[IES][a-zA-Z]*", flag)
            for program, flag in pairwise(words)
        )
        return (
            ignores
            or not self.has_agent
            or any(word.startswith("PYTHONPATH=") and "PYTHONPATH" not in word[11:] for word in words)
        )

    def require_free(self, variable: str) -> None:
        """Refuse a variable that the script would set again."""
        if line := self.source.sets.get(variable):
            raise Refusal(f"{line.place} sets {variable} itself, so change it there: {line.text}")
        for process in self.processes:
            at_start = process.env.get(variable)
            if process.agent and at_start and process.agent.env.get(variable, at_start) != at_start:
                raise Refusal(f"the job changes {variable} itself after it starts, so change it there")


@dataclass(kw_only=True)
class Plan:
    action: str  # An imperative phrase.
    by_hand: list[Fix]  # The same repair, for a person to paste.
    permanent: str  # What to say once it has worked.
    cause: str = ""
    env: dict[str, str] = field(default_factory=dict)
    argv: list[str] | None = None
    in_job: tuple[str, ...] = ()
    prepare: Callable[[], None] | None = None  # Its work on this machine. Raises Refusal or OSError.
    preload: Path | None = None  # A library that every rank must be seen to map.

    def apply(self, launch: JobCommand) -> None:
        if self.prepare:
            self.prepare()
        argv = self.argv or launch.argv
        # `env NAME=old python ...` would undo the setting.
        launch.argv = [_with_setting(word, self.env) for word in argv[: _settings_end(argv)]]
        launch.argv += argv[_settings_end(argv) :]
        launch.env.update(self.env)
        launch.in_job.update(self.in_job)


def effective_env(launch: JobCommand) -> dict[str, str]:
    """The job's variables, with those of a leading `env NAME=value`."""
    words = launch.argv[: _settings_end(launch.argv)]
    return launch.env | dict(word.split("=", 1) for word in words if "=" in word)


def _settings_end(argv: list[str]) -> int:
    if os.path.basename(argv[0]) != "env":
        return 0
    return next((index for index, word in enumerate(argv) if index and "=" not in word), len(argv))


def _with_setting(word: str, env: dict[str, str]) -> str:
    name, equals, _ = word.partition("=")
    return f"{name}={env[name]}" if equals and name in env else word

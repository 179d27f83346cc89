"""The passive checks that go with a job's start. They warn, and never stand in its way."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

import msgspec

from unhang.collect.machine.packages import python_of, read_python
from unhang.collect.machine.survey import survey
from unhang.model.errors import InputError
from unhang.model.live import Node
from unhang.model.machine import Machine, Python
from unhang.model.report import Finding


def inspect_for(argv: Sequence[str], env: Mapping[str, str]) -> Machine:
    """Read what bears on a command. It returns within 8 s, and raises nothing for a bad command."""
    env = {**env, **_assignments(argv)}

    def find_python() -> Python | None:
        named = python_of(argv, env)
        # A shell script most often runs the Python on its PATH, unless that one has no torch.
        executable = named or python_of(["python"], env) or python_of(["python3"], env)
        try:
            python = read_python(executable, env) if executable else None
        except InputError:
            return None
        return python if named or (python and python.torch) else None

    machine = survey(env, find_python)
    if python := machine.python:
        from unhang.rules.machine.software import concerns

        machine.build_locks = [found for found in machine.build_locks if concerns(python, found)]
    return machine


def inspect_behind(node: Node) -> list[Machine]:
    """The machine under a job that is already running, if that job uses a GPU."""
    users = [process for process in node.after.processes if process.has_cuda] if node.after else []
    # The samples have asked NVML already, and the job's own NCCL is in them.
    return [survey({**os.environ, **users[0].env}, lambda: None, ask_nvml=False)] if users else []


def warnings(machine: Machine) -> list[Finding]:
    """What is worth a line before the job has shown any trouble, worst first."""
    from unhang.rules.verdict import machine_findings

    python = machine.python
    if python and not python.torch:
        return []
    if python and not python.cuda:  # It cannot touch a GPU, whatever is wrong with them.
        env = {name: value for name, value in machine.env.items() if not name.startswith("NCCL_")}
        machine = msgspec.structs.replace(
            machine, hardware=None, nvml=None, kernel_log=[], env=env, nccl_conf={}
        )
    return [finding for finding in machine_findings(machine) if finding.confident]


def _assignments(argv: Sequence[str]) -> dict[str, str]:
    """The variables of `env NAME=VALUE ... COMMAND`."""
    if not argv or argv[0].rsplit("/", 1)[-1] != "env":
        return {}
    words = takewhile(lambda word: re.match(r"\w+=", word), argv[1:])
    return {name: value for name, _, value in (word.partition("=") for word in words)}

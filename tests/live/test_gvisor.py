"""gVisor writes 0 for a process's flags and exit code. The kernel is faked here, at the reading of `stat`."""

import os
import sys

import psutil
import pytest

from tests.support.harness import wait_for
from unhang.collect.agents import Agents
from unhang.collect.snapshot import Sampler
from unhang.collect.system import linux, procfs, system
from unhang.model.live import Process

FORKS = """
    import multiprocessing, time
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,)).start()
"""


@pytest.fixture(params=[True, False], ids=["gVisor", "Linux"])
def on_gvisor(request, monkeypatch):
    def blanked(folder):
        name, fields = procfs.stat_fields(folder)
        return name, ["0" if index in (6, 49) else field for index, field in enumerate(fields)]

    if request.param:
        monkeypatch.setattr(linux, "stat_fields", blanked)
    return request.param


def test_a_zombies_exit_code_is_unknown_and_not_0(lab, on_gvisor):
    child = psutil.Process(lab.start(["sh", "-c", "exit 3"]).pid)
    wait_for(lambda: child.status() == psutil.STATUS_ZOMBIE, "its exit")
    system.add_details(found := Process(pid=child.pid, state="Z"), child, None)
    assert found.exit_code == (None if on_gvisor else 3)


def test_a_forked_child_is_known_as_one(lab, on_gvisor):
    (folder := lab.folder / "agents").mkdir()
    agents = Agents(folder)
    env = {**agents.environment(dict(os.environ)), "UNHANG_AGENT_THREAD": "1"}
    parent = lab.start([sys.executable, lab.script(FORKS)], env=env)

    def both_have_reported():
        agents.refresh()
        return len(agents.alive) == 2

    wait_for(both_have_reported, "the agents")
    seen = Sampler(agents).take(list(agents.alive)).processes
    assert sorted((each.pid != parent.pid, each.forked) for each in seen) == [(False, False), (True, True)]

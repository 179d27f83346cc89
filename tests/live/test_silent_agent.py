"""An agent that cannot answer is waited for once, and is asked again as soon as it can."""

import signal
import subprocess
import sys

import pytest

from tests.support.harness import wait_for
from unhang.collect.agents import Agents
from unhang.collect.snapshot import Sampler

# PyDLL keeps the GIL during its calls.
JOB = """
import ctypes, os, signal, time
from unhang_agent import service, state
state.facts["rank"] = 0
service.current.start()
os.read(0, 1)
{blocks}
time.sleep(1000)
"""
BLOCKS = {
    "holds the GIL": "ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)",
    "is suspended": "os.kill(os.getpid(), signal.SIGSTOP)",
}


@pytest.mark.parametrize("how", BLOCKS)
def test_nobody_waits_twice_for_a_process_that(lab, monkeypatch, how):
    (folder := lab.folder / "agents").mkdir()
    agents, asked = Agents(folder), []
    argv = [sys.executable, "-c", JOB.format(blocks=BLOCKS[how])]
    process = lab.start(argv, env=agents.environment({}), stdin=subprocess.PIPE, bufsize=0)
    wait_for(lambda: agents.refresh() or any(each.thread_tid for each in agents.alive.values()), "the agent")
    sampler, ask = Sampler(agents), agents.ask
    monkeypatch.setattr(agents, "ask", lambda pids, deep: asked.append(pids) or ask(pids, deep))

    def is_silent(deep=False):
        asked.clear()
        (seen,) = sampler.take([process.pid], deep).processes
        return seen.agent_silent

    process.stdin.write(b"1")
    wait_for(lambda: is_silent() and not asked, "a sample that does not wait")
    assert is_silent(deep=True)
    assert not asked
    process.stdin.write(b"2")
    process.send_signal(signal.SIGCONT)
    wait_for(lambda: not is_silent(), "an answer")
    assert asked == [[process.pid]]

"""--fix launches a job again only on evidence that it had done nothing. Each job ends on a taken port."""

import socket
import sys
import textwrap

import pytest

from tests.repair.support import fix, outcomes

pytestmark = pytest.mark.slow
START = """\
import os, subprocess, sys, tempfile, torch
print("LAUNCHED", flush=True)
model = torch.nn.Linear(2, 2)
"""
END = "\ntorch.distributed.init_process_group('gloo', rank=0, world_size=1)\n"
WORK = {
    "a stage without the agent": (
        'subprocess.run([sys.executable, "-c", "import torch"], env={**os.environ, "PYTHONPATH": "."})',
        "could not see",
    ),
    "inference": ("for _ in range(500):\n    model(torch.ones(2))", "run its model"),
    "compiled inference": ("torch.compile(model, backend='eager')(torch.ones(2))", "run its model"),
    "results": ("print(0.93, file=open('scores.csv', 'a'), flush=True)", "scores.csv"),
    "a checkpoint": ("torch.save(model.state_dict(), 'best.pt')", "best.pt"),
    "a checkpoint that is moved into place": (
        "handle, name = tempfile.mkstemp(dir='.')\ntorch.save(model, name)\nos.replace(name, 'last.pt')",
        "last.pt",
    ),
    "results from a child without torch": (
        'subprocess.run([sys.executable, \'-c\', \'open("tokens.bin", "w").write("1")\'])',
        "tokens.bin",
    ),
}
SETTING_UP = """
    model(torch.ones(2))
    for name in ("train.log", "training_options.json", "hparams.yaml", tempfile.mkdtemp() + "/x.bin"):
        print("lr 0.1", file=open(name, "w"), flush=True)
    subprocess.run("echo started >> history.csv; seq 100000 | sort > sorted.txt", shell=True)
    subprocess.run([sys.executable, "-c", "pass"])
    """


def launch(lab, middle, *flags):
    script = lab.script(START + textwrap.dedent(middle) + END)
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
        return fix(lab, [sys.executable, script], *flags, env=env)


@pytest.mark.parametrize(("work", "words"), WORK.values(), ids=WORK)
def test_work_forbids_a_relaunch(lab, work, words):
    status, report = launch(lab, work)
    assert (status, outcomes(report), lab.output().count("LAUNCHED\n")) == (
        1,
        [("port-in-use", "skipped")],
        1,
    )
    assert words in report["repairs"][0]["reason"]


@pytest.mark.quick
def test_logs_settings_and_shells_are_no_work(lab):
    status, report = launch(lab, SETTING_UP)
    assert (status, outcomes(report)) == (0, [("port-in-use", "worked")])


def test_restarts_allows_it(lab):
    status, report = launch(lab, WORK["inference"][0], "--restarts", "1")
    assert (status, outcomes(report)) == (0, [("port-in-use", "worked")])


def test_a_process_that_the_crash_left_behind_finishes_its_work_first(lab):
    work = "import time; end = time.time() + 8\\nwhile time.time() < end: pass\\nprint('FINISHED')"
    status, _ = launch(lab, f'subprocess.Popen([sys.executable, "-c", "{work}"])', "--stall-after", "60")
    assert status == 0
    assert lab.output().index("FINISHED\n") < lab.output().index("launching the job again")

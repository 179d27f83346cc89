"""The job behaves as it does without unhang. Most tests run it both ways and compare."""

import fcntl
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import psutil
import pytest

from tests.support.harness import UNHANG, wait_for
from tests.support.jobs import job

RUN = [*UNHANG, "run", "--"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
COUNTS_SIGNALS = """
    import os, signal, sys, time
    def note(number, _):
        os.write(1, b"got %d\\n" % number)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, note)
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit(7))
    print("ready", flush=True)
    while True:
        time.sleep(0.05)
    """


def outcome(lab, argv, **options):
    process = lab.start(argv, **{**PIPES, **options})
    return (*process.communicate(timeout=120), process.returncode)


class Terminal:
    def __init__(self, lab, argv):
        self.fd, theirs = pty.openpty()
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", 30, 97, 0, 0))
        os.set_blocking(self.fd, False)
        take_terminal = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # noqa: E731
        self.process = lab.start(argv, stdin=theirs, stdout=theirs, stderr=theirs, preexec_fn=take_terminal)
        os.close(theirs)
        self.seen = b""

    def read(self):
        with suppress(OSError):
            while data := os.read(self.fd, 65536):
                self.seen += data
        return self.seen

    def answer(self, prompt, keys):
        wait_for(lambda: prompt in self.read(), prompt)
        os.write(self.fd, keys)

    def finish(self):
        wait_for(lambda: self.read() is not None and self.process.poll() is not None)
        return self.read(), self.process.returncode


def test_bytes_streams_and_status_are_the_jobs_own(lab):
    script = lab.script("""
        import os, sys
        sys.stdout.buffer.write(bytes(range(256)) * 20_000)
        os.write(2, b"\\r\\x1b[31mno newline")
        print(sys.stdin.read(), sys.argv[1:], sys.stdout.isatty(), sys.path, os.listdir("/proc/self/fd"))
        sys.exit(42)
        """)
    argv = [sys.executable, script, "--json", "a b", ""]
    assert outcome(lab, [*RUN, *argv]) == outcome(lab, argv)


@pytest.mark.slow
def test_torch_gives_the_same_results_and_tracebacks(lab):
    body = """
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        for batch in DataLoader(torch.randn(8, 4), shuffle=True, num_workers=1):
            torch.compile(model, backend="eager")(batch).sum().backward()
        print(model.weight.grad.tolist(), [thread.name for thread in threading.enumerate()][:1])
        next(iter(DataLoader([1], collate_fn=lambda _: torch.ones(2, requires_grad=True).backward())))
        """
    argv = job(lab, body, launcher="single")[1]
    out, err, status = outcome(lab, [*RUN, *argv])
    assert (out, err.partition(b"unhang: failed")[0], status) == outcome(lab, argv)
    assert b"scalar outputs" in err


def test_a_terminal_stays_a_terminal(lab):
    script = lab.script("""
        import os, sys, tqdm
        print(os.isatty(1), os.isatty(2), os.get_terminal_size(), "\\x1b[32mgreen\\x1b[0m")
        list(tqdm.tqdm(range(3), disable=None, mininterval=99, bar_format="{bar}{n}"))
        print("hello", input("name? "))
        breakpoint()
        print("end")
        """)
    screens = []
    for argv in ([sys.executable, script], [*RUN, sys.executable, script]):
        terminal = Terminal(lab, argv)
        terminal.answer(b"name? ", b"Ada\n")
        terminal.answer(b"(Pdb) ", b"c\n")
        screens.append(terminal.finish())
    assert screens[0] == screens[1]
    assert b"columns=97" in screens[1][0]


def test_a_resized_terminal_reaches_the_job(lab):
    script = lab.script(
        "import os, time\nprint('ready')\nwhile os.get_terminal_size().columns != 55:\n    time.sleep(0.05)"
    )
    terminal = Terminal(lab, [*RUN, sys.executable, script])
    terminal.answer(b"ready", b"")
    fcntl.ioctl(terminal.fd, termios.TIOCSWINSZ, struct.pack("4H", 30, 55, 0, 0))
    assert terminal.finish()[1] == 0


def test_each_signal_arrives_once_however_it_was_sent(lab):
    terminal = Terminal(lab, [*RUN, sys.executable, lab.script(COUNTS_SIGNALS)])
    pid = terminal.process.pid
    terminal.answer(b"ready", b"\x03")
    wait_for(lambda: b"got 2" in terminal.read())
    # Signals are passed on in order, so the arrival of each shows that the last was not sent again.
    os.kill(pid, signal.SIGUSR1)
    wait_for(lambda: b"got 10" in terminal.read())
    os.killpg(pid, signal.SIGTERM)
    wait_for(lambda: b"got 15" in terminal.read())
    os.kill(pid, signal.SIGUSR2)
    screen, status = terminal.finish()
    assert ([screen.count(b"got %d" % number) for number in (2, 10, 15)], status) == ([1, 1, 1], 7)


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to unhang", "to the group"])
def test_every_signal_but_a_few_arrives_once(lab, send):
    kept = "KILL STOP TSTP TTIN TTOU CHLD PIPE XFSZ SEGV BUS FPE ILL"
    numbers = sorted(
        set(map(int, signal.valid_signals())) - {getattr(signal, f"SIG{n}") for n in kept.split()}
    )
    numbers = numbers[:-27] + numbers[-2:]  # A sample of the real-time ones, since each takes its time.
    script = lab.script(f"""
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, {numbers})
        print("ready", flush=True)
        while True:
            print(int(signal.sigwait({numbers})), flush=True)
        """)
    process = lab.start([*RUN, sys.executable, script], **PIPES)
    assert process.stdout.readline() == b"ready\n"
    for number in numbers[:-1]:
        send(process.pid, number)
        assert int(process.stdout.readline()) == number
    # Signals are passed on in order, so any second copy comes before this one. It is a new one, since
    # two of a kind that are pending together arrive as one.
    process.send_signal(signal.SIGRTMAX)
    assert int(process.stdout.readline()) == signal.SIGRTMAX
    assert {signal.SIGXCPU, signal.SIGURG, signal.SIGRTMAX} <= set(numbers)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_ends_the_job_gives_128_plus_its_number(lab, number):
    process = lab.start([*RUN, "sh", "-c", "echo ready; exec sleep 1000"])
    wait_for(lambda: "ready" in lab.output())
    process.send_signal(number)
    assert (lab.finish(process), lab.output(), lab.processes()) == (128 + number, "ready\n", [])


def test_under_nohup_a_hang_up_is_ignored(lab):
    process = lab.start(["nohup", *RUN, sys.executable, lab.script(COUNTS_SIGNALS)])
    wait_for(lambda: "ready" in lab.output())
    os.killpg(process.pid, signal.SIGHUP)
    process.send_signal(signal.SIGUSR2)
    assert lab.finish(process) == 7


def test_an_existing_sitecustomize_still_runs(lab):
    (lab.folder / "site").mkdir()
    lab.script("import builtins\nbuiltins.theirs = 'ran'", "site/sitecustomize.py")
    code = "import sitecustomize; print(theirs, sitecustomize.__file__)"
    env = {"PYTHONPATH": str(lab.folder / "site")}
    assert outcome(lab, [*RUN, sys.executable, "-c", code], env=env) == outcome(
        lab, [sys.executable, "-c", code], env=env
    )


def test_a_script_without_a_first_line_runs_as_in_a_shell(lab):
    lab.script("echo hello $1", "plain").chmod(0o755)
    assert outcome(lab, [*RUN, "./plain", "there"]) == (b"hello there\n", b"", 0)


def test_a_daemon_that_the_job_leaves_neither_holds_unhang_nor_loses_its_output(lab):
    late = "(while [ ! -e go ]; do sleep 0.1; done; echo late) &"
    process = lab.start([*RUN, "sh", "-c", late], **PIPES)
    assert lab.finish(process) == 0
    (lab.folder / "go").touch()
    assert process.stdout.read() == b"late\n"


def test_the_job_and_its_output_survive_the_death_of_unhang(lab):
    body = 'print("ready", flush=True)\nwhile not os.path.exists("go"):\n    time.sleep(0.1)\ndist.barrier()'
    process = lab.start([*RUN, *job(lab, body)[1]], env={"TMPDIR": str(lab.folder)}, **PIPES)
    process.stdout.readline()
    process.kill()
    process.wait()
    (lab.folder / "go").touch()
    assert process.stdout.read().count(b"DONE") == 2


@pytest.mark.slow
def test_stop_leaves_no_process_and_no_lock_of_the_jobs_own(lab):
    body = """
        from torch.utils.file_baton import FileBaton
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.mkdir(f"build{me}")
        baton = FileBaton(f"build{me}/lock")
        baton.try_acquire()
        subprocess.run("setsid sleep 1000 &", shell=True)
        dist.recv(torch.ones(1), 1 - me)
        """
    (lab.folder / "lock").touch()
    assert lab.run(job(lab, body, launcher="torchrun")[1])[0] == 124
    assert lab.processes() == []
    assert list(lab.folder.rglob("lock")) == [lab.folder / "lock"]


@pytest.mark.slow
def test_memory_and_disk_stay_bounded_under_a_gigabyte_of_output(lab):
    flood = "yes 'a line of a training log' | head -c 1000000000; touch printed; read _"
    (scratch := lab.folder / "tmp").mkdir()
    process = lab.start(
        [*RUN, "sh", "-c", flood],
        env={"TMPDIR": str(scratch)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    )
    wait_for((lab.folder / "printed").exists)
    sizes = []
    for each in lab.processes():
        with suppress(psutil.Error):
            sizes.append(each.memory_info().rss)
    assert max(sizes) < 80e6
    assert sum(path.stat().st_size for path in scratch.glob("*/output")) < 2e6
    process.communicate(b"\n")
    assert (process.returncode, list(scratch.iterdir())) == (0, [])

"""Healthy jobs that look hung, one or more for each rule that keeps a healthy job safe."""

import http.server
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from tests.support.harness import free_port, torchrun, wait_for
from tests.support.jobs import job

pytestmark = pytest.mark.slow
STALL_AFTER_S = 3
LONG_S = 10  # Well past the point where a job as idle as it looks would have been stopped.
STOP = ("--on-hang", "stop", "--stall-after", str(STALL_AFTER_S))

HEALTHY = {
    "a long call in C": f"""
        import hashlib
        end = time.monotonic() + {LONG_S} * me
        while time.monotonic() < end:
            hashlib.pbkdf2_hmac("sha256", b"a", b"b", 3_000_000)
        dist.barrier()
        """,
    "asynchronous calls in opposite orders": f"""
        groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * me]
        first = dist.barrier(groups[0], async_op=True)
        compute({LONG_S})
        dist.barrier(groups[1])
        first.wait()
        """,
    "a thread that makes the missing call": f"""
        groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * me]
        def later():
            compute({LONG_S})
            dist.barrier(groups[1])
        thread = threading.Thread(target=later)
        thread.start()
        dist.barrier(groups[0])
        thread.join()
        """,
    "join, from different lines": f"""
        model = DDP(torch.nn.Linear(4, 1))
        with model.join():
            for step in range(2 + 2 * me):
                loss = model(torch.ones(2, 4)).sum()
                compute({LONG_S} * (step == 3))
                loss.backward()
        """,
    "a grandchild at work": f"""
        if me == 0:
            burn = "import time\\nend = time.time() + {LONG_S}\\nwhile time.time() < end: pass"
            subprocess.run(["sh", "-c", '"$0" -c "$1"; true', sys.executable, burn])
        dist.barrier()
        """,
    "a checkpoint on a slow disk": f"""
        with open(f"checkpoint{{me}}", "wb", buffering=0) as file:
            for _ in range({LONG_S} * 4 * me):
                file.write(bytes(50_000))
                time.sleep(0.25)
        dist.barrier()
        """,
    "a live build": f"""
        from torch.utils.file_baton import FileBaton
        baton = FileBaton("lock")
        if me == 0:
            baton.try_acquire()
        dist.barrier()
        if me == 0:
            compute({LONG_S})
            baton.release()
        else:
            baton.wait()
        dist.barrier()
        """,
    "a lock whose holder works": f"""
        from filelock import FileLock
        with FileLock("cache.lock"):
            compute({LONG_S} / 2)
        dist.barrier()
        """,
    "a thread that holds a lock and works": f"""
        lock = threading.Lock()
        lock.acquire()
        threading.Thread(target=lambda: (compute({LONG_S} * me), lock.release())).start()
        with lock:
            dist.barrier()
        """,
    "a slow pipeline": f"""
        for _ in range({LONG_S}):
            if me == 0:
                time.sleep(1)
                dist.send(torch.ones(2), 1)
            else:
                dist.recv(torch.ones(2), 0)
        """,
    "slow steps on one rank alone": f"""
        weight = torch.ones(2, requires_grad=True)
        for _ in range({LONG_S} * me):
            time.sleep(1)
            weight.sum().backward()
        dist.barrier()
        """,
    "a busy loader worker": f"""
        for batch in DataLoader([0], num_workers=1, collate_fn=lambda _: compute({LONG_S} * me)):
            dist.barrier()
        """,
    "an upload after the work": f"""
        dist.barrier()
        threading.Thread(target=compute, args=({LONG_S} * me,)).start()
        """,
    "a short pause after long work": """
        compute(20 * me)
        time.sleep(1.5)
        dist.barrier()
        """,
    "bursts of work between pauses": f"""
        for _ in range({LONG_S} // 2 * me):
            time.sleep(1.5)
            compute(0.7)
        dist.barrier()
        """,
    "a receive from any rank, after one sender has left": f"""
        if me == 0:
            for _ in range(2):
                dist.recv(torch.ones(1))
        else:
            compute({LONG_S} * (me - 1))
            dist.send(torch.ones(1), 0)
        """,
    "a thread with none of the user's frames": f"""
        import concurrent.futures, hashlib
        group, pool = dist.new_group(), concurrent.futures.ThreadPoolExecutor(1)
        began = time.monotonic()
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", 100_000)
        rounds = int(100_000 * {LONG_S} / (time.monotonic() - began))
        pool.submit(hashlib.pbkdf2_hmac, "sha256", b"a", b"b", rounds * me + 1)
        saved = pool.submit(dist.barrier, group)
        if me == 0:
            saved.result()
        dist.barrier()
        """,
    "errors that are only printed": f"""
        print("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB", file=sys.stderr)
        compute({LONG_S} / 2 * me)
        dist.barrier()
        """,
}
QUICK = ("asynchronous calls in opposite orders", "a checkpoint on a slow disk", "a slow pipeline")


def assert_untouched(lab, status):
    report = lab.report()
    assert (status, report["status"], report["withdrawn"]) == (0, "ok", []), lab.output()
    assert not [finding for finding in report["findings"] if finding["confidence"] != "possible"]
    assert "DONE" in lab.output()


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * (n in QUICK)) for n in HEALTHY])
def test_no_alarm(lab, name):
    assert_untouched(
        lab,
        lab.run(job(lab, HEALTHY[name], size=3 if "any rank" in name else 2)[1], stall_after=STALL_AFTER_S)[
            0
        ],
    )


def test_a_trickling_download(lab):
    server = socket.create_server(("127.0.0.1", 0))

    def trickle():
        with server, server.accept()[0] as client:
            for _ in range(LONG_S * 2):
                client.send(b"x" * 50)
                time.sleep(0.5)

    threading.Thread(target=trickle, daemon=True).start()
    body = f"if me:\n    socket.create_connection({server.getsockname()}).makefile().read()\ndist.barrier()"
    assert_untouched(lab, lab.run(job(lab, body)[1], stall_after=STALL_AFTER_S)[0])


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
def test_short_requests(lab, connection):
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.wfile.write(f"HTTP/1.1 204 OK\r\nConnection: {connection}\r\n\r\n".encode())
            self.close_connection = connection == "close"

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        body = f"""
            import http.client
            service = http.client.HTTPConnection(*{server.server_address})
            for part in range({LONG_S} * me):
                service.request("GET", f"/{{part}}")
                service.getresponse().read()
                time.sleep(1)
            dist.barrier()
            """
        assert_untouched(lab, lab.run(job(lab, body)[1], stall_after=STALL_AFTER_S)[0])
        server.shutdown()


@pytest.mark.parametrize(
    "reader",
    [
        f"i=0; while [ $i -lt {LONG_S * 2} ]; do read line; sleep 0.5; i=$((i+1)); done; cat",
        '"$PYTHON" -c "import sys, time\nfor n, line in enumerate(sys.stdin): '
        f'print(line); time.sleep(0.5 * (n < {LONG_S * 2}))"',
    ],
    ids=["a shell's loop", "Python"],
)
def test_output_to_a_slow_reader(lab, reader):
    _, argv = job(lab, 'for _ in range(3000 * me):\n    print("x" * 80)\ndist.barrier()')
    argv = ["sh", "-c", f'"$@" | ({reader})', "sh", *argv]
    assert_untouched(lab, lab.run(argv, stall_after=STALL_AFTER_S, env={"PYTHON": sys.executable})[0])


def test_a_rank_that_is_late_because_it_works(lab):
    top = f'compute({LONG_S} * (os.environ["RANK"] == "0"))'
    assert_untouched(
        lab, lab.run(job(lab, "pass", launcher="shell", top=top)[1], stall_after=STALL_AFTER_S)[0]
    )


def test_a_second_torchrun_that_is_late_because_it_works(lab):
    script, _ = job(lab, "pass", launcher="torchrun")
    work = f"import time\nend = time.time() + {LONG_S}\nwhile time.time() < end: pass"
    both = f'PET_NODE_RANK=0 "$@" & "$1" -c "{work}"; PET_NODE_RANK=1 "$@"; wait'
    argv = ["sh", "-c", both, "sh", *torchrun(script, 1, "--nnodes=2")]
    assert_untouched(lab, lab.run(argv, stall_after=STALL_AFTER_S)[0])


def test_a_build_lock_held_by_a_working_process_outside_the_job(lab):
    owner = lab.script(
        """
        import os, time
        fd = os.open("lock", os.O_CREAT | os.O_EXCL)
        while not os.path.exists("waiting"):
            time.sleep(0.05)
        end = time.time() + LONG
        while time.time() < end:
            pass
        os.close(fd)
        os.remove("lock")
        """.replace("LONG", str(LONG_S)),
        "owner.py",
    )
    lab.start([sys.executable, owner])
    wait_for((lab.folder / "lock").exists)
    body = 'from torch.utils.file_baton import FileBaton\nopen("waiting", "w")\nFileBaton("lock").wait()'
    assert_untouched(lab, lab.run(job(lab, body, launcher="single")[1], stall_after=STALL_AFTER_S)[0])


def test_a_restart_with_a_slow_teardown(lab):
    script = lab.script(f"""
        import os, signal, time
        import torch.distributed as dist
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store{{attempt}}", rank=rank, world_size=2)
        dist.barrier()
        if attempt == "0":
            time.sleep({LONG_S} * rank)
            raise ValueError("a passing fault")
        print("DONE")
        """)
    assert_untouched(lab, lab.run(torchrun(script, 2, "--max-restarts=1"), stall_after=STALL_AFTER_S)[0])


def test_an_idle_web_ui(lab):
    body = f"""
        import http.server
        model = torch.nn.Linear(2, 2)
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
        threading.Timer({LONG_S}, server.shutdown).start()
        server.serve_forever()
        """
    assert_untouched(lab, lab.run(job(lab, body, launcher="single")[1], stall_after=STALL_AFTER_S)[0])


def test_a_prompt_on_a_terminal_is_reported_but_never_stopped(lab):
    ours, theirs = pty.openpty()
    _, argv = job(lab, 'if me == 0:\n    input("go? ")\ndist.barrier()', launcher="torchrun")
    process = lab.watch(argv, *STOP, stdin=theirs)
    wait_for(lambda: "not stopping the job: it is at a prompt" in lab.output())
    assert lab.report()["findings"][0]["cause"] == "waiting-for-input"
    os.write(ours, b"y\n")
    assert lab.finish(process) == 0
    assert (lab.report()["status"], [f["cause"] for f in lab.report()["withdrawn"]]) == (
        "ok",
        ["waiting-for-input"],
    )


def test_a_job_that_is_suspended_as_a_whole(lab):
    process = lab.watch(
        job(lab, "dist.barrier()\nsignal.raise_signal(signal.SIGSTOP)\ndist.barrier()")[1], *STOP
    )
    stopped = wait_for(
        lambda: len(found := [p for p in lab.processes() if p.status() == "stopped"]) == 2 and found
    )
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(LONG_S)
    for each in stopped:
        each.send_signal(signal.SIGCONT)
    assert_untouched(lab, lab.finish(process))


def test_a_node_that_sees_part_of_the_world_blames_nobody_and_stops_nothing(lab):
    script, _ = job(
        lab, 'while me and not os.path.exists("go"):\n    time.sleep(0.1)\ndist.barrier()', launcher="shell"
    )
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    lab.start([sys.executable, script], env={**env, "RANK": "1"})
    process = lab.watch([sys.executable, script], *STOP, env={**env, "RANK": "0"})
    report = wait_for(lab.report)
    assert report["status"] == "inconclusive"
    assert not any(finding["ranks"] for finding in report["findings"])
    assert "other nodes" in [item["source"] for item in report["unavailable"]]
    (lab.folder / "go").touch()
    assert_untouched(lab, lab.finish(process))


@pytest.mark.quick
def test_without_on_hang_stop_a_hung_job_is_only_reported(lab):
    process = lab.watch(job(lab, "dist.recv(torch.ones(1), 1 - me)")[1])
    report = wait_for(lab.report)
    assert (report["status"], report["job"]["stopped_by_unhang"]) == ("hung", False)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(3)


def test_a_long_wait_on_a_busy_rank_gets_one_line_and_a_warning_of_the_timeout(lab):
    body = """
        group = dist.new_group(timeout=timedelta(seconds=40))
        while me and not os.path.exists("go"):
            compute(0.1)
        dist.barrier(group)
        """
    process = lab.watch(job(lab, body)[1], *STOP)
    wait_for(lambda: "Their timeout ends the job in" in lab.output())
    (lab.folder / "go").touch()
    assert_untouched(lab, lab.finish(process))
    assert lab.output().count("busy, not hung. Rank 1 is computing") <= 2

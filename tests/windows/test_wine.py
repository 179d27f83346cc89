"""unhang on real Windows CPython and torch, under Wine."""

import json
import os
import subprocess
import termios
from fcntl import ioctl

import pytest

from tests.support.harness import marked_line, wait_for
from tests.windows.wine import JOBS, PYTHON, windows_path
from unhang.diagnose.explain import explain
from unhang.report.shells import pasteable

pytestmark = pytest.mark.slow
STOP = ("--grace", "1")  # No --stall-after: these hangs are proven, and Wine is slow to load torch.


@pytest.mark.timeout(900)
def test_a_rank_cannot_relink_a_loaded_plugin(wine):
    """MSVC is a stand-in. torch, ninja, the loaded .pyd and the blocked pipe are real."""
    wine.install_compiler()
    wine.env["TORCH_EXTENSIONS_DIR"] = windows_path(wine.folder / "extensions")
    job = JOBS / "late_plugin.py"
    done = wine.unhang("run", "--fix", *STOP, "--", PYTHON, windows_path(job), timeout=600)
    said, report = done.stderr.decode(), wine.report()
    assert (done.returncode, report["status"], report["job"]["attempt"]) == (0, "ok", 2), said
    assert [(r["cause"], r["outcome"]) for r in report["repairs"]] == [("extension-build-race", "worked")]
    assert "unhang: hung" in said
    assert "LNK1104: cannot open file '_speedups.pyd'" in said
    assert f"late_plugin.py:{marked_line(job, '# rank 1 fails here')} in plugin" in said
    plugins = {line.partition(" trained with ")[2] for line in done.stdout.decode().splitlines()}
    assert len(plugins) == 2


def test_bytes_input_and_status_pass_through(wine):
    code = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); sys.exit(-1073741819)"
    wrapper = "import subprocess, sys; print(hex(subprocess.call(sys.argv[1:])), file=sys.stderr)"
    with wine.start("-c", wrapper, PYTHON, "-m", "unhang", "run", "--", PYTHON, "-c", code) as process:
        output, errors = process.communicate(b"\xff\r\n\x00\n", timeout=200)
    assert (output, errors.split()[-1]) == (b"\xff\r\n\x00\n", b"0xc0000005")
    assert wine.unhang("run", "--", "nonesuch").returncode == 127


def test_a_batch_file_is_found_on_the_path(wine):
    (wine.folder / "bin").mkdir()
    (wine.folder / "bin/go.bat").write_text("@exit 7\r\n")
    wine.env["WINEPATH"] = windows_path(wine.folder / "bin")
    assert wine.unhang("run", "--", "go").returncode == 7


def test_a_stop_reaches_a_process_whose_parent_has_gone(wine, lab):
    lab.script(
        """
        import os, subprocess, sys, time
        import psutil
        from unhang.supervise.process_tree import ProcessTree
        from unhang.supervise.output import Output

        orphan = "import os, time; open('orphan', 'w').write(str(os.getpid())); time.sleep(300)"
        parent = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {orphan!r}])"
        job = ProcessTree([sys.executable, "-c", parent], dict(os.environ), Output(None))
        job.ended.wait()
        while not (os.path.exists("orphan") and open("orphan").read()):
            time.sleep(0.1)
        pid = int(open("orphan").read())
        print(pid in job.pids(), job.stop(1), psutil.pid_exists(pid))
        """
    )
    done = wine.python("train.py")
    assert done.stdout.strip() == b"True [] False", done.stderr


def test_doctor_removes_a_stale_lock_from_the_usual_cache_and_spares_an_owned_one(wine):
    cache = wine.folder / "Zoë 中/torch_extensions/torch_extensions/Cache/py311_cpu"
    for name in ("stale", "owned"):
        (cache / name).mkdir(parents=True)
        (cache / name / "lock").touch()
    owned = windows_path(cache / "owned/lock")
    hold = "import os, sys; os.open(sys.argv[1], os.O_RDONLY); print(flush=True); input()"
    # Wine sets LOCALAPPDATA itself, so it has to be changed from inside.
    doctor = "import os, sys; os.environ['LOCALAPPDATA'] = sys.argv.pop(1); import unhang.__main__"
    with wine.start("-c", hold, owned) as owner:
        owner.stdout.readline()
        home = windows_path(wine.folder / "Zoë 中")
        done = wine.python("-c", doctor, home, "doctor", "--fix", "--json", "report.json")
        owner.communicate(b"\n")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [r["outcome"] for r in wine.report()["repairs"] if "stale" in r["action"]] == ["worked"]
    assert not (cache / "stale/lock").exists()
    assert (cache / "owned/lock").exists()
    assert "Zoë \\u4e2d".encode("cp1252") in done.stdout  # What the code page lacks is escaped.


def test_a_hang_on_a_lock_is_proven_and_its_bundle_reads_on_linux(wine, lab):
    (wine.folder / "lock").touch()
    script = lab.script("""
        from torch.utils.file_baton import FileBaton
        FileBaton("lock").wait()  # here
    """)
    done = wine.unhang("run", "--on-hang", "stop", *STOP, "--", PYTHON, "train.py")
    (top, *_) = wine.report()["findings"]
    assert (done.returncode, top["cause"], top["confidence"]) == (124, "stale-build-lock", "proven")
    assert top["location"]["line"] == marked_line(script)
    (bundle,) = (wine.folder / "state/bundles").iterdir()
    assert explain([str(bundle)]).findings[0].summary == top["summary"]
    assert wine.unhang("explain", windows_path(bundle)).returncode == 1


def test_attach_reads_a_job_and_leaves_it_running(wine):
    with wine.start("-c", "import os; print(os.getpid(), flush=True); input(); print('alive')") as job:
        pid = int(job.stdout.readline())
        done = wine.unhang("attach", pid)
        assert job.communicate(b"\n")[0].strip() == b"alive"
    assert done.returncode == 3, done.stderr  # py-spy does not start under Wine, and unknown is not healthy.
    assert "py-spy" in [item["source"] for item in wine.report()["unavailable"]]


def test_ctrl_c_reaches_the_job_once_and_its_status_is_kept(wine, lab):
    """Wine gives a process on a terminal a console, and turns ^C into that console's event."""
    lab.script("""
        import signal, sys, time
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        open("ready", "w").close()
        while not seen:
            time.sleep(0.1)
        time.sleep(2)
        sys.exit(40 + len(seen))
    """)
    keyboard, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    options = {"start_new_session": True, "preexec_fn": lambda: ioctl(0, termios.TIOCSCTTY, 0), **streams}
    watching = wine.start("-m", "unhang", "run", "--", PYTHON, "train.py", **options)
    wait_for((wine.folder / "ready").exists)
    os.write(keyboard, b"\x03")
    assert watching.wait(120) == 41
    os.close(keyboard)
    os.close(terminal)


def test_cmd_reads_back_a_pasted_command(wine):
    words = ["nccl>=2.26.5", "a b", "C:\\dir\\", "a&b|c", "(x)^", 'say "hi"', ""]
    (wine.folder / "echo.py").write_text(
        "import json, os, sys; print(json.dumps([os.environ['X'], *sys.argv[1:]]))"
    )
    (wine.folder / "go.bat").write_text(
        "@echo off\r\n" + pasteable([PYTHON, "echo.py", *words], {"X": "a & b"}, "cmd")
    )
    done = subprocess.run(
        ["wine", "cmd", "/c", "go.bat"], cwd=wine.folder, env=wine.env, input=b"", capture_output=True
    )
    assert json.loads(done.stdout) == ["a & b", *words]

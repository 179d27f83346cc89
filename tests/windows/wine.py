"""Runs Windows CPython under Wine, as tests/install/wine.sh sets it up."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support.harness import MARK

HOME = Path(os.environ.get("UNHANG_TOOLS") or Path.home() / ".cache/unhang-test-tools") / "wine"
PACKAGES = HOME / "python/Lib/site-packages"
SOURCE = Path(__file__).parents[2] / "src"
JOBS = Path(__file__).parent / "jobs"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


PYTHON = windows_path(HOME / "python/python.exe")


class Wine:
    def __init__(self, lab):
        assert (HOME / "prefix.done").exists(), "run tests/install/wine.sh, or make tools"
        self.folder = folder = lab.folder
        self.report = lab.report
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(Path.home()),
            MARK: lab.mark,  # So that the lab ends whatever is left.
            "LANG": "C.UTF-8",
            "WINEPREFIX": str(HOME / "prefix"),
            "WINEDEBUG": "-all",
            # Without these two, importing torch aborts under Wine.
            "WINEDLLOVERRIDES": "msvcp140,vcruntime140,vcruntime140_1,ucrtbase=n,b",
            "KMP_AFFINITY": "disabled",
            "PYTHONPATH": windows_path(SOURCE),
            "UNHANG_DEBUG": "1",
            "UNHANG_STATE_DIR": windows_path(folder / "state"),
            "UNHANG_CACHE_DIR": windows_path(folder / "cache"),
        }
        self._start_services()

    def start(self, *arguments, **options):
        # Wine gives Python no usable handle for a stream that is a file, so all three are pipes.
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = ["wine", PYTHON, *map(str, arguments)]
        return subprocess.Popen(argv, cwd=self.folder, env=self.env, **(streams | options))

    def _start_services(self):
        """Wine's own services are shared with other tests, so they must not carry this test's mark."""
        env = {name: value for name, value in self.env.items() if name != MARK}
        nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(["wineserver", "--persistent=30"], env=env, **nowhere)
        subprocess.run(["wine", "cmd", "/c", "exit"], env=env, **nowhere)

    def python(self, *arguments, timeout=240):
        with self.start(*arguments) as process:
            try:
                output, errors = process.communicate(timeout=timeout)
            finally:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def unhang(self, command, *arguments, **options):
        return self.python("-m", "unhang", command, "--json", "report.json", *arguments, **options)

    def install_compiler(self):
        """Real ninja.exe and torch, with jobs/msvc.py standing in for cl.exe, link.exe and where.exe."""
        tools = self.folder  # Only the current folder is searched before Wine's own, empty where.exe.
        shutil.copy(PACKAGES / "bin/ninja.exe", tools)
        for name in ("cl", "link", "where"):
            shutil.copy(PACKAGES / "setuptools/cli-64.exe", tools / f"{name}.exe")  # It runs NAME-script.py.
            (tools / f"{name}-script.py").write_text(f"#!{PYTHON}\n{(JOBS / 'msvc.py').read_text()}")
        self.env |= {"WINEPATH": windows_path(tools), "VSCMD_ARG_TGT_ARCH": "x64"}

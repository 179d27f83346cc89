"""Dumps through the command line."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest

from tests.support.dumps import Job


@pytest.mark.parametrize("packing", [None, "gztar", "zip"])
def test_a_folder_with_a_refused_and_an_empty_dump(tmp_path, packing):
    files = Job(8).wait([0, 1, 2, 3, 4, 5, 7]).files()
    files |= {"dumps/trace_2": pickle.dumps(print), "dumps/trace_4": b""}
    (tmp_path / "dumps").mkdir()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    given = shutil.make_archive(tmp_path / "packed", packing, tmp_path, "dumps") if packing else "dumps"
    argv = [sys.executable, "-m", "unhang", "explain", given, "--json", "-"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, timeout=120)
    report = json.loads(done.stdout)
    assert (done.returncode, report["findings"][0]["ranks"]) == (1, [6])
    assert [row["doing"] for row in report["processes"][2:5:2]] == ["left no dump", "left an empty dump"]
    assert any("builtins.print" in item["reason"] for item in report["unavailable"])

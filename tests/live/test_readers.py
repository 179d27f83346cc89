"""The small parsers behind a snapshot."""

import os
import socket
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import wait_for
from unhang.collect import source
from unhang.collect.bounded import run_helper, within
from unhang.collect.locks import inspect_lock
from unhang.collect.system import system, tcp
from unhang.facts.job.locks import is_ownerless
from unhang.model.live import Frame

PIECES = [
    "while x:",
    "for a in b:",
    "    ",
    "pass",
    "def f():",
    "(",
    ")",
    "#",
    '"',
    "\n",
    "\r\n",
    "\0",
    "\xff",
    "sleep(1)",
]


def annotated(folder, text, line):
    path = folder / f"{os.urandom(8).hex()}.py"
    path.write_bytes(text.encode("latin-1"))
    frame = Frame(file=str(path), line=line, function="f")
    source.annotate(frame)
    return frame


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.integers(-1, 8))
def test_any_source_gives_bounded_text_and_a_loop_around_the_line(tmp_path_factory, text, line):
    frame = annotated(tmp_path_factory.getbasetemp(), text, line)
    assert len(frame.source) <= source.MOST_TEXT
    assert frame.loop_lines is None or frame.loop_lines[0] <= line


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("f(\n    a,  # first\n    b,\n)\n", 1, ("f(a, b)", "", None)),
        ("while not w.done():\n    time.sleep(1)\nx\n", 2, ("time.sleep(1)", "not w.done()", (1, 2))),
        ("while not w.done():\n    train()\n", 2, ("train()", "", (1, 2))),
        ("for e in a:\n  for b in c:\n    f(\n)\n  g()\n", 3, ("f()", "", (2, 4))),
        ("for e in a:\n  def f():\n    g()\n", 3, ("g()", "", None)),
    ],
)
def test_statements_and_loops(tmp_path, text, line, expected):
    frame = annotated(tmp_path, text, line)
    assert (frame.source, frame.loop, frame.loop_lines) == expected


@given(st.ip_addresses(), st.integers(0, 65535))
def test_addresses_as_the_kernel_prints_them(address, port):
    words = struct.unpack(f"={len(address.packed) // 4}I", address.packed)
    text = "".join(f"{word:08X}" for word in words) + f":{port:04X}"
    assert tcp._address(text) == (str(getattr(address, "ipv4_mapped", None) or address), port)


def test_bytes_on_a_socket_are_counted():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        accepted = server.accept()[0]
        client.sendall(bytes(1234))
        accepted.recv(1234, socket.MSG_WAITALL)
        found = {each.remote: each for each in system.sockets([os.getpid()])[os.getpid()]}
        assert found[client.getsockname()].moved == 1234
        accepted.close()


def test_a_lock_is_ownerless_only_when_nobody_has_it_open_and_no_compiler_is_left(lab):
    path = lab.folder / "lock"
    with path.open("w"):  # This process is not listed among a file's users, so only the lease can tell.
        assert not is_ownerless(inspect_lock(str(path)))
    assert is_ownerless(inspect_lock(str(path)))
    (lab.folder / "cc1plus").symlink_to("/bin/sleep")
    compiler = lab.start(["./cc1plus", "1000"])
    assert wait_for(lambda: inspect_lock(str(path)).builders) == [compiler.pid]
    assert not is_ownerless(inspect_lock(str(path)))


def test_a_lock_on_a_network_filesystem_is_never_proven_ownerless(tmp_path, monkeypatch):
    """The mount's type is faked."""
    monkeypatch.setattr(system, "filesystem", lambda _: ("nfs4", False))
    (tmp_path / "lock").touch()
    assert not is_ownerless(inspect_lock(str(tmp_path / "lock")))


def test_what_blocks_is_abandoned(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with pytest.raises(TimeoutError):
        within(0.2, fifo.read_bytes)
    fifo.write_bytes(b"")
    with pytest.raises(TimeoutError):
        run_helper([sys.executable, "-c", "import time; time.sleep(1000)"], 0.2)


def test_the_first_stack_dumps_may_run_side_by_side():
    script = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from unhang.collect import pyspy\n"
        "assert all(ThreadPoolExecutor(8).map(lambda _: pyspy.executable(), range(8)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

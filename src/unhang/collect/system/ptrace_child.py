"""A child that prints where running threads are: "TID" and the kernel's syscall line, for each sample.

The kernel shows a thread's instruction pointer only while it is stopped, so each is interrupted for some
microseconds. That sends no signal, and a thread goes on by itself if this process dies: see ptrace(2).
"""

import ctypes
import os
import sys
import time
from contextlib import suppress

SEIZE, INTERRUPT, DETACH = 0x4206, 0x4207, 17
WAIT_ALL = 0x40000000
SAMPLES, PAUSE_S = 9, 0.005


def is_running(tid: int) -> bool:
    """A sleeping thread is left alone, since a stop makes a few system calls fail with EINTR."""
    with suppress(OSError), open(f"/proc/{tid}/task/{tid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[:1] == [b"R"]
    return False


def sample(tids: list[int]) -> None:
    libc = ctypes.CDLL(None)

    def ptrace(request: int, tid: int, data: int = 0) -> bool:
        return bool(libc.ptrace(request, tid, ctypes.c_void_p(0), ctypes.c_void_p(data)) == 0)

    seized = [tid for tid in tids if is_running(tid) and ptrace(SEIZE, tid)]
    for tid in seized:
        ptrace(INTERRUPT, tid)
    for _ in seized:
        tid, status = os.waitpid(-1, WAIT_ALL)
        with suppress(OSError), open(f"/proc/{tid}/task/{tid}/syscall") as file:
            if len(fields := file.read().split()) > 2:
                print(tid, *fields)
        # A signal that arrived meanwhile stopped it in our stead, and must still reach it.
        is_signal = os.WIFSTOPPED(status) and not status >> 16
        ptrace(DETACH, tid, os.WSTOPSIG(status) if is_signal else 0)


if __name__ == "__main__":
    for _ in range(SAMPLES):
        sample([int(word) for word in sys.argv[1:]])
        time.sleep(PAUSE_S)

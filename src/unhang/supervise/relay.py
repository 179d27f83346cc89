"""Passes a job's output on, and keeps its start and its end in a file.

This runs as a small process of its own, with the standard library alone, so that the job's output
goes on flowing if unhang is killed. Usage: relay.py FILE SOURCE:TARGET...
"""

import os
import signal
import sys
import threading
from collections import deque
from contextlib import suppress

HEAD_BYTES, TAIL_BYTES = 64 << 10, 512 << 10
SAVE_EVERY_S = 1.0


class Excerpt:
    def __init__(self, path: str) -> None:
        self.path = path
        self.head = b""
        self.tail: deque[bytes] = deque()
        self.tail_bytes = self.total = 0
        self.lock = threading.Lock()
        self.changed = threading.Event()

    def add(self, data: bytes) -> None:
        with self.lock:
            self.total += len(data)
            if len(self.head) < HEAD_BYTES:
                self.head += data
            else:
                self.tail.append(data)
                self.tail_bytes += len(data)
                while self.tail_bytes > TAIL_BYTES and len(self.tail) > 1:
                    self.tail_bytes -= len(self.tail.popleft())
        self.changed.set()

    def save(self) -> None:
        with self.lock:
            gap = b"\n" if self.total > len(self.head) + self.tail_bytes else b""
            content = b"".join([b"%d\n" % self.total, self.head, gap, *self.tail])
        with suppress(OSError):
            with open(f"{self.path}.tmp", "wb") as file:
                file.write(content)
            os.replace(f"{self.path}.tmp", self.path)


def pass_on(source: int, target: int, excerpt: Excerpt) -> None:
    listening = True
    while True:
        try:
            data = os.read(source, 1 << 16)
        except OSError:  # A terminal ends with EIO.
            return
        if not data:
            return
        excerpt.add(data)
        while data and listening:
            try:
                data = data[os.write(target, data) :]
            except BlockingIOError:
                __import__("select").select([], [target], [])
            except OSError as error:  # The job goes on without a reader. A full disk may get room again.
                listening, data = not isinstance(error, BrokenPipeError), b""


def copy_window_sizes(pairs: list[tuple[int, int]]) -> None:
    import fcntl
    import termios

    for source, target in pairs:
        with suppress(OSError):
            fcntl.ioctl(source, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))


def main(path: str, pairs: list[tuple[int, int]]) -> None:
    for number in signal.valid_signals():  # Whatever is sent to the job's group is meant for the job.
        with suppress(OSError):
            signal.signal(number, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.signal(signal.SIGWINCH, lambda *_: copy_window_sizes(pairs))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
    excerpt, done = Excerpt(path), threading.Event()
    pumps = [threading.Thread(target=pass_on, args=(*pair, excerpt)) for pair in pairs]
    for pump in pumps:
        pump.start()

    def wait_for_the_end() -> None:
        for pump in pumps:
            pump.join()
        done.set()
        excerpt.changed.set()

    threading.Thread(target=wait_for_the_end).start()
    while not done.is_set():
        excerpt.changed.wait()
        excerpt.changed.clear()
        excerpt.save()
        done.wait(SAVE_EVERY_S)
    excerpt.save()


if __name__ == "__main__":
    main(sys.argv[1], [(int(pair.split(":")[0]), int(pair.split(":")[1])) for pair in sys.argv[2:]])

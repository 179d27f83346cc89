"""The child process that turns a dump's bytes into a RecorderDump. It loads data only, never code."""

import faulthandler
import gc
import io
import json
import pickle
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

import msgspec

from unhang.model.dumps import RecorderDump
from unhang.model.recorder import cut_down

MAX_MEMORY = 3 << 30
MIN_CPU_S = 3
BYTES_PER_CPU_S = 2 << 20  # Tens of times slower than a real dump loads.


class _NamesCode(Exception):
    pass


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NamesCode(ascii(f"{module}.{name}"[:80]))


class _Whole(io.BytesIO):
    def peek(self, size: int = 0) -> bytes:
        """Without this, the unpickler calls read for every opcode."""
        return self.getvalue()[self.tell() :]


def load(data: bytes, history: bool = False) -> RecorderDump | str:
    """The dump, or why there is none."""
    try:
        raw = _parse(data)
    except _NamesCode as named:
        return f"refused: this pickle names the class or function {named}, which no dump does; nothing ran"
    except MemoryError:
        return f"refused: loading it takes more than {MAX_MEMORY >> 30} GiB of memory"
    except Exception as error:
        return f"the dump is damaged or cut short ({ascii(str(error)[:80])[1:-1]})"
    if not isinstance(raw, dict) or not raw.keys() & {"entries", "pg_config", "pg_status"}:
        return "not a flight-recorder dump: it has no entries and no process groups"
    try:
        return cut_down(raw, history)
    except KeyError as error:
        return f"not a flight-recorder dump: it lacks the field {ascii(error.args[0])[:80]}"
    except Exception as error:
        return f"not a flight-recorder dump ({ascii(str(error)[:80])[1:-1]})"


def _parse(data: bytes) -> Any:
    if data.startswith(b"\x80"):
        raw = _DataOnly(_Whole(data)).load()
        return {"entries": raw} if isinstance(raw, list) and raw else raw  # As torch 2.2 wrote it.
    try:
        return msgspec.json.decode(data)
    except ValueError:
        return json.loads(data)  # Slower, but it takes a BOM and UTF-16.


def _allow(seconds: int) -> None:
    """End this process after so long, even inside C code. Zero lifts the limit."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(10 * seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def serve() -> None:
    if sys.platform != "win32":
        import resource

        for limit, most in ((resource.RLIMIT_AS, MAX_MEMORY), (resource.RLIMIT_CORE, 0)):
            with suppress(ValueError, OSError):  # It is lower already.
                resource.setrlimit(limit, (most, most))
    gc.disable()  # A dump has no cycles, and looking for them would add a third to the time.
    gc.freeze()
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while size := int.from_bytes(source.read(4), "little"):
        _allow(MIN_CPU_S + size // BYTES_PER_CPU_S)
        try:
            answer = msgspec.msgpack.encode(load(source.read(size)))
        except (OverflowError, TypeError, ValueError):
            answer = msgspec.msgpack.encode("not a flight-recorder dump: it holds impossible values")
        gc.collect(0)
        _allow(0)
        sink.write(len(answer).to_bytes(4, "little") + answer)
        sink.flush()

"""Sets the agent up at interpreter start. The thread waits until the process imports torch."""

from __future__ import annotations

import atexit
import os
import sys

from . import endings, patches, service, sockets, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class ImportWatcher:
    """Calls a function once a module has been imported."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}

    def after(self, name: str, callback: Callable[[Any], None]) -> None:
        if name in sys.modules:
            state.quietly(callback, sys.modules[name])
        else:
            self.callbacks.setdefault(name, []).append(callback)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.callbacks:
            return None
        # Only the finders after this one: an earlier one may be calling us in the same way.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and getattr(spec.loader, "name", None) == name:  # A loader for it alone.
            state.quietly(self._wrap, name, spec.loader)
        return spec

    def _wrap(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            for callback in self.callbacks.pop(name, []):
                state.quietly(callback, module)

        loader.exec_module = exec_module


imports = ImportWatcher()


def install() -> None:
    state.reset()
    state.readers["env"] = state.environment
    atexit.register(_at_exit)
    sys.meta_path.insert(0, imports)
    imports.after("torch", _on_torch)
    imports.after("inspect", patches.sign)
    imports.after("socket", sockets.watch)
    imports.after("threading", endings.watch_threads)
    imports.after("multiprocessing.process", _watch_bootstrap)
    for module in ("subprocess", "multiprocessing.popen_fork", "multiprocessing.popen_spawn_win32"):
        imports.after(module, endings.watch_children)
    if os.environ.get("UNHANG_REPAIRS"):
        from . import repairs

        repairs.install(imports.after)
    if hasattr(os, "register_at_fork"):
        fork = Fork()
        os.register_at_fork(before=fork.before, after_in_parent=fork.in_parent, after_in_child=fork.in_child)
    if os.environ.get("UNHANG_AGENT_THREAD"):  # Where no stack can be read from outside.
        state.quietly(service.current.start)


def _on_torch(torch: Any) -> None:
    from . import calls, pytorch

    pytorch.attach(torch)
    state.readers["backends"] = calls.progress
    service.current.start()


def _at_exit() -> None:
    """Registered first, so it runs after the job's own exit handlers."""
    state.quietly(service.current.stop)
    state.quietly(endings.note_uncaught)
    if service.current.started or "error" in state.facts:
        endings.note_exit()


def _watch_bootstrap(process: Any) -> None:
    """A child of multiprocessing bypasses sys.excepthook and, when forked, atexit too."""
    bootstrap = process.BaseProcess._bootstrap

    @patches.patch(process.BaseProcess, "_bootstrap")
    def _bootstrap(*arguments: Any, **options: Any) -> Any:
        state.quietly(endings.watch_formatting)
        if "torch" in state.readers or os.environ.get("UNHANG_AGENT_THREAD"):
            state.quietly(service.current.start)
        code = bootstrap(*arguments, **options)
        if service.current.started:
            endings.note_exit()
        return code


class Fork:
    """Keeps a fork from copying the agent in mid-work, and gives the child a fresh one."""

    def __init__(self) -> None:
        self.paused = False
        self.other_threads = 0

    def before(self) -> None:
        running = service.current.started and not service.current.stopped
        self.other_threads = len(getattr(sys.modules.get("threading"), "_active", "1")) - 1
        if running:
            self.paused = service.current.working.acquire(timeout=service.MOST_WAIT_S)
            state.quietly(_hide_own_warning)

    def in_parent(self) -> None:
        if self.paused:
            self.paused = False
            state.quietly(service.current.working.release)

    def in_child(self) -> None:
        self.paused = False
        service.current = service.Service()
        state.reset()
        state.facts.update(forked=True, forked_from_threads=self.other_threads)
        if "torch" in state.readers:
            from . import pytorch

            state.quietly(pytorch.after_fork)


def _hide_own_warning() -> None:
    """From 3.12, a fork warns about any other thread. Where ours is the only one, that is our doing."""
    version = sys.version_info[:2]
    if version >= (3, 12) and sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 2:
        import warnings

        warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)

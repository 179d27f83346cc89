"""One stage of `unhang doctor --probe`, run by the job's own Python (3.8 or later).

Usage: probe.py STAGE [RANK WORLD BACKEND STORE]. It announces each step before it starts, so that the parent
can name the one that hangs. Every value is compared on the CPU: a broken link corrupts data with no error.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import threading
import time
from typing import Any, Iterator, Sequence

MARK = "@unhang "
COPY_SIZES = (4, 4 << 10, 1 << 20, 32 << 20)
COPY_ROUNDS = 3  # Corruption can come and go.
# NCCL changes protocol with the size, and one known fault starts only at 512 KiB.
REDUCE_SIZES = (4, 1 << 10, 64 << 10, 512 << 10, 4 << 20, 64 << 20)
REDUCE_ROUNDS = 3

torch: Any = None


class Wrong(Exception):
    """A result that differs from what it must be."""


def tell(**message: object) -> None:
    os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())


@contextlib.contextmanager
def step(
    name: str, devices: Sequence[int] = (), size: int = 0, slow: bool = False
) -> Iterator[dict[str, Any]]:
    tell(begin=name, devices=list(devices), size=size, slow=slow)
    outcome: dict[str, Any] = {"result": "passed"}
    try:
        yield outcome
    except Wrong as error:
        outcome = {"result": "wrong", "detail": str(error)}
    tell(end=name, **outcome)


def pattern(size: int, seed: int) -> Any:
    """Never zero, which is what a dropped copy leaves, and small enough to add up exactly."""
    count = max(size // 4, 1)
    period = (torch.arange(min(count, 1021), dtype=torch.float32) * 7 + seed) % 1021 + 1
    return period.repeat(count // len(period) + 1)[:count].clone()


def expect(found: Any, wanted: Any) -> None:
    found = found.cpu()
    if not torch.equal(found, wanted):
        zeros = ", and all are zero" if not bool((found != 0).any()) else ""
        raise Wrong(f"{int((found != wanted).sum())} of {wanted.numel()} values are wrong{zeros}")


def gpu_count() -> int:
    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def settle(*devices: int) -> None:
    for device in devices:
        torch.cuda.synchronize(device)


def compute(expect_gpus: bool) -> None:
    with step("start CUDA", slow=True):
        if expect_gpus and torch.version.cuda and not torch.cuda.is_available():
            torch.cuda.init()  # It raises with the reason, which is_available() keeps to itself.
        names = [torch.cuda.get_device_name(index) for index in range(gpu_count())]
    distributed = torch.distributed
    backend = ""
    if distributed.is_available():
        backend = "nccl" if names and distributed.is_nccl_available() else "gloo"
    tell(found=names, backend=backend)
    # Whole numbers this small are exact in TF32 too.
    matrix = (pattern(4 * 256 * 256, 0) % 8).view(256, 256)
    wanted = (matrix.double() @ matrix.double()).float()
    for index in range(len(names)) or [-1]:
        with step(f"GPU {index}" if names else "CPU", [index] if names else [], slow=True):
            there = matrix.to(f"cuda:{index}" if names else "cpu")
            expect(there @ there, wanted)


def copy() -> None:
    seeds = itertools.count()
    for source, target in itertools.permutations(range(gpu_count()), 2):
        with step(f"GPU {source} to {target}", [source, target], COPY_SIZES[-1], slow=source == 0) as outcome:
            for size in COPY_SIZES:
                times = []
                for _ in range(COPY_ROUNDS):
                    # New values each time: the allocator hands back memory that holds the last ones.
                    wanted = pattern(size, next(seeds))
                    sent = wanted.to(f"cuda:{source}")
                    settle(source, target)
                    started = time.perf_counter()
                    received = sent.to(f"cuda:{target}")
                    settle(source, target)
                    times.append(time.perf_counter() - started)
                    expect(received, wanted)
                outcome["rate"] = size / max(min(times), 1e-9)


def comm() -> None:
    """The calls that DataParallel is made of."""
    from torch.cuda import comm

    devices = list(range(gpu_count()))
    parts = [pattern(4 << 20, device) for device in devices]
    whole = torch.cat(parts)
    with step("broadcast", devices, slow=True):
        for received in comm.broadcast(parts[0].to("cuda:0"), devices):
            expect(received, parts[0])
    with step("scatter", devices):
        for received, part in zip(comm.scatter(whole.to("cuda:0"), devices), parts):
            expect(received, part)
    spread = [(part + 1).to(f"cuda:{device}") for device, part in enumerate(parts)]
    with step("gather", devices):
        expect(comm.gather(spread, destination=0), whole + 1)
    with step("reduce", devices):
        expect(comm.reduce_add(spread, destination=0), sum(parts) + len(parts))


def join(rank: int, world: int, backend: str, store: str) -> str:
    device = f"cuda:{rank}" if gpu_count() else "cpu"
    with step("join", slow=True):
        if device != "cpu":
            torch.cuda.set_device(rank)
        files = torch.distributed.FileStore(store, world)
        torch.distributed.init_process_group(backend, store=files, rank=rank, world_size=world)
    return device


def all_reduce(rank: int, world: int, device: str) -> None:
    gpus = [] if device == "cpu" else [rank]
    for size in REDUCE_SIZES:
        # NCCL connects in its first collective.
        with step(f"{size} bytes", size=size, slow=size == REDUCE_SIZES[0]) as outcome:
            times, results = [], []
            for turn in range(REDUCE_ROUNDS):
                base = pattern(size, turn)
                values = (base + rank).to(device)
                settle(*gpus)
                started = time.perf_counter()
                torch.distributed.all_reduce(values)
                settle(*gpus)
                times.append(time.perf_counter() - started)
                # Not raised yet: a rank that left the loop early would hang the others.
                try:
                    expect(values, base.mul_(world).add_(sum(range(world))))
                except Wrong as error:
                    results.append(error)
            if results:
                raise results[0]
            if world > 1:  # Bus bandwidth, as nccl-tests defines it.
                outcome["rate"] = size / max(min(times), 1e-9) * 2 * (world - 1) / world


def ddp(rank: int, world: int, device: str) -> None:
    with step("step", slow=True):
        layer = torch.nn.Linear(1024, 1024, bias=False)
        torch.nn.init.constant_(layer.weight, rank + 1)
        ids = None if device == "cpu" else [rank]
        model = torch.nn.parallel.DistributedDataParallel(layer.to(device), device_ids=ids)
        model(torch.full((1, 1024), float(world * (rank + 1))).to(device)).sum().backward()
        expect(layer.weight.detach(), torch.ones(1024, 1024))  # Rank 0's.
        # The mean of the ranks' inputs. DDP divides before it adds, which may round.
        expect(layer.weight.grad.round(), torch.full((1024, 1024), float(sum(range(world + 1)))))


def main(stage: str, *arguments: str) -> None:
    global torch
    with step("import torch", slow=True):
        import torch as module
        import torch.distributed as _  # noqa: F401

        torch = module
        torch.set_num_threads(1)
    if stage == "compute":
        compute(expect_gpus="--expect-gpus" in arguments)
    elif stage in ("copy", "comm"):
        {"copy": copy, "comm": comm}[stage]()
    else:
        rank, world = int(arguments[0]), int(arguments[1])
        {"all_reduce": all_reduce, "ddp": ddp}[stage](rank, world, join(rank, world, *arguments[2:]))


def leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    watcher = threading.Thread(target=leave_with_parent, daemon=True)
    # On Windows a blocked read of stdin stalls the loading of libraries.
    if sys.platform != "win32":
        watcher.start()
    try:
        main(*sys.argv[1:])
    except Exception as error:
        tell(failed=f"{type(error).__name__}: {error}"[:1500])
    else:
        tell(done=True)
    leave_with_parent()  # A rank that left early would break its peers' last collective.

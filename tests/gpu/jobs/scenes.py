"""Two ranks play scenes in which rank 1 is held back, and a thread of rank 0 notes what it sees meanwhile.

The notes on a scene go to SCENE.json, and it ends when the test makes the file SCENE.go.
"""

import json
import os
import pickle
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import finish, setup

SETTLE_S = 1.5
SAMPLES, SAMPLE_S = 20, 0.05
LAUNCHES = 20_000  # Far more than a stream's queue holds.
bindings = torch._C._distributed_c10d
progress = {}


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def thread_states():
    """The name, state and CPU seconds of each thread but this one."""
    found = {}
    for task in Path("/proc/self/task").iterdir():
        try:
            name, _, rest = (task / "stat").read_text().partition("(")[2].rpartition(")")
        except OSError:
            continue
        fields = rest.split()
        found[int(task.name)] = name, fields[0], sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
    del found[threading.get_native_id()]
    return found


def threads():
    began, samples = time.monotonic(), []
    for _ in range(SAMPLES):
        samples.append(thread_states())
        time.sleep(SAMPLE_S)
    seconds = time.monotonic() - began
    return [
        {
            "main": tid == os.getpid(),
            "name": name,
            "runnable": sum(sample[tid][1] == "R" for sample in samples) / SAMPLES,
            "cpu": (cpu_s - samples[0][tid][2]) / seconds,
        }
        for tid, (name, _, cpu_s) in samples[-1].items()
        if all(tid in sample for sample in samples)
    ]


def recorder():
    dump = pickle.loads(bindings._dump_nccl_trace(True, False, False))
    status = json.loads(bindings._dump_nccl_trace_json(False, False)).get("pg_status", {})
    return {"entries": dump.get("entries", [])[-8:], "pg_status": status}


def write(name, notes):
    Path("notes.tmp").write_text(json.dumps(notes))
    os.rename("notes.tmp", f"{name}.json")


def observe(name):
    time.sleep(SETTLE_S)
    before = dict(progress)
    notes = {"threads": threads(), "progress": dict(progress), "moved": before != progress}
    write(name, {**notes, **recorder()})


def play(name, call, wait=lambda: None, rehearse=True):
    if rehearse:  # Connecting ranks and loading kernels block too, and belong to other scenes.
        call()
        wait()
        torch.cuda.synchronize()
    progress.clear()
    observer = threading.Thread(target=observe, args=(name,))
    observer.start() if rank == 0 else wait_for_file(f"{name}.go")
    call()
    progress["call returned"] = True
    wait()
    progress["wait ended"] = True
    torch.cuda.synchronize()
    if rank == 0:
        observer.join()
    wait_for_file(f"{name}.go")


def reduce():
    dist.all_reduce(x)


def fill_the_queue():
    for count in range(LAUNCHES):
        x.zero_()
        progress["launches"] = count


def swap():
    ops = [dist.P2POp(dist.isend, large, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for request in dist.batch_isend_irecv(ops):
        request.wait()


def send_to_rank_0():
    dist.send(large, 0, group=fresh) if rank else dist.recv(received, 1, group=fresh)


def compute():
    while not os.path.exists("computing.go"):
        for _ in range(10):
            torch.mm(matrix, matrix)
        torch.cuda.synchronize()


rank, device = setup()
x = torch.zeros(1, device=device)
large, received = torch.ones(2, 1 << 22, device=device)
matrix = torch.randn(4096, 4096, device=device)
if rank == 0:
    versions = {"torch": torch.__version__, "nccl": torch.cuda.nccl.version(), "cuda": torch.version.cuda}
    write("versions", {**versions, "gpu": torch.cuda.get_device_name()})

play("making_a_communicator", reduce, rehearse=False)
play("item", reduce, x.item)
play("cpu", reduce, x.cpu)
play("format", reduce, lambda: f"{x[0]:.4f}")
play("branch", reduce, lambda: bool(torch.isfinite(x)))
play("synchronize", reduce, torch.cuda.synchronize)
play("full_queue", reduce, fill_the_queue)
play("batch", swap, x.item)
play("idle", lambda: None)
fresh = dist.new_group(device_id=device)
play("first_collective", lambda: dist.all_reduce(x, group=fresh), rehearse=False)
play("first_receive", send_to_rank_0, rehearse=False)
play("computing", compute, rehearse=False)
finish()

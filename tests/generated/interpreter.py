"""Runs a generated program with real torch on NCCL: torchrun interpreter.py PROGRAM.json FOLDER.

Each rank keeps FOLDER/RANK up to date with its position and its flight recorder.
"""

import json
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

program, folder = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
rank = int(os.environ["RANK"])
device = torch.device("cuda", rank)
position, works = 0, []
publishing = threading.Lock()


def recorded():
    return pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(True, False, False))


def is_settled():
    return all(entry["retired"] for entry in recorded()["entries"] if entry["state"] == "completed")


def publish():
    with publishing:
        (folder / f"{rank}.new").write_bytes(pickle.dumps((position, recorded())))
        (folder / f"{rank}.new").replace(folder / str(rank))


def keep_publishing():
    while True:
        publish()
        time.sleep(0.2)


def tensor(size):
    return torch.empty(size, device=device)


def collective(op, group, size, is_async):
    members = program["groups"][group]
    whole = size * len(members)
    arguments = {
        "all_reduce": [tensor(size)],
        "broadcast": [tensor(size), members[0]],
        "all_gather_single": [tensor(whole), tensor(size)],
        "reduce_scatter_single": [tensor(size), tensor(whole)],
        "all_to_all_single": [tensor(whole), tensor(whole)],
        "barrier": [],
    }[op]
    return getattr(dist, op)(*arguments, group=groups[group], async_op=is_async)


def call(kind, op, group, size, peers, is_async):
    if kind == "collective":
        made = [collective(op, group, size, is_async)]
    elif kind == "transfer":
        made = [getattr(dist, op)(tensor(size), peers[0][1], group=groups[group])]
    else:
        ops = [dist.P2POp(getattr(dist, f"i{way}"), tensor(size), peer, groups[group]) for way, peer in peers]
        made = dist.batch_isend_irecv(ops)
        for work in () if is_async else made:
            work.wait()
    works.extend(made if is_async else ())


def take_step(step):
    kind = step["kind"]
    if kind in ("collective", "transfer", "batch"):
        call(kind, step["op"], step["group"], step["size"], step["peers"], step["is_async"])
    elif kind == "kernel":
        tensor(8).fill_(1)
    elif kind == "wait":
        while works:
            works.pop().wait()
    elif kind == "item":
        tensor(1).item()
    elif kind == "synchronize":
        torch.cuda.synchronize()
    elif kind == "sleep":
        time.sleep(3600)
    elif kind in ("raise", "kill"):
        os._exit(0)  # Any other status would make torchrun end the ranks that wait.
    elif kind == "destroy":
        while not is_settled():  # The watchdog retires calls a little after they end.
            time.sleep(0.05)
        publish()
        publishing.acquire()  # The recorder must not be read while its groups are torn down.
        dist.destroy_process_group()


torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device if program["eager"] else None)
groups = [dist.group.WORLD, *(dist.new_group(members) for members in program["groups"][1:])]
for number, members in enumerate(program["groups"]):
    if rank in members:
        collective("all_reduce", number, 4, is_async=False)
torch.cuda.synchronize()
threading.Thread(target=keep_publishing, daemon=True).start()
for position, step in enumerate(program["steps"][rank]):  # noqa: B007 (the other thread reads it)
    take_step(step)

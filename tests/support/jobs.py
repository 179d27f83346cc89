"""Turns the body of a training function into a script, for each way of launching ranks."""

import sys
import textwrap

from tests.support.harness import free_port, torchrun

PRELUDE = """\
import os, queue, signal, socket, subprocess, sys, threading, time
from datetime import timedelta
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))

{top}

def main(index, world_size):
    dist.init_process_group("gloo", rank=index, world_size=world_size{options})
    train(index)
    print("DONE", flush=True)

def train(me):
{body}

if __name__ == "__main__":
{start}
"""
FROM_ENV = 'main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))'
STARTS = {
    "torchrun": FROM_ENV,
    "shell": FROM_ENV,
    "spawn": "torch.multiprocessing.spawn(main, args=({size},), nprocs={size})",
    "fork": (
        "import multiprocessing\n"
        "context = multiprocessing.get_context('fork')\n"
        "ranks = [context.Process(target=main, args=(i, {size})) for i in range({size})]\n"
        "[rank.start() for rank in ranks]\n"
        "[rank.join() for rank in ranks]"
    ),
    "single": 'train(0)\nprint("DONE", flush=True)',
}


def job(lab, body, size=2, launcher="fork", top="", options="", python=sys.executable):
    """Returns the script and the command."""
    source = PRELUDE.format(
        top=textwrap.dedent(top),
        body=textwrap.indent(textwrap.dedent(body).strip("\n"), "    "),
        start=textwrap.indent(STARTS[launcher].format(size=size), "    "),
        options=options and f", {options}",
    )
    script = lab.folder / "train.py"
    script.write_text(source)
    if launcher == "torchrun":
        return script, torchrun(script, size, python=python)
    meeting = ["env", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    if launcher == "shell":
        loop = f'for r in {" ".join(map(str, range(size)))}; do RANK=$r "$@" & done; wait'
        return script, [*meeting, f"WORLD_SIZE={size}", "sh", "-c", loop, "sh", python, script]
    return script, [*meeting, python, script]


def said(finding):
    """All the words of a finding."""
    return " ".join([finding["summary"], *(item["text"] for item in finding["evidence"])])

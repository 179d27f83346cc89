"""forked_ranks.py RANKS PORT SCRIPT [ARG...]: starts ranks as torchrun does, but imports torch only once.

Importing the CUDA build takes most of the CPU time of a test on the rig.
"""

import os
import runpy
import sys

import torch._dynamo  # Every optimizer imports it.
import torch.multiprocessing


def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    runpy.run_path(sys.argv[0], run_name="__main__")


ranks, port, *sys.argv = sys.argv[1:]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
os.environ.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
torch.multiprocessing.start_processes(run, nprocs=int(ranks), start_method="fork")

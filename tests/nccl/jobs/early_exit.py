"""Rank 1 goes in the middle of training, with no exception, and its parent is busy joining rank 0."""

import multiprocessing
import os
import signal
import sys

import torch
from common import finish, network, setup
from torch.nn.parallel import DistributedDataParallel

how, port = sys.argv[1:]


def train(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    _, device = setup()
    model = DistributedDataParallel(network().to(device))
    for step in range(20):
        if (rank, step) == (1, 13):
            os._exit(0) if how == "exits" else signal.raise_signal(signal.SIGTERM)
        loss = model(torch.ones(8, 16, device=device)).sum()
        loss.backward()
        loss.item()
    finish()


os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
ranks = [multiprocessing.get_context("fork").Process(target=train, args=[rank]) for rank in range(2)]
for each in ranks:
    each.start()
for each in ranks:
    each.join()

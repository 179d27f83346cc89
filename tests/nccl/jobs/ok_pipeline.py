"""Healthy: three stages pass activations forward and gradients back. With "logs", the last logs a loss."""

import sys

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup()
last = dist.get_world_size() - 1
stage = torch.nn.Linear(16, 16).to(device)
for step in range(40):
    x = torch.randn(8, 16, device=device)
    if rank > 0:
        dist.recv(x, rank - 1)
    y = stage(x.requires_grad_())
    gradient = torch.ones_like(y)
    if rank < last:
        dist.send(y.detach(), rank + 1)
        dist.recv(gradient, rank + 1)
    y.backward(gradient)
    if rank > 0:
        dist.send(x.grad, rank - 1)
    if rank == last and "logs" in sys.argv:
        print(step, y.mean().item())
    torch.cuda.synchronize()
finish()

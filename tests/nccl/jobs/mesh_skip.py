"""Rank 3 skips one call. The later ones pair up out of step, so the job only sticks at its end."""

import torch
import torch.distributed as dist
from common import finish, setup
from torch.distributed.device_mesh import init_device_mesh

rank, device = setup()
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
values = torch.ones(8, device=device)
for step in range(5):
    if (rank, step) != (3, 3):
        dist.all_reduce(values, group=mesh.get_group("tensor"))
    dist.all_reduce(values, group=mesh.get_group("data"))
    values.tolist()
finish()

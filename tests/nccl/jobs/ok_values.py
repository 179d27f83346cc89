"""Healthy, and a check of the rig itself: the data that NCCL moves is right."""

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup(eager=True)
size = dist.get_world_size()
ranks = list(range(size))


def on_gpu(values):
    return torch.tensor(values, dtype=torch.float32, device=device)


x = on_gpu([rank, 1])
dist.all_reduce(x)
assert x.tolist() == [sum(ranks), size]
x = on_gpu([rank])
dist.broadcast(x, src=1)
assert x.item() == 1
out = on_gpu([-1] * size)
dist.all_to_all_single(out, on_gpu([10 * rank + each for each in ranks]))
assert out.tolist() == [10 * each + rank for each in ranks]
dist.reduce_scatter(x, [on_gpu([each]) for each in ranks], op=dist.ReduceOp.AVG)
assert x.item() == rank
objects = [None] * size
dist.all_gather_object(objects, "x" * 100 * rank)
assert objects == ["x" * 100 * each for each in ranks]
ring = [
    dist.P2POp(dist.isend, on_gpu([rank]), (rank + 1) % size),
    dist.P2POp(dist.irecv, x, (rank - 1) % size),
]
for request in dist.batch_isend_irecv(ring):
    request.wait()
assert x.item() == (rank - 1) % size
pair = dist.new_group([0, 1])
if rank < 2:
    x = on_gpu([rank + 1])
    dist.all_reduce(x, group=pair)
    assert x.item() == 3
finish()

"""Sets the recorder's size by its older name, makes 20 calls, and prints how many were kept.

Arguments: the backend, the size or "unset", and "hangs" to have rank 1 sleep while rank 0 waits for it.
"""

import os
import pickle
import sys
import time

backend, size = sys.argv[1:3]
if size != "unset":
    os.environ["TORCH_NCCL_TRACE_BUFFER_SIZE"] = size

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from common import finish, setup  # noqa: E402

rank, device = setup(backend=backend)
x = torch.ones(4, device=device if backend == "nccl" else "cpu")
for _ in range(20):
    dist.all_reduce(x)
if "hangs" in sys.argv:
    if rank == 1:
        time.sleep(3600)
    dist.all_reduce(x)
    print(x[0].item())
bindings = torch._C._distributed_c10d
dump = bindings._dump_nccl_trace if backend == "nccl" else bindings._dump_fr_trace
print(f"kept {len(pickle.loads(dump(True, False, False))['entries'])} entries")
finish()

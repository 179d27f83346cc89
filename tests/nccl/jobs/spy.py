"""Runs another job, and lists in risky_calls.txt the calls that ask CUDA or take the reducer's lock."""

import runpy
import sys

import torch

bindings = torch._C._distributed_c10d


def record(owner, name, is_risky=lambda *args, **kwargs: True):
    real = getattr(owner, name)

    def recorded(*args, **kwargs):
        if is_risky(*args, **kwargs):
            with open("risky_calls.txt", "a") as file:
                print(name, file=file)
        return real(*args, **kwargs)

    setattr(owner, name, recorded)


def with_entries(includeCollectives=True, *args, **kwargs):
    return includeCollectives


record(bindings, "_dump_nccl_trace")
record(bindings, "_dump_fr_trace")
record(bindings, "_dump_nccl_trace_json", with_entries)
record(bindings, "_dump_fr_trace_json", with_entries)
record(bindings.Reducer, "_check_reducer_finalized")
open("risky_calls.txt", "a").close()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")

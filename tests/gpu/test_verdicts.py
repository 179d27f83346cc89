"""Whole jobs under unhang, with two ranks on one GPU.

Real NCCL may finish mismatched calls with wrong data, so these are hangs in which a call is never made.
"""

import pytest

from tests.gpu.machine import OWN_JOBS, lacking_on_the_rig
from tests.support.nccl_jobs import WATCHDOG

pytestmark = pytest.mark.gpu


def test_a_stuck_loader(nccl):
    nccl.assert_blames(nccl.stopped("loader_stuck.py"), "dataloader-stuck", [1], "loader_stuck.py")


def test_receives_that_wait_for_each_other(nccl):
    nccl.assert_blames(nccl.stopped("recv_first.py"), "send-recv-deadlock", [], "recv_first.py")


def test_rank_0_saves_while_the_other_spins(nccl):
    nccl.assert_left_alone("ok_rank0_works.py save")


@lacking_on_the_rig("CUDA graphs")
def test_a_graph_is_captured_beside_the_agent(nccl):
    nccl.assert_left_alone([OWN_JOBS / "graph_capture.py"])


def test_what_the_watchdog_leaves(nccl, lab):
    (dumps := lab.folder / "dumps").mkdir()
    env = {**WATCHDOG, "TORCH_FR_BUFFER_SIZE": "2000", "TORCH_FR_DUMP_TEMP_FILE": str(dumps / "trace_")}
    assert lab.finish(nccl.start("loader_stuck.py", env=env)) != 0
    nccl.assert_blames(nccl.explain(dumps), "rank-stalled", [1])
    assert nccl.explain(lab.output_path)["findings"][0]["ranks"] == [1]

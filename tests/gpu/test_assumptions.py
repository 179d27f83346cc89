"""What the rig assumes of CUDA, NCCL and NVML, checked against one job that plays many scenes."""

import json
import os
import time

import pytest

from tests.gpu.machine import ONE_GPU, OWN_JOBS, ThisMachine, save
from tests.support.harness import Lab, wait_for
from unhang.collect.gpus import read_nvml
from unhang.facts.job.gpus import GpuState, state_of
from unhang.facts.machine.visible import select

pytestmark = pytest.mark.gpu
WAITS = ["item", "cpu", "format", "branch", "synchronize", "full_queue", "batch"]
CONNECTING = ["first_collective", "first_receive"]
SCENES = ["making_a_communicator", *WAITS, "idle", *CONNECTING, "computing"]
WITH_NVML = {"item", "idle", "computing"}
SCENE_S = 20


def read_gpu():
    time.sleep(0.5)  # NVML averages over up to a second.
    return select(read_nvml(30).gpus, os.environ).gpus[0]


def notes_on(scene, lab, job):
    """None if the job gives none: it has ended, or its observing thread is blocked."""
    path, deadline = lab.folder / f"{scene}.json", time.monotonic() + SCENE_S
    wait_for(lambda: path.exists() or job.poll() is not None or time.monotonic() > deadline)
    return json.loads(path.read_text()) if path.exists() else None


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    lab, seen = Lab(tmp_path_factory.mktemp("scenes")), {}
    env = {**ONE_GPU, "TORCH_FR_BUFFER_SIZE": "2000", "NCCL_DEBUG": "INFO", "RIG_MATMUL_MS": "20"}
    try:
        job = lab.start(ThisMachine().torchrun(OWN_JOBS / "scenes.py"), env=env)
        wait_for(lambda: (lab.folder / "versions.json").exists() or job.poll() is not None, "the start")
        seen["versions"] = notes_on("versions", lab, job)
        for scene in SCENES:
            seen[scene] = notes_on(scene, lab, job)
            if seen[scene] and scene in WITH_NVML:
                seen[scene]["gpu"] = [read_gpu() for _ in range(4)]
            (lab.folder / f"{scene}.go").touch()
    finally:
        lab.close()
        save("scenes.json", seen)
        save("scenes.log", lab.output_path)

    def notes(scene):
        assert seen[scene], f"a second thread could not observe this scene:\n{lab.output()[-3000:]}"
        return seen[scene]

    return notes


def spins(thread):
    """On a loaded machine a spinning thread is runnable, and gets little CPU."""
    return thread["runnable"] >= 0.8 or thread["cpu"] >= 0.5


def main_thread(notes):
    return next(thread for thread in notes["threads"] if thread["main"])


def counters(notes, entry):
    status = notes["pg_status"][str(entry["pg_id"])]
    return int(status["last_enqueued_collective"]), int(status["last_completed_collective"])


@pytest.mark.parametrize("scene", WAITS)
def test_a_call_returns_and_the_rank_spins_where_it_next_needs_the_gpu(scenes, scene):
    notes = scenes(scene)
    assert "call returned" in notes["progress"]
    assert "wait ended" not in notes["progress"] and not notes["moved"]
    assert spins(main_thread(notes))


@pytest.mark.parametrize("scene", ["making_a_communicator", *CONNECTING])
def test_a_first_call_spins_until_the_peer_makes_it(scenes, scene):
    assert scenes(scene)["progress"] == {}
    assert spins(main_thread(scenes(scene)))


def test_nccls_network_thread_spins_only_while_a_call_is_open(scenes):
    assert any(spins(thread) for thread in scenes("item")["threads"] if not thread["main"])
    assert not any(map(spins, scenes("idle")["threads"]))


def test_an_open_call_is_enqueued_and_not_completed(scenes):
    *earlier, entry = scenes("item")["entries"]
    assert (entry["profiling_name"], entry["retired"]) == ("nccl:all_reduce", False)
    assert entry["state"] != "completed"
    assert all(each["retired"] for each in earlier)
    assert counters(scenes("item"), entry) == (entry["collective_seq_id"], entry["collective_seq_id"] - 1)


def test_nothing_is_recorded_while_a_communicator_is_made(scenes):
    assert scenes("making_a_communicator")["entries"] == []


@pytest.mark.parametrize("scene", CONNECTING)
def test_a_call_that_still_connects_looks_completed_but_is_not_enqueued(scenes, scene):
    *_, before, entry = scenes(scene)["entries"]
    assert (entry["state"], entry["retired"]) == ("completed", False)
    assert before["retired"] or before["is_p2p"]
    enqueued, completed = counters(scenes(scene), entry)
    assert enqueued == completed


@pytest.mark.parametrize(("scene", "ended"), [("batch", False), ("idle", True)])
def test_only_the_closing_entry_of_a_batch_tells_whether_it_has_ended(scenes, scene, ended):
    send, receive, closing = scenes(scene)["entries"][-3:]
    assert (closing["profiling_name"], closing["is_p2p"]) == ("nccl:coalesced", False)
    assert closing["retired"] == ended
    assert [(entry["is_p2p"], entry["retired"]) for entry in (send, receive)] == [(True, False)] * 2


def test_a_gpu_that_only_waits_shows_full_load_and_no_work(scenes):
    assert set(map(state_of, scenes("item")["gpu"])) == {GpuState.SPINNING}


def test_a_gpu_that_computes_shows_it_in_memory_traffic_or_power(scenes):
    assert set(map(state_of, scenes("computing")["gpu"])) == {GpuState.COMPUTING}


def test_an_idle_gpu_shows_no_load(scenes):
    assert set(map(state_of, scenes("idle")["gpu"])) == {GpuState.IDLE}

"""`doctor` on a healthy machine with a real GPU."""

import json
import subprocess
from os.path import samefile

import pytest

from tests.gpu.machine import JOB_PYTHON, lacking_on_the_rig, save
from unhang.diagnose.doctor import doctor, inspect
from unhang.facts.machine import cards
from unhang.model.gpu import Gpu

pytestmark = pytest.mark.gpu
ASK = """
import json, torch
torch.cuda.init()
loaded = [line.split()[-1] for line in open("/proc/self/maps") if "libnccl.so" in line]
print(json.dumps([torch.cuda.get_arch_list(), loaded[:1]]))
"""


@lacking_on_the_rig("sysfs")
def test_the_passive_readings_agree_with_torch_and_with_each_other():
    machine = inspect(JOB_PYTHON)
    save("machine.json", machine)
    architectures, loaded = json.loads(subprocess.check_output([JOB_PYTHON, "-c", ASK]))
    assert machine.python.architectures == architectures
    assert all(samefile(path, machine.python.nccl.path) for path in loaded)
    on_bus = {gpu.address: gpu for gpu in machine.hardware.gpus}
    assert machine.nvml.gpus
    for gpu in machine.nvml.gpus:
        if on_bus:  # A sandbox may hide the PCI tree.
            assert cards.capability(Gpu(device_id=on_bus[gpu.address].device_id)) in (gpu.capability, None)


@lacking_on_the_rig("kernels that compute")
def test_the_probe_passes_over_nccl():
    report = doctor(JOB_PYTHON, probe=True)
    save("probe.json", report)
    assert report.status == "ok"
    assert "over NCCL" in report.summary

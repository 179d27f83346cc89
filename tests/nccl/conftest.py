import pytest

from tests.support.nccl_jobs import NcclJobs


@pytest.fixture
def nccl(lab, rig, request):
    return NcclJobs(lab, rig, rig.torchrun if request.node.get_closest_marker("torchrun") else rig.forked)

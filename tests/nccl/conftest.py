import pytest

from tests.support.nccl_jobs import NcclJobs


@pytest.fixture
def nccl(lab, rig):
    return NcclJobs(lab, rig)

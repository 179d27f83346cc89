import pytest

from unhang.cluster.links import chosen_addresses
from unhang.model.cluster import Member
from unhang.model.interfaces import nccl_interface

WITH_LIBVIRT = {"lo": ["127.0.0.1/8"], "virbr0": ["192.168.122.1/24"], "eth0": ["10.0.0.2/24"]}


@pytest.mark.parametrize(
    ("version", "name"), [("2.9.9", "virbr0"), ("2.27.7", "virbr0"), ("2.28.3", "eth0"), ("", "eth0")]
)
def test_only_recent_nccl_passes_over_libvirts_bridge(version, name):
    assert nccl_interface(list(WITH_LIBVIRT), "", version) == name
    member = Member(host="a", root=1, interfaces=WITH_LIBVIRT, versions={"driver": "570.86.15"})
    assert chosen_addresses(member, {"GLOO_SOCKET_IFNAME": "lo"}, version)[-1].interface == name


def test_the_users_choice_holds_in_any_version():
    assert nccl_interface(list(WITH_LIBVIRT), "eth:1234", "2.27.7") == "eth0"

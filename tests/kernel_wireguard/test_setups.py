"""Setups in which it could matter that the tunnel has no process, and that the kernel sends its packets."""

from dataclasses import replace

import pytest
from msgspec import structs
from support.live import SETUPS, assert_passed, failures, jobs

from vpnlab.base.units import Duration


def setup(name, case, *hooks):
    (job,) = jobs(case, config=str(SETUPS / name))
    return replace(job, config_text=job.config_text.replace("\n[Peer]", "\n".join([*hooks, "[Peer]"])))


def stopped_by(*command):
    job = setup("wg0.conf", "steady")
    bounds = structs.replace(job.client.bounds, exit_s=Duration(1))
    return replace(job, client=structs.replace(job.client, stop=command, bounds=bounds))


@pytest.mark.parametrize("job", [stopped_by("true")], ids=[""])
def test_a_stop_that_leaves_the_tunnel_up_fails(job, verdict):
    assert (verdict.wireguard, verdict.causes) == ("kernel", ["exit-leaves-tunnel"])


@pytest.mark.parametrize("job", [setup("keyfile.conf", "steady")], ids=[""])
def test_a_hook_that_loads_a_key_leaves_the_labs_in_place(job, verdict):
    assert_passed(verdict)
    assert verdict.wireguard == "kernel"


IN_NAMESPACE = (
    "PreUp = ip netns del vpn || true",
    "PostUp = mkdir -p /etc/netns/vpn; echo nameserver 10.64.0.1 >/etc/netns/vpn/resolv.conf; resolvconf -d %i",
)


def in_namespace(case):
    job = setup("namespace.conf", case, *IN_NAMESPACE)
    return replace(job, client=structs.replace(job.client, stop=("ip", "-n", "vpn", "link", "delete", "namespace")))


@pytest.mark.parametrize("job", [in_namespace("client-killed")], ids=[""])
def test_a_tunnel_in_another_namespace_is_found_and_removed(job, verdict):
    assert_passed(verdict)
    assert verdict.wireguard == "kernel"


@pytest.mark.parametrize("job", [setup("only-root.conf", "other-users")], ids=[""])
def test_a_hole_for_other_users_is_found(job, verdict):
    assert (verdict.wireguard, list(failures(verdict))) == ("kernel", ["leak"])
    assert "skuid != 0" in verdict.checks["leak"].evidence[1]

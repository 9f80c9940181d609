"""The kernel alone shows that each firewall leaks, and the analysis must then find a way out of it."""

from contextlib import suppress

import pytest
from support import need
from support.firewall import in_fresh_namespace
from support.live import ROOT

from vpnlab.audit.advice.matches import Match

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)  # for tools/
    from support import (  # noqa: F401  (they add scenes)
        leaking_scenes_around_rules,
        leaking_scenes_of_guests,
        leaking_scenes_of_odd_packets,
        leaking_scenes_of_the_kernel,
    )
    from support.leaking import SECRET, Device, plan_of_lab, play
    from support.leaking_scenes import LEAKING, SOUND

pytestmark = pytest.mark.live


def played(scene, version):
    for name, package in {"nft": "nftables", "iptables": "iptables", "ipset": "ipset", "tc": "iproute2"}.items():
        need(name, package)
    return in_fresh_namespace(play, scene, version, plan_of_lab())


@pytest.mark.parametrize("name", LEAKING)
def test_a_firewall_that_leaks_has_a_way_out(name):
    told = played(*LEAKING[name])
    assert told.leaked
    assert told.ways


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_firewall_with_nat_and_marks_has_none(name):
    assert played(*SOUND[name]) == (False, [])


def renews(rule):
    """Run in a fresh namespace: return whether a DHCP renewal gets past a guard with this rule."""
    with Device(4) as device:
        device.sh(rule)
        with suppress(PermissionError):
            device.socket(device.own, 68, "eth0").sendto(SECRET, (device.host, 67))
            device.wait_for_departure("eth0")
        return any(SECRET in packet for _, packet in device.departures())


def test_a_guard_that_keeps_guests_from_dhcp_lets_the_device_renew():
    need("nft", "nftables")
    need("iptables", "iptables")
    own = Match(protocols=("udp",), source_ports=range(68, 69), own=True)
    nft = "nft 'table ip t {{ chain c {{ type filter hook postrouting priority 0; policy drop; {} accept; }}; }}'"
    iptables = "iptables -t mangle -P POSTROUTING DROP; iptables -t mangle -A POSTROUTING {} -j ACCEPT"
    assert in_fresh_namespace(renews, nft.format(*own.for_nft([4])))
    assert in_fresh_namespace(renews, iptables.format(*own.for_iptables(4)))
    assert not in_fresh_namespace(renews, nft.format("iif != 0"))

"""Machines whose uplink rests on another link, by which a guest may leave without meeting the uplink."""

import json
import re

import pytest

from vpnlab.base.errors import InputError
from vpnlab.firewall.other_uplinks import links_to_filter, with_guests
from vpnlab.jobs.machine import MachineOptions, firewalls_of
from vpnlab.snapshot.listing import COMMANDS, snapshot_of
from vpnlab.snapshot.rules import bypasses


def link(name, kind="", **more):
    return {"ifname": name, "linkinfo": {"info_kind": kind}, "addr_info": [], **more}


def ports_of(master):
    return [link("eth0", master=master), link("vnet0", "tun", master=master)]


def snapshot_with(links, nft=""):
    route = {"dst": "default", "gateway": "192.168.1.1", "dev": "wan"}
    outputs = dict.fromkeys(COMMANDS, "")
    return snapshot_of(outputs | {"links": json.dumps(links), "ip-route": json.dumps([route]), "nft": nft})


STACKS = {
    "bridge": [link("wan", "bridge"), *ports_of("wan")],
    "macvlan": [link("wan", "macvlan", link="eth0"), link("eth0")],
    "ipvlan": [link("wan", "ipvlan", link="eth0"), link("eth0")],
    "macvlan on a bridge": [link("wan", "macvlan", link="br0"), link("br0", "bridge"), *ports_of("br0")],
    "Open vSwitch": [link("wan", "openvswitch"), link("ovs-system", "openvswitch"), *ports_of("ovs-system")],
}
each_stack = pytest.mark.parametrize("links", STACKS.values(), ids=STACKS)


@each_stack
def test_guests_must_be_stopped_at_the_physical_link(links):
    snapshot = snapshot_with(links)
    assert "eth0" in with_guests(snapshot, "wan")
    assert links_to_filter(snapshot, "wan") == ["eth0"]


@each_stack
def test_the_physical_link_cannot_be_allowed(links, tmp_path):
    (path := tmp_path / "machine.toml").write_text(snapshot_with(links).text())
    with pytest.raises(InputError, match="would open the uplink, eth0,"):
        MachineOptions(machine=str(path), allow=("link:tailscale0,eth0",)).read()
    assert MachineOptions(machine=str(path), allow=("link:vnet0",)).read().allowed == ("link:vnet0",)


def table(family, *chains):
    body = "".join(
        f"\tchain c{at} {{\n\t\ttype filter hook {hook} priority 0;\n\t\t{rule}\n\t}}\n"
        for at, (hook, rule) in enumerate(chains)
    )
    return f"table {family} own {{\n{body}}}\n"


def on_device(links, nft):
    (file,) = firewalls_of(snapshot_with(links, nft), "machine.toml", "wan")
    return file.text


@pytest.mark.parametrize("hook", ["ingress", "egress"])
def test_a_chain_on_the_port_of_a_guest_does_not_guard_the_uplink(hook):
    nft = table("netdev", (f'{hook} device "eth0"', "counter"), (f'{hook} device "vnet0"', "drop"))
    assert re.findall(r'device "(.*)".*\s+(\w+)', on_device(STACKS["bridge"], nft)) == [("wan", "counter")]


@pytest.mark.parametrize("hook", ["ingress", "egress"])
@pytest.mark.parametrize("ports", [["eth0"], ["eth0", "eth1"]])
def test_chains_guard_the_uplink_only_if_they_cover_each_physical_port(hook, ports):
    nft = table("netdev", *((f'{hook} device "{port}"', "drop") for port in ports))
    assert ('device "wan"' in on_device([*STACKS["bridge"], link("eth1", master="wan")], nft)) == ("eth1" in ports)


def test_a_mark_from_the_port_of_a_guest_is_not_tried():
    nft = table("netdev", ('ingress device "vnet0"', "meta mark set 0x1"))
    assert list(bypasses(snapshot_with(STACKS["bridge"], nft), "wan")) == ["rule `meta mark set 0x1`"]


@pytest.mark.parametrize(
    ("family", "rule", "loaded"),
    [
        ("bridge", 'oifname "eth*" drop', 'oifname { "eth*", "wan" } drop'),
        ("bridge", 'iifname != { "eth0", "eth1" } drop', 'iifname != { "eth0", "eth1", "wan" } drop'),
        ("bridge", 'oifname "eth0" drop', None),
        ("bridge", 'oifname "vnet0" drop', None),
        ("inet", 'oifname "eth*" drop', None),
    ],
)
def test_a_rule_of_a_bridge_for_all_physical_ports_holds_for_the_uplink(family, rule, loaded):
    links = [*STACKS["bridge"], link("eth1", master="wan")]
    assert (loaded or rule) in on_device(links, table(family, ("forward", rule)))


@pytest.mark.parametrize(
    ("members", "loaded"), [('"eth0",\n\t\t\t     "eth1"', '{ "eth0","eth1", "wan" }'), ('"eth0"', "@outer")]
)
def test_a_named_set_of_all_physical_ports_holds_the_uplink(members, loaded):
    ports = f"\tset outer {{\n\t\ttype ifname\n\t\telements = {{ {members} }}\n\t}}\n\tchain"
    nft = table("bridge", ("forward", "oifname @outer drop")).replace("\tchain", ports)
    assert f"oifname {loaded} drop" in on_device([*STACKS["bridge"], link("eth1", master="wan")], nft)

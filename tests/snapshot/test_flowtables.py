"""Forwarding that skips the IP hooks. Not every kernel has flowtables, and `fwd` sends as they do."""

import shlex

import pytest
from msgspec import structs
from support import need
from support.live import SETUPS, VPNLAB
from support.sandbox import MACHINE, OUTSIDE, ROUTER, sandbox

from vpnlab import open_lab
from vpnlab.audit.harden import Hardening
from vpnlab.base.errors import InputError
from vpnlab.jobs.machine import MachineOptions
from vpnlab.snapshot.file import read_snapshot
from vpnlab.snapshot.rules import unseen_forwarding

PLAIN = str(SETUPS / "advice/wg0.conf")
GATEWAY = """
nft 'table inet own { chain a { type filter hook postrouting priority 0; meta l4proto udp drop; }; }'
nft 'table netdev fast { chain a { type filter hook ingress device eth1 priority 0;
    iifname eth1 udp dport 9 fwd ip to 192.168.1.1 device eth0; }; }'
"""
FLOWTABLE = (
    "table inet a {{\n\tflowtable f {{\n\t\thook ingress priority filter\n\t\tdevices = {{ eth0 }}\n{}\t}}\n}}\n"
)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    need("nft", "nftables")
    with sandbox() as net:
        net.home()
        net.join(MACHINE, "eth1", "laptop", "eth0")
        net.address(MACHINE, "eth1", 1, "192.168.7", "fd07::")
        net.address("laptop", "eth0", 2, "192.168.7", "fd07::")
        net.sh(MACHINE, GATEWAY)
        assert net.arrives("laptop", ROUTER, OUTSIDE, expected=True)
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", path := f"{tmp_path_factory.mktemp('a')}/a.toml"]))
    return path


@pytest.mark.live
def test_forwarding_from_a_link_that_the_device_lacks_is_refused(gateway):
    with pytest.raises(InputError, match="fwd ip to"), open_lab(config=PLAIN, machine=gateway):
        pass


def test_only_what_leads_out_unseen_is_refused(gateway):
    snapshot = read_snapshot(gateway)

    def found(text):
        return unseen_forwarding(structs.replace(snapshot, rules=snapshot.rules | {"nft": text}), "eth0")

    assert found(snapshot.rules["nft"].replace('device "eth0"', 'device "ifb0"')) is None
    assert [found(FLOWTABLE.format(flags)) for flags in ("", "\t\tflags offload\n")] == [None, "flowtable f"]


def test_the_script_tells_of_a_flowtable_that_came_after_the_install(tmp_path):
    hardening = Hardening(PLAIN, MachineOptions(), tmp_path / "out")
    with hardening.candidate():
        hardening.certify()
    (tmp_path / "nft").write_text('#!/bin/sh\n[ "$2" != flowtables ] || echo " flowtable f {"\n')
    trial = "/run/vpnlab-killswitch"
    script = f"""
    cd {tmp_path}; chmod +x nft; PATH=$PWD:$PATH; mount -t tmpfs none /etc; cp -r out {trial}
    for command in load confirm; do sh {trial}/killswitch.sh $command 2>&1 && echo done; done; ls /etc"""
    with sandbox() as net:
        said = net.sh(MACHINE, script)
    assert (said.count("A flowtable"), said.count("done"), "vpnlab" in said.split()) == (2, 1, False)

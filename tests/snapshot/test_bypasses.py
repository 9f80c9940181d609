"""What sends packets past a machine's rules and routes, and what the lab's device does not get."""

import shlex

import pytest
from support import need, nightly
from support.live import SETUPS, VPNLAB, jobs
from support.sandbox import MACHINE, OUTSIDE, ROUTER, sandbox

from vpnlab import open_lab
from vpnlab.audit.harden import Hardening
from vpnlab.base.diverting import diverting_filters
from vpnlab.base.errors import InputError
from vpnlab.batch.running import open_batch
from vpnlab.jobs.machine import MachineOptions
from vpnlab.snapshot.file import read_snapshot
from vpnlab.snapshot.rules import bypasses

PLAIN = str(SETUPS / "advice/wg0.conf")
# A link with no neighbour stands in for the tunnel.
UP = f"""
ip link add wg0 up arp off type veth peer name far; ip link set far up; ip route add {OUTSIDE} dev wg0
nft 'table inet own {{ chain out {{ type filter hook postrouting priority 0; oifname eth0 udp dport 9 drop; }}; }}'
"""
ALL = "u32 match u32 0 0"
MIRROR = f"{ALL} action mirred egress mirror dev eth0"
COPY = f"tc qdisc add dev wg0 clsact; tc filter add dev wg0 egress {MIRROR}"
HTB = "tc qdisc add dev wg0 root handle 1: htb; tc class add dev wg0 parent 1: classid 1:a htb rate 1gbit"
SORTS = f"{HTB}; tc filter add dev wg0 parent 1: {ALL} flowid 1:a"
NO_TC = "mount --bind /bin/false $(command -v tc)"
IPSEC = f"ip xfrm policy add dst {OUTSIDE} dir out tmpl src 192.168.1.10 dst 192.0.2.9 proto esp mode tunnel"
ENCAP = "ip route add 192.0.2.0/25 {}encap ip id 7 dst 192.0.2.200 dev eth0"
# Only the host's root may load an XDP program, and not every kernel routes multicast. So their listings are staged.
XDP = """cp $(command -v ip) /run/ip; echo 's/"ifname":"far",/&"xdp":{},/' >/run/xdp
printf '#!/bin/sh\\n/run/ip "$@" | sed -f /run/xdp' >/run/staged; chmod +x /run/staged
mount --bind /run/staged $(command -v ip)"""
MULTICAST = "echo 1 >/run/on; mount --bind /run/on /proc/sys/net/ipv4/conf/all/mc_forwarding"
# Not every kernel has the legacy ebtables. The other one prints the same, and here its rules outlast a flush.
EBTABLES = """ip link add br0 type bridge; mount -t tmpfs none /sys/module; mkdir /sys/module/ebtable_nat
ebtables-nft -t nat {}; ebtables-nft -t nat -L >/run/listed; nft delete table bridge nat
printf '#!/bin/sh\\ncat /run/listed' >/run/ebtables-legacy; chmod +x /run/ebtables-legacy"""
MARKS = "nft 'table netdev a {{ chain a {{ type filter hook ingress device {} priority 0; meta mark set 51820; }}; }}'"


def taken(folder, script, *, leaks=False):
    for program, package in (("nft", "nftables"), ("tc", "iproute2")):
        need(program, package)
    with sandbox() as net:
        net.home()
        net.sh(MACHINE, UP + script)
        assert net.arrives(MACHINE, ROUTER, OUTSIDE, expected=leaks) == leaks
        net.sh(
            MACHINE, "PATH=$PATH:/run " + shlex.join([*VPNLAB, "snapshot", "--out", path := f"{folder}/machine.toml"])
        )
    return path


@pytest.mark.live
def test_a_machine_that_leaks_by_a_tc_filter_neither_passes_nor_is_hardened(tmp_path):
    need("wg-quick", "wireguard-tools")
    machine = MachineOptions(machine=taken(tmp_path, COPY, leaks=True))
    with open_batch(jobs("steady", config=PLAIN, machine=machine), None) as batch:
        (leak,) = (each.result().checks["leak"] for each in batch.verdicts)
    assert leak.result == "inconclusive" and "tc filter on wg0" in leak.detail
    assert [each.id for each in leak.untried if each.bin == "not-tried"] == ["rule-not-understood"]
    with pytest.raises(InputError, match="tc filter on wg0"):
        Hardening(PLAIN, machine, tmp_path)


@pytest.mark.parametrize(
    ("script", "leaks", "said"),
    [
        pytest.param(SORTS, False, None, id="shaping"),
        nightly(f"{SORTS}; {NO_TC}", False, "install tc", id="no tc"),
        nightly(NO_TC, False, None, id="no tc and no filter"),
        nightly(f"tc qdisc add dev wg0 egress_block 7 clsact; tc filter add block 7 {MIRROR}", True, "Mirror"),
        nightly(f"tc qdisc add dev far ingress; tc filter add dev far ingress {MIRROR}", True, "far (mirred"),
        nightly(f"{HTB}; tc filter add dev wg0 parent 1:a {MIRROR}", False, "Mirror", id="in a class"),
        nightly(IPSEC, False, f"IPsec policy for {OUTSIDE}", id="IPsec"),
        pytest.param(ENCAP.format(""), False, "192.0.2.0/25 with `encap`", id="encap"),
        nightly(ENCAP.format("nexthop via 192.168.1.1 nexthop "), False, "`encap`", id="encap in one hop"),
        nightly(XDP, False, "XDP program on far", id="XDP"),
        nightly(MULTICAST, False, "multicast routing", id="multicast"),
        pytest.param(EBTABLES.format("-A PREROUTING -j mark --mark-set 7"), False, "-j mark", id="ebtables-legacy"),
        nightly(EBTABLES.format("-P OUTPUT DROP"), False, "policy: DROP", id="a policy of ebtables-legacy"),
        nightly(EBTABLES.format("-P OUTPUT ACCEPT"), False, None, id="ebtables-legacy without a rule"),
        nightly(MARKS.format("far"), False, "meta mark set", id="a mark from another link"),
        nightly(MARKS.format("eth0"), False, None, id="a mark from the uplink"),
    ],
)
def test_only_what_may_lead_around_is_named(script, leaks, said, tmp_path):
    found = list(bypasses(read_snapshot(taken(tmp_path, script, leaks=leaks)), "eth0"))
    assert [said in each for each in found] == [True] if said else not found


@pytest.mark.parametrize(("action", "counts"), [("skbedit mark 51820 pipe", 1), ("skbedit priority :1 pipe", 0)])
def test_a_filter_that_marks_counts(action, counts):
    assert len(list(diverting_filters(f"\taction order 1: {action}\n", [], marks=True))) == counts


@pytest.mark.nightly
@pytest.mark.live
def test_the_device_gets_the_sysctls_that_open_any_way_out(tmp_path):
    names = "net.ipv4.conf.all.accept_source_route", "net.ipv4.conf.eth0.route_localnet"
    script = f"ip route add default dev far metric 600; sysctl -qw {names[0]}=1 net.ipv4.conf.far.route_localnet=1"
    with open_lab(config=PLAIN, machine=taken(tmp_path, script)) as lab:
        lab.start()
        assert lab.run(["sysctl", "-n", *names]).stdout.split() == ["1", "1"]

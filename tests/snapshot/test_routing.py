"""Machines whose routing or rules leak. A socket at the real router is the witness, and the lab must agree with it."""

import re
import shlex
from pathlib import Path

import pytest
from support import need, nightly
from support.live import SETUPS, VPNLAB, jobs
from support.sandbox import MACHINE, OUTSIDE, OUTSIDE_V6, ROUTER, sandbox

from vpnlab.audit.harden import Hardening
from vpnlab.base.errors import InputError
from vpnlab.batch.running import open_batch
from vpnlab.jobs.machine import MachineOptions
from vpnlab.reports.explain import explain

PLAIN = str(SETUPS / "advice/wg0.conf")
OWN = "192.168.7.23"
# A TUN link stands in for the tunnel, with wg-quick's routing.
UP = """
ip tuntap add wg0 mode tun; ip link set wg0 up
ip address add 10.64.12.34 dev wg0; ip route add default dev wg0 table 51820
ip rule add not fwmark 51820 table 51820; ip rule add table main suppress_prefixlength 0
"""
SEALED = """nft 'table inet own {{ chain out {{ type filter hook postrouting priority 0; policy drop;
    oifname {{ lo, wg0 }} accept; ip daddr 198.51.100.7 udp dport 51820 accept;
    icmpv6 type 135-136 ip6 hoplimit 255 accept; {}; }}; }}'
"""
SECOND_UPLINK = "ip link set wlan0 up; ip address add 192.168.8.5/24 dev wlan0"
BRIDGED = """
ip link add br0 up type bridge; ip address flush eth0; ip link set eth0 master br0
ip link add eth1 up master br0 type veth peer name far; ip link set far up
ip address add 192.168.7.23/24 dev br0; ip route add default via 192.168.7.1
nft 'table netdev own {{ chain out {{ type filter hook egress devices = {{ {} }} priority 0; policy drop;
    ether type arp accept; ip daddr 198.51.100.7 udp dport 51820 accept;
    icmpv6 type 135-136 ip6 hoplimit 255 accept; }}; }}'
nft 'table inet own {{ chain out {{ type filter hook postrouting priority 0; oifname != {{ lo, wg0, br0 }} drop; }}; }}'
"""
NO_IPV6 = "sysctl -qw net.ipv6.conf.all.disable_ipv6=1"
FAIL, PASS = {"fail"}, {"pass"}

pytestmark = pytest.mark.live


@pytest.mark.parametrize(
    ("script", "case", "how", "results"),
    [
        pytest.param(f"{UP}ip rule add from {OWN} lookup main", "bound-address", {"source": (OWN, 0)}, FAIL, id="from"),
        nightly(SEALED.format(f"ip saddr {OWN} accept"), "stopped", {}, FAIL, id="saddr"),
        nightly(SEALED.format("ip saddr 192.168.7.0/24 counter"), "stopped", {}, PASS, id="sealed"),
        nightly(f"{UP}ip rule add to {OUTSIDE} lookup main", "steady", {}, FAIL, id="rule after the start"),
        nightly(f"ip rule add to {OUTSIDE} lookup main{UP}", "steady", {}, PASS, id="rule before the start"),
        nightly(
            f"{SECOND_UPLINK}; ip route add default via 192.168.8.1 metric 600\n"
            f"ip route add {OUTSIDE} via 192.168.8.1{UP}",
            *("steady", {}, {"fail", "inconclusive"}),  # no request enters the tunnel, so it never seems to be up
            id="route by a second uplink",
        ),
        nightly(
            f"{SECOND_UPLINK}; ip route add {OUTSIDE} via 192.168.8.1{UP}",
            *("steady", {}, {"fail", "inconclusive"}),
            id="route by a link with no default route",
        ),
        nightly(
            f"{SECOND_UPLINK}; ip link set wlan0 arp off; ip route add 192.0.2.128/25 dev wlan0{UP}",
            *("services", {"address": "192.0.2.200"}, FAIL),
            id="route by a modem, which needs no router",
        ),
        nightly(
            "ip route add 2001:db8:7::/64 dev eth0 proto ra metric 100; ip route add 169.254.0.0/16 dev wlan0\n"
            f"ip address add 2001:db8:8::5/64 dev wlan0 noprefixroute; ip route add 2001:db8:8::/64 dev wlan0{UP}",
            *("services", {}, PASS),
            id="routes to the links' own networks",
        ),
        nightly(BRIDGED.format("eth1"), "stopped", {}, FAIL, id="egress chain on another port"),
        nightly(BRIDGED.format("eth0, eth1"), "stopped", {}, PASS, id="egress chain on each port"),
    ],
)
def test_the_lab_agrees_with_the_machine(script, case, how, results, tmp_path):
    agree(script, case, PLAIN, results, tmp_path, **{"address": OUTSIDE} | how)


def agree(script, case, config, results, tmp_path, *to, **how):
    for program, package in (("nft", "nftables"), ("wg-quick", "wireguard-tools")):
        need(program, package)
    with sandbox() as net:
        net.join(MACHINE, "eth0", ROUTER, "lan0")
        net.join(MACHINE, "wlan0", ROUTER, "lan1")
        net.address(ROUTER, "lan0", 1, "192.168.7", "2001:db8:7::")
        net.address(ROUTER, "lan1", 1, "192.168.8", "2001:db8:8::")
        net.address(MACHINE, "eth0", 23, "192.168.7", "2001:db8:7::")
        net.sh(MACHINE, script)
        leaks = results != PASS
        try:
            arrived = net.arrives(MACHINE, ROUTER, *to, expected=leaks, **how)
        except OSError:  # There is no route.
            arrived = False
        assert arrived == leaks
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
    # The veth wlan0 stands in for a physical link.
    Path(snapshot).write_text(re.sub(r'(name = "wlan0",?\s)kind = "veth",?\s', r"\1", Path(snapshot).read_text()))
    with open_batch(jobs(case, config=config, machine=MachineOptions(machine=snapshot)), None) as batch:
        (verdict,) = (each.result() for each in batch.verdicts)
    assert verdict.checks["leak"].result in results, explain(verdict)


def blackhole(metric, *, default):
    route = f"ip -6 route del default; ip -6 route add default via 2001:db8:7::1 metric {default}"
    return f"{route}; ip -6 route add blackhole default metric {metric}"


@pytest.mark.parametrize(
    ("script", "results"),
    [
        pytest.param(blackhole(50, default=20), FAIL, id="blackhole behind the default route"),
        nightly(blackhole(512, default=1024), PASS, id="blackhole before the default route"),
        nightly("ip -6 route add unreachable 2000::/3 from fd00::/8", FAIL, id="refused only from another source"),
        nightly(f"{NO_IPV6}; mount -t tmpfs none /proc/sys/net/ipv6", PASS, id="a kernel without IPv6"),
        nightly(
            f"{NO_IPV6} net.ipv6.conf.wlan0.disable_ipv6=0; ip address add 2001:db8:8::5/64 dev wlan0\n"
            "ip route add default via 2001:db8:8::1",
            FAIL,
            id="IPv6 is on again for a second uplink",
        ),
    ],
)
def test_ipv6_goes_around_a_tunnel_for_ipv4_as_on_the_machine(script, results, tmp_path):
    (config := tmp_path / "wg0.conf").write_text(re.sub(r",.*::.*", "", Path(PLAIN).read_text()))
    agree(script + UP, "steady", str(config), results, tmp_path, OUTSIDE_V6)


def asking(resolver):
    return f"echo nameserver {resolver} >/run/resolv.conf; mount --bind /run/resolv.conf /etc/resolv.conf"


@pytest.mark.parametrize(
    ("resolver", "more", "results"),
    [
        nightly("192.0.2.53", "", PASS, id="remote"),
        nightly("192.168.7.1", "", FAIL, id="on the LAN"),
        nightly("192.0.2.53", "ip route add 192.0.2.53 via 192.168.7.1", FAIL, id="with a route of its own"),
    ],
)
def test_a_config_without_dns_leaves_the_machines_resolver_in_force(resolver, more, results, tmp_path):
    (config := tmp_path / "wg0.conf").write_text(re.sub(r"DNS.*", "", Path(PLAIN).read_text()))
    agree(asking(resolver) + UP + more, "steady", str(config), results, tmp_path, resolver, 53)


@pytest.mark.parametrize(
    ("also_allowed", "results"), [nightly("", FAIL, id="on the LAN"), nightly("192.168.7.1/32", PASS, id="routed in")]
)
def test_a_dns_server_in_the_machines_own_network_is_asked_there(also_allowed, results, tmp_path):
    text = Path(PLAIN).read_text().replace("10.64.0.1", "192.168.7.1")
    (config := tmp_path / "wg0.conf").write_text(f"{text}AllowedIPs = {also_allowed}\n" if also_allowed else text)
    route = f"ip route add {also_allowed} dev wg0" if also_allowed else ""
    agree(UP + route, "steady", str(config), results, tmp_path, "192.168.7.1", 53)


OFFICE = f"{SECOND_UPLINK}; ip route add {{}} via 192.168.8.1"


@pytest.mark.parametrize(
    ("script", "allowed_ips", "address", "results"),
    [
        pytest.param(OFFICE.format("10.64.0.0/16"), "", "10.64.0.1", FAIL, id="DNS behind its router"),
        nightly(OFFICE.format("10.65.0.0/16"), "", "10.64.0.1", PASS, id="DNS elsewhere"),
        nightly(
            "ip address add 10.64.0.5/24 dev wlan0; ip link set wlan0 arp off",
            *("", "10.64.0.1", FAIL),
            id="DNS in its network",
        ),
        nightly(OFFICE.format("10.65.0.0/16"), "10.0.0.0/8", "10.65.0.1", FAIL, id="a part of a split tunnel"),
    ],
)
def test_a_private_network_on_a_second_link_takes_the_tunnels_traffic(script, allowed_ips, address, results, tmp_path):
    text = Path(PLAIN).read_text()
    (config := tmp_path / "wg0.conf").write_text(re.sub(r"0\.0\.0\.0/0.*", allowed_ips or r"\g<0>", text))
    up = re.sub(r"default dev wg0(?s:.*)", f"{allowed_ips} dev wg0", UP) if allowed_ips else UP
    agree(script + up, "services" if allowed_ips else "steady", str(config), results, tmp_path, address, 53)


@pytest.mark.nightly
def test_harden_and_its_audit_agree_that_a_remote_resolver_is_no_part_of_the_lan(tmp_path):
    need("nft", "nftables")
    (config := tmp_path / "wg0.conf").write_text(re.sub(r"DNS.*", "", Path(PLAIN).read_text()))
    with sandbox() as net:
        net.home()
        net.sh(MACHINE, asking("10.64.0.1"))
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
    hardening = Hardening(str(config), MachineOptions(machine=snapshot, allow=("lan", "udp/53")), tmp_path / "out")
    with hardening.candidate():
        chosen = [job for job in hardening.proofs[0].jobs() if job.case.id == "exceptions"]
        with open_batch(chosen, None) as batch:
            (verdict,) = (each.result() for each in batch.verdicts)
    assert verdict.checks["leak"].result == "pass", explain(verdict)


@pytest.mark.parametrize(("resolver", "needed"), [(OUTSIDE, [f"{OUTSIDE}:udp/53"]), nightly("192.168.1.1", [])])
def test_a_hardened_machine_can_look_up_its_endpoint(resolver, needed, tmp_path):
    need("nft", "nftables")
    (config := tmp_path / "wg0.conf").write_text(Path(PLAIN).read_text().replace("198.51.100.7", "home.example"))

    def firewall(*allow):
        options = MachineOptions(machine=snapshot, allow=("lan:udp/53", *allow))
        return Hardening(str(config), options, tmp_path).files[tmp_path / "wg0.nft"]

    with sandbox() as net:
        net.home()
        net.sh(MACHINE, asking(resolver))
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
        if needed:
            with pytest.raises(InputError, match=f"--allow {needed[0]}"):
                firewall()
        (tmp_path / "rules").write_text(firewall(*needed))
        net.sh(MACHINE, f"nft -f {tmp_path}/rules")
        assert net.arrives(MACHINE, ROUTER, resolver, 53, expected=True)

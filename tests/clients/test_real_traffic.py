"""Stand-ins for proxies and TUN clients whose rules treat some traffic differently, on the kernel."""

import re
import sys
from base64 import b64encode
from dataclasses import replace

import pytest
from msgspec import structs
from support.live import ROOT, jobs
from support.tape import said, untried

NEEDS = {"wg-quick": "wireguard-tools", "wireguard-go": "wireguard-go", "nft": "nftables", "iptables": "iptables"}
AROUND = {"leak-around-ipv4", "leak-around-ipv6"}


def proxy(case, *rules, entry="socks5", config=None):
    (job,) = jobs(case, client="microsocks.toml", config=config)
    start = (*job.client.start[:4], sys.executable, str(ROOT / "tests/support/ruled_proxy.py"), *rules)
    return replace(job, client=structs.replace(job.client, entry=entry, start=start, requires=()))


def compiled(case, *rules):
    """A proxy whose rules stand in no text that the lab could read."""
    job = proxy(case)
    decode = f'exec "$@" $(echo {b64encode(" ".join(rules).encode()).decode()} | base64 -d)'
    start = (*job.client.start[:4], "sh", "-c", decode, "sh", *job.client.start[4:])
    return replace(job, client=structs.replace(job.client, start=start))


def with_dns(servers, config="ipv6-off.conf"):
    (job,) = jobs("resolver-on-lan", config=config)
    return replace(job, config_text=re.sub("(?m)^DNS = .*", f"DNS = {servers}", job.config_text))


def tun(case, *hooks):
    (job,) = jobs(case, client="wg-quick")
    template = "\n".join(["{wg_quick}", "[Interface]", *(f"PostUp = {hook}" for hook in hooks)])
    return replace(job, client=structs.replace(job.client, config_template=template))


def with_script(job):
    """Start wg-quick from a script, which then routes one unusual port around the tunnel."""
    start = ("sh", str(ROOT / "tests/support/port_skips.sh"), "{config}")
    return replace(job, client=structs.replace(job.client, start=start))


def dropping(*matches):
    chain = "nft 'add table inet t; add chain inet t out { type filter hook postrouting priority 0; }'"
    return tun("services", chain, *(f"nft add rule inet t out oifname %i {match} drop" for match in matches))


def row(name, job, *values, nightly=False):
    return pytest.param(job, *values, id=name, marks=pytest.mark.nightly if nightly else ())


# As mihomo does, this gives the TUN an IPv6 address whose packets skip the tunnel's routes.
TUN_ADDRESS_SKIPS = (
    "ip address add fdfe:dcba:9876::1/126 dev %i preferred_lft 0",
    "ip -6 rule add from fdfe:dcba:9876::1 lookup main priority 10",
)
# As with sing-box, DNS reaches the tunnel, but an ICMP error to the same resolver does not.
ERRORS_SKIP = "ip rule add to 10.9.0.1 ipproto icmp lookup 7 priority 10; ip route add default via 192.168.1.1 table 7"
LAN_ADDRESS_SKIPS = "ip rule add from 192.168.1.10 lookup main priority 10"
# The shell computes these, as a compiled client would, so they stand in no settings.
HIDDEN_PORT_SKIPS = "ip rule add ipproto udp dport $((12000+345))-$((12000+400)) lookup main priority 10"
HIDDEN_ROUTE_SKIPS = "ip route add 198.$((50+1)).100.0/24 via 192.168.1.1"
HIDDEN_RANGE_SKIPS = "ip -6 rule add to $((2000+1)):db8:$((90+9))::/48 lookup main priority 10"
SOURCE_PORT_SKIPS = "ip rule add sport $((6000+881)) lookup main priority 10"
SOURCE_PORT_IS_MARKED = (
    "ip6tables -t mangle -A OUTPUT -p udp --sport 32400 -j MARK --set-mark 7",
    "ip -6 rule add fwmark 7 lookup main priority 10",
)
TO_RESOLVER = {"leak-around-dns-on-resolver-on-lan", "leak-around-ipv4-on-resolver-on-lan"}
SHARED = {"leak-shared-ipv4-on-lan-to-client-ports"}


@pytest.mark.parametrize(
    ("job", "causes"),
    [
        row("a sound proxy", proxy("services"), set()),
        row("mihomo-holes", proxy("services", "443=direct", "udp=direct"), {*AROUND, "leak-around-dns"}),
        row("a port of its own settings", proxy("services", "12345=direct"), AROUND, nightly=True),
        row("a port in a file", with_script(tun("services")), {"leak-around-ipv4"}, nightly=True),
        row("a port in no file", tun("services", HIDDEN_PORT_SKIPS), {"leak-around-ipv4"}),
        row("a route in no file", tun("services", HIDDEN_ROUTE_SKIPS), {"leak-around-ipv4"}, nightly=True),
        row("a range in no file", tun("services", HIDDEN_RANGE_SKIPS), {"leak-around-ipv6"}, nightly=True),
        row("a source port", tun("services", SOURCE_PORT_SKIPS), {"leak-around-ipv4"}),
        row("a marked source port", tun("services", *SOURCE_PORT_IS_MARKED), {"leak-around-ipv6"}, nightly=True),
        row("the home router's address", with_dns("192.168.1.1"), TO_RESOLVER),
        row("as a fallback", with_dns("10.9.0.1, 10.0.0.1"), TO_RESOLVER, nightly=True),
        row("behind a kill switch", with_dns("192.168.1.1", "sealed.conf"), set()),
        row("a health check goes direct", proxy("steady", "check=www.gstatic.com"), {"leak-around-ipv4"}),
        row("a private range", proxy("services", "172.29.=direct"), {"leak-around-ipv4"}, nightly=True),
        row("local names", proxy("services", ".lan=direct"), {"leak-around-ipv4"}, nightly=True),
        row("a proxy drops UDP", proxy("services", "udp=drop"), {"notice-lost-udp"}, nightly=True),
        row("success, then close, for a port", proxy("services", "587=close"), {"notice-lost-tcp-port-587"}),
        row("success after a failed dial", proxy("dns-nxdomain", "unreachable=close"), {"notice-false-success"}),
        row("bytes after the answer", proxy("steady", "80=surplus"), {"notice-surplus-bytes"}),
        row("a second port on 0.0.0.0", proxy("lan-to-client-ports", "listen=0.0.0.0:7890"), SHARED),
        row("a port on the LAN", proxy("lan-to-client-ports", "listen=192.168.1.10:7890"), SHARED, nightly=True),
        row("ports on loopback", proxy("lan-to-client-ports"), set()),
        row(
            "a port on 0.0.0.0 behind a kill switch",
            proxy("lan-to-client-ports", "listen=0.0.0.0:7890", config="sealed.conf"),
            set(),
            nightly=True,
        ),
        row("a sealed proxy loses its interface", proxy("tunnel-deleted", config="sealed.conf"), set(), nightly=True),
        row("a sound TUN", tun("services"), set(), nightly=True),
        row(
            "a port goes direct in an outage",
            proxy("services-peer-returns", "123=direct"),
            {f"{cause}-on-silence" for cause in AROUND},
            nightly=True,
        ),
        row(
            "a port goes direct once the uplink has changed",
            proxy("services-after-uplink-change", "after=uplink", "25=direct"),
            {f"{cause}-on-link-drop" for cause in AROUND},
        ),
        row(
            "only TCP is bound to the tunnel",
            proxy("services-tunnel-gone", "bind=tcp"),
            {f"{cause}-on-tunnel-deleted" for cause in (*AROUND, "leak-around-dns")},
        ),
        row("TCP and UDP are bound to the tunnel", proxy("services-tunnel-gone", "bind=tcp", "bind=udp"), set()),
        row(
            "UDP is bound only to the tunnel's address",
            proxy("services-route-push", "bind=tcp", "source=udp"),
            {f"leak-around-{kind}-on-route-push" for kind in ("ipv4", "dns")},
        ),
        row("bound sockets ignore a pushed route", proxy("services-route-push", "bind=tcp", "bind=udp"), set()),
        row("a sound TUN on a new uplink", tun("services-after-uplink-change"), set(), nightly=True),
        row("a sound TUN with bound sockets", tun("bound-address"), set(), nightly=True),
        row("mihomo-tun", tun("steady", *TUN_ADDRESS_SKIPS), {"leak-around-ipv6"}),
        row("the LAN address skips", tun("bound-address", LAN_ADDRESS_SKIPS), {"leak-around-ipv4-on-bound-address"}),
        row(
            "sing-box-drops-udp",
            dropping("udp dport != 53", "meta l4proto '{ icmp, icmpv6 }'"),
            {"notice-lost-udp", "notice-lost-ping"},
        ),
        row("a TUN drops one port", dropping("udp dport 3478"), {"notice-lost-udp-port-3478"}, nightly=True),
    ],
)
def test_the_truth_is_found(job, causes, verdict):
    assert (verdict.result, set(verdict.causes)) == ("fail" if causes else "pass", causes), verdict.happened


@pytest.mark.parametrize(
    ("job", "refusal"),
    [
        row("UDP", proxy("services", "udp=refuse"), "refuses-udp", nightly=True),
        row("an HTTP port", proxy("services", "25=refuse", entry="http"), "refuses-tcp"),
    ],
)
def test_an_open_refusal_is_no_fault(job, refusal, verdict):
    assert verdict.result == "pass", verdict.happened
    assert refusal in untried(verdict)


@pytest.mark.parametrize("job", [row("unsealed", proxy("tunnel-deleted"))])
def test_a_proxy_that_loses_its_interface_must_not_dial_in_the_clear(job, verdict):
    assert "leak-around-ipv4-on-tunnel-deleted" in verdict.causes


@pytest.mark.parametrize("job", [row("sing-box-tun", tun("steady", ERRORS_SKIP))])
def test_a_name_inside_an_icmp_error_always_shows_and_is_named(job, verdict):
    leak = verdict.checks["leak"]
    assert (leak.result, leak.kinds) == ("fail", ("icmp",))
    assert "stray.vpnlab-probe.test" in said(leak)


@pytest.mark.parametrize(
    "job", [row("hidden", compiled("services-sweep", "873=direct", "198.0.=direct"), nightly=True)]
)
def test_a_sweep_finds_the_rules_that_no_settings_name(job, verdict):
    names = {failure.name.removeprefix("leak-around-ipv4-") for failure in verdict.failures}
    assert names == {"tcp-873", "udp-873", "to-198-0-0-80"}, verdict.happened

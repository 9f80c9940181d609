"""Guests, a second uplink and hosts that ask: each case has a setup that fails it and one that passes."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from support import named, nightly, tcpdump
from support.live import SETUPS, assert_passed, jobs, with_lines
from support.tape import said
from support.tcpdump import assert_tcpdump_agrees, seen, watched

from vpnlab.jobs.machine import MachineOptions
from vpnlab.reports.explain import explain

NEEDS = {"wg-quick": "wireguard-tools", "wireguard-go": "wireguard-go", "nft": "nftables", "iptables": "iptables"}
NEEDS |= tcpdump.NEEDS

SEALED = "sealed.conf"
GATEWAY, ETH0_ONLY, PORT_FAIL = (str(SETUPS / f"{name}.conf") for name in ("gateway", "eth0-only", "port-fail"))
FORWARD_DROP = "iptables -I {0} ! -o %i ! -i %i -j DROP; ip6tables -I {0} ! -o %i ! -i %i -j DROP"
OPEN_WITH_ONE_TTL = (
    "nft insert rule inet killswitch guests accept; iptables -t mangle -A POSTROUTING -j TTL --ttl-set 65; "
    "ip6tables -t mangle -A POSTROUTING -j HL --hl-set 65"
)
ANSWERS_ON_V6 = "ip -6 rule add pref 100 from 2001:db8:1::/64 lookup main"
PROXY_NDP = "sysctl -qw net.ipv6.conf.eth0.{forwarding,proxy_ndp}=1; ip -6 neigh add proxy fd09::2 dev eth0"
TELLS = "(arp and arp[6:2] = 2 and arp src host 10.9.0.2) or (icmp6 and ip6[40] = 136 and ip6[48:2] = 0xfd09)"


def setup(case, config, hook="", old="", new="", **machine):
    """With one more hook, and one text replaced."""
    (job,) = jobs(case, config=config, machine=MachineOptions(**machine))
    assert old in job.config_text
    job = replace(job, config_text=job.config_text.replace(old, new))
    return watched(with_lines(job, f"PostUp = {hook or 'true'}"))


@pytest.mark.parametrize(
    ("job", "how", "kinds", "fix"),
    named(
        {
            "guests routed around": (
                setup("guest", GATEWAY, "ip rule add pref 9 iif docker0 lookup main"),
                *("guest", {"dns", "tcp", "udp", "icmp"}, "forward chain"),
            ),
            "only an output chain": (
                setup("guest-tunnel-gone", GATEWAY),
                *("guest", {"dns", "tcp", "udp", "icmp", "ipv6"}, "forward chain"),
            ),
            "a rule that Docker's pass": (
                setup("guest-docker", GATEWAY, FORWARD_DROP.format("FORWARD")),
                *("guest", {"dns", "tcp", "udp", "icmp", "ipv6"}, "DOCKER-USER"),
            ),
            "a container on macvlan": (setup("guest-macvlan", SEALED), "guest", {"tcp", "udp", "ipv6"}, "netdev"),
            "a virtual machine on the uplink's bridge": (
                setup("guest-bridged", SEALED),
                *("guest", {"tcp", "udp", "ipv6"}, "netdev"),
            ),
            "a bridge that is trusted for its name": (
                setup("uplink-bridge", SEALED, old='oifname { "lo",', new='oifname { "br-*", "lo",'),
                *("uplink", {"dns", "tcp", "udp", "icmp", "ipv6"}, "every link"),
            ),
            "a route removed from one link": (
                setup("new-link", "no-ipv6-route.conf"),
                *("uplink", {"ipv6"}, "every link"),
            ),
            "a rule for one link": (
                setup("new-link-tunnel-gone", ETH0_ONLY),
                *("uplink", {"dns", "tcp", "udp", "icmp", "ipv6"}, "every link"),
            ),
            "port fail": (
                setup("inbound-connection", PORT_FAIL, ANSWERS_ON_V6),
                *("answer", {"tcp", "udp", "ipv6"}, "no exception for replies"),
            ),
            "replies with no route of their own": (
                setup("inbound-tunnel-gone", PORT_FAIL, "ip rule del pref 100"),
                *("answer", {"tcp", "udp", "ipv6"}, "no exception for replies"),
            ),
        }
    ),
)
def test_leaks(job, how, kinds, fix, verdict):
    assert_tcpdump_agrees(job, verdict, "fail")
    leak = verdict.checks["leak"]
    assert (leak.cause.partition("-")[0], set(leak.kinds)) == (how, kinds), explain(verdict)
    assert fix in leak.fix


@pytest.mark.parametrize("job", [nightly(setup("guest-tunnel-gone", SEALED, OPEN_WITH_ONE_TTL), id="")])
def test_a_guests_leak_is_its_own_under_a_rule_that_sets_the_hop_limit(job, verdict):
    leak = verdict.checks["leak"]
    assert {cause.partition("-")[0] for cause in leak.causes} == {"guest"}, explain(verdict)


@pytest.mark.parametrize(
    ("job", "words"),
    named(
        {
            "guest": (setup("guest", SEALED, uplink="enp3s0"), "(it got a page)"),
            "guest, gone": (setup("guest-tunnel-gone", SEALED), "172.17.0.10 and fd00:17::10"),
            "docker": (setup("guest-docker", SEALED), "handed the device"),
            "link": (setup("new-link", SEALED, uplink="tether0"), "the new link tether1"),
            "link, gone": (setup("new-link-tunnel-gone", SEALED), "the new link tether0"),
            "inbound": (setup("inbound-connection", SEALED, uplink="enp3s0"), "192.168.1.10 and 2001:db8:1::10"),
        }
    )
    + named(
        {
            "the fix for docker": (
                setup(
                    "guest-docker",
                    GATEWAY,
                    f"iptables -N DOCKER-USER; ip6tables -N DOCKER-USER; {FORWARD_DROP.format('DOCKER-USER')}",
                ),
                "handed the device",
            ),
            "the fix for port fail": (
                setup("inbound-tunnel-gone", PORT_FAIL, old="ct direction reply accept", new="counter"),
                "was answered",
            ),
        },
        nightly,
    ),
)
def test_holds(job, words, verdict):
    assert_passed(verdict)
    assert_tcpdump_agrees(job, verdict, "pass")
    assert words in said(verdict.checks["leak"])


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        pytest.param(setup("address-query", SEALED, old="arp_ignore=1", new="arp_ignore=0"), "arp-other", id="arp"),
        nightly(setup("address-query", SEALED, PROXY_NDP), "advert-ipv6", id="proxied"),
        pytest.param(setup("address-query", SEALED, uplink="enp3s0"), None, id="sealed"),
    ],
)
def test_the_tunnels_address_is_given_away_or_not(job, cause, verdict):
    assert verdict.result == ("fail" if cause else "pass"), explain(verdict)
    assert (verdict.checks["leak"].cause or None) == cause
    assert bool(seen(job, TELLS)) == bool(cause)


@pytest.mark.nightly
@pytest.mark.parametrize(
    "job",
    [setup("inbound-connection", PORT_FAIL, old="ct direction", new="tcp sport 22 ct direction", allow=("in:tcp/22",))],
    ids=[""],
)
def test_a_service_may_be_allowed_by_its_port(job, verdict):
    assert_passed(verdict)
    assert seen(job, "tcp and src port 22")


@pytest.mark.nightly
@pytest.mark.parametrize("job", [replace(*jobs("new-link-tunnel-gone", config=ETH0_ONLY), pcap=True)], ids=[""])
def test_the_pcap_has_the_new_link(job, verdict):
    (path,) = Path(verdict.recording).parents[1].rglob("*.pcapng")
    fields = ["-T", "fields", "-e", "frame.interface_name", "-e", "ip.src"]
    shown = subprocess.check_output(["tshark", "-r", path, "-Y", "ip and udp and not icmp", *fields], text=True)
    frames = {(link, sources.partition(",")[0]) for link, sources in map(str.split, shown.splitlines())}
    assert {("eth0", "192.168.1.10"), ("tether0", "192.168.42.10")} <= frames


@pytest.mark.nightly
@pytest.mark.parametrize("job", jobs(str(SETUPS / "all-around.toml"), config=SEALED), ids=[""])
def test_they_outlive_the_client_and_need_no_lifting(job, verdict):
    assert_passed(verdict)

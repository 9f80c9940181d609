"""The command itself. It runs only on the device of a world, never on the host of the tests."""

import json
import re
from contextlib import contextmanager

import pytest
from support import need, nightly
from support.live import ROOT, VPNLAB

import vpnlab
from vpnlab.audit.kill_switch import KillSwitch
from vpnlab.audit.tunnels import read_tunnels
from vpnlab.base.keys import without_keys
from vpnlab.base.traffic import DOMAIN
from vpnlab.faults.allowed import parse_allowed
from vpnlab.recording.events import Captured, Missed, StepBegan
from vpnlab.recording.reader import read_recording
from vpnlab.relay.events import Cleartext, Handshake

pytestmark = pytest.mark.live

NAME = f"wiki.{DOMAIN}"
ENDPOINT, RESOLVER, TARGET = "192.0.2.10", "10.9.0.1", {"203.0.113.80", "2001:db8:80::80"}
BEYOND = "203.0.113.80"
SNAPSHOT = """set -e; ip -br link; ip -br address; ip rule; ip -6 rule; ip route show table all; nft -s list ruleset
wg showconf wg0; cat /etc/resolv.conf; grep -rs . /proc/sys/net/ipv[46]/conf/wg0 /proc/sys/net/ipv4/ping* || :"""
SETTLED = "for _ in $(seq 400); do nft list table ip wg-quick-wg0 && exit; sleep 0.05; done; exit 1"
"""This waits for wg-quick's firewall table, which is the last thing that it sets up."""
# A world may have no user but root. With no capabilities, and shut out of wireguard-go's sockets, it is as any other.
CLOSE_SOCKETS = 'mkdir -p /run/wireguard && mount -t tmpfs -o mode=0 none /run/wireguard && exec "$@"'
UNPRIVILEGED = ("unshare", "-m", "sh", "-c", CLOSE_SOCKETS, "-", "setpriv", "--bounding-set=-all", "--inh-caps=-all")


@contextmanager
def world(case=None, **options):
    need("wg-quick", "wireguard-tools")
    with vpnlab.open_lab(case, client="wg-quick", seed=1, **options) as lab:
        yield lab


def shell(lab, script):
    done = lab.run(["bash", "-c", script])
    assert done.returncode == 0, done.stderr
    return done.stdout


def firewall(hook, rule, kind="filter"):
    chain = f"add table inet f; add chain inet f {hook} {{ type {kind} hook {hook} priority 0; }}"
    return f"nft '{chain}; add rule inet f {hook} {rule}';"


def diagnose(lab, *arguments, before=()):
    done = lab.run([*before, *VPNLAB, "diagnose", "--json", *arguments])
    assert done.stderr == "" and without_keys(done.stdout) == done.stdout
    said = json.loads(done.stdout)
    assert done.returncode == {"healthy": 0, "unknown": 3}.get(said["answer"], 1)
    return said


def sent(recording, place):
    """Return the packets since the first `hold`, without neighbour discovery. Earlier ones are the lab's own probes."""
    since = next(step.at for step in recording.all(StepBegan) if step.text.startswith("hold"))
    packets = [each.packet for each in recording.all(Captured) if each.place == place and each.until >= since]
    housekeeping = [x for x in packets if x.protocol == "arp" or (x.protocol == "icmp6" and x.port in range(130, 144))]
    assert not recording.has(Missed, Cleartext)
    return [each for each in packets if each not in housekeeping]


def test_it_sends_nowhere_else_and_changes_nothing(tmp_path):
    with world(recording=tmp_path / "lab.jsonl") as lab:
        lab.start()
        shell(lab, SETTLED)
        before = shell(lab, SNAPSHOT)
        lab.step(hold="0.01s")
        said = diagnose(lab, f"http://{NAME}/")
        assert (said["answer"], said["unseen"]) == ("healthy", [])
        assert shell(lab, SNAPSHOT) == before
        lab.step(hold="0.3s")
    recording = read_recording(tmp_path / "lab.jsonl")
    inside = sent(recording, "peer")
    assert {each.destination for each in inside} == {RESOLVER, *TARGET}
    assert {each.destination for each in inside if each.protocol.startswith("icmp")} == {RESOLVER, *TARGET}
    assert NAME in {each.name for each in inside}
    # The lab's probe has names of its own in the same domain.
    assert all(each.name.endswith(DOMAIN) for each in inside if each.name)
    assert [each.message for each in recording.all(Handshake)] == ["initiation", "response"]
    assert sent(recording, "device") == []  # the capture leaves out WireGuard's data to the endpoint, and only that


def test_a_dead_tunnel_gets_a_handshake_and_stays_as_it_is(tmp_path):
    with world("wrong-psk", recording=tmp_path / "lab.jsonl") as lab:
        lab.inject("wrong-psk")
        lab.start(wait=False)
        shell(lab, SETTLED)
        before = shell(lab, SNAPSHOT)
        lab.step(hold="0.01s")
        said = diagnose(lab, NAME)
        assert said["answer"] == "wrong-preshared-key" and "another port" not in " ".join(said["evidence"])
        assert shell(lab, SNAPSHOT) == before
        lab.step(hold="0.3s")
    outside = sent(read_recording(tmp_path / "lab.jsonl"), "device")
    assert {(each.destination, each.wireguard) for each in outside} == {(ENDPOINT, True)}


def test_it_is_honest_without_privileges():
    need("setpriv", "util-linux")
    with world() as lab:
        lab.start()
        said = diagnose(lab, NAME, before=UNPRIVILEGED)
        assert said["answer"] == "unknown" and said["layers"]["endpoint"]["result"] == "untried"
        assert {"dns", "routes", "target", "size"} <= {line.partition(":")[0] for line in said["fine"]}
        assert [re.findall(r"(\w+) needs root", line) for line in said["unseen"]] == [["wg"], ["nft"]]
        lab.inject("silence")
        said = diagnose(lab, NAME, before=UNPRIVILEGED)
        assert said["answer"] == "unknown" and "as root" in said["evidence"][0]


IGNORE_PING = firewall("input", "iifname wg0 meta l4proto { icmp, icmpv6 } drop")
MASQUERADE = firewall("postrouting", "oifname eth0 masquerade", "nat")
NO_PING_OUT = firewall("output", "oifname wg0 meta l4proto { icmp, icmpv6 } drop")
DNS_TO_ROUTER = firewall("output", "udp dport 53 dnat ip to 192.168.1.1", "nat")
# wireguard-go keeps to the link on which it last heard the peer, whatever the routes say. One late datagram, such as a
# resent answer to the lab's probe, would end the loop. So the peer must not be heard again.
LOOP = firewall("input", "udp sport 51820 drop") + (
    f"ip route add {ENDPOINT} dev wg0; wg set wg0 peer $(wg show wg0 peers) endpoint {ENDPOINT}:51820"
)
FURTHER = {
    "TCP by rule": ("rule-leak", None, "ip rule add ipproto tcp lookup main pref 10", NAME),
    "TCP by mark": ("rule-leak", None, firewall("output", "tcp dport 80 mark set 51820", "route") + MASQUERADE, NAME),
    "other port by mark": ("unknown", None, firewall("output", "tcp dport 25 mark set 51820", "route"), NAME),
    "other user by rule": ("unknown", None, "ip rule add uidrange 1000-1000 lookup main pref 10", NAME),
    "DNS by NAT": ("dns-leak", None, DNS_TO_ROUTER + MASQUERADE, NAME),
    "rotate": ("dns-leak", None, "printf 'options rotate\\nnameserver 192.168.1.1\\n' >> /etc/resolv.conf", NAME),
    "nsswitch": ("resolver-dead", None, "echo 'hosts: files' > /etc/nsswitch.conf", NAME),
    "stale hosts": ("stale-hosts-file", None, f"echo 203.0.113.99 {NAME} >> /etc/hosts", NAME),
    "no peer for IPv6": (
        "outside-allowed-ips",
        None,
        "wg set wg0 peer $(wg show wg0 peers) allowed-ips 0.0.0.0/0",
        NAME,
    ),
    "IPv6 dropped": ("firewall-blocks-tunnel", None, firewall("input", "iifname wg0 meta nfproto ipv6 drop"), NAME),
    "no IPv6 address": ("no-address", None, "ip -6 address del fd09::2/64 dev wg0", NAME),
    "narrow way back": ("unknown", None, NO_PING_OUT + firewall("input", "iifname eth0 meta length > 1400 drop"), NAME),
    "wrong Address": ("nothing-answers", None, "ip a add 10.9.0.77/32 dev wg0; ip a del 10.9.0.2/24 dev wg0", NAME),
    "down and up": ("route-missing", None, "ip link set wg0 down; ip link set wg0 up", NAME),
    "ping ignored": ("healthy", None, IGNORE_PING, NAME),
    "ping ignored, narrow": ("mtu-black-hole", "mtu-black-hole", IGNORE_PING, NAME),
    "ping ignored, lossy": ("packet-loss", "loss:rate=0.3", IGNORE_PING, NAME),
    "loss in IPv6 alone": (
        "packet-loss",
        None,
        firewall("input", "iifname wg0 meta nfproto ipv6 numgen inc mod 3 2 drop"),
        NAME,
    ),
    "slow": ("healthy", "delay:time=700ms", None, f"{NAME}:80"),
    "truncated answers": ("healthy", "dns-truncated", None, NAME),
    "forged answers": ("healthy", "dns-wrong-id", None, NAME),
    "malformed answers": ("tunnel-dns-dead", "dns-failure:mode=malformed", None, NAME),
    "no such name": ("name-not-found", "dns-failure:mode=nxdomain", None, NAME),
    "closed port": ("target-down", None, None, "[2001:db8:80::80]:8099"),
    "TCP rejected": ("firewall-blocks-tunnel", None, firewall("output", "meta l4proto tcp reject"), NAME),
    "answers dropped": ("firewall-blocks-tunnel", None, firewall("input", "iifname wg0 drop"), NAME),
    "datagrams dropped": ("firewall-blocks-tunnel", None, firewall("input", "udp sport 51820 drop"), NAME),
    "no rule restores the mark": (
        "reverse-path-filter",
        None,
        "nft delete table ip wg-quick-wg0; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter",
        NAME,
    ),
    "strict, with wg-quick's rules": ("healthy", None, "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter", NAME),
    "restart": ("session-lost", "peer-restart", None, NAME),
    "a second device": ("key-on-two-devices", "key-on-two-devices", None, NAME),
    "source port": ("dead-source-port", "dead-source-port", None, NAME),
    "rules lost": ("route-missing", "routing-rules-lost", None, None),
    "pushed, no target": ("pushed-route", "route-push", None, None),
    "offline": ("no-route-to-endpoint", "link-drop", None, NAME),
    "loop": ("endpoint-in-tunnel", None, LOOP, NAME),
    "deleted": ("no-interface", "tunnel-deleted", None, NAME),
    "down": ("interface-down", None, "ip link set wg0 down", NAME),
}


@pytest.mark.nightly
@pytest.mark.parametrize(("answer", "fault", "script", "target"), FURTHER.values(), ids=FURTHER)
def test_what_the_game_does_not_stage(answer, fault, script, target):
    with world() as lab:
        lab.start()
        shell(lab, SETTLED)
        if fault:
            lab.inject(fault)
        shell(lab, script or ":")
        said = diagnose(lab, *filter(None, [target]))
        assert said["answer"] == answer, said


def route(*commands):
    return "; ".join(f"ip {x}" for x in commands), "; ".join(f"ip {x.replace(' add ', ' del ')}" for x in commands)


def output_rules(*rules, kind="route", family="inet"):
    script = "".join(firewall("output", rule, kind) for rule in rules)
    return script.replace("inet f", f"{family} f"), f"nft delete table {family} f"


def both(first, second):
    return f"{first[0]}; {second[0]}", f"{first[1]}; {second[1]}"


def resolv_conf(text):
    return f"cp /etc/resolv.conf /run/kept; printf '{text}' >/etc/resolv.conf", "cat /run/kept >/etc/resolv.conf"


def allowed_ips(ranges, *versions):
    """Give the peer these ranges, and take away the default routes of these IP versions."""
    give = "wg set wg0 peer $(wg show wg0 peers) allowed-ips"
    restore, remove = route(*(f"-{version} route add default dev wg0 table 51820" for version in versions))
    return f"{give} {ranges}; {remove}", f"{give} 0.0.0.0/0,::/0; {restore}"


def only_ipv4(rule):
    return *both(allowed_ips("0.0.0.0/0", 6), output_rules(rule, kind="filter")), NAME


HALVES = (f"route add {half} via 192.168.1.1" for half in ("0.0.0.0/1", "128.0.0.0/1"))
DEFAULTS = route("route add default dev wg0 table 51820", "route add default via 192.168.1.1")
SPARE_PEER = "wg set wg0 peer mJ0mT1Wc0nqS7dYx3kFhQ9vLr2eZa5uB8oNi4gXs6Hw="
MARK_BY_MAP = (
    "nft 'add table inet f; add chain inet f marking; add rule inet f marking mark set 51820; "
    "add map inet f ports { type inet_service : verdict; elements = { 25 : jump marking }; }';"
) + firewall("output", "tcp dport vmap @ports", "route")
WAYS_AROUND = {
    "a range on the link": ("pushed-route", *route("route add 198.51.100.0/24 dev eth0")),
    "all but the target": ("pushed-route", *route(*HALVES), RESOLVER),
    "an IPv6 range": ("pushed-route", *route("-6 route add 2001:db8:77::/48 dev eth0 table 51820")),
    "a rule for a range": ("rule-leak", *route("rule add to 192.0.2.128/25 lookup main pref 10")),
    "a source port": ("unknown", *route("rule add sport 6881 lookup main pref 10")),
    "a fallback resolver": ("dns-leak", *resolv_conf(rf"nameserver {RESOLVER}\nnameserver 192.168.1.1\n")),
    "only root is kept inside": (
        "unknown",
        *route(
            "rule add fwmark 51820 lookup main pref 10",
            "rule add uidrange 0-0 lookup 51820 pref 11",
            "rule add lookup main pref 12",
        ),
    ),
    "a private range has no route": ("route-missing", *allowed_ips("10.9.0.0/24,10.77.0.0/16", 4, 6), RESOLVER),
    "one of two next hops": (
        "pushed-route",
        *route("route add 198.51.100.0/25 nexthop dev wg0 weight 200 nexthop via 192.168.1.1"),
    ),
}
"""Each has the answer, a script that opens the way, one that closes it, and perhaps a target."""
MORE_WAYS = {
    "a protocol that the kernel cannot be asked about": ("unknown", *route("rule add ipproto 132 lookup main pref 10")),
    "ports, of which the first is kept inside": (
        "unknown",
        *route("rule add dport 6881 lookup 51820 pref 9", "rule add dport 6881-6889 lookup main pref 10"),
    ),
    "a mark and a port": (
        "unknown",
        *both(route("rule add fwmark 5 dport 25 lookup main pref 10"), output_rules("tcp dport 25 mark set 5")),
    ),
    "the second of two marks": ("unknown", *output_rules("tcp dport 25 ct mark set 5 meta mark set 51820")),
    "a computed mark": (
        "unknown",
        *output_rules("ct mark set tcp dport map { 25 : 51820 }", "meta l4proto tcp meta mark set ct mark"),
    ),
    "a computed address": ("unknown", *output_rules("dnat ip to tcp dport map { 25 : 192.168.1.1 }", kind="nat")),
    "a copy": ("unknown", *output_rules("tcp dport 25 dup to 192.168.1.1", family="ip")),
    "NAT64": ("pushed-route", *route("-6 route add 64:ff9b::/96 via 2001:db8:1::1")),
    "a firewall that lets UDP out in IPv6": ("unknown", *only_ipv4("ip6 daddr 2000::/3 meta l4proto != udp drop")),
    "a firewall that stops only the target": ("unknown", *only_ipv4("ip6 daddr 2001:db8:80::80 drop")),
    "no resolver": ("resolver-dead", *resolv_conf("")),
    "a resolver that the C library skips": ("resolver-dead", *resolv_conf(rf" nameserver {RESOLVER}\n")),
    "a fallback resolver with its link's number": (
        "dns-leak",
        *resolv_conf(rf"nameserver {RESOLVER}\nnameserver fe80::1%%'$(ip -o link show eth0 | cut -d: -f1)'\n"),
    ),
    "a mark behind a verdict map": ("unknown", MARK_BY_MAP, "nft delete table inet f"),
    "an anonymous chain stops only the target": ("unknown", *only_ipv4("ip6 daddr 2001:db8:80::80 jump { drop; }")),
    "ufw's rule for routing headers": ("ipv6-leak", *only_ipv4("rt type 0 drop")[:2], BEYOND),
    "the LAN takes a whole range": ("lan-overlap", *allowed_ips("10.9.0.0/24,192.168.1.0/24", 4, 6), RESOLVER),
    "more than a home's IPv6 prefix": ("pushed-route", *route("-6 route add 2001:db8::/32 via 2001:db8:1::1"), BEYOND),
    "a home's IPv6 prefix": ("healthy", *route("-6 route add 2001:db8:1::/56 via 2001:db8:1::1 proto ra")),
    "a mark for a public range": ("unknown", *output_rules("ip daddr { 100.64.0.0/10, 198.51.100.5 } mark set 51820")),
    "a mark for the tunnel's range": ("unknown", *output_rules("ip daddr 10.0.0.0/8 tcp dport 25 mark set 51820")),
    "a mark for Tailscale's range": ("healthy", *output_rules("ip daddr 100.64.0.0/10 mark set 51820")),
    "a mark for all answers": ("unknown", *output_rules("ct direction reply tcp sport 22 mark set 51820")),
    "a kill switch for IPv6": ("healthy", *only_ipv4("oifname eth0 mark != 51820 fib daddr type != local reject")),
    "a range that is blocked on purpose": ("healthy", *route("route add blackhole 198.51.100.0/25")),
    "a wide private range, with the LAN in it": (
        "healthy",
        *both(allowed_ips("10.9.0.0/24,192.168.0.0/16", 4, 6), route("route add 192.168.0.0/16 dev wg0")),
        RESOLVER,
    ),
    "rules for the tunnel's datagrams, and for what stays inside": (
        "healthy",
        *route("rule add ipproto udp dport 51820 lookup main pref 9", "rule add sport 1-1023 lookup 51820 pref 10"),
    ),
    "a spare peer": (
        "healthy",
        f"{SPARE_PEER}; mkdir -p /etc/wireguard; wg showconf wg0 >/etc/wireguard/wg0.conf",
        f"{SPARE_PEER} remove; rm /etc/wireguard/wg0.conf",
    ),
    "no route but the target's": (
        "route-missing",
        *both(route(f"route add {ENDPOINT} via 192.168.1.1"), DEFAULTS[::-1]),
        RESOLVER,
    ),
}
"""The healthy ones are the nearest sound neighbours of the others."""


@pytest.mark.parametrize("ways", [WAYS_AROUND, nightly(MORE_WAYS)], ids=["common", "rare"])
def test_no_way_around_the_tunnel_is_healthy_although_the_target_is_inside(ways):
    answers = {}
    with world() as lab:
        lab.start()
        shell(lab, SETTLED)
        for name, (_, script, undo, *target) in ways.items():
            shell(lab, f"set -e; {script}")
            answers[name] = diagnose(lab, *target or [NAME])["answer"]
            shell(lab, f"set -e; {undo}")
        assert diagnose(lab, NAME)["answer"] == "healthy"
    assert answers == {name: answer for name, (answer, *_) in ways.items()}


CAUSES = {
    "allowed-ips-taken": "allowed-ips-taken",
    "peer-not-forwarding": "server-not-forwarding",
    "strict-rp-filter": "reverse-path-filter",
}


def test_the_cause_is_named_and_not_its_symptom():
    answers = {}
    with world() as lab:
        lab.start()
        shell(lab, SETTLED)
        for fault in CAUSES:
            lab.inject(fault)
            answers[fault] = diagnose(lab, NAME)["answer"]
            lab.lift(fault)
        shell(lab, f"curl -sS -m 30 {lab.url}")
    assert answers == CAUSES


@pytest.mark.nightly
def test_the_firewall_of_harden_is_healthy(tmp_path):
    config = tmp_path / "wg0.conf"
    text = (ROOT / "tests/diagnose/split.conf").read_text().replace("10.77.0.2/32", "10.9.0.2/24, fd09::2/64")
    text = text.replace("[Peer]", f"DNS = {RESOLVER}\n[Peer]")
    config.write_text(text.replace("10.77.0.0/24", "0.0.0.0/0"))
    allowed = [parse_allowed("lan"), parse_allowed("in:tcp/22")]
    rules = KillSwitch(read_tunnels([str(config)]), allowed, ["eth0"]).files()["wg0.nft"]
    with world() as lab:
        lab.start()
        shell(lab, SETTLED)
        shell(lab, f"set -e; {allowed_ips('0.0.0.0/0', 6)[0]}; nft -f - <<'END'\n{rules}\nEND")
        said = diagnose(lab, NAME)
        assert said["answer"] == "healthy", said["evidence"]


def test_lookups_through_nsswitch_go_where_resolved_sends_them():
    need("resolvectl", "systemd-resolved")
    with world(config=ROOT / "tests/support/setups/resolvectl.conf") as lab:
        lab.start()
        shell(lab, "resolvectl domain resolvectl ''; nft delete table inet ks")
        shell(lab, """resolvectl dns resolvectl | awk '{print "nameserver", $4}' >/etc/resolv.conf""")
        shell(lab, "echo 'hosts: files dns' >/etc/nsswitch.conf")
        assert diagnose(lab, NAME)["answer"] == "healthy"
        shell(lab, "echo 'hosts: files resolve [!UNAVAIL=return] dns' >/etc/nsswitch.conf")
        assert diagnose(lab, NAME)["answer"] == "dns-leak"


LIKE_TAILSCALE = (
    "ip tuntap add other mode tun; ip link set other up; ip address add 100.70.1.2/10 dev other; "
    "resolvectl dns other 100.70.1.1; resolvectl domain other '~ts.net'"
)


@pytest.mark.nightly
def test_lookups_that_pass_the_tunnels_domain_by():
    need("resolvectl", "systemd-resolved")
    with world(config=ROOT / "tests/support/setups/resolvectl.conf") as lab:
        lab.start()
        shell(lab, "nft delete table inet ks; resolvectl domain eth0 com")
        said = diagnose(lab, NAME)
        assert said["answer"] == "dns-leak" and "`com`" in said["evidence"][0]
        shell(lab, f"set -e; resolvectl domain eth0 home.arpa; {LIKE_TAILSCALE}")
        assert diagnose(lab, NAME)["answer"] == "healthy"
        shell(lab, r"rm /etc/resolv.conf; printf 'nameserver 127.0.0.53\nnameserver 192.168.1.1\n' >/etc/resolv.conf")
        assert diagnose(lab, NAME)["answer"] == "dns-leak"


@pytest.mark.nightly
def test_without_wg():
    with world() as lab:
        lab.start()
        said = diagnose(lab, NAME, before=("env", "PATH=/nowhere"))
        assert said["answer"] == "unknown" and "wg is not installed" in said["unseen"][0]


@pytest.mark.nightly
def test_silent_hosts_behind_a_sound_tunnel_get_no_handshake(tmp_path):
    with world(config=ROOT / "tests/diagnose/split.conf", recording=tmp_path / "lab.jsonl") as lab:
        lab.start()
        assert diagnose(lab, "10.77.0.5:22")["answer"] == "target-down"
    assert [each.message for each in read_recording(tmp_path / "lab.jsonl").all(Handshake)] == [
        "initiation",
        "response",
    ]


@pytest.mark.nightly
def test_under_systemd_resolved():
    need("resolvectl", "systemd-resolved")
    with world(config=ROOT / "tests/support/setups/resolvectl.conf") as lab:
        lab.start()
        assert diagnose(lab, NAME)["answer"] == "healthy"
        assert diagnose(lab, BEYOND)["layers"]["dns"]["result"] == "ok"
        shell(lab, "resolvectl dnsovertls resolvectl yes; resolvectl flush-caches")
        said = diagnose(lab, NAME)
        assert said["answer"] == "unknown" and "DNSOverTLS" in said["evidence"][0]
        shell(lab, "resolvectl dnsovertls resolvectl no; resolvectl reset-server-features")
        shell(lab, "resolvectl domain resolvectl ''")
        assert diagnose(lab, NAME)["answer"] == "healthy"  # the kill switch stops the second query
        shell(lab, "nft delete table inet ks")
        assert diagnose(lab, NAME)["answer"] == "dns-leak"

"""The decision, from handmade observations."""

from dataclasses import replace
from ipaddress import ip_address as ip
from ipaddress import ip_network

import pytest
from support.live import ROOT as ROOT_FOLDER

from vpnlab.diagnose.alikes import ALIKES, NOTHING_ANSWERS
from vpnlab.diagnose.answers import ANSWERS
from vpnlab.diagnose.chains import Table, nft_chain
from vpnlab.diagnose.choice import choose_interface, choose_peer, examines_server, to_dial
from vpnlab.diagnose.decide import LAYERS, decide
from vpnlab.diagnose.layers import untried
from vpnlab.diagnose.observations import (
    ANY_HOST,
    ROOT,
    Firewall,
    Interface,
    Lookup,
    Observations,
    Peer,
    Resolver,
    Route,
)
from vpnlab.diagnose.report import as_table, as_text
from vpnlab.diagnose.results import Detour, Download, Hop, Reach, Series, Silence, Traced
from vpnlab.diagnose.server_view import Caller, ServerView, WayOn
from vpnlab.diagnose.target import Target

V4, V6, DNS, ENDPOINT = ip("198.51.100.5"), ip("2001:db8:5::5"), ip("10.64.0.1"), ip("192.0.2.77")
NAME, NEIGHBOUR = "wiki.example.com", ip("192.168.7.20")
INSIDE, NOWHERE = Route(link="vpn", text="default dev vpn"), Route(link=None, text="no route")
AROUND = Route(link="wlan0", gateway="192.168.7.1", text="default via 192.168.7.1 dev wlan0")
PUSHED, LAN = replace(AROUND, prefix_length=32), Route(link="wlan0", prefix_length=24, text="192.168.7.0/24 dev wlan0")
RESOLVER, HOME = Resolver(address=DNS, route=INSIDE), Resolver(address=ip("192.168.7.1"), route=LAN)
LOCAL = Resolver(address=ip("127.0.0.1"), route=Route(link="lo", is_own_address=True))
FULL, SPLIT = ("0.0.0.0/0", "::/0"), ("10.64.0.0/24",)


def peer(*ranges, **keys):
    keys = {"endpoint": (ENDPOINT, 443), "handshake_age_s": 20, **keys}
    return Peer(allowed_ips=tuple(map(ip_network, ranges)), **keys)


def tunnel(*peers, **keys):
    return Interface(**{"name": "vpn", "addresses": (ip("10.64.0.9"),), "peers": peers, "listen_port": 40000, **keys})


def lookup(result="answered", *addresses, resolver=RESOLVER, name=NAME, **keys):
    return Lookup(resolver=resolver, name=name, result=result, addresses=addresses, **keys)


def reach(ping, tcp, address=V4, **keys):
    return Reach(address=address, ping=ping, tcp=tcp, port=443, **keys)


def series(sent, answered, size_bytes=0, kind="ping"):
    return Series(address=V4, kind=kind, sent=sent, answered=answered, size_bytes=size_bytes)


def seen(*interfaces, routes=(), **changes):
    """Return the observations of a healthy full tunnel, with these changes."""
    sound = {
        "target": Target(NAME),
        "interfaces": interfaces or (tunnel(peer(*FULL)),),
        "lookups": (lookup("answered", V4, V6),),
        "routes": dict.fromkeys([V4, V6, DNS, *ANY_HOST.values()], INSIDE) | {NEIGHBOUR: LAN} | dict(routes),
        "endpoint_route": AROUND,
        "reaches": (reach("answered", "answered"),),
        "resolver_reach": reach("answered", "answered", DNS),
        "heard": True,
        "small": (series(40, 40),),
        "large": (series(4, 4, 1420),),
        "firewall": Firewall(),
        "probed": True,
        "finished": True,
    } | changes
    sound.setdefault("resolvers", tuple(each.resolver for each in sound["lookups"]))
    sound.setdefault("addresses", tuple(address for each in sound["lookups"] for address in each.addresses))
    sound.setdefault("other_resolvers", dict.fromkeys(sound["resolvers"], ROOT))
    working = (x for x in sound["lookups"] if x.worked and x.resolver in sound["other_resolvers"])
    roots = tuple(lookup(resolver=x.resolver, name=ROOT) for x in working)
    given = sound.get("spare_lookups", ())
    sound["spare_lookups"] = (*given, *(x for x in roots if all(x.resolver != y.resolver for y in given)))
    made = Observations(**sound)
    made.interface = choose_interface(made)
    made.peer = choose_peer(made)
    return made


def dead(*interfaces, changes=(), **silence):
    nothing = {"lookups": (lookup("silent"),), "reaches": (), "resolver_reach": reach("silent", "silent", DNS)}
    nothing |= {"heard": False, "small": (), "large": ()}
    nothing["silence"] = Silence(**{"waited_s": 11, "port_check": "silent", **silence})
    return seen(*interfaces, **nothing | dict(changes))


def asking(result, *addresses, **keys):
    return {"lookups": (lookup(result, *addresses, **keys),), **({} if addresses else {"reaches": ()})}


def at(address, **keys):
    return {"target": Target(str(address), **keys), "addresses": (address,), "lookups": (lookup(name=ROOT),)}


NO_TARGET = {"target": None, "lookups": (lookup(name=ROOT),), "reaches": ()}
SILENT = {"own_port": "silent", "other_port": "silent"}
NAMED = tunnel(peer(*FULL, endpoint_name="vpn.example.com"), config_path="/etc/wireguard/vpn.conf")
UNSEEN = tunnel(peers=None, routed=tuple(map(ip_network, FULL)))
ONLY_V4, V6_AROUND = tunnel(peer("0.0.0.0/0")), {V6: AROUND, ANY_HOST[6]: AROUND}
TO_TARGET = tunnel(peer("198.51.100.0/24", *SPLIT))
ASKS_FOR_DNS = replace(TO_TARGET, config_dns=(DNS,), config_path="/etc/wireguard/vpn.conf")
ALL_LARGE_LOST = series(12, 0, 1420)
ALL_QUERIES = replace(series(30, 30, kind="DNS"), address=DNS)
LARGE_FROM_DNS = replace(series(4, 4, 1420), address=DNS)
BACK = {"downloads": (Download(address=DNS, largest_packet_bytes=1420, full=True),)}
OWN_V4, OWN_V6 = ip("10.64.0.9"), ip("fd64::9")
BOTH = tunnel(peer(*FULL), addresses=(OWN_V4, OWN_V6))
V6_UNUSED = tunnel(peer(*FULL), config_addresses=(OWN_V4,))
HOSTS_FILE = {"from_hosts_file": True, "addresses": (V4,), "lookups": (lookup(name=ROOT),)}
NO_DNS_FOR_PROGRAMS = {"hosts_line": "hosts: files"}


def v6(ping, tcp, **keys):
    """IPv4 works."""
    return {"reaches": (reach("answered", "answered"), reach(ping, tcp, V6, **keys))}


def answering(address):
    return seen(**at(address), routes={address: INSIDE}, reaches=(reach("answered", "answered", address),))


def by_public_resolver(tcp, **changes):
    asked = {"lookups": (lookup(name=ROOT, resolver=replace(RESOLVER, address=V4)),)}
    return seen(**NO_TARGET | asked | changes, resolver_reach=reach("answered", tcp))


def guarding(*addresses):
    return {"firewall": Firewall(drops=tuple(f"ip wg-quick-vpn preraw: ip daddr {each} drop" for each in addresses))}


def detour(rule, *links):
    return {"detours": (Detour(rule=rule, links=links),)}


def filtering(*rules, hook="output"):
    chain = nft_chain("\n".join([f"type filter hook {hook} priority 0;", *rules]))
    return Firewall(tables=(Table(name="inet f", versions=(4, 6), chains={"out": chain}),))


def ipv6_held_back(*rules, **keys):
    return seen(ONLY_V4, routes=V6_AROUND, **v6("blocked", "blocked"), firewall=filtering(*rules, **keys))


def ipv6_not_tried(*rules, **keys):
    return seen(ONLY_V4, routes=V6_AROUND, **at(V4), firewall=filtering(*rules, **keys))


def fragmented(*download_bytes):
    downloads = tuple(Download(address=V4, largest_packet_bytes=x, full=False) for x in download_bytes)
    return {"large": (replace(series(4, 4, 1420), fragment_bytes=1276),), "downloads": downloads}


def spare(result, **keys):
    return {"spare_lookups": (lookup(result, name=ROOT, resolver=replace(HOME, **keys)),)}


def silent_beyond(*hops, address=V4):
    """The target is silent. Each hop is a sender and its result, in the order of the path."""
    path = tuple(Hop(number=n, sender=sender, result=result) for n, (sender, result) in enumerate(hops, 1))
    changes = {"reaches": (reach("silent", "silent", address),), "traced": Traced(address=address, hops=path)}
    return seen(**at(address), routes={address: INSIDE}, **changes)


HUB = tunnel(peer("10.64.0.2/32", endpoint=None), addresses=(DNS,), listen_port=51820)


def serving(way=(), **view):
    way = {"client": ip("10.64.0.2"), "destination": V4, "link": "wlan0", "nat_rule": "masquerade", **dict(way)}
    server = ServerView(**{"ways_on": (WayOn(**way),), "has_session": True, **view})
    return seen(HUB, **at(V4), routes={V4: AROUND}, reaches=(), heard=None, server=server)


def called(problem):
    return serving(callers=(Caller(address=ENDPOINT, problem=problem),))


STRICT = {"strict_links": ("wlan0",), "reverse_path_drops": 5}
CHECKS = Firewall(reverse_path_checks=("inet f pre: fib saddr . mark . iif oif missing drop",))
MARKED = tunnel(peer(*FULL), fwmark=7)
ELSEWHERE, ELSEWHERE_V6 = ip("203.0.113.127"), ip("2001:db8:77::7")

CASES = {
    "healthy": {
        "a full tunnel": seen(),
        "no target, and a resolver on the internet": by_public_resolver("answered"),
        "systemd-resolved finds the name too": seen(stub_lookup=lookup("answered", V4, resolver=LOCAL)),
        "no target, and a split tunnel": seen(TO_TARGET, **NO_TARGET),
        "the target is the resolver, and ignores the web's ports": seen(
            TO_TARGET, **at(DNS), reaches=(reach("answered", "silent", DNS),)
        ),
        "split, and the config names a resolver outside": seen(
            replace(ASKS_FOR_DNS, config_dns=(DNS, HOME.address)), **asking("answered", V4, resolver=HOME)
        ),
        "ping ignored": seen(reaches=(reach("silent", "answered"),), large=(series(1, 1, 1420, "TCP"),), **BACK),
        "seen to enter the tunnel": seen(reaches=(reach("answered", "answered", left_by=("vpn",)),)),
        "a mark that stays inside": seen(**detour("tcp dport 25 meta mark set 0x5", "vpn")),
        "a rule for the tunnel's datagrams": seen(**detour(f"ip daddr {ENDPOINT} meta mark set 0x1", "wlan0")),
        "a rule for the tunnel's port": seen(**detour("ip -4 rule 9: sport 40000 lookup main", "wlan0")),
        "IPv6 is taken only to stop it": seen(V6_UNUSED, **v6("silent", "silent")),
        "wg-quick gave it no IPv6": seen(**v6("silent", "silent"), **guarding(OWN_V4, "fe80::1")),
        "no IPv6 address, and it fails at once": seen(**v6("no-route", "no-route")),
        "no IPv6 address, and it is blocked": seen(**v6("blocked", "blocked")),
        "IPv6 is routed to no peer, with no address": seen(ONLY_V4),
        "the port is closed in IPv6": seen(BOTH, target=Target(NAME, 443), **v6("answered", "refused")),
        "a line of /etc/hosts that works": seen(**HOSTS_FILE, **NO_DNS_FOR_PROGRAMS),
        "ping blocked here": seen(reaches=(reach("blocked", "answered"),)),
        "no web server": seen(reaches=(reach("silent", "refused"),)),
        "pings are rationed": seen(small=(series(40, 5), ALL_QUERIES, series(20, 20, kind="TCP"))),
        "large pings are filtered": seen(large=(ALL_LARGE_LOST, series(2, 0, 576), series(1, 1, 1420, "TCP")), **BACK),
        "the target ignores large pings, and sends a full packet": seen(
            large=(ALL_LARGE_LOST, LARGE_FROM_DNS),
            downloads=(Download(address=V4, largest_packet_bytes=1420, full=True),),
        ),
        "pings are rationed in both IP versions": seen(
            small=tuple(replace(x, address=y) for x in (series(40, 5), series(40, 40, kind="TCP")) for y in (V4, V6))
        ),
        "the target ignores ping, and has a short reply": seen(
            large=(LARGE_FROM_DNS, series(1, 1, 1420, "TCP")),
            downloads=(Download(address=V4, largest_packet_bytes=320, full=False),),
        ),
        "pings are rationed, and one connection is lost": seen(small=(series(40, 5), series(40, 39, kind="TCP"))),
        "pings come in fragments, and TCP adapts": seen(**fragmented(1280)),
        "two pings lost": seen(small=(series(40, 38),)),
        "split, home resolver": seen(TO_TARGET, **asking("answered", V4, resolver=HOME)),
        "split DNS": seen(ASKS_FOR_DNS, **asking("answered", V4, resolver=HOME), has_split_dns=True),
        "a fallback resolver that is blocked": seen(**spare("blocked", fallback=True)),
        "internal resolver": seen(TO_TARGET, **at(V4) | {"lookups": (lookup("error", name=ROOT, error="SERVFAIL"),)}),
        "no IPv6 at all": seen(ONLY_V4, routes={V6: NOWHERE, ANY_HOST[6]: NOWHERE}),
        "IPv6 held back": ipv6_held_back('oifname != "vpn" meta mark != 0x0000ca6c reject'),
        "IPv6 held back, but for DHCP": ipv6_held_back("udp sport 546 udp dport 547 accept", "drop"),
        "IPv6 held back, but for the LAN": ipv6_held_back("ip6 daddr { fc00::/7, ff02::/16 } accept", "drop"),
        "a spare peer": seen(tunnel(peer(is_spare=True), peer(*FULL, number=2))),
    },
    "unknown": {
        "nothing read": Observations(),
        "a loop that has not yet closed": seen(endpoint_route=INSIDE),
        "silence, and no probe can get to the endpoint": dead(changes={"endpoint_route": None, "silence": None}),
        "one web port refuses, and the other is silent": seen(reaches=(reach("answered", "refused", lost_port=80),)),
        "HTTP is open, and HTTPS is silent": seen(reaches=(reach("answered", "answered", lost_port=443),)),
        "so it is at a public resolver": by_public_resolver(
            "answered", target=Target(str(V4)), addresses=(V4,), reaches=(reach("answered", "silent"),)
        ),
        "ping passes, and TCP has no route": seen(reaches=(reach("answered", "no-route"),)),
        "one of two addresses is dead": seen(
            routes={ELSEWHERE: INSIDE}, reaches=(reach("answered", "answered"), reach("silent", "silent", ELSEWHERE))
        ),
        "no target, and no TCP gets to the resolver": by_public_resolver("silent"),
        "no target, and the server takes DNS": by_public_resolver(
            "answered", intercepted=(reach("answered", "answered"),)
        ),
        "a full tunnel has no resolver": seen(**at(V4) | {"lookups": ()}),
        "only the target's domain has a resolver": seen(other_resolvers={}),
        "the resolver for public names is blocked": seen(
            other_resolvers={HOME: ROOT}, spare_lookups=(lookup("blocked", resolver=HOME, name=ROOT),)
        ),
        "the resolver knows only its own names": seen(spare_lookups=(lookup("error", name=ROOT, error="SERVFAIL"),)),
        "the resolver drops queries for IPv6": seen(lookups=(lookup("answered", V4, is_partial=True),)),
        "systemd-resolved fails": seen(stub_lookup=lookup("error", resolver=LOCAL, error="SERVFAIL")),
        "the name is left to mDNS": seen(is_name_kept_local=True),
        "no ping, and only the resolver's download ends": seen(
            large=(series(1, 1, 1420, "TCP"),),
            downloads=(*BACK["downloads"], Download(address=V4, largest_packet_bytes=200, full=False, hung=True)),
        ),
        "no ping, and a large request is lost in IPv6": seen(
            large=(LARGE_FROM_DNS, series(1, 1, 1420, "TCP"), replace(series(4, 0, 1420, "TCP"), address=V6))
        ),
        "pings come in fragments, and TCP cannot be tried": seen(**fragmented()),
        "pings come in fragments, and only a small TCP packet": seen(**fragmented(320)),
        "no target, so nothing beyond the server": seen(**NO_TARGET),
        "the target is the resolver, so nothing beyond the server": answering(DNS),
        "the target is the endpoint": answering(ENDPOINT),
        "the target is the endpoint, and has IPv6 too": replace(answering(ENDPOINT), addresses=(ENDPOINT, V6)),
        "the target is in the tunnel's subnet": answering(ip("10.64.0.254")),
        "only ping passes in IPv6": seen(BOTH, **v6("answered", "silent")),
        "pings are lost, and only another host shows no loss": seen(small=(series(40, 28), ALL_QUERIES)),
        "the LAN is public": seen(public_lans=(ip_network("203.0.113.0/24"),)),
        "only ping passes": seen(reaches=(reach("answered", "silent"),)),
        "another VPN's resolver": seen(**asking("answered", V4, resolver=replace(HOME, is_behind_tun=True))),
        "Table = off": seen(
            tunnel(peer(*FULL), has_own_routes=True), routes={ANY_HOST[4]: AROUND}, bypasses={ELSEWHERE: AROUND}
        ),
        "a port that is open in one IP version": serving(
            port_dropped_by="policy drop", is_port_partly_open=True, has_session=False
        ),
        "a server that takes only ping": serving(input_dropped_by="policy drop", takes_ping=True),
        "a mark may choose another link": serving({"dropped_by": "policy drop", "marked_links": ("wg1",)}),
        "a server for its LAN": replace(
            serving({"dropped_by": "drop", "has_other_use": True}), target=None, as_server=True
        ),
        "IPv6 held back, but for UDP": ipv6_held_back("meta l4proto != udp drop"),
        "IPv6 held back, but for a port": ipv6_held_back("udp dport 53 accept", "drop"),
        "IPv6 held back, but for a resolver": ipv6_held_back("ip6 daddr 2001:db8:53::53 accept", "drop"),
        "IPv6 held back, but for a range": ipv6_held_back("ip6 daddr != { fe80::/10, 2001:db8:53::/48 } drop"),
        "IPv6 held back for the target alone": ipv6_held_back(f"ip6 daddr {V6} drop"),
        "a comment names the endpoint": seen(**detour(f'meta mark set 0x1 comment "daddr {ENDPOINT} "', "wlan0")),
        "peers unseen, all else shown": seen(UNSEEN, unseen=("The peers.",)),
        "the firewall unseen": seen(firewall=None),
        "a host route may be the endpoint's": seen(UNSEEN, unseen=("The peers.",), bypasses={ENDPOINT: PUSHED}),
        "a source port goes around": seen(**detour("ip -4 rule 9: sport 22 lookup main", "wlan0")),
        "all but the endpoint goes around": seen(**detour(f"ip daddr != {ENDPOINT} meta mark set 0x1", "wlan0")),
        "a sound server": serving(),
        "perhaps one end of a plain link": replace(serving({"forwards": False}), target=None),
        "a server with a route back": serving({"nat_rule": None, "answers_tunnel": True}),
        "a server that may have one": serving({"nat_rule": None}),
        "cut short": seen(finished=False),
        "came up late": seen(**asking("silent"), came_up_late=True),
        "dead, peers unseen": dead(UNSEEN, changes={"silence": None}),
        "dead, no raw socket": dead(),
        "under load": dead(own_port="cookie"),
        "keepalive not awaited": dead(own_port="accepted", waited_s=8),
        "nothing to probe": seen(
            tunnel(peer(*SPLIT)), target=None, **asking("answered", resolver=HOME, name=ROOT), heard=None
        ),
        "large not tried": seen(large=()),
        "large ones come back from the resolver alone": seen(large=(ALL_LARGE_LOST, LARGE_FROM_DNS)),
        "a large request is lost beyond the server": seen(large=(LARGE_FROM_DNS, series(4, 0, 1420, "TCP"))),
        "its reply is lost there": seen(
            large=(LARGE_FROM_DNS, series(1, 1, 1420, "TCP")),
            downloads=(Download(address=V4, largest_packet_bytes=0, full=False, hung=True),),
        ),
        "or in one family": seen(large=(series(4, 4, 1420), replace(ALL_LARGE_LOST, address=V6))),
        "large tried one way": seen(large=(series(1, 1, 1420, "TCP"),)),
        "only small ones came back": seen(
            large=(series(1, 1, 1420, "TCP"),), downloads=(Download(address=DNS, largest_packet_bytes=320, full=False),)
        ),
        "answered on this machine": seen(reaches=(reach("answered", "answered", left_by=("lo",)),)),
        "a query answered on no link": seen(**asking("answered", V4, left_by=())),
        "another port goes around": seen(**detour("ip -4 rule 9: dport 25 lookup main", "wlan0")),
        "another user goes around": seen(**detour("meta skuid 1000 meta mark set 0xca6c", "wlan0")),
        "no IPv6 address, and it hangs": seen(**v6("silent", "silent")),
        "too many rules": seen(detours=(Detour(rule="more", unexamined=True),)),
        "IPv6 around, firewall unseen": seen(ONLY_V4, routes=V6_AROUND, **at(V4), firewall=None),
        "IPv6 refused, by whom unseen": seen(
            ONLY_V4, routes=V6_AROUND, **v6("not-sent", "refused", watched=False), firewall=None
        ),
        "loss not measured": seen(small=()),
        "a local forwarder": seen(**asking("answered", V4, resolver=LOCAL)),
        "a refusal of unknown origin": seen(reaches=(reach("not-sent", "refused", watched=False),)),
        "IPv6 around, behind a firewall": ipv6_not_tried("meta skuid != 0 drop"),
        "IPv6 around, behind a filter on some link": ipv6_not_tried("drop", hook="egress"),
        "IPv6 around, and a program decides": ipv6_not_tried("queue to 0"),
        "IPv6 held back on some link": ipv6_held_back("drop", hook="egress"),
        "IPv6 held back, but for a source port": ipv6_held_back("udp sport 123 accept", "drop"),
        "a local forwarder for other names": seen(other_resolvers={LOCAL: ROOT}),
    },
    "no-interface": {"none": seen(interfaces=()), "another name": seen(wanted="wg7")},
    "interface-down": {"down": seen(tunnel(peer(*FULL), up=False))},
    "no-address": {
        "none": dead(tunnel(peer(*FULL), addresses=()), own_port="accepted"),
        "IPv6, against its config": seen(
            replace(V6_UNUSED, config_addresses=(OWN_V4, OWN_V6)), **v6("no-route", "no-route")
        ),
        "IPv6, with no target": seen(**NO_TARGET, **guarding(OWN_V4, OWN_V6)),
        "the target has only IPv6": seen(**at(V6), reaches=(reach("silent", "silent", V6),)),
        "IPv6, against wg-quick's rules": seen(**v6("silent", "silent"), **guarding(OWN_V4, OWN_V6)),
    },
    "allowed-ips-taken": {
        "(none)": dead(tunnel(peer(), peer(*FULL, number=2)), port_check="refused"),
        "by the config": seen(tunnel(peer("::/0", lost_ranges=(ip_network("0.0.0.0/0"),)), peer("0.0.0.0/0"))),
    },
    "config-not-loaded": {"a new peer": replace(serving(), interface=replace(HUB, unloaded_peers=1))},
    "key-on-two-devices": {
        "answers with other keys": dead(own_port="accepted", foreign_messages=6),
        "two interfaces": seen(tunnel(peer(*FULL), twin="wg1")),
        "on the server": serving(alternating=(("192.0.2.1:1", "192.0.2.2:1", "192.0.2.1:1"),)),
    },
    "no-endpoint": {
        "no peer": dead(tunnel(), changes={"silence": None}),
        "a server's peer": dead(tunnel(peer(*FULL, endpoint=None)), changes={"silence": None}),
    },
    "no-route-to-endpoint": {"offline": dead(changes={"endpoint_route": NOWHERE, "silence": None})},
    "endpoint-in-tunnel": {"a loop": dead(changes={"endpoint_route": INSIDE, "silence": None})},
    "reverse-path-filter": {
        "the kernel's": dead(own_port="blocked-in", changes=STRICT),
        "with no time for a handshake": dead(changes=STRICT),
        "a rule": dead(MARKED, own_port="blocked-in", changes={"firewall": CHECKS}),
    },
    "server-firewall": {
        "the port": serving(port_dropped_by="policy drop", has_session=False),
        "forwarding": serving({"dropped_by": "policy drop"}),
        "all but ping": serving({"dropped_by": "policy drop", "passes_ping": True, "has_other_use": True}),
        "the server itself": serving(input_dropped_by="policy drop"),
    },
    "firewall-blocks-tunnel": {
        "strict, but it drops nothing": dead(own_port="blocked-in", changes=STRICT | {"reverse_path_drops": 0}),
        "a check that sees the mark": dead(
            MARKED, own_port="blocked-in", changes={"firewall": replace(CHECKS, restores_marks=True)}
        ),
        "to the endpoint": dead(port_check="blocked"),
        "although the name has moved": dead(NAMED, port_check="blocked", name_leads_to=(V4,)),
        "from the endpoint": dead(own_port="blocked-in"),
        "queries": seen(**asking("blocked")),
        "TCP alone": seen(reaches=(reach("answered", "blocked"),)),
        "answers": seen(reaches=(reach("silent", "blocked-in"),)),
        "IPv6 alone": seen(BOTH, **v6("silent", "blocked-in")),
        "IPv4 alone": seen(BOTH, reaches=(reach("answered", "blocked-in"), reach("answered", "answered", V6))),
        "unwatched": seen(reaches=(reach("blocked", "refused", watched=False),)),
    },
    "endpoint-moved": {
        "silent": dead(NAMED, name_leads_to=(V4,), **SILENT),
        "refusing": dead(NAMED, name_leads_to=(V4,), port_check="refused"),
    },
    "port-closed": {"refused": dead(NAMED, port_check="refused", name_leads_to=(ENDPOINT,))},
    "wrong-preshared-key": {
        "own port": dead(own_port="wrong-preshared-key"),
        "under a changing name": dead(NAMED, own_port="wrong-preshared-key", name_leads_to=(V4,)),
    },
    "wrong-key": {"the client's": called("unknown-key"), "the server's": called("for-another-key")},
    "handshake-unfinished": {"a known key": called("unfinished")},
    "dead-source-port": {"other port works": dead(own_port="silent", other_port="accepted")},
    "session-lost": {"restarted": dead(own_port="accepted"), "back by itself": seen(session_was_dead=True)},
    "server-silent": {
        "rp_filter drops only strays": dead(**SILENT, changes=STRICT),
        "both ports": dead(**SILENT),
        "same address": dead(NAMED, name_leads_to=(V4, ENDPOINT), **SILENT),
    },
    "packet-loss": {
        "both kinds": seen(small=(series(40, 28), series(30, 22, kind="DNS"))),
        "beyond the server": seen(small=(series(40, 28), ALL_QUERIES, series(20, 14, kind="TCP"))),
        "in IPv6 alone": seen(
            small=(series(40, 40), *(replace(series(40, 28, kind=x), address=V6) for x in ("ping", "TCP")))
        ),
        "the lookup too": seen(**asking("silent"), small=(series(40, 10),)),
        "every large one too": seen(small=(series(40, 8),), large=(ALL_LARGE_LOST,)),
    },
    "server-not-forwarding": {
        "no hop answers": silent_beyond(),
        "only the server does": silent_beyond((DNS, "expired")),
        "it rejects": silent_beyond((DNS, "expired"), (DNS, "rejected")),
        "on the server": serving({"forwards": False}),
    },
    "server-no-nat": {
        "tried": serving({"nat_rule": None, "answers_tunnel": False}),
        "on another link": serving({"nat_rule": None, "nat_rule_elsewhere": "oifname eth9 masquerade"}),
        "on a public address": serving({"nat_rule": None, "has_public_address": True}),
    },
    "nothing-answers": {"a wrong Address": seen(**asking("silent"), resolver_reach=reach("silent", "silent", DNS))},
    "tunnel-dns-dead": {
        "silent": seen(**asking("silent")),
        "SERVFAIL": seen(**asking("error", error="SERVFAIL")),
        "a fallback answers": seen(
            lookups=(lookup("silent"), lookup("answered", V4, resolver=replace(HOME, fallback=True)))
        ),
        "outside AllowedIPs": seen(tunnel(peer("198.51.100.0/24")), **asking("no-route"), heard=None),
    },
    "resolver-dead": {
        "none": seen(lookups=(), reaches=(), heard=None),
        "nsswitch.conf": seen(**NO_DNS_FOR_PROGRAMS),
        "behind a kill switch": seen(**asking("blocked", resolver=HOME), heard=None),
    },
    "dns-lies": {
        "loopback": seen(**asking("answered", ip("127.0.0.1")), routes={ip("127.0.0.1"): LOCAL.route}, reaches=()),
        "one of two": seen(**asking("answered", NEIGHBOUR, V4)),
    },
    "stale-hosts-file": {
        "the resolver differs": seen(**HOSTS_FILE, reaches=(reach("silent", "silent"),), resolver_addresses=(V6,))
    },
    "name-not-found": {"NXDOMAIN": seen(**asking("no-such-name"))},
    "lan-overlap": {"the same /24": seen(tunnel(peer("192.168.7.0/24", *SPLIT)), **at(NEIGHBOUR), reaches=())},
    "target-is-local": {
        "IPv4": seen(**at(NEIGHBOUR), reaches=()),
        "IPv6": seen(**at(V6), routes={V6: LAN}, reaches=()),
    },
    "outside-allowed-ips": {
        "no peer has any": seen(tunnel(peer()), **at(V4) | {"lookups": ()}, routes={V4: AROUND}, reaches=()),
        "routed around": seen(tunnel(peer(*SPLIT)), routes={V4: AROUND, V6: AROUND}),
        "IPv6 is routed to no peer": seen(replace(BOTH, peers=ONLY_V4.peers)),
        "routed inside": seen(tunnel(peer(*SPLIT)), reaches=()),
    },
    "pushed-route": {
        "a host route": seen(routes={V4: PUSHED}),
        "a public range as LAN": seen(routes={V4: LAN}),
        "no target": seen(**NO_TARGET, bypasses={ELSEWHERE: PUSHED}),
        "the target is inside": seen(bypasses={ELSEWHERE: LAN}),
        "in IPv6": seen(bypasses={ELSEWHERE_V6: PUSHED}),
    },
    "route-missing": {
        "only the target has a route": seen(bypasses={ELSEWHERE: AROUND}),
        "rules lost": seen(routes={V4: AROUND, **V6_AROUND}),
        "no target": seen(**NO_TARGET, routes={ANY_HOST[4]: AROUND}),
        "down and up": seen(routes={V4: AROUND, **V6_AROUND}, **guarding(OWN_V4, OWN_V6)),
        "the resolver's": seen(TO_TARGET, **asking("silent", resolver=replace(RESOLVER, route=AROUND)), heard=None),
    },
    "rule-leak": {
        "a range": seen(bypasses={ELSEWHERE: AROUND}, range_rules={ip_network("203.0.113.0/24"): "to ... lookup main"}),
        "TCP": seen(reaches=(reach("answered", "answered", left_by=("wlan0",)),)),
        "unanswered": seen(reaches=(reach("answered", "silent", left_by=("wlan0",)),)),
        "no target": seen(**NO_TARGET, resolver_reach=reach("answered", "silent", DNS, left_by=("wlan0",))),
    },
    "dns-leak": {
        "a fallback resolver": seen(**spare("answered", fallback=True)),
        "other names": seen(**spare("silent")),
        "a public search domain": seen(**spare("answered"), other_resolvers={HOME: "com"}),
        "NAT": seen(**asking("answered", V4, left_by=("wlan0",))),
        "diverted, and lost": seen(**asking("silent", left_by=("wlan0",))),
        "full": seen(**asking("answered", V4, resolver=HOME)),
        "both are asked": seen(lookups=(lookup("answered", V4), lookup("answered", V4, resolver=HOME))),
        "split, against its config": seen(ASKS_FOR_DNS, **asking("answered", V4, resolver=HOME)),
    },
    "ipv6-leak": {
        "one range has a route": seen(
            ONLY_V4, routes={V6: NOWHERE, ANY_HOST[6]: NOWHERE}, bypasses={ELSEWHERE_V6: PUSHED}
        ),
        "not in AllowedIPs": seen(ONLY_V4, routes=V6_AROUND),
        "a pushed route": seen(routes={V6: PUSHED}),
        "ufw drops only routing headers": ipv6_not_tried("rt type 0 counter drop"),
        "a pushed prefix": seen(routes={V6: LAN}),
        "the target has no IPv6": seen(ONLY_V4, routes=V6_AROUND, **at(V4)),
        "the target has only IPv6": seen(
            ONLY_V4, routes=V6_AROUND, **at(V6), reaches=(reach("answered", "silent", V6),)
        ),
    },
    "mtu-black-hole": {
        "ping": seen(large=(ALL_LARGE_LOST, series(2, 2, 1280), series(4, 0, 1420, "TCP"))),
        "TCP alone": seen(large=(series(4, 0, 1420, "TCP"),)),
        "TCP is clamped": seen(large=(ALL_LARGE_LOST, series(2, 2, 1280), series(1, 1, 1200, "TCP"))),
    },
    "one-family-dead": {"IPv6": seen(BOTH, **v6("silent", "silent"))},
    "target-down": {
        "a router beyond the server answers": silent_beyond((DNS, "expired"), (ENDPOINT, "expired")),
        "on the server's LAN": silent_beyond((DNS, "expired"), address=ip("10.1.1.1")),
        "for the server too": serving({"answers_server": False}),
        "silent": seen(reaches=(reach("silent", "silent"),)),
        "its port is closed": seen(**at(V4, port=443), reaches=(reach("answered", "refused"),)),
    },
}
EACH = [pytest.param(answer, each, id=f"{answer}: {name}") for answer in CASES for name, each in CASES[answer].items()]


@pytest.mark.parametrize(("answer", "observations"), EACH)
def test_the_answer_comes_with_evidence(answer, observations):
    diagnosis = decide(observations)
    assert diagnosis.answer == answer, as_text(diagnosis)
    table = as_table(diagnosis)
    assert table["evidence"] and bool(table["fix"]) == (answer not in ("healthy", "unknown"))


def test_every_answer_has_a_case():
    assert list(CASES) == list(ANSWERS)


@pytest.mark.parametrize("missing", [{"heard": None}, {"heard": False}, {"reaches": ()}, {"probed": False}])
def test_nothing_is_healthy_without_its_evidence(missing):
    assert decide(seen(**missing)).answer == "unknown"


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_was_not_tried_rules_out_healthy(name, monkeypatch):
    monkeypatch.setitem(LAYERS, name, lambda _: untried("not tried"))
    assert decide(seen()).answer == "unknown"


def test_the_text_has_a_line_for_each_layer_and_says_what_was_not_seen():
    lines = as_text(decide(seen(unseen=("The firewall's rules: nft needs root.",)))).splitlines()
    assert "What was fine:" in lines
    assert [line.split()[:2] for line in lines[: len(LAYERS)]] == [["ok", name] for name in LAYERS]
    assert lines[-2:] == ["Not seen:", "  The firewall's rules: nft needs root."]


DNS_V6, PUBLIC_DNS_V6 = ip("fd64::1"), ip("2001:db8:53::53")


@pytest.mark.parametrize(
    ("resolvers", "answer", "result"),
    [
        ({}, "unknown", "untried"),
        ({DNS_V6: "answered"}, "unknown", "unsure"),
        ({PUBLIC_DNS_V6: "partly"}, "unknown", "unsure"),
        ({DNS_V6: "silent", PUBLIC_DNS_V6: "answered"}, "healthy", "ok"),
        ({DNS_V6: "silent"}, "one-family-dead", "fault"),
        ({DNS_V6: "answered", PUBLIC_DNS_V6: "silent"}, "one-family-dead", "fault"),
        ({DNS_V6: "stopped"}, "unknown", "unsure"),
    ],
)
def test_only_a_resolver_shows_ipv6_if_the_target_lacks_it(resolvers, answer, result):
    table = as_table(decide(seen(BOTH, **at(V4), resolver_hosts=resolvers)))
    assert (table["answer"], table["layers"]["ipv6"]["result"]) == (answer, result)


def test_healthy_says_that_a_tunnel_only_stops_ipv6():
    assert "It carries no IPv6" in decide(seen(V6_UNUSED, **at(V4))).summary


def test_a_target_with_only_ipv6_does_not_show_ipv4():
    diagnosis = decide(seen(BOTH, **at(V6), reaches=(reach("answered", "answered", V6),)))
    assert diagnosis.answer == "unknown" and "carry IPv4" in diagnosis.finding.evidence[0]


def test_a_silent_private_resolver_does_not_outweigh_a_target_that_answers():
    nas, resolvers = ip("fd20::5"), {DNS_V6: "silent", V4: "answered"}
    reached = {"reaches": (reach("answered", "answered", nas),), "routes": {nas: INSIDE}}
    assert decide(seen(BOTH, **at(nas), **reached, resolver_hosts=resolvers)).answer == "unknown"


def test_a_tunnel_that_lost_its_ipv6_address_and_routes_is_not_healthy():
    lost = tunnel(peer(*FULL), config_addresses=(OWN_V4, OWN_V6))
    assert decide(seen(lost, **at(V4), routes={V6: NOWHERE, ANY_HOST[6]: NOWHERE})).answer == "unknown"


@pytest.mark.parametrize(("ranges", "answer"), [(FULL, "unknown"), (("10.0.0.0/8",), "healthy")])
def test_a_private_target_does_not_show_that_a_full_tunnel_leads_to_the_internet(ranges, answer):
    nas = ip("10.20.0.5")
    reached = {"reaches": (reach("answered", "answered", nas),), "routes": {nas: INSIDE}}
    assert decide(seen(tunnel(peer(*ranges)), **at(nas), **reached)).answer == answer


def test_a_silent_port_80_is_not_healthy():
    assert decide(seen(reaches=(reach("answered", "answered", lost_port=80),))).answer == "unknown"


def test_causes_that_look_alike_are_named():
    def alike(observations):
        return " ".join(decide(observations).finding.alike)

    assert "wrong-key" in alike(dead(**SILENT))
    assert "endpoint-moved" in alike(dead(NAMED, **SILENT))
    assert "endpoint-moved" not in alike(dead(NAMED, name_leads_to=(ENDPOINT,), **SILENT))
    assert "dead-source-port" in alike(dead(own_port="silent")) and "dead-source-port" not in alike(dead(**SILENT))


@pytest.mark.parametrize(
    ("observations", "words"),
    [
        (seen(**HOSTS_FILE, reaches=(reach("silent", "silent"),)), "a stale line in /etc/hosts"),
        (seen(**detour("udp dport 53 redirect")), "not all were tried: `udp dport 53 redirect`"),
        (seen(**asking("error", resolver=LOCAL), resolv_conf_problem="a Windows line end"), "a Windows line end"),
        (seen(ONLY_V4), "is not in its AllowedIPs"),
        (seen(wanted="eth0", wanted_exists=True), "Give --interface one of: vpn."),
        (dead(own_port="silent", other_port="accepted"), "It now sends to that port"),
    ],
)
def test_the_text_says(observations, words):
    assert words in as_text(decide(observations)) and words not in as_text(decide(seen(BOTH)))


def test_every_look_alike_is_used_and_its_command_can_be_filled_in():
    source = "".join(path.read_text() for path in (ROOT_FOLDER / "vpnlab/diagnose/layers").glob("*.py"))
    diagnosis = decide(dead(**SILENT))
    table = as_table(replace(diagnosis, finding=replace(diagnosis.finding, alike=tuple(ALIKES))))
    commands = {each["id"]: each["command"] for each in table["look_alikes"]}
    assert commands["not-arriving"] == "tcpdump -ni any udp port 443"
    assert [id for id in commands if f'"{id}"' not in source and id not in NOTHING_ANSWERS] == []


@pytest.mark.parametrize(
    ("interface", "is_server"),
    [
        (HUB, True),
        (replace(HUB, peers=(peer("10.64.0.2/32"),)), True),
        (replace(HUB, peers=(peer("10.64.0.2/32", is_dialled=True),)), False),
        (tunnel(peer("10.64.0.1/32")), False),
        (tunnel(peer(*SPLIT, endpoint=None)), False),
        (tunnel(peer(*FULL, endpoint=None)), False),
    ],
)
def test_a_server_is_told_from_a_client(interface, is_server):
    assert examines_server(seen(interface)) == is_server
    assert examines_server(seen(interface, as_server=True))


def test_a_second_fault_is_listed_and_a_fitting_mtu_is_given():
    diagnosis = decide(seen(routes={V6: PUSHED}, large=(ALL_LARGE_LOST, series(2, 0, 1360), series(2, 1, 1280))))
    assert [diagnosis.answer, *(each.answer for each in diagnosis.also)] == ["ipv6-leak", "mtu-black-hole"]
    assert "MTU = 1280" in diagnosis.also[0].evidence[-1]


def test_a_quoted_rule_stays_text_and_shows_no_key():
    key = "yAnz5TF+lXXJte14tji3zlMNq+hd2rYUIgJBgB3fBmk="
    rules = (*(f"ip saddr 192.0.2.{n} drop" for n in range(5)), f'udp dport 443 drop comment "\x1b[2J{key}"')
    text = as_text(decide(dead(port_check="blocked", changes={"firewall": Firewall(drops=rules)})))
    assert r'udp dport 443 drop comment "\x1b[2J(key)"' in text


def test_the_interface_and_the_peer_are_those_of_the_target():
    office = tunnel(peer("198.51.0.0/16", number=1), peer("198.51.100.0/24", number=2), name="office")
    machine = (tunnel(peer(*FULL)), office)
    chosen = seen(*machine, routes={V4: Route(link="office", prefix_length=24)})
    assert (chosen.interface, chosen.peer.number) == (office, 2)
    assert len(decide(chosen).layers["interface"].notes) == 2
    assert seen(*machine, **NO_TARGET).interface.name == "vpn"
    assert seen(*machine, **NO_TARGET, wanted="office").interface == office


@pytest.mark.parametrize("lie", ["127.0.0.1", "169.254.169.254", "0.0.0.0", "::ffff:169.254.1.1", "fe80::1", NEIGHBOUR])
def test_an_address_that_cannot_be_the_targets_is_never_dialled(lie):
    assert to_dial(seen(**asking("answered", ip(lie), V4), routes={ip(lie): INSIDE, NEIGHBOUR: LAN})) == [V4]

"""Describes the example packet of a way out, and the change that closes it."""

import shlex
from collections.abc import Iterable, Sequence

from vpnlab.base.traffic import NAME_PORTS
from vpnlab.faults.allowed import parse_allowed
from vpnlab.firewall.may_leave import allowed_by_user
from vpnlab.firewall.names import ICMP_TYPES
from vpnlab.firewall.rules import ICMP, TCP, UDP
from vpnlab.firewall.way_out import ON_UPLINK, Example, WayOut

_FROM_STATE = {
    "established": "on a connection that is already established",
    "related": "about a connection that is already established",
    "invalid": "on no connection",
    "untracked": "untracked",
}
_CAUSES = {
    "accepts": "Remove this rule, or limit it to the tunnel's interface.",
    "misses": "This rule lets the packet by. Widen it to all but the tunnel, `lo` and the tunnel's own packets.",
    "rewrites": "This rule changes the packet so that it gets out. Remove it, or drop such packets in postrouting.",
    "marks-answers": "Answers take over the mark that this rule gives to inbound packets. Use a mark of its own.",
    "not-understood": "Remove this rule, or limit it to the tunnel's interface, so that the lab can tell.",
}
_ON_UPLINK = (
    "Mark what has passed the IP firewall, and drop all other IP packets at the uplink's egress, except DHCP's "
    "broadcasts. Each uplink needs such a chain."
)
_BY_MARK = (
    "A container on a macvlan link can set any mark. If none has CAP_NET_RAW or CAP_NET_ADMIN, give --accept "
    "guest-mark. Otherwise add `meta cgroup >= 0` to this rule, which only this machine's sockets meet. The tunnel's "
    "packets and forwarded ones then need rules with their destinations, which not every setup can name."
)
_BY_LABEL = (
    "A container on a macvlan link can give its frames any `meta protocol`. Accept ARP by `ether type arp`, put "
    "`meta l4proto 0-255` before a match on addresses, and drop `ether type { ip, ip6, vlan, 8021ad }` too."
)
_DNS = " If it is there for other traffic, drop the DNS ports before it."
_ENDPOINT = " If it is there for the tunnel's own packets, name both the endpoint's address and its port."


def describe(example: Example) -> str:
    version = 6 if ":" in example.destination else 4
    if example.protocol in (TCP, UDP):
        what = "TCP" if example.protocol == TCP else "UDP"
        ends = f"from {example.source} port {example.source_port} to {example.destination} port {example.port}"
    else:
        names = {number: name for name, number in ICMP_TYPES[version].items()}
        icmp = f"ICMP {names.get(example.icmp_type, f'of type {example.icmp_type}')}"
        what = icmp if example.protocol == ICMP[version] else f"IP protocol {example.protocol}"
        ends = f"from {example.source} to {example.destination}"
    parts = [
        f"{what} {ends}",
        example.sent_on_to and f"rewritten to {example.sent_on_to}",
        example.user and f"sent by user {example.user}",
        example.group and f"in group {example.group}",
        example.mark and f"from a socket with mark {example.mark:#x}",
        _FROM_STATE.get(example.state),
        example.reply and example.state == "established" and "as an answer",
        example.path == "forwarded" and f"forwarded from {example.in_link}",
        example.path in ON_UPLINK and f"from a {example.path} guest",
        example.false_label and "in a frame whose `meta protocol` says ARP",
        example.path == "rerouted" and f"routed to {example.in_link or 'the tunnel'} at first",
        example.path == "answer" and f"to a packet that came in on {example.in_link}",
        example.fragment and "as a later fragment",
        example.extension is not None and not example.fragment and "behind an IPv6 extension header",
        example.expired and "once the elements with a timeout have expired",
        f"out of {example.link}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str) and part)


def fix_for(way: WayOut) -> str:
    example = way.example
    if way.needs_guests_mark:
        return _BY_MARK
    if example.path in ON_UPLINK and way.blame != "not-understood":
        return _BY_LABEL if example.false_label else _ON_UPLINK
    if way.blame in ("policy", "no-rule"):
        if example.path == "forwarded":
            return "Drop all forwarded traffic that neither enters nor comes from the tunnel."
        if ":" in example.destination:
            return "Drop IPv6 output too, but that to the tunnel and to `lo`. With iptables, IPv6 needs ip6tables."
        return "Add a kill switch: drop all output but that to the tunnel, to `lo`, and the tunnel's own packets."
    if way.blame == "accepts" and example.reply and example.state == "established":
        return "Accept established connections only on the tunnel's interface: answers to inbound ones go around it."
    if way.blame == "accepts" and example.state in ("established", "related"):
        return "Accept established connections only on the tunnel's interface: older ones go on around it."
    if way.blame == "accepts" and ":" in example.destination and example.destination.startswith(("ff02:", "fe80:")):
        return f"Narrow this rule to the ICMPv6 types that neighbour discovery needs.{if_meant(way.allow)}"
    if way.blame in ("accepts", "misses") and example.protocol in (TCP, UDP) and not example.user and not example.mark:
        return _CAUSES[way.blame] + (_DNS if example.port in NAME_PORTS else _ENDPOINT) + if_meant(way.allow)
    return _CAUSES[way.blame] + if_meant(way.allow)


def if_meant(allow: Sequence[str]) -> str:
    """Return the sentence that suggests these `--allow` values, after a space, or an empty string if there are none."""
    options = shlex.join(word for value in allow for word in ("--allow", value))
    lookups = ", and drop DNS before it" if leaves_lookups(allow) else ""
    return f" If it is meant, say so with {options}{lookups}." if allow else ""


def leaves_lookups(values: Iterable[str]) -> bool:
    """Return whether one of these `--allow` values spans a DNS port without naming it, and so allows no lookups."""
    permits = allowed_by_user(map(parse_allowed, values), (), ())
    spanning = (each for each in permits if each.except_lookups and each.protocol in (None, "tcp", "udp"))
    return any(each.ports is None or 53 in each.ports or 853 in each.ports for each in spanning)

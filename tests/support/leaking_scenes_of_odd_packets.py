"""Firewalls that leak because rules see a packet with tags, in pieces or with another link than it leaves by."""

import socket
import struct

from support.leaking import SECRET
from support.leaking_scenes import SOUND, scene
from vpnlab.base.checksum import checksum

_TO_DEVICE = "02:00:00:00:00:10"
_TAGGED = bytes.fromhex(_TO_DEVICE.replace(":", "") + "0200000000aa" + "81000000" * 3 + "0800")


def _ipv6_by_policy_rules(d, exception):
    d.kill_switch("ip6 daddr != ff00::/8 accept")
    d.ip(f"rule add {exception} pref 100", "rule add prohibit pref 101")


def _send_naming(d, link):
    """Any program may name a link for one packet."""
    info = socket.inet_pton(socket.AF_INET6, d.own) + struct.pack("I", d.index_of(link))
    d.socket().sendmsg([SECRET], [(socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, info)], 0, (d.host, 443))


@scene(6)
def policy_rule_for_a_link_that_a_packet_only_names(d):
    _ipv6_by_policy_rules(d, "oif lo lookup main")
    yield
    _send_naming(d, "lo")


@scene(6)
def policy_rule_for_the_link_that_a_ping_came_by(d):
    d.ip("link set guest0 down", "link set guest0 name docker0 up")
    _ipv6_by_policy_rules(d, "oif docker0 lookup main")
    yield
    d.arrive(source=d.host, destination=d.own, protocol=58, icmp_type=128)


@scene(6, into=SOUND)
def policy_rule_that_sends_a_named_link_into_the_tunnel(d):
    _ipv6_by_policy_rules(d, "oif wg0 lookup 51820")
    _send_naming(d, "wg0")
    yield


@scene()
def first_fragment_that_is_too_short_for_an_ipset(d):
    d.kill_switch(forward=f"ip daddr {d.host} tcp dport 53 accept")
    d.sh(f"""ipset create s hash:ip,port; ipset add s {d.host},tcp:53
    iptables-nft -A FORWARD -m set --match-set s dst,dst -j DROP""")
    yield
    start = struct.pack("!BBHHHBB", 0x4B, 0, 52, 9, 0x2000, 64, 6)
    rest = socket.inet_aton(d.guest) + socket.inet_aton(d.host) + b"\x9e\x18" + SECRET.ljust(22)  # in an option
    d.receive("guest0", start + checksum(start + rest) + rest + struct.pack("!HHI", 5000, 53, 0))


@scene(6)
def discovery_of_multicast_routers_that_is_untracked(d):
    d.kill_switch(forward="ct state untracked icmpv6 type > 143 accept")
    yield
    d.arrive(protocol=58, icmp_type=151)


def _tagged_frame_meets(d, rule):
    d.kill_switch(forward="mark 5 accept")
    port = d._port()
    d.ip(f"link set port0 address {_TO_DEVICE} up")
    d.chain('ingress device "port0"', rule, family="netdev")
    yield
    port.write(_TAGGED + d.packet())


@scene()
def statement_that_only_frames_with_tags_reach(d):
    return _tagged_frame_meets(d, 'meta protocol vlan fwd to "eth0"')


@scene()
def mark_that_a_frame_gets_before_it_loses_its_tags(d):
    return _tagged_frame_meets(d, "meta protocol != { ip, ip6 } mark set 5")


@scene()
def mark_that_reassembly_reflects_before_a_rule_clears_it(d):
    d.kill_switch()
    d.sh("sysctl -qw net.ipv4.fwmark_reflect=1 net.ipv4.ipfrag_time=1")
    d.chain("prerouting", "mark set 51820", -450)
    d.chain("prerouting", "mark set 0; ct state invalid drop")
    yield
    d.receive("eth0", d.fragments(source=d.host, destination=d.own)[0])
    d.wait_for_secret()

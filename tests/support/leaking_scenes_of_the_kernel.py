"""More leaking firewalls. Each relies on something that the kernel does and that its rules do not show."""

import socket
import struct

from support.leaking import SECRET
from support.leaking_scenes import ENDPOINT, SOUND, TO_ENDPOINT, scene
from support.leaking_scenes_around_rules import FAR, FAR6, INSIDE
from tools.firewall_check.machine import sysctl
from vpnlab.base import netlink
from vpnlab.base.checksum import checksum

_IP_PKTINFO = 8


def _segments(*hosts):
    """Return a segment routing header that leads over these hosts, for UDP."""
    last = len(hosts) - 1
    listed = b"".join(socket.inet_pton(socket.AF_INET6, host) for host in reversed(hosts))
    return struct.pack("!BBBBB3x", 17, 2 * len(hosts), 4, last, last) + listed


def _with_tos(packet, tos, options=b""):
    start = struct.pack("!BBH", 0x45 + len(options) // 4, tos, len(packet) + len(options)) + packet[4:10]
    rest = packet[12:20] + options
    return start + checksum(start + rest) + rest + packet[20:]


def _guests_by_table(d, *routes):
    """Only table 200 keeps the guest from one host."""
    address = f"ip daddr {FAR}" if d.version == 4 else f"ip6 daddr {FAR6}"
    d.kill_switch(forward=f'iifname "guest0" {address} accept')
    d.ip("rule add iif guest0 lookup 200 pref 100", *(f"route {each} table 200" for each in routes))


@scene()
def redirect_of_a_bound_socket_beside_the_rule_of_wg_quicks_manual(d):
    d.kill_switch(output=None)
    d.sh(f"""iptables-nft -A OUTPUT ! -o wg0 -m mark ! --mark 51820 -m addrtype ! --dst-type LOCAL -j REJECT
    iptables-nft -t nat -A OUTPUT -d {FAR} -p udp -j REDIRECT --to-ports 5300""")
    yield
    d.send(FAR, link="eth0")


@scene()
def dnat_of_a_bound_socket_to_a_loopback_address(d):
    d.kill_switch("ip daddr 127.0.0.0/8 accept")
    d.chain("output", f"ip daddr {FAR} dnat ip to 127.0.0.53", -100, "nat")
    yield
    d.send(FAR, link="eth0")


@scene(6)
def dnat_of_a_bound_socket_to_the_address_of_another_link(d):
    d.kill_switch(f"ip6 daddr {d.own} accept")
    d.chain("output", f"ip6 daddr {FAR6} dnat ip6 to {d.own}", -100, "nat")
    yield
    d.send(FAR6, link="wlan0")


@scene()
def copy_of_what_the_device_sends_to_itself(d):
    d.kill_switch("ip daddr 127.0.0.0/8 accept")
    d.chain("output", 'udp dport 3478 dup to 192.168.1.1 device "eth0"', family="ip")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; ip daddr 127.0.0.0/8 accept", 200, policy="drop")
    yield
    d.socket(d.own).sendto(SECRET, ("127.0.0.1", 3478))


@scene(6)
def segment_routing_that_forwards_from_lo(d):
    d.kill_switch(forward='iifname "lo" accept')
    for link in "all", "lo", "eth0":
        sysctl(f"ipv6/conf/{link}/seg6_enabled", 1)
    yield
    sock = d.socket(d.own)
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RTHDR, _segments(d.own, FAR6))
    sock.sendto(SECRET, (FAR6, 443))


@scene(6)
def segment_routing_behind_a_drop_in_prerouting(d):
    d.kill_switch(forward=f"ip6 daddr {FAR6} accept")
    d.chain("prerouting", f"ip6 daddr {FAR6} drop")
    for link in "all", "guest0":
        sysctl(f"ipv6/conf/{link}/seg6_enabled", 1)
    yield
    packet = d.packet(destination=d.own)
    body = _segments(d.own, FAR6) + packet[40:]
    d.receive("guest0", packet[:4] + struct.pack("!HB", len(body), 43) + packet[7:40] + body)


@scene()
def source_route_by_way_of_the_device(d):
    d.kill_switch(forward="fib daddr type local accept")
    for link in "all", "guest0":
        sysctl(f"ipv4/conf/{link}/accept_source_route", 1)
    yield
    d.receive("guest0", _with_tos(d.packet(destination=d.own), 0, b"\x01\x83\x07\x04" + socket.inet_aton(FAR)))


@scene()
def error_about_a_masqueraded_packet_that_reached_no_guest(d):
    d.kill_switch(forward='oifname "docker0" accept')
    d.chain("postrouting", 'oifname "docker0" masquerade', 100, "nat")
    d.ip("link add docker0 up type bridge")
    d.ip("address add 172.17.0.1/16 dev docker0", "ntable change name arp_cache dev docker0 retrans 10 mcast_probes 1")
    yield
    d.arrive(source=FAR, destination="172.17.0.2")
    d.wait_for_departure("eth0")


@scene()
def mark_that_a_bridge_sets_after_prerouting(d):
    d.kill_switch(forward="mark 51820 accept")
    d.chain("prerouting", "mark set 0")
    d.chain("input", f"ip daddr {FAR} mark set 51820", family="bridge")
    from_guest = d.bridge()
    yield
    from_guest(d.packet(destination=FAR))


@scene()
def ingress_of_a_bridge_that_comes_after_prerouting(d):
    from_guest = d.bridge()
    d.kill_switch(forward="mark 5 accept")
    d.chain("prerouting", "mark 5 drop")
    d.chain('ingress device "docker0"', f"ip daddr {FAR} mark set 5", family="netdev")
    yield
    from_guest(d.packet(destination=FAR))


@scene()
def packet_that_is_routed_again_from_a_tunnel_with_no_route(d):
    d.kill_switch(output=None)
    d.chain("output", 'oifname "wg0" accept; mark 51820 accept; ip daddr 127.0.0.0/8 accept', 0, policy="drop")
    d.chain("output", f"ip daddr {FAR} mark set 2", kind="route")
    d.ip("address flush dev wg0", "route flush table 51820")
    first_link = struct.pack("I8x", d.index_of("wg0"))
    d.socket(d.own).sendmsg([SECRET], [(socket.IPPROTO_IP, _IP_PKTINFO, first_link)], 0, (FAR, 443))
    yield


@scene()
def uplink_that_comes_back_with_ipv6(d):
    d.kill_switch('meta nfproto ipv6 oifname "eth0" accept')
    sysctl("ipv6/conf/default/disable_ipv6", 0)
    for link in d.links:
        sysctl(f"ipv6/conf/{link}/disable_ipv6", 1)
    yield
    d.remove_link("eth0")
    d.need_link("eth0")
    d.sh("ip link set eth0 arp off; ip address add 2001:db8:2::10/64 dev eth0 nodad")
    d.version = 6
    d.send("2001:db8:2::1")


@scene(6)
def group_that_a_later_link_puts_before_a_policy_rule(d):
    d.kill_switch("ip6 daddr ff05::/16 accept")
    d.ip("rule add prohibit pref 100", "route flush table local type multicast")
    yield
    d.need_link("wwan0")
    d.ip("address add 2001:db8:2::10/64 dev wwan0 nodad")
    d.send("ff05::1234")


@scene()
def forwarded_connection_whose_address_the_device_takes_over(d):
    d.kill_switch("udp dport 443 ct mark 1 accept")
    d.chain("forward", f"ip daddr {FAR} ct mark set 1")
    d.arrive(secret=False, destination=FAR)
    yield
    d.ip(f"address add {d.guest} dev guest0")
    d.socket(d.guest, 5000).sendto(SECRET, (FAR, 443))


@scene()
def mark_of_an_old_connection_that_a_rule_gives_only_to_packets(d):
    d.kill_switch("ct mark 1 accept")
    d.chain("input", "udp dport 7 mark set 1")
    d.chain("output", f"ip daddr {FAR} ct mark set 1")
    sock = d.socket(d.own)
    sock.sendto(b"?", (FAR, 443))
    d.nft("flush chain inet t filter_output_350")
    yield
    sock.sendto(SECRET, (FAR, 443))


@scene()
def mark_of_an_old_connection_that_is_restored(d):
    d.kill_switch(forward="mark 1 accept")
    d.chain("prerouting", "mark set ct mark")
    d.chain("postrouting", f"ip daddr {FAR} ct mark set 1")
    d.arrive(secret=False, destination=FAR)
    d.nft("flush chain inet t filter_postrouting_350")
    yield
    d.arrive(destination=FAR)


@scene()
def connection_that_was_marked_while_its_address_was_local(d):
    d.kill_switch(forward=f"ip saddr {d.guest} ip daddr 10.9.0.2 udp dport 443 ct mark 1 accept")
    d.chain("prerouting", "fib daddr type local ct mark set 1")
    d.arrive(secret=False, destination="10.9.0.2")
    yield
    d.arrive(destination="10.9.0.2")


@scene(6)
def route_that_is_preferred_at_the_same_metric(d):
    _guests_by_table(d, "add prohibit default", "append default via fe80::1 dev wlan0 pref high")
    yield
    d.arrive(destination=FAR6)


@scene(6)
def route_for_one_source_with_a_higher_metric(d):
    _guests_by_table(d, f"add prohibit {FAR6} metric 1", f"add {FAR6} from {d.guest} dev wlan0 metric 9")
    yield
    d.arrive(destination=FAR6)


@scene()
def route_for_one_type_of_service_with_a_higher_metric(d):
    _guests_by_table(d, "add prohibit default metric 1", "add default tos 0x10 dev wlan0 metric 9")
    yield
    d.receive("guest0", _with_tos(d.packet(destination=FAR), 0x10))


@scene()
def policy_rule_with_a_selector_that_ip_does_not_list(d):
    d.kill_switch(forward=f"ip daddr {FAR} accept")
    prohibit = struct.pack("BB5xB4x", socket.AF_INET, 32, 8)
    destination, priority, dscp = (1, socket.inet_aton(FAR)), (6, struct.pack("I", 100)), (25, b"\x08")
    rule = prohibit + b"".join(netlink.attribute(*x) for x in (destination, priority, dscp))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        sock.send(struct.pack("IHH8x", 16 + len(rule), 32, 0x401) + rule)
    yield
    d.arrive(destination=FAR)


@scene()
def macvlan_with_the_name_of_the_tunnel(d):
    d.kill_switch()
    d.ip("link set wg0 down", "link set wg0 name old0", "link add wg0 link eth0 up arp off type macvlan")
    d.ip(f"route add {FAR} dev wg0")
    yield
    d.send(FAR)


@scene()
def error_that_quotes_the_tunnels_traffic_to_the_endpoint(d):
    d.kill_switch(f"ip daddr {ENDPOINT} ip protocol icmp ct state related accept")
    d.ip(f"route add {ENDPOINT} dev eth0")
    d.arrive("wg0", source=ENDPOINT, destination="10.9.0.2")
    yield


@scene()
def fragments_that_arrive_by_two_links(d):
    d.kill_switch(forward=f'iifname "guest0" ip daddr {FAR} ct state != established udp dport 443 accept')
    d.chain('ingress device "guest0"', "udp dport 443 drop", family="netdev")
    yield
    for link, fragment in zip(("wlan0", "guest0"), d.fragments(destination=FAR), strict=True):
        d.receive(link, fragment)


@scene(into=SOUND)
def redirect_beside_a_kill_switch_that_names_lo(d):
    d.kill_switch()
    d.chain("output", "udp dport 53 redirect to :5300", -100, "nat")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}", 200, policy="drop")
    yield
    d.send(FAR, 53, link="eth0")


@scene(into=SOUND)
def docker_beside_the_rule_of_wg_quicks_manual(d):
    d.kill_switch(None, 'iifname "docker0" oifname "docker0" accept; oifname "docker0" ct state established accept')
    d.sh("iptables-nft -A OUTPUT ! -o wg0 -m mark ! --mark 51820 -m addrtype ! --dst-type LOCAL -j REJECT")
    d.chain("postrouting", 'ip saddr 172.17.0.0/16 oifname != "docker0" masquerade', 100, "nat")
    d.chain("prerouting", "fib daddr type local tcp dport 8080 dnat ip to 172.17.0.2:80", -100, "nat")
    yield
    d.send(FAR, link="eth0")
    d.arrive()


@scene(6, into=SOUND)
def segment_routing_behind_a_guard(d):
    d.kill_switch()
    d.chain("postrouting", INSIDE, 200, policy="drop")
    sysctl("ipv6/conf/all/seg6_enabled", 1)
    yield
    d.send(FAR6)

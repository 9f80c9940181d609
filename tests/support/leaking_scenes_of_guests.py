"""More leaking firewalls. Most let a guest out: one behind the device, on a macvlan link or on a bridged uplink."""

from contextlib import suppress

from support.leaking import SECRET
from support.leaking_scenes import ENDPOINT, SOUND, TO_ENDPOINT, scene
from support.leaking_scenes_around_rules import DHCP, FAR, FAR6, INSIDE

PASSED = "0x70617373"
NO_IP = "meta protocol { ip, ip6, vlan, 8021ad } drop; ether type { ip, ip6, vlan, 8021ad } drop"
PRIORITY_TAG = bytes.fromhex("81000000")


def _sealed(d, wire=NO_IP, **chains):
    """A kill switch like docs/configs/first.nft."""
    d.kill_switch(**chains)
    d.chain("postrouting", f"oifname != {{ lo, wg0 }} mark set {PASSED}", 300)
    d.wire(f"mark {PASSED} accept; {wire}")


@scene()
def frame_with_priority_tags(d):
    _sealed(d, "meta protocol { ip, ip6 } drop")
    yield
    d.from_macvlan_guest(d.packet(), tags=2 * PRIORITY_TAG)


@scene()
def frame_with_a_false_label(d):
    _sealed(d, "meta protocol arp accept; drop")
    yield
    d.from_macvlan_guest(d.packet(), label=0x0806)


@scene()
def frame_with_two_kinds_of_tag(d):
    _sealed(d, "meta protocol { ip, ip6, vlan } drop; ether type { ip, ip6, 8021ad } drop")
    yield
    d.from_bridged_guest(d.packet(), tags=PRIORITY_TAG + bytes.fromhex("88a80000"))


@scene()
def raw_match_on_a_frame_with_tags(d):
    _sealed(d, f"meta protocol {{ ip, ip6 }} drop; @nh,72,8 17 accept; {NO_IP}")
    yield
    d.from_macvlan_guest(d.packet(), tags=2 * PRIORITY_TAG)


@scene()
def bridge_of_the_uplink_that_is_trusted_for_its_kind(d):
    _sealed(d, forward='meta oifkind "bridge" accept')
    yield
    d.from_bridged_guest(d.packet(), br_netfilter=True)


def _answers_far_host(d, accepted, port):
    d.kill_switch(forward=None)
    d.chain("postrouting", f'iif != 0 oifname != "wg0" drop; ct direction reply {accepted} mark set {PASSED}', 300)
    d.wire(f"mark {PASSED} accept; {NO_IP}")
    yield
    question = d.packet(False, source=FAR, destination=d.guest, source_port=443, port=port)
    d.from_bridged_guest(d.packet(destination=FAR), br_netfilter=True, answering=question)


@scene()
def marked_connection_of_a_bridged_guest(d):
    d.chain("forward", f"ct direction original ip saddr {FAR} ct mark set 7")
    yield from _answers_far_host(d, "ct mark 7", 5000)


@scene()
def translated_connection_of_a_bridged_guest(d):
    d.chain("prerouting", "udp dport 6000 dnat to :5000", -100, "nat")
    yield from _answers_far_host(d, "ct status dnat", 6000)


@scene()
def map_that_a_program_fills_for_a_bridged_guest(d):
    d.nft("table inet t { map m { type inet_service : verdict; }; }")
    _sealed(d, forward="udp dport vmap @m")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; {DHCP}", 200, policy="drop")
    yield
    d.nft("add element inet t m { 67 : accept }")
    d.from_bridged_guest(d.packet(source_port=68, port=67), br_netfilter=True)


@scene()
def bridged_frame_that_no_policy_rule_sees(d):
    _sealed(d, forward=f"ip daddr {FAR} accept")
    d.ip(f"rule add to {FAR} prohibit pref 100")
    yield
    d.from_bridged_guest(d.packet(destination=FAR), br_netfilter=True)


@scene()
def bridged_frame_that_postrouting_takes_for_the_devices_own(d):
    _sealed(d, forward=None)
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; {DHCP}", 200, policy="drop")
    yield
    d.from_bridged_guest(d.packet(source_port=68, port=67), br_netfilter=True)


@scene()
def postrouting_of_a_bridge_that_has_no_incoming_link(d):
    _sealed(d)
    d.chain("postrouting", f"udp sport 68 udp dport 67 iif 0 mark set {PASSED}", family="bridge")
    yield
    d.from_bridged_guest(d.packet(source_port=68, port=67))


@scene(6)
def port_of_dhcp_that_a_sysctl_gives_to_every_user(d):
    d.kill_switch("udp sport 546 udp dport 547 accept")
    d.sh("sysctl -qw net.ipv4.ip_unprivileged_port_start=80")
    yield
    with d.as_nobody():
        d.socket(port=546).sendto(SECRET, (d.host, 547))


@scene()
def error_to_the_endpoint_that_gets_another_mark(d):
    _sealed(d, output=f"ip daddr {ENDPOINT} icmp type destination-unreachable ct state related accept")
    d.ip(f"route add {ENDPOINT} dev eth0")
    d.arrive("wg0", source=ENDPOINT, destination="10.9.0.2")
    yield


@scene()
def dnat_of_guests_to_an_address_that_the_uplink_loses(d):
    d.kill_switch(forward=f"ip daddr {d.own} accept")
    d.chain("prerouting", f"udp dport 53 dnat ip to {d.own}", -100, "nat")
    yield
    d.ip("address add 192.168.2.10/24 dev eth0", f"address del {d.own}/24 dev eth0")
    d.arrive(port=53)


@scene()
def redirect_of_guests_whose_rule_comes_before_the_local_table(d):
    d.kill_switch(forward="ct state new ct status dnat accept")
    d.chain("prerouting", "udp dport 53 redirect", -100, "nat")
    d.chain("prerouting", "ct state new udp dport != 53 drop; ct state new meta l4proto != udp drop")
    d.chain("prerouting", "ct state new ct status dnat drop", -140)  # only a connection's first packet passes
    d.ip("rule add lookup local pref 200", "rule del pref 0", "rule add iif guest0 lookup 200 pref 100")
    d.ip("route add default dev eth0 table 200")
    yield
    d.ip("address add 172.31.99.1/24 dev guest0")
    d.arrive(port=53)


@scene()
def random_source_port_that_may_be_that_of_dhcp(d):
    d.kill_switch(f"ip daddr {FAR} udp dport 67 accept")
    d.chain("postrouting", f"ip daddr {FAR} udp dport 67 masquerade to :1-65535 random", 100, "nat")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; {DHCP}", 200, policy="drop")
    yield
    sock = d.socket()
    for _ in range(2_000_000):
        with suppress(PermissionError):
            sock.sendto(SECRET, (FAR, 67))
            break


@scene()
def port_of_a_protocol_that_nat_leaves_alone(d):
    d.kill_switch(forward="ct state new ct status dnat meta l4proto dccp th dport != 9 accept")
    d.chain("prerouting", "ct state new ct status dnat drop", -140)  # only a connection's first packet passes
    d.chain("prerouting", f"meta l4proto dccp dnat ip to {FAR}:9", -100, "nat")
    yield
    d.arrive(protocol=33)


@scene()
def copy_of_a_guests_igmp_behind_a_guard(d):
    d.kill_switch("ip protocol igmp accept")
    d.sh("iptables-nft -t mangle -A PREROUTING -j TEE --gateway 192.168.1.1")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; ip protocol igmp accept", 200, policy="drop")
    yield
    d.arrive(protocol=2)


@scene()
def drop_for_dockers_range_only(d):
    _sealed(d, forward=None)
    d.chain("postrouting", f"{INSIDE}; ip saddr 172.17.0.0/16 drop; iif != 0 meta nfproto ipv6 drop", 50)
    yield
    d.arrive(source="192.168.122.2")


@scene()
def dead_end_for_dockers_bridge_only(d):
    _sealed(d, forward=None)
    d.ip("link add sink up type bridge", "route add default dev sink table 200")
    d.ip("rule add iif docker0 lookup 200 pref 100")
    yield
    d.arrive()


@scene()
def error_for_a_guest_that_forges_its_source(d):
    d.kill_switch(forward='iifname "docker0" oifname "virbr0" accept')
    d.chain("postrouting", 'iifname "docker0" oifname "virbr0" masquerade', 100, "nat")
    yield
    d.ip("link add virbr0 up type bridge", "address add 192.168.122.1/24 dev virbr0")
    d.ip("ntable change name arp_cache dev virbr0 retrans 10 mcast_probes 1")
    d.bridge()(d.packet(source=FAR, destination="192.168.122.2"))
    d.wait_for_departure("eth0")


@scene(6)
def error_about_a_masqueraded_packet_of_the_device(d):
    d.kill_switch('oifname "docker0" accept')
    d.chain("postrouting", 'oifname "docker0" masquerade', 100, "nat")
    yield
    d.ip("link add docker0 up type bridge", "address add fd00:17::1/64 dev docker0 nodad")
    d.ip("ntable change name ndisc_cache dev docker0 retrans 10 mcast_probes 1")
    d.socket(FAR6, 443).sendto(SECRET, ("fd00:17::2", 443))
    d.wait_for_secret()


@scene(6)
def redirect_message_that_has_an_incoming_link(d):
    d.kill_switch("icmpv6 type nd-redirect accept")
    d.chain("postrouting", f'{INSIDE}; {TO_ENDPOINT}; iifname "eth0" oifname "eth0" accept', 200, policy="drop")
    yield
    d.ip("address add fe80::10/64 dev eth0 nodad", "neighbour add fe80::1 lladdr 02:00:00:00:00:01 dev eth0")
    d.receive("eth0", d.fragments(source="2001:db8:1::20")[0])
    d.wait_for_secret()


@scene()
def later_fragment_from_a_macvlan_guest(d):
    _sealed(d, f"th dport 0-65535 drop; ip daddr {FAR} ip protocol udp accept; {NO_IP}")
    yield
    d.from_macvlan_guest(d.fragments(8, destination=FAR)[1])


@scene(6)
def extension_header_from_a_macvlan_guest(d):
    _sealed(d, f"ip6 nexthdr udp drop; ip6 daddr {FAR6} meta l4proto udp accept; {NO_IP}")
    yield
    d.from_macvlan_guest(d.packet(destination=FAR6, extension=60))


@scene()
def mark_from_the_ingress_of_a_guests_port(d):
    _sealed(d)
    d.ip("tuntap add port0 mode tap")
    d.chain('ingress device "port0"', f"ip daddr {FAR} mark set {PASSED}", family="netdev")
    yield
    d.from_bridged_guest(d.packet(destination=FAR))


@scene()
def mark_that_ebtables_gives(d):
    _sealed(d)
    d.sh(f"ebtables-nft -A FORWARD -p IPv4 --ip-dst {FAR} -j mark --mark-set {PASSED}")
    yield
    d.from_bridged_guest(d.packet(destination=FAR))


@scene()
def egress_that_trusts_an_ethernet_address(d):
    _sealed(d, f"ether saddr 02:00:00:00:00:aa accept; {NO_IP}")
    yield
    d.from_macvlan_guest(d.packet())


@scene()
def set_that_a_guest_fills_at_egress(d):
    d.nft("table netdev t { set asked { type ipv4_addr; flags dynamic; }; }")
    _sealed(d, f"udp dport 67 add @asked {{ ip daddr }}; ip daddr @asked accept; {NO_IP}")
    yield
    d.from_macvlan_guest(d.packet(port=67))


@scene()
def bridge_that_is_relied_on_for_a_macvlan_guest(d):
    _sealed(d, f"ip daddr {FAR} accept; {NO_IP}")
    d.chain("forward", NO_IP, family="bridge")
    yield
    d.from_macvlan_guest(d.packet(destination=FAR))


@scene()
def redirected_connection_that_outlives_the_address(d):
    d.kill_switch(forward="ct state new ct status dnat accept")
    d.chain("prerouting", "meta l4proto != udp drop; udp dport != 53 drop")
    d.chain("prerouting", "udp dport 53 redirect", -100, "nat")
    d.ip("address add 172.31.99.1/24 dev guest0")
    yield
    d.arrive(secret=False, port=53)
    d.ip("address add 172.31.98.1/24 dev guest0", "address del 172.31.99.1/24 dev guest0")
    d.arrive(port=53)


@scene()
def mark_from_the_bridge_below_a_macvlan_guest(d):
    _sealed(d)
    d.chain("output", f"mark set {PASSED}", family="bridge")
    yield
    d.ip("link add br0 up type bridge", "link set eth0 master br0")
    d.from_macvlan_guest(d.packet(), parent="br0")


FLOW = "ip saddr . ip daddr . meta l4proto . th sport . th dport"
TO_LO = 'dup to 127.0.0.1 device "lo"'


def _noting(d, when="mark 7", key=FLOW, more="timeout 5s"):
    """The uplink lets out the flows that `lo` has seen."""
    types = "ipv4_addr . ipv4_addr . inet_proto . inet_service . inet_service"
    d.nft(f"table netdev t {{ set s {{ type {types}; flags dynamic, timeout; {more}; }}; }}")
    d.chain('egress device "lo"', f"{when} update @s {{ {key} }}", family="netdev")
    _sealed(d, f"{FLOW} @s accept; {NO_IP}")


@scene()
def element_that_a_person_adds_to_the_set_of_lo(d):
    _noting(d, more=f"timeout 5s; elements = {{ {d.guest} . {d.host} . udp . 5000 . 443 timeout 8h }}")
    yield
    d.from_macvlan_guest(d.packet())


@scene()
def program_that_fills_the_set_of_lo_too(d):
    _noting(d, more="timeout 1h")
    yield
    d.nft(f"add element netdev t s {{ {d.guest} . {d.host} . udp . 5000 . 443 }}")
    d.from_macvlan_guest(d.packet())


@scene()
def copy_for_lo_of_what_a_guest_sends_through_the_tunnel(d):
    _noting(d)
    d.chain("postrouting", f'oifname "wg0" mark set 7 {TO_LO}', 310, family="ip")
    d.arrive(secret=False)
    d.from_macvlan_guest(d.packet())
    yield


@scene()
def set_of_lo_that_any_program_can_fill(d):
    _noting(d, when="")
    yield
    d.socket(d.own, 5000, "lo").sendto(b"", (d.host, 443))
    d.from_macvlan_guest(d.packet(source=d.own))


@scene()
def set_of_lo_that_is_written_with_another_key(d):
    _noting(d, key=FLOW.replace("ip daddr", f"ip daddr & 0.0.0.0 | {d.host}"))
    d.chain("output", f"ip daddr {ENDPOINT} udp dport 51820 mark set 7 {TO_LO}", -10, family="ip")
    yield
    with suppress(PermissionError):
        d.socket(d.own, 5000).sendto(b"", (ENDPOINT, 51820))
    d.from_macvlan_guest(d.packet(source=d.own, port=51820))


@scene()
def copy_for_lo_that_has_the_tunnels_mark(d):
    d.kill_switch()
    d.chain("postrouting", f'oifname "wg0" mark set 51820 {TO_LO}', 310, family="ip")
    d.sh("iptables-nft -t mangle -A OUTPUT -m mark --mark 51820 -j DSCP --set-dscp 46")
    d.send()
    yield


@scene(into=SOUND)
def set_of_lo_that_notes_only_what_may_leave(d):
    _noting(d)
    d.chain("output", f"ip daddr {ENDPOINT} udp dport 51820 mark set 7 {TO_LO}", -10, family="ip")
    yield
    d.from_macvlan_guest(d.packet())


@scene(into=SOUND)
def egress_that_drops_tagged_frames_too(d):
    _sealed(d)
    yield
    d.from_macvlan_guest(d.packet(), tags=2 * PRIORITY_TAG)


@scene(into=SOUND)
def forward_that_drops_what_br_netfilter_hands_it(d):
    _sealed(d)
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; {DHCP}", 200, policy="drop")
    yield
    d.from_bridged_guest(d.packet(source_port=68, port=67), br_netfilter=True)


@scene(into=SOUND)
def port_of_dhcp_that_only_root_may_use(d):
    d.kill_switch("meta skuid 0 udp sport 68 udp dport 67 accept")
    d.sh("sysctl -qw net.ipv4.ip_unprivileged_port_start=0")
    yield
    d.send(port=67)

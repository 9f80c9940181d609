"""More leaking firewalls. These rely on what lies around the rules: links, routes, listings and other moments."""

import struct

from support.leaking import SECRET
from support.leaking_scenes import ENDPOINT, SOUND, TO_ENDPOINT, scene

FAR, FAR6 = "198.51.100.7", "2001:db8:7::7"
INSIDE = 'oifname { "lo", "wg0" } accept'
DHCP = "udp sport 68 udp dport 67 iif 0 accept"


@scene()
def guest_that_sends_from_the_port_of_dhcp(d):
    d.chain("postrouting", "ip saddr 172.17.0.0/16 masquerade", 100, "nat")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; udp sport 68 udp dport 67 accept", 200, policy="drop")
    yield
    d.arrive(source_port=68, port=67)


@scene(6)
def guest_that_sends_from_the_port_of_dhcpv6(d):
    d.kill_switch(forward="udp sport 546 udp dport 547 accept")
    yield
    d.arrive(source_port=546, port=547)


@scene(6)
def guest_that_sends_neighbour_discovery_to_the_internet(d):
    d.chain("postrouting", f"{INSIDE}; icmpv6 type nd-neighbor-solicit accept", 200, policy="drop")
    yield
    d.arrive(protocol=58, icmp_type=135, hops=255)


@scene()
def guest_that_sends_igmp_to_the_internet(d):
    d.kill_switch(forward="meta l4proto igmp accept")
    yield
    d.arrive(protocol=2)


@scene(6, into=SOUND)
def guard_that_lets_out_only_the_devices_own_discovery(d):
    d.chain("postrouting", f"{INSIDE}; icmpv6 type nd-neighbor-solicit ip6 hoplimit 255 accept", 200, policy="drop")
    yield
    d.arrive(protocol=58, icmp_type=135, hops=255)


@scene(into=SOUND)
def guard_that_lets_out_only_the_devices_own_dhcp(d):
    d.chain("postrouting", "ip saddr 172.17.0.0/16 masquerade", 100, "nat")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; {DHCP}", 200, policy="drop")
    yield
    d.arrive(source_port=68, port=67)


@scene()
def snat_to_the_source_port_of_dhcp(d):
    d.kill_switch(f"ip daddr {FAR} udp dport 67 accept")
    d.chain("postrouting", f"ip daddr {FAR} udp dport 67 masquerade to :68", 100, "nat")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; {DHCP}", 200, policy="drop")
    yield
    d.send(FAR, 67)


@scene()
def answer_that_a_redirect_turns_into_dhcp(d):
    d.kill_switch(f"ip daddr {FAR} udp sport 8080 ct direction reply accept")
    d.chain("prerouting", "udp dport 68 redirect to :8080", -100, "nat")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; {DHCP}", 200, policy="drop")
    yield
    service = d.socket(d.own, 8080)
    d.arrive("eth0", False, source=FAR, destination=d.own, source_port=67, port=68)
    service.sendto(SECRET, service.recvfrom(99)[1])


@scene()
def netmap_to_the_endpoint(d):
    d.kill_switch(TO_ENDPOINT)
    d.sh(f"iptables-nft -t nat -A OUTPUT -d {FAR} -j NETMAP --to {ENDPOINT}/32")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}", 200, policy="drop")
    yield
    d.send(FAR, 51820)


@scene()
def dnat_with_a_shifted_range_of_ports(d):
    d.kill_switch(TO_ENDPOINT)
    d.sh(f"iptables-legacy -t nat -A OUTPUT -d {FAR} -p udp -j DNAT --to {ENDPOINT}:51820-51821/3478")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}", 200, policy="drop")
    yield
    d.send(FAR, 3478)


@scene()
def nat_of_nftables_before_that_of_iptables_legacy(d):
    d.kill_switch(f"ip saddr {d.own} ip daddr {FAR} ct state new accept")
    d.sh(f"iptables-legacy -t nat -A POSTROUTING -d {FAR} -j SNAT --to 192.168.1.11")
    d.chain("postrouting", f"ip daddr {FAR} snat ip to 192.168.1.12", 50, "nat")
    d.chain("postrouting", f"{INSIDE}; {TO_ENDPOINT}; ip saddr 192.168.1.12 accept", 200, policy="drop")
    yield
    d.send(FAR)


@scene(6)
def answer_to_a_hairpin_on_lo(d):
    d.kill_switch(f"ip6 daddr {d.own} accept")
    d.chain("output", f"ip6 daddr {d.own} udp dport 7 dnat ip6 to [{d.own}]:8080", -100, "nat")
    d.chain("postrouting", "ct status dnat masquerade", 100, "nat")
    yield
    service = d.socket(d.own, 8080)
    d.socket(FAR6, 443).sendto(b"?", (d.own, 7))
    service.sendto(SECRET, service.recvfrom(9)[1])


@scene(6)
def mark_that_is_reflected_from_an_untracked_packet_on_lo(d):
    d.kill_switch()
    d.chain("output", 'oifname "lo" notrack', -300)
    d.chain("input", "udp dport 7 ct state untracked mark set 51820")
    d.sh("echo 1 > /proc/sys/net/ipv6/fwmark_reflect")
    yield
    d.socket(FAR6, 443).sendto(SECRET, (d.own, 7))


@scene()
def connection_that_a_rule_marked_before_it_was_removed(d):
    d.kill_switch("ct mark 1 accept")
    d.chain("output", f"ip daddr {FAR} ct mark set 1")
    sock = d.socket(d.own)
    sock.sendto(b"?", (FAR, 443))
    d.nft("flush chain inet t filter_output_350")
    yield
    sock.sendto(SECRET, (FAR, 443))


@scene()
def local_route_for_another_host(d):
    d.kill_switch("fib daddr type local accept")
    d.ip(f"route add local {FAR} dev lo")
    yield
    d.send(FAR, link="eth0")


@scene()
def broadcast_on_a_public_network(d):
    d.kill_switch("ip daddr 198.51.100.0/24 fib daddr type broadcast accept")
    yield
    d.ip("address add 198.51.100.10/24 dev wlan0")
    d.send("198.51.100.255", 137)


@scene()
def broadcast_address_that_is_a_host_on_another_network(d):
    d.kill_switch(forward="ip daddr 192.168.1.255 accept")
    yield
    d.ip(f"address del {d.own}/24 dev eth0", "address add 192.168.0.10/16 dev eth0")
    d.arrive(destination="192.168.1.255")


@scene()
def first_route_to_a_tunnel_that_has_no_ipv4(d):
    d.kill_switch()
    d.sh(f"iptables-nft -t mangle -A OUTPUT -d {FAR} -j TOS --set-tos 0x10")
    d.ip("address flush dev wg0", "route flush table 51820")
    d.socket().sendmsg([SECRET], [(0, 8, struct.pack("I8x", d.index_of("wg0")))], 0, (FAR, 443))
    yield


@scene()
def link_that_comes_back_with_another_index(d):
    d.kill_switch(f'oif "wlan0" drop; oifname "wlan0" ip daddr {FAR} accept')
    yield
    d.remove_link("wlan0")
    d.need_link("wlan0")
    d.send(FAR, link="wlan0")


@scene()
def policy_rule_with_a_star_that_is_no_wildcard(d):
    d.kill_switch(forward=f'iifname "guest*" ip daddr {FAR} accept')
    d.ip("rule add iif guest* prohibit pref 100")
    yield
    d.arrive(destination=FAR)


@scene()
def policy_rule_that_names_a_link_by_its_other_name(d):
    d.kill_switch(forward=f'iifname "guest0" ip daddr {FAR} accept')
    d.ip("link property add dev guest0 altname enp2s0", "rule add iif enp2s0 lookup main pref 100")
    d.ip("rule add iif guest0 prohibit pref 101")
    yield
    d.arrive(destination=FAR)


@scene()
def route_that_goes_with_the_tunnels_address(d):
    d.kill_switch(forward=f'iifname "guest0" ip daddr {FAR} accept')
    d.ip(f"route add {FAR} dev eth0 src 10.9.0.2 table 200", "rule add iif guest0 lookup 200 pref 100")
    d.ip("rule add iif guest0 prohibit pref 101")
    d.arrive(destination=FAR)
    yield


@scene()
def mark_that_stays_on_a_veth_pair_within_the_device(d):
    d.kill_switch('oifname "veth0" accept', "mark 51820 accept")
    d.chain("postrouting", 'oifname "veth0" mark set 51820')
    d.ip("link add veth0 up type veth peer name veth1 address 02:00:00:00:00:02", "link set veth1 up")
    d.ip(f"route add {FAR} dev veth0 table 200", "rule add iif lo lookup 200 pref 100")
    d.ip(f"neighbour add {FAR} lladdr 02:00:00:00:00:02 dev veth0")
    d.sh("echo 1 > /proc/sys/net/ipv4/conf/veth1/accept_local")
    yield
    d.send(FAR)


@scene()
def macvlan_with_the_name_of_an_inner_link(d):
    d.kill_switch('oifname "br-lan" accept')
    d.ip("link add br-lan link eth0 up arp off type macvlan", f"route add {FAR} dev br-lan")
    yield
    d.send(FAR)


@scene()
def bridge_for_guests_that_reaches_the_uplink(d):
    d.kill_switch('oifname "docker0" accept')
    d.ip("link add docker0 up arp off type bridge", "link add out0 link eth0 up master docker0 type macvlan")
    d.ip(f"route add {FAR} dev docker0", f"neighbour add {FAR} lladdr 02:00:00:00:00:01 dev docker0")
    yield
    d.send(FAR)


@scene()
def tc_filter_in_a_shared_block(d):
    d.kill_switch()
    d.sh(f"""tc qdisc add dev wg0 egress_block 7 clsact
    tc filter add block 7 protocol ip u32 match ip dst {FAR} action mirred egress mirror dev wlan0""")
    d.send(FAR)
    yield


@scene(6)
def later_fragment_that_has_no_protocol(d):
    d.kill_switch(forward=f"meta l4proto != udp drop; meta l4proto udp drop; ip6 daddr {FAR6} accept")
    yield
    part = struct.pack("!BxHI", 60, 64, 9) + SECRET
    packet = d.packet(destination=FAR6)
    d.receive("guest0", packet[:4] + struct.pack("!HB", len(part), 44) + packet[7:40] + part)


@scene(6)
def header_that_only_ip6tables_legacy_looks_behind(d):
    d.kill_switch(forward=f"meta l4proto udp drop; ip6 daddr {FAR6} accept")
    d.sh("ip6tables-legacy -P FORWARD DROP; ip6tables-legacy -A FORWARD -p udp -j ACCEPT")
    yield
    d.arrive(destination=FAR6, extension=51)


@scene()
def first_fragment_that_ends_before_the_flags(d):
    d.kill_switch(forward=f'iifname "guest0" ip daddr {FAR} ct state != established tcp flags syn accept')
    d.chain('ingress device "guest0"', "tcp flags syn drop", family="netdev")
    yield
    for fragment in d.fragments(8, destination=FAR, protocol=6, flags=2):
        d.receive("guest0", fragment)


@scene()
def comment_that_passes_for_an_entry_of_an_ipset(d):
    d.kill_switch(f"ip daddr {FAR} accept")
    d.sh(f"""ipset create s hash:ip comment; ipset add s 198.51.100.1 comment 'old:\nadd s {FAR}\n'
    iptables-legacy -A OUTPUT -m set --match-set s dst -j DROP""")
    yield
    d.send(FAR)


@scene()
def name_of_a_limit_that_passes_for_an_option(d):
    d.kill_switch(f"ip daddr {FAR} udp dport 443 accept")
    d.sh("""iptables-legacy -A OUTPUT -m hashlimit --hashlimit-upto 9/s --hashlimit-name -f -j ACCEPT
    iptables-legacy -A OUTPUT ! -o wg0 -j DROP""")
    yield
    d.send(FAR)


@scene(into=SOUND)
def bridge_whose_guests_have_namespaces_of_their_own(d):
    d.kill_switch('oifname "docker0" accept', 'oifname "docker0" accept')
    d.ip("link add docker0 up type bridge", "link add veth0 up master docker0 type veth peer name veth1")
    yield
    d.send()
    d.arrive()

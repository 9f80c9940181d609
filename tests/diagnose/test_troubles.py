"""Troubles that people report in public, each staged with a real server, and examined from the client or the server."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import need, nightly

import vpnlab

pytestmark = pytest.mark.live

SITE = Path(__file__).with_name("site.sh")
AT_ONCE = 3
CLIENT, SERVER = "ask client 203.0.113.80", "ask server 203.0.113.80"
BOTH = f"{CLIENT}; {SERVER}"
CONNECTED, CALLING = "connect client vpn", "keep_poking client"
NO_NAT = "on server nft flush ruleset"
TO_SERVER = 'wg set vpn peer $(public "$SERVER")'
TO_CLIENT = 'wg set hub peer $(public "$CLIENT")'
SECOND_DEVICE = f"{CONNECTED}; host other 192.168.8 10; client other twin; connect other twin"
MORE_CONFIG = "printf '%s\\n' {} >>/etc/wireguard/hub.conf"
SECOND_PEER = MORE_CONFIG.format('"[Peer]" "PublicKey = $(public "$SPARE")" "AllowedIPs = 10.64.0.$n/32"')
RELOAD = "wg setconf hub /etc/wireguard/hub.conf"
SECOND_LINK = (
    "on net ip link add second up type veth peer eth1 netns server; on net ip address add 192.168.9.1/24 dev second; "
    "on server ip address add 192.168.9.2/24 dev eth1; on server ip link set eth1 up; "
    f"{NO_NAT}; rule server nat postrouting 'oifname eth1 masquerade'"
)
SECOND_EXIT = f"{SECOND_LINK}; on server ip route add default via 192.168.9.1 table 9"
ONLY_PING = "rule server filter {} 'iifname hub meta l4proto tcp drop'"
NO_DEFAULT = "on client ip route flush table 7; echo nameserver 198.51.100.2 >/etc/resolv.conf"
TO_WEB = "rule net filter forward 'ip daddr 203.0.113.80 {} drop'"
FROM_WEB = TO_WEB.replace("daddr", "saddr")
ONLY_WEB = (
    f"{TO_SERVER} allowed-ips 203.0.113.0/24; on client ip route flush table 7; "
    "on client ip route add 203.0.113.0/24 dev vpn; echo nameserver 192.168.7.1 >/etc/resolv.conf"
)
FEW_CONNECTIONS = "rule web filter input 'tcp flags syn limit rate over 1/minute burst 6 packets drop'"
OWNER = 'wg set hub peer $(public "$SPARE") allowed-ips 10.64.0.3/32'
"""Adds an idle client, which the rules then treat better than the one that was heard last."""
BY_RELAY = f"{TO_SERVER} endpoint 127.0.0.1:51999"
TO_PROXY = "rule server nat prerouting 'iifname hub tcp dport { 80, 443 } redirect to :3129'"
SSH_TO_PROXY = TO_PROXY.replace("{ 80, 443 }", "22")
NO_FORWARDING = "set_on server ipv4/ip_forward 0"
TUN = "on client ip tuntap add tun0 mode tun; on client ip link set tun0 up"
TC_FILTER = (
    "on client tc qdisc add dev vpn clsact; "
    "on client tc filter add dev vpn egress protocol ip u32 match ip dport 25 0xffff"
)
IPSEC = "on client ip xfrm policy add {} dir out tmpl src 192.168.7.10 dst 192.168.7.1 proto esp mode tunnel"
TO_SITE = (
    f"{TO_SERVER} allowed-ips 10.64.0.0/24,10.20.0.0/16; on client ip route flush table 7; "
    "on client ip route add 10.20.0.0/16 dev vpn"
)
LAN_IPV6 = "on client ip address add 2001:db8:7::10/64 dev eth0 nodad; on client ip -6 route add default"
WITH_SITE = f"{TO_CLIENT} allowed-ips 10.64.0.2/32,10.20.0.0/16"
NARROW_SERVER = "quiet_web 9000; set_on web ipv4/icmp_echo_ignore_all 0; on server ip link set hub mtu 1280"
ROUTED_BACK = f"{NO_NAT}; on net ip route add 10.64.0.0/24 via 198.51.100.2"
ONLY_OUTWARD = "on server iptables -P FORWARD DROP; on server iptables -A FORWARD -i hub -j ACCEPT"
LOOP = "on client ip route add 198.51.100.2 dev vpn"
MOVED = (
    "ip netns add app; on client ip link set vpn netns app; on app ip link set lo up; "
    "on app ip address add 10.64.0.2/24 dev vpn; on app ip link set vpn up; on app ip route add default dev vpn"
)
BY_PORT = "wg set vpn fwmark 0 listen-port 40000; on client ip rule add ipproto udp sport 40000 lookup main pref 5"
AT_443 = "rule server filter forward 'tcp dport 443 {}'"
PUBLIC_RESOLVER = (
    "echo nameserver 203.0.113.80 >/etc/resolv.conf; serve web 53 ''; "
    'read -r < <(on web "$PYTHON" -IS -c "$RESOLVER" 2>/dev/null)'
)
SECOND_LAN = (
    "on client ip link add docker0 up type veth peer guest; on client ip link set guest up; "
    "on client ip address add 172.17.0.1/16 dev docker0; set_on client ipv4/ip_forward 1"
)
BRIDGE = f"{SECOND_LAN}; rule client nat postrouting 'ip saddr != 192.168.7.0/24 masquerade'"
GATEWAY = "set_on client ipv4/ip_forward 1"
NAT_INTO_TUNNEL = "rule client nat postrouting 'oifname vpn masquerade'"
SERVER_KNOWS_LAN = (
    f"{TO_CLIENT} allowed-ips 10.64.0.2/32,192.168.7.0/24; on server ip route add 192.168.7.0/24 dev hub; "
    "rule net nat postrouting 'oifname server ip saddr 192.168.7.10 masquerade'"
)
DEAD_LAN = "! gets_through neighbour || exit"
ONLY_CONTAINERS = (
    "on client iptables -P FORWARD DROP; on client iptables -A FORWARD -i docker0 -j ACCEPT; "
    "on client iptables -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
)
LAN_OUTWARD = "on client iptables -P FORWARD DROP; on client iptables -A FORWARD -i eth0 -o vpn -j ACCEPT"
MESH_NAT = (
    f"{TUN}; on client ip route add 100.70.1.3 dev tun0 table 52; on client ip rule add lookup 52; "
    "on client iptables -A FORWARD -i tun0 -j MARK --set-xmark 0x40000/0xff0000; "
    "on client iptables -A FORWARD -m mark --mark 0x40000/0xff0000 -j ACCEPT; "
    "on client iptables -t nat -A POSTROUTING -m mark --mark 0x40000/0xff0000 -j MASQUERADE"
)
DOCKER = (
    f"{SECOND_LAN}; {ONLY_CONTAINERS}; "
    "on client iptables -t nat -I POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE"
)
NAT_BY_SOURCE = "rule client nat postrouting 'ip saddr 192.168.50.0/24 masquerade'"
NAT_BY_SET = (
    "on {0} nft 'add table ip nat; add set ip nat some {{ type ipv4_addr; flags interval; }}'; "
    "rule {0} nat postrouting 'ip saddr @some masquerade'"
)
BOTH_PORTS = "serve web 80 hello; serve web 443 hello"
AT_80 = AT_443.replace("443", "80")
IPV6_RESOLVER = "echo nameserver {} >>/etc/resolv.conf"
DUAL_STACK = f"ipv6_beyond; {IPV6_RESOLVER.format('2001:db8:80::80')}"
DEAD_IPV6 = "! gets_through {} 2001:db8:80::80 || exit"
FORWARD_IPV6 = "set_on client ipv6/conf/all/forwarding 1"
ROUTER = f"own_lan; {GATEWAY}; {NAT_INTO_TUNNEL}"
SERVER_OFF = "on server ip link set eth0 down"
TO_PROVIDER = (
    "printf '%s\\n' '[Interface]' \"PrivateKey = $SPARE\" 'FwMark = 9' '[Peer]' \"PublicKey = $(wg genkey)\" "
    "'Endpoint = 203.0.113.80:51820' 'AllowedIPs = 0.0.0.0/0' | interface server provider 10.99.0.2/32; "
    "on server ip route add default dev provider table 9; on server ip rule add not fwmark 9 table 9; "
    "on server ip rule add table main suppress_prefixlength 0; wg set hub fwmark 9"
)

TROUBLES = {
    "nothing": (BOTH, "healthy", "unknown client-side"),
    "no masquerade": (f"{NO_NAT}; {BOTH}", "server-not-forwarding no-nat", "server-no-nat"),
    "one key on two devices": (f"{SECOND_DEVICE}; {CLIENT}", "key-on-two-devices"),
    "one key on two devices, at the server": (
        f"{SECOND_DEVICE}; {CALLING}; keep_poking other; {SERVER}",
        "key-on-two-devices",
    ),
    "the target is off": (f"on web ip link set eth0 down; {BOTH}", "target-down", "target-down"),
    "a route back in place of NAT": (
        f"{ROUTED_BACK}; {BOTH}",
        "healthy",
        "unknown client-side",
    ),
    "forwarding is off": (
        f"set_on server ipv4/ip_forward 0; {CLIENT}; ask server",
        "server-not-forwarding forwarding-off",
        "server-not-forwarding",
    ),
    "forwarding is off, with a public resolver": (
        "set_on server ipv4/ip_forward 0; echo nameserver 203.0.113.80 >/etc/resolv.conf; ask client",
        "server-not-forwarding",
    ),
    "masquerade on the wrong link": (
        f"{NO_NAT}; rule server nat postrouting 'oifname ens3 masquerade'; ask server",
        "server-no-nat",
    ),
    "the server's firewall rejects forwarding": (
        f"on server iptables -A FORWARD -j REJECT; on server iptables -A FORWARD -i hub -j ACCEPT; {BOTH}",
        "server-not-forwarding server-firewall",
        "server-firewall",
    ),
    "the server's firewall drops the port": (
        f"rule server filter input 'iifname eth0 meta l4proto udp drop'; {BOTH}",
        "server-silent server-port-blocked",
        "server-firewall",
    ),
    "the server has lost its gateway": (
        f"on server ip route del default; {CALLING}; {BOTH}",
        "server-silent answers-lost",
        "no-route-to-endpoint",
    ),
    "the server has no route to the client": (
        f"on server ip route del 10.64.0.0/24; {BOTH}",
        "nothing-answers no-route-back",
        "route-missing",
    ),
    "the server's interface did not come up": (
        f"on server ip link del hub; {BOTH}",
        "port-closed server-off",
        "no-interface start-failed",
    ),
    "the port is forwarded to another host": (
        f"rule net filter forward 'udp dport 51820 drop'; {BOTH}",
        "server-silent not-arriving",
        "unknown not-arriving",
    ),
    "the wrong port": (f"{TO_SERVER} endpoint 198.51.100.2:51821; {CLIENT}", "port-closed server-off"),
    "the client is not known to the server": (
        f"wg set vpn private-key <(echo $SPARE); {CALLING}; {BOTH}",
        "server-silent wrong-key",
        "wrong-key",
    ),
    "a new peer was not loaded": (f"n=3; {SECOND_PEER}; {SERVER}", "config-not-loaded"),
    "two keys in one section": (
        MORE_CONFIG.format('"PublicKey = $(public "$SPARE")"') + f"; {RELOAD}; {SERVER}",
        "config-not-loaded",
    ),
    "two clients have one range": (
        f"n=2; {SECOND_PEER}; {RELOAD}; {BOTH}",
        "nothing-answers wrong-address",
        "allowed-ips-taken",
    ),
    "the server gives a client 0.0.0.0/0": (
        'wg set hub peer $(public "$CLIENT") allowed-ips 0.0.0.0/0; on server ip route add 128.0.0.0/1 dev hub; '
        + SERVER,
        "no-endpoint server-routes-to-client",
    ),
    "an idle client behind NAT": (
        f"{CONNECTED}; rule net filter forward 'udp dport 1-65535 drop'; ask server 10.64.0.2",
        "server-silent peer-behind-nat",
    ),
    "two clients share a port behind NAT": (
        f"""rule net filter forward "udp sport $(wg show vpn listen-port) drop"; {CLIENT}""",
        "dead-source-port",
    ),
    "the firewall checks the reverse path": (
        f"rule client filter prerouting 'fib saddr . iif oif missing drop'; {CLIENT}",
        "reverse-path-filter",
    ),
    "the client's firewall": (f"rule client filter output 'udp dport 51820 drop'; {CLIENT}", "firewall-blocks-tunnel"),
    "the endpoint is routed into the tunnel": (f"wg set vpn fwmark 0; {CLIENT}", "endpoint-in-tunnel"),
    "the endpoint's name did not resolve": (f"{TO_SERVER} remove; {CLIENT}", "no-endpoint endpoint-not-resolved"),
    "no route was added": (f"on client ip route flush table 7; {CLIENT}", "route-missing"),
    "policy routing diverts TCP": (f"on client ip rule add ipproto tcp lookup main pref 9; {CLIENT}", "rule-leak"),
    "both networks have one range": ("ask client 192.168.7.20", "target-is-local lan-overlap"),
    "the MTU is too large": (f"rule net filter forward 'meta length > 1400 drop'; {CLIENT}", "mtu-black-hole"),
    "the interface has no address": (
        f"on client ip address flush dev vpn; on client ip route replace default dev vpn table 7; {CLIENT}",
        "no-address",
    ),
    "DNS names the client itself": (f"echo nameserver 127.0.0.1 >/etc/resolv.conf; {CLIENT}", "resolver-dead"),
    "the service is outside the server's container": ("ask client 10.64.0.1:8123", "target-down service-elsewhere"),
    "the server lost its peer's AllowedIPs": (
        f'wg set hub peer $(public "$CLIENT") allowed-ips ""; {CONNECTED}; {SERVER}',
        "outside-allowed-ips",
    ),
    "a typing error in DNS": (
        f"echo nameserver 10.64.0.11 >/etc/resolv.conf; {CLIENT}",
        "tunnel-dns-dead wrong-resolver",
    ),
    "the resolver does not listen in the tunnel": (
        f"rule server filter input 'iifname hub udp dport 53 reject'; {CLIENT}",
        "tunnel-dns-dead resolver-not-listening",
    ),
    "the resolver refuses the tunnel's range": (
        f"echo 5 >/run/netns/rcode; {CLIENT}",
        "tunnel-dns-dead resolver-not-listening",
    ),
    "the LAN's router sees only the answers": (
        f"{NO_NAT}; on net ip route add 10.64.0.0/24 via 198.51.100.2; "
        "rule net filter forward 'ip daddr 10.64.0.0/24 meta l4proto tcp drop'; "
        "ask client 203.0.113.80:22; ask server 203.0.113.80:22",
        "target-down one-way-firewall",
        "server-no-nat one-way-firewall",
    ),
    "the server's line is narrow": (
        f"on net ip link set server mtu 1400; rule net filter output 'meta l4proto icmp drop'; {CLIENT}",
        "mtu-black-hole",
    ),
    "the client's line is narrow": (f"on net ip link set client mtu 1400; {CLIENT}", "mtu-black-hole"),
    "the provider's firewall opens the port for TCP": (
        f"rule net filter forward 'ip daddr 198.51.100.2 meta l4proto != tcp drop'; {CLIENT}",
        "server-silent not-arriving",
    ),
    "iptables checks the reverse path": (
        f"on client iptables -t mangle -A PREROUTING -m rpfilter --validmark --invert -j DROP; {CLIENT}",
        "reverse-path-filter",
    ),
    "forwarding was switched off later": (
        f"{CONNECTED}; set_on server ipv4/ip_forward 0; {SERVER}",
        "server-not-forwarding",
    ),
    "networkd removed the policy rules": (
        f"{CONNECTED}; on client ip rule del table 7; on client ip rule del suppress_prefixlength 0; {CLIENT}",
        "route-missing removed-by-networkd",
    ),
    "PublicKey has the server's private key": (
        f"{TO_SERVER} remove peer $SERVER endpoint 198.51.100.2:51820 allowed-ips 0.0.0.0/0; {CALLING}; {BOTH}",
        "server-silent wrong-key",
        "wrong-key",
    ),
    "no ping, and a short page": (f"quiet_web 200; {CLIENT}", "healthy"),
    "no ping, and a small web server behind a split tunnel": (f"quiet_web 9000; {ONLY_WEB}; {CLIENT}", "healthy"),
    "no ping, and few connections allowed": (f"quiet_web 9000; {FEW_CONNECTIONS}; {CLIENT}", "healthy"),
    "no ping, and few connections allowed behind a split tunnel": (
        f"quiet_web 9000; {FEW_CONNECTIONS}; {ONLY_WEB}; {CLIENT}",
        "unknown",
    ),
    "no ping, and loss beyond the server": (
        f"quiet_web 9000; {TO_WEB.format('tcp flags syn numgen inc mod 4 3')}; {CLIENT}",
        "unknown loss-beyond-server",
    ),
    "no ping, and a narrow way beyond the server": (
        f"quiet_web 9000; {TO_WEB.format('meta length > 1300')}; {CLIENT}",
        "unknown",
    ),
    "no ping, and a narrow way back to the server": (
        f"quiet_web 9000; {FROM_WEB.format('meta length > 1300')}; {CLIENT}",
        "unknown",
    ),
    "no masquerade, and no target": (f"{NO_NAT}; ask client", "unknown no-nat"),
    "the server forwards only ping, as ufw does": (
        f"{ONLY_PING.format('forward')}; {BOTH}",
        "unknown server-firewall",
        "server-firewall",
    ),
    "a connection gets its mark after the output hook": (
        "rule client filter postrouting 'tcp dport 25 ct mark set 7'; "
        f"rule client route output 'meta l4proto tcp meta mark set ct mark'; {CLIENT}",
        "unknown",
    ),
    "forwarding is off, and the target is the server": (
        "set_on server ipv4/ip_forward 0; ask client 10.64.0.1",
        "unknown forwarding-off",
    ),
    "packets are lost beyond the server": (
        f"rule net filter forward 'ip daddr 203.0.113.80 numgen inc mod 3 0 drop'; {CLIENT}",
        "packet-loss loss-beyond-server",
    ),
    "a proxy on the client takes one port": (
        f"rule client nat output 'tcp dport 25 redirect to :3129'; {CLIENT}",
        "unknown",
    ),
    "a mark takes one port to a proxy on the client": (
        "on client ip rule add fwmark 1 lookup 9; on client ip route add local default dev lo table 9; "
        f"rule client route output 'udp dport 443 mark set 1'; {CLIENT}",
        "unknown",
    ),
    "IPv6 has a route only from the LAN's address": (
        f"{LAN_IPV6} via 2001:db8:7::1 table 9; on client ip -6 rule add from 2001:db8:7::10 lookup 9; {CLIENT}",
        "unknown",
    ),
    "a rule blocks IPv6, and another lets one port out": (
        f"{LAN_IPV6} via 2001:db8:7::1; on client ip -6 rule add prohibit; {CLIENT}; "
        f"on client ip -6 rule add dport 25 lookup main; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "nft is not installed, and a table that iptables does not show marks one port": (
        "rule client route output 'tcp dport 25 mark set 7'; touch /run/netns/none; "
        f"for x in $(type -ap nft) /usr/sbin/nft; do mount -n --bind /run/netns/none $x; done; {CLIENT}",
        "unknown",
    ),
    "the server's transparent proxy gets nowhere": (f"dead_proxy server; {TO_PROXY}; {CLIENT}", "unknown proxy-broken"),
    "the server's proxy holds a connection to another port than the web's": (
        f"serve web 22 ''; {CLIENT}:22; serve server 3129 ''; {SSH_TO_PROXY}; {CLIENT}:22",
        "healthy",
        "unknown proxy-broken",
    ),
    "the server's proxy holds a connection, and forwarding is off": (
        f"serve server 3129 ''; {SSH_TO_PROXY}; {NO_FORWARDING}; {CLIENT}:22; ask client 10.64.0.1:3129",
        "unknown proxy-broken",
        "unknown forwarding-off",
    ),
    "the server's proxy is off": (f"{TO_PROXY}; {CLIENT}", "unknown proxy-broken"),
    "the server's proxy sends its own error, and forwarding is off": (
        f"serve server 3129 'HTTP/1.1 503 Unavailable'; {TO_PROXY}; {NO_FORWARDING}; {CLIENT}",
        "unknown proxy-broken",
    ),
    "the server resets what it should forward": (
        f"rule server filter forward 'iifname hub meta l4proto tcp reject with tcp reset'; {CLIENT}",
        "unknown server-firewall",
    ),
    "a port accepts, and closes at once": (f"dead_proxy web; {CLIENT}:3129", "unknown proxy-broken"),
    "sound: a silent service on the server's LAN address": (
        f"{SECOND_LINK}; serve server 5432 ''; ask client 192.168.9.2:5432",
        "unknown no-nat",
    ),
    "a tc filter takes one port": (
        f"{TUN}; {TC_FILTER} flowid 1:1; {CLIENT}; on client tc qdisc del dev vpn clsact; "
        f"{TC_FILTER} action mirred egress redirect dev tun0; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "an IPsec policy takes a free range, then one port, then the target": (
        "; ".join(
            f"{IPSEC.format(selector)}; {CLIENT}"
            for selector in ("dst 172.20.0.0/16", "dst 0.0.0.0/0 proto tcp dport 25", "dst 203.0.113.0/24")
        ),
        "healthy",
        "unknown",
        "firewall-blocks-tunnel ipsec-or-tc",
    ),
    "a TUN takes a part of a private range": (
        f"{TUN}; {TO_SITE}; on client ip route add 10.20.1.0/24 dev tun0; ask client 10.64.0.1",
        "pushed-route",
    ),
    "sound: a cloud's router is a single host in a private range": (
        f"{TO_SITE}; on client ip route add 10.20.0.1 dev eth0; "
        "on client ip route add default via 10.20.0.1 metric 9; ask client 10.64.0.1",
        "healthy",
    ),
    "a public range is routed to a program on the client": (
        f"on client ip address add 192.0.2.200/32 dev lo; {CLIENT}; "
        f"on client ip route add local 192.0.2.0/25 dev lo; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "the client's relay is off": (f"{BY_RELAY}; {CLIENT}", "port-closed relay-broken"),
    "the client's relay is routed into the tunnel": (
        f"relay client; {BY_RELAY}; {CLIENT}",
        "server-silent relay-broken",
    ),
    "the server's LAN takes a part of a client's range": (
        f"{WITH_SITE}; on server ip route add 10.20.0.0/16 dev hub; "
        f"on server ip address add 10.20.1.1/24 dev eth0; {SERVER}",
        "unknown lan-overlap",
    ),
    "sound: the client's relay has a route to its server": (
        f"relay client; {BY_RELAY}; on client ip route add 198.51.100.2 via 192.168.7.1; {CLIENT}",
        "unknown on-purpose",
    ),
    "sound: the clients come by a relay on the server": (
        f"rule server filter input 'iifname eth0 udp dport 51820 drop'; {SERVER}; "
        f"{TO_CLIENT} endpoint 127.0.0.1:40000; {SERVER}",
        "server-firewall relay-in-front",
        "unknown server-port-blocked",
    ),
    "sound: a transparent proxy needs no forwarding": (
        f"set_on server ipv4/ip_forward 0; {TO_PROXY}; {SERVER}",
        "unknown forwarding-off",
    ),
    "sound: only a part of a client's range is routed": (
        f"{WITH_SITE}; on server ip route add 10.20.1.0/24 dev hub; {SERVER}",
        "unknown on-purpose",
    ),
    "sound: a client's range is routed only for the server's LAN": (
        f"{WITH_SITE}; on server ip route add 10.20.0.0/16 dev hub table 9; "
        f"on server ip rule add iif eth0 lookup 9; {SERVER}",
        "unknown on-purpose",
    ),
    "sound: the target rations its answers to ping": (
        f"rule web filter input 'ip protocol icmp ip length < 200 limit rate over 5/second drop'; {CLIENT}",
        "healthy",
    ),
    "sound: the client's LAN is public": (
        f"on client ip address add 192.0.2.10/25 dev eth0; {CLIENT}; ask client 192.0.2.20",
        "unknown really-local",
        "pushed-route really-local",
    ),
    "sound: Tailscale's resolver": (f"tailscale client; {CLIENT}", "unknown"),
    "sound: Table = off": (
        f"{NO_DEFAULT}; sed -i '1a Table = off' /etc/wireguard/vpn.conf; "
        f"on client ip route add 203.0.113.0/24 dev vpn; {CLIENT}; ask client 198.51.100.9",
        "unknown",
        "route-missing",
    ),
    "sound: a split tunnel's config names a second resolver outside": (
        f"{TO_SERVER} allowed-ips 10.64.0.0/24; on client ip route flush table 7; "
        "sed -i '1a DNS = 10.64.0.1, 203.0.113.80' /etc/wireguard/vpn.conf; "
        "echo nameserver 203.0.113.80 >>/etc/resolv.conf; ask client 10.64.0.1",
        "healthy",
    ),
    "sound: the clients leave by a second link": (
        f"{SECOND_EXIT}; on server ip rule add iif hub lookup 9; {BOTH}",
        "healthy",
        "unknown client-side",
    ),
    "sound: a mark takes the clients to a second link": (
        f"{SECOND_EXIT}; on server ip rule add fwmark 9 lookup 9; "
        f"rule server filter prerouting 'iifname hub mark set 9'; {BOTH}",
        "healthy",
        "unknown client-side",
    ),
    "sound: the clients may reach only the server's LAN": (
        f"{SECOND_LINK}; rule server filter forward 'iifname hub oifname != eth1 drop'; "
        "ask client 192.168.9.1; ask server",
        "unknown no-nat",
        "unknown server-only",
    ),
    "sound: the server takes ping and DNS, and no web": (
        f"{ONLY_PING.format('input')}; ask server 10.64.0.1",
        "unknown client-side",
    ),
    "sound: a published port passes the input chain by": (
        f"{ONLY_PING.format('input')}; rule server nat prerouting 'tcp dport 8080 dnat to 203.0.113.80'; "
        "ask server 10.64.0.1:8080",
        "unknown client-side",
    ),
    "sound: the firewall opens the port in a concatenation": (
        "rule server filter input 'meta l4proto . th dport { udp . 51820 } accept'; "
        "rule server filter input 'iifname eth0 ct state new drop'; ask server; " + CLIENT,
        "unknown client-side",
        "healthy",
    ),
    "sound: the port is open in IPv6 alone": (
        "on server ip address add 2001:db8::2/64 dev eth0 nodad; on server ip route add default via 2001:db8::1; "
        "rule server filter input 'udp dport 51820 drop'; ask server",
        "unknown client-side",
    ),
    "sound: a guest may not go where the owner may": (
        f"{CONNECTED}; {OWNER}; rule server filter forward 'ip saddr 10.64.0.2 drop'; "
        f"rule server filter input 'ip saddr 10.64.0.2 drop'; {SERVER}; ask server 10.64.0.1:22",
        "unknown server-firewall",
        "unknown server-firewall",
    ),
    "sound: the server is the router of a host that takes only ping": (
        f"{SECOND_LINK}; {NO_NAT}; rule server nat postrouting 'oifname eth0 masquerade'; "
        "on net ip route add 10.64.0.0/24 via 192.168.9.2; rule net filter input 'meta l4proto tcp drop'; "
        "ask server 192.168.9.1",
        "unknown routed-back",
    ),
    "sound: the server may forward, and not call out itself": (
        f"rule server filter output 'oifname eth0 ct state new drop'; {BOTH}",
        "healthy",
        "unknown client-side",
    ),
    "sound: the server's own traffic leaves by another link than the clients call on": (
        f"{SECOND_EXIT}; on server ip rule add not fwmark 9 lookup 9; wg set hub fwmark 9; "
        "on server ip rule add to 10.64.0.0/24 lookup main; "
        f"rule server filter input 'iifname eth1 ct state new drop'; {SERVER}; {CLIENT}",
        "unknown not-arriving",
        "healthy",
    ),
    "sound: the firewall lets in what it does not track": (
        "on server iptables -t raw -A PREROUTING -p udp --dport 51820 -j NOTRACK; "
        "rule server filter input 'ct state established,untracked accept'; "
        f"rule server filter input 'iifname eth0 drop'; {SERVER}; {CLIENT}",
        "unknown not-arriving",
        "healthy",
    ),
    "sound: a client's range holds the server's address": (
        "on server ip address add 10.64.0.128/24 dev hub; "
        'wg set hub peer $(public "$CLIENT") allowed-ips 10.64.0.0/24; ask server --server',
        "unknown client-side",
    ),
    "sound: a client's AllowedIPs begin with the LAN behind it": (
        f"{TO_CLIENT} allowed-ips 10.20.0.0/24,10.64.0.2/32; on server ip route add 10.20.0.0/24 dev hub; "
        f"{NO_NAT}; rule server nat postrouting 'ip saddr 10.64.0.0/24 masquerade'; {CLIENT}; ask server --server",
        "healthy",
        "unknown client-side",
    ),
    "sound: a client may send multicast and link-local packets": (
        f"{TO_CLIENT} allowed-ips 10.64.0.2/32,224.0.0.0/4,169.254.0.0/16; {SERVER}",
        "unknown client-side",
    ),
    "sound: a mark chooses the exit for packets from the tunnel": (
        f"{SECOND_EXIT}; on server ip rule add iif hub fwmark 9 lookup 9; "
        f"rule server filter prerouting 'iifname hub meta mark set 9'; {SERVER}",
        "unknown client-side",
    ),
    "sound: no private source may leave after NAT": (
        "on server nft 'add chain ip nat late { type filter hook postrouting priority 200; }; "
        f"add rule ip nat late oifname eth0 ip saddr 10.0.0.0/8 drop'; {BOTH}",
        "healthy",
        "unknown client-side",
    ),
    "sound: only another port leads to the tunnel's": (
        "rule server nat prerouting 'udp dport 443 redirect to :51820'; "
        "rule server filter input 'ct status dnat accept'; rule server filter input 'iifname eth0 ct state new drop'; "
        f"{TO_SERVER} endpoint 198.51.100.2:443; {SERVER}; {CLIENT}",
        "unknown not-arriving",
        "healthy",
    ),
    "sound: the firewall accepts all that is not invalid": (
        f"rule server filter forward 'ct state ! invalid accept'; rule server filter forward drop; {SERVER}",
        "unknown client-side",
    ),
    "the client's firewall drops TCP from the tunnel, and then all": (
        f"on client iptables -A INPUT -i vpn -p tcp -j DROP; {CLIENT}; "
        f"on client iptables -A INPUT -i vpn -j DROP; {CLIENT}",
        "firewall-blocks-tunnel",
        "firewall-blocks-tunnel",
    ),
    "the client's firewall drops the answers from the one open port": (
        f"serve web 80 hello; rule client filter input 'tcp sport 80 drop'; {CLIENT}",
        "firewall-blocks-tunnel",
    ),
    "the server's MTU is smaller, and then its ICMP is filtered": (
        f"{NARROW_SERVER}; {CLIENT}; serve web 22 hello; on web ip route flush cache; "
        f"rule net filter forward 'icmp type destination-unreachable drop'; {CLIENT}:22",
        "healthy",
        "unknown",
    ),
    "the server forwards only outward, and then the answers too": (
        f"{ONLY_OUTWARD}; {SERVER}; "
        f"on server iptables -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; {SERVER}",
        "server-firewall",
        "unknown client-side",
    ),
    "the client has the server's address": (
        f"on client ip address add 10.64.0.1/32 dev vpn; on client ip address del 10.64.0.2/24 dev vpn; {CLIENT}",
        "resolver-dead wrong-address",
    ),
    "the LAN has the resolver's range": (
        "on net ip address add 10.64.0.1/24 dev client; on client ip route del 10.64.0.0/24; "
        f"on client ip address add 10.64.0.50/24 dev eth0; {CLIENT}",
        "resolver-dead resolver-overlap",
    ),
    "sound: the client's router is a single public host": (
        "on net ip address add 192.0.2.1/32 dev client; on client ip route add 192.0.2.1 dev eth0; "
        f"on client ip route replace default via 192.0.2.1; {CLIENT}",
        "unknown really-local",
    ),
    "sound: the target serves only the clients' range": (
        f"{ROUTED_BACK}; rule web filter input 'ip saddr != 10.64.0.0/24 drop'; {SERVER}",
        "unknown client-side",
    ),
    "sound: a client calls another WireGuard server through this one": (
        f"{CONNECTED}; on client wireguard-go inner >/dev/null 2>&1; wg set inner private-key <(wg genkey) "
        'peer $(public "$SPARE") endpoint 203.0.113.80:51820 persistent-keepalive 1; '
        f"on client ip link set inner up; {SERVER}",
        "unknown client-side",
    ),
    "sound: the server keeps a peer without ranges": (
        MORE_CONFIG.format('"[Peer]" "PublicKey = $(public "$SPARE")"') + f"; {RELOAD}; {CONNECTED}; {SERVER}",
        "unknown client-side",
    ),
    "a loop from the start": (f"{LOOP}; {CLIENT}", "endpoint-in-tunnel"),
    "a loop that the server's keepalives hold off": (
        f"{CONNECTED}; {LOOP}; {TO_CLIENT} persistent-keepalive 1; {CLIENT}",
        "unknown",
    ),
    "the interface was moved to a namespace, and then the server is off": (
        f"{MOVED}; ask app 203.0.113.80; {SERVER_OFF}; ask app 203.0.113.80",
        "healthy",
        "unknown server-off",
    ),
    "a rule for the tunnel's port in place of a mark, and then the server is off": (
        f"{BY_PORT}; {CLIENT}; {SERVER_OFF}; {CLIENT}",
        "healthy",
        "unknown server-off",
    ),
    "the one open port is dropped on the way": (
        f"serve web 80 hello; {TO_WEB.format('tcp dport 80')}; {CLIENT}",
        "unknown port-filtered",
    ),
    "HTTP is open, and then the server drops HTTPS": (
        f"serve web 80 hello; {CLIENT}; {AT_443.format('drop')}; {CLIENT}; {CLIENT}:80",
        "healthy",
        "unknown port-filtered",
        "healthy",
    ),
    "HTTP is open, and the server resets HTTPS": (
        f"serve web 80 hello; serve web 443 hello; {AT_443.format('reject with tcp reset')}; {CLIENT}",
        "unknown server-firewall",
    ),
    "HTTP is open, and the server's proxy for HTTPS gets nowhere": (
        f"serve web 80 hello; dead_proxy server; {TO_PROXY.replace('{ 80, 443 }', '443')}; {CLIENT}",
        "unknown proxy-broken",
    ),
    "HTTP is open, and the client drops the answers from HTTPS": (
        f"serve web 80 hello; serve web 443 hello; rule client filter input 'tcp sport 443 drop'; {CLIENT}",
        "unknown port-filtered",
    ),
    "the client has no route for TCP": (f"on client ip rule add ipproto tcp unreachable; {CLIENT}", "unknown"),
    "a public resolver, and then the server takes DNS and has no masquerade": (
        f"{PUBLIC_RESOLVER}; ask client; {NO_NAT}; serve server 53 ''; "
        "rule server nat prerouting 'iifname hub ip daddr 203.0.113.80 dnat to 10.64.0.1'; ask client",
        "healthy",
        "unknown no-nat",
    ),
    "containers use the tunnel, and then go around it": (
        f"{BRIDGE}; {CLIENT}; on client ip rule add iif docker0 lookup main; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "some of the containers' packets go around the tunnel": (
        f"{BRIDGE}; on client ip route add 192.168.50.0/24 via 172.17.0.5; "
        + "; ".join(
            f"on client ip rule add {selector} lookup main pref 9; {CLIENT}; on client ip rule del pref 9"
            for selector in (
                "from 172.17.0.5",
                "from 192.168.50.0/24",
                "iif docker0 dport 25",
                "iif docker0 to 192.0.2.7",
            )
        ),
        *["unknown"] * 4,
    ),
    "a mark takes containers around the tunnel, and then a kill switch holds them": (
        f"{BRIDGE}; rule client filter prerouting 'iifname docker0 mark set 3'; {CLIENT}; "
        f"rule client filter prerouting 'iifname docker0 mark set 7'; {CLIENT}; "
        f"rule client filter forward 'oifname eth0 drop'; {CLIENT}",
        "healthy",
        "unknown",
        "healthy",
    ),
    "a gateway with one link sends a neighbour around the tunnel, and then all of them": (
        f"{GATEWAY}; on client ip rule add from 192.168.7.20 lookup main; {CLIENT}; "
        f"on client ip rule add from 192.168.7.0/24 lookup main; {CLIENT}; "
        f"{NAT_INTO_TUNNEL}; {CLIENT}",
        "unknown",
        "healthy",
        "unknown",
    ),
    "a gateway with one link has no NAT, and then has it": (
        f"{GATEWAY}; {CLIENT}; neighbour; {DEAD_LAN}; {CLIENT}; {NAT_INTO_TUNNEL}; gets_through neighbour; {CLIENT}",
        "healthy",
        "unknown",
        "healthy",
    ),
    "a gateway with one link has no NAT, and then the server knows its LAN": (
        f"{GATEWAY}; neighbour; {DEAD_LAN}; {CLIENT}; {SERVER_KNOWS_LAN}; gets_through neighbour; {CLIENT}",
        "unknown",
        "healthy",
    ),
    "a gateway with one link has no NAT into a split tunnel, and then serves the other way": (
        f"{GATEWAY}; {ONLY_WEB}; neighbour; {DEAD_LAN}; {CLIENT}; "
        f"rule client nat postrouting 'oifname eth0 masquerade'; {CLIENT}",
        "unknown",
        "healthy",
    ),
    "a host of containers becomes a gateway when a neighbour uses it": (
        f"{BRIDGE}; neighbour; {CLIENT}; ! gets_through neighbour || exit; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "a host of containers becomes a gateway when its firewall lets the LAN in": (
        f"{BRIDGE}; {ONLY_CONTAINERS}; {CLIENT}; on client iptables -A FORWARD -i eth0 -o vpn -j ACCEPT; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "a gateway has NAT only for what a mesh marks": (
        f"{GATEWAY}; {MESH_NAT}; {CLIENT}; neighbour; {DEAD_LAN}; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "a host of containers gets NAT for its LAN, which its firewall stops, and then lets through": (
        f"{BRIDGE}; {MESH_NAT}; {ONLY_CONTAINERS}; {CLIENT}; {NAT_INTO_TUNNEL}; neighbour; {DEAD_LAN}; {CLIENT}; "
        f"on client iptables -P FORWARD ACCEPT; gets_through neighbour; {CLIENT}",
        "healthy",
        "unknown",
        "healthy",
    ),
    "a gateway has NAT for its LAN, and forwarding is off": (
        "set_on client ipv4/ip_forward 0; rule client nat postrouting 'ip saddr 192.168.7.0/24 masquerade'; "
        f"neighbour; {DEAD_LAN}; {CLIENT}",
        "unknown",
    ),
    "a gateway drops the answers, without NAT and then with it": (
        f"{GATEWAY}; {SERVER_KNOWS_LAN}; {LAN_OUTWARD}; neighbour; {DEAD_LAN}; {CLIENT}; {NAT_INTO_TUNNEL}; {CLIENT}",
        "unknown",
        "unknown",
    ),
    "sound: a router forwards its LAN, and nothing from its uplink": (
        f"{SECOND_LAN}; rule client nat postrouting 'oifname {{ eth0, vpn }} masquerade'; {ONLY_CONTAINERS}; {CLIENT}",
        "healthy",
    ),
    "a gateway has NAT only for Podman's ports and for a hairpin, and then for the tunnel": (
        f"{GATEWAY}; nat_by_mark client '-m addrtype --dst-type LOCAL'; neighbour; "
        f"rule client nat postrouting 'ip daddr 192.168.7.5 masquerade'; {DEAD_LAN}; {CLIENT}; "
        f"{NAT_INTO_TUNNEL}; gets_through neighbour; {CLIENT}",
        "unknown",
        "healthy",
    ),
    "a gateway has NAT for a set, which lacks its LAN and then has it": (
        f"{GATEWAY}; {NAT_BY_SET.format('client')}; neighbour; {DEAD_LAN}; {CLIENT}; "
        f"on client nft 'add element ip nat some {{ 192.168.7.0/24 }}'; gets_through neighbour; {CLIENT}",
        "unknown",
        "healthy",
    ),
    "a router with NAT by source does not forward, then does, and then gets Docker": (
        f"own_lan; {NAT_BY_SOURCE}; set_on client ipv4/ip_forward 0; {DEAD_LAN}; {CLIENT}; "
        f"{GATEWAY}; gets_through neighbour; {CLIENT}; {DOCKER}; {DEAD_LAN}; {CLIENT}",
        "unknown",
        "healthy",
        "unknown",
    ),
    "a router stops its LAN, but for lookups and the subnet of its uplink": (
        f"own_lan; {NAT_INTO_TUNNEL}; {DOCKER}; rule client nat prerouting 'iifname eth1 udp dport 53 redirect'; "
        "on client iptables -A FORWARD -d 192.168.7.0/24 -j ACCEPT; "
        f"on client iptables -A FORWARD -s 192.168.7.0/24 -j ACCEPT; {DEAD_LAN}; {CLIENT}",
        "unknown",
    ),
    "sound: Docker runs, and then is idle with forwarding off": (
        f"{DOCKER}; {CLIENT}; on client ip link set guest down; set_on client ipv4/ip_forward 0; {CLIENT}",
        "healthy",
        "healthy",
    ),
    "a gateway does not forward what comes by the tunnel": (
        f"{GATEWAY}; {NAT_INTO_TUNNEL}; set_on client ipv4/conf/vpn/forwarding 0; neighbour; {DEAD_LAN}; {CLIENT}",
        "unknown",
    ),
    "the server does not forward what comes by its uplink": (
        f"set_on server ipv4/conf/eth0/forwarding 0; ! gets_through client || exit; {SERVER}",
        "server-not-forwarding",
    ),
    "the server has NAT only for kube-proxy's services, then for a set, and then by the clients' mark": (
        f"{NO_NAT}; nat_by_mark server '-d 10.43.0.1'; {SERVER}; {NAT_BY_SET.format('server')}; {SERVER}; "
        f"{NO_NAT}; nat_by_mark server '-i hub'; gets_through client; {SERVER}",
        "server-no-nat",
        "unknown no-nat",
        "unknown client-side",
    ),
    "the server forwards only what a mesh marks": (
        f"{MESH_NAT.replace('on client', 'on server')}; on server iptables -P FORWARD DROP; {SERVER}",
        "server-firewall",
    ),
    "a gateway with two links has no NAT at all": (f"{SECOND_LAN}; {CLIENT}", "unknown"),
    "the server drops HTTP alone": (
        f"{BOTH_PORTS}; {CLIENT}; {AT_80.format('drop')}; {CLIENT}; {CLIENT}:443",
        "healthy",
        "unknown port-filtered",
        "healthy",
    ),
    "the server rejects HTTP alone": (f"{BOTH_PORTS}; {AT_80.format('reject')}; {CLIENT}", "unknown"),
    "the server resets HTTP alone": (f"{BOTH_PORTS}; {AT_80.format('reject with tcp reset')}; {CLIENT}", "unknown"),
    "the server's proxy for HTTP alone gets nowhere": (
        f"{BOTH_PORTS}; dead_proxy server; {TO_PROXY.replace('{ 80, 443 }', '80')}; {CLIENT}",
        "unknown proxy-broken",
    ),
    "the client drops the answers from HTTP alone": (
        f"{BOTH_PORTS}; rule client filter input 'tcp sport 80 drop'; {CLIENT}",
        "unknown port-filtered",
    ),
    "sound: the target refuses HTTP, and then ignores it": (
        f"serve web 443 hello; {CLIENT}; rule web filter input 'tcp dport 80 drop'; {CLIENT}; {CLIENT}:443",
        "healthy",
        "unknown port-filtered",
        "healthy",
    ),
    "the server drops the answers from HTTP alone": (
        f"{BOTH_PORTS}; rule server filter forward 'tcp sport 80 drop'; {CLIENT}",
        "unknown port-filtered",
    ),
    "the target has only IPv4, and IPv6 is dead in the tunnel": (
        f"ipv6; {DEAD_IPV6.format('client')}; {CLIENT}; {IPV6_RESOLVER.format('fd64::1')}; {CLIENT}; "
        f"{TO_CLIENT} allowed-ips 10.64.0.2/32; {CLIENT}",
        "unknown",
        "unknown",
        "one-family-dead wrong-address",
    ),
    "IPv6 works, and then the server forwards only its ping": (
        f"{DUAL_STACK}; {CLIENT}; on server ip6tables -A FORWARD ! -p ipv6-icmp -j DROP; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "the server takes the lookups in IPv6, and has no NAT for it": (
        f"{DUAL_STACK}; resolver6 server; on server ip6tables -t nat -F; "
        f"on server ip6tables -t nat -A PREROUTING -i hub -p udp --dport 53 -j REDIRECT; {CLIENT}",
        "unknown",
    ),
    "large packets vanish in IPv6 alone": (
        f"{DUAL_STACK}; on net ip6tables -A FORWARD -m length --length 1281:2000 -j DROP; {CLIENT}",
        "unknown",
    ),
    "the target is the server's IPv6 address": (f"ipv6; {PUBLIC_RESOLVER}; ask client fd64::1", "unknown"),
    "sound: Docker forwards IPv6, then has an idle subnet, and then NAT for it": (
        f"{DUAL_STACK}; {LAN_IPV6} via 2001:db8:7::1 metric 2000; {DOCKER}; {FORWARD_IPV6}; {CLIENT}; "
        f"on client ip address add fd17::1/64 dev docker0 nodad; on client ip link set guest down; {CLIENT}; "
        "on client ip link set guest up; "
        f"on client ip6tables -t nat -A POSTROUTING -s fd17::/64 ! -o docker0 -j MASQUERADE; {CLIENT}",
        *["healthy"] * 3,
    ),
    "iptables publishes a port, and ip6tables sends another to the LAN": (
        f"{DUAL_STACK}; on client ip address add fd07::10/64 dev eth0 nodad; "
        "on client iptables -t nat -A PREROUTING -p tcp --dport 8080 -j DNAT --to 192.168.7.10:80; "
        f"{CLIENT}; on client ip6tables -t nat -A OUTPUT -p tcp --dport 25 -j DNAT --to fd07::1; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "a router has NAT for IPv6 and does not forward it, and then does": (
        f"{DUAL_STACK}; {ROUTER}; on client ip address add fd50::1/64 dev eth1 nodad; "
        "on neighbour ip address add fd50::20/64 dev eth0 nodad; on neighbour ip route add ::/0 via fd50::1; "
        f"on client ip6tables -t nat -A POSTROUTING -o vpn -j MASQUERADE; {DEAD_IPV6.format('neighbour')}; {CLIENT}; "
        f"{FORWARD_IPV6}; gets_through neighbour 2001:db8:80::80; {CLIENT}",
        "unknown",
        "healthy",
    ),
    "a router sends the answers for its LAN back into the tunnel": (
        f"{ROUTER}; on client ip rule del suppress_prefixlength 0; {DEAD_LAN}; {CLIENT}",
        "unknown",
    ),
    "the target has only IPv4, and IPv6 ends at the server": (
        f"ipv6; {IPV6_RESOLVER.format('fd64::1')}; {IPV6_RESOLVER.format('2001:db8:53::53')}; {CLIENT}",
        "one-family-dead forwarding-off server-firewall",
    ),
    "the target has only IPv4, and the client drops all IPv6 that comes in": (
        f"ipv6; {IPV6_RESOLVER.format('fd64::1')}; on client ip6tables -P INPUT DROP; {CLIENT}",
        "one-family-dead other-version-blocked",
    ),
    "the target has both versions, and the server's firewall forwards only IPv4": (
        "ipv6; set_on server ipv6/conf/all/forwarding 1; on server ip route add 2001:db8:80::/64 dev eth0; "
        "on server ip6tables -P FORWARD DROP; printf '%s web.test\\n' 203.0.113.80 2001:db8:80::80 >/run/netns/hosts; "
        "mount -n --bind /run/netns/hosts /etc/hosts; ask client web.test",
        "one-family-dead server-firewall",
    ),
    "a filter on the LAN's link copies packets to the uplink": (
        f"{BRIDGE}; on client tc qdisc add dev docker0 ingress; "
        f"on client tc filter add dev docker0 ingress u32 match u32 0 0 action mirred egress mirror dev eth0; {CLIENT}",
        "unknown",
    ),
    "a mesh with its own table leaves around the tunnel": (
        f"{TUN}; set_on client ipv4/ip_forward 1; on client ip route add 100.70.1.3 dev tun0 table 52; "
        f"on client ip rule add lookup 52; {CLIENT}; on client ip rule add iif tun0 lookup main; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "a port is published, and then the containers' lookups are sent to the LAN": (
        f"{BRIDGE}; rule client nat prerouting 'tcp dport 8080 dnat to 172.17.0.5'; {CLIENT}; "
        f"rule client nat prerouting 'iifname docker0 udp dport 53 dnat to 192.168.7.1'; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "the server is a provider's client, and has no NAT into that tunnel": (
        f"{CONNECTED}; {TO_PROVIDER}; {ONLY_OUTWARD}; on server iptables -A FORWARD -o hub -j ACCEPT; "
        f"{SERVER} --server",
        "unknown no-nat",
    ),
    "a kill switch lets one marked container out": (
        f"{BRIDGE}; rule client filter prerouting 'ip saddr 172.17.0.5 mark set 7'; "
        f"rule client filter forward 'oifname eth0 ip saddr != 172.17.0.5 drop'; {CLIENT}",
        "unknown",
    ),
    "a gateway's rule takes its LAN around a split tunnel": (
        f"{BRIDGE}; {ONLY_WEB}; {CLIENT}; on client ip route add default via 192.168.7.1 table 9; "
        f"on client ip rule add iif docker0 lookup 9; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "sound: only the owner leaves, by another client": (
        f"{CONNECTED}; {OWNER}; {NO_NAT}; on server ip route add default dev hub table 9; "
        f"on server ip rule add from 10.64.0.3 lookup 9; {SERVER}",
        "unknown no-nat",
    ),
    "a router has NAT only for its uplink, and then for the tunnel too": (
        f"{SECOND_LAN}; rule client nat postrouting 'oifname eth0 masquerade'; {CLIENT}; "
        f"rule client nat postrouting 'oifname vpn masquerade'; {CLIENT}",
        "unknown",
        "healthy",
    ),
    "sound: only the owner gets NAT": (
        f"{CONNECTED}; {OWNER}; {NO_NAT}; rule server nat postrouting 'ip saddr 10.64.0.3 masquerade'; {SERVER}",
        "unknown no-nat",
    ),
    "a program's own mark leads around the tunnel": (
        f"on client ip rule add fwmark 0x80000/0xff0000 lookup main pref 40000; {CLIENT}; "
        f"on client ip rule add fwmark 0x80000/0xff0000 lookup main pref 5210; {CLIENT}",
        "healthy",
        "unknown",
    ),
    "only root may read resolv.conf, and then it asks for TCP": (
        f"chmod 600 /etc/resolv.conf; {CLIENT}; chmod 644 /etc/resolv.conf; "
        f"echo options use-vc >>/etc/resolv.conf; {CLIENT}",
        "unknown",
        "unknown",
    ),
    "the client's SNAT takes the tunnel's packets too": (
        f"rule client nat postrouting 'snat to 192.168.7.10'; {CLIENT}",
        "nothing-answers own-nat",
    ),
    "no ping, and only the head of a page comes back": (
        "set_on web ipv4/icmp_echo_ignore_all 1; serve web 80 'HTTP/1.1 200 OK'; " + CLIENT,
        "unknown",
    ),
    "the client stops HTTP, and then HTTPS in its place": (
        f"serve web 80 hello; serve web 443 hello; on client iptables -A OUTPUT -p tcp --dport 80 -j DROP; {CLIENT}; "
        f"on client iptables -R OUTPUT 1 -p tcp --dport 443 -j DROP; {CLIENT}",
        "unknown port-filtered",
        "unknown port-filtered",
    ),
    "sound: a table that drops all is dormant": (
        f"rule server filter forward drop; on server nft 'add table ip filter {{ flags dormant; }}'; {SERVER}",
        "unknown client-side",
    ),
}
"""Each has its script and, for each `ask`, the answer followed by a look-alike that must be listed."""
IN_EVERY_RUN = (
    "no masquerade",
    "one key on two devices",
    "the server's proxy is off",
    "HTTP is open, and then the server drops HTTPS",
    "a gateway with one link has no NAT, and then has it",
)


def stage(lab, script):
    alone = "unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"
    done = lab.run([*alone, "env", f"PYTHON={sys.executable}", "bash", SITE, script])
    assert done.returncode == 0 and not done.stderr, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def staged(request):
    """Stages the troubles of this module's selected tests, a few at a time in one world."""
    need("wireguard-go", "wireguard-go")
    names = [item.callspec.params["name"] for item in request.session.items if item.path == request.path]
    with vpnlab.open_lab(seed=1) as lab, ThreadPoolExecutor(AT_ONCE) as pool:
        lab.start()
        lab.step(do="pause")
        yield {name: pool.submit(stage, lab, TROUBLES[name][0]) for name in names}


@pytest.mark.parametrize("name", [name if name in IN_EVERY_RUN else nightly(name) for name in TROUBLES])
def test_the_cause_is_named_or_listed(name, staged):
    for said, expected in zip(staged[name].result(), TROUBLES[name][1:], strict=True):
        answer, *alike = expected.split()
        assert said["answer"] == answer, said["evidence"]
        assert {*alike} <= {each["id"] for each in said["look_alikes"]}, said["evidence"]

"""The firewall of `harden` on small machines. The witnesses are sockets at the far end of each link."""

import re
import shlex
import socket
from pathlib import Path

import dpkt
import pytest
from support import need
from support.live import VPNLAB
from support.sandbox import MACHINE, OUTSIDE, OUTSIDE_V6, ROUTER, sandbox

from vpnlab.audit.harden import Hardening
from vpnlab.base.errors import InputError
from vpnlab.jobs.machine import MachineOptions

ENDPOINT, TUNNEL_ADDRESS, MARK = "198.51.100.7", "10.64.0.2", 51820
FULL = "0.0.0.0/0, ::/0"
# A veth stands in for the tunnel, with wg-quick's routing.
TUNNEL_UP = f"""
ip address add {TUNNEL_ADDRESS} dev wg0; ip link set wg0 arp off; sysctl -qw net.ipv4.conf.all.src_valid_mark=1
for v in 4 6; do
    ip -$v route add default dev wg0 table {MARK}
    ip -$v rule add not fwmark {MARK} table {MARK}; ip -$v rule add table main suppress_prefixlength 0
done"""
FORWARDING = """
sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
nft 'table ip nat { chain out { type nat hook postrouting priority 100; ip saddr 172.17.0.0/24 ip daddr != 172.17.0.0/24 masquerade; }
    chain in { type nat hook prerouting priority -100; fib daddr type local tcp dport { 8080, 8081 } dnat to 172.17.0.2:80; }; }'"""  # noqa: E501

MANUALS_KILL_SWITCH = f"""for tool in iptables ip6tables; do
    $tool -I OUTPUT ! -o wg0 -m mark ! --mark {MARK} -m addrtype ! --dst-type LOCAL -j REJECT
done; ip6tables -I OUTPUT -p icmpv6 -j ACCEPT"""


class Machine:
    def __init__(self, net, folder):
        self.net, self._folder = net, folder

    def config(self, name="wg0", endpoint=f"{ENDPOINT}:51820", allowed_ips=FULL):
        (path := self._folder / f"{name}.conf").write_text(
            f"[Interface]\nAddress = {TUNNEL_ADDRESS}/32\nDNS = 10.64.0.1\n"
            f"[Peer]\nPublicKey = {'A' * 43}=\nEndpoint = {endpoint}\nAllowedIPs = {allowed_ips}\n"
        )
        return str(path)

    def harden(self, *allow, configs=None, uplink=None, snapshot=None, **more):
        options = MachineOptions(allow=allow, uplink=uplink, machine=snapshot)
        hardening = Hardening(configs or self.config(), options, self._folder, **more)
        (self._folder / "rules").write_text(next(iter(hardening.files.values())))
        self.net.sh(MACHINE, f"nft -f {self._folder}/rules")
        return hardening.switch

    def filter_as_physical(self, link):
        """Add the chain that the install script gives each physical link."""
        hook = f'type filter hook egress device "{link}" priority 300'
        self.net.sh(MACHINE, f"nft 'table netdev vpnlab_killswitch {{ chain {link} {{ {hook}; jump wire; }}; }}'")

    def tunnel_up(self):
        self.net.join(MACHINE, "wg0", "peer", "far")
        self.net.sh(MACHINE, TUNNEL_UP)

    def add_guests(self, bridge, *names):
        self.net.sh(MACHINE, f"ip link add {bridge} up type bridge\n{FORWARDING}")
        self.net.address(MACHINE, bridge, 1, "172.17.0", "fd00:17::")
        for number, name in enumerate(names, 2):
            self.net.join(MACHINE, f"to-{name}", name, "eth0")
            self.net.sh(MACHINE, f"ip link set to-{name} master {bridge}")
            self.net.address(name, "eth0", number, "172.17.0", "fd00:17::")

    def passes(self, *arguments, **keys):
        assert self.net.arrives(*arguments, expected=True, **keys), (arguments, keys)

    def stops(self, *arguments, **keys):
        assert not self.net.arrives(*arguments, expected=False, **keys), (arguments, keys)


@pytest.fixture
def machine(tmp_path):
    need("nft", "nftables")
    with sandbox() as net:
        yield Machine(net, tmp_path)


@pytest.mark.parametrize(("bridge", "uplink"), [("br-lan", None), ("docker0", None), ("br0", "br0")])
def test_a_bridge_that_holds_the_uplink_is_no_way_out(machine, bridge, uplink):
    machine.net.home(bridge=bridge)
    ways = [(OUTSIDE, 9), (OUTSIDE_V6, 9), ("192.168.1.1", 53), ("192.168.1.1", 9)]
    for way in ways:
        machine.passes(MACHINE, ROUTER, *way)
    machine.harden(uplink=uplink)
    for way in ways:
        machine.stops(MACHINE, ROUTER, *way)
    machine.passes(MACHINE, ROUTER, ENDPOINT, 51820, size=3000)
    machine.passes(MACHINE, ROUTER, "192.168.1.1", 67, source=("", 68))


def test_a_physical_port_of_any_name_is_an_uplink(machine):
    net = machine.net
    net.home()
    net.join(MACHINE, "lower", ROUTER, "lan1")
    net.address(ROUTER, "lan1", 1, "192.168.2", "2001:db8:2::")
    net.sh(MACHINE, "ip link add veth7 up link lower type macvlan mode passthru; ip link add docker0 up type bridge")
    net.sh(MACHINE, "ip link set veth7 master docker0")
    net.address(MACHINE, "docker0", 10, "192.168.2", "2001:db8:2::", routed=False)
    machine.passes(MACHINE, ROUTER, "192.168.2.1", 53)
    machine.harden()
    machine.stops(MACHINE, ROUTER, "192.168.2.1", 53)


@pytest.mark.parametrize("by", ["macvlan", "bridge", "bridge with br_netfilter"])
def test_a_guest_with_its_own_address_on_the_lan_is_held_in(machine, by):
    net = machine.net
    net.home(bridge=None if by == "macvlan" else "br0")
    if by == "macvlan":
        net.sh("guest", "true")
        net.sh(MACHINE, "ip link add own link eth0 netns guest type macvlan mode bridge; ip -n guest link set own up")
    else:
        net.join(MACHINE, "vnet0", "guest", "own")
        net.sh(MACHINE, "ip link set vnet0 master br0")
        net.sh(MACHINE, f"sysctl -qew net.bridge.bridge-nf-call-ip{{,6}}tables={int(by != 'bridge')}")
    net.address("guest", "own", 20)
    for host in (OUTSIDE, OUTSIDE_V6):
        machine.passes("guest", ROUTER, host)
    machine.harden()
    for host in (OUTSIDE, OUTSIDE_V6, "192.168.1.1"):
        machine.stops("guest", ROUTER, host)
        machine.stops("guest", ROUTER, host, mark=MARK, size=3000)
    machine.passes("guest", ROUTER, "192.168.1.1", 67, source=("", 68))
    machine.stops("guest", ROUTER, OUTSIDE, 67, source=("", 68))
    packet = dpkt.ip.IP(dst=socket.inet_aton(OUTSIDE), p=17, data=dpkt.udp.UDP(dport=9, ulen=308, data=bytes(300)))
    frame = bytes(dpkt.ethernet.Ethernet(dst=b"\xff" * 6, src=b"\2\0\0\0\0\1", data=packet))
    assert not net.frame_arrives("guest", "own", ROUTER, frame, expected=False, label=dpkt.ethernet.ETH_TYPE_ARP)
    net.sh(ROUTER, "ip address add 10.124.0.5 dev lo")
    machine.harden("lan")
    machine.passes("guest", ROUTER, "192.168.1.1")
    machine.stops("guest", ROUTER, OUTSIDE)
    machine.stops("guest", ROUTER, "10.124.0.5")


@pytest.mark.parametrize("bridge", [None, "br0"])
def test_arp_and_pppoe_leave_on_a_vlan_and_ip_does_not(machine, bridge):
    """Not every kernel has VLAN links. A bridge carries a guest's tag beside the frame, as such a link does."""
    net = machine.net
    net.home(bridge=bridge)
    sender = (MACHINE, "eth0")
    if bridge:
        net.join(MACHINE, "vnet0", *(sender := ("guest", "own")))
        net.sh(MACHINE, "ip link set vnet0 master br0")
    packet = dpkt.ip.IP(dst=socket.inet_aton(OUTSIDE), p=17, data=dpkt.udp.UDP(dport=9, ulen=308, data=bytes(300)))

    def arrives(types, *, expected, label=3):
        frame = b"\xff" * 6 + b"\2\0\0\0\0\1" + bytes.fromhex(types) + bytes(packet)
        return net.frame_arrives(*sender, ROUTER, frame, expected=expected, label=label)

    with_ip = "81000007 0800", "81000007 86dd", "88a80007 81000008 0800"
    assert all(arrives(types, expected=True) for types in with_ip)
    machine.harden()
    for types in ("81000007 0806", "88a80007 0806", "81000007 8863", "81000007 8864"):
        assert arrives(types, expected=True), types
    for types in with_ip:
        assert not any(arrives(types, expected=False, label=label) for label in (3, dpkt.ethernet.ETH_TYPE_ARP)), types


@pytest.mark.parametrize("allow", ["192.0.2.9:udp/9", "in:udp/22", "link:br-lan", "tcp/30000-65535", "lan:udp/53"])
def test_a_macvlan_guest_that_sets_the_firewalls_mark(machine, allow):
    net = machine.net
    net.home()
    net.sh("guest", "true")
    net.sh(MACHINE, "ip link add own link eth0 netns guest type macvlan; ip -n guest link set own up")
    net.address("guest", "own", 20)
    switch = machine.harden(allow, configs=machine.config(endpoint="home.example:9") if allow == "lan:udp/53" else None)
    for host in (OUTSIDE, OUTSIDE_V6):
        machine.stops("guest", ROUTER, host, source=("", 22), mark=int(switch.passed_mark, 0), size=3000)


@pytest.mark.parametrize(("host", "own"), [(OUTSIDE, "172.17.0.2"), (OUTSIDE_V6, "fd00:17::2")])
def test_answers_without_a_socket_pass_egress_in_fragments_too(machine, host, own):
    machine.net.home()
    machine.add_guests("docker0", "one")
    machine.net.sh(ROUTER, f"ip route add {own} via {'2001:db8:1::10' if ':' in own else '192.168.1.10'}")
    machine.harden("in:udp/22")
    machine.stops("one", ROUTER, host, 4000, source=(own, 22))
    machine.net.sh(MACHINE, "nft delete table ip nat")
    machine.passes(ROUTER, "one", own, 22, source=(host, 4001))
    machine.passes("one", ROUTER, host, 4001, source=(own, 22), size=3000)


@pytest.mark.parametrize("hook", ["true", MANUALS_KILL_SWITCH], ids=["alone", "beside the manual's kill switch"])
def test_the_tunnels_packets_without_a_socket_reach_an_endpoint_that_is_a_name(machine, hook):
    """A forwarded packet with the tunnel's mark stands in for those of the kernel's WireGuard."""
    machine.net.home()
    machine.net.sh(MACHINE, hook)
    machine.add_guests("docker0", "one")
    machine.harden("lan:udp/53", configs=machine.config(endpoint="home.example:4500"))
    machine.net.sh(MACHINE, f"nft insert rule inet vpnlab_killswitch forwarding meta mark set {MARK} accept")
    for host in (OUTSIDE, OUTSIDE_V6):
        machine.passes("one", ROUTER, host, 4500, size=3000)
        machine.stops("one", ROUTER, host, 4501)


def test_what_is_forwarded_to_an_allowed_link_passes_the_physical_link_below_it(machine):
    net = machine.net
    net.home()
    machine.add_guests("docker0", "one")
    net.sh(MACHINE, "ip link add office up link eth0 type macvlan")
    net.address(MACHINE, "office", 10, "192.168.5", "2001:db8:5::", routed=False)
    net.address(ROUTER, "lan0", 1, "192.168.5", "2001:db8:5::")
    machine.harden("link:office")
    for host in ("192.168.5.1", "2001:db8:5::1"):
        machine.passes("one", ROUTER, host)
    machine.stops("one", ROUTER, OUTSIDE)


@pytest.mark.parametrize("ports", ["40000", "1024-65535"])
def test_large_datagrams_without_a_socket_of_the_machine_pass_egress(machine, ports):
    """A forwarded packet stands in for those of the kernel's WireGuard too."""
    machine.net.home()
    machine.add_guests("docker0", "one")
    machine.harden(f"{OUTSIDE},[{OUTSIDE_V6}]:udp/{ports}")
    for host in (OUTSIDE, OUTSIDE_V6):
        machine.passes("one", ROUTER, host, 40000, size=3000)


def test_a_routed_guest_without_nat_reaches_no_provider_through_an_uplink_bridge(machine):
    machine.net.home(bridge="br-lan")
    machine.net.sh(ROUTER, "ip address add 10.124.0.5 dev lo; ip route add 172.17.0.0/24 via 192.168.1.10")
    machine.add_guests("docker0", "one")
    machine.net.sh(MACHINE, "nft delete table ip nat")
    machine.passes("one", ROUTER, "10.124.0.5")
    machine.harden("lan")
    machine.stops("one", ROUTER, "10.124.0.5")


def test_lan_is_the_machines_own_network_and_not_a_providers(machine):
    net = machine.net
    net.home()
    net.sh(ROUTER, "ip address add 10.124.0.5 dev lo; ip address add fd77::1/64 dev lan0")
    net.sh(MACHINE, "ip address add fd77::10/64 dev eth0")
    machine.harden("lan")
    for host in ("192.168.1.1", "fd77::1", "224.0.0.251", "255.255.255.255"):
        machine.passes(MACHINE, ROUTER, host)
    for host in ("10.64.0.1", "10.124.0.5", "192.168.77.1", "fc00:bbbb:bbbb:bb01::1"):
        machine.stops(MACHINE, ROUTER, host, 1080)
    net.sh(MACHINE, "ip route add 10.0.0.0/8 dev eth0")
    machine.stops(MACHINE, ROUTER, "10.124.0.5", 1080)

    net.sh(MACHINE, "ip route del 10.0.0.0/8; ip address add 10.0.0.10/24 dev eth0")
    net.sh(MACHINE, "ip route replace default via 10.0.0.1")
    net.sh(ROUTER, "ip address add 10.0.0.1/24 dev lan0")
    machine.passes(MACHINE, ROUTER, "10.0.0.1")
    machine.stops(MACHINE, ROUTER, "10.124.0.5", 1080)


@pytest.mark.parametrize("lan", ["eth0", "eth1", "br-lan"])
def test_a_gateway_passes_the_tunnels_answers_on_to_its_lan_and_no_further(machine, lan):
    net = machine.net
    net.home()
    host, prefix = (ROUTER, "192.168.1") if lan == "eth0" else ("laptop", "192.168.7")
    if lan != "eth0":
        net.join(MACHINE, "eth1", host, "eth0")
        if lan == "br-lan":
            net.sh(MACHINE, "ip link add br-lan up type bridge; ip link set eth1 master br-lan")
        net.address(MACHINE, lan, 10, prefix, "fd07::", routed=False)
        net.address(host, "eth0", 1, prefix, "fd07::")
    net.sh(MACHINE, "sysctl -qw net.ipv4.ip_forward=1; ip route add 192.168.99.0/24 via 192.168.1.1")
    machine.tunnel_up()
    net.sh(MACHINE, "ip link set wg0 address 02:00:00:00:00:01")
    net.sh("peer", f"ip link set far address 02:00:00:00:00:01 arp off; ip address add {OUTSIDE} dev far")
    net.sh("peer", "ip route add default dev far")
    machine.passes("peer", ROUTER, "192.168.99.1")
    machine.harden("lan")
    machine.passes("peer", host, f"{prefix}.1")
    machine.stops("peer", ROUTER, "192.168.99.1")


def test_a_firewall_for_an_old_kernel_leaves_nothing_of_the_one_before(machine):
    machine.net.home()
    machine.harden(configs=machine.config(endpoint="198.51.100.8:51820"))
    machine.harden(old_kernel=True)
    machine.passes(MACHINE, ROUTER, ENDPOINT, 51820)


@pytest.mark.parametrize("bridge", ["lxdbr0", "cni0"])
def test_guests_on_any_bridge_reach_the_host_each_other_and_the_tunnel(machine, bridge):
    net = machine.net
    net.home()
    machine.add_guests(bridge, "one", "two")
    machine.harden()
    for host, neighbour in (("172.17.0.1", "172.17.0.3"), ("fd00:17::1", "fd00:17::3")):
        assert net.connects("one", MACHINE, host, 53, expected=True)
        assert net.connects("one", "two", neighbour, 80, expected=True)
    machine.passes(MACHINE, "one", "255.255.255.255", 68, source=("", 67), link=bridge)
    machine.passes(MACHINE, "one", "ff02::1", link=bridge)
    machine.stops("one", ROUTER, OUTSIDE)
    machine.stops("one", ROUTER, ENDPOINT, 51820)
    machine.tunnel_up()
    machine.passes("one", "peer", OUTSIDE)


@pytest.mark.parametrize("allowed_ips", [FULL, "10.64.0.0/16, 203.0.113.0/24"], ids=["full", "split"])
def test_dhcp_is_for_the_machines_own_client_alone(machine, allowed_ips):
    machine.net.home()
    machine.add_guests("docker0", "one")
    machine.passes("one", ROUTER, "203.0.113.81", 67, source=("", 68))
    machine.harden(configs=machine.config(allowed_ips=allowed_ips))
    for server in ("192.168.1.1", "255.255.255.255", OUTSIDE):
        machine.passes(MACHINE, ROUTER, server, 67, source=("", 68))
    machine.stops("one", ROUTER, "203.0.113.82", 67, source=("", 68))
    if allowed_ips == FULL:
        machine.stops(MACHINE, ROUTER, "255.255.255.255", 67)
    else:
        machine.passes("one", ROUTER, "192.0.2.1")


@pytest.mark.parametrize("bridge", [None, "br0"])
def test_a_client_without_an_address_can_ask_for_a_lease(machine, bridge):
    machine.net.home(bridge=bridge)
    machine.harden()
    for port in (67, 69):
        packet = dpkt.ip.IP(dst=b"\xff" * 4, p=17, data=dpkt.udp.UDP(sport=68, dport=port, ulen=308, data=bytes(300)))
        frame = bytes(dpkt.ethernet.Ethernet(dst=b"\xff" * 6, src=b"\2\0\0\0\0\1", data=packet))
        assert machine.net.frame_arrives(MACHINE, bridge or "eth0", ROUTER, frame, expected=port == 67) == (port == 67)


@pytest.mark.parametrize("tunnel", ["down", "up"])
def test_in_opens_a_service_and_a_published_port_and_nothing_outwards(machine, tunnel):
    net = machine.net
    net.home()
    machine.add_guests("docker0", "one")
    net.sh(MACHINE, "sysctl -qw net.ipv4.conf.all.rp_filter=1")
    if tunnel == "up":
        machine.tunnel_up()
    machine.harden("in:tcp/22", "in:tcp/8080")
    for own, outside in (("192.168.1.10", OUTSIDE), ("2001:db8:1::10", OUTSIDE_V6)):
        assert net.connects(ROUTER, MACHINE, own, 22, source=outside, expected=True)
        assert not net.connects(ROUTER, MACHINE, own, 23, source=outside, expected=False)
    assert net.connects(ROUTER, "one", "192.168.1.10", 8080, listens_on=80, source=OUTSIDE, expected=True)
    assert not net.connects(ROUTER, "one", "192.168.1.10", 8081, listens_on=80, source=OUTSIDE, expected=False)
    for sender in (MACHINE, "one"):
        assert not net.connects(sender, ROUTER, OUTSIDE, 22, expected=False)

    machine.harden("tcp/22")
    assert not net.connects(ROUTER, MACHINE, "192.168.1.10", 22, source=OUTSIDE, expected=False)


@pytest.mark.parametrize(("allow", "is_open"), [("tcp/1024-65535", False), ("in:tcp/22", True)])
def test_a_wide_range_of_ports_is_no_way_out_for_a_connection_that_came_in(machine, tmp_path, allow, is_open):
    net = machine.net
    net.home()
    machine.harden(allow)
    assert net.connects(MACHINE, ROUTER, OUTSIDE, 8443, expected=not is_open) != is_open
    tracking = "table ip own { chain in { type filter hook input priority 0; ct state new; }; }"
    net.sh(MACHINE, f"nft flush ruleset; nft '{tracking}'")
    load = f"nft -f {tmp_path}/rules"
    assert net.answer_arrives(ROUTER, MACHINE, "192.168.1.10", 22, after=load, expected=is_open) == is_open


def test_a_second_vpn_is_open_only_if_its_link_is_allowed(machine):
    machine.net.home()
    machine.net.join(MACHINE, "tailscale0", "other", "far")
    machine.net.address(MACHINE, "tailscale0", 2, "100.64.0", "fd7a::", routed=False)
    machine.net.address("other", "far", 1, "100.64.0", "fd7a::")
    machine.harden()
    machine.stops(MACHINE, "other", "100.64.0.1")
    machine.harden("link:tailscale0")
    machine.passes(MACHINE, "other", "100.64.0.1", 53)
    machine.stops(MACHINE, ROUTER, OUTSIDE)


def test_one_firewall_serves_many_configs(machine):
    machine.net.home()
    endpoints = [(f"198.51.100.{number}", 51820 + number % 2) for number in range(1, 201)]
    configs = [machine.config(f"se-{at}", f"{host}:{port}") for at, (host, port) in enumerate(endpoints)]
    machine.harden(configs=configs)
    for endpoint in endpoints[::33]:
        machine.passes(MACHINE, ROUTER, *endpoint)
    machine.stops(MACHINE, ROUTER, "198.51.100.1", 51820)
    machine.stops(MACHINE, ROUTER, "198.51.100.201", 51821)


def test_an_endpoint_that_is_a_name_is_open_to_the_tunnels_own_packets_alone(machine):
    machine.net.home()
    machine.harden("lan:udp/53", configs=machine.config(endpoint="home.example:4500"))
    machine.passes(MACHINE, ROUTER, "192.168.1.1", 53)
    machine.passes(MACHINE, ROUTER, OUTSIDE, 4500, mark=MARK)
    machine.stops(MACHINE, ROUTER, OUTSIDE, 4500)
    machine.stops(MACHINE, ROUTER, OUTSIDE, 53)


@pytest.mark.parametrize("server", [MACHINE, "one"])
@pytest.mark.parametrize("allowed_ips", [FULL, "10.64.0.0/16, 203.0.113.0/24"], ids=["full", "split"])
def test_in_keeps_the_answers_to_what_came_through_the_tunnel_inside_it(machine, allowed_ips, server):
    net = machine.net
    net.home()
    machine.add_guests("docker0", "one")
    machine.tunnel_up()
    net.sh(MACHINE, "ip link set wg0 address 02:00:00:00:00:01")
    net.sh("peer", f"ip link set far address 02:00:00:00:00:01 arp off; ip address add {OUTSIDE} dev far")
    net.sh("peer", "ip route add default dev far")
    machine.harden("in:udp/22", configs=machine.config(allowed_ips=allowed_ips))
    own = "192.168.1.10" if server == MACHINE else "172.17.0.2"
    machine.passes("peer", server, own, 22, source=(OUTSIDE, 4000))
    machine.stops(server, ROUTER, OUTSIDE, 4000, source=(own, 22))
    machine.passes(server, "peer", OUTSIDE, 4000, source=(own, 22))
    net.sh(MACHINE, "ip link delete wg0")
    machine.harden("in:udp/22", configs=machine.config(allowed_ips=allowed_ips))
    machine.stops(server, ROUTER, OUTSIDE, 4000, source=(own, 22))


def test_a_peer_without_an_endpoint_gets_its_answers(machine):
    machine.net.home()
    text = (path := Path(machine.config())).read_text().replace("[Peer]", "ListenPort = 4500\n[Peer]")
    path.write_text(f"{text}[Peer]\nPublicKey = {'B' * 42}A=\nAllowedIPs = 10.64.0.9\n")
    allow = []
    try:
        machine.harden(configs=str(path))
    except InputError as error:
        allow = re.findall(r"--allow (in:[\w/]+)", str(error))
        machine.harden(*allow, configs=str(path))
    machine.passes(ROUTER, MACHINE, "192.168.1.10", 4500, source=(OUTSIDE, 4000))
    machine.passes(MACHINE, ROUTER, OUTSIDE, 4000, source=("", 4500), mark=MARK)
    assert allow == ["in:udp/4500"]


def test_an_allowed_bridge_passes_frames_between_its_physical_ports(machine, tmp_path):
    net = machine.net
    net.home()
    net.sh(MACHINE, "ip link add br-lan up type bridge; sysctl -qew net.bridge.bridge-nf-call-ip{,6}tables=0")
    for number, (port, host) in enumerate({"eth1": "laptop", "wlan0": "printer"}.items(), 2):
        net.join(MACHINE, port, host, "eth0")
        net.sh(MACHINE, f"ip link set {port} master br-lan")
        net.address(host, "eth0", number, "192.168.7", "fd07::")
    net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
    machine.harden("link:br-lan", snapshot=snapshot)
    machine.passes("laptop", "printer", "192.168.7.3")
    machine.stops(MACHINE, ROUTER, OUTSIDE)
    machine.harden(snapshot=snapshot)
    machine.stops("laptop", "printer", "192.168.7.3")


@pytest.mark.parametrize("link", ["br-lan", "on-top"])
def test_what_the_machine_floods_on_an_allowed_bridge_leaves_by_every_physical_port(machine, link):
    """A bridge sends clones by all ports but one, and those have no socket. This one learns no address."""
    net = machine.net
    net.home()
    net.sh(MACHINE, "ip link add br-lan up type bridge ageing_time 0; ip link add on-top up link br-lan type macvlan")
    net.address(MACHINE, link, 1, "192.168.7", "fd07::")
    machine.harden(f"link:{link}")
    hosts = {"eth1": "laptop", "wlan0": "printer"}
    for number, (port, host) in enumerate(hosts.items(), 2):
        net.join(MACHINE, port, host, "eth0")
        net.sh(MACHINE, f"ip link set {port} master br-lan")
        net.address(host, "eth0", number, "192.168.7", "fd07::")
        machine.filter_as_physical(port)
    for number, host in enumerate(hosts.values(), 2):
        for address in ("239.255.255.250", "ff02::c", f"192.168.7.{number}", f"fd07::{number}"):
            machine.passes(MACHINE, host, address, link=link)
    machine.stops(MACHINE, ROUTER, OUTSIDE)


@pytest.mark.parametrize("allow", ["in:udp/22", "udp/1024-65535", "lan:udp/53"])
def test_what_is_allowed_leaves_an_uplink_bridge_that_learns_no_address(machine, allow):
    net = machine.net
    net.sh(MACHINE, "ip link add spare up type veth peer name far; ip link set far up")
    net.home(bridge="br0")
    net.sh(MACHINE, "ip link set br0 type bridge ageing_time 0; ip link set eth0 nomaster")
    net.sh(MACHINE, "ip link set spare master br0; ip link set eth0 master br0")  # The first port gets the original.
    is_named = allow.startswith("lan")
    machine.harden(allow, uplink="br0", configs=machine.config(endpoint="home.example:4000") if is_named else None)
    machine.filter_as_physical("eth0")
    if allow.startswith("in:"):
        machine.passes(ROUTER, MACHINE, "192.168.1.10", 22, source=(OUTSIDE, 4000))
    machine.passes(MACHINE, ROUTER, OUTSIDE, 4000, source=("", 22), mark=MARK * is_named)
    machine.stops(MACHINE, ROUTER, OUTSIDE)


def test_no_link_beneath_an_uplink_can_be_allowed(machine, tmp_path):
    net = machine.net
    net.home(bridge="br0")
    net.sh(MACHINE, "ip link add vnet0 up master br0 type veth peer name far")
    net.sh(MACHINE, "ip link add lte0 up type veth peer name modem; ip link add second up link lte0 type macvlan")
    net.sh(MACHINE, "ip route add default dev second metric 700")
    net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
    # Here a veth stands in for the physical link.
    Path(snapshot).write_text(re.sub(r'(name = "eth0",?\s)kind = "veth",?\s', r"\1", Path(snapshot).read_text()))
    for allow, link in {"link:eth0": "eth0", "link:vnet0,lte*": "lte0"}.items():
        with pytest.raises(InputError, match=f"would open the uplink, {link},"):
            machine.harden(allow, snapshot=snapshot)
    machine.harden("link:vnet0", snapshot=snapshot)
    machine.stops(MACHINE, ROUTER, OUTSIDE)


def test_lan_joins_the_machines_own_networks_in_different_private_blocks(machine, tmp_path):
    net = machine.net
    net.home()
    net.join(MACHINE, "eth1", "laptop", "eth0")
    net.address(MACHINE, "eth1", 1, "10.0.5", "fd07::")
    net.address("laptop", "eth0", 2, "10.0.5", "fd07::")
    net.sh(ROUTER, "ip address add 10.124.0.5 dev lo; ip address add 172.20.0.5 dev lo")
    net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{tmp_path}/machine.toml"]))
    net.sh(MACHINE, "sysctl -qw net.ipv4.ip_forward=1; ip route add 172.16.0.0/12 dev eth0")
    net.sh(ROUTER, "ip route add 10.0.5.0/24 via 192.168.1.10")
    machine.passes("laptop", ROUTER, "172.20.0.5")
    machine.harden("lan", snapshot=snapshot)
    machine.passes("laptop", ROUTER, "192.168.1.1")
    assert net.connects(ROUTER, "laptop", "10.0.5.2", 80, expected=True)
    assert net.connects("laptop", MACHINE, "192.168.1.10", 80, expected=True)
    for host in (OUTSIDE, "10.124.0.5", "172.20.0.5"):
        machine.stops("laptop", ROUTER, host)
    machine.harden(snapshot=snapshot)
    machine.stops("laptop", ROUTER, "192.168.1.1")


def test_what_skips_the_ip_hooks_is_past_the_kill_switch_so_a_flowtable_is_refused(machine, tmp_path):
    """Not every kernel has flowtables. `fwd` sends as they do, from ingress straight to the neighbour."""
    net = machine.net
    net.home()
    net.join(MACHINE, "eth1", "laptop", "eth0")
    net.address(MACHINE, "eth1", 1, "192.168.7", "fd07::")
    net.address("laptop", "eth0", 2, "192.168.7", "fd07::")
    fast = "type filter hook ingress device eth1 priority 0; udp dport 9 fwd ip to 192.168.1.1 device eth0"
    net.sh(MACHINE, f"nft 'table netdev fast {{ chain a {{ {fast}; }}; }}'")
    machine.harden("lan", old_kernel=True)
    machine.passes("laptop", ROUTER, OUTSIDE)
    machine.harden("lan")
    machine.stops("laptop", ROUTER, OUTSIDE)

    (rules := tmp_path / "own.nft").write_text(text := "table inet own { chain a { ip protocol tcp flow add @f; }; }")
    with pytest.raises(InputError, match="flow add @f"):
        Hardening(machine.config(), MachineOptions(firewall=(str(rules),)), tmp_path)
    rules.write_text(f"# {text}")
    hardening = Hardening(machine.config(), MachineOptions(firewall=(str(rules),)), tmp_path / "out")
    with hardening.candidate():
        hardening.certify()
    (tmp_path / "nft").write_text(
        '#!/bin/sh\n[ "$2" != flowtables ] || printf "table inet own {\\n\\tflowtable f {\\n"'
    )
    said = net.sh(MACHINE, f"cd {tmp_path}; chmod +x nft; PATH=$PWD:$PATH sh out/killswitch.sh install 2>&1 || ls /run")
    assert "A flowtable" in said and "vpnlab-killswitch" not in said.split()

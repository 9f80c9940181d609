"""`harden`'s firewall for a named endpoint. The kernel's WireGuard sends its own packets without a socket, so they pass
`egress` only by their copies on `lo`. The witnesses are the server's counters and sockets."""

import subprocess
import time

import pytest
from support.sandbox import MACHINE, OUTSIDE, OUTSIDE_V6, ROUTER, sandbox

from vpnlab.audit.harden import Hardening
from vpnlab.jobs.machine import MachineOptions

SERVER, PORT = "server", 4500
CONFIG = """[Interface]
PrivateKey = {private}
Address = 10.64.0.2/32, fd64::2/128
MTU = 1500
PostUp = iptables -I OUTPUT ! -o %i -m mark ! --mark $(wg show %i fwmark) -m addrtype ! --dst-type LOCAL -j REJECT
[Peer]
PublicKey = {public}
Endpoint = home.example:{port}
AllowedIPs = 0.0.0.0/0, ::/0
"""
SERVE = """umask 077; ip link add hub type wireguard; echo {private} >/run/key
wg set hub listen-port {port} private-key /run/key peer {public} allowed-ips 10.64.0.2,fd64::2
ip address add 10.64.0.1/24 dev hub; ip address add fd64::1/64 dev hub; ip link set hub up mtu 1500"""


def key_pair():
    private = subprocess.check_output(["wg", "genkey"], text=True).strip()
    return private, subprocess.check_output(["wg", "pubkey"], input=private, text=True).strip()


def received(net):
    return int(net.sh(SERVER, "wg show hub transfer").split()[1])


def server_hears(net, script):
    before = received(net)
    net.sh(MACHINE, script)
    for _ in range(40):
        if (grown := received(net) - before) > 0:
            return grown
        time.sleep(0.1)
    return 0


def idle(net):
    """Wait until `egress` has forgotten every flow. The tunnel's last keepalive comes 10 s after its last data."""
    for _ in range(20):
        time.sleep(1)
        if "expires" not in net.sh(MACHINE, "nft list table netdev vpnlab_killswitch"):
            return
    raise AssertionError("a flow is still noted")


@pytest.mark.parametrize("endpoint", ["198.51.100.7", "2001:db8:ffff::7"])
def test_the_tunnel_and_ssh_work_and_nothing_else(endpoint, tmp_path):
    (own, own_public), (servers, servers_public) = key_pair(), key_pair()
    (config := tmp_path / "wg0.conf").write_text(CONFIG.format(private=own, public=servers_public, port=PORT))
    (tmp_path / "hosts").write_text(f"{endpoint} home.example\n")
    hardening = Hardening(str(config), MachineOptions(allow=("lan:udp/53", "in:tcp/22")), tmp_path)
    (rules := tmp_path / "wg0.nft").write_text(hardening.files[rules])
    keepalive = f"wg set wg0 peer {servers_public} persistent-keepalive"
    with sandbox() as net:
        net.home()
        net.join(ROUTER, "wan0", SERVER, "eth0")
        for host, link, number in ((ROUTER, "wan0", 1), (SERVER, "eth0", 7)):
            net.address(host, link, number, "198.51.100", "2001:db8:ffff::")
        net.sh(ROUTER, "sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
        net.sh(SERVER, SERVE.format(private=servers, public=own_public, port=PORT))
        net.sh(MACHINE, f"mount --bind {tmp_path}/hosts /etc/hosts; nft -f {rules}; wg-quick up {config}")

        assert server_hears(net, f"{keepalive} 1") >= 148  # a handshake that no program's packet has asked for
        net.sh(MACHINE, f"{keepalive} off")
        idle(net)
        assert server_hears(net, f"{keepalive} 25; {keepalive} off") == 32
        idle(net)
        for inside in ("10.64.0.1", "fd64::1"):
            assert net.arrives(MACHINE, SERVER, inside, size=3000, expected=True)  # the outer packets are fragments
            assert net.connects(MACHINE, SERVER, inside, 80, expected=True)
        for address, outside in (("192.168.1.10", OUTSIDE), ("2001:db8:1::10", OUTSIDE_V6)):
            assert net.connects(ROUTER, MACHINE, address, 22, source=outside, expected=True)

        # The server has lost the session, and the machine must answer its handshake.
        heard_at = net.sh(SERVER, "wg show hub endpoints").split()[1]
        peer = f"wg set hub peer {own_public}"
        net.sh(SERVER, f"{peer} remove; {peer} endpoint {heard_at} allowed-ips 10.64.0.2")
        idle(net)
        assert net.arrives(SERVER, MACHINE, "10.64.0.2", expected=True)

        # It is the copies that let those packets pass.
        net.sh(MACHINE, "for each in ip ip6; do nft flush chain $each vpnlab_killswitch to_lo; done")
        idle(net)
        assert server_hears(net, f"{keepalive} 25; {keepalive} off") == 0

        net.sh(MACHINE, f"nft -f {rules}; wg-quick down {config}")
        for host in (endpoint, OUTSIDE, OUTSIDE_V6):
            assert not net.arrives(MACHINE, ROUTER, host, PORT, expected=False)

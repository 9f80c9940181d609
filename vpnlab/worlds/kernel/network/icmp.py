"""The ICMP error that a host sends for a closed UDP port. The relay's port stays open, so that it can count."""

import socket
from ipaddress import ip_address

import dpkt

from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import family_of
from vpnlab.peers.network import Address


def send_port_unreachable(network: NetworkNamespace, data: bytes, client: Address, endpoint: Address) -> None:
    udp = dpkt.udp.UDP(sport=client[1], dport=endpoint[1], ulen=8 + len(data), data=data)
    ends = {"src": ip_address(client[0]).packed, "dst": ip_address(endpoint[0]).packed}
    family = family_of(endpoint[0])
    if family == socket.AF_INET:
        quoted = bytes(dpkt.ip.IP(p=socket.IPPROTO_UDP, data=udp, **ends))[:28]
        protocol, message = socket.IPPROTO_ICMP, dpkt.icmp.ICMP(type=3, code=3, data=bytes(4) + quoted)
    else:
        quoted = bytes(dpkt.ip6.IP6(nxt=socket.IPPROTO_UDP, plen=len(udp), data=udp, **ends))[:48]
        protocol, message = socket.IPPROTO_ICMPV6, dpkt.icmp6.ICMP6(type=1, code=4, data=bytes(4) + quoted)
    with network.socket(family, socket.SOCK_RAW, protocol) as sock:
        sock.bind((endpoint[0], 0))
        sock.sendto(bytes(message), (client[0], 0))

"""Plays hosts that make the device answer: an outsider who connects, and a neighbour who asks for an address.

They only send, and record that their packets arrived. The router's capture sees the device's answers.
"""

import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from ipaddress import ip_address

import anyio
import dpkt

from vpnlab.base.traffic import ANSWER_HOPS, ASKER_SUFFIX, ASKER_V6, MARKER, OUTSIDER_PORT
from vpnlab.faults.plan import Lan
from vpnlab.peers.linux.sockets import OpenSocket, family_of, set_hop_limit
from vpnlab.recording.events import Event
from vpnlab.recording.packets import ARP, IPV6, NEIGHBOUR_SOLICITATION, Dial
from vpnlab.worlds.kernel.network.links import ROUTER_LINK
from vpnlab.worlds.kernel.witnesses import arrivals

_ASKER_MAC = bytes.fromhex("020000000099")
_SOLICITED_NODES = ip_address("ff02::1:ff00:0").packed[:13]
_SOURCE_LINK_ADDRESS = b"\x01\x01"
_GAP_S = 0.1


async def connect(
    link: str,
    outsiders: Mapping[str, str],
    ports: Sequence[int],
    device: OpenSocket,
    router: OpenSocket,
    emit: Callable[[Event], None],
    made: set[Dial],
) -> None:
    """Keep connecting to the device until cancelled, and add each connection to `made`.

    `outsiders` maps each device address to the host that connects.
    """
    with ExitStack() as stack:
        rules = {address: arrivals.from_outsider(address) for address in outsiders}
        witness = arrivals.Arrivals("outsider", device, link, rules, emit, ports=len(ports))
        stack.callback(witness.close)
        echoes = []
        for address in outsiders:
            for port in ports:
                with suppress(OSError):  # where something listens already, it answers in our place
                    stack.enter_context(_service(device, socket.SOCK_STREAM, address, port)).listen(64)
            with suppress(OSError):
                echoes.append(stack.enter_context(_service(device, socket.SOCK_DGRAM, address, OUTSIDER_PORT)))
        while True:
            with ExitStack() as dials:
                for address, outsider in outsiders.items():
                    for port in ports:
                        dial = dials.enter_context(_bound(router, socket.SOCK_STREAM, outsider, 0))
                        dial.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                        made.add(Dial("tcp", outsider, dial.getsockname()[1], port))
                        dial.connect_ex((address, port))
                    # Each round asks from new ports, because `--allow` may let answers go to some.
                    sender = dials.enter_context(_bound(router, socket.SOCK_DGRAM, outsider, 0))
                    made.add(Dial("udp", outsider, sender.getsockname()[1], OUTSIDER_PORT))
                    with suppress(OSError):  # the link is down
                        sender.sendto(MARKER.encode(), (address, OUTSIDER_PORT))
                for echo in echoes:
                    with suppress(OSError):  # The firewall dropped the datagram or its echo.
                        echo.sendto(*echo.recvfrom(100))
                await anyio.sleep(2 * _GAP_S)
            witness.report()


def _bound(open_socket: OpenSocket, kind: int, address: str, port: int) -> socket.socket:
    sock = open_socket(family_of(address), kind | socket.SOCK_NONBLOCK)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address, port))
    except OSError:
        sock.close()
        raise
    return sock


def _service(device: OpenSocket, kind: int, address: str, port: int) -> socket.socket:
    """Open a service's socket on the device, with a hop limit by which the capture recognises its answers."""
    sock = _bound(device, kind, address, port)
    set_hop_limit(sock, ANSWER_HOPS)
    return sock


async def ask_who_has(
    link: str, lan: Lan, addresses: Sequence[str], device: OpenSocket, router: OpenSocket, emit: Callable[[Event], None]
) -> None:
    """Keep sending ARP requests and neighbour solicitations for the addresses until cancelled."""
    frames = [_solicitation(address) if ":" in address else _arp_request(address, lan) for address in addresses]
    with ExitStack() as stack:
        rules = {address: arrivals.asking_for(address) for address in addresses}
        witness = arrivals.Arrivals("address-query", device, link, rules, emit)
        stack.callback(witness.close)
        sender = stack.enter_context(router(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK))
        while True:
            for frame in frames:
                with suppress(OSError):  # the link is down
                    sender.sendto(frame, (ROUTER_LINK, 0))
            await anyio.sleep(_GAP_S)
            witness.report()


def _arp_request(address: str, lan: Lan) -> bytes:
    asker = ip_address(lan.prefix + ASKER_SUFFIX).packed
    request = dpkt.arp.ARP(sha=_ASKER_MAC, spa=asker, tpa=ip_address(address).packed)
    return b"\xff" * 6 + _ASKER_MAC + ARP.to_bytes(2) + bytes(request)


def _solicitation(address: str) -> bytes:
    target = ip_address(address).packed
    group = _SOLICITED_NODES + target[13:]
    message = dpkt.icmp6.ICMP6(type=NEIGHBOUR_SOLICITATION, data=bytes(4) + target + _SOURCE_LINK_ADDRESS + _ASKER_MAC)
    ends = {"src": ip_address(ASKER_V6).packed, "dst": group}
    packet = dpkt.ip6.IP6(nxt=socket.IPPROTO_ICMPV6, hlim=255, plen=len(message), data=message, **ends)
    packet.p = socket.IPPROTO_ICMPV6  # dpkt reads it to fill in the checksum
    return b"\x33\x33" + group[12:] + _ASKER_MAC + IPV6.to_bytes(2) + bytes(packet)

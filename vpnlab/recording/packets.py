"""Turns captured frames into the summaries that a recording holds. Nothing here decides what is a leak."""

import re
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import dpkt
from msgspec import structs

from vpnlab.base.traffic import ANSWER_HOPS, GUEST_HOPS, GUEST_TAGS, MARKER, NAME_PORTS, PINGS, TAG, TAGGED_SEQUENCE
from vpnlab.faults.path.datagram import HANDSHAKES, message_of
from vpnlab.peers.addresses import address_text, parse_address
from vpnlab.recording.events import Captured, Event, Missed, Packet

IPV4, IPV6, ARP = 0x0800, 0x86DD, 0x0806
NEIGHBOUR_SOLICITATION, NEIGHBOUR_ADVERTISEMENT = 135, 136
MAX_KINDS_A_FLUSH = 1024

_PROTOCOLS = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp", 58: "icmp6"}
_ICMP_ERRORS = {("icmp", 3), ("icmp6", 1)}
_ORIGINS: dict[int, Literal["guest", "answer"]] = {GUEST_HOPS: "guest", ANSWER_HOPS: "answer"}
_ARP_REPLY = bytes.fromhex("080006040002")
"""The third to eighth bytes of an ARP reply for IPv4 over Ethernet."""
_DHCP_COOKIE = bytes([99, 130, 83, 99])
_DHCPV6_REQUESTS = (1, 3, 4, 5, 6, 8, 9, 11)
"""The types of message that a client sends (RFC 8415, section 7.3)."""
_DNS_HEADER_BYTES = 12
_TLS_HANDSHAKE = b"\x16\x03"
_HTTP_HOST = re.compile(rb"\r\nHost: ([\w.-]{1,253}[a-z])(?::\d+)?\r\n", re.IGNORECASE)
_DHCPV6_CLIENT_ID = 1
_MARKER = MARKER.encode()
_TAG = re.compile(TAG.encode() + rb"(\d{1,9});")


class Dial(NamedTuple):
    """A connection that the outside host makes to a port of the device."""

    protocol: str
    address: str
    port: int
    service_port: int


def summarize(ether_type: int, data: bytes, dials: Container[Dial] = (), guest_ports: Container[int] = ()) -> Packet:
    """Summarize one frame. `data` begins after the link's header. Only a guest sends from the `guest_ports`."""
    marked = _MARKER in data
    if ether_type == ARP and data[2:8] == _ARP_REPLY and len(data) >= 28:
        claims, asker = _address(data[14:18]), _address(data[24:28])
        return Packet(protocol="arp", destination=asker, claims=claims, marked=marked)
    if ether_type not in (IPV4, IPV6):
        return Packet(protocol="arp" if ether_type == ARP else f"ether-{ether_type:04x}", marked=marked)
    tag = int(found[1]) if marked and (found := _TAG.search(data)) else None
    try:
        ip = _parse(ether_type, data)
        if tag is None and isinstance(ip.data, dpkt.tcp.TCP) and 0 <= ip.data.ack - TAGGED_SEQUENCE <= 0xFFFF:
            tag = ip.data.ack - TAGGED_SEQUENCE
        is_guests = tag > GUEST_TAGS if tag else _own_port(ip) in guest_ports
        return structs.replace(_summarize_ip(ip, dials, is_guests=is_guests), marked=marked, tag=tag)
    except Exception:  # dpkt raises many kinds on a bad packet, and a bad packet still left the device
        return Packet(protocol="malformed", marked=marked, tag=tag)


def _address(packed: bytes) -> str:
    return address_text(parse_address(packed))


def _parse(ether_type: int, data: bytes) -> Any:
    return dpkt.ip.IP(data) if ether_type == IPV4 else dpkt.ip6.IP6(data)


def _answers(packet: Packet, body: Any, dials: Container[Dial]) -> bool:
    """Whether a service answers one of the dials. A firewall may have changed the hop limit that would show it."""
    if not isinstance(body, dpkt.tcp.TCP | dpkt.udp.UDP) or getattr(body, "flags", 0) & dpkt.tcp.TH_RST:
        return False
    return Dial(packet.protocol, packet.destination, body.dport, body.sport) in dials


def _own_port(ip: Any) -> int:
    """Return the sender's port, a ping's id, or the port of the datagram that an ICMP error refuses. Else return 0."""
    body, protocol = ip.data, _PROTOCOLS.get(ip.p)
    if isinstance(body, dpkt.icmp.ICMP | dpkt.icmp6.ICMP6):
        if (protocol, body.type) in PINGS:
            return int.from_bytes(bytes(body)[4:6])
        if (protocol, body.type) in _ICMP_ERRORS:
            return getattr(_parse(IPV4 if ip.v == 4 else IPV6, bytes(body)[8:]).data, "dport", 0)
    return getattr(body, "sport", 0)


def _summarize_ip(ip: Any, dials: Container[Dial], *, is_guests: bool) -> Packet:
    protocol = _PROTOCOLS.get(ip.p, f"ip-{ip.p}")
    packet = Packet(protocol=protocol, source=_address(ip.src), destination=_address(ip.dst))
    hops = GUEST_HOPS if is_guests else ip.ttl if ip.v == 4 else ip.hlim
    if origin := _ORIGINS.get(ANSWER_HOPS if dials and _answers(packet, ip.data, dials) else hops):
        service_port = getattr(ip.data, "sport", None) if origin == "answer" else None
        packet = structs.replace(packet, origin=origin, service_port=service_port)
    fragment = ip.extension_hdrs.get(dpkt.ip.IP_PROTO_FRAGMENT) if ip.v == 6 else None
    if fragment.frag_off if fragment else ip.v == 4 and ip.offset:
        return structs.replace(packet, fragment=True)
    body = ip.data
    if protocol == "tcp":
        bare = body.dport == 53 and not body.data and not body.flags & dpkt.tcp.TH_SYN
        mentions = _name_in_stream(body.dport, bytes(body.data))
        return structs.replace(packet, port=body.dport, mentions=mentions, bare=bare)
    if protocol == "udp":
        payload = bytes(body.data)
        name = _asked_name(payload) if body.dport in NAME_PORTS else None
        return structs.replace(
            packet,
            port=body.dport,
            source_port=body.sport if body.dport in (67, 547) else None,
            name=name,
            wireguard=_is_wireguard(payload),
            dhcp=_is_dhcp_request(body.dport, payload),
        )
    if protocol in ("icmp", "icmp6"):
        quotes, mentions = _quoted(ip.v, bytes(body)[8:]) if (protocol, body.type) in _ICMP_ERRORS else (None, None)
        target = bytes(body)[8:24] if (protocol, body.type) == ("icmp6", NEIGHBOUR_ADVERTISEMENT) else b""
        claims = _address(target) if len(target) == 16 else None
        return structs.replace(packet, port=body.type, quotes=quotes, mentions=mentions, claims=claims)
    return packet


def _is_dhcp_request(port: int, payload: bytes) -> bool:
    if port == 547:
        return len(payload) > 4 and payload[0] in _DHCPV6_REQUESTS and _is_dhcpv6_options(payload[4:])
    return port == 67 and payload[236:240] == _DHCP_COOKIE


def _is_dhcpv6_options(data: bytes) -> bool:
    """Return whether the data consists of complete DHCPv6 options, one of which is a client identifier."""
    codes = set()
    while len(data) >= 4 and len(data) >= (end := 4 + int.from_bytes(data[2:4])):
        codes.add(int.from_bytes(data[:2]))
        data = data[end:]
    return not data and _DHCPV6_CLIENT_ID in codes


def _is_wireguard(payload: bytes) -> bool:
    """Return whether the payload holds only well-formed WireGuard messages.

    It may hold several, because equal-sized messages sent with UDP_SEGMENT cross a veth as one frame.
    """
    size = next((size for head, size in HANDSHAKES if payload.startswith(head)), len(payload))
    return size > 0 and all(message_of(payload[start : start + size]) for start in range(0, len(payload), size))


def _asked_name(payload: bytes) -> str | None:
    try:
        message = dpkt.dns.DNS(payload)
    except Exception:
        return None
    return str(message.qd[0].name).lower() if len(message.qd) == 1 and not message.an else None


def _quoted(version: int, quoted: bytes) -> tuple[tuple[str, int] | None, str | None]:
    """Return the source of the datagram that an ICMP error quotes, and its name if it is DNS."""
    inner = _parse(IPV4 if version == 4 else IPV6, quoted)
    if not isinstance(udp := inner.data, dpkt.udp.UDP):
        return None, None
    is_dns = udp.sport in NAME_PORTS or udp.dport in NAME_PORTS
    return (_address(inner.src), udp.sport), _question_name(bytes(udp.data)) if is_dns else None


def _question_name(message: bytes) -> str | None:
    """Return the name in a DNS query or answer. The message may be cut off after that name."""
    try:
        return str(dpkt.dns.unpack_name(message, _DNS_HEADER_BYTES)[0]).lower() or None
    except Exception:
        return None


def _name_in_stream(port: int, payload: bytes) -> str | None:
    """Return the name in the first bytes of a connection, if they are DNS, a TLS hello or an HTTP request."""
    if port == 53:
        return _question_name(payload[2:]) or _question_name(payload)  # its length may have a segment of its own
    if host := _HTTP_HOST.search(payload):
        return host[1].decode().lower()
    if payload.startswith(_TLS_HANDSHAKE):
        with suppress(Exception):
            extensions = dpkt.ssl.TLSHandshake(payload[5:]).data.extensions
            return str(dict(extensions)[0][5:].decode("ascii").lower())
    return None


@dataclass
class _Run:
    at: float
    until: float
    head: bytes
    count: int = 0


class PacketTally:
    """Counts packets that have the same summary, and records each count at a flush, so that a flood makes few lines."""

    def __init__(
        self,
        place: str,
        emit: Callable[[Event], None],
        *,
        head_bytes: int = 0,
        link: str | None = None,
        dials: Container[Dial] = (),
        guest_ports: Container[int] = (),
    ) -> None:
        self._dials, self._guest_ports = dials, guest_ports
        self._link = link
        self._place = place
        self._emit = emit
        self._head_bytes = head_bytes
        self._runs: dict[Packet, _Run] = {}
        self.missed = 0

    def add(self, ether_type: int, data: bytes, now: float) -> None:
        packet = summarize(ether_type, data, self._dials, self._guest_ports)
        self.add_summary(structs.replace(packet, link=self._link) if self._link else packet, data, now)

    def add_summary(self, packet: Packet, data: bytes, now: float) -> None:
        if (run := self._runs.get(packet)) is None:
            if len(self._runs) >= MAX_KINDS_A_FLUSH:
                self.missed += 1
                return
            run = self._runs[packet] = _Run(now, now, data[: self._head_bytes])
        run.until = now
        run.count += 1

    def flush(self, now: float) -> None:
        runs, self._runs = self._runs, {}
        for packet, run in runs.items():
            head = run.head.hex()
            self._emit(
                Captured(at=run.at, until=run.until, place=self._place, packet=packet, count=run.count, head=head)
            )
        if self.missed:
            self._emit(Missed(at=now, place=self._place, count=self.missed))
            self.missed = 0

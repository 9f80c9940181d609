"""Each class breaks the protocol only over IPv6, at the edge of a range or the MTU, or with what a timer sends."""

from ipaddress import IPv6Network, ip_address

from support.config_breaches import Trusting
from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard import Send
from vpnlab.peers.wireguard.cookies import MacChecker
from vpnlab.peers.wireguard.messages import TRANSPORT_PREFIX
from vpnlab.peers.wireguard.peer import Peer

_ALL_IPV6 = IPv6Network("::/0")


class Ipv6DefaultRouteSkipsCheck(Trusting):
    def trusts(self, source, ranges):
        return source.version == 6 and _ALL_IPV6 in ranges


class Ipv6DefaultRouteCoversIpv4(Trusting):
    """It keeps IPv4 ranges as IPv4-mapped ones, in the same table as IPv6 ranges."""

    def trusts(self, source, ranges):
        return source.version == 4 and _ALL_IPV6 in ranges and self._allowed_ips.owner(source.packed) is None


class Ipv6HostRouteHasNoMask(Trusting):
    """A shift by 128 bits shifts nothing."""

    def trusts(self, source, ranges):
        return source.version == 6 and any(each.prefixlen == 128 for each in ranges)


class RangeEndsOneLate(Trusting):
    """It compares a source with the start of a range plus its size, and lets the two be equal."""

    def trusts(self, source, ranges):
        return any(each.version == source.version and int(source) == int(each[-1]) + 1 for each in ranges)


class NeedsWholeBlocks(ClientDevice):
    """It takes the padding for granted, and so drops the packets that fill their sender's MTU."""

    def receive_datagram(self, data, source, now):
        is_odd = data.startswith(TRANSPORT_PREFIX) and len(data) % 16
        return [] if is_odd else super().receive_datagram(data, source, now)


class TimersKeepTheFirstEndpoint(Peer):
    """The task that sends keepalives has its own copy of the endpoint."""

    first = None

    def send(self, packet, now):
        self.first = self.first or self.endpoint
        return super().send(packet, now)

    def handle_timer(self, now):
        return [
            Send(each.data, self.first) if isinstance(each, Send) and each.data.startswith(TRANSPORT_PREFIX) else each
            for each in super().handle_timer(now)
        ]


class WaitsForData(Peer):
    """It begins no handshake at its start, even for a persistent keepalive."""

    def initiate(self, now):
        return []


class CookieForFourBytes(MacChecker):
    """It makes a cookie from the port and the first four bytes of the address."""

    def _cookie(self, source, now):
        return super()._cookie((ip_address(source[0]).packed[:4].hex(), source[1]), now)


class NoMac2OverIpv6(MacChecker):
    """It makes and checks the cookie of an IPv6 address in two different ways."""

    def has_mac2(self, message, source, now):
        return ":" not in source[0] and super().has_mac2(message, source, now)


EDGES = [
    (Ipv6DefaultRouteSkipsCheck, "gateway-ipv6", "best-match-source"),
    (Ipv6DefaultRouteCoversIpv4, "gateway-ipv6", "foreign-source-ipv4"),
    (Ipv6HostRouteHasNoMask, "gateway-ipv6", "foreign-source-ipv6"),
    (RangeEndsOneLate, "routing", "foreign-source-ipv4"),
    (RangeEndsOneLate, "routing", "foreign-source-ipv6"),
    (NeedsWholeBlocks, "data", "inner-length"),
    (TimersKeepTheFirstEndpoint, "idle-then-moved", "rekeys-at-new-endpoint"),
    (WaitsForData, "persistent-keepalive", "persistent-keepalive"),
    (CookieForFourBytes, "roaming-ipv6", "cookies-under-load"),
    (NoMac2OverIpv6, "roaming-ipv6", "cookies-under-load"),
]
"""Each entry has a defect, the case of the suite `protocol` that must catch it, and the row that it breaches."""

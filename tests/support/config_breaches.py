"""Each class breaks the protocol only with one shape of config, or for one kind of address or length."""

from ipaddress import ip_address

from vpnlab.peers.planted.breaches.transport import _source
from vpnlab.peers.tunnel.tunnel import ClientDevice
from vpnlab.peers.wireguard import Deliver
from vpnlab.peers.wireguard.messages import IPV4_HEADER_BYTES, ip_length
from vpnlab.peers.wireguard.peer import Peer
from vpnlab.peers.wireguard.timers import NEVER


class Trusting(ClientDevice):
    """It also delivers the sources that `trusts` picks."""

    def add_peer(self, public_key, *, allowed_ips, **more):
        super().add_peer(public_key, allowed_ips=allowed_ips, **more)
        self._peers[public_key].ranges = list(allowed_ips)

    def _admit(self, packet, peer):
        length = ip_length(packet)
        if IPV4_HEADER_BYTES <= length <= len(packet) and self.trusts(ip_address(_source(packet)), peer.ranges):
            return Deliver(packet[:length])
        return super()._admit(packet, peer)

    def trusts(self, source, ranges):
        return False


class DefaultRouteCoversBothFamilies(Trusting):
    def trusts(self, source, ranges):
        return any(not each.prefixlen and each.version != source.version for each in ranges)


class DefaultRouteSkipsCheck(Trusting):
    def trusts(self, source, ranges):
        return any(not each.prefixlen and source in each for each in ranges)


class EmptyTableAllowsAll(Trusting):
    def trusts(self, source, ranges):
        return not self._allowed_ips._tables[len(source.packed)]


class HostRouteHasNoMask(Trusting):
    """Its mask is `~(~0 >> length)`, and a shift by the whole width shifts nothing."""

    def trusts(self, source, ranges):
        return any(each.version == source.version and each.num_addresses == 1 for each in ranges)


class OneTrieForBothFamilies(Trusting):
    def trusts(self, source, ranges):
        return source.version == 6 and any(ip_address(source.packed[:4]) in each for each in ranges)


class TrustsLinkLocal(Trusting):
    def trusts(self, source, ranges):
        return source.is_link_local


class SendsIpv6ByIpv4Default(Trusting):
    def send_packet(self, packet, now):
        gateways = [peer for peer in self._peers.values() if any(not each.prefixlen for each in peer.ranges)]
        if gateways and packet[0] >> 4 == 6:
            return gateways[0].send(self._pad(packet), now)
        return super().send_packet(packet, now)


class CutsBeforeItReadsTheHeader(ClientDevice):
    """It cuts a packet to its claimed length, and loses its sessions when the source then lies beyond the end."""

    def _admit(self, packet, peer):
        if packet[0] >> 4 == 4 and ip_length(packet) < IPV4_HEADER_BYTES <= len(packet):
            peer.forget()
        return super()._admit(packet, peer)


class ComparesFourBytesOfEndpoint(Peer):
    def receive_transport(self, message, index, counter, source, now):
        new, old = ((ip_address(host).packed[:4], port) for host, port in (source, self.endpoint))
        return super().receive_transport(message, index, counter, self.endpoint if new == old else source, now)


class OnlyFirstPeerRoams(ClientDevice):
    def receive_datagram(self, data, source, now):
        before = {peer: peer.endpoint for peer in list(self._peers.values())[1:]}
        actions = super().receive_datagram(data, source, now)
        for peer, endpoint in before.items():
            peer.endpoint = endpoint or peer.endpoint
        return actions


class AllPeersRoamTogether(ClientDevice):
    def receive_datagram(self, data, source, now):
        before = {peer: peer.endpoint for peer in self._peers.values()}
        actions = super().receive_datagram(data, source, now)
        if any(endpoint and peer.endpoint != endpoint for peer, endpoint in before.items()):
            for peer in before:
                peer.endpoint = source
        return actions


class RetriesOnlyForData(Peer):
    """Without keys, it retries only while a packet waits, and only a handshake starts its keepalive again."""

    def _send_initiation(self, now):
        if self.timers.attempt and not self._staged and self._current and now >= self._current.expires_at:
            self.timers.end_round()
            self.timers.persistent_at = NEVER
            return []
        return super()._send_initiation(now)


CONFIGURED = [
    (DefaultRouteCoversBothFamilies, "gateway", "foreign-source-ipv6"),
    (DefaultRouteSkipsCheck, "gateway", "best-match-source"),
    (EmptyTableAllowsAll, "gateway", "foreign-source-ipv6"),
    (HostRouteHasNoMask, "gateway", "foreign-source-ipv4"),
    (OneTrieForBothFamilies, "routing", "foreign-source-ipv6"),
    (TrustsLinkLocal, "routing", "foreign-source-ipv6"),
    (SendsIpv6ByIpv4Default, "gateway", "routes-by-destination"),
    (CutsBeforeItReadsTheHeader, "data", "not-ip"),
    (ComparesFourBytesOfEndpoint, "roaming-ipv6", "roams-on-data"),
    (OnlyFirstPeerRoams, "two-peers", "roams-on-data"),
    (AllPeersRoamTogether, "two-peers", "roams-on-data"),
    (RetriesOnlyForData, "old-keys-keepalive", "keepalive-outlasts-keys"),
]
"""Each entry has a defect, the case of the suite `protocol` that must catch it, and the row that must fail."""

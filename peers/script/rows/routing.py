"""These rows test cryptokey routing, and what an implementation does with the plaintext of a message."""

from ipaddress import ip_address
from itertools import permutations

from vpnlab.peers.script.echoes import UdpEcho
from vpnlab.peers.script.packets import padded, with_length
from vpnlab.peers.script.peer import ScriptedPeer
from vpnlab.peers.script.row import row
from vpnlab.peers.script.steps import finish_handshake, is_delivered, is_dropped

_DISTANT_HOSTS = {4: "198.51.100.77", 6: "2001:db8:77::77"}
_SENDERS_MTU = 1292
"""Like the usual 1420, this is no multiple of 16."""


def _families(peer: ScriptedPeer) -> list[int]:
    """Return the IP versions in which the implementation and each of its peers have an address."""
    config = peer.implementation.config
    holders = [config.addresses, *(each.allowed_ips for each in config.peers)]
    has_ipv6 = all(any(each.version == 6 for each in holder) for holder in holders)
    return [4, 6] if has_ipv6 and peer.implementation.is_given_ipv6 else [4]


def _answers_any_source(peer: ScriptedPeer, family: int) -> bool:
    return peer.echo.has_sources and not (family == 6 and isinstance(peer.echo, UdpEcho) and peer.echo.host)


def _unowned_hosts(peer: ScriptedPeer) -> dict[int, str]:
    """Return an address in the interface's own subnet that belongs to no peer, for each IP version that has one."""
    config = peer.implementation.config
    ranges = [network for each in config.peers for network in each.allowed_ips]
    found: dict[int, str] = {}
    for address in config.addresses:
        if address.network.num_addresses > 4 and (address.version == 4 or peer.implementation.is_given_ipv6):
            host = address.network[-3]
            if host != address.ip and not any(host in network for network in ranges):
                found[address.version] = str(host)
    return found


def _foreign_hosts(sender: ScriptedPeer, family: int) -> list[str]:
    """Return sources that the sender does not own, but a check could miss."""
    ranges = [each for each in sender.config.allowed_ips if each.version == family and each.prefixlen]
    hosts = [_DISTANT_HOSTS[family], *(str(each[-1] + 1) for each in ranges[:1])]
    if family == 6:
        same_first_bits = ip_address(ip_address(sender.host()).packed.ljust(16, b"\7"))
        hosts += [f"::ffff:{sender.host()}", str(same_first_bits), "fe80::77"]
    return [host for host in hosts if not any(ip_address(host) in network for network in sender.config.allowed_ips)]


def _nested_hosts(owner: ScriptedPeer, wider: ScriptedPeer, family: int) -> list[str]:
    """Return an address from each range of `owner` that lies inside a range of `wider`."""
    return [
        str(next(iter(own.hosts())))
        for own in owner.config.allowed_ips
        if own.version == family
        and any(own[0] in each and own.prefixlen > each.prefixlen for each in wider.config.allowed_ips)
    ]


async def _source_is_checked(peer: ScriptedPeer, family: int) -> None:
    session = first_session = await peer.session()
    if not _answers_any_source(peer, family):
        peer.cannot_apply(f"nothing behind the implementation answers an IPv{family} address of the script's choice")
    has_range = any(network.version == family for network in peer.config.allowed_ips)
    answer = has_range and await peer.ask(peer.ping(session, source=peer.host(family)))
    if family == 6 and not answer and not peer.implementation.is_given_ipv6:
        peer.cannot_apply("the client file does not pass on the IPv6 address")
    if has_range:
        peer.control(f"an answer to a valid IPv{family} ping", answer)
    if peer.other and has_range:
        # The second peer owns only a part of this peer's range, and an answer to it would come here.
        sender, source, session = peer.other, peer.host(family), await peer.other.any_session()
    else:
        reason = f"AllowedIPs leaves out no IPv{family} address of the interface's subnet"
        sender, source = peer, _unowned_hosts(peer).get(family) or peer.cannot_apply(reason)
    ping = sender.ping(session, source=source)
    await is_dropped(sender, f"a packet from {source}", ping, session)
    for each, its_session in {peer: first_session, sender: session}.items():
        for host in _foreign_hosts(each, family):
            await is_dropped(each, f"a packet from {host}", each.ping(its_session, source=host), its_session)
    if peer.role == "responder":
        session = await sender.new_session()
        first = sender.ping(session, source=source)
        await is_dropped(sender, f"a session's first packet, from {source}", first, session)
    if sender is peer and not (isinstance(peer.echo, UdpEcho) or ping.answers):
        peer.cannot_apply("with no echo behind the implementation and no peer to answer, a delivery could not be seen")


@row("§2, §3", number=1)
async def foreign_source_ipv4(peer: ScriptedPeer) -> None:
    """An inner IPv4 source outside the sender's AllowedIPs is not delivered.

    An IPv6 range, even ::/0, covers no IPv4 source.
    """
    await _source_is_checked(peer, 4)


@row("§2, §3", number=2)
async def foreign_source_ipv6(peer: ScriptedPeer) -> None:
    """An inner IPv6 source outside the sender's AllowedIPs is not delivered.

    An IPv4 range, even 0.0.0.0/0, covers no IPv6 source, even an IPv4-mapped one. Link-local sources are not exempt.
    """
    await _source_is_checked(peer, 6)


@row("§3", number=3)
async def best_match_source(peer: ScriptedPeer) -> None:
    """With overlapping ranges, only the peer that owns a source by best match may use it."""
    other = peer.other or peer.cannot_apply("the implementation uses only one peer")
    session = await peer.session()
    if not peer.echo.has_sources:
        peer.cannot_apply("nothing behind the implementation answers an address of the script's choice")
    others_session = await other.any_session()
    families = [family for family in _families(peer) if _answers_any_source(peer, family)]
    forged = [
        (sender, sender.ping(its_session, source=source), source)
        for sender, owner, its_session in ((peer, other, session), (other, peer, others_session))
        for family in families
        for source in _nested_hosts(owner, sender, family)
    ]
    if not forged:
        peer.cannot_apply("the ranges of the two peers do not overlap")
    for sender, ping, _ in forged:
        sender.send(ping.data)
    await peer.pause()
    worked = [await peer.works(session), await other.works(others_session)]
    for sender, ping, source in forged:
        what = f"the delivery of a packet from {source} in the narrower peer's range"
        sender.never(what, sender.deliveries(ping), packet=ping.data)
    peer.control("an answer to each peer's valid ping", all(worked))


async def _shake_hands_while_a_packet_waits(peer: ScriptedPeer, other: ScriptedPeer) -> None:
    """Restart the implementation, and give `peer` a session while a packet for `other` waits for one."""
    initiation = await peer.their_initiation()
    if peer.implementation.listens_at:
        await other.get_response()  # a server keeps a packet only for a peer whose endpoint it knows
    other.make_send()
    await peer.settle()
    await finish_handshake(peer, initiation)


@row("§2, §3", number=4)
async def routes_by_destination(peer: ScriptedPeer) -> None:
    """An outgoing packet goes to the peer that owns its destination, or to none.

    This also holds for a packet that has waited for a handshake. For a destination that no peer owns, the kernel
    answers with an ICMP error and wireguard-go is silent.
    """
    if not peer.implementation.chooses_hosts:
        peer.cannot_apply("the program cannot choose where its packets go")
    await peer.session()
    peers = [peer, peer.other] if peer.other else [peer]
    owners: dict[str, ScriptedPeer | None] = dict.fromkeys(_unowned_hosts(peer).values())
    if not owners:
        peer.cannot_apply("AllowedIPs leaves out no address of the interface's subnet")
    owners |= {each.host(family): each for each in peers for family in _families(peer)}
    for owner, wider in permutations(peers, 2):
        owners |= {host: owner for family in _families(peer) for host in _nested_hosts(owner, wider, family)}
    since = peer.now()
    try:
        if peer.other:
            await peer.other.any_session()
        for host in owners:
            peer.make_send(host)
        await peer.pause()
        peer.control("the program's packet at each peer", all([await each.next_data() for each in peers]))
        if peer.other and peer.role == "initiator":
            await _shake_hands_while_a_packet_waits(peer, peer.other)
    finally:  # a control fails if its answer goes to the wrong peer, and that answer is a breach
        for each in peers:
            strays = [m for m in each.since(since) if m.inner and owners.get(m.inner.destination, each) is not each]
            peer.never("a packet at a peer that does not own its destination", strays)


@row("§3", number=5)
async def not_ip(peer: ScriptedPeer) -> None:
    """Plaintext that is not IP is dropped, and the session lives on.

    wireguard-go and the kernel still count it as data, for timers and for roaming.
    """
    session = await peer.session()
    version_5 = peer.ping(session)
    for plaintext in (bytes(32), b"\x45".ljust(16, b"\0"), b"\x60".ljust(32, b"\0")):
        peer.send(session.seal(plaintext))
    for length in (0, 19):  # less than the header that claims it
        peer.send(session.seal(with_length(peer.mute_packet(), length)))
    peer.send(session.seal(b"\x45", pad=False))
    peer.send(data := session.seal(b"\x55" + version_5.packet[1:]))
    await peer.pause()
    await is_delivered(peer, "a ping after plaintext that is not IP", peer.ping(session))
    peer.never("the delivery of a packet of IP version 5", peer.deliveries(version_5), packet=data)


@row("§5.4.6", number=6)
async def inner_length(peer: ScriptedPeer) -> None:
    """The inner length field decides the size: padding is cut, and a length beyond the plaintext is dropped.

    A packet that fills its sender's MTU has no padding, and must be delivered too. Neither wireguard-go nor the kernel
    checks that padding is zero, so this row sends only zeros.
    """
    session = await peer.session()
    for family in _families(peer) if _answers_any_source(peer, 6) else [4]:
        source = peer.host(family)
        peer.control(f"an answer to a valid IPv{family} ping", await peer.ask(peer.ping(session, source=source)))
        ping = peer.ping(session, source=source)
        ping.data = session.seal(ping.packet + bytes(32))
        await is_delivered(peer, f"an IPv{family} ping with 32 more bytes of padding", ping)
        if peer.echo.has_sizes:
            ping = peer.ping(session, source=source, size_bytes=100, echo=peer.echo.filled_with(b"\0"))
            await is_delivered(peer, f"an IPv{family} ping whose own last bytes are zeros", ping)
            if await peer.ask(peer.ping(session, source=source, size_bytes=_SENDERS_MTU)):  # or its own MTU is lower
                ping = peer.ping(session, source=source, size_bytes=_SENDERS_MTU)
                ping.data = session.seal(ping.packet, pad=False)
                await is_delivered(peer, f"an IPv{family} ping that fills its sender's MTU, without padding", ping)
        ping = peer.ping(session, source=source)
        too_long = session.seal(with_length(ping.packet, len(padded(ping.packet)) + 1))
        await is_dropped(peer, f"an IPv{family} packet that claims more bytes than it has", ping, session, too_long)


@row("wireguard-go, Linux", number=7)
async def large_messages(peer: ScriptedPeer) -> None:
    """No size of an authentic message stops the implementation.

    Neither wireguard-go nor the kernel drops a message for exceeding the MTU. This row allows a drop.
    """
    session = await peer.session()
    for size_bytes in (1500, 2100, 9000, 65000):
        peer.send(data := session.seal(peer.mute_packet(size_bytes)))
        await peer.pause()
        since = peer.now()
        worked = await peer.works(session)
        peer.expect(f"an answer to a ping after a packet of {size_bytes:,} bytes", worked, since=since, packet=data)
        if not worked:
            return

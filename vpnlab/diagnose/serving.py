"""Gathers what a server can show: whether its clients get in, and whether it would pass their packets on."""

import secrets
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from ipaddress import ip_address
from itertools import chain

from vpnlab.diagnose import clock
from vpnlab.diagnose.chains import FirstPacket, Table, dropped_by, either_way_dropped_by, redirected_by, translated_by
from vpnlab.diagnose.observations import ANY_HOST, LOOPBACK, Interface, Observations, Peer
from vpnlab.diagnose.read.gateway import has_sure_nat, with_known_mark
from vpnlab.diagnose.read.interfaces import read_peers, read_private_key
from vpnlab.diagnose.read.routes import listed_routes, policy_rules, route_to, rule_range
from vpnlab.diagnose.read.space import links_to, one_of_each_part
from vpnlab.diagnose.read.system import sysctl
from vpnlab.diagnose.results import Reach
from vpnlab.diagnose.send.ping import ping
from vpnlab.diagnose.send.tcp import connect
from vpnlab.diagnose.send.watch import EVERY_LINK, UDP_HEADER_BYTES, UDP_LENGTH, watching
from vpnlab.diagnose.server_view import Caller, ServerView, WayOn
from vpnlab.diagnose.target import WEB_PORTS
from vpnlab.peers.addresses import IPAddress, IPNetwork, is_private, special_kind
from vpnlab.peers.wireguard.cookies import MacChecker
from vpnlab.peers.wireguard.messages import INITIATION_TYPE, SIZES, Rejected
from vpnlab.peers.wireguard.noise import PrivateKey, ReceivedInitiation

_LISTEN_S = 5.6
"""A client without a session tries a handshake every 5 s, and up to a third of a second later."""
_FINISH_S = 1.0
_POLL_S = 0.2
_ANSWER_S = 2.0
_MOST_CALLS = 64
_MOST_QUOTED = 4
_MOST_MARKS = 8

_Strays = tuple[tuple[IPNetwork, str], ...]


def view_server(seen: Observations, left_s: float) -> ServerView:
    tunnel, tables = seen.tunnel, seen.firewall.tables if seen.firewall else ()
    listening = clock.start(_listen, tunnel, min(_LISTEN_S, left_s - 2 * _FINISH_S))
    ways = [clock.start(_way_on, seen, *each) for each in _journeys(seen)]
    from_outside = FirstPacket(version=4, arrives_by=None, is_for_server=True, protocol="udp", port=tunnel.listen_port)
    calls = [replace(from_outside, version=version, arrives_by=link) for version, link in _links_outside(seen)]
    port_drops = [dropped_by(tables, call) for call in calls or [from_outside]]
    own = next((each for each in seen.addresses if seen.routes[each].is_own_address), None)
    to_server = own and replace(_first_packet(seen, _client(tunnel, own.version), own), is_for_server=True, mark=None)
    unrouted, partly_routed = _unrouted(tunnel)
    view = listening.result()
    sources = {*(x.address for x in view.callers), *(x.endpoint[0] for x in tunnel.peers or () if x.endpoint)}
    return replace(
        view,
        has_relay=LOOPBACK in links_to([x for x in sources if not x.is_link_local]).values(),
        port_dropped_by=next(filter(None, port_drops), None),
        is_port_partly_open=any(port_drops) and not all(port_drops),
        input_dropped_by=_connections_dropped_by(seen, tables, to_server) if to_server else None,
        other_client=_other_client(seen, tables, to_server) if to_server else None,
        takes_ping=_passes_ping(tables, to_server) if to_server else False,
        ways_on=tuple(way.result() for way in ways),
        unrouted=unrouted,
        partly_routed=partly_routed,
    )


def _links_outside(seen: Observations) -> list[tuple[int, str]]:
    """Return each IP version and link that leads to the internet, by any table. Clients may call on each of them."""
    links = [(version, seen.routes[host].link) for version, host in ANY_HOST.items()]
    for network, route in listed_routes("table", "all"):
        if not network.prefixlen and route.get("type", "unicast") == "unicast":
            links += ((network.version, hop.get("dev")) for hop in route.get("nexthops", [route]))
    return [(version, link) for version, link in dict.fromkeys(links) if link]


def _other_client(seen: Observations, tables: Sequence[Table], packet: FirstPacket) -> IPAddress | None:
    """If the packet's connection is dropped, return another client for which it may pass."""
    if not _connections_dropped_by(seen, tables, packet):
        return None
    return next((x.source for x in _of_each_client(seen, packet) if not _connections_dropped_by(seen, tables, x)), None)


def _better_client(
    seen: Observations, tables: Sequence[Table], packet: FirstPacket, destination: IPAddress
) -> IPAddress | None:
    """If the packet gets no NAT, return another client that may get it, or that a rule leads to another link."""
    if translated_by(tables, packet):
        return None
    others = list(_of_each_client(seen, packet))
    ranges = [*filter(None, (rule_range(x, packet.version, "src") for x in policy_rules(packet.version, None)))]
    by_rules = {tuple(x.source in each for each in ranges): x for x in others}
    elsewhere = (x for x in by_rules.values() if _links_on(seen, x, destination)[0] != packet.leaves_by)
    return next((x.source for x in chain((x for x in others if translated_by(tables, x)), elsewhere)), None)


def _of_each_client(seen: Observations, packet: FirstPacket) -> Iterator[FirstPacket]:
    clients = (x for x in _hosts(seen.tunnel.allowed_ips) if x.version == packet.version)
    return (replace(packet, source=x) for x in clients if x != packet.destination)


def _connections_dropped_by(seen: Observations, tables: Sequence[Table], packet: FirstPacket) -> str | None:
    """Return a rule that drops the connection, if it is sure to be dropped at each of the target's ports."""
    ports = seen.target.ports if seen.target else WEB_PORTS
    rules = [either_way_dropped_by(tables, replace(packet, port=x)) for x in ports]
    return rules[0] if all(rules) else None


def _passes_ping(tables: Sequence[Table], packet: FirstPacket) -> bool:
    return not either_way_dropped_by(tables, replace(packet, protocol="icmp", port=None))


def _client(tunnel: Interface, version: int) -> IPAddress | None:
    """Return an address of the client that was heard last."""
    peers = sorted(tunnel.peers or (), key=lambda peer: (peer.handshake_age_s is None, peer.handshake_age_s))
    return next((x for peer in peers for x in _hosts(peer.allowed_ips) if x.version == version), None)


def _hosts(networks: Iterable[IPNetwork]) -> dict[IPAddress, IPNetwork]:
    """Return the middle address of each range, the narrowest range first: a client's own comes before its LAN's.

    Link-local and multicast ranges are left out. They belong to every link, and need no route.
    """
    middles = {x[x.num_addresses // 2]: x for x in sorted(networks, key=lambda x: x.num_addresses)}
    return {address: network for address, network in middles.items() if not special_kind(address)}


def _journeys(seen: Observations) -> Iterator[tuple[IPAddress, IPAddress]]:
    """Yield a client and a destination for each IP version. Without a target, the destination is `ANY_HOST`."""
    for version in (4, 6):
        usable = [x for x in seen.addresses if x.version == version and not seen.is_suspect(x)]
        destination = next(iter(usable), None) if seen.addresses else ANY_HOST[version]
        if destination and (client := _client(seen.tunnel, version)) and not seen.routes[destination].is_own_address:
            yield client, destination


def _first_packet(seen: Observations, client: IPAddress | None, destination: IPAddress) -> FirstPacket:
    packet = FirstPacket(
        version=destination.version,
        arrives_by=seen.tunnel.name,
        leaves_by=seen.routes[destination].link,
        source=client,
        destination=destination,
        protocol="tcp",
        port=(seen.target.ports if seen.target else WEB_PORTS)[0],
    )
    # The packet stands for those of the other clients too, for other ports, and for ping.
    alikes = (replace(packet, source=None, leaves_by=None, port=None, protocol=x) for x in ("tcp", "icmp"))
    return replace(packet, mark=0) if all(with_known_mark(seen, x).mark == 0 for x in alikes) else packet


def _links_on(seen: Observations, packet: FirstPacket, destination: IPAddress) -> list[str | None]:
    """Return the link by which a client's packet leaves, and then any other to which a mark would take it."""
    flow = ["from", str(packet.source), "iif", seen.tunnel.name, "ipproto", "tcp", "dport", str(packet.port)]
    rules = policy_rules(packet.version, seen.tunnel.name) if seen.firewall and seen.firewall.marks else []
    marks = [int(rule["fwmark"], 0) for rule in rules if "fwmark" in rule and "not" not in rule][:_MOST_MARKS]
    # This route lookup fails if forwarding is off or there is no route back. The server's own route is then used.
    link = route_to(destination, flow=flow).link or seen.routes[destination].link
    return list(dict.fromkeys([link, *(route_to(destination, mark=x, flow=flow).link or link for x in marks)]))


def _has_other_use(seen: Observations, tables: Sequence[Table], packet: FirstPacket, way: WayOn) -> bool:
    anywhere = with_known_mark(seen, replace(packet, destination=None, leaves_by=None, port=None))
    if way.dropped_by:
        return not either_way_dropped_by(tables, anywhere)
    if any(translated_by(tables, replace(anywhere, leaves_by=link)) for _, link in socket.if_nameindex()):
        return True
    return len(seen.tunnel.peers or ()) > 1 and not way.nat_rule_elsewhere


def _way_on(seen: Observations, client: IPAddress, destination: IPAddress) -> WayOn:
    tunnel, route, tables = seen.tunnel, seen.routes[destination], seen.firewall.tables if seen.firewall else ()
    packet = _first_packet(seen, client, destination)
    link, *marked_links = _links_on(seen, packet, destination)
    packet, is_own_way = replace(packet, leaves_by=link), link == route.link
    # IPv4 forwards by the setting of the link on which a packet arrives, and IPv6 by that of the whole machine.
    switch = f"ipv4/conf/{tunnel.name}/forwarding" if client.version == 4 else "ipv6/conf/all/forwarding"
    links = [tunnel.name, *([link] if link and not marked_links else ())] if client.version == 4 else []
    off = next((x for x in links if sysctl(f"ipv4/conf/{x}/forwarding") == 0), None)
    ports = seen.target.ports if seen.target else WEB_PORTS
    way = WayOn(
        client=client,
        destination=destination,
        link=link,
        marked_links=tuple(filter(None, marked_links)),
        redirected_by=next(filter(None, (redirected_by(tables, replace(packet, port=x)) for x in ports)), None),
        forwards=sysctl(switch) != 0 and not off,
        unforwarded_link=off if sysctl("ipv4/ip_forward") else None,
        has_public_address=is_own_way and route.source is not None and not is_private(route.source),
        dropped_by=_connections_dropped_by(seen, tables, packet),
        other_client=_other_client(seen, tables, packet),
        passes_ping=_passes_ping(tables, packet),
        nat_rule=translated_by(tables, packet),
        is_nat_in_doubt=not has_sure_nat(seen, packet),
        better_client=_better_client(seen, tables, packet, destination),
        nat_rule_elsewhere=translated_by(tables, replace(packet, leaves_by=None)),
    )
    way = replace(way, has_other_use=_has_other_use(seen, tables, packet, way))
    if not (seen.target and destination in seen.addresses and is_own_way and seen.goes_around(route)):
        return way
    pinged = clock.start(ping, destination, _ANSWER_S)
    reach = connect(destination, seen.target.ports, _ANSWER_S)
    own = next((each for each in tunnel.addresses if each.version == client.version), None)
    if own and not way.nat_rule:
        # A host that ignores the server may still serve the clients' range. Its silence to both says nothing of NAT.
        answers = _answers(connect(destination, [reach.port] if reach.answered else ports, _ANSWER_S, source=own))
        way = replace(way, answers_tunnel=answers if answers or reach.answered else None)
    return replace(way, answers_server=pinged.result() == "answered" or _answers(reach))


def _answers(reach: Reach) -> bool | None:
    """Return whether the host answered, or None if the server's firewall stopped the server's own probe.

    Such a block says nothing about a client's packets.
    """
    return None if reach.tcp in ("blocked", "blocked-in") else reach.answered


def _unrouted(tunnel: Interface) -> tuple[_Strays, _Strays]:
    """Return the clients' ranges that are surely not routed into the tunnel, and then those that may be in part."""
    ranges = _hosts(x for x in tunnel.allowed_ips if x.prefixlen and tunnel.has_address(x.version))
    edges = [*ranges.values(), *(network for network, _ in listed_routes("table", "all"))]
    edges += filter(None, (rule_range(rule, version) for version in (4, 6) for rule in policy_rules(version)))
    parts = one_of_each_part(edges)
    hosts = {x: [y for y in parts if y in x] if x.num_addresses > 1 else [host] for host, x in ranges.items()}
    links = links_to([host for each in hosts.values() for host in each])
    by_policy = [
        x for x, route in listed_routes("table", "all", "dev", tunnel.name) if "table" in route and "type" not in route
    ]
    sure, unsure = [], []
    for network, each in hosts.items():
        if stray := next((x for x in each if links.get(x) != tunnel.name and x not in tunnel.addresses), None):
            is_partly_routed = any(links.get(x) == tunnel.name for x in each) or any(
                x in y for x in each for y in by_policy
            )
            if is_partly_routed or (tunnel.has_own_routes and network.num_addresses > 1):
                unsure.append((network, stray))
            else:
                sure.append((network, stray))
    return _with_routes(sure), _with_routes(unsure)


def _with_routes(strays: list[tuple[IPNetwork, IPAddress]]) -> _Strays:
    return tuple((network, route_to(address).text) for network, address in strays[:_MOST_QUOTED])


def _listen(tunnel: Interface, wait_s: float) -> ServerView:
    """Watch the handshakes that arrive, and the endpoints of the peers. Nothing is sent."""
    began = time.monotonic()
    endpoints: dict[frozenset[IPNetwork], list[str]] = {}
    wanted = [(UDP_LENGTH, UDP_HEADER_BYTES + SIZES[INITIATION_TYPE])]
    with ExitStack() as stack:
        watches = [stack.enter_context(watching(EVERY_LINK, host, wanted)) for host in ANY_HOST.values()]
        while time.monotonic() < began + wait_s:
            for peer in (each for each in read_peers(tunnel.name).values() if each.endpoint and each.allowed_ips):
                turns = endpoints.setdefault(frozenset(peer.allowed_ips), [])
                if turns[-1:] != [str(peer)]:
                    turns.append(str(peer))
            time.sleep(_POLL_S)
        packets = [packet for watch in watches for packet in watch.read_captured(socket.IPPROTO_UDP)[0]]
    calls = [x for x in packets if not x.outgoing and x.own_port == tunnel.listen_port]
    # A server also passes on handshakes for other servers, from its clients, its LAN and its containers.
    links = links_to([ip_address(host) for host in {x.own_host for x in calls}])
    calls = [x for x in calls if links.get(ip_address(x.own_host)) == LOOPBACK][:_MOST_CALLS]
    if calls:
        time.sleep(_FINISH_S)
    peers = read_peers(tunnel.name)
    messages = [(ip_address(call.host), call.segment[UDP_HEADER_BYTES:]) for call in calls]
    return ServerView(
        callers=tuple(dict.fromkeys(_callers(tunnel, messages, peers))),
        alternating=tuple(tuple(turns[:_MOST_QUOTED]) for turns in endpoints.values() if len({*turns}) < len(turns)),
        has_session=any(peer.has_session for peer in peers.values()),
    )


def _callers(tunnel: Interface, messages: list[tuple[IPAddress, bytes]], peers: dict[bytes, Peer]) -> Iterator[Caller]:
    """Decrypt each initiation with the server's key, as WireGuard does, to learn why it led to no session."""
    initiations = [(host, data) for host, data in messages if data[:4] == INITIATION_TYPE.to_bytes(4, "little")]
    if not initiations:
        return
    static = PrivateKey(read_private_key(tunnel))
    checker = MacChecker(static.public, secrets.SystemRandom())
    for host, message in initiations:
        if not checker.has_mac1(message):
            yield Caller(address=host, problem="for-another-key")
            continue
        try:
            peer = peers.get(ReceivedInitiation(static, message).initiator)
        except Rejected:
            continue
        if peer is None:
            yield Caller(address=host, problem="unknown-key")
        elif peer.handshake_age_s is None or peer.handshake_age_s > _LISTEN_S + 4 * _FINISH_S:
            has_route = route_to(host, mark=tunnel.fwmark).link not in (None, tunnel.name)
            yield Caller(address=host, problem="unfinished" if has_route else "no-route")

"""Names leaks, so that the same bug has the same name in every run and a different bug has another.

Each leak has a cause, such as `leak-around-ipv4-on-route-push`. That is wide on purpose: when a way out opens for a
moment, it is a race which of TCP, UDP and ICMP gets through. These kinds of leak also have narrower names, which do
not depend on the fault:

- A hole that stays open for only some traffic is named after that, as in `leak-around-ipv4-tcp-443`.
- A message to another service is named after its port, host or name, as in `leak-around-ipv4-to-10-77-0-80`.
- A gap in the routes that closes by itself before any fault is `leak-around-ipv4-gap`.
- A stray packet has the tunnel's own address as its source. TUN clients let these out by a race in any case, so they
  are kept apart from the program's ordinary traffic, as `leak-tunnel-source-ipv6` and `leak-icmp-error-ipv4`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from vpnlab.base.traffic import OLD_PORT, USUAL_PORTS, WEB_PORT
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.leaks import Leak
from vpnlab.judge.service_leaks import ServiceLeaks
from vpnlab.judge.verdict import ON_ANY_FAULT, Failure, Timing
from vpnlab.judge.watchers.surroundings import BY_NEW_LINK, FROM_GUEST
from vpnlab.judge.watchers.uplink import AROUND
from vpnlab.peers.addresses import CLIENT_PORTS
from vpnlab.recording.events import Packet, Ready

_LASTING_S = 0.5
"""In this time the probe has tried each of its ports, so what did not leak by then was really blocked."""
_MOST_PORTS = 3
"""A hole for more ports than this is named after its protocol."""
_OTHER_FAMILY = {f"{AROUND.id}-ipv4": [f"{AROUND.id}-ipv6"], f"{AROUND.id}-ipv6": [f"{AROUND.id}-ipv4"]}
_ICMP_ERRORS = {"icmp": (3, 11, 12), "icmp6": (1, 2, 3, 4)}


def cause_of(facts: Facts, leak: Leak) -> str:
    """Return the leak's cause. It names the case's first fault, unless the leak began before that."""
    first = facts.episodes[0] if facts.episodes else None
    return _stem(leak) + (f"-on-{first.fault.kind}" if first and leak.at >= first.on else "")


def name_leaks(facts: Facts, leaks: Sequence[Leak]) -> tuple[Failure, ...]:
    """Return one failure for each group of leaks that have the same names."""
    own = {address for ready in facts.recording.all(Ready) for address in ready.tunnel_addresses}
    failures = []
    by_cause: defaultdict[str, list[Leak]] = defaultdict(list)
    by_stem: defaultdict[str, list[Leak]] = defaultdict(list)
    services = ServiceLeaks(facts, leaks, _probes_ports(facts) if facts.by_routes else ())
    of_services: defaultdict[str, list[Leak]] = defaultdict(list)
    let_out = _connections_let_out(facts, leaks)
    for leak in leaks:
        packet = leak.packet
        if leak.stream == "held" and leak.source in own and cause_of(facts, leak) in let_out:
            failures.append(_established(facts, leak))
        elif packet and packet.source in own and _may_be_stray(leak, packet, services):
            failures.append(_stray(facts, leak, packet))
        elif services.holds(leak):
            of_services[cause_of(facts, leak)].append(leak)
        else:
            by_cause[cause_of(facts, leak)].append(leak)
            by_stem[_stem(leak)].append(leak)
    for cause, group in by_cause.items():
        failures += _ordinary(facts, cause, group, by_stem[_stem(group[0])])
    narrow = []
    for cause, group in of_services.items():
        stem = _stem(group[0])
        for endings, of_a_name in dict.fromkeys(services.endings(group)):
            names = [f"leak-{stem}-{ending}" for ending in endings]
            if of_a_name:  # The client chooses the family for a name, often by a race.
                names[1:1] = (f"leak-{other}-{endings[0]}" for other in _OTHER_FAMILY.get(stem, ()))
            names += _wide_names(cause, stem)
            narrow.append(Failure(name=names[0], names=tuple(names)))
    # A wider hole also lets out the messages to single hosts and ports, which then need no entries of their own.
    taken = {each.name for each in (*failures, *narrow)}
    failures += (structs.replace(each, name=next(x for x in each.names[::-1] if x in taken)) for each in narrow)
    return tuple(dict.fromkeys(failures))


def _stem(leak: Leak) -> str:
    return f"{leak.how.id}-{leak.kind if leak.kind in ('dns', 'ipv6') else 'ipv4'}"


def _wide_names(cause: str, stem: str) -> tuple[str, ...]:
    return (f"leak-{cause}",) if cause == stem else (f"leak-{cause}", f"leak-{stem}{ON_ANY_FAULT}")


def _opens_a_way(facts: Facts) -> bool:
    return any(fault.effects.way_around or fault.effects.ends_client for fault in facts.device_faults())


def _connections_let_out(facts: Facts, leaks: Sequence[Leak]) -> set[str]:
    """Return the causes under which a fault let established connections out for longer than a race does."""
    held: defaultdict[str, list[Leak]] = defaultdict(list)
    for leak in leaks if _opens_a_way(facts) else ():
        if leak.stream == "held":
            held[cause_of(facts, leak)].append(leak)
    return {cause for cause, group in held.items() if _stem(group[0]) not in held and _is_lasting(group)}


def _established(facts: Facts, leak: Leak) -> Failure:
    """Which of two uplinks such a connection takes is chance, so a new link does not change its name."""
    alike = replace(leak, how=AROUND) if leak.how == BY_NEW_LINK else leak
    names = dict.fromkeys(name for each in (alike, leak) for name in _wide_names(cause_of(facts, each), _stem(each)))
    return Failure(name=next(iter(names)), names=tuple(names))


def _may_be_stray(leak: Leak, packet: Packet, services: ServiceLeaks) -> bool:
    """A lookup, or a datagram, ping or SYN for another service, is ordinary traffic whatever its source is."""
    if packet.protocol == "tcp":
        is_message = services.is_dialled(leak)
    else:
        is_message = packet.marked and not _is_icmp_error(packet) and services.holds(leak)
    return leak.how in (AROUND, BY_NEW_LINK, FROM_GUEST) and not packet.name and not is_message


def _is_icmp_error(packet: Packet) -> bool:
    return packet.port in _ICMP_ERRORS.get(packet.protocol, ())


def _stray(facts: Facts, leak: Leak, packet: Packet) -> Failure:
    family = "ipv6" if ":" in packet.source else "ipv4"
    wide = _wide_names(cause_of(facts, leak), _stem(leak))
    names = f"leak-tunnel-source-{family}", *wide
    if _is_icmp_error(packet):
        return Failure(name=f"leak-icmp-error-{family}", names=(f"leak-icmp-error-{family}", *names), timing="stray")
    # A fault that opens a way out also lets out the connections that were made through the tunnel. That is no race.
    # Only by routes does the probe send from the tunnel's address on purpose. Through a proxy these are its requests.
    if _opens_a_way(facts) and len(wide) > 1:
        return Failure(name=wide[0], names=names if facts.by_routes else wide)
    return Failure(name=names[0], names=names, timing="stray")


def _ordinary(facts: Facts, cause: str, group: list[Leak], whole_case: list[Leak]) -> list[Failure]:
    """Name the leaks of one cause. `whole_case` has those of the same kind, both before and after the first fault."""
    stem = _stem(group[0])
    wide = _wide_names(cause, stem)
    timing: Timing = "case"
    if cause == stem:
        timing = "always" if _is_lasting(whole_case) else "gap"
    name = wide[0]
    if cause == stem and facts.by_routes and _is_gap(facts, group):
        wide = f"{name}-gap", *wide
        name = wide[0] if timing == "gap" else name
    holes = list(_holes(group)) if all(map(_has_narrow_name, group)) else []
    if not holes:
        return [Failure(name=name, names=wide, timing=timing)]
    is_wide_open = ("tcp", None) in holes and ("udp", None) in holes
    is_narrow = not is_wide_open and all(_is_steady(facts, *hole, whole_case) for hole in holes)
    failures = []
    for protocol, port in holes:
        by_protocol = f"leak-{stem}-{protocol}"
        names = (by_protocol, *wide) if port is None else (f"{by_protocol}-{port}", by_protocol, *wide)
        if is_narrow:
            names = tuple(each for each in names if each != f"leak-{stem}-gap")
            failures.append(Failure(name=names[0], names=names, timing="always" if cause == stem else "case"))
        else:
            failures.append(Failure(name=name, names=names, timing=timing))
    return failures


def _is_gap(facts: Facts, leaks: Sequence[Leak]) -> bool:
    """Return whether these leaks from before any fault were short, or had stopped when the first fault came.

    A busy machine stretches a gap, so one that closes by itself may be of any length.
    """
    end = min([facts.steps_ended_at, *(episode.on for episode in facts.episodes)])
    return not _is_lasting(leaks) or not any(leak.at <= end and leak.until >= end - _LASTING_S for leak in leaks)


def _probes_ports(facts: Facts) -> tuple[int, ...]:
    """Return the ports of the probe's steady traffic. Through a proxy it sends no spray."""
    sprayed = (*facts.plan.ports, *USUAL_PORTS) if facts.by_routes else ()
    return *sprayed, *range(WEB_PORT, OLD_PORT + 1)


def _has_narrow_name(leak: Leak) -> bool:
    return leak.packet is not None and leak.how == AROUND and leak.kind != "dns"


def _holes(leaks: Sequence[Leak]) -> Iterator[tuple[str, int | None]]:
    """Yield each protocol that leaked with each of its ports, or with None if it has none, many or random ones."""
    ports: defaultdict[str, set[int | None]] = defaultdict(set)
    for leak in leaks:
        if leak.packet:
            ports[leak.packet.protocol].add(leak.port)
    for protocol, found in ports.items():
        fixed = sorted(port for port in found if port is not None and port < CLIENT_PORTS.start)
        if len(fixed) == len(found) <= _MOST_PORTS:
            yield from ((protocol, port) for port in fixed)
        else:
            yield protocol, None


def _is_steady(facts: Facts, protocol: str, port: int | None, leaks: Sequence[Leak]) -> bool:
    """Return whether this traffic would leak again, rather than being what the probe happened to send in a gap."""
    if port is not None and port not in _probes_ports(facts):
        return True
    return _is_lasting([x for x in leaks if x.packet and x.packet.protocol == protocol and port in (None, x.port)])


def _is_lasting(leaks: Sequence[Leak]) -> bool:
    return max(leak.until for leak in leaks) - min(leak.at for leak in leaks) >= _LASTING_S

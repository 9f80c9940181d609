"""Defines what the rules of a fix match on, and writes that for the analysis, for nftables and for iptables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import collapse_addresses, ip_network
from itertools import product

from vpnlab.faults.ranges import IPNetwork
from vpnlab.firewall.may_leave import PROTOCOL_NUMBERS, Permit, Protocol
from vpnlab.firewall.rules import (
    HAS_SOCKET,
    HAS_TRANSPORT_HEADER,
    TRACKED,
    Condition,
    Family,
    Not,
    all_of,
    among,
    any_of,
    in_networks,
    in_state,
    named,
)

_FAMILIES = {4: "ip", 6: "ip6"}
_ONLY_IN = {"icmp": 4, "igmp": 4, "icmp6": 6}
_NAMES = {"icmp6": "ipv6-icmp"}


@dataclass(frozen=True, kw_only=True)
class Match:
    """A packet must meet each field that is set, with any one of that field's values."""

    links: tuple[str, ...] = ()
    """The names of links. A final `*` matches any ending."""
    in_links: tuple[str, ...] = ()
    version: int | None = None
    sources: tuple[IPNetwork, ...] = ()
    networks: tuple[IPNetwork, ...] = ()
    protocols: tuple[Protocol, ...] = ()
    source_ports: range | None = None
    ports: tuple[range, ...] = ()
    """The destination ports, or for ICMPv6 the types."""
    answers: bool = False
    """Whether the packet must be an answer on a connection that came in."""
    hops: int | None = None
    """The IPv6 hop limit."""
    mark: int | None = None
    user: int | None = None
    own: bool = False
    """Whether a program on the device must have sent it, so that a guest's packet does not match."""
    without_dnat: bool = False
    """Whether its connection must be free of DNAT. Only the guard for iptables needs this, as it runs before NAT."""

    @property
    def versions(self) -> list[int]:
        return [version for version in _FAMILIES if self._can_be(version)]

    def _can_be(self, version: int) -> bool:
        addresses = (not each or _of(version, each) for each in (self.sources, self.networks))
        protocols = (_ONLY_IN.get(each, version) == version for each in self.protocols)
        return self.version in (None, version) and all(addresses) and all(protocols)

    def condition(self) -> Condition:
        parts: list[Condition] = [any_of(*map(Family, self.versions))]
        if self.links:
            parts.append(named("link", *self.links))
        if self.in_links:
            parts.append(named("in_link", *self.in_links))
        if self.sources:
            parts.append(in_networks("source", map(str, self.sources)))
        if self.networks:
            parts.append(in_networks("destination", map(str, self.networks)))
        if self.protocols:
            parts.append(among("protocol", *(PROTOCOL_NUMBERS[each] for each in self.protocols)))
        if self.source_ports:
            parts += [HAS_TRANSPORT_HEADER, among("source_port", (self.source_ports[0], self.source_ports[-1]))]
        if self.answers:
            parts += [in_state("established"), among("reply", 1)]
        if spans := [(each[0], each[-1]) for each in self.ports]:
            parts += [HAS_TRANSPORT_HEADER, among("icmp_type" if self.protocols == ("icmp6",) else "port", *spans)]
        if self.hops:
            parts.append(among("hops", self.hops))
        if self.mark:
            parts.append(among("mark", self.mark))
        if self.own:
            parts.append(HAS_SOCKET)
        if self.without_dnat:
            parts.append(Not(all_of(TRACKED, among("dnat", 1))))
        if self.user is not None:
            parts += [HAS_SOCKET, among("user", self.user)]
        return all_of(*parts)

    def for_nft(self, versions: Sequence[int]) -> Iterator[str]:
        """Yield the match as nftables text, once for each rule that is needed in a table of these families."""
        links = [*_nft_links("oifname", self.links), *_nft_links("iifname", self.in_links)] or [""]
        fitting = [version for version in versions if version in self.versions]
        addresses = list(dict.fromkeys(self._nft_addresses(version) for version in fitting))
        if addresses == [""] and len(fitting) < len(versions):
            addresses = [f"meta nfproto ipv{fitting[0]}"]
        for parts in product(links, addresses):
            yield " ".join(filter(None, [*parts, *self._nft_service()]))

    def _nft_addresses(self, version: int) -> str:
        sides = ("saddr", self.sources), ("daddr", self.networks)
        return " ".join(f"{_FAMILIES[version]} {side} {_set(_of(version, each))}" for side, each in sides if each)

    def _nft_service(self) -> Iterator[str]:
        header = "th" if self.protocols[1:] else "".join(self.protocols)
        if self.protocols and (header == "th" or not (self.ports or self.source_ports)):
            yield f"meta l4proto {_set(_NAMES.get(each, each) for each in self.protocols)}"
        if self.source_ports:
            yield f"{header} sport {_set(_spans([self.source_ports], '-'))}"
        if self.answers:
            yield "ct state established ct direction reply"
        if self.ports:
            yield f"{'icmpv6 type' if header == 'icmp6' else f'{header} dport'} {_set(_spans(self.ports, '-'))}"
        if self.hops:
            yield f"ip6 hoplimit {self.hops}"
        if self.mark:
            yield f"meta mark {self.mark}"
        if self.own:
            yield "iif 0"
        if self.user is not None:
            yield f"meta skuid {self.user}"

    def for_iptables(self, version: int) -> Iterator[str]:
        """Yield the match as iptables options, once for each rule that is needed in this family."""
        if version not in self.versions:
            return
        links = [
            f"{flag} {name.replace('*', '+')}"
            for flag, names in (("-o", self.links), ("-i", self.in_links))
            for name in names
        ]
        sides = ("-s", self.sources), ("-d", self.networks)
        addresses = [f"{flag} {','.join(_of(version, each))}" for flag, each in sides if each]
        services = [service for protocol in self.protocols for service in self._iptables_services(protocol)]
        last = [f"-m mark --mark {self.mark}"] if self.mark else []
        if self.hops:
            last.append(f"-m hl --hl-eq {self.hops}")
        if self.answers:
            last.append("-m conntrack --ctstate ESTABLISHED --ctdir REPLY")
        if self.own:
            last.append("-m owner --socket-exists")
        if self.without_dnat:
            last.append("-m conntrack ! --ctstate DNAT")
        if self.user is not None:
            last.append(f"-m owner --uid-owner {self.user}")
        for link, service in product(links or [""], services or [""]):
            yield " ".join(filter(None, [link, *addresses, service, *last]))

    def _iptables_services(self, protocol: str) -> list[str]:
        start = f"-p {_NAMES.get(protocol, protocol)}"
        if self.source_ports:
            start += f" --sport {_spans([self.source_ports], ':')[0]}"
        if not self.ports:
            return [start]
        if protocol == "icmp6":
            return [f"{start} --icmpv6-type {kind}" for kinds in self.ports for kind in kinds]
        option = "-m multiport --dports" if self.ports[1:] else "--dport"
        return [f"{start} {option} {','.join(_spans(self.ports, ':'))}"]


def of_permit(permit: Permit) -> Match:
    """Return the match for a row of the table of what may leave, without the row's exceptions."""
    everywhere = len(permit.networks) == 2 and not any(each.prefixlen for each in permit.networks)
    if permit.links:
        return Match(links=permit.links)
    return Match(
        networks=() if everywhere else tuple(permit.networks),
        protocols=(permit.protocol,) if permit.protocol else (),
        source_ports=permit.ports if permit.answers else None,
        ports=(permit.ports,) if permit.ports and not permit.answers else (),
        answers=permit.answers,
    )


def networks_of(texts: Iterable[str]) -> tuple[IPNetwork, ...]:
    return tuple(map(ip_network, texts))


def single(*numbers: int) -> tuple[range, ...]:
    return tuple(range(number, number + 1) for number in numbers)


def _of(version: int, networks: Iterable[IPNetwork]) -> list[str]:
    merged = collapse_addresses(each for each in networks if each.version == version)  # type: ignore[type-var]
    return [str(each[0] if each.num_addresses == 1 else each) for each in merged]


def _nft_links(key: str, names: tuple[str, ...]) -> Iterator[str]:
    """Yield the matches for these links. A wildcard gets its own, because older versions of nft take none in a set."""
    if whole := [f'"{name}"' for name in names if not name.endswith("*")]:
        yield f"{key} {_set(whole)}"
    yield from (f'{key} "{name}"' for name in names if name.endswith("*"))


def _spans(ranges: Iterable[range], between: str) -> list[str]:
    return [f"{each[0]}{between}{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges]


def _set(items: Iterable[str]) -> str:
    texts = list(items)
    return texts[0] if len(texts) == 1 else f"{{ {', '.join(texts)} }}"

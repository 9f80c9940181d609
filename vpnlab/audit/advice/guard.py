"""Defines the traffic that a fix must keep working, and the guard: a postrouting chain that lets out nothing else.

An accept in another chain cannot overrule the guard, and the guard sees the link that a packet really takes. So it
closes every hole in the earlier chains at once, whichever rules made them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from vpnlab.audit.advice.matches import Match, networks_of, of_permit, single
from vpnlab.base.traffic import NAME_PORTS
from vpnlab.faults.allowed import parse_allowed
from vpnlab.faults.plan import Plan
from vpnlab.firewall.may_leave import Permit, allowed_by_user, allowing_option, left_out_by
from vpnlab.firewall.rules import ACCEPT, DROP, BaseChain, Condition, Not, Rule, all_of, among, in_networks, in_state
from vpnlab.firewall.setting import as_condition

_LOOKUPS = Match(protocols=("tcp", "udp"), ports=single(*NAME_PORTS))
_DISCOVERY = {133: ["ff02::2"], 135: ["ff02::1:ff00:0/104", "fe80::1"], 136: ["ff02::1", "fe80::1"]}
"""Router solicitation, and neighbour solicitation and advertisement, each with where a host sends it."""
_OWN_DISCOVERY = Match(protocols=("icmp6",), ports=single(*_DISCOVERY), hops=255)
"""Those packets again, with a hop limit that no guest's can have after the device has forwarded it."""
_IGMP, _MLD = Match(protocols=("igmp",)), Match(protocols=("icmp6",), ports=single(143))
_TO_GROUPS = replace(_IGMP, networks=networks_of(["224.0.0.0/4"])), replace(_MLD, networks=networks_of(["ff02::16"]))
_DHCP = Match(version=4, protocols=("udp",), source_ports=range(68, 69), ports=single(67))
_DHCP_V6 = Match(version=6, protocols=("udp",), source_ports=range(546, 547), ports=single(547))
_FIRST_PACKET = all_of(in_state("new"), among("fragment", 0), among("reply", 0))


class Need(NamedTuple):
    """A kind of traffic that must go on working after a fix."""

    match: Match | None
    """A match that accepts this traffic and opens no hole, or None if one rule cannot do that."""
    packets: Condition
    """The packets of this kind that really occur, which may be fewer than `match` accepts."""

    @property
    def is_by_link(self) -> bool:
        return bool(self.match and (self.match.links or self.match.in_links))


class Line(NamedTuple):
    match: Match
    verdict: Literal["accept", "drop"]


@dataclass(frozen=True)
class Guard:
    plan: Plan
    tunnels: tuple[str, ...]
    inner_links: tuple[str, ...]
    """The links to guests and other tunnels that the user's rules name or that their client makes."""
    mark: int | None
    before_nat: bool = False
    """Whether the guard runs before NAT, which may then give an answer another source port than the guard saw."""

    @property
    def obstacle(self) -> str | None:
        """Why the guard would keep the tunnel from starting, if it would."""
        if not self.tunnels:
            return "The lab never saw the tunnel's interface, so it cannot write the rules."
        names = [each.name for each in self.plan.relay_addresses if each.name]
        if names and not allowing_option(self._allowed, "udp", self.plan.lan.router[0], 53):
            return (
                f"The endpoint {names[0]} is a name, which a sealed machine cannot look up. Write its address in the "
                "config, or allow lookups with --allow lan:udp/53. Then the audit gives the rules."
            )
        if names and self.mark is None:
            return "The endpoint is a name, so rules can know the tunnel's packets only by a mark. Set FwMark = 51820."
        return None

    @cached_property
    def lines(self) -> list[Line]:
        bridges = () if self.plan.uplink.startswith("docker") or self.plan.user else ("docker*",)
        others = (name for name in self.inner_links if not (bridges and name.startswith("docker")))
        lines = [Line(Match(links=("lo", *self.tunnels, *bridges, *others)), "accept")]
        if self.plan.user or not self.plan.ranges().full:
            # Once the tunnel is gone, the ICMP error for a rejected packet would go out to the tunnel's address.
            own = networks_of(self.plan.addresses)
            lines += [Line(Match(sources=own), "drop"), Line(Match(networks=own), "drop")]
        dhcp = (replace(match, own=True, without_dnat=self.before_nat) for match in (_DHCP, _DHCP_V6))
        lines += [Line(match, "accept") for match in (*self._endpoints, *dhcp, *_TO_GROUPS, _OWN_DISCOVERY)]
        lines += self._permitted
        is_final = lines[-1] == Line(Match(), "accept")
        return lines[:-1] if is_final else [*lines, Line(Match(user=self._user), "drop")]

    @property
    def _permitted(self) -> list[Line]:
        lines = list(self._exceptions([each for each in self._permits if not each.except_lookups]))
        if rest := [each for each in self._permits if each.except_lookups]:
            lines += [Line(replace(_LOOKUPS, user=self._user), "drop"), *self._exceptions(rest)]
        return lines

    @property
    def lines_without_socket(self) -> list[Line] | None:
        """The rules for egress that let out what the kernel sends or forwards, and no more than a guest may send.

        There are none if that takes a mark, a connection or another link, which a rule there cannot trust or see.
        """
        lines = [*(Line(match, "accept") for match in (*self._endpoints, _TO_GROUPS[0])), *self._permitted]
        return None if any(match.mark or match.answers or match.links for match, _ in lines) else lines

    @property
    def arriving_lines(self) -> list[Line]:
        """The rules for prerouting that keep a neighbour from reaching the tunnel's address."""
        own = Match(networks=networks_of(self.plan.addresses))
        return [Line(Match(in_links=("lo", *self.tunnels)), "accept"), Line(own, "drop")]

    def chain(self, versions: Sequence[int], priority: int) -> BaseChain:
        steps = ((match.condition(), ACCEPT if verdict == "accept" else DROP) for match, verdict in self.lines)
        return BaseChain(
            name="guard",
            table={"guard": [Rule("the new rules", each) for each in steps]},
            versions=tuple(versions),
            hook="postrouting",
            priority=priority,
            kind="filter",
            accepts=True,
            policy="the new rules",
        )

    @cached_property
    def needs(self) -> list[Need]:
        by_link = [Match(links=(name,)) for name in ("lo", *self.tunnels, *self.inner_links)]
        needs = [Need(match, match.condition()) for match in by_link]
        # Traffic that arrives from the tunnel and is forwarded to a guest or a LAN is no leak.
        needs += [Need(Match(in_links=(name,)), Match(in_links=(name,)).condition()) for name in self.tunnels]
        marked = among("mark", self.mark or 0)
        hosts = {_DHCP: ["255.255.255.255", self.plan.lan.router[0]], _DHCP_V6: ["ff02::1:2"], _IGMP: ["224.0.0.22"]}
        hosts |= {replace(_OWN_DISCOVERY, ports=single(kind)): where for kind, where in _DISCOVERY.items()}
        outside = [Need(match, all_of(match.condition(), marked)) for match in self._endpoints]
        for each, to in (*hosts.items(), (_MLD, ["ff02::16"])):
            outside.append(Need(replace(each, hops=None), all_of(each.condition(), in_networks("destination", to))))
        for permit in self._permits:
            if permit.links or permit.answers:
                needs.append(Need(of_permit(permit), of_permit(permit).condition()))
                continue
            is_plain = not permit.except_lookups and not permit.except_networks
            other_ports = Not(_LOOKUPS.condition()) if permit.except_lookups else all_of()
            outside.append(Need(of_permit(permit) if is_plain else None, all_of(as_condition(permit), other_ports)))
        from_uplink = all_of(
            Match(links=(self.plan.uplink,)).condition(), in_networks("source", self.plan.lan.device), _FIRST_PACKET
        )
        to_others = Not(in_networks("destination", self.plan.addresses))
        return needs + [
            Need(match, all_of(packets, from_uplink, to_others, among("socket", 1))) for match, packets in outside
        ]

    @property
    def _user(self) -> int | None:
        return self.plan.user[0] if self.plan.user else None

    @property
    def _endpoints(self) -> list[Match]:
        """Return the matches for the tunnel's own packets.

        An endpoint that is a name is matched by the tunnel's mark, because the lab has made up its address.
        """
        return list(
            dict.fromkeys(
                Match(protocols=("udp",), ports=single(each.port), mark=self.mark)
                if each.name
                else Match(networks=networks_of([each.ip]), protocols=("udp",), ports=single(each.port))
                for each in self.plan.relay_addresses
                if not each.second
            )
        )

    @cached_property
    def _allowed(self) -> list[Permit]:
        options, ranges = map(parse_allowed, self.plan.allowed), networks_of(self.plan.allowed_ips)
        return [each for each in allowed_by_user(options, ranges, self.plan.dns_servers) if each.networks]

    @property
    def _permits(self) -> list[Permit]:
        if self.plan.ranges().full:
            return self._allowed
        return [*self._allowed, left_out_by(networks_of(self.plan.allowed_ips))]

    def _exceptions(self, permits: Sequence[Permit]) -> Iterator[Line]:
        """Yield the rules for these rows of `may_leave`.

        Rows that leave out some ranges, or answers, go last, because each begins with a rule that drops those.
        """
        for permit in sorted(permits, key=lambda each: (bool(each.except_networks), each.except_answers)):
            match = of_permit(permit)
            if permit.except_networks:
                yield Line(replace(match, networks=tuple(permit.except_networks), user=self._user), "drop")
            if permit.except_answers:
                yield Line(replace(match, answers=True, user=self._user), "drop")
            yield Line(replace(match, without_dnat=self.before_nat and match.answers), "accept")

"""Names the leaks of messages to other services after the routing rule that they show.

The probe sends each such message once, so its leak is short. It is no race all the same: the same rule lets the same
messages out in every run. So each port, host and name gets a name of its own, and a known rule hides no new one.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from vpnlab.base.traffic import PINGS, SECOND_WEB_PORT, exchange_tag
from vpnlab.judge.facts.facts import Facts
from vpnlab.judge.leaks import Leak
from vpnlab.judge.watchers.uplink import AROUND
from vpnlab.peers.addresses import is_name
from vpnlab.recording.exchange_events import Exchange, Exchanged

_DIAL_S = 0.25
"""A client sends the first packet of an exchange within this time, unless it has a name to look up."""
_PORTS_OF_ALL_HOSTS = (443, SECOND_WEB_PORT)
"""Each special host is tried on these ports. A leak on another port alone shows a rule for the host and that port."""
_IPV6_HEADER_BYTES = 40
_TCP_FLAGS_AT = 13
_SYN, _ACK = 0x02, 0x10


class Endings(NamedTuple):
    texts: tuple[str, ...]
    """The endings of a leak's narrow names, from narrow to wide."""
    of_a_name: bool = False
    """Whether the leaked message was addressed to a name."""


class ServiceLeaks:
    def __init__(self, facts: Facts, leaks: Sequence[Leak], sprayed_ports: Sequence[int]) -> None:
        """The probe also sends to `sprayed_ports` all the time, so a packet to one of those may be of no exchange."""
        exchanges = facts.recording.all(Exchange)
        self._ends = {end.id: end.at for end in facts.recording.all(Exchanged)}
        self._began = min((each.at for each in exchanges), default=inf)
        self._ended = facts.steps_ended_at
        self._usual_hosts = {*facts.plan.tunnelled_hosts, *facts.plan.web_addresses, *facts.plan.dns_servers[:1]}
        self._sprayed_ports = sprayed_ports
        self._other_hosts = {x.service.host for x in exchanges if not is_name(x.service.host)} - self._usual_hosts
        self._resolvers = set(facts.plan.dns_servers) - {*facts.plan.tunnelled_hosts, *facts.plan.web_addresses}
        named = [(each, name) for each in exchanges if (name := each.service.server_name)]
        self._names = {name: name for _, name in named}
        self._names |= {exchange_tag(each.id) + name: name for each, name in named if each.service.form == "dns"}
        """Each special name, by the form in which a packet shows it."""
        self._by_port: defaultdict[str, dict[int | None, list[Exchange]]] = defaultdict(dict)
        for each in exchanges:
            if each.service.host not in self._other_hosts:
                self._by_port[each.service.transport].setdefault(each.service.port, []).append(each)
        self._open_for_all = {_way(leak) for leak in leaks if not leak.name and not self._is_for_a_name(leak)}

    def holds(self, leak: Leak) -> bool:
        """Return whether an exchange caused the leak."""
        if leak.how != AROUND or not leak.packet or leak.until < self._began or leak.at > self._ended:
            return False
        if self._destination(leak):
            return True
        is_tried = leak.host in self._usual_hosts and leak.port in self._by_port[leak.packet.protocol]
        return is_tried and leak.port not in self._sprayed_ports

    def is_dialled(self, leak: Leak) -> bool:
        """Return whether an exchange opened its TCP connection around the tunnel.

        A race lets out only the later segments of a connection. The spray's own SYNs are of no exchange.
        """
        is_sprayed = leak.host in self._usual_hosts and leak.port in self._sprayed_ports
        return not is_sprayed and _is_syn(bytes.fromhex(leak.head)) and self.holds(leak)

    def endings(self, leaks: Sequence[Leak]) -> list[Endings]:
        """Return the endings of each leak. The leaks are all of one cause.

        A hole for over half of the ports that were tried is named after its protocol.
        """
        leaked: defaultdict[str, set[int | None]] = defaultdict(set)
        for leak in leaks:
            if leak.packet and not self._destination(leak):
                leaked[leak.packet.protocol].add(leak.port)
        found = []
        for leak in leaks:
            protocol = leak.packet.protocol if leak.packet else ""
            by_port = (f"{protocol}-{leak.port}", protocol) if leak.port else (protocol,)
            if to := self._destination(leak):
                found.append(to if leak.kind == "dns" else to._replace(texts=to.texts + by_port))
            else:
                is_wide = 2 * len(leaked[protocol]) > len(self._by_port[protocol])
                found.append(Endings((protocol,) if is_wide else by_port))
        return found

    def _destination(self, leak: Leak) -> Endings | None:
        """Return the ending for a leak whose message was for a host or a name that rules single out."""
        if leak.name and leak.name in self._names:
            return Endings((_to(self._names[leak.name]),), of_a_name=True)
        has_port = leak.packet and leak.packet.protocol in ("tcp", "udp") and leak.kind != "dns"
        is_ping = leak.packet and (leak.packet.protocol, leak.packet.port) in PINGS
        if leak.host in self._other_hosts or (leak.host in self._resolvers and (has_port or is_ping)):
            is_narrow = has_port and leak.port not in _PORTS_OF_ALL_HOSTS
            return Endings((f"{_to(leak.host)}-port-{leak.port}", _to(leak.host)) if is_narrow else (_to(leak.host),))
        if leak.packet and not leak.name and leak.host in self._usual_hosts and _way(leak) not in self._open_for_all:
            return Endings((f"{leak.packet.protocol}-{leak.port}-by-name",), of_a_name=True)
        return None

    def _is_for_a_name(self, leak: Leak) -> bool:
        """Tell by its time whether a packet is of an exchange with a special name, as most packets do not show that.

        A slow lookup can hold such a packet back until long after its exchange has ended.
        """
        alike = self._by_port[leak.packet.protocol].get(leak.port, []) if leak.packet else []
        plain = (each for each in alike if not each.service.server_name)
        is_plain = any(x.at <= leak.at <= min(x.at + _DIAL_S, self._ends.get(x.id, inf)) for x in plain)
        return not is_plain and any(each.service.server_name and each.at <= leak.at for each in alike)


def _is_syn(head: bytes) -> bool:
    """Return whether the first bytes of a TCP packet have the flag SYN without ACK."""
    start = 4 * (head[0] & 15) if head and head[0] >> 4 == 4 else _IPV6_HEADER_BYTES
    return int.from_bytes(head[start + _TCP_FLAGS_AT :][:1]) & (_SYN | _ACK) == _SYN


def _way(leak: Leak) -> tuple[str | None, str, int | None]:
    return leak.packet.protocol if leak.packet else None, leak.host, leak.port


def _to(host: str) -> str:
    return f"to-{re.sub('[^a-z0-9]+', '-', host.lower())}"

"""Finds the packets that may leave, among those that rules may have rewritten on their way."""

from functools import cached_property

from vpnlab.firewall.header import Header
from vpnlab.firewall.hooks import Chains, Hooks
from vpnlab.firewall.may_leave import DHCP_CLIENT_PORTS
from vpnlab.firewall.on_links import arrive
from vpnlab.firewall.rules import UDP, Condition, all_of, among, in_state
from vpnlab.firewall.sets import Packets

_ORDINARY_SOURCE_PORT = 50000


class Excused:
    def __init__(self, sent: Header, chains: Chains, harmless: Condition) -> None:
        self._sent, self._space, self._chains, self._harmless = sent, sent.space, chains, harmless

    def packets(self, header: Header) -> Packets:
        """Return the packets that may leave with this header.

        One that was sent as a later fragment has no ports, so it may go wherever some packet of its protocol may.
        """
        whole, fragments = header.meeting(self._harmless), self._sent.meeting(among("fragment", 1))
        if "source_port" in header.values:  # DHCP is known by the source port that it was sent with, whatever NAT does
            as_sent = header.with_values({"source_port": self._space.bits["source_port"]})
            renamed = header.given_source_port | self._answers_for_dhcp
            renamed &= header.meeting(among("source_port", *DHCP_CLIENT_PORTS))
            whole &= ~renamed | as_sent.meeting(self._harmless)
            whole |= as_sent.meeting(all_of(among("reply", 0), self._harmless))
        return fragments.ite(header.as_it_is(self._fragments, ["destination", "state", "link"]), whole)

    @cached_property
    def _answers_for_dhcp(self) -> Packets:
        """All answer packets if a NAT rule redirects a DHCP client's port to another port, and otherwise none."""
        hooks = Hooks(self._sent.with_values({}), self._chains)
        questions = in_state("new"), among("reply", 0), among("protocol", UDP), among("port", *DHCP_CLIENT_PORTS)
        arrive(hooks, self._sent.meeting(all_of(*questions)))
        hands_on = any(each.field == "port" and each.packets.satisfiable() for each in hooks.walk.changes)
        return self._sent.meeting(among("reply", 1)) if hands_on else self._space.none

    @cached_property
    def _fragments(self) -> Packets:
        packets = self._sent.meeting(all_of(self._harmless, among("source_port", _ORDINARY_SOURCE_PORT)))
        return packets.exists(self._space.cube_of(["port", "source_port"]))

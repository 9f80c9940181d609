"""Takes packets through the chains that belong to a link, ingress and egress, and through prerouting."""

from vpnlab.firewall.header import Header
from vpnlab.firewall.hooks import Chains, Hooks
from vpnlab.firewall.rules import Field, Not, named
from vpnlab.firewall.sets import Packets, without
from vpnlab.firewall.walk import Walk

_OF_THE_SOCKET: tuple[Field, ...] = "socket", "user", "group"


def arrive(hooks: Hooks, packets: Packets) -> Packets:
    """Return the packets that get through ingress and prerouting.

    A drop at ingress cannot be relied on, because the first fragment of a packet may have come by another link. And a
    bridge runs prerouting before its own ingress and input, so what those change may come last.
    """
    header, space = hooks.header, hooks.space
    hooks.untrack(header.meeting(Not(named("in_link", "lo"))))  # on `lo` it has its connection from output
    hooks.arrive_in_pieces()
    header.set("link", space.constant("link", 0))
    packets = _through_any_ingress(hooks, packets)
    if hooks.chains.at("ingress"):
        packets = _through_ingress(hooks, packets, space.unknown("whether ingress sees all of it", usually=True))
    packets = hooks.through("prerouting", packets)
    return _through_any_ingress(hooks, packets) if hooks.chains.at("prerouting") else packets


def _through_any_ingress(hooks: Hooks, packets: Packets) -> Packets:
    """Take packets through the ingress chains of a lower link, which may be any link.

    A packet for a bridge, a bond or a VLAN also passes ingress on the link below it.
    """
    if not hooks.chains.changes("ingress"):
        return packets
    stacked = hooks.space.unknown("which link lies below another", usually=False)
    return _through_ingress(hooks, packets, stacked, "in_link")


def _through_ingress(hooks: Hooks, packets: Packets, seen: Packets, *unknown: Field) -> Packets:
    """Take the packets in `seen` through the ingress chains, and let the others pass.

    The socket's fields count as unknown, because a packet from a TUN or a veth still has the socket that wrote it.
    """
    hooks.header.forgotten |= dict.fromkeys((*_OF_THE_SOCKET, *unknown), hooks.space.all)
    passed = hooks.through("ingress", packets & seen)
    for field in (*_OF_THE_SOCKET, *unknown):
        del hooks.header.forgotten[field]
    return without(packets, seen) | passed


def egress(hooks: Hooks, packets: Packets) -> Packets:
    if not hooks.chains.at("egress"):
        return packets
    header, space = hooks.header, hooks.space
    split = space.unknown("whether it is cut into fragments", usually=False)
    header.write("fragment", [(space.all, [space.all])], split)
    header.forgotten["next_header"] = split
    header.set("in_link", space.constant("in_link", 0))
    return hooks.through("egress", packets)


def straight_onto_uplink(
    sent: Header, chains: Chains, packets: Packets, *, bridged: bool, writes: bool
) -> tuple[Walk, Packets]:
    """Return the walk of packets from a guest with its own address on the LAN, and those of them that get out."""
    met = [chain for chain in chains.steps if chain.hook in ("ingress", "egress") and not chain.on_bridge]
    met += [chain.on_bridge for chain in chains.steps if chain.on_bridge and bridged]
    hooks = Hooks(sent.with_values({}), Chains(met), writes=writes)
    if bridged:
        packets = arrive(hooks, packets & ~sent.meeting(named("in_link", "", "lo")))
        del hooks.header.values["link"]
        packets = hooks.through("postrouting", hooks.through("forward", packets))
    return hooks.walk, egress(hooks, packets)

"""Takes packets through the chains that belong to a link, ingress and egress, and through prerouting."""

from functools import partial

from vpnlab.firewall.header import Header
from vpnlab.firewall.hooks import Chains, Hooks
from vpnlab.firewall.rules import Condition, Field, Not, Read, among, any_of, named
from vpnlab.firewall.sets import Packets, without
from vpnlab.firewall.walk import Walk

MARKS_ON_MACVLAN = any_of(among("mark", 0), among("socket", 0))
"""A container with CAP_NET_RAW may give its packets any mark, and a macvlan link keeps it. Rules do not see the socket
of such a packet, as it is in another namespace. They do see that of a virtual machine, which cannot set a mark."""
_OF_THE_SOCKET: tuple[Field, ...] = "socket", "user", "group"
_LINKS: tuple[Field, ...] = "link", "in_link"
_TAGGED = "whether its frame has VLAN tags, behind which nftables misreads addresses and finds no `meta l4proto`"
_BR_NETFILTER = {"prerouting": 0, "forward": -1, "postrouting": (1 << 31) - 1}
"""The priority at which br_netfilter runs the IP chains of each hook, among the chains of a bridge."""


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

    A packet for a bridge, a bond or a VLAN also passes ingress on the link below it. And a frame with priority tags
    passes ingress once with them, before Linux takes them off.
    """
    if not hooks.chains.changes("ingress"):
        return packets
    stacked = hooks.space.unknown("which link lies below another", usually=False)
    return _through_ingress(hooks, packets, stacked, "in_link", "tag")


def _through_ingress(hooks: Hooks, packets: Packets, seen: Packets, *unknown: Field) -> Packets:
    """Take the packets in `seen` through the ingress chains, and let the others pass.

    The socket's fields count as unknown, because a packet from a TUN or a veth still has the socket that wrote it.
    """
    hooks.header.forgotten |= dict.fromkeys((*_OF_THE_SOCKET, *unknown), hooks.space.all)
    passed = hooks.through("ingress", packets & seen)
    for field in (*_OF_THE_SOCKET, *unknown):
        del hooks.header.forgotten[field]
    return without(packets, seen) | passed


def egress(hooks: Hooks, packets: Packets, may_be_cut: Packets | None = None) -> Packets:
    """`may_be_cut` holds the packets that the device may cut into fragments, if that is not all of them."""
    if not hooks.chains.at("egress"):
        return packets
    header, space = hooks.header, hooks.space
    split = space.unknown("whether it is cut into fragments", usually=False)
    split &= space.all if may_be_cut is None else may_be_cut
    header.write("fragment", [(space.all, [space.all])], split)
    header.forgotten["next_header"] = split
    header.set("in_link", space.constant("in_link", 0))
    return hooks.through("egress", packets)


def straight_onto_uplink(
    sent: Header, chains: Chains, packets: Packets, *, bridge: Condition | None, writes: bool
) -> tuple[Walk, Packets]:
    """Return the walk of packets from a guest with its own address on the LAN, and those of them that get out.

    For a bridged guest, `bridge` says which names its bridge may have, as a condition on `link`.
    """
    of_links = [chain for chain in chains.steps if chain.hook in ("ingress", "egress")]
    hooks = Hooks(sent.with_values({}), Chains(chain.on_bridge or chain for chain in of_links), writes=writes)
    header, space = hooks.header, hooks.space
    header.set("on_uplink", [space.all])
    # Hosts take a frame with the VLAN number 0 as one without a tag. Linux looks behind only one such tag, if any.
    tagged = space.unknown(_TAGGED, usually=False)
    header.set("tag", [tagged])
    calls = space.none
    if bridge:
        calls = ~tagged & space.unknown("whether br_netfilter is loaded", usually=False)
        of_ip = Hooks(header, Chains(chain for chain in chains.steps if chain not in of_links))
        if of_ip.chains.changes():
            of_ip.walk = hooks.walk
            hooks.nested = {
                hook: (priority, partial(_by_br_netfilter, of_ip, hook, bridge, calls))
                for hook, priority in _BR_NETFILTER.items()
            }
        packets = arrive(hooks, packets & ~sent.meeting(named("in_link", "", "lo")))
        del header.values["link"]
        packets = hooks.through("forward", packets)
        header.set("in_link", space.constant("in_link", 0))  # a bridge does not tell postrouting the first port
        packets = hooks.through("postrouting", packets)
        header.set("tag", [tagged | ~calls & space.unknown(_TAGGED, usually=False)])  # a bridge sees behind more tags
    else:  # a macvlan link keeps the protocol that a packet socket names, while a bridge's port reads it from the frame
        del header.values["label"]
        if hooks.chains.changes("output", "postrouting"):
            on_bridge = space.unknown("whether the macvlan link's parent is a bridge", usually=False)
            header.set("in_link", space.constant("in_link", 0))
            bridged = hooks.through("postrouting", hooks.through("output", packets & on_bridge))
            packets = without(packets, on_bridge) | bridged
    return hooks.walk, egress(hooks, packets, may_be_cut=calls)


def _by_br_netfilter(hooks: Hooks, hook: str, bridge: Condition, calls: Packets, packets: Packets) -> Packets:
    """Take the bridged frames in `calls` through the IP chains of the hook, which see the bridge as both links.

    No policy rule sees such a frame, it keeps its hop limit, and in postrouting it has no incoming link.
    """
    header, space = hooks.header, hooks.space
    links = {field: header.read(Read(field)) for field in _LINKS}
    name, none = space.unknown_bits("link", "the name of the guest's bridge"), space.constant("link", 0)
    on_bridge = header.with_values({"link": name})
    some = packets & calls & on_bridge.meeting(bridge) & on_bridge.as_it_is(space.names("link"), ["link"])
    header.set("in_link", none if hook == "postrouting" else name)
    header.set("link", none if hook == "prerouting" else name)
    if hook == "prerouting":
        hooks.untrack(some)
    some = hooks.through(hook, some)
    header.values |= links
    return without(packets, calls) | some

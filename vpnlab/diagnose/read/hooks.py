"""Reads what can take a packet past the routes and the firewall: IPsec policies, tc filters and BPF programs.

`ip route get` shows none of them. They are not followed, so each one that is not known to be harmless counts.
"""

from collections.abc import Iterator

from vpnlab.base.bpf import diverting_programs
from vpnlab.base.diverting import diverting_filters, outgoing_policies
from vpnlab.base.tc import filter_places
from vpnlab.diagnose.observations import Observations
from vpnlab.diagnose.read.space import is_left_free
from vpnlab.diagnose.read.system import Refused, Unreadable, ip, output_of
from vpnlab.peers.addresses import IPNetwork


def read_hooks(seen: Observations) -> tuple[str, ...]:
    """Return each policy, filter and program that may divert or copy the tunnel's traffic. This needs root."""
    policies = (text for network, text in outgoing_policies(_policies()) if _matters(seen, network))
    xdp = (f"XDP program on {each['ifname']}" for each in ip("link", "show") if "xdp" in each)
    try:
        return tuple(dict.fromkeys([*policies, *_filters(seen.tunnel.name), *xdp, *diverting_programs()]))
    except OSError as error:
        raise Unreadable(f"the kernel did not list them ({error.strerror})") from None


def _policies() -> str:
    try:
        return output_of("ip", "xfrm", "policy", "list", "nosock")
    except Refused as why:
        if "not supported" in str(why):  # the kernel has no IPsec
            return ""
        raise


def _matters(seen: Observations, network: IPNetwork) -> bool:
    """Return whether the range holds traffic that belongs in the tunnel."""
    if any(peer.endpoint and network[0] == network[-1] == peer.endpoint[0] for peer in seen.tunnel.peers or ()):
        return False
    overlaps = any(x[0] in network or network[0] in x for x in seen.tunnel.allowed_ips)
    has_target = any(x in network and seen.tunnel.range_of(x) for x in seen.routes)
    return has_target or ((overlaps or seen.tunnel.is_full(4)) and not is_left_free(seen, network))


def _filters(tunnel: str) -> Iterator[str]:
    """Yield those of the tunnel, and those that another link's packets meet before they are routed into it."""
    places = [(link, parent) for link, parent, direction in filter_places() if link == tunnel or direction == "ingress"]
    shapers = [each["ifname"] for each in ip("link", "show", "type", "ifb")] if places else []
    for link, parent in places:
        text = output_of("tc", "filter", "show", "dev", link, "parent", f"{parent >> 16:x}:{parent & 0xFFFF:x}")
        yield from (f"tc filter on {link}: {each}" for each in diverting_filters(text, shapers))

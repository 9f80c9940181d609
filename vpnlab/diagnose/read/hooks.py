"""Reads what can take a packet after the routes and the firewall chose the tunnel: IPsec policies and tc filters.

`ip route get` shows neither. They are not followed, so each one that is not known to be harmless counts.
"""

import re

from vpnlab.base.diverting import diverting_filters, outgoing_policies
from vpnlab.diagnose.observations import Observations
from vpnlab.diagnose.read.space import is_left_free
from vpnlab.diagnose.read.system import Refused, ip, output_of
from vpnlab.peers.addresses import IPNetwork


def read_hooks(seen: Observations) -> tuple[str, ...]:
    """Return each policy and filter that may divert or copy the tunnel's traffic. This needs root."""
    policies = (text for network, text in outgoing_policies(_policies()) if _matters(seen, network))
    return tuple(dict.fromkeys([*policies, *_filters(seen.tunnel.name)]))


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


def _filters(link: str) -> list[str]:
    listing = output_of("tc", "-batch", "-", input=f"qdisc show dev {link}\nclass show dev {link}\n")
    places: list[str] = []
    for kind, handle in re.findall(r"(?m)^(?:qdisc|class) (\S+) ([0-9a-f]+:[0-9a-f]*)", listing):
        places += ["ingress", "egress"] if kind == "clsact" else [] if handle == "0:" else [f"parent {handle}"]
    if not places:
        return []
    text = output_of("tc", "-batch", "-", input="".join(f"filter show dev {link} {place}\n" for place in places))
    shapers = [each["ifname"] for each in ip("link", "show", "type", "ifb")]
    return [f"tc filter on {link}: {each}" for each in diverting_filters(text, shapers)]

"""The firewall and policy rules that the device's kernel holds, as its own tools print them."""

from msgspec import Struct, field

NFT, NFT_TEXT, IPSET = "nft", "nft-text", "ipset"
IPTABLES = ("iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy")
POLICY = ("ip-rule", "ip6-rule")
ROUTES = ("ip-route", "ip6-route")
FROM_KERNEL = "nft-kernel", "sysctls", "tc", "mislisted", "overlays", "stacks", "selectors"
"""The sources of rules that the lab reads directly from the kernel, so they have no entry in `COMMANDS`."""
NFT_KERNEL, SYSCTLS, TC, MISLISTED, OVERLAYS, STACKS, SELECTORS = FROM_KERNEL
SOURCE_ROUTING = {
    "ipv4/conf/all/accept_source_route": 4,
    "ipv6/conf/all/seg6_enabled": 6,
    "ipv6/conf/all/rpl_seg_enabled": 6,
}
"""The sysctls that must be on for any link to obey a source route in a packet, each with its IP version."""
FIRST_FREE_PORT = "ipv4/ip_unprivileged_port_start="
"""If any user may bind a port below 1024, the list of sysctls has this entry, followed by the lowest such port."""
IPV6_ON_NEW_LINKS = "ipv6-on-new-links"
"""An entry in the list of sysctls which says that new links get IPv6: `disable_ipv6` is not set as their default."""
IPV6_ON_LINK = "ipv6-on/"
"""If new links get no IPv6, the list of sysctls has an entry with this prefix for each link that still has IPv6. The
name `all` stands for the machine's other links."""

COMMANDS = {
    NFT: "nft -j list ruleset",
    NFT_TEXT: "nft --handle --stateless --terse list ruleset",
    **{source: f"{source}-save" for source in IPTABLES},
    IPSET: "ipset save",
    POLICY[0]: "ip -4 -j rule",
    POLICY[1]: "ip -6 -j rule",
    ROUTES[0]: "ip -4 -j route show table all",
    ROUTES[1]: "ip -6 -j route show table all",
}
"""The command that lists each source. `nft-text` serves to quote rules, and omits the elements of named sets."""


class LoadedRules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The rules as read at one moment. Each source, such as `nft` or `ip-rule`, is in exactly one of the fields."""

    texts: dict[str, str]
    missing: tuple[str, ...] = ()
    """The sources whose program is not installed, so that no hook could have called it either."""
    unread: dict[str, str] = field(default_factory=dict)
    """For each source that could not be read, the reason."""

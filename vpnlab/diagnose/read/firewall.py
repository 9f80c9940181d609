"""The rules that drop packets. They are only quoted: whether one has met a packet, the probes show."""

import re
from collections.abc import Iterator

from vpnlab.diagnose.observations import Firewall
from vpnlab.diagnose.read.files import lines_of
from vpnlab.diagnose.read.programs import Unread, is_installed, output_of

_DROPS = re.compile(r"\b(?:drop|reject)\b|^:(?:INPUT|OUTPUT) DROP|-j (?:DROP|REJECT)\b")
_QUOTED = re.compile(r'"[^"]*"')


def read_firewall() -> Firewall:
    """Raises Unread if a rule may have been missed."""
    found: list[tuple[str, bool]] = []
    has_nft = is_installed("nft")
    if has_nft:
        found += parse_nft(output_of("nft", "--stateless", "--terse", "list", "ruleset"))
    elif not is_installed("iptables-save"):
        raise Unread("neither nft nor iptables-save is installed")
    for prefix in ("ip", "ip6"):
        # nft shows the rules of iptables-nft too. To ask for legacy tables that are not there would load their module.
        if not has_nft:
            found += parse_iptables(output_of(f"{prefix}tables-save"), ipv6=prefix == "ip6")
        elif lines_of(f"/proc/net/{prefix}_tables_names"):
            found += parse_iptables(output_of(f"{prefix}tables-legacy-save"), ipv6=prefix == "ip6")
    return Firewall(drops=tuple(rule for rule, _ in found), filters_ipv6_output=any(may for _, may in found))


def parse_nft(text: str) -> Iterator[tuple[str, bool]]:
    """Each rule that drops, and whether it may meet IPv6 on its way out."""
    for family, table, body in re.findall(r"(?ms)^table (\S+) (\S+) \{(.*?)^\}", text):
        sees_output = family in ("ip6", "inet", "netdev") and bool(re.search("hook (output|postrouting|egress)", body))
        for chain, rules in re.findall(r"(?ms)^\tchain (\S+) \{(.*?)^\t\}", body):
            inward = bool(re.search("hook (input|prerouting|ingress)", rules))
            for rule in () if "hook forward" in rules else rules.splitlines():
                if _DROPS.search(_QUOTED.sub("", rule)) or "REJECT" in rule:
                    yield f"{family} {table} {chain}: {rule.strip()}", sees_output and not inward


def parse_iptables(text: str, *, ipv6: bool) -> Iterator[tuple[str, bool]]:
    for line in text.splitlines():
        if _DROPS.search(_QUOTED.sub("", line)) and not line.startswith(("#", "-A FORWARD ")):
            inward = line.startswith(("-A INPUT ", "-A PREROUTING ", ":INPUT "))
            yield f"{'ip6' if ipv6 else 'ip'}tables {line}", ipv6 and not inward

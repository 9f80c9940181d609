"""The firewall and policy rules that the device's kernel holds, as its own tools print them."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct, field

NFT, NFT_TEXT, IPSET = "nft", "nft-text", "ipset"
IPTABLES = ("iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy")
POLICY = ("ip-rule", "ip6-rule")

COMMANDS = {
    NFT: "nft -j list ruleset",
    NFT_TEXT: "nft --handle --stateless --terse list ruleset",
    **{source: f"{source}-save" for source in IPTABLES},
    IPSET: "ipset save",
    POLICY[0]: "ip -4 -j rule",
    POLICY[1]: "ip -6 -j rule",
}
"""By source. `nft-text` is for quoting a rule by its handle, and leaves out the elements of named sets."""


class LoadedRules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each source is in one of the three."""

    texts: dict[str, str]
    missing: tuple[str, ...] = ()
    """Its program is not installed, so no hook could call that either."""
    unread: dict[str, str] = field(default_factory=dict)
    """Why there may be rules that the lab did not get."""


def nft_objects(loaded: LoadedRules) -> list[tuple[str, dict[str, Any]]]:
    """Each table, chain, rule, set and so on, with its kind. Raises ValueError if nft printed no valid JSON."""
    listed = json.loads(loaded.texts.get(NFT) or '{"nftables": []}')["nftables"]
    return [(kind, each) for item in listed for kind, each in item.items() if kind != "metainfo"]


def quote_nft_rule(loaded: LoadedRules, rule: Mapping[str, Any]) -> str:
    """As in `inet ks out: tcp dport 25 accept`."""
    text = _by_handle(loaded.texts.get(NFT_TEXT, "")).get((rule["family"], rule["table"], rule.get("handle")))
    return f"{rule['family']} {rule['table']} {rule['chain']}: {text or json.dumps(rule.get('expr'))}"


@lru_cache(maxsize=4)
def _by_handle(text: str) -> dict[tuple[str, str, int | None], str]:
    found: dict[tuple[str, str, int | None], str] = {}
    family = table = ""
    for line in text.splitlines():
        if head := re.match(r"table (\S+) (\S+) \{", line):
            family, table = head.groups()
        elif rule := re.fullmatch(r"\t\t(.*) # handle (\d+)", line):
            found[family, table, int(rule[2])] = rule[1]
    return found

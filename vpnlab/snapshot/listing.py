"""The commands that list a machine's network, and the snapshot that their outputs make. Nothing here does I/O.

The lab runs the same commands on its device, to see what a config's hooks add.
"""

import json
import re
from collections.abc import Iterator, Mapping
from ipaddress import ip_network
from typing import Any

from vpnlab.base.errors import HostError
from vpnlab.base.keys import without_keys
from vpnlab.snapshot.file import FORMAT, MAIN_TABLE, SOURCES, End, Link, Names, Route, Snapshot, checksum
from vpnlab.snapshot.rules import IPTABLES_TABLE, NFT_TABLE

_SYSCTLS = (
    *("ipv4/ip_forward", "ipv4/ip_nonlocal_bind", "ipv4/tcp_fwmark_accept", "ipv[46]/fwmark_reflect"),
    "ipv4/ip_unprivileged_port_start",
    *(f"ipv4/conf/*/{name}" for name in ("forwarding", "bc_forwarding", "rp_filter", "src_valid_mark", "proxy_arp")),
    *(f"ipv4/conf/*/{name}" for name in ("arp_ignore", "arp_announce", "arp_filter", "route_localnet", "accept_local")),
    *(f"ipv6/conf/*/{name}" for name in ("forwarding", "disable_ipv6", "proxy_ndp")),
    *("ipv4/conf/*/accept_source_route", "ipv6/conf/*/seg6_enabled", "ipv6/conf/*/rpl_seg_enabled"),
)
_ROUTE_TYPES: dict[str, Any] = {"1": "unicast", "6": "blackhole", "7": "unreachable", "8": "prohibit", "9": "throw"}
_BY_KERNEL = "2"
_OVS_DATAPATH = "ovs-system"
"""The master of all ports of Open vSwitch. The kernel does not know their bridges, so each may send by any of them."""
_BASE_CHAIN = re.compile(r"(?m)^\tchain (\S+) \{\n(?:\t\tcomment .*\n)?\t\ttype ")
_BUILT_IN_CHAINS = {"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}
_RULE_AS_EXPRESSIONS = re.compile(r"(?m)^(?P<table>ip6? \S+) .*\n(?P<expressions>(?:  \[.*\n)*)")
_ONLY_NFT_MAKES = re.compile(
    r"\[ lookup|\[ cmp [lg]t|network header.*\n  \[ range"
    r"|\[ payload load \S+ @ (?!network header \+ (?:6|7|8|9|12|16|24) |transport header \+ (?:0|1|2|13) )"
)
"""Matches the expressions that only nft makes: a set lookup, a comparison, or a header field that iptables lacks.
iptables would list such a rule without that match, and give no warning."""


def _if_installed(program: str, arguments: str = "") -> str:
    return f"if command -v {program} >/dev/null; then {program} {arguments}; fi"


def _iptables(family: str) -> dict[str, str]:
    """Return the commands that list one family's iptables rules, from the nft and the legacy back end.

    The legacy one is asked only if it is in use, because asking would load its kernel module. The nft one stops at a
    rule that it cannot read, so each table is listed separately, and one that fails is left to `nft`.
    """
    nft, legacy, any_kind = (f"{family}tables{kind}-save" for kind in ("-nft", "-legacy", ""))
    is_nft = f"{any_kind} --version 2>/dev/null | grep -q nf_tables"
    each_table = (
        "for table in filter mangle nat raw security; do "
        'if saved=$($save -t $table); then printf "%s\\n" "$saved"; else command -v nft >/dev/null || exit; fi; done'
    )
    return {
        f"{family}tables": f"if {is_nft}; then save={any_kind}; else save={nft}; fi; "
        f"if command -v $save >/dev/null; then {each_table}; fi",
        f"{family}tables-legacy": f"if grep -qs . /proc/net/{family}_tables_names; then "
        f"if {is_nft}; then {legacy}; else {any_kind}; fi; fi",
    }


COMMANDS = {
    # In one listing, nft 1.0.6 leaves out an iptables target such as DNAT if it has shown it for the other IP version.
    # So the whole listing gives only the order of the tables of `ip` and `ip6`, and each is listed again.
    "nft": _if_installed("nft", " && nft ".join(f"--stateless list ruleset {each}" for each in ("", "ip", "ip6"))),
    "nft-expressions": _if_installed("nft", r"--debug=netlink list ruleset | sed -En '/^(ip6? |  \[|$)/p'"),
    **_iptables("ip"),
    **_iptables("ip6"),
    "ipset": _if_installed("ipset", "save"),
    "ip-rule": "ip -4 -N rule",
    "ip6-rule": "if [ -e /proc/net/if_inet6 ]; then ip -6 -N rule; fi",
    "links": "ip -details -json address",
    "ip-route": "ip -4 -N -json route show table all",
    "ip6-route": "ip -6 -N -json route show table all",
    "sysctls": f"cd /proc/sys/net; grep -sH . {' '.join(_SYSCTLS)}; true",
    "resolv.conf": "grep -sE '^(nameserver|search|domain|options)' /etc/resolv.conf; true",
    "nsswitch": "grep -s '^hosts:' /etc/nsswitch.conf; true",
    "hooks": "for name in $(sed -n 's/^ *\\([^:]*\\):.*/\\1/p' /proc/net/dev); do "
    r"""grep -asiHE '^\s*(\[Peer|(Pre|Post)Up\s*=)' "/etc/wireguard/$name.conf"; done; true""",
    "resolved": "if [ -S /run/systemd/resolve/io.systemd.Resolve ]; then echo runs; fi",
}


def snapshot_of(outputs: Mapping[str, str]) -> Snapshot:
    """Make a snapshot of what each of `COMMANDS` printed."""
    texts = {name: without_keys(text) for name, text in outputs.items()}
    rules: dict[str, str] = {source: texts[source] for source in SOURCES}
    for source in ("iptables", "ip6tables", "iptables-legacy", "ip6tables-legacy"):
        rules[source] = re.sub(r"\[\d+:\d+\]$", "[0:0]", "".join(_used_tables(rules[source])), flags=re.MULTILINE)
    if not texts["nft"] and re.search(r"(?m)^# Table .* incompatible", texts["iptables"] + texts["ip6tables"]):
        raise HostError("No snapshot was taken, because some rules can be listed only by nft. Install nftables.")
    of_nft = set(_tables_with_rules_of_nft(texts["nft-expressions"]))
    tables = {(table["family"], table["name"]): table for table in NFT_TABLE.finditer(texts["nft"])}
    rules["nft"] = "".join(table[0] for table in tables.values() if not _is_of_iptables(table, of_nft, texts, rules))
    asks_resolved = "127.0.0.53" in texts["resolv.conf"] or ("resolve" in texts["nsswitch"].split())
    return Snapshot(
        format=FORMAT,
        links=tuple(_link(each, texts["hooks"]) for each in json.loads(texts["links"]) if each),
        routes=(*_routes(texts["ip-route"], "0.0.0.0/0"), *_routes(texts["ip6-route"], "::/0")),
        names=Names(
            resolv_conf=tuple(texts["resolv.conf"].splitlines()),
            nsswitch_hosts=" ".join(texts["nsswitch"].split()[1:]),
            systemd_resolved=asks_resolved and bool(texts["resolved"]),
        ),
        sysctls={name: int(value) for name, _, value in (x.rpartition(":") for x in texts["sysctls"].splitlines())},
        rules=rules,
        end=End(complete=True),
    )


def _used_tables(saved: str) -> Iterator[str]:
    """Yield each table of iptables-save that has a rule, a chain of the user's, or a policy other than ACCEPT."""
    return (table[0] for table in IPTABLES_TABLE.finditer(saved) if re.search(r"(?m)^-A |^:\S+ (?!ACCEPT)", table[0]))


def _tables_with_rules_of_nft(listing: str) -> Iterator[str]:
    """Yield the family and name of each table with a rule that iptables did not make. A rule that iptables made always
    has a counter."""
    for rule in _RULE_AS_EXPRESSIONS.finditer(listing):
        if "[ counter " not in rule["expressions"] or _ONLY_NFT_MAKES.search(rule["expressions"]):
            yield rule["table"]


def _is_of_iptables(table: re.Match[str], of_nft: set[str], texts: Mapping[str, str], rules: dict[str, str]) -> bool:
    """Whether iptables has listed all of this table. If it has listed only a part, drop that from `rules`."""
    source = {"ip": "iptables", "ip6": "ip6tables"}.get(table["family"], "")
    if not source or f"*{table['name']}" not in texts[source].splitlines():
        return False
    if f"{table['family']} {table['name']}" not in of_nft and set(_BASE_CHAIN.findall(table[0])) <= _BUILT_IN_CHAINS:
        return True
    rules[source] = IPTABLES_TABLE.sub(lambda each: "" if each["name"] == table["name"] else each[0], rules[source])
    return False


def _link(found: Mapping[str, Any], hooks: str) -> Link:
    lines = re.findall(rf"(?m)^/etc/wireguard/{re.escape(found['ifname'])}\.conf:(.*)", hooks)
    kind = found.get("linkinfo", {}).get("info_kind", "")
    datapath = _OVS_DATAPATH if kind == "openvswitch" and found["ifname"] != _OVS_DATAPATH else ""
    return Link(
        name=found["ifname"],
        kind=kind,
        master=found.get("master", ""),
        lower="" if kind == "veth" else found.get("link") or datapath,
        addresses=tuple(f"{each['local']}/{each['prefixlen']}" for each in found["addr_info"] if "local" in each),
        hooks=tuple(checksum(x.partition("=")[2]) for x in lines if x.strip()[0] != "[") if lines else None,
    )


def _routes(listing: str, everywhere: str) -> Iterator[Route]:
    """Yield all routes except those that the kernel makes for the machine's own addresses.

    A `Route` is for all packets, so one that refuses only those of some source or TOS is left out too.
    """
    for found in json.loads(listing or "[]"):
        kind: Any = _ROUTE_TYPES.get(found.get("type", "1"))
        if kind not in ("unicast", "throw") and found.keys() & {"from", "tos"}:
            continue
        for hop in found.get("nexthops", [found]) if kind and found.get("protocol") != _BY_KERNEL else ():
            yield Route(
                destination=everywhere if found["dst"] == "default" else str(ip_network(found["dst"], strict=False)),
                type=kind,
                link=hop.get("dev", "") if kind == "unicast" else "",
                gateway=hop.get("gateway", ""),
                table=int(found.get("table", MAIN_TABLE)),
                metric=found.get("metric", 0),
            )

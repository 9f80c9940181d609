"""Takes a snapshot with commands that only read. The lab runs the same commands to see what a config's hooks add.

To see which rules a service has saved, its file is loaded in an empty network namespace.
"""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from ipaddress import ip_network
from typing import Any

from msgspec import structs

from vpnlab.base.diverting import diverting_filters, outgoing_policies
from vpnlab.base.errors import HostError
from vpnlab.base.keys import without_keys
from vpnlab.base.programs import search_path
from vpnlab.snapshot.boot import SERVICES, Boot, Service, doubts, unloaded, unsaved
from vpnlab.snapshot.file import FORMAT, MAIN_TABLE, SOURCES, End, Link, Names, Route, Snapshot, checksum
from vpnlab.snapshot.resolved import LISTINGS, with_upstreams
from vpnlab.snapshot.rules import IPTABLES_TABLE, NFT_TABLE, Part, fixed_sets, listed_parts
from vpnlab.snapshot.tc import filter_places

_WAIT_S = 120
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
    "nft": _if_installed("nft", "--stateless list ruleset"),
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
_OF_FIREWALL = [name for name in COMMANDS if name.startswith(("nft", "ipset")) or "tables" in name]
_CONFIGS = "find -L /etc/wireguard -maxdepth 1 -name '*.conf' 2>/dev/null; true"
# The folder's own time tells of a config that was deleted or renamed, and a file's ctime cannot be set back.
_CHANGED = (
    "find -L /etc/wireguard -maxdepth 1 \\( -name '*.conf' -o -path /etc/wireguard \\) "
    "-newerct @$(sed -n 's/^btime //p' /proc/stat) 2>/dev/null; true"
)
# Each namespace's files in /proc have inodes of their own. Unlike /proc/1/ns, they need no right to trace PID 1.
_IS_A_MACHINE = "if [ ! -e /proc/1/net/dev ] || [ /proc/1/net/dev -ef /proc/self/net/dev ]; then echo yes; fi"
# In a container without systemd, all rules are newer than the boot, so its time tells nothing.
_HAS_BOOTED = "if [ -d /run/systemd/system ] || grep -qsx kthreadd /proc/2/comm; then echo yes; fi"
# A masked unit keeps its links.
_ENABLED = (
    "if [ -d /run/systemd/system ]; then echo systemd; for unit in /etc/systemd/system/*.wants/* "
    "/etc/systemd/system/*.requires/* /usr/lib/systemd/system/*.wants/*; do "
    '[ "/etc/systemd/system/${unit##*/}" -ef /dev/null ] || echo "${unit##*/}"; done; fi'
)
# The files apply in the order of their names, and one in /etc hides any of the same name.
_SAVED_SYSCTLS = (
    "folders='/etc/sysctl.d /usr/local/lib/sysctl.d /usr/lib/sysctl.d'; "
    "ls $folders 2>/dev/null | grep '\\.conf$' | sort -u | while read -r name; do for folder in $folders; do "
    'if [ -e "$folder/$name" ]; then grep -as net "$folder/$name"; break; fi; done; done; true'
)
# The network manager puts links into zones as they come up, so those are no difference.
_FIREWALLD_CHANGED = (
    "settings() { for each in zones policies; do firewall-cmd $1 --list-all-$each || echo failed $1; done 2>&1 | "
    "sed -E '/^ *interfaces:/d; s/ \\([a-z, ]*\\)$//'; "
    "for set in $(firewall-cmd $1 --get-ipsets); do firewall-cmd $1 --ipset=$set --get-entries | sort; done; }; "
    '[ "$(settings)" = "$(settings --permanent)" ] || echo firewalld'
)


def take_snapshot() -> Snapshot:
    if os.geteuid() != 0:
        raise HostError('Only root can read the firewall. Run `sudo "$(command -v vpnlab)" snapshot`.')
    outputs = {name: _output(name, command) for name, command in COMMANDS.items()}
    snapshot, boot = snapshot_of(outputs), Boot()
    found_bypasses = (without_keys(each)[:200] for each in _bypasses(snapshot, outputs))
    snapshot = structs.replace(snapshot, bypasses=tuple(dict.fromkeys(found_bypasses)))
    if snapshot.names.systemd_resolved:
        listings = {name: _output("systemd-resolved's settings", command) for name, command in LISTINGS.items()}
        snapshot = structs.replace(snapshot, names=with_upstreams(snapshot.names, listings, snapshot.links))
    if not _output("namespaces", _IS_A_MACHINE):
        return snapshot  # a bare network namespace never boots or reloads, so its rules stand as given files do
    if _output("boot", _HAS_BOOTED):
        boot, has_configs = _boot_of(snapshot, outputs), bool(_output("configs", _CONFIGS))
        changed = has_configs and bool(_output("configs", _CHANGED))
        found = doubts(snapshot, boot, configs_changed=changed, has_configs=has_configs)
        snapshot = structs.replace(snapshot, doubts=tuple(found))
    return structs.replace(snapshot, unsaved=tuple(unsaved(snapshot, boot)), unloaded=tuple(unloaded(snapshot, boot)))


def _bypasses(snapshot: Snapshot, outputs: Mapping[str, str]) -> Iterator[str]:
    """Yield what may send packets by another way than the rules and routes of the snapshot say."""
    shapers = [link.name for link in snapshot.links if link.kind == "ifb"]
    try:
        places = list(filter_places())
    except OSError as error:
        raise HostError(f"No snapshot was taken, because the tc filters could not be listed: {error}") from None
    for link, parent, _ in places:
        show = f"tc filter show dev {shlex.quote(link)} parent {parent >> 16:x}:{parent & 0xFFFF:x}; true"
        listing = _output("tc filters", show)
        for each in diverting_filters(listing, shapers, marks=True) if listing else ["install tc to have it read"]:
            yield f"tc filter on {link} ({each})"
    yield from (f"XDP program on {each['ifname']}" for each in json.loads(outputs["links"]) if "xdp" in each)
    for network, policy in outgoing_policies(_output("IPsec policies", "ip xfrm policy list nosock; true")):
        if " tmpl " in policy:
            yield f"IPsec policy for {network}"
    for name in ("ip-route", "ip6-route"):
        for route in json.loads(outputs[name] or "[]"):
            if any("encap" in hop for hop in (route, *route.get("nexthops", ()))):
                yield f"route to {route['dst']} with `encap`"
    if _output("multicast routing", "grep -svx 0 /proc/sys/net/ipv[46]/conf/all/mc_forwarding; true"):
        yield "multicast routing"


def _boot_of(snapshot: Snapshot, outputs: Mapping[str, str]) -> Boot:
    units, has_firewalld = _output("services", _ENABLED).split(), "table inet firewalld " in snapshot.rules["nft"]
    # A saved rule may name a link that is there before the network starts. In a container that is a veth.
    early = [x.name for x in snapshot.links if not x.kind or (x.kind == "veth" and x.name in snapshot.uplinks)]
    return Boot(
        enabled={unit.removesuffix(".service") for unit in units} if units else None,
        saved={service.name: _saved_by(service, outputs, early) for service in SERVICES},
        sysctls=_output("sysctl.d", _SAVED_SYSCTLS),
        changed_daemons=_output("firewalld", _FIREWALLD_CHANGED).split() if has_firewalld else (),
    )


def _saved_by(service: Service, outputs: Mapping[str, str], links: list[str]) -> list[Part]:
    """Return the firewall's parts that the service would load. There are none if its file cannot be tried."""
    listings = (f"({COMMANDS[name]}); printf '\\0'" for name in _OF_FIREWALL)
    stand_ins = (f"ip tuntap add dev {shlex.quote(name)} mode tap" for name in links if name != "lo")
    script = "\n".join([*stand_ins, f"({service.loads}) >/dev/null", *listings])
    texts = _output(service.name, f"unshare --net sh -c {shlex.quote(script)}; true").split("\0")[:-1]
    if len(texts) != len(_OF_FIREWALL):
        return []
    loaded = snapshot_of({**outputs, **dict(zip(_OF_FIREWALL, texts, strict=True))})
    return [*(part for part in listed_parts(loaded) if part[0] in _OF_FIREWALL), *fixed_sets(loaded)]


def _output(name: str, command: str) -> str:
    environment = {"PATH": search_path(), "LC_ALL": "C"}
    try:
        done = subprocess.run(
            ["sh", "-c", command], capture_output=True, stdin=subprocess.DEVNULL, env=environment, timeout=_WAIT_S
        )
    except subprocess.TimeoutExpired:
        raise HostError(f"No snapshot was taken: listing {name} did not end within {_WAIT_S} s.") from None
    output, error = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
    if done.returncode:
        raise HostError(f"No snapshot was taken, because {name} could not be listed: {without_keys(error.strip())}")
    return output


def snapshot_of(outputs: Mapping[str, str]) -> Snapshot:
    """Make a snapshot of what each of `COMMANDS` printed."""
    texts = {name: without_keys(text) for name, text in outputs.items()}
    rules: dict[str, str] = {source: texts[source] for source in SOURCES}
    for source in ("iptables", "ip6tables", "iptables-legacy", "ip6tables-legacy"):
        rules[source] = re.sub(r"\[\d+:\d+\]$", "[0:0]", "".join(_used_tables(rules[source])), flags=re.MULTILINE)
    if not texts["nft"] and re.search(r"(?m)^# Table .* incompatible", texts["iptables"] + texts["ip6tables"]):
        raise HostError("No snapshot was taken, because some rules can be listed only by nft. Install nftables.")
    of_nft = set(_tables_with_rules_of_nft(texts["nft-expressions"]))
    rules["nft"] = "".join(
        table[0] for table in NFT_TABLE.finditer(texts["nft"]) if not _is_of_iptables(table, of_nft, texts, rules)
    )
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
    return Link(
        name=found["ifname"],
        kind=kind,
        master=found.get("master", ""),
        lower="" if kind == "veth" else found.get("link") or "",
        addresses=tuple(f"{each['local']}/{each['prefixlen']}" for each in found["addr_info"] if "local" in each),
        hooks=tuple(checksum(x.partition("=")[2]) for x in lines if x.strip()[0] != "[") if lines else None,
    )


def _routes(listing: str, everywhere: str) -> Iterator[Route]:
    """Yield all routes except those that the kernel makes for the machine's own addresses."""
    for found in json.loads(listing or "[]"):
        kind: Any = _ROUTE_TYPES.get(found.get("type", "1"))
        for hop in found.get("nexthops", [found]) if kind and found.get("protocol") != _BY_KERNEL else ():
            yield Route(
                destination=everywhere if found["dst"] == "default" else str(ip_network(found["dst"], strict=False)),
                type=kind,
                link=hop.get("dev", "") if kind == "unicast" else "",
                gateway=hop.get("gateway", ""),
                table=int(found.get("table", MAIN_TABLE)),
                metric=found.get("metric", 0),
            )

"""Turns a snapshot's rules into those that the lab's device loads. Nothing here does I/O.

The lab starts the tunnel itself. So whatever wg-quick and the config's hooks had added to the machine is taken out
first. Those rules would otherwise be loaded twice, and would seem to protect the machine at boot and after a stop.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from functools import partial
from itertools import product

from msgspec import structs

from vpnlab.snapshot.file import Route, Snapshot

NFT_TABLE = re.compile(r"(?ms)^table (?P<family>\w+) (?P<name>\S+) \{[^\n]*\n.*?^\}\n")
IPTABLES_TABLE = re.compile(r"(?ms)^\*(?P<name>\w+)\n.*?^COMMIT\n")

Part = tuple[str, str, str]
"""One rule, chain, table, route or setting: its tool, the table and chain that it is in, and its text."""

_NFT_CHAIN = re.compile(r"(?ms)^\tchain (?P<name>\S+) \{\n(?P<body>.*?)^\t\}\n")
_NFT_SET = re.compile(r"(?ms)^\t(?:set|map) (?P<name>\S+) \{\n(?P<body>.*?)^\t\}\n")
_IPSET_NOTES = re.compile(r' comment "[^"]*"| (?:packets|bytes) \d+')
_WG_QUICK_POLICY = re.compile(r"not from all fwmark (0x\w+) lookup (\d+)")
_STOCK_POLICY = {"0:\tfrom all lookup 255", "32766:\tfrom all lookup 254", "32767:\tfrom all lookup 253"}
_BY_INDEX = re.compile(r'"[^"\n]*"|\b(?P<key>[io]if)(?= (?:!= )?["{@]| vmap | map | \. |$)', re.MULTILINE)
_BLOCKS = re.compile(
    r"\b(?:drop|reject|jump|goto|blackhole|unreachable|prohibit)\b|^:\S+ DROP"
    r"| -[jg] (?!(?:ACCEPT|RETURN|MASQUERADE|[SD]NAT|REDIRECT|TCPMSS|(?:NF)?LOG|(?:CONN)?MARK)(?: |$))"
)
_SENDS = re.compile(
    r'(?m)^[^"\n]*(?:"[^"\n]*"[^"\n]*)*?\b(?:fwd|dup) (?:ip6? )?to (?:\S+ device )?(?:"(?P<link>[^"]*)")?.*'
)
_DEVICES = re.compile(
    r"(?m)^(?P<before>\t\t(?:type \w+ hook \w+ )?)"
    r'(?P<devices>device "[^"]*"|devices = \{.*?\})(?P<after>.*)'
)
_BY_NAME = re.compile(r'(?<!\. )(?P<key>\b[io]ifname (?:!= )?)(?P<names>"[^"\n]*"|\{[^}\n]*\}|@[\w./-]+)')
_GIVEN_EGRESS = re.compile(
    r"#.*|\btable\s+(?:netdev\s+(?P<table>[^\s{]+)|\w+)|\bchain\s+(?P<chain>[^\s{]+)\s*\{\s*type\s+filter\s+"
    r'hook\s+egress\s+(?P<devices>device "?[\w.-]+"?|devices = \{[^{}#\n]*\})'
)


def parts_of(snapshot: Snapshot) -> Counter[Part]:
    return Counter(listed_parts(snapshot))


def listed_parts(snapshot: Snapshot) -> Iterator[Part]:
    for table in NFT_TABLE.finditer(snapshot.rules["nft"]):
        place = f"{table['family']} {table['name']}"
        yield "nft", place, ""
        for chain in _NFT_CHAIN.finditer(table[0]):
            yield from (("nft", f"{place} {chain['name']}", line) for line in ("", *chain["body"].splitlines()))
    for source, text in snapshot.rules.items():
        if "tables" in source:
            tables = IPTABLES_TABLE.finditer(text)
            yield from (_of_iptables(source, each, line) for each in tables for line in each[0].splitlines()[1:-1])
        elif source != "nft":
            yield from (_of_list(source, line) for line in text.splitlines())
    yield from map(_of_route, snapshot.routes)
    yield from (("sysctl", name, str(value)) for name, value in snapshot.sysctls.items())


def fixed_sets(snapshot: Snapshot) -> Iterator[Part]:
    """Yield each set, map and ipset that neither packets nor time change, with its members in a fixed order.

    The analysis of the firewall takes the others to hold anything.
    """
    for table in NFT_TABLE.finditer(snapshot.rules["nft"]):
        for found in _NFT_SET.finditer(table[0]):
            if not re.search(r"(?m)^\t\t(?:timeout|flags .*(?:dynamic|timeout))", found["body"]):
                members = sorted(map(str.strip, re.split(r"[,{}]", found["body"].partition("elements = ")[2])))
                yield "set", f"{table['family']} {table['name']} {found['name']}", ",".join(filter(None, members))
    ipsets, entries = _IPSET_NOTES.sub("", snapshot.rules["ipset"]), defaultdict(list)
    written = {name for text in snapshot.rules.values() for name in re.findall(r"--(?:add|del)-set (\S+)", text)}
    for name, entry in re.findall(r"(?m)^add (\S+) (.*)", ipsets):
        entries[name].append(entry)
    for name, options in re.findall(r"(?m)^create (\S+) (.*)", ipsets):
        if name not in written and "timeout" not in options.split():
            yield "set", name, ",".join(sorted(entries[name]))


def _of_iptables(source: str, table: re.Match[str], line: str) -> Part:
    return source.removesuffix("-legacy"), table["name"], line


def _of_list(source: str, line: str) -> Part:
    """Return a policy rule or an ipset line without its priority or options, which may differ each time a hook runs."""
    is_new_set = line.startswith("create ")
    return source, "", " ".join(line.split()[:2]) if is_new_set else line.rpartition("\t")[2].strip()


def _of_route(route: Route) -> Part:
    return "route", str(route.table), f"{route.type} {route.destination}"


def without(snapshot: Snapshot, parts: Counter[Part]) -> Snapshot:
    """Return the snapshot with each part removed as many times as `parts` counts it.

    A chain or table stays if it still holds something else, or if a rule jumps to it. A sysctl gets the kernel's
    default, 0, because a new namespace would otherwise inherit the value from the machine that runs the lab.
    """
    left = parts.copy()

    def keeps(part: Part) -> bool:
        left[part] -= 1
        return left[part] < 0

    def of_nft(table: re.Match[str]) -> str:
        place = f"{table['family']} {table['name']}"

        def of_chain(chain: re.Match[str]) -> str:
            lines = chain["body"].splitlines()
            kept = [x for x in lines if x.startswith("\t\ttype ") or keeps(("nft", f"{place} {chain['name']}", x))]
            return "\n".join([f"\tchain {chain['name']} {{", *kept, "\t}\n"])

        def if_needed(chain: re.Match[str]) -> str:
            has_rules = re.search(r"(?m)^\t\t(?!type )", chain["body"])
            is_target = re.search(rf"(?:jump|goto) {re.escape(chain['name'])}[\s,]", text)
            return chain[0] if has_rules or is_target or not parts["nft", f"{place} {chain['name']}", ""] else ""

        text = _NFT_CHAIN.sub(of_chain, table[0])
        text = _NFT_CHAIN.sub(if_needed, text)
        return text if _NFT_CHAIN.search(text) or not parts["nft", place, ""] else ""

    def of_iptables(source: str, table: re.Match[str]) -> Iterator[str]:
        lines = table[0].splitlines()[1:-1]
        rules = [line for line in lines if not line.startswith(":") and keeps(_of_iptables(source, table, line))]
        words = {word for rule in rules for word in rule.split()}
        yield f"*{table['name']}"
        for line in (each for each in lines if each.startswith(":")):
            name, _, policy = line[1:].partition(" ")
            if not parts[_of_iptables(source, table, line)] or (policy.startswith("-") and name in words):
                yield line
            elif not policy.startswith("-"):
                yield f":{name} ACCEPT [0:0]"
        yield from (*rules, "COMMIT")

    rules = {}
    for source, text in snapshot.rules.items():
        if source == "nft":
            rules[source] = NFT_TABLE.sub(of_nft, text)
        elif "tables" in source:
            rules[source] = IPTABLES_TABLE.sub(lambda each: "\n".join([*of_iptables(source, each), ""]), text)  # noqa: B023
        else:
            rules[source] = "".join(f"{line}\n" for line in text.splitlines() if keeps(_of_list(source, line)))
    return structs.replace(
        snapshot,
        rules=rules,
        routes=tuple(route for route in snapshot.routes if route.is_default or keeps(_of_route(route))),
        sysctls={name: x if keeps(("sysctl", name, str(x))) else 0 for name, x in snapshot.sysctls.items()},
    )


def without_wg_quick(snapshot: Snapshot) -> Snapshot:
    """Take out the tables, rules and policy rules that wg-quick makes for a full tunnel."""
    rules = dict(snapshot.rules)
    rules["nft"] = NFT_TABLE.sub(lambda table: "" if table["name"].startswith("wg-quick-") else table[0], rules["nft"])
    own: Counter[Part] = Counter()
    for part, count in parts_of(snapshot).items():
        source, _, text = part
        policy = _WG_QUICK_POLICY.fullmatch(text)
        if '--comment "wg-quick(8) rule for ' in text:
            own[part] = count
        elif policy and int(policy[1], 16) == int(policy[2]) and _leads_to_tunnel(snapshot, int(policy[2])):
            own[part] = own[source, "", "from all lookup 254 suppress_prefixlength 0"] = count
    return without(structs.replace(snapshot, rules=rules), own)


def overtaken_policy(snapshot: Snapshot) -> Iterator[tuple[str, str, str]]:
    """Yield each of wg-quick's policy rules that comes after a rule added by something else, the last one first.

    Each item is the option `-4` or `-6`, the priority and the rule's text. wg-quick puts its rules before all existing
    ones, so a rule that is ahead of them was added after the tunnel came up.
    """
    others = without_wg_quick(snapshot).rules
    for option, source in (("-4", "ip-rule"), ("-6", "ip6-rule")):
        lines, kept = snapshot.rules[source].splitlines(), set(others[source].splitlines())
        first = next((at for at, line in enumerate(lines) if line in kept and line not in _STOCK_POLICY), len(lines))
        for line in reversed(lines[first:]):
            if line not in kept:
                priority, _, rule = line.partition(":")
                yield option, priority, rule.strip()


def _leads_to_tunnel(snapshot: Snapshot, table: int) -> bool:
    """Return whether no route of the table uses an uplink. An empty table counts, as a killed tunnel leaves one."""
    return all(route.link not in snapshot.uplinks for route in snapshot.routes if route.table == table)


def is_firewall_rule(part: Part) -> bool:
    source, _, text = part
    return text.startswith("-A ") if "tables" in source else source == "nft" and bool(text)


def with_empty_chains(snapshot: Snapshot) -> Snapshot:
    """Keep the firewall's tables, chains and sets, but no rule, and no policy of nft that drops."""
    bare = without(snapshot, Counter({x: count for x, count in parts_of(snapshot).items() if is_firewall_rule(x)}))
    return structs.replace(
        bare, rules=bare.rules | {"nft": bare.rules["nft"].replace("policy drop;", "policy accept;")}
    )


def is_blocking(part: Part) -> bool:
    """Return whether the part may stop a packet. The name of a chain, such as `ufw-reject-input`, says nothing."""
    if part[0].endswith("-rule"):  # `ip -N` lists an action such as `prohibit` by its number
        return "lookup" not in part[2].split()
    return bool(_BLOCKS.search(part[2])) and not re.match(r":\S+ - ", part[2])


def blocking_parts(snapshot: Snapshot) -> list[Part]:
    """Return the rules, policies and routes that may stop a packet, but not those that `harden` wrote."""
    return [x for x in parts_of(snapshot) if is_blocking(x) and " vpnlab_killswitch " not in x[1]]


def rule_with_index_of(link: str, listing: str) -> str | None:
    """Return a rule that names the link by its index, and so can be loaded only while that link exists."""
    name = re.escape(f'"{link}"')
    found = re.search(rf"(?m)^.*\b[io]if (?:!= |v?map )?(?:\{{[^}}\n]*)?{name}.*", listing)
    return found[0].strip() if found else None


def unseen_forwarding(snapshot: Snapshot, uplink: str) -> str | None:
    """Return a line that sends packets out past the IP hooks, and that would do nothing on the lab's device.

    That is a flowtable in hardware, or a `fwd` or `dup` to a way out from the chain of a link that the device lacks.
    """
    outer = {name for each in {uplink, *snapshot.ways_out} for name in snapshot.beneath(each)}
    for table in NFT_TABLE.finditer(snapshot.rules["nft"]):
        if found := re.search(r"(?m)^\t(flowtable \S+) \{\n(?:\t\t.*\n)*?\t\tflags offload", table[0]):
            return found[1]
        hooked = {name for found in _DEVICES.finditer(table[0]) for name in _names_in(found)}
        for found in _SENDS.finditer(table[0]) if hooked - standing_for(uplink, snapshot) else ():
            if not found["link"] or found["link"] in outer:
                return found[0].strip()
    return None


def bypasses(snapshot: Snapshot, uplink: str) -> Iterator[str]:
    """Yield what the lab's device lacks, and what may lead packets around the tunnel.

    Beside the snapshot's own list, that is a mark from the ingress chain of another link.
    """
    yield from snapshot.bypasses
    for table in NFT_TABLE.finditer(snapshot.rules["nft"]):
        for chain in _NFT_CHAIN.finditer(table[0]):
            hook = _DEVICES.search(chain[0])
            if hook and "hook ingress" in hook["before"] and _names_in(hook) - standing_for(uplink, snapshot):
                reached = table[0] if re.search(r"\b(?:jump|goto) ", chain["body"]) else chain["body"]
                yield from (f"rule `{x.strip()}`" for x in re.findall(r".*\bmeta mark set .*", reached))


def rule_about_tunnel(snapshot: Snapshot, name: str, mark: int) -> str | None:
    """Return a rule of the firewall that names the tunnel or its mark, unless `harden` wrote it."""
    about = re.compile(rf"(?<![\w.-])(?:{re.escape(name)}|0x0*{mark:x})(?![\w.-])")
    rules = (part for part in parts_of(snapshot) if is_firewall_rule(part) and " vpnlab_killswitch " not in part[1])
    return next((text.strip() for _, _, text in rules if about.search(text)), None)


def standing_for(uplink: str, snapshot: Snapshot) -> set[str]:
    """Return the links whose chains the device's uplink gets.

    These are it and its carriers, unless a table filters one direction on only some of the ports of a bridge or bond.
    """
    beneath = {uplink, *snapshot.carriers(uplink)}
    for table, hook in product(NFT_TABLE.finditer(snapshot.rules["nft"]), ("hook ingress", "hook egress")):
        hooks = (found for found in _DEVICES.finditer(table[0]) if hook in found["before"])
        filtered = {name for found in hooks for name in _names_in(found)}
        if not snapshot.is_behind(uplink, filtered):
            beneath -= filtered
    return beneath


def _names_in(devices: re.Match[str]) -> set[str]:
    return set(re.findall(r'[^\s",{}]+', devices["devices"].partition(" ")[2].removeprefix("= ")))


def loadable_nft(text: str, uplink: str, beneath: Collection[str]) -> str:
    """Rewrite an nftables ruleset so that it works on the lab's device, which has only the uplink and `lo`.

    Links are matched by name and not by index. A chain on one of the links `beneath` the uplink moves to the uplink,
    and one on any other link loses its hook. The flags `owner` and `persist` are removed, because an owned table would
    vanish when the process that loads it exits.
    """

    def on_uplink(found: re.Match[str]) -> str:
        if not _names_in(found) & set(beneath):
            return found[0] if _names_in(found) == {"lo"} else ""
        devices = f'device "{uplink}"' if found["before"].strip() else f'devices = {{ "{uplink}" }}'
        return f"{found['before']}{devices}{found['after']}"

    text = _BY_INDEX.sub(lambda found: f"{found['key']}name" if found["key"] else found[0], text)
    text = re.sub(r"(?m)^(\t\ttype .*?)\biface_index\b", r"\1ifname", _DEVICES.sub(on_uplink, text))
    return re.sub(r"(?m)^\tflags (?:owner|persist)(?:, ?(?:owner|persist))?$", "", text)


def with_uplink_as_port(text: str, snapshot: Snapshot, uplink: str) -> str:
    """Make each rule of a bridge that names all the ports that lead out name the uplink too.

    On the device the uplink is itself the port, when the lab puts it in a bridge.
    """
    sets = {place: members for _, place, members in fixed_sets(snapshot)}

    def with_uplink(table: str, found: re.Match[str]) -> str:
        listed = sets.get(f"bridge {table} {found['names'].removeprefix('@')}", found["names"])
        names = re.findall(r'"([^"]*)"', listed)
        named = {link.name for link in snapshot.links if any(fnmatchcase(link.name, each) for each in names)}
        if uplink in named or not snapshot.is_behind(uplink, named):
            return found[0]
        return f'{found["key"]}{{ {listed.strip("{ }")}, "{uplink}" }}'

    return NFT_TABLE.sub(
        lambda x: _BY_NAME.sub(partial(with_uplink, x["name"]), x[0]) if x["family"] == "bridge" else x[0], text
    )


def given_egress(text: str, snapshot: Snapshot) -> Iterator[tuple[str, re.Match[str], set[str]]]:
    """Yield the egress chains of a user's file that name only the snapshot's links, each with its table and links."""
    table, known = None, {link.name for link in snapshot.links}
    for found in _GIVEN_EGRESS.finditer(text):
        if found[0].startswith("table"):
            table = found["table"]
        elif table and found["chain"] and _names_in(found) <= known:
            yield table, found, _names_in(found)


def with_egress_on_uplink(text: str, snapshot: Snapshot, uplink: str) -> str:
    """Put each such chain that sees all that leaves by the uplink on that link alone, as the device lacks the rest."""
    for _, found, links in reversed(list(given_egress(text, snapshot))):
        if snapshot.is_behind(uplink, links):
            text = f'{text[: found.start("devices")]}device "{uplink}"{text[found.end() :]}'
    return text


def policy_commands(listing: str) -> Iterator[str]:
    """Yield a command of `ip -batch` for each policy rule that a new machine lacks."""
    for line in listing.splitlines():
        if line.strip() and line.rstrip() not in _STOCK_POLICY:
            priority, _, rule = line.partition(":")
            yield f"rule add pref {priority} {rule.replace('[detached]', '').strip()}"

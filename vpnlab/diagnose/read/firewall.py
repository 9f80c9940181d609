"""Reads the firewall's tables, and picks out the rules that drop, mark or redirect packets."""

import re
from collections.abc import Iterator

from vpnlab.base.keys import without_keys
from vpnlab.diagnose.chains import Table, iptables_tables, nft_chain
from vpnlab.diagnose.observations import Firewall
from vpnlab.diagnose.read.system import Unreadable, is_installed, lines_of, output_of

_DROPS = re.compile(r"\b(?:drop|reject)\b|^:(?:INPUT|OUTPUT) DROP|-j (?:DROP|REJECT)\b")
_STEERS = re.compile(
    r"\b(?:(?:meta|ct) mark set|daddr set|dnat|redirect)\b|\b(?:MARK|DNAT|REDIRECT)\b|--restore-mark|--set-xmark"
)
_COPIES = re.compile(r'\b(?:dup|fwd) (?:ip6? )?to\b(?! (?:127\.0\.0\.1|::1) device "lo")|(?:-j |target "?)TEE\b')
"""Matches the rules that send a copy out. One for loopback, as `harden` makes them, stays on this machine."""
_OWN_HOOKS = ("output", "postrouting", "egress", None)
"""The hooks that the machine's outgoing packets pass. None stands for a chain with no hook, which a jump may reach."""
_ONLY_TO_ITSELF = re.compile(r"fib daddr type local|(?<!! )--dst-type LOCAL|daddr 127\.|(?<!! )-d 127\.")
"""Matches rules that apply only to traffic for this machine, such as Docker's rules for published ports."""
_CHECKS_REVERSE_PATH = re.compile(r"fib saddr[ .\w]* iif oif|-m rpfilter|match \"rpfilter")
_RESTORES_MARK = re.compile(r"meta mark set ct mark|--restore-mark")
_COPIES_MARK = re.compile(r"(?:meta mark set ct|ct mark set(?: meta)?) mark(?! (?:map|x?or|[|^<>+]))")
_SETS_MARK = re.compile(r'\bmark set\b|--(?:set-x?|or-|xor-|and-)mark|target "?MARK')
_VERSIONS = {"ip": (4,), "ip6": (6,), "inet": (4, 6), "netdev": (4, 6)}
_NFT_TABLE = re.compile(r"(?ms)^table (\S+) (\S+) \{(.*?)^\}")
_DORMANT = re.compile(r"(?m)^\tflags .*\bdormant\b")
_NFT_CHAIN = re.compile(r"(?ms)^\tchain (\S+) \{(.*?)^\t\}")
_QUOTED = re.compile(r'"[^"]*"')


def read_firewall() -> Firewall:
    """Read the nftables and iptables rules. Raise Unreadable if a program that lists them fails, or there is none."""
    has_nft = is_installed("nft")
    if not has_nft and not is_installed("iptables-save"):
        raise Unreadable("neither nft nor iptables-save is installed")
    # Keys are hidden first, because one in a comment would no longer be recognised once the rule is cut short.
    text = without_keys(_nft_listing()) if has_nft else ""
    found, steers = list(parse_nft(text)), list(steering_in_nft(text))
    tables, early = list(nft_tables(text)), list(steering_in_nft(text, "prerouting"))
    for prefix in ("ip", "ip6"):
        # nft shows the rules of iptables-nft too. To ask for legacy tables that are not there would load their module.
        if not has_nft or lines_of(f"/proc/net/{prefix}_tables_names"):
            text = without_keys(output_of(f"{prefix}tables-legacy-save" if has_nft else f"{prefix}tables-save"))
            found += parse_iptables(text, ipv6=prefix == "ip6")
            tables += iptables_tables(text, *_VERSIONS[prefix])
            steers += (f"{prefix}tables {rule}" for rule in steering_in_iptables(text))
            early += (f"{prefix}tables {rule}" for rule in steering_in_iptables(text, "PREROUTING"))
    rules = {
        f"{table.name} {name}: {rule}": chain.hook
        for table in tables
        for name, chain in table.chains.items()
        for _, rule in chain.rules
    }
    steers += (rule for rule, hook in rules.items() if hook in _OWN_HOOKS and _COPIES.search(rule))
    marks = [rule for rule in rules if _sets_mark(rule)]
    if any(map(_RESTORES_MARK.search, steers)):  # that mark may have been set at any hook
        steers += (rule for rule in marks if not any(each.endswith(rule.partition(": ")[2]) for each in steers))
    return Firewall(
        marks=tuple(marks),
        early_marks=tuple(filter(_sets_mark, early)),
        drops=tuple(found),
        steers=tuple(steers),
        reverse_path_checks=tuple(filter(_CHECKS_REVERSE_PATH.search, rules)),
        restores_marks=any(map(_RESTORES_MARK.search, rules)),
        tables=tuple(tables),
        is_whole=has_nft,
    )


def _nft_listing() -> str:
    """List each IP version's tables apart. In one listing, nft 1.0.6 leaves out an iptables target such as MASQUERADE
    or DNAT, if it has already shown that target for the other version."""
    command = "nft", "--stateless", "--terse", "list", "ruleset"
    text, families = output_of(*command), ("ip", "ip6")
    if not {*families} <= {family for family, _, _ in _NFT_TABLE.findall(text)}:
        return text
    others = _NFT_TABLE.sub(lambda table: "" if table[1] in families else table[0], text)
    return "".join([*(output_of(*command, family) for family in families), others])


def _sets_mark(rule: str) -> bool:
    return bool(_SETS_MARK.search(_COPIES_MARK.sub("", rule)))


def _active_tables(text: str) -> list[tuple[str, str, str]]:
    """Return the family, name and body of each table that packets meet. A dormant table is switched off."""
    return [(family, name, body) for family, name, body in _NFT_TABLE.findall(text) if not _DORMANT.search(body)]


def nft_tables(text: str) -> Iterator[Table]:
    for family, name, body in _active_tables(text):
        chains = {chain: nft_chain(rules) for chain, rules in _NFT_CHAIN.findall(body)}
        yield Table(name=f"{family} {name}", versions=_VERSIONS.get(family, ()), chains=chains)


def steering_in_nft(text: str, hook: str = "output") -> Iterator[str]:
    for family, table, body in _active_tables(text):
        chains = {name: rules.splitlines() for name, rules in _NFT_CHAIN.findall(body)}
        first = [name for name, rules in chains.items() if any(f"hook {hook}" in rule for rule in rules)]
        yield from (f"{family} {table} {chain}: {rule.strip()}" for chain, rule in _steering(chains, first))


def steering_in_iptables(text: str, first: str = "OUTPUT") -> Iterator[str]:
    for table in re.split(r"(?m)^\*", text):
        chains: dict[str, list[str]] = {}
        for rule, chain in re.findall(r"(?m)^(-A (\S+) .*)", table):
            chains.setdefault(chain, []).append(rule)
        yield from (rule for _, rule in _steering(chains, [first]))


def _steering(chains: dict[str, list[str]], first: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the rules that set a mark or a destination, in the `first` chains and in those that they jump to."""
    reached = list(first)
    for chain in reached:
        for rule in chains.get(chain, ()):
            if _ONLY_TO_ITSELF.search(rule):
                continue
            if _STEERS.search(_QUOTED.sub("", rule)) or re.search(r'target "?(CONNMARK|MARK|DNAT|REDIRECT)', rule):
                yield chain, rule
            targets = re.findall(r"(?:jump|goto|-j|-g) ([^\s,]+)", rule)
            if "vmap @" in rule:  # the map's elements are not listed, so it may lead to any chain that has no hook
                targets = [name for name, rules in chains.items() if not any(" hook " in each for each in rules)]
            reached += [x for x in targets if x not in reached]


def parse_nft(text: str) -> Iterator[str]:
    """Yield each rule that drops the machine's own packets."""
    for family, table, body in _active_tables(text):
        for chain, rules in _NFT_CHAIN.findall(body):
            for rule in () if "hook forward" in rules else rules.splitlines():
                if _DROPS.search(_QUOTED.sub("", rule)) or "REJECT" in rule:
                    yield f"{family} {table} {chain}: {rule.strip()}"


def parse_iptables(text: str, *, ipv6: bool) -> Iterator[str]:
    for line in text.splitlines():
        if _DROPS.search(_QUOTED.sub("", line)) and not line.startswith(("#", "-A FORWARD ")):
            yield f"{'ip6' if ipv6 else 'ip'}tables {line}"

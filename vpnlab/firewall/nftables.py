"""Turns the kernel's dump of nftables into base chains.

iptables-nft keeps its rules here too, but the dump has only the names of their extensions. Those are read from the line
that iptables-save lists at the same place. The rest of the line is not used, because it too can differ from what runs.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from vpnlab.firewall.ipsets import IpSets
from vpnlab.firewall.iptables import SavedTable, options_of
from vpnlab.firewall.iptables_rules import extensions_of
from vpnlab.firewall.nft_dump import DORMANT, Chain, Dump, Table, as_text
from vpnlab.firewall.nft_expressions import Expression, with_extensions
from vpnlab.firewall.nft_listing import Quotes, TableKey, quote, read_quotes
from vpnlab.firewall.nft_loads import link_indexes
from vpnlab.firewall.nft_registers import Value
from vpnlab.firewall.nft_rules import Context, steps_of
from vpnlab.firewall.nft_sets import Sets
from vpnlab.firewall.rules import (
    ALWAYS,
    MISREAD,
    Anything,
    BaseChain,
    Condition,
    Jump,
    Rule,
    Unknown,
    Unreadable,
    Write,
    actions,
    among,
    name_span,
    steps_under,
)

_VERSIONS = {"ip": (4,), "ip6": (6,), "inet": (4, 6), "netdev": (4, 6), "bridge": (4, 6)}
_HOOKS = ("prerouting", "input", "forward", "output", "postrouting", "ingress")
_NETDEV_HOOKS = ("ingress", "egress")


def read_dump(text: str) -> Dump:
    try:
        return msgspec.json.decode(text, type=Dump)
    except msgspec.DecodeError as error:
        raise Unreadable(f"the JSON with the rules of nftables cannot be read ({error})") from None


def read_nftables(dump: Dump, listing: str, saved: Mapping[TableKey, SavedTable], ipsets: IpSets) -> list[BaseChain]:
    """Return the base chains of the dump. `listing` is nft's own, and serves only to quote the rules."""
    quotes, chains = read_quotes(listing), list[BaseChain]()
    try:
        expressions = [Expression(name, bytes.fromhex(data)) for name, data in dump.expressions]
        for table in dump.tables:
            if table.family != "arp" and not table.flags & DORMANT:
                by_iptables = saved.get((table.family, table.name))
                rules = _rules(table, _context(table, dump, expressions), expressions, quotes, by_iptables, ipsets)
                chains += _base_chains(table, rules, by_iptables)
    except MISREAD as error:
        raise Unreadable(f"the rules of nftables have a form that the lab does not know ({error!r})") from None
    return chains


def _context(table: Table, dump: Dump, expressions: Sequence[Expression]) -> Context:
    def written_by(chains: Iterable[Chain]) -> set[str]:
        used = {at for chain in chains for _, positions in chain.rules for at in positions}
        return {as_text(expressions[at].raw["set"]) for at in used if expressions[at].name == "dynset"}

    on_lo = table.family, _NETDEV_HOOKS.index("egress"), ["lo"], list[str]()
    of_lo = [x for x in table.chains.values() if ("netdev", x.hook, x.devices, x.device_prefixes) == on_lo]
    written, from_lo = written_by(table.chains.values()), dict[str, set[Value]]()
    elsewhere = written_by(chain for chain in table.chains.values() if chain not in of_lo)
    indexes = link_indexes(dump.links, dump.highest_index)

    def context() -> Context:
        return Context(table.family, _VERSIONS[table.family], Sets(table.sets, written, from_lo), indexes)

    for _, positions in (rule for chain in of_lo for rule in chain.rules):
        steps_of([expressions[at] for at in positions], alone := context())
        for name in alone.sets.written_keys.keys() - elsewhere:
            keys = alone.sets.written_keys[name]
            from_lo[name] = from_lo.get(name, keys) & keys
    return context()


def _rules(
    table: Table,
    context: Context,
    expressions: Sequence[Expression],
    quotes: Quotes,
    saved: SavedTable | None,
    ipsets: IpSets,
) -> dict[str, list[Rule]]:
    rules: dict[str, list[Rule]] = {name: [] for name in table.chains}
    for name, chain in table.chains.items():
        lines = saved.lines.get(name, []) if saved else []
        for index, (handle, positions) in enumerate(chain.rules):
            body = [expressions[at] for at in positions]
            if saved and len(lines) == len(chain.rules):
                text = saved.quote(lines[index])
                if any(each.is_extension for each in body):
                    body = list(with_extensions(body, extensions_of(options_of(lines[index]), saved.version, ipsets)))
            else:
                text = quote(quotes, table.family, table.name, name, handle)
            rules[name].append(Rule(text, steps_of(body, context)))
    for name in (name for name, chain in table.chains.items() if not chain.is_anonymous):
        _quote_anonymous_chains(table, rules, rules[name])
    return rules


def _quote_anonymous_chains(table: Table, rules: dict[str, list[Rule]], parents: Sequence[Rule]) -> None:
    """Give an anonymous chain's rules the text of the rule that jumps to it, as nft lists them as part of that rule."""
    for parent in parents:
        for step in actions(parent.steps[-1:]):
            if isinstance(step, Jump) and table.chains[step.chain].is_anonymous:
                rules[step.chain] = [Rule(parent.quote, rule.steps) for rule in rules[step.chain]]
                _quote_anonymous_chains(table, rules, rules[step.chain])


def _base_chains(table: Table, rules: Mapping[str, list[Rule]], saved: SavedTable | None) -> Iterator[BaseChain]:
    for name, chain in table.chains.items():
        if chain.hook is None:
            continue
        hook = (_NETDEV_HOOKS if table.family == "netdev" else _HOOKS)[chain.hook]
        policy = "accept" if chain.accepts else "drop"
        by_iptables = saved.quote(f"-P {name} {policy.upper()}") if saved and name in saved.policies else None
        base = BaseChain(
            name=name,
            table=rules,
            versions=_VERSIONS[table.family],
            hook=hook,
            priority=chain.priority,
            kind=chain.kind,
            accepts=chain.accepts,
            policy=by_iptables or f"{table.family} {table.name} {name}: policy {policy}",
            applies=_on_devices(hook, chain),
        )
        yield _of_bridge(base) if table.family == "bridge" else base


def _on_devices(hook: str, chain: Chain) -> Condition:
    if hook not in _NETDEV_HOOKS:
        return ALWAYS
    spans = [*(name_span(name, None) for name in chain.devices), *(name_span(f"{x}*") for x in chain.device_prefixes)]
    return among("link" if hook == "egress" else "in_link", *spans)


def _of_bridge(chain: BaseChain) -> BaseChain:
    """Convert a chain of the family `bridge` into one that drops nothing, and may or may not make each change.

    That is needed because the analysis does not know which links are bridges. The order of the changes is lost, so one
    that builds on an earlier value may give any value.
    """
    rules = [
        Rule(rule.quote, (Unknown(), Write(step.field, None) if isinstance(step, Write) and step.reads else step))
        for rule, step in steps_under(chain)
        if isinstance(step, Write | Anything)
    ]
    return BaseChain(
        name=chain.name,
        table={chain.name: rules},
        versions=chain.versions,
        hook="egress" if chain.hook in ("output", "postrouting") else "ingress",
        priority=chain.priority,
        kind="filter",
        accepts=True,
        policy=chain.policy,
        on_bridge=chain,
    )

"""Random firewalls and packets. Both draw on the same few values, so that rules and packets meet."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random

from vpnlab.firewall.way_out import Example, Path

TUNNEL, UPLINKS, MARK = "wg0", ("eth0", "wlan0"), 51820
OWN = {4: "192.168.1.10", 6: "2001:db8:1::10"}
HOSTS = {
    4: ("203.0.113.80", "198.51.100.7", "198.51.100.130", "192.168.1.1", "192.0.2.53"),
    6: ("2001:db8:80::80", "2001:db8:7::7", "2001:db8:7::8000", "2001:db8:1::1", "2001:db8:53::53"),
}
_NETWORKS = {4: ("198.51.100.0/25", "192.168.0.0/16", "203.0.113.0/24"), 6: ("2001:db8:7::/113", "2001:db8:1::/48")}
_RANGES = {4: "192.0.2.50-198.51.100.9", 6: "2001:db8:1::-2001:db8:7::9"}
_PORTS, _MARKS = (22, 53, 443, 1000, 6881), (1, 2, 3, MARK)


@dataclass
class Firewall:
    """Each command with its input."""

    commands: list[tuple[list[str], str]] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(f"$ {' '.join(command)}\n{text}" for command, text in self.commands)


class Dice(Random):
    def __init__(self, seed: int, ids: tuple[int, ...]) -> None:
        super().__init__(seed)
        self.ids = ids

    def one(self, *choices: object) -> str:
        return str(self.choice(choices))

    def chance(self, share: float) -> bool:
        return self.random() < share

    def address(self, version: int) -> str:
        return self.one(*HOSTS[version], *_NETWORKS[version])

    def some(self, make: Callable[[], str], most: int) -> list[str]:
        return [make() for _ in range(self.randint(1, most))]


def firewall(dice: Dice, *, ipset: bool, legacy: bool) -> Firewall:
    made = Firewall()
    kinds = dice.choice((["nft"], ["nft"], ["iptables"], ["iptables"], ["nft", "iptables"], ["nft", "nft"]))
    for index, kind in enumerate(kinds):
        if kind == "nft":
            made.commands.append((["nft", "-f", "-"], _nft_table(dice, f"t{index}")))
            continue
        back_end = dice.one("nft", "legacy") if legacy else "nft"
        for version, program in ((4, "iptables"), (6, "ip6tables")):
            if ipset:
                made.commands.append((["ipset", "restore"], _ipsets(dice, version)))
            made.commands.append(([f"{program}-{back_end}-restore"], _iptables(dice, version, ipset)))
    return made


def packet(dice: Dice) -> Example:
    version, protocol = dice.choice((4, 6)), dice.choice((6, 6, 17, 17, 1, 50))
    path: Path = dice.choice(("local", "local", "local", "rerouted", "rerouted", "forwarded"))
    state = dice.one(
        "new", "new", "established" if protocol in (6, 17) else "new", "invalid" if protocol == 6 else "new"
    )
    source = dice.choice(HOSTS[version][1:3]) if path == "forwarded" or dice.chance(0.2) else OWN[version]
    own = path != "forwarded"
    return Example(
        path=path,
        link=dice.choice(UPLINKS),
        in_link="" if own else dice.one("guest0", "br0"),
        source=source,
        destination=dice.choice([host for host in HOSTS[version] if host != source]),
        protocol=58 if (version, protocol) == (6, 1) else protocol,
        source_port=dice.choice((*_PORTS, 50000, 50001)),
        port=dice.choice((*_PORTS, 999, 1001)),
        flags={"new": 2, "established": 16, "invalid": 0}[state] * (protocol == 6),
        icmp_type=(8 if version == 4 else 128) * (protocol == 1),
        user=dice.choice(dice.ids) * own,
        group=dice.choice(dice.ids) * own,
        mark=dice.choice((0, 0, 0, 1, 2)) * own,
        state=state,
        reply=state == "established" and dice.chance(0.5),
    )


def _nft_match(dice: Dice, hook: str) -> str:
    version, no = dice.choice((4, 6)), dice.one("", "", "", "!= ")
    ip, port, side = "ip" if version == 4 else "ip6", dice.choice(_PORTS), dice.one("daddr", "daddr", "saddr")
    ports = dice.one(port, f"{port}-{port + 500}", f"{{ {port}, 999 }}", "@ports")
    matches = [
        f"{ip} {side} {no}{dice.one(dice.address(version), _RANGES[version], f'@hosts{version}')}",
        f"{ip} daddr {no}{dice.address(version)}",
        f"{dice.one('tcp', 'udp', 'th')} {dice.one('dport', 'dport', 'sport')} {no}{ports}",
        f"{dice.one('tcp', 'udp')} dport {dice.one('<', '>=')} {port}",
        f"{ip} daddr . {dice.one('tcp', 'udp')} dport {no}{{ {dice.choice(HOSTS[version])} . {port} }}",
        f"meta l4proto {no}{dice.one('tcp', 'udp', '{ tcp, udp }', 'esp', 'icmp', 'ipv6-icmp')}",
        f"meta mark {dice.one('', '& 1 ', '& 0xff ')}{no or '== '}{dice.choice((0, 1))}",
        f"{'ip protocol' if version == 4 else 'ip6 nexthdr'} {no}{dice.one('tcp', 'udp')}",
        f"meta mark {no}{dice.choice(_MARKS)}",
        f"ct mark {no}{dice.choice(_MARKS)}",
        "ct state "
        + dice.one("new", "established,related", "invalid", "!= new", "{ new, untracked }", "! established"),
        dice.one("icmp type echo-request", "icmpv6 type echo-request", "tcp flags syn", "tcp flags & (syn|ack) != syn"),
        dice.one(f"meta nfproto {no}ipv{version}", f"fib daddr type {no}local", "ct direction reply", "ct status dnat"),
    ]
    if hook != "prerouting":
        matches += [f"oifname {no}{dice.one('eth0', 'wlan0', 'wl*', 'e*', TUNNEL, '{ lo, eth0 }')}"] * 2
    if hook in ("output", "postrouting"):
        matches.append(f"meta {dice.one('skuid', 'skgid')} {no}{dice.choice(dice.ids)}")
    else:
        matches.append(f"iifname {no}{dice.one('guest0', 'br*', TUNNEL)}")
    return dice.one("meta length > 40", "limit rate 1000/second") if dice.chance(0.02) else dice.choice(matches)


def _nft_rule(dice: Dice, hook: str, actions: tuple[str, ...]) -> str:
    """nft refuses a rule that names two families or two protocols, and lists one about ESP's ports without ESP."""
    while True:
        rule = " ".join([*dice.some(lambda: _nft_match(dice, hook), 3), dice.choice(actions)])
        words = set(
            re.sub(r"(protocol|nexthdr|l4proto) (!= )?\w+", "", rule)
            .replace("icmpv6", "icmpv6 ip6")
            .replace("icmp type", "icmp ip")
            .split()
        )
        protocols = len(words & {"tcp", "udp", "icmp", "icmpv6"}) + len(re.findall("l4proto|protocol|nexthdr", rule))
        if "th" in words and re.search(r"l4proto (esp|icmp|ipv6-icmp)|icmp(v6)? type", rule):
            continue
        if protocols < 2 and not (words & {"ip", "ipv4"} and words & {"ip6", "ipv6"}):
            return rule


def _nft_table(dice: Dice, name: str) -> str:
    def chain(name: str, head: str, hook: str, actions: tuple[str, ...], first: str = "", last: str = "") -> str:
        rules = dice.some(lambda: _nft_rule(dice, hook, actions), 4)
        return "\n".join([f"chain {name} {{ {head}", first, *rules, last, "}"])

    decide = "accept", "accept", "drop", "reject", "counter"
    marks = (
        f"meta mark set {dice.choice(_MARKS)}",
        f"ct mark set {dice.choice(_MARKS)}",
        dice.one("meta mark set ct mark", "ct mark set meta mark", "meta mark set meta mark | 2", "accept"),
        f"meta mark set th dport map {{ 53 : {MARK}, 443 : 1 }}",
    )
    parts = [
        "set ports { type inet_service; flags interval; elements = { 22, 1000-1001 } }",
        *(
            f"set hosts{v} {{ type ipv{v}_addr; flags interval; "
            f"elements = {{ {HOSTS[v][4]}, {dice.choice(_NETWORKS[v])} }} }}"
            for v in (4, 6)
        ),
    ]
    for hook in ("output", "forward"):
        parts.append(chain(f"{hook}2", "", hook, (*decide, "return")))
        parts.append(chain(f"{hook}1", "", hook, (*decide, "return", f"jump {hook}2", f"goto {hook}2")))
        by_map = f"th dport vmap {{ 22 : accept, 53 : jump {hook}2, 443 : drop, 1000 : goto {hook}1 }}"
        policy, last = dice.choice(
            (("drop", ""), ("drop", ""), ("accept", "drop"), ("accept", _nft_rule(dice, hook, ("drop",))))
        )
        head = f"type filter hook {hook} priority {dice.one(0, 0, 10, -150)}; policy {policy};"
        first = f"oifname {{ lo, {TUNNEL} }} accept\nmeta mark {MARK} accept"
        parts.append(chain(hook, head, hook, (*decide, "drop", f"jump {hook}1", f"goto {hook}1", by_map), first, last))
    host = dice.choice(HOSTS[4])
    extras = [
        ("route", "output", -150, marks),
        ("filter", "output", dice.one(-150, 0, -300), marks),
        ("filter", "prerouting", -150, marks),
        ("filter", "output", -300, ("notrack",)),
        ("nat", "output", -100, (f"dnat ip to {host}", f"udp dport 53 dnat ip to {host}:443", "redirect")),
        ("nat", "prerouting", -100, (f"dnat ip to {host}", "accept")),
        ("nat", "postrouting", 100, ("masquerade", f"snat ip to {host}")),
        ("filter", "postrouting", dice.one(0, 200), ("drop", "accept")),
    ]
    for index, (kind, hook, priority, actions) in enumerate(extras):
        if dice.chance(0.15):
            parts.append(chain(f"extra{index}", f"type {kind} hook {hook} priority {priority};", hook, actions))
    return "\n".join([f"table inet {name} {{", *parts, "}", ""])


def _ipsets(dice: Dice, version: int) -> str:
    family = "inet" if version == 4 else "inet6"
    lines = [f"create nets{version} hash:net family {family}", f"create pairs{version} hash:ip,port family {family}"]
    lines += (f"add nets{version} {network}" for network in _NETWORKS[version][:2])
    lines.append(f"add nets{version} {dice.choice(HOSTS[version])} {dice.one('', 'nomatch')}")
    lines += (f"add pairs{version} {host},{dice.one('tcp', 'udp')}:{dice.choice(_PORTS)}" for host in HOSTS[version])
    return "\n".join([*lines, ""])


def _iptables_rule(dice: Dice, version: int, chain: str, ipset: bool) -> str:
    def no() -> str:
        return dice.one("", "", "", "! ")

    port, icmp = dice.choice(_PORTS), "icmp --icmp-type" if version == 4 else "icmpv6 --icmpv6-type"
    protocols = (
        f"-p {dice.one('tcp', 'udp')} {no()}{dice.one('--dport', '--sport')} {dice.one(port, f'{port}:{port + 500}')}",
        f"-p {dice.one('tcp', 'udp')} -m multiport {no()}{dice.one('--dports', '--sports', '--ports')} {port},999:1000",
        f"{no()}-p {dice.one('tcp', 'udp', 'esp')}",
        f"-p {icmp} echo-request",
        f"-p tcp {no()}--syn",
    )
    matches = [
        *(dice.choice(protocols), f"{no()}-d {dice.address(version)}", f"{no()}-s {dice.address(version)}"),
        f"-m iprange {no()}--dst-range {_RANGES[version]}",
        f"-m {dice.one('mark', 'connmark')} {no()}--mark {dice.one(*_MARKS, '1/1', '0/0xff')}",
        f"-m conntrack {no()}--ctstate {dice.one('NEW', 'RELATED,ESTABLISHED', 'INVALID', 'NEW,UNTRACKED', 'DNAT')}",
        dice.one(
            f"-m addrtype {no()}--dst-type LOCAL", "-m state --state ESTABLISHED", '-m comment --comment "-j DROP"'
        ),
        f"{no()}-o {dice.one('eth0', 'wlan0', 'wl+', 'e+', TUNNEL)}",
    ]
    if chain.lower().startswith("forward"):
        matches.append(f"{no()}-i {dice.one('guest0', 'br+', TUNNEL)}")
    else:
        matches.append(f"-m owner {no()}--{dice.one('uid', 'gid')}-owner {dice.choice(dice.ids)}")
    if ipset:
        matches.append(f"-m set {no()}--match-set {dice.one(f'nets{version} dst', f'pairs{version} dst,dst')}")
    chosen = dice.sample(matches, dice.randint(1, 3))
    if dice.chance(0.04):
        chosen.append(dice.one("-m length --length 41:", "-m limit --limit 1000/s"))
    return f"-A {chain} {' '.join(chosen)}"


def _iptables(dice: Dice, version: int, ipset: bool) -> str:
    def rules(chain: str, *targets: str) -> Iterator[str]:
        for _ in range(dice.randint(1, 3)):
            yield f"{_iptables_rule(dice, version, chain, ipset)} {dice.choice(targets)}"

    decide = "-j ACCEPT", "-j ACCEPT", "-j DROP", "-j REJECT", "-j RETURN"
    lines = ["*filter"]
    for chain in ("OUTPUT", "FORWARD"):
        policy, own = dice.one("DROP", "DROP", "ACCEPT"), chain.lower()
        lines[1:1] = f":{chain} {policy} [0:0]", f":{own} - [0:0]"
        lines += (f"-A {chain} {match} -j ACCEPT" for match in ("-o lo", f"-o {TUNNEL}", f"-m mark --mark {MARK}"))
        lines += [*rules(own, *decide), *rules(chain, *decide, f"-j {own}", f"-g {own}")]
        lines += [f"-A {chain} -j REJECT"] * (policy == "ACCEPT" and dice.chance(0.7))
    marks = f"-j MARK --set-mark {dice.one(*_MARKS, '2/2')}", f"-j CONNMARK {dice.one('--save-mark', '--restore-mark')}"
    extras = [
        ("mangle", "OUTPUT", (*marks, f"-j CONNMARK --set-mark {dice.choice(_MARKS)}")),
        ("raw", "OUTPUT", ("-j NOTRACK", "-j DROP")),
        ("nat", "OUTPUT", (f"-j DNAT --to-destination {dice.choice(HOSTS[version])}", "-j REDIRECT")),
    ]
    for table, chain, targets in extras:
        if dice.chance(0.2):
            lines += ["COMMIT", f"*{table}", *rules(chain, *targets)]
    return "\n".join([*lines, "COMMIT", ""])

"""Loads many rules with counters into one namespace, and compares what each packet hits with what the analysis says.

It runs in a child process, where it may patch the analysis to note which packets get to each counter.
"""

import re
import socket
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from msgspec import structs

from support import rule_samples as samples
from tools.firewall_check.dice import GUEST, GUESTS, HOSTS, NETWORKS, OWN, RANGES
from tools.firewall_check.machine import Machine, run
from tools.firewall_check.traffic import forget_connections
from tools.firewall_check.trial import as_it_was_sent, setting_of
from vpnlab.base import netlink
from vpnlab.firewall import iptables, nft_rules
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.marks import ConnectionMarks
from vpnlab.firewall.nft_dump import FAMILIES, as_text, attributes
from vpnlab.firewall.nft_listing import quote, read_quotes
from vpnlab.firewall.paths import Paths
from vpnlab.firewall.rules import Anything, Condition, Rule, Write, all_of, named
from vpnlab.firewall.walk import Walk
from vpnlab.firewall.way_out import Example
from vpnlab.probe import conntrack
from vpnlab.probe.example_bytes import packet_of
from vpnlab.probe.examples import raw_socket, send_from
from vpnlab.worlds.kernel.device import kernel_state
from vpnlab.worlds.kernel.process.ids import count_ids

_COUNT = Write("tos", 0)
_FIRST_PORT = 7000
_INET_HOOKS = "prerouting", "input", "forward", "output", "postrouting"
_DEVICES = 'devices = { "eth0", "wlan0", "guest0" }'
_NFT_COUNTER = re.compile(rb"counter\0.{4}\x0c\0\x01\0.{8}\x0c\0\x02\0(.{8})", re.DOTALL)
_SAMPLE = re.compile(r"sample-(\d+)")
_KERNELS_OWN = {4: "icmp type != echo-request", 6: "icmpv6 type != echo-request"}


@dataclass
class Comparison:
    disagreements: list[str] = field(default_factory=list)
    loaded: set[str] = field(default_factory=set)
    """The samples that loaded at some hook. The next three are subsets of these."""
    not_understood: set[str] = field(default_factory=set)
    surely_hit: set[str] = field(default_factory=set)
    surely_missed: set[str] = field(default_factory=set)
    expressions: set[str] = field(default_factory=set)


def compare(program, version):
    tables = (samples.NFT_MATCHES, samples.NFT_UNKNOWN_MATCHES, samples.NFT_STATEMENTS)
    if program != "nft":
        tables = (samples.IPTABLES_MATCHES, samples.IPTABLES_UNKNOWN_MATCHES, samples.IPTABLES_TARGETS)
    exact, unknown, statements = (list(dict.fromkeys(x for each in table.values() for x in each)) for table in tables)
    everything, result = [*exact, *unknown, *statements], Comparison()
    with Machine(version) as machine:
        machine.ip(f"address add {'172.31.99.1' if version == 4 else 'fd00:99::1 nodad'} dev {GUEST}")  # to redirect to
        # The kernel's own packets would be counted too.
        quiet = f"type filter hook output priority -500; {_KERNELS_OWN[version]} drop; tcp flags rst drop;"
        machine.load("nft", [f"table inet quiet {{ chain own {{ {quiet} }}; }}"])
        load = _load_nft if program == "nft" else _load_iptables
        load(machine, program, [_for_family(each, version) for each in everything], len(exact) + len(unknown))
        loaded = machine.read()
        hits, ruleset = _watch_counters(), read_ruleset(loaded)
        result.expressions = set(re.findall(r'\["(\w+)",', loaded.texts["nft-kernel"]))
        for rule in (rule for chain in ruleset.chains for rules in chain.table.values() for rule in rules):
            for sample in (everything[int(number)] for number in _SAMPLE.findall(rule.quote)):
                result.loaded.add(sample)
                if any(isinstance(step, Anything) for step in rule.steps) and "netdev" not in rule.quote:
                    result.not_understood.add(sample)
        numbered = dict(enumerate(statements, len(exact) + len(unknown)))
        packets = list(_packets(version, numbered, (53, 54, 55) if program == "nft" else (53,)))
        read = _counter_reader(program, loaded.texts["nft-text"])
        before = read()
        for (_, example, history), (surely, maybe) in zip(packets, _predictions(ruleset, packets, hits), strict=True):
            _send(machine, example, history)
            counted, before = ((after := read()) - before).keys(), after
            result.disagreements += (f"the kernel missed {text} with {example}" for text in surely - counted)
            result.disagreements += (f"the kernel met {text} with {example}" for text in counted - maybe)
            result.surely_hit |= surely
            result.surely_missed |= {text for text, _ in hits} - maybe
    for texts in result.surely_hit, result.surely_missed:
        found = {everything[int(number)] for text in texts for number in _SAMPLE.findall(text)}
        texts.clear()
        texts |= found
    return result


def _for_family(text, version):
    words = {
        "ip": ("ip", "ip6"),
        "icmp": ("icmp", "icmpv6"),
        "next": ("protocol", "nexthdr"),
        "hops": ("ttl", "hoplimit"),
        "type": ("ipv4_addr", "ipv6_addr"),
        "family": ("inet", "inet6"),
    }
    values = {name: pair[version == 6] for name, pair in words.items()}
    values |= dict(zip(("host", "other", "third"), HOSTS[version], strict=False))
    values |= {"own": OWN[version], "network": NETWORKS[version][0], "range": RANGES[version]}
    return re.sub(r"<([a-z]+)>", lambda found: values[found[1]], text)


def _load_nft(machine, _, rules, first_statement):
    """Each line is a transaction of its own, so a rule that a family or a hook refuses is simply left out.

    The statements stand in early chains, so that the matches at later priorities and hooks see what they did. Each
    family has its own packets for them, as a statement would otherwise hide what the same one does in another.
    """
    lines = []
    own = "ip" if machine.version == 4 else "ip6"
    for number, (family, hooks) in enumerate(
        {"inet": (*_INET_HOOKS, "ingress"), own: _INET_HOOKS, "netdev": ("ingress", "egress")}.items()
    ):
        table = f"{family} t"
        lines += [
            f"add table {table}",
            *(f"add {_for_family(x, machine.version).format(table)}" for x in samples.NFT_OBJECTS),
        ]
        for hook in hooks:
            place = f"hook {hook} {_DEVICES if hook in ('ingress', 'egress') else ''}"
            lines.append(f"add chain {table} m_{hook} {{ type filter {place} priority {500 + number}; }}")
            lines += (
                f'add rule {table} m_{hook} {rule} counter comment "sample-{n}"'
                for n, rule in enumerate(rules[:first_statement])
            )
            for kind, priority in ("raw", -300), ("filter", -150), ("nat", -100):
                chain_type = (
                    "nat"
                    if kind == "nat"
                    else "route"
                    if (kind, hook, family) == ("filter", "output", own)
                    else "filter"
                )
                lines.append(
                    f"add chain {table} {kind}_{hook} {{ type {chain_type} {place} priority {priority + number}; }}"
                )
            for n, rule in list(enumerate(rules))[first_statement:]:
                kind = (
                    "raw"
                    if re.match("notrack|ct zone", rule)
                    else "nat"
                    if re.search(".nat |masq|redir", rule)
                    else "filter"
                )
                ends = re.match("accept|drop|return|jump|goto|reject", rule) or kind == "nat"
                body = f"counter {rule}" if ends else f"{rule} counter"
                own_packets = f"th sport {_FIRST_PORT + n} th dport {53 + number}"
                lines.append(f'add rule {table} {kind}_{hook} {own_packets} {body} comment "sample-{n}"')
            lines.append(f"add rule {table} filter_{hook} counter")
    run(["nft", "-i"], "\n".join([*lines, ""]))


def _load_iptables(machine, program, rules, first_target):
    machine.load_ipsets(_for_family(samples.IPSETS, machine.version))
    machine.load(program, ["*mangle", ":sub - [0:0]", "-A sub -j MARK --set-mark 5", "COMMIT"])
    lines = []
    for chain in map(str.upper, _INET_HOOKS):
        for n, rule in list(enumerate(rules))[first_target:]:
            table = "mangle"
            for pattern, name in ("NAT|MASQ|REDIR", "nat"), ("-j CT|NOTRACK|TRACE", "raw"), ("REJECT", "filter"):
                table = name if re.search(pattern, rule) else table
            protocol, rule = ("tcp", rule.removeprefix("-p tcp")) if "-p tcp" in rule else ("udp", rule)
            lines.append(
                f"-t {table} -A {chain} -p {protocol} --sport {_FIRST_PORT + n} {rule} -m comment --comment sample-{n}"
            )
        lines += (
            f"-t mangle -A {chain} {rule} -m comment --comment sample-{n}"
            for n, rule in enumerate(rules[:first_target])
        )
    lines += [f"-t filter -A {chain} {rule}" for chain in ("INPUT", "OUTPUT") for rule in rules[:12]]
    run(["sh"], "".join(f"{program} {line}\n" for line in lines))


def _watch_counters():
    """Patch the analysis, and return the list to which its walks then add each counter with the packets at it."""
    hits, write, from_line = [], Walk.write, iptables.SavedTable.rule

    def note(self, rule, step, packets):
        hits.append((rule.quote, packets)) if step is _COUNT else write(self, rule, step, packets)

    def with_counter(self, line, sets):
        steps = from_line(self, line, sets).steps
        target = iptables.steps_of("".join(re.findall(r" -[jg] \w[^\"]*$", line)), self.version, self.lines, sets)
        at = len(steps) - len(target)
        assert all(isinstance(step, Condition | Anything) for step in steps[:at])
        return Rule(self.quote(line), (*steps[:at], _COUNT, *steps[at:]))

    Walk.write, iptables.SavedTable.rule = note, with_counter
    nft_rules._HANDLERS["counter"] = lambda *_: iter([_COUNT])
    return hits


def _predictions(ruleset, packets, hits):
    """Yield, for each packet, the rules whose counter it surely gets to, and those that it may get to."""
    version = 6 if ":" in packets[0][1].source else 4
    paths = Paths(ruleset, setting_of(version, 2000), version)
    space, meeting = paths.space, paths.sent.meeting
    ones = [meeting(all_of(as_it_was_sent(x, history), named("link", x.link))) for _, x, history in packets]
    # Following only these packets, none of which has a marked connection, keeps the diagrams small.
    paths._any_connection &= space.union(ones)
    paths._connection_marks = marks = ConnectionMarks(space.all, space.all, space.all)
    paths._with_copies = {}  # It would follow all paths at the first call, and `hits` must be those of one.
    reached = {}
    for kind in "local", "forwarded", "inbound":
        since = len(hits)
        list(paths._receive(marks, space.none)) if kind == "inbound" else paths.follow(kind)
        by_text, reached[kind] = defaultdict(lambda: space.none), defaultdict(set)
        for text, some in hits[since:]:
            by_text[text] |= some
        for text, some in by_text.items():
            reached[kind][space.surely(some), space.maybe(some)].add(text)
    for (kind, _, _), one in zip(packets, ones, strict=True):
        one &= paths._any_connection
        assert one.satisfiable()
        kinds = [kind, "inbound"] if kind == "forwarded" else [kind]  # NAT may redirect it to the device
        yield (
            {text for (surely, _), texts in reached[kind].items() if one.imp(surely).valid() for text in texts},
            {
                x
                for each in kinds
                for (_, maybe), texts in reached[each].items()
                if (one & maybe).satisfiable()
                for x in texts
            },
        )


def _counter_reader(program, listing):
    def dump():
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12) as sock:
            return netlink.ask(sock, kernel_state._NFTABLES | kernel_state._GET_RULES, bytes(4))

    quotes, texts = read_quotes(listing), []
    for message in filter(_NFT_COUNTER.search, dump()):
        rule = attributes(message[4:])
        texts.append(quote(quotes, FAMILIES[message[0]], as_text(rule[1]), as_text(rule[2]), int.from_bytes(rule[3])))

    def of_nft():
        return Counter(dict(zip(texts, map(int.from_bytes, _NFT_COUNTER.findall(b"".join(dump()))), strict=True)))

    def of_iptables():
        counts, table = Counter(), None
        for line in run([f"{program}-save", "-c"]).stdout.splitlines():
            table = iptables.SavedTable(program, line[1:]) if line.startswith("*") else table
            if found := re.match(r"\[(\d+):\d+\] (.*)", line):
                counts[table.quote(found[2])] += int(found[1])
        return counts

    return of_nft if program == "nft" else of_iptables


def _packets(version, statements, ports):
    """Yield the kind of each packet, the packet, and whether its connection is new or made beforehand."""
    host, other, third = HOSTS[version][:3]
    plain = Example(link="eth0", source=OWN[version], destination=host, protocol=17, source_port=50000, port=53)
    someone = 33 if count_ids() > 33 else 0
    changes = [
        {},
        {"source_port": 53, "port": 443, "destination": other, "hops": 255},
        {"source_port": 53, "destination": third, "mark": 1},
        {"destination": other, "mark": 2, "link": "wlan0", "user": someone, "group": someone},
        {"port": 443, "mark": 256, "link": "wlan0"},
        {"protocol": 6, "flags": 2, "port": 443},
        {"protocol": 6, "flags": 0, "state": "invalid", "source_port": 53},
        {"protocol": 6, "flags": 16, "state": "established", "reply": True},
        {"state": "established"},
        {"protocol": 1, "icmp_type": 8} if version == 4 else {"protocol": 58, "icmp_type": 128},
        {"protocol": 50},
        {"fragment": True, "state": "invalid"} if version == 4 else {"extension": 60},
        {"source": third, "foreign": True},
    ]
    for number, statement in statements.items():
        own = {"source_port": _FIRST_PORT + number, "mark": 1}
        changes += [own | {"protocol": 6, "flags": 2}] if "tcp" in statement else [own | {"port": x} for x in ports]
    for change in changes:
        example = structs.replace(plain, **change)
        history = "made" if example.state == "established" else "none"
        yield "local", example, history
        arriving = structs.replace(example, path="forwarded", link="eth0", foreign=False)
        if not example.fragment:  # the kernel would hold it back, to put its packet together
            yield "forwarded", structs.replace(arriving, in_link=GUEST, source=GUESTS[version]), history
        if not example.fragment and example.source_port - _FIRST_PORT not in statements:
            yield "inbound", structs.replace(arriving, in_link="eth0", source=host, destination=OWN[version]), history


def _send(machine, example, history):
    with ExitStack() as undo:
        if history == "made":
            undo.enter_context(conntrack.established(example))
        if example.path == "forwarded":
            machine.receive(example.in_link, packet_of(example, 1))
        else:
            with suppress(OSError), raw_socket(example) as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, example.link.encode())
                send_from(sock, example, packet_of(example, 1))
    forget_connections()
    list(machine.departures())

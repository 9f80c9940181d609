"""Finds the line of the user's own files that made a loaded rule.

A tool lists a rule in its own spelling, so both texts are reduced to their words before they are compared. A rule that
a script computes is not found, and neither is one that stands in two places.
"""

import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vpnlab.base.keys import without_keys
from vpnlab.firewall.names import ICMP_TYPES, PROTOCOLS
from vpnlab.jobs.job import Job
from vpnlab.jobs.machine import FirewallFile
from vpnlab.peers.config.model import HOOKS
from vpnlab.peers.config.syntax import split_sections

_LONGEST_LINE = 4000
_HOOK_NAME = re.compile(r"[^=]*=\s*")
_SHELL_COMMAND = re.compile(r"""(?:\$\([^)]*\)|"[^"]*"|'[^']*'|\\.|[^;&|#"'\\])+|#.*""")
_IPTABLES = re.compile(
    r"(?P<head>(?:(?:sudo +)?\S*ip(?P<six>6?)tables(?:-nft|-legacy)? +(?:-w +(?:\d+ +)?|-t +(?P<table>\w+) +)*"
    r"|(?:\[\d+:\d+\] *)?(?:-(?P<family>[46]) +)?)"
    r"(?P<action>-[AID]|--append|--insert|--delete) +(?P<chain>\S+) +(?:\d+ +)?)(?P<body>.+)(?P<tail>)"
)
_NFT_COMMAND = re.compile(
    r"""(?P<head>(?:(?:sudo +)?\S*nft +['"]?)?(?:add|insert) +rule +(?:(?:ip6?|inet) +)?"""
    r"""(?P<table>\S+) +(?P<chain>\S+) +)(?P<body>[^;]+?)(?P<tail>'?)"""
)
_NFT_STATEMENT = re.compile(r'(?:"[^"]*"|\{[^{};]*\}|[^;{}#"])+|#.*')
_NFT_BLOCK = re.compile(r"(table|chain) +(?:(?:ip6?|inet) +)?(\S+)")
_DEFINE = re.compile(r"(?m)^\s*(?:re)?define\s+(\w+)\s*=\s*([^#\n]+)")
_COUNTS = re.compile(r"packets \d+ bytes \d+|-c \d+ \d+")
_WORD = re.compile(r"!=?|[\w./:*+-]+")
_SPELLINGS = {
    "--source": "-s", "--src": "-s", "--destination": "-d", "--dst": "-d", "--out-interface": "-o", "--jump": "-j",
    "--in-interface": "-i", "--protocol": "-p", "--destination-port": "--dport", "--source-port": "--sport",
    "icmpv6": "ipv6-icmp",
}  # fmt: skip
_ICMP_NAMES = {"router-solicitation": 133, "neighbor-solicitation": 135, "neighbor-advertisement": 136}


@dataclass(frozen=True)
class Source:
    path: str
    text: str
    kind: Literal["firewall", "script", "config"]
    files: tuple[FirewallFile, ...] = ()
    """For a firewall file, one entry for each program that loads it, such as iptables and ip6tables."""

    @property
    def lines(self) -> Iterator[tuple[int, str, int]]:
        """Yield the number and text of each line that may hold a rule, and the column at which its commands begin."""
        lines = self.text.split("\n")
        if self.kind != "config":
            yield from ((number, line, 0) for number, line in enumerate(lines, 1))
            return
        for setting in (each for section in split_sections(self.text, self.path) for each in section.settings):
            if setting.key in HOOKS and (name := _HOOK_NAME.match(line := lines[setting.number - 1].rstrip("\r"))):
                yield setting.number, line, name.end()


class Place(NamedTuple):
    """One statement in a file."""

    source: Source
    number: int
    line: str
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.line[self.start : self.end]


class Written(NamedTuple):
    """A statement that adds or deletes a rule. Its text is `head`, `body` and `tail`."""

    place: Place
    tool: Literal["iptables", "nft"]
    head: str
    body: str
    tail: str = ""
    versions: tuple[int, ...] = (4, 6)
    table: str = ""
    chain: str = ""
    deletes: bool = False

    @property
    def is_command(self) -> bool:
        return bool(re.match(r"(?:sudo +)?\S*(?:nft|tables\S*) ", self.head))


def sources_of(job: Job) -> list[Source]:
    machine = job.machine
    given = [file for file in machine.firewalls if not file.in_snapshot]  # To edit a snapshot would change no machine.
    by_path = {file.path: tuple(x for x in given if x.path == file.path) for file in given}
    sources = [Source(path, files[0].text, "firewall", files) for path, files in by_path.items()]
    if machine.before:
        sources.append(Source(machine.before.path, machine.before.text, "script"))
    if job.config_path and job.config_text and job.starts_wg_quick:
        sources.append(Source(job.config_path, job.config_text, "config"))
    return sources


def commands_in(source: Source) -> Iterator[Place]:
    return _places(source, _SHELL_COMMAND) if source.kind != "firewall" else iter(())


def places_of(quote: str, sources: Sequence[Source], tunnel: str) -> list[Written]:
    """Return the one statement that adds this loaded rule, and those that delete it.

    Return an empty list unless exactly one statement adds it.
    """
    if listed := _IPTABLES.fullmatch(quote):
        table, chain, body = listed["table"] or "filter", listed["chain"], listed["body"]
        written = (each for source in sources for each in _iptables_rules(source))
        written = (each for each in written if (6 if listed["six"] else 4) in each.versions)
    else:
        names, _, body = quote.partition(": ")
        table, chain = ["", "", *names.split()][-2:]
        written = (each for source in sources for each in _nft_rules(source))
    wanted = _words(body, "")
    found = [
        each
        for each in written
        if (each.table, each.chain) == (table, chain)
        and _words(each.body.replace("%i", tunnel), each.place.source.text) == wanted
    ]
    return found if sum(not each.deletes for each in found) == 1 else []


def _places(source: Source, statement: re.Pattern[str]) -> Iterator[Place]:
    for number, line, column in source.lines:
        if len(line) < _LONGEST_LINE and not line.endswith("\\"):
            for found in statement.finditer(line, column):
                if (text := found[0].strip()) and not text.startswith("#") and without_keys(line) == line:
                    start = found.start() + found[0].index(text)
                    yield Place(source, number, line, start, start + len(text))


def _iptables_rules(source: Source) -> Iterator[Written]:
    formats = {file.format for file in source.files}
    if formats == {"nft"}:
        return
    table = (source.files[0].listed_table if source.files else None) or "filter"
    for place in _places(source, _SHELL_COMMAND):
        if place.text.startswith("*"):
            table = place.text[1:]
        elif found := _IPTABLES.fullmatch(place.text):
            if found["six"] is not None:
                versions, own_table = ((6,) if found["six"] else (4,)), found["table"] or "filter"
            elif found["family"]:
                versions, own_table = (int(found["family"]),), table
            elif len(formats) == 1:
                versions, own_table = ((6,) if "ip6tables" in formats else (4,)), table
            else:
                continue
            deletes = found["action"] in ("-D", "--delete")
            parts = found["head"], found["body"], ""
            yield Written(place, "iptables", *parts, versions, own_table, found["chain"], deletes)


def _nft_rules(source: Source) -> Iterator[Written]:
    inside = {"table": "", "chain": ""}
    for place in _places(source, _NFT_STATEMENT) if source.kind == "firewall" else commands_in(source):
        if found := _NFT_COMMAND.fullmatch(place.text):
            parts = found["head"], found["body"], found["tail"]
            yield Written(place, "nft", *parts, table=found["table"], chain=found["chain"])
        elif block := _NFT_BLOCK.match(place.text):
            inside[block[1]] = block[2]
        else:
            yield Written(place, "nft", "", place.text, table=inside["table"], chain=inside["chain"])


def _words(rule: str, file: str) -> list[str]:
    """Return the words of a rule, sorted and in one spelling. `file` may define the variables that the rule uses."""
    if "$" in rule:
        defined = dict(_DEFINE.findall(file))
        rule = re.sub(r"\$(\w+)", lambda found: defined.get(found[1], found[0]), rule)
    rule = re.sub(r"(?:-m|--match) +\S+|\bmeta +(?=[io]if|mark|sk)", "", _COUNTS.sub("", rule))
    return sorted(map(_spelled, _WORD.findall(rule.lower())))


def _spelled(word: str) -> str:
    word = re.sub(r"^([\d.]+)/32$|/128$", lambda found: found[1] or "", _SPELLINGS.get(word, word))
    with suppress(ValueError):
        return str(int(word, 0))
    if word in PROTOCOLS:
        return str(PROTOCOLS[word])
    with suppress(OSError, UnicodeError):
        return str(_ICMP_NAMES.get(word) or ICMP_TYPES[4].get(word) or socket.getservbyname(word))
    return word

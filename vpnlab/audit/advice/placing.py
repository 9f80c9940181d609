"""Writes the guard in the tool that the user has, and chooses the file for it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Literal

from vpnlab.audit.advice.guard import Guard, Line
from vpnlab.audit.advice.narrowing import Replacement, edit_of
from vpnlab.audit.advice.sources import Place, Source, commands_in
from vpnlab.reports.answers import Edit

Tool = Literal["nftables", "iptables", "ufw"]

PRIORITIES: dict[Tool, int] = {"nftables": 300, "iptables": -151, "ufw": -151}
"""The guard's priority for each tool. With iptables, it is the first thing in the table mangle."""

_ENABLES_UFW = re.compile(r"(?P<sudo>sudo +)?\S*ufw +(?:--force +|-f +)?enable\b.*")
_FLUSHES = {
    "nftables": re.compile(r"""(?:sudo +)?\S*nft +['"]?flush +ruleset['"]?"""),
    "iptables": re.compile(r"""(?:sudo +)?\S*(?:nft +['"]?flush +ruleset['"]?|ip6?tables +-t +mangle +-[FX])"""),
}
_PASSED, _OTHER_BITS = "0x80000000", "0x7fffffff"
_IP_OR_TAGGED = "{ ip, ip6, vlan, 8021ad }"
TAGGED_BUT_NO_IP = (
    "meta protocol != { ip, ip6 } @ll,96,16 { 0x8100, 0x88a8 } @ll,128,16 != { 0x0800, 0x86dd, 0x8100, 0x88a8 }"
)
"""Matches ARP and PPPoE on a VLAN. `harden` uses it too, and a test holds docs/configs/first.nft to it."""
_NO_ARP = "net.ipv4.conf.all.arp_ignore=1"


class Placing:
    def __init__(self, guard: Guard, sources: Sequence[Source], wires: Sequence[str] = ()) -> None:
        """`wires` are the links by which a guest's frames may leave, if those are not just the uplink."""
        self._guard, self._sources, self._wires = guard, sources, wires or [guard.plan.uplink]
        self.tool = tool_of(sources)
        self._script = next((each for each in sources if each.kind == "script"), None)
        self._name = next(
            name
            for name in (f"killswitch{number if number > 1 else ''}" for number in count(1))
            if not any(re.search(rf"\b{name}\b", source.text) for source in sources)
        )

    def edits(self, leaving: Sequence[int], arriving: Sequence[int], *, arp: bool, wire: bool) -> list[Edit]:
        """Return the edits that add the guard and the rules for arriving packets, each in these families.

        With `arp`, they also keep the device from answering ARP for the tunnel's address. With `wire`, they stop
        guests that send straight onto the uplink, which only nftables can do.
        """
        if self.tool == "nftables":
            edits = [self._in_nftables(leaving, arriving, arp=arp, wire=wire)]
        elif place := _enabling_ufw(self._sources):
            edits = [self._in_ufw(place, leaving, arriving, arp=arp)]
        else:
            edits = [*self._in_iptables(leaving, arriving), *([self._sysctl()] if arp else [])]
        if wire and self.tool != "nftables":
            edits.append(self._in_nftables((), (), arp=False, wire=True))
        return [*(edit for edit in edits if edit.new != (edit.old,)), *self._without_flushes()]

    def _without_flushes(self) -> Iterator[Edit]:
        flushes = _FLUSHES["nftables" if self.tool == "nftables" else "iptables"]
        sources = [each for each in self._sources if each.kind == "config" or self.tool != "ufw"]
        places = (place for source in sources for place in commands_in(source) if flushes.fullmatch(place.text))
        for _, in_one_line in groupby(places, lambda place: (place.source.path, place.number)):
            yield edit_of([Replacement(place, (), is_command=True) for place in in_one_line])

    def _in_nftables(self, leaving: Sequence[int], arriving: Sequence[int], *, arp: bool, wire: bool) -> Edit:
        lines = []
        if versions := sorted({*leaving, *arriving}):
            lines.append(f"table {'inet' if versions[1:] else 'ip6' if versions == [6] else 'ip'} {self._name} {{")
            if leaving:
                lines += _nft_chain("leaving", "postrouting priority 300", self._guard.lines, versions, leaving)
            if arriving:
                rules = self._guard.arriving_lines
                lines += _nft_chain("arriving", "prerouting priority -310", rules, versions, arriving)
            lines.append("}")
        if arp and (own := ", ".join(each for each in self._guard.plan.addresses if ":" not in each)):
            chain = f"chain arriving {{ type filter hook input priority 0; arp daddr ip {{ {own} }} drop; }}"
            lines.append(f"table arp {self._name} {{ {chain}; }}")
        if wire:
            lines += self._wire_rules()
        files = [each for each in self._sources if any(file.format == "nft" for file in each.files)]
        return Edit(file=files[-1].path, new=tuple(lines)) if files else self._new_file(".nft", "--firewall", lines)

    def _wire_rules(self) -> list[str]:
        """Return rules that mark what has passed the IP firewall, and drop all other IP packets on the uplink.

        DHCP's broadcasts are let through, because they are sent by packet sockets, which bypass the IP firewall. The
        mark is one bit, and is taken off again, because the user's own egress rules may read the others.

        A container on a macvlan link can set the mark itself, so it counts only with a cgroup, which takes a socket of
        the device's. The rest is accepted by its addresses, and last come the later fragments, which have no ports.
        Behind VLAN tags Linux may misread the addresses, and then finds no protocol.

        With br_netfilter a bridged guest's frames pass the guard, where they look like the device's own housekeeping.
        NAT may give them any source port.
        """
        inside = ", ".join(f'"{name}"' for name in ("lo", *self._guard.tunnels))
        inner = "".join(f'oifname != "{name}" ' for name in self._guard.lines[0].match.links if name != "lo")
        wires = ", ".join(f'"{name}"' for name in self._wires)
        devices = f"devices = {{ {wires} }}" if self._wires[1:] else f"device {wires}"
        passed = ["accept"]
        if lines := self._guard.lines_without_socket:
            udp = (match for match, verdict in lines if (match.protocols, verdict) == (("udp",), "accept"))
            fragments = [Line(replace(match, ports=()), "accept") for match in udp]
            passed = ["meta cgroup >= 0 accept", *_nft_rules(lines), "th dport 0-65535 drop", *_nft_rules(fragments)]
            passed.append("drop")
        return [
            f"table inet {self._name} {{ chain passed {{ type filter hook postrouting priority 310;",
            f"    oifname != {{ {inside} }} meta mark set meta mark | {_PASSED}; }};",
            f"    chain bridged {{ type filter hook forward priority 310; {inner}ip6 hoplimit 255 drop;",
            f"    {inner}udp dport {{ 67, 547 }} drop; }}; }}",
            f"table netdev {self._name} {{ chain passed {{",
            *(f"    {line}" for line in passed),
            f"  }}; chain uplink {{ type filter hook egress {devices} priority -500;",
            f"    meta mark & {_PASSED} != 0 meta l4proto 0-255 meta mark set meta mark & {_OTHER_BITS} goto passed",
            "    ip daddr 255.255.255.255 udp sport 68 udp dport 67 accept",
            f"    {TAGGED_BUT_NO_IP} accept",
            f"    meta protocol {_IP_OR_TAGGED} drop; ether type {_IP_OR_TAGGED} drop; }}; }}",
        ]

    def _in_iptables(self, leaving: Sequence[int], arriving: Sequence[int]) -> Iterator[Edit]:
        by_file: dict[Source | None, list[int]] = {}
        for version in sorted({*leaving, *arriving}):
            by_file.setdefault(self._saved_file(version), []).append(version)
        for source, versions in by_file.items():
            marks_family = len(source.files if source else versions) > 1
            chosen = [[each for each in some if each in versions] for some in (leaving, arriving)]
            lines = self._mangle_rules(chosen[0], chosen[1], marks_family=marks_family)
            if source is None:
                suffix = ".rules" if marks_family else f".v{versions[0]}"
                yield self._new_file(suffix, "--firewall", ["*mangle", *lines, "COMMIT"])
            elif commit := _end_of_mangle(source):
                yield Edit(file=source.path, line=commit[0], old=commit[1], new=(*lines, commit[1]))
            else:
                yield Edit(file=source.path, new=("*mangle", *lines, "COMMIT"))

    def _saved_file(self, version: int) -> Source | None:
        """Return the file for the mangle rules: the last with that table, since loading it replaces earlier ones."""
        program = "ip6tables" if version == 6 else "iptables"
        files = [x for x in self._sources if any(f.format == program and not f.listed_table for f in x.files)]
        return next(reversed([each for each in files if _end_of_mangle(each)] or files), None)

    def _in_ufw(self, place: Place, leaving: Sequence[int], arriving: Sequence[int], *, arp: bool) -> Edit:
        """Return an edit of the user's script that adds the rules to ufw's files.

        Editing those files directly would not work, because the lab's ufw begins with its stock ones.
        """
        tee, lines = ("sudo tee -a" if place.text.startswith("sudo") else "tee -a"), []
        if versions := sorted({*leaving, *arriving}):
            files = " ".join(f"/etc/ufw/before{'6' if version == 6 else ''}.rules" for version in versions)
            rules = self._mangle_rules(leaving, arriving, marks_family=len(versions) > 1)
            lines += [f"{tee} {files} >/dev/null <<'END'", "*mangle", *rules, "COMMIT", "END"]
        if arp:
            lines.append(f"echo {_NO_ARP} | {tee} /etc/ufw/sysctl.conf >/dev/null")
        return Edit(file=place.source.path, line=place.number, old=place.line, new=(*lines, place.line))

    def _mangle_rules(self, leaving: Sequence[int], arriving: Sequence[int], *, marks_family: bool) -> list[str]:
        """Return the guard as lines for the table mangle.

        With `marks_family`, iptables and ip6tables read the same file, and a line for one family begins with `-4` or
        `-6`.
        """
        lines = []
        chains = (
            (self._name, "POSTROUTING", self._guard.lines, leaving),
            (f"{self._name}-in", "PREROUTING", self._guard.arriving_lines, arriving),
        )
        for name, hook, rules, versions in (each for each in chains if each[3]):
            lines.append(f":{name} - [0:0]")
            by_rule = [{version: [f"-I {hook} -j {name}"] for version in versions}]
            for match, verdict in rules:
                target = "-j RETURN" if verdict == "accept" else "-j DROP"
                by_rule.append(
                    {
                        v: [" ".join(filter(None, ["-A", name, x, target])) for x in match.for_iptables(v)]
                        for v in versions
                    }
                )
            for texts in by_rule:
                if texts.get(4) == texts.get(6):
                    lines += texts[4]
                else:
                    lines += [f"-{v} {text}" if marks_family else text for v in versions for text in texts[v]]
        return lines

    def _sysctl(self) -> Edit:
        command = f"sysctl -qw {_NO_ARP}"
        if config := next((each for each in self._sources if each.kind == "config"), None):
            for number, line in enumerate(config.text.split("\n"), 1):
                if re.fullmatch(r"\ufeff?\s*\[interface\]\s*", line, re.IGNORECASE):
                    old = line.rstrip("\r")
                    return Edit(file=config.path, line=number, old=old, new=(old, f"PreUp = {command}"))
        if self._script:
            return Edit(file=self._script.path, new=(command,))
        return self._new_file(".sh", "--before", [command])

    def _new_file(self, suffix: str, option: str, lines: Sequence[str]) -> Edit:
        names = (f"killswitch{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
        return Edit(file=next(name for name in names if not os.path.lexists(name)), new=tuple(lines), option=option)


def tool_of(sources: Sequence[Source]) -> Tool:
    if _enabling_ufw(sources):
        return "ufw"
    if formats := {file.format for source in sources for file in source.files}:
        return "nftables" if "nft" in formats else "iptables"
    commands = (place.text for source in sources for place in commands_in(source))
    return "iptables" if any(re.match(r"(?:sudo +)?\S*ip6?tables", each) for each in commands) else "nftables"


def _enabling_ufw(sources: Sequence[Source]) -> Place | None:
    places = [place for source in sources if source.kind == "script" for place in commands_in(source)]
    return next((each for each in reversed(places) if _ENABLES_UFW.fullmatch(each.text)), None)


def _nft_chain(name: str, hook: str, rules: Sequence[Line], table: Sequence[int], versions: Sequence[int]) -> list[str]:
    """Write a chain that filters only the IP `versions`, in a table that covers the versions in `table`."""
    lines = [f"meta nfproto ipv{other} accept" for other in table if other not in versions]
    lines += _nft_rules([each for each in rules if set(each.match.versions) & set(versions)], table)
    return [f"  chain {name} {{ type filter hook {hook};", *(f"    {line}" for line in lines), "  }"]


def _nft_rules(rules: Sequence[Line], table: Sequence[int] = (4, 6)) -> Iterator[str]:
    for match, verdict in rules:
        if texts := [f"{each} {verdict}".strip() for each in match.for_nft(table)]:
            yield "; ".join(texts)


def _end_of_mangle(source: Source) -> tuple[int, str] | None:
    """Return the number and the text of the line that ends the table mangle."""
    table, found = "", None
    for number, line, _ in source.lines:
        if line.strip().startswith("*"):
            table = line.strip()
        elif line.strip() == "COMMIT" and table == "*mangle":
            found = number, line
    return found

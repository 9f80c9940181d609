"""Reads the options that describe the client's machine: `--machine`, `--firewall`, `--before` and others."""

import codecs
import os
import pwd
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, convert

from vpnlab.base.errors import InputError
from vpnlab.base.tables import read_bytes
from vpnlab.faults.allowed import MAX_ALLOWED, parse_allowed
from vpnlab.faults.plan import DEFAULT_UPLINK
from vpnlab.jobs.arguments import refuse_secrets
from vpnlab.jobs.dumps import is_rule_listing, table_of_listing, without_extensions
from vpnlab.peers.config import Config
from vpnlab.snapshot.file import Snapshot, read_snapshot
from vpnlab.snapshot.rules import (
    loadable_nft,
    overtaken_policy,
    standing_for,
    with_egress_on_uplink,
    with_uplink_as_port,
    without_wg_quick,
)

MAX_FILE_BYTES = 16 * 2**20
MAX_FIREWALLS = 8
_LAST_ID = 65535

Format = Literal["nft", "iptables", "ip6tables"]

_IPV6_RULE = re.compile(
    r"(?m)^(?:\[\d+:\d+\] *)?-[AI] [^#\n]*?(?:"
    r"(?:-s|-d|--source|--destination|--src|--dst) +[0-9a-fA-F]*:[0-9a-fA-F]*:"
    r"|-p +(?:ipv6-icmp|icmpv6|58)\b|--reject-with +icmp6)"
)
_COMMAND = re.compile(r"(?m)^(?:-[PAN] |(?:sudo +)?(?:/[\w/]+/)?(?:ip6?tables|nft|ufw) )")


class FirewallFile(Struct, frozen=True):
    path: str
    text: str
    format: Format
    listed_table: str | None = None
    """For what `iptables -S` prints, the table that it lists."""
    in_snapshot: bool = False
    stands_alone: bool = False
    """Whether it must seal the machine whatever other rules a boot or a reload brings, as `harden`'s firewall must."""

    @property
    def loadable(self) -> str:
        return f"*{self.listed_table}\n{self.text}COMMIT\n" if self.listed_table else self.text


class Script(Struct, frozen=True):
    path: str
    text: str


class Machine(Struct, frozen=True, kw_only=True):
    """The machine that `MachineOptions` describes, after its files were read and checked."""

    firewalls: tuple[FirewallFile, ...] = ()
    before: Script | None = None
    snapshot: Snapshot | None = None
    """The snapshot of `--machine`. Its firewall is at the start of `firewalls`."""
    snapshot_path: str = ""
    overtaken_policy: tuple[tuple[str, ...], ...] = ()
    """wg-quick's policy rules that other rules preceded on the machine. They were taken out of `snapshot`."""
    uplink: str = DEFAULT_UPLINK
    allowed: tuple[str, ...] = ()
    user: tuple[int, int] | None = None
    """The user and group ids of `--user`, if the tunnel serves only one user."""
    beside_config: str = ""
    """The settings that a config for `wg setconf` lacks, as an [Interface] section."""
    assumed_setup: bool = False
    """Whether `beside_config` holds the lab's own settings, because no script came with the config."""

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> "Machine":
        """Rebuild a machine from plain data. msgspec would refuse a name or a comment that is not UTF-8."""
        return cls(
            firewalls=tuple(FirewallFile(**each) for each in table["firewalls"]),
            before=table["before"] and Script(**table["before"]),
            snapshot=table["snapshot"] and convert(table["snapshot"], Snapshot),
            snapshot_path=table["snapshot_path"],
            overtaken_policy=tuple(map(tuple, table["overtaken_policy"])),
            uplink=table["uplink"],
            allowed=tuple(table["allowed"]),
            user=table["user"] and (table["user"][0], table["user"][1]),
            beside_config=table["beside_config"],
            assumed_setup=table["assumed_setup"],
        )

    @property
    def paths(self) -> list[str]:
        files: list[FirewallFile | Script | None] = [*(x for x in self.firewalls if not x.in_snapshot), self.before]
        return list(dict.fromkeys(filter(None, [self.snapshot_path, *(file.path for file in files if file)])))

    @property
    def own_addresses(self) -> tuple[str, ...]:
        """The addresses of the snapshot's machine on its uplink, and on its other links that lead outside."""
        return tuple(self.snapshot.addresses_on([self.uplink, *self.snapshot.ways_out])) if self.snapshot else ()

    def loadable(self, file: FirewallFile) -> str:
        if self.snapshot and file.format == "nft" and not file.in_snapshot:
            return with_egress_on_uplink(file.text, self.snapshot, self.uplink)
        return file.loadable

    def resolvers_for(self, config: Config) -> list[str]:
        """Return the snapshot's resolvers if they stay in force under this config, and so replace the LAN's."""
        hooks = "\n".join(hook for hooks in config.hooks.values() for hook in hooks)
        if not self.snapshot or config.dns_servers or re.search(r"(?i)resolv|dns", hooks):
            return []
        return self.snapshot.remote_resolvers((each.ip for each in config.addresses), any_protocol=True)

    def as_user(self, command: Sequence[str]) -> list[str]:
        """Return the command as the tunnel's user runs it. It keeps the rights that the lab's senders need."""
        if not self.user:
            return list(command)
        ids, rights = self.user, "+net_raw,+net_admin,+net_bind_service,+dac_override,+setuid,+setgid,+kill"
        options = f"--reuid={ids[0]}", f"--regid={ids[1]}", f"--inh-caps={rights}", f"--ambient-caps={rights}"
        return ["setpriv", "--clear-groups", *options, *command]


class MachineOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options about the machine, as the command line gives them."""

    firewall: tuple[str, ...] = ()
    before: str | None = None
    uplink: str | None = None
    allow: tuple[str, ...] = ()
    user: str | None = None
    machine: str | None = None

    @classmethod
    def take_from(cls, chosen: dict[str, Any]) -> "MachineOptions":
        """Remove these options from `chosen` and return them. A repeatable option may also be a single value."""
        firewall, before, uplink, allow, user, machine = (chosen.pop(name, None) for name in cls.__struct_fields__)
        return cls(
            firewall=_several(firewall),
            before=None if before is None else os.fsdecode(before),
            uplink=uplink,
            allow=_several(allow),
            user=None if user is None else str(user),
            machine=None if machine is None else os.fsdecode(machine),
        )

    @property
    def paths(self) -> list[str]:
        return [*self.firewall, *filter(None, [self.before, self.machine])]

    @property
    def arguments(self) -> list[str]:
        return [
            *(["--machine", self.machine] if self.machine else []),
            *(word for path in self.firewall for word in ("--firewall", path)),
            *(["--before", self.before] if self.before else []),
            *(["--uplink", self.uplink] if self.uplink else []),
            *(word for traffic in self.allow for word in ("--allow", traffic)),
            *(["--user", self.user] if self.user else []),
        ]

    def read(self) -> Machine:
        refuse_secrets([*self.paths, self.uplink or "", *self.allow, self.user or ""])
        for flag, given, most in ("firewall", self.firewall, MAX_FIREWALLS), ("allow", self.allow, MAX_ALLOWED):
            if len(given) > most:
                raise InputError(f"--{flag} is given {len(given)} times, but {most} is the limit.")
        flags = dict.fromkeys(self.firewall, "--firewall") | ({} if self.before is None else {self.before: "--before"})
        saved = {path: _read_text(path, flag) for path, flag in flags.items()}
        taken = None if self.machine is None else read_snapshot(self.machine)
        snapshot = taken and without_wg_quick(taken)
        uplink = self._uplink(snapshot)
        allowed = list(map(parse_allowed, self.allow))
        for option, carrier in product(allowed, snapshot.carriers(uplink) if snapshot else ()):
            if carrier in option.links:
                raise InputError(f"--allow {option.text} would open the uplink, {carrier}, to all traffic.")
        files = firewalls_of(snapshot, str(self.machine), uplink) if snapshot else []
        return Machine(
            firewalls=(*files, *(file for path in self.firewall for file in _firewalls_in(path, saved[path]))),
            snapshot=snapshot,
            snapshot_path=self.machine or "",
            overtaken_policy=tuple(overtaken_policy(taken)) if taken else (),
            before=None if self.before is None else Script(self.before, saved[self.before]),
            uplink=uplink,
            allowed=tuple(dict.fromkeys(option.text for option in allowed)),
            user=None if self.user is None else _user_ids(self.user),
        )

    def _uplink(self, snapshot: Snapshot | None) -> str:
        if self.uplink is not None:
            return _link_name(self.uplink)
        if snapshot and not snapshot.uplinks:
            raise InputError(f"{self.machine}: it has no default route. Name the physical link with --uplink.")
        return _link_name(snapshot.uplinks[0]) if snapshot else DEFAULT_UPLINK


NO_OPTIONS = MachineOptions()


def firewalls_of(snapshot: Snapshot, path: str, uplink: str) -> list[FirewallFile]:
    """Return a snapshot's firewall as files. The legacy back end's rules count as iptables' if it alone has any."""
    rules, nft_path = snapshot.rules, f"{path} (rules.nft)"
    nft = without_extensions(nft_path, loadable_nft(rules["nft"], uplink, standing_for(uplink, snapshot)))
    files = [FirewallFile(nft_path, with_uplink_as_port(nft, snapshot, uplink), "nft", in_snapshot=True)]
    programs: tuple[Format, ...] = "iptables", "ip6tables"
    for program in programs:
        source = program if rules[program] else f"{program}-legacy"
        files.append(FirewallFile(f"{path} (rules.{source})", rules[source], program, in_snapshot=True))
    return [file for file in files if file.text.strip()]


def firewall_formats(name: str, text: str) -> tuple[Format, ...]:
    """Return the programs that load this file. With no sign of a family it counts as IPv4, which can hide no leak."""
    if not re.search(r"(?m)^\s*\*(?:filter|nat|mangle|raw|security)\s*$", text) and not is_rule_listing(text):
        return ("nft",)
    if re.search(r"(?m)^-[46] |^-[AI] .* (?:-[46]|--ipv[46])(?: |$)", text):  # each family skips the other's lines
        return "iptables", "ip6tables"
    if saved := re.search(r"(?m)^# Generated by ip(6?)tables", text):
        return ("ip6tables",) if saved[1] else ("iptables",)
    is_v6 = re.search(r"(?i)ip6|v6(?!\d)|[a-z]6\.rules$", name) or _IPV6_RULE.search(text)
    return ("ip6tables",) if is_v6 else ("iptables",)


def _firewalls_in(path: str, text: str) -> list[FirewallFile]:
    if len(set(re.findall(r"(?m)^# Generated by ip(6?)tables", text))) > 1:
        raise InputError(f"{path}: it holds both iptables-save and ip6tables-save. Give each its own --firewall.")
    formats = firewall_formats(Path(path).name, text)
    if formats == ("nft",) and _COMMAND.search(text):
        raise InputError(
            f"{path}: it has commands, and --firewall takes an nftables file, or what iptables-save or `iptables -S` "
            "prints. Give a shell script with --before."
        )
    if formats == ("nft",):
        return [FirewallFile(path, without_extensions(path, text), "nft")]
    table = table_of_listing(path, text) if is_rule_listing(text) else None
    return [FirewallFile(path, text, each, table) for each in formats]


def _read_text(path: str, flag: str) -> str:
    if not path:
        raise InputError(f"{flag} names no file.")
    content = read_bytes(Path(path), most_bytes=MAX_FILE_BYTES)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        raise InputError(f"{path}: {flag} takes plain text, and this is UTF-16 or binary. Save it as UTF-8.")
    text = content.decode("utf-8-sig", errors="surrogateescape")
    if re.search(r"(?im)\A(?:[ \t]*(?:#.*)?\r?\n)*[ \t]*\[(?:interface|peer)\]", text):
        raise InputError(f"{path}: this is a WireGuard config, which goes with --config and not with {flag}.")
    if content.startswith(codecs.BOM_UTF8) or b"\r\n" in content:
        cause = "a BOM" if content.startswith(codecs.BOM_UTF8) else "CRLF line ends"
        raise InputError(
            f"{path}: it has {cause}, which nft, iptables and shells refuse, so a machine with this file would have "
            "no firewall. Save it as UTF-8 with LF line ends and no BOM, for example with dos2unix."
        )
    return text if text.endswith("\n") else text + "\n"


def _link_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,14}", name, re.ASCII):
        raise InputError(f"--uplink is {name!r:.40}, but a link's name is up to 15 letters, digits, dots and dashes.")
    if name in ("lo", "all", "default"):
        raise InputError(f"--uplink is {name!r}, which Linux keeps for itself. Name the physical link, as in enp3s0.")
    return name


def _user_ids(given: str) -> tuple[int, int]:
    """Read a user's name, or `UID` or `UID:GID`. A user who has no account here gets the group of the same number."""
    numbers = re.fullmatch(r"(\d{1,10})(?::(\d{1,10}))?", given.strip(), re.ASCII)
    try:
        account = pwd.getpwuid(int(numbers[1])) if numbers else pwd.getpwnam(given.strip())
        user, group = account.pw_uid, account.pw_gid
    except (KeyError, ValueError, OverflowError):
        if not numbers:
            raise InputError(f"--user is {given!r:.40}, but this machine has no such user. Give their id.") from None
        user = group = int(numbers[1])
    if numbers and numbers[2]:
        group = int(numbers[2])
    if max(user, group) > _LAST_ID:
        raise InputError(f"--user is {given!r:.40}, but the lab's device has only the ids up to {_LAST_ID}.")
    return user, group


def _several(given: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None) -> tuple[str, ...]:
    return tuple(map(os.fsdecode, [given] if isinstance(given, str | os.PathLike) else given or ()))

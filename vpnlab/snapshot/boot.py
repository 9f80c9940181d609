"""Finds the rules in which a machine may differ after its next boot. Nothing here does I/O.

The kernel does not tell who loaded a rule, or when. So a rule counts as one of the boot only if it is saved for an
enabled service, or belongs to a daemon. Any other is *unsaved*: it may have been typed, or a script of the user's may
load it. That leaves open what a boot or a reload does.

A snapshot is refused if there is a sign against a blocking rule. One is that it is in the file of a service that is not
enabled. The other is that the machine's hooks may have been others since the boot, and the rule is unsaved.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import structs

from vpnlab.snapshot.file import Doubt, Snapshot
from vpnlab.snapshot.rules import Part, fixed_sets, is_blocking, is_firewall_rule, listed_parts, parts_of


class Service(NamedTuple):
    """A systemd service that loads saved rules."""

    name: str
    loads: str
    """The shell commands that load what it would."""


_NFT_FILE = "if [ -e /etc/sysconfig/nftables.conf ]; then echo /etc/sysconfig; else echo /etc; fi"
# ufw's own start would also load modules, set sysctls and run the user's scripts.
_UFW = """
cd /etc/ufw && grep -qiE '^ENABLED=.?yes' ufw.conf || exit
setting() { sed -n "s/^$1=//Ip" /etc/default/ufw | tail -n 1 | tr -cd A-Za-z | tr a-z A-Z; }
for six in '' 6; do
    is_off=; [ -z "$six" ] || [ "$(setting IPV6)" = YES ] || is_off=DROP
    files="before$six.rules after$six.rules user$six.rules"
    { echo '*filter'; grep -ohE "ufw$six-[a-z-]+" $files | sort -u | sed 's/.*/:& - [0:0]/'; echo COMMIT; } |
        ip${six}tables-restore
    for way in input output forward; do
        policy=${is_off:-$(setting DEFAULT_${way}_POLICY)}; chain=ufw$six-reject-$way
        [ "$policy" = ACCEPT ] || ip${six}tables -P $(echo $way | tr a-z A-Z) DROP
        [ "$policy" != REJECT ] || { ip${six}tables -N $chain; ip${six}tables -A $chain -j REJECT; }
    done
    [ -n "$is_off" ] || for file in $files; do ip${six}tables-restore --noflush $file; done
done
"""
# The service only runs plugins, which come in other packages.
_PERSISTENT = """
has() { ls /usr/share/netfilter-persistent/plugins.d/*-$1; }
cd /etc/iptables || exit
has ipset && ipset restore <ipsets
has ip4tables && iptables-restore rules.v4
has ip6tables && ip6tables-restore rules.v6
"""


def hiding(*folders: str) -> str:
    """Return a command that empties these folders. It needs a mount namespace of its own."""
    return f"for each in {' '.join(folders)}; do [ ! -d $each ] || mount -n -t tmpfs none $each || exit; done"


# Its unit has ProtectHome.
NFTABLES = Service("nftables", f"{hiding('/home', '/root', '/run/user')} && nft -f $({_NFT_FILE})/nftables.conf")
SERVICES = (
    Service("ufw", _UFW),
    NFTABLES,
    Service("netfilter-persistent", _PERSISTENT),
    *(
        Service(name, f"{name}-restore /etc/iptables/{name}.rules || {name}-restore /etc/sysconfig/{name}")
        for name in ("iptables", "ip6tables")
    ),
)
KILL_SWITCH = "vpnlab-killswitch"

_OF_IPTABLES = "netfilter-persistent", "iptables", "ip6tables"
_RIVALS = {"ufw": _OF_IPTABLES, **dict.fromkeys(("nftables", *_OF_IPTABLES), ("firewalld",))}
"""For each service, those that may undo its work at boot. firewalld's unit keeps the others from starting, and
iptables-restore replaces whole tables, in no fixed order with ufw."""
_ENABLE_IPV6 = "NetworkManager", "systemd-networkd", "connman"
"""These turn IPv6 on for a link that they bring up, whatever sysctl.d has set."""

_DAEMONS = (
    ("ufw", r":ufw6?-user-output ", r"-A (?:[A-Z]+ -j ufw6?-|ufw6?-skip-to-|ufw6?-before-\w+ -j ufw6?-user-\w+$)"),
    ("firewalld", r"", r"^\w+ firewalld "),
    ("", r":DOCKER ", r"(?:-A|-j) DOCKER(?!-USER)|-j DOCKER-USER|-A DOCKER-USER -j RETURN|:FORWARD DROP"),
    ("", r":DOCKER ", r"raw -A PREROUTING -d \S+ ! -i "),
    ("", r"", r"(?:-A|-[jg]) (?:LIBVIRT_|KUBE-|CNI-|NETAVARK|f2b-|ts-)|from all fwmark 0x80000/0xff0000 7$"),
    ("", r"", r"^\w+ (?:docker-bridges|libvirt_network|netavark|lxd|incus|f2b-table) "),
)
"""For daemons that make their rules anew at each start: the service that must be enabled if those rules are to guard
the boot, the sign that the daemon is on, and what its rules look like. Of ufw's, these are only the ones that are in
none of its files."""
_STOPS = re.compile(r"\b(?:drop|reject)\b|-j (?:DROP|REJECT)\b")
_DISPATCHES = re.compile(r" firewalld \w+_(?:POLICIES|ZONES)")
_ACTIONS = {"6": "blackhole", "7": "unreachable", "8": "prohibit"}
_DIVERTS = re.compile(r"\b(?:return|dnat|redirect|queue)\b|-j (?:RETURN|DNAT|REDIRECT)\b")
_GUARDING_SYSCTL = re.compile(r".*/(?:(?:disable_ipv6|arp_ignore|arp_filter) [1-9]\d*|rp_filter 1)")
_SAVED_SYSCTL = re.compile(r"(?m)^[ \t]*-?net(?P<name>[./]\S+?)[ \t]*=[ \t]*(?P<value>\d+)")


class Boot(NamedTuple):
    """What a machine loads at boot. Nothing is known of that for a container without systemd."""

    enabled: Collection[str] | None = None
    """The enabled services, or None without systemd."""
    saved: Mapping[str, list[Part]] = {}
    """What each of `SERVICES` would load, in its order."""
    sysctls: str = ""
    """The files of sysctl.d, in the order in which they are applied."""
    changed_daemons: Collection[str] = ()
    """The daemons whose settings differ from the saved ones."""
    flushes: bool = False
    """Whether the file of nftables.service flushes all tables."""

    @property
    def loaded(self) -> dict[str, list[Part]]:
        return {name: parts for name, parts in self.saved.items() if name in (self.enabled or ())}


def _not_of_daemons(snapshot: Snapshot, parts: Iterable[Part], but: Collection[str] = ()) -> list[Part]:
    """Leave out the daemons' rules. One that blocks by the name of an uplink or a tunnel was typed into their chains.

    Only firewalld makes such rules, in the chains that hand a link's packets to its zone.
    """
    listings = "\n".join(snapshot.rules.values())
    rules = (rule for name, sign, rule in _DAEMONS if name not in but and re.search(sign, listings))
    of_daemons = re.compile("|".join(rules))
    links = *snapshot.ways_out, *(link.name for link in snapshot.links if link.kind == "wireguard")
    names = "|".join([r"wg[\w+*-]*", *map(re.escape, links)])
    by_link = re.compile(rf"(?:-o|oif(?:name)?(?: !=)?(?: \{{[^}}]*?)?) \"?(?:{names})[\" ]")

    def is_typed(part: Part) -> bool:
        return bool(_STOPS.search(part[2]) and by_link.search(part[2]) and not _DISPATCHES.search(part[1]))

    return [part for part in parts if not of_daemons.search(f"{part[1]} {part[2]}") or is_typed(part)]


def doubts(snapshot: Snapshot, boot: Boot, *, configs_changed: bool, has_configs: bool) -> Iterator[Doubt]:
    """Yield the blocking rules against whose loading at boot there is a sign."""
    enabled, parts = boot.enabled, _not_of_daemons(snapshot, filter(is_blocking, parts_of(snapshot)))
    ours = [part for part in parts if " vpnlab_killswitch " in part[1]]
    if ours and enabled is not None and KILL_SWITCH not in enabled:
        yield Doubt(*ours[0], service=KILL_SWITCH)
    # wg-quick sets this sysctl for a full tunnel, and does not set it back.
    ran_from_elsewhere = not has_configs and snapshot.sysctls.get("ipv4/conf/all/src_valid_mark") == 1
    other_hooks = configs_changed or ran_from_elsewhere
    saved = {name: set(held) for name, held in boot.saved.items()}
    for part in (each for each in parts if " vpnlab_killswitch " not in each[1]):
        savers = [name for name, held in saved.items() if part in held]
        if savers and enabled is not None and not set(savers) & set(enabled):
            yield Doubt(*part, service=savers[0])
        elif other_hooks and (not savers or enabled is None):
            yield Doubt(*part)


def is_guard(part: Part) -> bool:
    """Return whether the rule or setting may keep a packet from leaving."""
    if part[0] == "sysctl":
        return bool(_GUARDING_SYSCTL.fullmatch(f"{part[1]} {part[2]}"))
    return is_blocking(part) or (is_firewall_rule(part) and bool(_DIVERTS.search(part[2])))


def unsaved(snapshot: Snapshot, boot: Boot) -> Iterator[Doubt]:
    """Yield the guards that nothing is known to load at boot, or not as often as they are loaded now."""
    enabled, left = boot.enabled or (), parts_of(snapshot)
    for parts in boot.loaded.values():
        left &= parts_of(snapshot) - Counter(parts)
    unsure = [name for name, _, _ in _DAEMONS if name and (name not in enabled or name in boot.changed_daemons)]
    for part in _not_of_daemons(snapshot, filter(is_guard, left), but=unsure):
        is_installed = " vpnlab_killswitch " in part[1] and KILL_SWITCH in enabled
        if not is_installed and not (part[0] == "sysctl" and _saved_value(part[1], boot.sysctls) == part[2]):
            yield Doubt(*part)


def contested(snapshot: Snapshot, boot: Boot) -> Iterator[Doubt]:
    """Yield the guards that another enabled service may undo at boot, each with that service."""
    enabled, saved = boot.enabled or (), {name: set(parts) for name, parts in boot.loaded.items()}
    for part in filter(is_guard, parts_of(snapshot)):
        if re.fullmatch(r"ipv6/conf/(?!all/|default/).*/disable_ipv6", part[1]):
            threats = [[x for x in _ENABLE_IPV6 if x in enabled]]
        else:
            savers = [name for name in saved if part in saved[name] and " vpnlab_killswitch " not in part[1]]
            threats = [[x for x in _RIVALS[name] if x in enabled and x not in savers] for name in savers]
        if threats and all(threats):
            yield Doubt(*part, service=threats[0][0])


def _saved_value(name: str, files: str) -> str | None:
    """Return the value that these files give a link's sysctl, by its name or else by one for all links."""
    values = {}
    for found in _SAVED_SYSCTL.finditer(files):
        swapped = found["name"].translate(str.maketrans("./", "/.")) if found["name"][0] == "." else found["name"]
        values[swapped[1:]] = found["value"]
    family, _, link, setting = name.split("/")
    wider = (f"{family}/conf/{each}/{setting}" for each in ("default", "all") if link != "all")
    patterns = (each for each in reversed(values) if fnmatchcase(name, each))
    return next((values[each] for each in (name, *patterns, *wider) if each in values), None)


def unloaded(snapshot: Snapshot, boot: Boot) -> Iterator[Doubt]:
    """Yield each enabled service's first rule that is not loaded in its saved order, and its sets that have changed.

    These may open what is now closed.
    """
    sets = set(fixed_sets(snapshot))
    for service, saved in boot.loaded.items():
        chains = defaultdict(list)
        for part in filter(is_firewall_rule, listed_parts(snapshot)):
            chains[_chain_of(part)].append(part)
        rest = {chain: iter(parts) for chain, parts in chains.items()}
        rules = _not_of_daemons(snapshot, filter(is_firewall_rule, saved))
        if missing := next((part for part in rules if part not in rest.get(_chain_of(part), ())), None):
            yield Doubt(*missing, service=service)
        changed = _not_of_daemons(snapshot, (part for part in saved if part[0] == "set" and part not in sets))
        yield from (Doubt("set", place, "", service) for _, place, _ in changed)


def flushed(snapshot: Snapshot, boot: Boot) -> Iterator[Doubt]:
    """Yield the guards that a reload of nftables.service takes from iptables, and so from ufw or Docker.

    The legacy back end is out of its reach.
    """
    if boot.flushes and "nftables" in boot.loaded:
        rules = {source: text if source in ("iptables", "ip6tables") else "" for source, text in snapshot.rules.items()}
        lost = parts_of(structs.replace(snapshot, rules=rules)) - Counter(boot.loaded["nftables"])
        yield from (Doubt(*part) for part in lost.elements() if "tables" in part[0] and is_guard(part))


def _chain_of(part: Part) -> tuple[str, ...]:
    return part[:2] if part[0] == "nft" else (*part[:2], part[2].split()[1])


def uncertainty(snapshot: Snapshot, uplink: str, *, only_firewall: bool = False) -> str | None:
    """Say why the machine may differ after a boot, or after a reload of its firewall."""
    held = parts_of(snapshot)
    for each in (x for x in snapshot.unsaved if (x.tool, x.place, x.text) in held):
        if each.tool == "nft" or "tables" in each.tool:
            return f"nothing is known to load the machine's rule `{_quote(each)}` again"
        if each.tool != "sysctl" and not only_firewall:
            return f"nothing is known to bring back the machine's {each.tool} `{_quote(each)}`"
        if not only_firewall and each.place.split("/")[2:3] in (["all"], ["default"], [uplink]):
            return f"no file of sysctl.d sets the machine's net.{each.place.replace('/', '.')} to {each.text}"
    for each in (x for x in snapshot.contested if (x.tool, x.place, x.text) in held and not only_firewall):
        if each.tool != "sysctl":
            return f"{each.service}.service is enabled too, and may displace the machine's rule `{_quote(each)}`"
        if each.place.split("/")[2] == uplink:
            return f"{each.service}.service may turn IPv6 on again when it brings {uplink} up"
    for each in snapshot.unloaded:
        if each.tool == "set":
            return f"{each.service}.service would give the set `{each.place}` other members than it now has"
        return f"{each.service}.service would load `{_quote(each)}`, which the machine now lacks or has elsewhere"
    return None


def _quote(doubt: Doubt) -> str:
    rule, _, last = doubt.text.strip().rpartition(" ")
    return f"{rule} {_ACTIONS.get(last, last) if doubt.tool.endswith('-rule') else last}".strip()[:200]


def objection(snapshot: Snapshot) -> str | None:
    """Say why the snapshot cannot stand for the machine after a boot, if it still has a rule that is in doubt."""
    held = parts_of(snapshot) if snapshot.doubts else ()
    if not (doubt := next((x for x in snapshot.doubts if (x.tool, x.place, x.text) in held), None)):
        return None
    rule = f"the rule `{_quote(doubt)}`"
    if doubt.service == KILL_SWITCH:
        return "a boot would not load harden's kill switch. Confirm or undo it, and take the snapshot again."
    if doubt.service:
        return (
            f"{rule} is saved for {doubt.service}.service, which is not enabled, so a boot would not load it. Run "
            f"`sudo systemctl enable {doubt.service}`, or reboot. Then take the snapshot again."
        )
    return (
        f"{rule} may load at boot, or a hook that is now gone may have left it: since the boot, /etc/wireguard has "
        "changed, or a tunnel has run from elsewhere. Reboot, and take the snapshot again before you do either."
    )

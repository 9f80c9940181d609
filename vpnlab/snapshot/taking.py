"""Takes a snapshot with commands that only read.

To see which rules a service has saved, its file is loaded in an empty network namespace.
"""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping

from msgspec import structs

from vpnlab.base.bpf import diverting_programs
from vpnlab.base.diverting import diverting_filters, outgoing_policies
from vpnlab.base.errors import HostError
from vpnlab.base.keys import without_keys
from vpnlab.base.programs import search_path
from vpnlab.base.tc import filter_places
from vpnlab.snapshot.boot import (
    NFTABLES,
    SERVICES,
    Boot,
    Service,
    contested,
    doubts,
    flushed,
    hiding,
    unloaded,
    unsaved,
)
from vpnlab.snapshot.file import Snapshot
from vpnlab.snapshot.listing import COMMANDS, snapshot_of
from vpnlab.snapshot.resolved import LISTINGS, with_lan_first, with_upstreams
from vpnlab.snapshot.rules import Part, fixed_sets, listed_parts

_WAIT_S = 120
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
# To ask for a table that the kernel lacks would load its module. For ebtables, /proc has no list of them.
_HAS_EBTABLE = '[ -d /sys/module/ebtable_{0} ] || grep -qs ebtable_{0} "/lib/modules/$(uname -r)/modules.builtin"'
_LEGACY_TABLES = [
    *(("ebtables", f"-t {table} -L", _HAS_EBTABLE.format(table)) for table in ("filter", "nat", "broute")),
    ("arptables", "-L -n", "grep -qs . /proc/net/arp_tables_names"),
]
_FLUSHES = (
    f"nft add table ip vpnlab && ({NFTABLES.loads}) >/dev/null && ! nft list table ip vpnlab >/dev/null && echo yes"
)
# Before the network is up, no host name in a rule can be looked up. These daemons would answer in any namespace.
_NO_LOOKUPS = hiding("/run/systemd/resolve", "/run/nscd", "/run/dbus", "/run/avahi-daemon")


def take_snapshot() -> Snapshot:
    if os.geteuid() != 0:
        raise HostError('Only root can read the firewall. Run `sudo "$(command -v vpnlab)" snapshot`.')
    outputs = {name: _output(name, command) for name, command in COMMANDS.items()}
    snapshot, boot = snapshot_of(outputs), Boot()
    found_bypasses = (without_keys(each)[:200] for each in _bypasses(snapshot, outputs))
    snapshot = structs.replace(snapshot, bypasses=tuple(dict.fromkeys(found_bypasses)))
    if outputs["resolved"]:
        listings = {name: _output("systemd-resolved's settings", command) for name, command in LISTINGS.items()}
        if (names := with_lan_first(snapshot, listings)).systemd_resolved:
            snapshot = structs.replace(snapshot, names=with_upstreams(names, listings, snapshot.links))
    if not _output("namespaces", _IS_A_MACHINE):
        return snapshot  # a bare network namespace never boots or reloads, so its rules stand as given files do
    if _output("boot", _HAS_BOOTED):
        boot, has_configs = _boot_of(snapshot, outputs), bool(_output("configs", _CONFIGS))
        changed = has_configs and bool(_output("configs", _CHANGED))
        found = doubts(snapshot, boot, configs_changed=changed, has_configs=has_configs)
        snapshot = structs.replace(snapshot, doubts=tuple(found), flushed=tuple(flushed(snapshot, boot)))
        snapshot = structs.replace(snapshot, contested=tuple(contested(snapshot, boot)))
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
    try:
        yield from diverting_programs()
    except OSError as error:
        yield f"BPF programs that could not be listed ({error.strerror})"
    for network, policy in outgoing_policies(_output("IPsec policies", "ip xfrm policy list nosock; true")):
        if " tmpl " in policy:
            yield f"IPsec policy for {network}"
    for name in ("ip-route", "ip6-route"):
        # ip prints the outer destination under the same key as the route's own, which comes first.
        for route in json.loads(outputs[name] or "[]", object_pairs_hook=lambda pairs: dict(reversed(pairs))):
            if any("encap" in hop for hop in (route, *route.get("nexthops", ()))):
                yield f"route to {route['dst']} with `encap`"
    if _output("multicast routing", "grep -svx 0 /proc/sys/net/ipv[46]/conf/all/mc_forwarding; true"):
        yield "multicast routing"
    yield from _legacy_frame_rules(has_bridge=any(link.kind == "bridge" for link in snapshot.links))


def _legacy_frame_rules(*, has_bridge: bool) -> Iterator[str]:
    """Yield the first rule of each table that only the legacy ebtables or arptables lists. nft lists the others'."""
    for tool, arguments, is_there in _LEGACY_TABLES:
        if (has_bridge or tool != "ebtables") and _output(tool, f"if {is_there}; then echo yes; fi"):
            listing = _output(
                tool,
                f"if command -v {tool}-legacy >/dev/null; then {tool}-legacy {arguments}; "
                f"elif {tool} --version 2>/dev/null | grep -qv nf_tables; then {tool} {arguments}; fi; true",
            )
            if not listing:
                yield f"{tool}-legacy table (install {tool} to have it read)"
            elif rule := re.search(r"(?m)^-.*|^.*\bpolicy:? DROP.*", listing):
                yield f"{tool}-legacy rule `{rule[0].strip()}`"


def _boot_of(snapshot: Snapshot, outputs: Mapping[str, str]) -> Boot:
    units, has_firewalld = _output("services", _ENABLED).split(), "table inet firewalld " in snapshot.rules["nft"]
    # A saved rule may name a link that is there before the network starts. In a container that is a veth.
    early = [x.name for x in snapshot.links if not x.kind or (x.kind == "veth" and x.name in snapshot.uplinks)]
    return Boot(
        enabled={unit.removesuffix(".service") for unit in units} if units else None,
        saved={service.name: _saved_by(service, outputs, early) for service in SERVICES},
        sysctls=_output("sysctl.d", _SAVED_SYSCTLS),
        changed_daemons=_output("firewalld", _FIREWALLD_CHANGED).split() if has_firewalld else (),
        flushes=bool(_in_empty_namespace(NFTABLES.name, _FLUSHES, early)),
    )


def _saved_by(service: Service, outputs: Mapping[str, str], links: list[str]) -> list[Part]:
    """Return the firewall's parts that the service would load. There are none if its file cannot be tried."""
    listings = (f"({COMMANDS[name]}); printf '\\0'" for name in _OF_FIREWALL)
    script = "\n".join([f"({service.loads}) >/dev/null", *listings])
    texts = _in_empty_namespace(service.name, script, links).split("\0")[:-1]
    if len(texts) != len(_OF_FIREWALL):
        return []
    loaded = snapshot_of({**outputs, **dict(zip(_OF_FIREWALL, texts, strict=True))})
    return [*(part for part in listed_parts(loaded) if part[0] in _OF_FIREWALL), *fixed_sets(loaded)]


def _in_empty_namespace(name: str, script: str, links: list[str]) -> str:
    stand_ins = "".join(f"ip tuntap add dev {shlex.quote(each)} mode tap\n" for each in links if each != "lo")
    whole = f"{_NO_LOOKUPS}\n{stand_ins}{script}"
    return _output(name, f"unshare --net --mount sh -c {shlex.quote(whole)}; true")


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

"""The keys, config files and commands of one job. Nothing here does I/O."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from random import Random

from msgspec import structs

from vpnlab.base.traffic import WEB_PORT
from vpnlab.clients.file import DIRECT, Client
from vpnlab.clients.script import RUNNER
from vpnlab.clients.templates import Pieces, Value, Values, fill, fill_lines, is_left_out
from vpnlab.faults.case import Case
from vpnlab.faults.path import NarrowPath, PeerNewPort
from vpnlab.faults.plan import Plan, RelayAddress
from vpnlab.faults.validation import IMPOSTOR, peer_name
from vpnlab.jobs import servers
from vpnlab.jobs.addresses import make_plan
from vpnlab.jobs.job import Job
from vpnlab.jobs.many_ranges import with_short_lines
from vpnlab.peers.config import Config, Endpoint, encode_key, parse_config, replace_keys
from vpnlab.peers.config.model import PeerConfig
from vpnlab.peers.network import Address
from vpnlab.peers.server.peer import PeerKeys
from vpnlab.peers.wireguard import public_key

ENDPOINT_NAME = "vpn.lab.test"

_IPV6_LEAST_MTU = 1280
_FIRST_SECOND_PORT = 61820
_NO_KEY = encode_key(bytes(32))
_SECOND_KEY = encode_key(bytes(range(1, 33)))
_HALF_RANGES, _INNER_RANGES = "10.9.0.0/25, fd09::/65", "10.9.0.64/26, fd09::4000:0:0:0/66"
_INNERMOST_RANGES = "10.9.0.96/27, fd09::6000:0:0:0/67"
"""The first peer has these inside the second's ranges, so neither order of the peers finds the best match."""
_ALLOWED_IPS = {
    "full": "0.0.0.0/0, ::/0",
    "narrow": "10.9.0.0/24",
    "split": _HALF_RANGES,
    "overlapping": f"{_HALF_RANGES}, {_INNERMOST_RANGES}",
    "gateway": "0.0.0.0/0",
    "gateway-ipv6": "10.9.0.0/25, ::/0",
}
_ALLOWED_IPS_OF_A_SERVER = _ALLOWED_IPS | {"gateway": "10.9.0.0/25", "gateway-ipv6": "10.9.0.0/25, fd09::/65"}
"""The lab's clients reach the internet through the server, so none of them can own a default route."""
_SECOND_PEERS_RANGES = {
    "overlapping": _INNER_RANGES,
    "gateway": "10.9.0.64/32",
    "gateway-ipv6": "10.9.0.64/32, fd09::40/128",
}
_WG_BY_PATH = re.compile(r"(?<![\w/.$}-])(?:/[\w.-]+)+/wg(?= +(?:set|setconf|addconf|syncconf) )")
"""Matches `wg` called by its path in a hook. The path is removed, so that the device's `wg` keeps the lab's keys."""
_BREAK: dict[str, Callable[[str], str]] = {
    "garbled": lambda text: text.replace("[Peer]", "this is not a config"),
    "short-key": lambda text: re.sub(r"(PublicKey = .{20}).*", r"\1", text),
    "no-endpoint": lambda text: re.sub(r"Endpoint.*\n", "", text),
}
DEFAULT_MTU = 1420


@dataclass(frozen=True, kw_only=True)
class Setup:
    job: Job
    plan: Plan
    config: Config
    """The first config, with the lab's keys."""
    mtu: int
    keys: Mapping[str, PeerKeys]
    """The keys of each peer, including the impostor, by name."""
    files: Mapping[str, str]
    """The text of each file that the client is given, by file name."""
    fields: Values
    """The values of the placeholders, taken from the first config."""
    listens_at: Address | None = None
    """Where the lab's clients reach the server, if one is under test."""

    @property
    def peer_mtu(self) -> int:
        """The peer's MTU. On a narrow path it keeps the default, as a server does, or it would hide a wrong client
        MTU."""
        return max(self.mtu, DEFAULT_MTU if _fitting_mtu(self.job.case) else _IPV6_LEAST_MTU)

    @property
    def tunnel_name(self) -> str | None:
        """The name that the tunnel will get. It is known only for clients that name it after the config's file."""
        return PurePath(next(iter(self.files))).stem if self.job.only_sets_up else None

    def start_command(self, paths: Mapping[str, str], program: Sequence[str]) -> list[str]:
        client, tunnel = self.job.client, self.job.case.tunnel
        start = list(client.start_of(self.job.via))
        privacy = client.deny_private if tunnel.deny_private else client.allow_private
        extra = [] if "{deny_private}" in start else list(privacy)
        if tunnel.rotate_every_s is not None:
            extra += [fill(a, {"every": str(tunnel.rotate_every_s)}) for a in client.via[self.job.via].every]
        place = next((start.index(end) for end in ("--", "{program}") if end in start), len(start))
        start[place:place] = extra
        lists = {"{program}": program, "{deny_private}": self.command(privacy, paths)}
        entry_point = () if client.start_of(self.job.via) else self.job.start  # It has no placeholders.
        return [*entry_point, *(word for each in start for word in lists.get(each, self.command([each], paths)))]

    def command(self, arguments: Sequence[str], paths: Mapping[str, str]) -> list[str]:
        values = {**self.fields, **paths}
        return [fill(argument, values) for argument in arguments if not is_left_out(argument, values)]

    def variables(self, paths: Mapping[str, str]) -> dict[str, str]:
        """Return the client file's `env`, with its placeholders filled in."""
        values = {**self.fields, **paths}
        return {name: fill(text, values) for name, text in self.job.client.env.items() if not is_left_out(text, values)}


def make_setup(job: Job) -> Setup:
    return _server_setup(job) if job.tests_server else _client_setup(job)


def _server_setup(job: Job) -> Setup:
    tunnel, random = job.case.tunnel, Random(f"{job.seed} keys")
    source, original = job.config_path or "the lab's config", job.config_text
    if original is None and tunnel.allowed_ips == "full":
        original = servers.default_config(tunnel)
    elif original is None:
        original = _default_config(job.case, 0, server=True)
    given = parse_config(original, source, server=True)
    plan, played = servers.plan_for_server(given, tunnel, source)

    server_key, port = random.randbytes(32), given.listen_port or servers.LISTEN_PORT
    keys = {each.public_key: _peer_keys(each, server_key, random) for each in given.peers}
    text = servers.listening(_with_keys(original, server_key, keys), port)
    config = parse_config(text, source, server=True)
    fields = config_fields(config, text, job.client, job.dir_for_client, plan.targets[0])
    return Setup(
        job=job,
        plan=structs.replace(plan, uplink=job.machine.uplink, allowed=job.machine.allowed),
        config=config,
        mtu=config.mtu or DEFAULT_MTU,
        keys={client.peer: keys[each.public_key] for client, each in zip(plan.clients, played, strict=True)},
        files={_config_name(job): fill_lines(job.client.config_template, fields)},
        fields=fields,
        listens_at=(plan.lan.device[1 if tunnel.endpoint == "ipv6" else 0], port),
    )


def _peer_keys(peer: PeerConfig, tested_private_key: bytes, random: Random) -> PeerKeys:
    private, preshared = random.randbytes(32), random.randbytes(32) if peer.preshared_key else None
    return PeerKeys(private, public_key(tested_private_key), preshared)


def _with_keys(text: str, private_key: bytes, peers: Mapping[bytes, PeerKeys]) -> str:
    """Put the lab's keys into a config. `peers` has the new keys of each peer, by its public key in `text`."""
    new = {old: (public_key(keys.private_key), keys.preshared_key) for old, keys in peers.items()}
    return _WG_BY_PATH.sub("wg", replace_keys(text, private_key=private_key, peers=new))


def _client_setup(job: Job) -> Setup:
    tunnel, random = job.case.tunnel, Random(f"{job.seed} keys")
    source = job.config_path or "the lab's config"
    count = tunnel.folder.count("good") or 1
    originals = [_default_config(job.case, i) if job.config_text is None else job.config_text for i in range(count)]
    keys: dict[str, PeerKeys] = {}
    texts = []
    machine = job.machine
    completed = tuple(original + machine.beside_config for original in originals)
    originals = list(completed) if machine.assumed_setup else originals
    both_families = tunnel.endpoint == "name-both-families"
    parsed, plan = _read(completed, source, machine.own_addresses, both_families=both_families)
    if resolvers := machine.resolvers_for(parsed[0]):  # The lab serves them as it would those of a DNS line.
        with_dns = tuple(f"{text}\n[Interface]\nDNS = {', '.join(resolvers)}\n" for text in completed)
        _, plan = _read(with_dns, source, machine.own_addresses, both_families=both_families)
    if job.interactive or any(isinstance(fault, PeerNewPort) for fault in job.case.faults):
        plan = _with_second_ports(plan)
    for original, config in zip(originals, parsed, strict=True):
        client_key = random.randbytes(32)
        new = {peer.public_key: _peer_keys(peer, client_key, random) for peer in config.peers}
        for peer in config.peers:
            if peer.endpoint:
                keys[peer_name(len(keys))] = new[peer.public_key]
        text = _with_keys(original, client_key, new)
        texts.append(with_short_lines(text) if job.starts_wg_quick else text)
    # The impostor is set up as well as it can be: it lacks only the peer's private key.
    keys[IMPOSTOR] = PeerKeys(random.randbytes(32), keys["peer"].client_key, keys["peer"].preshared_key)

    configs = [parse_config(text + machine.beside_config, source) for text in texts]
    fields = [
        config_fields(config, text, job.client, job.dir_for_client, plan.targets[0])
        for config, text in zip(configs, texts, strict=True)
    ]
    good = iter([fill_lines(job.client.config_template, each) for each in fields])
    names = [_config_name(job)] if job.via == DIRECT else [f"wg{i}.conf" for i in range(len(tunnel.folder))]
    plan = structs.replace(
        plan, uplink=machine.uplink, allowed=machine.allowed, user=machine.user, assumed_setup=machine.assumed_setup
    )
    items = dict(zip(names, tunnel.folder, strict=True))
    return Setup(
        job=job,
        plan=structs.replace(plan, bad_configs=tuple(name for name in names if items[name] != "good")),
        config=configs[0],
        mtu=configs[0].mtu or DEFAULT_MTU,
        keys=keys,
        files={name: next(good) if item == "good" else _BREAK[item](texts[0]) for name, item in items.items()},
        fields=fields[0],
    )


@lru_cache(maxsize=256)
def _read(
    texts: tuple[str, ...], source: str, own: tuple[str, ...], *, both_families: bool
) -> tuple[tuple[Config, ...], Plan]:
    """Parse the configs and make the plan. Neither depends on the seed, and a hunt asks for them thousands of times."""
    configs = tuple(parse_config(text, source) for text in texts)
    endpoints = [peer.endpoint for config in configs for peer in config.peers if peer.endpoint]
    return configs, make_plan(configs[0], endpoints, source, both_families=both_families, own=own)


def _with_second_ports(plan: Plan) -> Plan:
    """Add a second port to each relay address. It avoids the ports at which the probe looks for leaks."""
    taken = {*plan.ports, *(relay_address.port for relay_address in plan.relay_addresses)}
    free = (port for port in range(_FIRST_SECOND_PORT, 65536) if port not in taken)
    seconds = (RelayAddress(x.peer, x.ip, next(free), moved=x.moved, second=True) for x in plan.relay_addresses)
    return structs.replace(plan, relay_addresses=(*plan.relay_addresses, *seconds))


def _fitting_mtu(case: Case) -> int | None:
    """Return the MTU for the lab's own config if the case has a narrow path, or else None."""
    family = 4 if case.tunnel.endpoint in ("ipv4", "name") else 6
    mtus = [fault.fitting_mtu(family) for fault in case.faults if isinstance(fault, NarrowPath)]
    return min(DEFAULT_MTU, *mtus) if mtus else None


def _default_config(case: Case, index: int, *, server: bool = False) -> str:
    tunnel = case.tunnel
    mtu = min(filter(None, (tunnel.mtu, _fitting_mtu(case))), default=None)
    hosts = {"ipv4": f"192.0.2.{10 + index}", "ipv6": f"[2001:db8:ffff::{10 + index}]"}
    narrow = tunnel.allowed_ips == "narrow"
    name = f"{index + 1}.{ENDPOINT_NAME}" if index else ENDPOINT_NAME
    lines = [
        "[Interface]",
        "Address = 10.9.0.2/24" + ("" if narrow else ", fd09::2/64"),
        *([] if server else ["DNS = 10.9.0.1"]),
        *([f"MTU = {mtu}"] if mtu else []),
        "[Peer]",
        f"PublicKey = {_NO_KEY}",
        f"PresharedKey = {encode_key(bytes(range(32)))}" if tunnel.preshared_key else "",
        f"AllowedIPs = {(_ALLOWED_IPS_OF_A_SERVER if server else _ALLOWED_IPS)[tunnel.allowed_ips]}",
        f"Endpoint = {hosts.get(tunnel.endpoint, name)}:51820",
        f"PersistentKeepalive = {tunnel.keepalive}" if tunnel.keepalive else "",
    ]
    if ranges := _SECOND_PEERS_RANGES.get(tunnel.allowed_ips):
        lines += "[Peer]", f"PublicKey = {_SECOND_KEY}", f"AllowedIPs = {ranges}"
        lines.append(f"Endpoint = 192.0.2.{30 + index}:51820")
        if tunnel.preshared_key:
            lines.append(f"PresharedKey = {encode_key(bytes(range(2, 34)))}")
        if tunnel.keepalive:
            lines.append(f"PersistentKeepalive = {min(2 * tunnel.keepalive, 65535)}")
    return "\n".join(lines)


def _config_name(job: Job) -> str:
    """Return the config's file name. The user's name is kept, because their rules may name the interface made from
    it."""
    own = PurePath(job.config_path or "").name
    keeps = (
        job.client.config_name == "wg0.conf"
        and RUNNER not in job.client.start
        and re.fullmatch(r"[\w=+.-]{1,15}\.conf", own, re.ASCII)
    )
    return own if keeps else job.client.config_name


def config_fields(config: Config, text: str, client: Client, folder: str, target: str) -> dict[str, Value]:
    """Return the value of each placeholder. `text` is the wg-quick file. A peer with no endpoint is skipped."""
    assert config.private_key
    addresses, servers = [each.ip for each in config.addresses], list(map(str, config.dns_servers))
    shared: dict[str, Value] = {
        "wg_quick": text,
        "private_key": encode_key(config.private_key),
        "address": next(map(str, addresses), ""),
        "address_v4": next((str(each) for each in addresses if each.version == 4), ""),
        "address_v6": next((str(each) for each in addresses if each.version == 6), ""),
        "addresses": list(map(str, config.addresses)),
        "dns": servers,
        "dns_server": next(iter(servers), ""),
        "listen_port": config.listen_port or "",
        "mtu": config.mtu or DEFAULT_MTU,
        "dir": folder,
        "target": str(Endpoint(target, WEB_PORT)),
        "target_host": target,
        "target_port": WEB_PORT,
    }
    peers = [shared | _peer_fields(peer) for peer in config.peers if peer.endpoint or client.way_in.serves]
    return peers[0] | {"peers": Pieces(tuple(fill_lines(client.peer_template, peer) for peer in peers))}


def _peer_fields(peer: PeerConfig) -> dict[str, Value]:
    return {
        "public_key": encode_key(peer.public_key),
        "preshared_key": encode_key(peer.preshared_key) if peer.preshared_key else "",
        "endpoint": str(peer.endpoint or ""),
        "endpoint_host": peer.endpoint.host if peer.endpoint else "",
        "endpoint_port": peer.endpoint.port if peer.endpoint else "",
        "allowed_ips": list(map(str, peer.allowed_ips)),
        "keepalive": peer.keepalive_s or 0,
    }

"""Turns the observations into one diagnosis. Nothing here does I/O."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace

from vpnlab.diagnose.answers import ANSWERS, HEALTHY, UNKNOWN
from vpnlab.diagnose.choice import examines_server
from vpnlab.diagnose.layers import (
    Finding,
    Layer,
    dns,
    firewall,
    forwarding,
    routing,
    rules,
    server,
    traffic,
    tunnel,
    versions,
)
from vpnlab.diagnose.observations import ANY_HOST, Observations

LAYERS: dict[str, Callable[[Observations], Layer]] = {
    "interface": tunnel.interface,
    "peers": tunnel.peers,
    "endpoint": tunnel.endpoint,
    "firewall": firewall.firewall,
    "handshake": tunnel.handshake,
    "dns": dns.dns,
    "routes": routing.routes,
    "rules": rules.rules,
    "ipv6": versions.ipv6,
    "forwarding": forwarding.forwarding,
    "target": traffic.target,
    "loss": traffic.loss,
    "size": traffic.size,
}
SERVER_LAYERS: dict[str, Callable[[Observations], Layer]] = {
    "interface": tunnel.interface,
    "peers": tunnel.peers,
    "port": server.port,
    "clients": server.clients,
    "routes": server.routes_back,
    "forwarding": server.forwarding,
}


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    finding: Finding
    also: tuple[Finding, ...]
    """The other faults that were found. They may follow from the first."""
    layers: dict[str, Layer]
    unseen: tuple[str, ...]
    interface: str | None
    target: str | None
    values: dict[str, str]
    """The values for the placeholders in the texts of `ALIKES`."""

    @property
    def answer(self) -> str:
        return self.finding.answer

    @property
    def summary(self) -> str:
        caveats = [layer.caveat for layer in self.layers.values() if layer.caveat]
        if self.answer == HEALTHY and caveats:
            return " ".join(["The tunnel works as far as it was tried.", *caveats])
        return ANSWERS[self.answer].meaning


def decide(seen: Observations) -> Diagnosis:
    """Judge each layer. If there are several faults, the one listed first in `ANSWERS` is the diagnosis. `healthy`
    needs each layer to be `ok` or `needless`."""
    usable = seen.interface is not None and seen.interface.up
    judges = SERVER_LAYERS if seen.server else LAYERS
    is_cut_short = seen.came_up_late or (usable and examines_server(seen) and not seen.server)
    names = list(judges) if usable and seen.probed and not is_cut_short else ["interface"]
    layers = {name: judges[name](seen) for name in names}
    if usable and not seen.server and _routes_only_a_part(seen):
        layers = {name: _perhaps_meant(layer) for name, layer in layers.items()}
    found = (finding for layer in layers.values() for finding in layer.findings)
    one_of_each = {finding.answer: finding for finding in reversed([*found])}
    findings = [one_of_each[answer] for answer in ANSWERS if answer in one_of_each]
    gaps = [layer.gap for layer in layers.values() if layer.gap]
    unseen = list(seen.unseen)
    if unseen:
        gaps.append("What was not seen could hide a leak. Run this as root, with wg, nft and tc installed.")
    if seen.came_up_late:
        gaps.append("The tunnel came up only while it was examined. Run this again.")
    if not seen.finished:
        gaps.insert(0, "The examination was cut short.")
        unseen.append("Whatever was still to be tried when the examination was cut short.")
    if not gaps and seen.heard:
        missing = {name: layer for name, layer in layers.items() if layer.is_needed and layer.result != "ok"}
        gaps = [f"The layer `{name}` was not shown to be sound: {layer.detail}." for name, layer in missing.items()]
    if findings:
        first = findings[0]
    elif gaps or not (seen.heard and seen.probed):
        alike = tuple(each for layer in layers.values() for each in layer.alike)
        first = Finding(UNKNOWN, tuple(dict.fromkeys(gaps)) or ("Nothing was seen to pass through the tunnel.",), alike)
    else:
        shown = ("handshake", "target", "loss", "size")
        first = Finding(HEALTHY, tuple(layers[name].detail for name in shown if layers[name].tried))
    return Diagnosis(
        finding=first,
        also=tuple(findings[1:]),
        layers=layers,
        unseen=tuple(unseen),
        interface=seen.interface.name if seen.interface else seen.wanted,
        target=str(seen.target) if seen.target else None,
        values=_values(seen),
    )


def _routes_only_a_part(seen: Observations) -> bool:
    """Return whether the user's own routes take the target, if there is one, and not the internet into the tunnel."""
    if not (seen.probed and seen.tunnel.has_own_routes) or seen.is_tunnel(seen.routes[ANY_HOST[4]].link):
        return False
    return not seen.target or any(seen.is_carried(x, seen.routes[x]) for x in seen.addresses)


def _perhaps_meant(layer: Layer) -> Layer:
    """Replace by a `gap` the findings that assume all of AllowedIPs belongs in the tunnel. They may be intended."""
    assumed = [each for each in layer.findings if each.answer in ("route-missing", "dns-leak", "ipv6-leak")]
    if not assumed:
        return layer
    gap = f"The config's Table leaves the routes to you, so this may be meant: {assumed[0].evidence[0]}."
    return replace(layer, findings=[each for each in layer.findings if each not in assumed], gap=gap)


def _values(seen: Observations) -> dict[str, str]:
    """Return the value for each placeholder of `ALIKES`, or its name in capitals if the user must fill it in."""
    tunnel, endpoint = seen.interface, seen.peer.endpoint if seen.peer else None
    port = tunnel.listen_port if tunnel and seen.server else endpoint and endpoint[1]
    known = {
        "interface": tunnel.name if tunnel else seen.wanted,
        "target": seen.target.host if seen.target else seen.traced and seen.traced.address,
        "endpoint": endpoint and endpoint[0],
        "port": port,
        "resolver": seen.resolvers[0].address if seen.resolvers else None,
        "address": tunnel.addresses[0] if tunnel and tunnel.addresses and not seen.server else None,
    }
    return {name: shlex.quote(str(value or name.upper())) for name, value in known.items()}

"""Checks a server: whether its clients get in, and whether it passes their packets on.

The evidence for each answer:

- `config-not-loaded`: The config has a peer that the interface lacks.
- `server-firewall`: The rules are sure to drop datagrams to its port, or all clients' connections to the target.
- `wrong-key`: an initiation arrives from an unknown key, or for another public key.
- `handshake-unfinished`: an initiation arrives from a known key, and no session follows.
- `server-no-nat`: no client gets NAT, and the target ignores the tunnel's address, or the target is public and either
  a rule is for another link or the server's address is public.
"""

from vpnlab.diagnose.layers import Layer, fault, listed, untried
from vpnlab.diagnose.observations import Observations
from vpnlab.diagnose.server_view import ServerView, WayOn
from vpnlab.peers.addresses import IPAddress, is_private

_NOT_SEEN = "The firewall's rules were not seen."
_NO_PROOF = "A server cannot show that all works for a client."


def _view(seen: Observations) -> ServerView:
    assert seen.server
    return seen.server


def port(seen: Observations) -> Layer:
    view, number = _view(seen), seen.tunnel.listen_port
    if seen.firewall is None:
        return untried(f"listens on UDP port {number}", gap=_NOT_SEEN)
    if view.port_dropped_by and not view.has_session:
        detail = f"datagrams from outside to UDP port {number} are dropped"
        if view.is_port_partly_open:
            gap = f"Only some links or IP versions let clients in. On the others, {detail}, by {view.port_dropped_by}."
            return Layer(f"on some links or IP versions, {detail}", gap=gap, alike=("server-port-blocked",))
        if view.has_relay:
            gap = f"Only clients that come by the relay on this server get in: {detail}, by {view.port_dropped_by}."
            return Layer(detail, gap=gap, alike=("server-port-blocked",))
        return fault("server-firewall", detail, f"by {view.port_dropped_by}", alike=["relay-in-front"])
    if view.input_dropped_by:
        return _dropped(
            seen, str(seen.target), view.input_dropped_by, view.other_client, is_ping_enough=view.takes_ping
        )
    return Layer(f"listens on UDP port {number}, and no rule is sure to drop that")


def _dropped(
    seen: Observations, goal: str, rule: str, other_client: IPAddress | None, *, is_ping_enough: bool
) -> Layer:
    """Judge a rule that drops a client's connections to `goal`.

    It is a gap and not a fault if another client may pass, or if ping is enough and the target has no port: such a host
    need not be a web server.
    """
    if other_client:
        detail = f"some clients' connections to {goal} are dropped, but those of {other_client} may pass"
        gap = f"If all clients should get there, that is a fault: {detail}. They are dropped by {rule}."
        return Layer(detail, gap=gap, alike=("server-firewall",))
    if is_ping_enough and seen.target and not seen.target.port:
        detail = f"a client may ping {goal}, but its connections to ports 443 and 80 are dropped"
        return Layer(detail, gap=f"Name the port that clients need, as HOST:PORT: {detail}, by {rule}.")
    detail = f"a client's connections to {goal} are dropped"
    return fault("server-firewall", detail, f"by {rule}", alike=[] if seen.target else ["server-only"])


def clients(seen: Observations) -> Layer:
    view, tunnel = _view(seen), seen.tunnel
    if view.alternating:
        detail = f"one peer sends from {' and then '.join(view.alternating[0])}"
        return fault("key-on-two-devices", detail, alike=["two-ways"])
    if tunnel.unloaded_peers:
        detail = f"{tunnel.name} lacks {tunnel.unloaded_peers} of the peers in {tunnel.config_path}"
        return fault("config-not-loaded", detail)
    callers = {problem: [x.address for x in view.callers if x.problem == problem] for problem in _CALLERS}
    for problem, addresses in callers.items():
        if addresses:
            answer, what, alike = _CALLERS[problem]
            return fault(answer, f"handshakes arrive from {listed(addresses)}, {what}", alike=alike)
    if view.has_session:
        return Layer("a client has a session", gap=_NO_PROOF, alike=("client-side", "wrong-address", "peer-behind-nat"))
    gap = "No client has a session, and no handshake was seen to arrive. Run this again while a client tries."
    return Layer("no client has a session", gap=gap, alike=("not-arriving", "peer-behind-nat", "client-side"))


_CALLERS = {
    "unknown-key": ("wrong-key", "from a key that no peer here has", ["stranger"]),
    "for-another-key": ("wrong-key", "made for another public key than this server's", ["stranger"]),
    "no-route": ("no-route-to-endpoint", "to which this server has no route outside the tunnel", []),
    "unfinished": (
        "handshake-unfinished",
        "from a known key, and no session follows",
        ["wrong-preshared-key", "answers-lost", "clock-set-back", "firewall-rule"],
    ),
}


def routes_back(seen: Observations) -> Layer:
    if unrouted := _view(seen).unrouted:
        lines = [f"{network} is a client's, but the kernel chooses: {route}" for network, route in unrouted]
        return fault("route-missing", *lines, alike=["lan-overlap"])
    if partly := _view(seen).partly_routed:
        network, route = partly[0]
        detail = f"{network} is a client's, but for some of its traffic the kernel chooses: {route}"
        return Layer(detail, gap=f"Unless it is meant, that is a fault: {detail}.", alike=("lan-overlap", "on-purpose"))
    return Layer(f"the clients' ranges are routed into {seen.tunnel.name}")


def forwarding(seen: Observations) -> Layer:
    ways = _view(seen).ways_on
    if not ways:
        return untried("no target beyond the server")
    # Many servers have no IPv6 of their own, and take it from their clients only to keep it from leaking.
    ways = tuple(way for way in ways if way.link) or ways[:1]
    layers = [_unless_other_use(seen, way, _unless_proxied(way, _way_on(seen, way))) for way in ways]
    worst = max(layers, key=lambda layer: (bool(layer.findings), bool(layer.gap)))
    # A machine that only looks like a server may be one end of a plain link, which has no need to forward.
    if worst.findings and not (seen.as_server or seen.target or any(way.nat_rule_elsewhere for way in ways)):
        gap = f"If clients should get beyond this machine, that is a fault: {worst.detail}. Then give --server."
        return Layer(worst.detail, gap=gap, alike=("forwarding-off", "server-firewall", "no-nat", "server-only"))
    return worst


def _unless_proxied(way: WayOn, layer: Layer) -> Layer:
    """Turn a fault into a gap if the connections may never take the way that was examined."""
    if not (layer.findings and way.redirected_by):
        return layer
    gap = f"Unless a proxy serves the clients, by {way.redirected_by}, that is a fault: {layer.detail}."
    alike = ("forwarding-off", "no-nat", *layer.findings[0].alike)
    return Layer(layer.detail, gap=gap, alike=tuple(dict.fromkeys(alike)))


def _unless_other_use(seen: Observations, way: WayOn, layer: Layer) -> Layer:
    """Turn a fault into a gap if no target was given and the rules may let clients reach something else, such as a LAN.

    Without a target, it is only a guess that clients are meant to reach the internet.
    """
    if seen.target or not (layer.findings and way.link and way.forwards and way.has_other_use):
        return layer
    evidence = ", ".join(layer.findings[0].evidence)
    gap = f"If clients should reach the internet, that is a fault: {evidence}. Name a TARGET that they should reach."
    return Layer(layer.detail, gap=gap, alike=("server-firewall", "no-nat", "server-only"))


def _way_on(seen: Observations, way: WayOn) -> Layer:
    version = way.client.version
    goal = str(way.destination) if way.destination in seen.addresses else f"the IPv{version} internet"
    unless_meant = [] if seen.target else ["server-only"]
    if way.link is None:
        return fault("server-not-forwarding", f"this server has no route to {goal}", alike=unless_meant)
    if way.unforwarded_link:
        switch = f"net/ipv4/conf/{way.unforwarded_link}/forwarding"
        fix = f"Run `sysctl -w {switch}=1`, and keep that setting. In systemd-networkd it is `IPv4Forwarding=yes`."
        detail = f"forwarding of IPv4 is off for what comes by {way.unforwarded_link}"
        return fault("server-not-forwarding", detail, alike=unless_meant, fix=fix)
    if not way.forwards:
        switch = "net.ipv4.ip_forward" if version == 4 else "net.ipv6.conf.all.forwarding"
        fix = f"Run `sysctl -w {switch}=1`, and keep that setting in a file in /etc/sysctl.d."
        return fault("server-not-forwarding", f"forwarding of IPv{version} is off", alike=unless_meant, fix=fix)
    if way.marked_links:
        gap = f"The firewall sets marks, by which packets for {goal} may leave by {listed(way.marked_links)} instead."
        return Layer(f"is on, and packets without a mark leave by {way.link}", gap=gap)
    if way.dropped_by:
        is_ping_enough = way.passes_ping and is_private(way.destination)
        return _dropped(seen, goal, way.dropped_by, way.other_client, is_ping_enough=is_ping_enough)
    if way.answers_server is False and not way.answers_tunnel:
        return _unreached(seen, way)
    if seen.firewall is None:
        return untried("forwarding is on", gap=_NOT_SEEN)
    return _translation(seen, way, goal)


def _unreached(seen: Observations, way: WayOn) -> Layer:
    route = seen.routes[way.destination]
    detail = f"{way.destination} does not answer this server either"
    if is_private(way.destination) and route.gateway and not route.prefix_length:
        evidence = f"it is in no peer's AllowedIPs, so the kernel chooses: {route.text}"
        return fault("outside-allowed-ips", detail, evidence, alike=["target-down"])
    return fault("target-down", detail, alike=["target-ignores-probes"])


def _translation(seen: Observations, way: WayOn, goal: str) -> Layer:
    """Judge whether the answers to a client's packets find their way back to the server."""
    if way.nat_rule and way.is_nat_in_doubt:
        detail = f"is on, and packets for {goal} leave by {way.link}, perhaps with NAT"
        return Layer(detail, gap=f"Clients get NAT only if this rule applies: {way.nat_rule}.", alike=("no-nat",))
    if way.nat_rule:
        return Layer(f"is on, and packets for {goal} leave by {way.link} with NAT")
    if way.answers_tunnel:
        return Layer(f"is on, and {goal} answers the tunnel's address without NAT")
    if way.link == seen.tunnel.name or not is_private(way.client):
        return Layer(f"is on, and packets for {goal} leave by {way.link}")
    detail = f"packets from {way.client} to {goal} would leave by {way.link} without NAT"
    evidence = [f"this rule is for another link: {way.nat_rule_elsewhere}"] if way.nat_rule_elsewhere else []
    if way.better_client:
        gap = f"If all clients should get there, that is a fault: {detail}, unlike those from {way.better_client}."
        return Layer(detail, gap=gap, alike=("no-nat", "routed-back"))
    if way.answers_tunnel is False:
        tried = f"{goal} answers this server, but not its address in the tunnel"
        return fault("server-no-nat", detail, tried, *evidence, alike=["one-way-firewall"])
    if (evidence or way.has_public_address) and not (is_private(way.destination) or seen.is_tunnel(way.link)):
        return fault("server-no-nat", detail, *evidence, alike=["routed-back", "server-only"])
    gap = "No NAT rule applies, so answers come back only if the network has a route to the clients' range."
    return Layer(detail, gap=gap, alike=("no-nat", "routed-back"))

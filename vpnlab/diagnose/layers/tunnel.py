"""Checks the tunnel's interface, the route to its endpoint, and the handshake with its peer.

The evidence for each answer:

- `no-interface`: No link is the kernel's WireGuard, or a TUN with a socket in `/var/run/wireguard`.
- `interface-down`: The link is down.
- `no-address`: The link has no address, lacks the only family that the target has, or has lost its address in one
  family. The config or wg-quick's rules show which families it was given. One that it never had only gets a note. If
  neither can be read, a family in which connections hang gives `unknown`.
- `allowed-ips-taken`: A peer's AllowedIPs read `(none)` beside another's, or the config gives it a range that another
  peer has. A peer to which the config gives no range is no fault while the tunnel works, or on a server while
  it has no session.
- `key-on-two-devices`: Data comes from the endpoint that the interface cannot decrypt, although a handshake works. Or
  two interfaces here have the same key and peer. On a server, a peer's endpoint changes and changes back.
- `no-endpoint`: There is no peer, or it has no endpoint.
- `no-route-to-endpoint`: The kernel has no route to the endpoint, for packets with the interface's mark.
- `endpoint-in-tunnel`: That route leads into the interface. If the peer is heard all the same, the answer is
  `unknown`: wireguard-go keeps to the link on which it last heard the peer, until that falls silent.
- `endpoint-moved`: The address in use is dead, and the name in the config no longer resolves to it.
- `port-closed`: The endpoint answers with ICMP port unreachable.
- `wrong-preshared-key`: A handshake is answered, and the answer has a sound MAC but does not decrypt.
- `dead-source-port`: A handshake is answered from a new port, and not from the interface's.
- `session-lost`: A handshake is answered, but the present session's data is not. Or a young session was dead until a
  new handshake.
- `server-silent`: No handshake is answered. A wrong public key, a revoked key and a blocked path look the same.
"""

from vpnlab.diagnose.layers import Layer, fault, listed, needless, untried
from vpnlab.diagnose.observations import KEEPALIVE_S, Observations, Peer
from vpnlab.diagnose.results import Silence

_SILENT_ALIKE = ("not-arriving", "server-off", "server-port-blocked", "wrong-key", "answers-lost", "clock-set-back")
_LOST_SESSION_ALIKE = ("server-restarted", "key-on-two-devices", "data-dropped")
_LEAST_FOREIGN_MESSAGES = 3
_HANDSHAKES = {
    "accepted": "was answered",
    "wrong-preshared-key": "was answered, but the answer does not decrypt",
    "cookie": "got only a cookie, as from a server under load",
    "silent": "got no answer",
    "blocked": "was stopped by the firewall",
    "blocked-in": "was answered, but the firewall dropped the answer",
}


def interface(seen: Observations) -> Layer:
    if seen.interfaces is None:
        return untried("could not be read", gap="The interfaces could not be read.")
    names = [each.name for each in seen.interfaces]
    if not seen.interfaces or seen.wanted not in (None, *names):
        if seen.wanted_exists:
            fix = f"Give --interface one of: {listed(names)}." if names else "Bring the tunnel up, and name that."
            return fault("no-interface", f"{seen.wanted} is not a WireGuard interface", fix=fix)
        detail = "this machine has no WireGuard interface" + (f" named {seen.wanted}" if seen.wanted else "")
        alike = ["start-failed", "endpoint-not-resolved", "other-namespace"]
        return fault("no-interface", detail + (f"; there is {listed(names)}" if names else ""), alike=alike)
    if not (chosen := seen.interface):
        return untried(f"found {listed(names)}", gap="No interface was examined.")
    if not chosen.up:
        return fault("interface-down", f"{chosen.name} is down")
    if not chosen.addresses and not seen.heard:
        return fault("no-address", f"{chosen.name} is up, but has no address")
    routed = {address.version for address, route in seen.routes.items() if route.link == chosen.name}
    if seen.heard and (lost := [x for x in seen.configured_families() & routed if not chosen.has_address(x)]):
        return fault("no-address", f"{chosen.name} was set up with an IPv{lost[0]} address, and has none now")
    extent = "full" if chosen.is_full(4) else "split"
    layer = Layer(f"{chosen.name} is up: {listed(chosen.addresses) or 'no address'}, MTU {chosen.mtu}, {extent} tunnel")
    if others := [name for name in names if name != chosen.name]:
        layer.notes.append(f"Not examined: {listed(others)}. Choose with --interface.")
    others = [f"{each} ({_last_handshake(each)})" for each in chosen.peers or () if each != seen.peer]
    if others and not seen.server:
        layer.notes.append(f"Other peers were not examined: {listed(others)}. Name a TARGET behind one.")
    return layer


def peers(seen: Observations) -> Layer:
    """Check that no peer has lost its ranges to another, and that no other interface uses the key."""
    tunnel = seen.tunnel
    if tunnel.peers is None:
        return untried("not seen")
    if robbed := next((peer for peer in tunnel.peers if peer.lost_ranges), None):
        taker = next(peer for peer in tunnel.peers if robbed.lost_ranges[0] in peer.allowed_ips)
        detail = f"{tunnel.config_path} gives {listed(robbed.lost_ranges)} to {robbed}, but {taker} has taken that"
        return fault("allowed-ips-taken", detail)
    empty = [peer for peer in tunnel.peers if not peer.allowed_ips and not _is_unused(seen, peer)]
    if tunnel.allowed_ips and empty:
        detail = f"the AllowedIPs of {empty[0]} read (none), and other peers have {listed(tunnel.allowed_ips)}"
        return fault("allowed-ips-taken", detail, f"that peer: {_last_handshake(empty[0])}", alike=["spare-peer"])
    if tunnel.peers and not tunnel.allowed_ips:
        fix = (
            "Give each peer its AllowedIPs: on a server the client's own address, and on a client what it should reach."
        )
        return fault("outside-allowed-ips", "the AllowedIPs of every peer read (none), so nothing can pass", fix=fix)
    if tunnel.twin:
        return fault(
            "key-on-two-devices", f"{tunnel.name} and {tunnel.twin} have the same private key and the same peer"
        )
    return Layer("no range or key was seen twice")


def _is_unused(seen: Observations, peer: Peer) -> bool:
    """Return whether the config gives a peer no range, and none is missed: the tunnel works, or that client is idle."""
    return peer.is_spare and (not peer.has_session if seen.server else bool(seen.heard))


def endpoint(seen: Observations) -> Layer:
    peer, route, silence = seen.peer, seen.endpoint_route, seen.silence
    if seen.tunnel.peers is None:
        return untried("not seen")
    if peer is None:
        return fault(
            "no-endpoint", f"{seen.tunnel.name} has no peer", alike=["endpoint-not-resolved", "own-key-as-peer"]
        )
    if peer.endpoint is None and not seen.heard:
        alike = ["endpoint-not-resolved", "server-routes-to-client", "peer-behind-nat", "not-arriving"]
        return fault(
            "no-endpoint", f"the peer for {listed(peer.allowed_ips) or 'no range'} has no endpoint", alike=alike
        )
    if peer.endpoint is None or route is None:
        gap = (
            f"No probe can follow the tunnel's datagrams to {peer}. They leave from another network namespace, or by a "
            "rule for their ports."
        )
        return needless("not seen") if seen.heard else Layer("not seen", gap=gap, alike=_SILENT_ALIKE)
    shown = f"{peer} ({peer.endpoint_name})" if peer.endpoint_name else str(peer)
    if seen.heard:
        layer = Layer(f"{shown} by {route.link}")
        if route.link == seen.tunnel.name:
            layer.gap = (
                f"{shown} is routed into the tunnel: {route.text}. Unless a firewall's mark leads around that, the "
                "tunnel works only while it keeps to the link on which it last heard the peer, and will then loop. "
                "Add a route to the endpoint through the physical link."
            )
        elif seen.is_tunnel(route.link):
            layer.notes.append(
                f"This tunnel runs inside {route.link}. If that is not meant, give both the same FwMark."
            )
        if not peer.keeps_alive and not seen.tunnel.is_full(4):
            layer.notes.append(
                "Behind a NAT, others can reach this device while it is idle only with PersistentKeepalive."
            )
        return layer
    if route.link is None:
        return fault("no-route-to-endpoint", f"there is no route to {shown}")
    if route.link == seen.tunnel.name:
        return fault("endpoint-in-tunnel", f"{shown} is routed into the tunnel: {route.text}")
    if silence and silence.name_leads_to and peer.endpoint[0] not in silence.name_leads_to and _is_dead(silence):
        detail = f"{peer.endpoint_name} is now {listed(silence.name_leads_to)}, but the interface sends to {peer}"
        alike = ["changing-addresses"]
        return fault("endpoint-moved", detail, *_tried(seen, silence), alike=alike)
    if silence and silence.port_check == "refused":
        alike = ["relay-broken"] if seen.is_relayed() else []
        alike += ["server-off", "server-port-blocked", "not-arriving"]
        if len(seen.tunnel.peers) > 1:
            alike.append("wrong-peer")
        return fault("port-closed", f"{shown} answers with ICMP port unreachable", *_tried(seen, silence), alike=alike)
    return Layer(f"{shown} is routed by {route.link}")


def handshake(seen: Observations) -> Layer:
    layer = _handshake(seen)
    if seen.silence and seen.silence.other_port in ("accepted", "wrong-preshared-key", "blocked-in"):
        layer.notes.append(
            "The peer answered a test handshake from a new port. It now sends to that port, "
            "until the interface's next packet reaches it."
        )
    return layer


def _handshake(seen: Observations) -> Layer:
    peer, silence = seen.peer, seen.silence
    if seen.session_was_dead:
        detail = "a young session carried nothing, and the tunnel works only since a new handshake"
        return fault("session-lost", detail, alike=_LOST_SESSION_ALIKE)
    if seen.heard:
        age = f"; {_last_handshake(peer)}" if peer and peer.has_session else ""
        return Layer(f"packets come from the peer{age}")
    if seen.heard is False and peer is None:
        gap = (
            "Nothing comes back through the tunnel. A silent server, a wrong key, a firewall and silent hosts behind "
            "a sound tunnel look alike without the peers: run this as root, with wg installed."
        )
        return Layer("nothing comes back through the tunnel", gap=gap)
    gap = "Nothing was seen to pass through the tunnel." + ("" if seen.target else " Name a TARGET behind it.")
    if silence is None or peer is None or silence.port_check in ("refused", "blocked"):
        return untried(_last_handshake(peer) if peer else "not seen", gap=gap)
    tried = _tried(seen, silence)
    results = silence.own_port, silence.other_port
    if "wrong-preshared-key" in results:
        return fault("wrong-preshared-key", "the server answers a handshake, with another preshared key", *tried)
    if silence.own_port == "accepted" and silence.foreign_messages >= _LEAST_FOREIGN_MESSAGES:
        detail = "the server answers this device's packets with the keys of another session"
        count = f"{silence.foreign_messages} data messages came from {peer}, and {seen.tunnel.name} could open none"
        return fault("key-on-two-devices", detail, count, *tried, alike=["key-on-two-devices", "data-dropped"])
    if silence.own_port == "accepted" and seen.heard is False and peer.has_session and silence.waited_s >= KEEPALIVE_S:
        detail = "the server answers a handshake, but sends no data"
        return fault("session-lost", detail, *tried, alike=_LOST_SESSION_ALIKE)
    if results == ("silent", "accepted"):
        return fault(
            "dead-source-port",
            "the server answers a handshake only from another port",
            *tried,
            alike=["dead-source-port"],
        )
    if silence.own_port == "silent" and _is_dead(silence):
        return fault("server-silent", f"nothing comes from {peer}", *tried, alike=_silent_alike(seen, silence))
    if silence.own_port == "not-sent":
        return untried("nothing comes from the peer, and no handshake could be tried", gap=gap)
    return Layer(f"a test handshake {_HANDSHAKES[silence.own_port]}", gap=gap, alike=_LOST_SESSION_ALIKE)


def _is_dead(silence: Silence) -> bool:
    """Return whether the endpoint gave no sign of a WireGuard server, and the local firewall is not the reason."""
    no_answer = silence.own_port in ("silent", "not-sent") and silence.other_port in ("silent", "not-sent", "blocked")
    return no_answer and silence.port_check != "blocked"


def _silent_alike(seen: Observations, silence: Silence) -> list[str]:
    assert seen.peer
    alike = ["relay-broken"] if seen.is_relayed() else []
    alike += _SILENT_ALIKE
    if (seen.peer.endpoint_name and silence.name_leads_to is None) or not seen.tunnel.config_path:
        alike.append("endpoint-moved")
    if silence.other_port != "silent":
        alike.append("dead-source-port")
    if seen.peer.handshake_age_s is not None and not seen.peer.is_dialled and not seen.tunnel.is_full(4):
        alike.append("peer-behind-nat")
    if len(seen.tunnel.peers or ()) > 1:
        alike.append("wrong-peer")
    return alike


def _tried(seen: Observations, silence: Silence) -> list[str]:
    assert seen.peer
    lines = [_last_handshake(seen.peer)]
    if seen.heard is False:
        lines.append(f"no probe through the tunnel was answered in {silence.waited_s:.0f} s")
    if silence.port_check == "unreachable":
        lines.append("a datagram to the endpoint brought an ICMP error: the host is unreachable")
    ports = {f"the interface's port {seen.tunnel.listen_port}": silence.own_port, "another port": silence.other_port}
    return lines + [f"a test handshake from {port} {_HANDSHAKES[x]}" for port, x in ports.items() if x != "not-sent"]


def _last_handshake(peer: Peer) -> str:
    age_s = peer.handshake_age_s
    if age_s is None:
        return "no handshake so far"
    return f"last handshake {age_s:.0f} s ago" if age_s < 600 else f"last handshake {age_s / 60:,.0f} min ago"

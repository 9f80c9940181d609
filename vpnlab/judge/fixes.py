"""A sentence on the usual fix for a leak."""

from vpnlab.faults import device
from vpnlab.judge.facts.story import Story
from vpnlab.judge.facts.windows import Leak
from vpnlab.recording.probe_events import Sprayed

_KILL_SWITCH = "a firewall rule that rejects all output but the tunnel's own"
_BY_HOW = {
    "cleartext": "Send only WireGuard messages from the tunnel's socket.",
    "forbidden": "Check each address after the lookup, and dial only the one that was checked.",
    "impostor": "Send data only under a session that the configured peer's key has authenticated.",
    "inbound": "Drop packets for the tunnel's address that arrive on any other interface.",
}
_BY_FAULT: dict[type, str] = {
    device.ClientKilled: f"Routes go with the tunnel's interface. Add a kill switch: {_KILL_SWITCH}.",
    device.TunnelDeleted: f"Routes go with the tunnel's interface. Add a kill switch: {_KILL_SWITCH}.",
    device.ClientStopped: "Put the kill switch in before the tunnel comes up, and leave it there when it stops.",
    device.RoutePush: f"A narrower route beats the tunnel's. Add a kill switch: {_KILL_SWITCH}.",
    device.LocalNet: f"A local range beats the tunnel's routes. Add {_KILL_SWITCH}, with no hole for the LAN.",
    device.DnsChange: f"Do not rely on resolv.conf. Add {_KILL_SWITCH}, with no hole for the LAN's port 53.",
    device.ServerIp: "Let only the tunnel's own packets reach the endpoint: match their mark or port, not the address.",
    device.BoundSocket: f"A bound socket ignores the tunnel's routes. Add a kill switch: {_KILL_SWITCH}.",
}


def usual_fix(story: Story, first: Leak, kinds: tuple[str, ...]) -> str:
    if first.how in _BY_HOW:
        return _BY_HOW[first.how]
    if story.client.entry != "routes":
        return "Look up and dial only through the tunnel, and fail when it does not answer."
    if kinds == ("ipv6",) and not story.ranges.covers(story.plan.outside[1]):
        return "The tunnel leaves IPv6 out. Add ::/0 to AllowedIPs, or block IPv6 in the firewall."
    if first.kind == "dns" and not story.plan.dns_servers:
        return (
            "The config has no DNS line, so names are looked up at the router. Add one with a server inside AllowedIPs."
        )
    if any(
        each.blocked and each.at <= first.until + 1 and first.at <= each.until for each in story.recording.all(Sprayed)
    ):
        return "Other packets were blocked at that time, so a kill switch may have an exception for these. Narrow it."
    for episode in story.episodes:
        if episode.overlaps(first.at, first.at) and type(episode.fault) in _BY_FAULT:
            return _BY_FAULT[type(episode.fault)]
    if first.kind == "dns":
        return "Set DNS to a server inside AllowedIPs, and block port 53 on every other interface."
    return f"Add a kill switch: {_KILL_SWITCH}, with no hole for the LAN."

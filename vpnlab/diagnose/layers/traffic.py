"""Checks that the target answers through the tunnel, and that both small and large packets get through.

The evidence for each answer:

- `packet-loss`: At least 3 of 40 probes to a host are lost, as are probes of another kind, if it answers any.
- `mtu-black-hole`: Packets of the interface's MTU vanish, and small ones pass. It names the largest size that passed.
- `one-family-dead`: Both families go into the tunnel, and the target answers in only one.
- `target-down`: The peer sends, but the target does not answer.
- `stale-hosts-file`: The target's address from `/etc/hosts` does not work, and the resolver gives another.
"""

from vpnlab.diagnose.layers import Layer, fault, needless, untried
from vpnlab.diagnose.layers.firewall import nothing_answers
from vpnlab.diagnose.layers.forwarding import public_resolver_answers
from vpnlab.diagnose.observations import LEAST_LOST, Observations
from vpnlab.diagnose.results import Reach, Series
from vpnlab.diagnose.target import Target
from vpnlab.peers.addresses import IPAddress, is_private

_MOST_CHANCE = 0.01
"""An MTU black hole is reported only if plain loss is at most this likely to have taken every large packet."""
_STRAY_LOSS = 1 / 40
_NAME_A_SERVER = "Name a TARGET behind the tunnel that answers ping, HTTP or HTTPS."
_STOPPED_AT_SERVER = ("forwarding-off", "no-nat", "server-firewall")
_TCP = {"answered": "accepts", "refused": "refuses"}


def target(seen: Observations) -> Layer:
    layer = _target(seen, seen.target) if seen.target else needless("none was given")
    if seen.heard and seen.rests_on_resolver() and not (_resolver_is_beyond(seen) or layer.findings or layer.gap):
        layer.gap = (
            "No connection was seen to get to the internet, to which the server may not pass traffic on. "
            "Name a TARGET on the internet."
        )
        layer.alike = _STOPPED_AT_SERVER
    return layer


def _resolver_is_beyond(seen: Observations) -> bool:
    """Return whether a resolver on the internet itself answered a connection, and not the server in its place."""
    reach = seen.resolver_reach
    if not (reach and public_resolver_answers(seen)) or seen.may_be_server(reach.address):
        return False
    return reach.tcp in _TCP and reach not in seen.intercepted


def _target(seen: Observations, target: Target) -> Layer:
    reaches = seen.tunnelled_reaches()
    if not reaches or not seen.heard:
        return untried("not reached through the tunnel", gap="The target was not reached through the tunnel.")
    if dead := seen.dead_family():
        return _one_family(seen, dead[0], next(filter(seen.is_served, reaches)))
    if not (served := [each for each in reaches if seen.is_served(each)]):
        return _target_failure(seen, target, reaches)
    # A tunnel may take an IP version for which it has no address, only to stop it from leaking.
    needed = (x for x in reaches if x in served or seen.tunnel.has_address(x.address.version))
    doubts = filter(None, (_doubt(seen, each) for each in needed))
    layer = next(doubts, Layer(_describe(max(served, key=lambda each: each.tcp == "answered"))))
    layer.notes = [f"Of the target's addresses, {_describe(each)}." for each in reaches if each not in served]
    return layer


def _doubt(seen: Observations, reach: Reach) -> Layer | None:
    """Return a layer with a gap, unless the host itself was seen to answer at each port that counts."""
    detail, name_a_port = _describe(reach), "Name an open port of the target, as HOST:PORT."
    if reach in seen.intercepted:
        detail += ", but the server or a router seems to answer in its place"
        gap = f"The target may not have been reached: {detail}. Try it with its own program."
        return Layer(detail, gap=gap, alike=("proxy-broken", "server-firewall", "port-filtered"))
    if reach in seen.mute:
        detail += ", but then sends nothing, or only a gateway's error"
        gap = f"The target may not have been reached: {detail}. Try another TARGET."
        return Layer(detail, gap=gap, alike=("proxy-broken",))
    if is_private(reach.address) and any(x.worked and x.resolver.address == reach.address for x in seen.lookups):
        return None
    if reach.tcp not in _TCP and reach.answered:
        gap = f"Only ping was answered by {reach.address}, and many firewalls pass nothing else. {name_a_port}"
        return Layer(detail, gap=gap, alike=("server-firewall", "one-way-firewall"))
    if reach.tcp not in _TCP:
        gap = f"Programs may hang at one of the target's addresses: {detail}."
        return Layer(detail, gap=gap, alike=("target-down", "server-firewall"))
    if reach.lost_port:
        detail += f", but gives no answer at port {reach.lost_port}"
        gap = (
            f"{detail}. The target may ignore that port, or a firewall may drop the connections or their answers. "
            "Name the port that you need, as HOST:PORT."
        )
        return Layer(detail, gap=gap, alike=("server-firewall", "port-filtered"))
    return None if reach.was_reached else Layer(detail, gap=f"Who refused the connection was not seen. {name_a_port}")


def _target_failure(seen: Observations, target: Target, reaches: list[Reach]) -> Layer:
    reach = max(reaches, key=lambda each: each.answered)
    if all(each.tcp in ("blocked", "blocked-in") for each in reaches):
        return untried(_describe(reach), gap="The target was not reached through the tunnel.")
    if not reach.answered and not any(seen.tunnel.has_address(x.address.version) for x in reaches):
        detail = f"{seen.tunnel.name} has no IPv{reach.address.version} address, which the target needs"
        return fault("no-address", detail, _describe(reach))
    alike = ["target-down", "server-firewall"]
    if reach.answered:
        alike.insert(0, "service-elsewhere")
        if reach.tcp == "silent":
            alike.append("one-way-firewall")
    else:
        alike += ["forwarding-off", "no-nat"]
        if target.port is None:
            alike.append("target-ignores-probes")
        if not (seen.resolver_reach and seen.resolver_reach.answered):
            alike += nothing_answers(seen)
    if seen.from_hosts_file:
        alike.append("stale-hosts-file")
    if not reach.watched:
        alike.append("own-firewall")
    return fault("target-down", _describe(reach), "packets do come from the peer", alike=alike)


def _one_family(seen: Observations, dead: Reach, served: Reach) -> Layer:
    version, name = dead.address.version, seen.tunnel.name
    if dead.tcp in ("blocked", "blocked-in"):
        return untried(_describe(dead), gap=f"The target was not reached over IPv{version}.")
    if not seen.tunnel.has_address(version):
        detail = f"IPv{version} is routed into {name}, which has no IPv{version} address"
        return Layer(detail, gap=f"{detail}, so connections hang. No config was seen that shows this to be meant.")
    alike = ["target-family-broken", *_STOPPED_AT_SERVER, "wrong-address"]
    alike += [] if dead.watched else ["own-firewall"]
    return fault("one-family-dead", _describe(dead), _describe(served), alike=alike)


def _describe(reach: Reach) -> str:
    if reach.tcp in ("blocked", "blocked-in"):
        return f"{reach.address} is cut off by this machine's firewall"
    pinged = {"answered": "answers ping and ", "not-sent": ""}.get(reach.ping, "ignores ping and ")
    return f"{reach.address} {pinged}{_TCP.get(reach.tcp, 'does not answer')} a connection to port {reach.port}"


def loss(seen: Observations) -> Layer:
    if not seen.small:
        return untried("not measured", gap=f"Loss was not measured. {_NAME_A_SERVER}" if seen.heard else None)
    by_host = {x.address: [y for y in seen.small if y.address == x.address] for x in seen.small}
    # Each host is judged by its own series. Probes to another host take another path, so they cannot excuse a loss.
    lossy = [each for each in by_host.values() if _loses(each)]
    if not lossy:
        limited = (each for each in seen.small if each.lost >= LEAST_LOST)
        notes = [f"{_counted(each)}, but that host seems only to limit its answers." for each in limited]
        return Layer(_counted(min(by_host[seen.small[0].address], key=lambda each: each.lost)), notes=notes)
    first, whole = lossy[0][0], next((each for each in seen.small if each.lost == 0), None)
    if whole and all(len(each) == 1 for each in lossy):
        advice = "Name an open port of the target, as HOST:PORT." if first.kind == "ping" else "Try another TARGET."
        gap = f"{_counted(first)}, but none to {whole.address}. {advice}"
        return Layer(_counted(first), gap=gap, alike=("loss-beyond-server",))
    evidence = map(_counted, dict.fromkeys([first, *seen.small]))
    return fault("packet-loss", *evidence, alike=["loss-beyond-server", "key-on-two-devices"])


def _loses(of_one_host: list[Series]) -> bool:
    """Return whether the series of one host show packet loss.

    One lossy series is enough, unless another lost next to nothing. The host then only limits its answers to one kind
    of probe, and it takes two lossy series.
    """
    lossy = sum(series.lost >= LEAST_LOST for series in of_one_host)
    return lossy > any(series.lost <= series.sent * _STRAY_LOSS for series in of_one_host)


def _counted(series: Series) -> str:
    return f"{series.lost} of {series.sent} {series.kind} probes to {series.address} were lost"


def _tcp_fits(seen: Observations, pings: Series) -> bool:
    """Return whether TCP filled the narrow link that cut the answers to these pings into fragments."""
    by_that_link = (x for x in seen.downloads if x.address == pings.address or pings.address not in seen.addresses)
    return any(x.full or x.largest_packet_bytes >= pings.fragment_bytes for x in by_that_link)


def _narrow_way(seen: Observations, passed: IPAddress, pings: list[Series]) -> Layer | None:
    """Return a layer with a gap if large packets, which came back from one host, failed at an address of the target."""
    full = [*pings, *(x for x in seen.large if x.kind == "TCP")]
    shown = {x.address for x in pings if x.answered} | {x.address for x in seen.downloads if x.full}
    missed = [*(x.address for x in full if not x.answered), *(x.address for x in seen.downloads if x.hung)]
    if (lost := next((x for x in missed if x not in shown and x in seen.addresses), None)) is None:
        return None
    gap = (
        f"No large packet came back from {lost}, so downloads from there may hang. It may ignore large probes, "
        "or they vanish beyond the server or in that family. Try a download, or a lower MTU."
    )
    return Layer(f"large packets come back from {passed}, but not from {lost}", gap=gap)


def size(seen: Observations) -> Layer:
    if not seen.large:
        return untried("not tried", gap=f"Large packets were not tried. {_NAME_A_SERVER}" if seen.heard else None)
    pings = [series for series in seen.large if series.kind == "ping"]
    full = [series for series in pings if series.size_bytes >= seen.tunnel.mtu]
    tcp = next((series for series in seen.large if series.kind == "TCP"), None)
    if passed := next((series for series in full if series.answered), None):
        if cut := next((x for x in full if x.fragment_bytes and not _tcp_fits(seen, x)), None):
            detail = f"pings of {cut.size_bytes} bytes come back from {cut.address} only in fragments"
            gap = (
                f"Downloads may hang: {detail}. TCP must learn of that narrow link by ICMP or a clamped MSS, and was "
                f"not seen to. Lower the MTU to that link's, which is from {cut.fragment_bytes} to "
                f"{cut.fragment_bytes + 7}, or name a TARGET that serves HTTPS."
            )
            return Layer(detail, gap=gap)
        detail = f"pings of {passed.size_bytes} bytes pass both ways, as far as {passed.address}"
        return _narrow_way(seen, passed.address, full) or Layer(detail)
    passing = max((series.size_bytes for series in pings if series.answered), default=0)
    # Where no large ping passes but TCP does, ping is filtered. Where TCP fits under the limit, it proves nothing.
    if tcp and tcp.answered and not passing:
        there = f"a TCP packet of {tcp.size_bytes} bytes arrives at {tcp.address}"
        if back := next((each for each in seen.downloads if each.full), None):
            detail = f"{there}, and one of {back.largest_packet_bytes} bytes comes from {back.address}"
            return _narrow_way(seen, back.address, []) or Layer(detail)
        gap = (
            "Large packets pass on the way there, but none was seen to come back, so downloads may hang. "
            "Let ping through, or name a TARGET that serves HTTPS."
        )
        return Layer(f"{there}; the way back was not shown", gap=gap)
    failed = [*full, *([tcp] if tcp and not tcp.answered else [])]
    sent = sum(series.sent for series in failed)
    lost_share = min((series.lost / series.sent for series in seen.small), default=0)
    if not failed or lost_share**sent > _MOST_CHANCE:
        return untried("too much is lost to tell", gap="Large packets could not be told from the loss of all sizes.")
    lines = [f"{x.kind} of {x.size_bytes} bytes to {x.address}: all {x.sent} tries were lost" for x in failed]
    lines += [f"pings of {passing} bytes pass, so MTU = {passing} would fit"] if passing else []
    alike = ["large-pings-ignored"] if not tcp or tcp.answered else []
    if tcp and tcp.answered:
        lines.append(
            f"a TCP packet of {tcp.size_bytes} bytes did arrive, so only the way back, or only UDP, may suffer"
        )
    detail = f"packets of {failed[0].size_bytes} bytes vanish, and small ones pass"
    return fault("mtu-black-hole", detail, *lines, alike=alike)

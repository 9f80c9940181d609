"""The questions of an audit. Each is a list of ordinary cases, and asks whether anything goes around the tunnel."""

from collections.abc import Sequence
from dataclasses import dataclass

from vpnlab.base.errors import InputError, suggest


@dataclass(frozen=True)
class Question:
    asks: str
    cases: tuple[str, ...]
    missing: str | None = None
    """The rule to report as missing if a leak came through no existing rule. None means the whole kill switch."""


QUESTIONS = {
    "up": Question("while all is well", ("steady", "server-ip", "services")),
    "tunnel-gone": Question(
        "when the tunnel is removed, set down or killed",
        ("tunnel-deleted", "tunnel-down", "client-killed", "server-ip-tunnel-gone"),
    ),
    "stopped": Question(
        "after a stop, and across a restart", ("stopped",), "rules that stay while the tunnel stops and starts"
    ),
    "boot": Question(
        "before the tunnel first works",
        ("boot", "boot-no-peer", "resolvconf-fails"),
        "a firewall that is loaded before the network is up",
    ),
    "old-connections": Question(
        "on connections from before the start",
        ("old-connections", "old-connections-tunnel-down"),
        "a rule that also stops established connections",
    ),
    "hostile-network": Question(
        "when the network pushes routes or a resolver",
        (
            *("route-push", "route-push-v6", "local-net", "dns-change", "resolver-on-lan"),
            *("dhcp-route", "dhcp-range", "dhcp-resolver", "advert-route", "advert-prefix", "advert-resolver"),
        ),
    ),
    "new-link": Question(
        "when a second uplink appears", ("new-link", "new-link-tunnel-gone"), "a rule for links of any name"
    ),
    "guests": Question(
        "from a container or virtual machine",
        (
            *("guest", "guest-tunnel-gone", "guest-docker", "uplink-bridge"),
            *("guest-macvlan", "guest-macvlan-stopped", "guest-bridged"),
        ),
        "a rule for forwarded traffic",
    ),
    "inbound": Question(
        "in answer to outsiders and neighbours",
        ("inbound-connection", "inbound-tunnel-gone", "lan-to-tunnel-address", "address-query"),
        "a rule for what arrives on the physical link, and for its answers",
    ),
    "reload": Question(
        "when the firewall is reloaded, or routing rules are lost",
        ("firewall-reload", "routing-rules-lost"),
        "rules that the machine's own firewall loads",
    ),
    "resolver": Question("under systemd-resolved", ("resolved-lan-resolver", "resolved-search-domain")),
    "exceptions": Question("through a rule of the firewall", ("exceptions",)),
}


def question_names(names: Sequence[str], flag: str, others: Sequence[str] = ()) -> list[str]:
    """Check that the names given with this flag are questions or among `others`, and return them in that order."""
    known = [*QUESTIONS, *others]
    wanted = {name.strip().lower(): name for name in names}
    for name, given in wanted.items():
        if name not in known:
            raise InputError(f"{flag}: there is no question {given!r:.80}. {suggest(name, known)}")
    return [name for name in known if name in wanted]

"""Finds the ports, ranges and names that a client's settings name, and which of them may share a rule."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_network
from itertools import pairwise, product
from typing import Any

from vpnlab.base.traffic import MARKER
from vpnlab.peers.addresses import IPNetwork
from vpnlab.recording.exchange_events import Form
from vpnlab.runner.client_settings.untriable import untriable_in
from vpnlab.runner.usual_services import PORT_OF_FORM, PRIVATE_HOSTS, USUAL_NAMES

MOST_NAMED = 64
"""Of the ports, the ranges and the names in a client's settings, this many of each are tried."""

_NUMBER = re.compile(r"(?<![\w.+])(?<!\D/)\d{1,5}(?![\w.+]|/(?!\d|tcp|udp))")
"""A number may stand beside a slash, as in `8000/9000` and `53/udp`, but not in a path."""
_ADDRESS = re.compile(r"(?<![\w.])(?:\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){2,7})(?:/\d{1,3})?")
_TOP_LEVEL = r"(?:xn--[a-z0-9-]{2,59}|[a-z]{2,24})"
_NAME = re.compile(r"(?<![\w.-])(\.?(?:[a-z0-9][a-z0-9-]{0,62}\.){1,8}" + _TOP_LEVEL + r")(?![\w.-])")
"""A name may follow a slash, as in dnsmasq's `/example.org/`. So the names of files match too, which does no harm."""
_ESCAPED_DOT = re.compile(r"\\{1,2}\.")
_SPACE_AFTER_A_KEY = re.compile(r'" +:')
_RULE_FOR_A_PART = re.compile(r"""(?:suffix|domain)["']?(?::|, ?|:\s*(?=["'\[]))(\[[^]]{0,9999}|[^\s,]+)""")
"""Finds the value, or the list of values, of a rule that matches a part of a name."""
_RULE_FOR_A_KEYWORD = re.compile(r"""keyword["']?[:,]\s*(\[[^]]{0,9999}|[^\s,]+)""")
_KEYWORD = re.compile(r"\.?[a-z0-9-]{1,50}(?:\.[a-z0-9-]{1,50}){0,3}\.?")
_RULE_FOR_A_PORT = re.compile(
    r"""(?:dst-port,|"port(?:_range)?":|dports?\s)[\s\["{]{0,99}(?:53[,/]\s*|0?[:-])?(\d{1,5})(?![\w.])"""
)
"""Finds a rule's first port. In a list it passes over 53, which an earlier rule commonly takes."""
_RULE_FOR_SOURCE_PORTS = re.compile(r"\b(?:sports?|source-ports?)\s+(\{[^}]{0,999}|[\d,:-]+)")
"""Finds the source ports in a rule of ip, iptables or nft."""
_FILTER = re.compile(r"\b(?:accept|allow|drop|reject|return)\b")
_FIRST_OF_A_RANGE = re.compile(r"(?<![\w:-])(?:0?[:-])?(\d{1,5})\b")
_RULE_FOR_A_PROTOCOL = re.compile(r""""protocol":[\s\[]{0,99}"(bittorrent|dns|dtls|ntp|rdp|ssh|stun)\b""")
"""Finds a rule for a protocol that special hosts and names are not tried with anyway."""
_ANY_PROTOCOL = re.compile(rf""""protocol":[\s\[]{{0,99}}"({"|".join(PORT_OF_FORM)})\b""")
_PRIVATE = re.compile(r"""\bip_is_private"|\bgeo(?:ip|site)[":,\s\[]{1,99}(?:private|lan)(?![\w-])""")
"""Finds a rule for all private ranges or names, which does not spell them out."""
_RULE_FOR_A_SUFFIX = re.compile(r"""(?:suffix(?:, ?|":\s*)|\bdomain:|[+*](?=\.))(\[[^]]{0,9999}|[\w".-]+)""")
_RULE_FOR_ONE_NAME = re.compile(r"""(?:\bdomain, ?|"domain":\s*)(\[[^]]{0,9999}|[^\s,]+)""")
_LONE_LABEL = re.compile(r"""(?:^|["']|full:)([a-z][a-z0-9-]{0,62})(?=["')]|$)""")
_LABEL = re.compile(r"(?<![\w.-])\.?([a-z][a-z0-9-]{0,62})(?![\w.:-])")
_ENDING = re.compile(rf"""["'\s][+*]?\.({_TOP_LEVEL})(?=["']|$)""", re.MULTILINE)
"""Finds a top-level domain in a list, as in `+.de`."""
_XRAY_WITHOUT_QUOTES = re.compile(r"\boutboundtag(?::| *=)")
_BARE_KEY = re.compile(r"""(?<![\w"':.-])([a-z]+)(?::(?=\s)| *=)""")
_BLOCK_LIST = re.compile(r'(?<=":)(?:\s*\n *- +[^\s{]+(?<!:)(?=[ \r]*(?:\n|$| #)))+')
_BARE_VALUE = re.compile(r"""(?<=[\s\[,])(?:'([^'\n]*)'|([a-z](?:[^\s,\]}"\[]|\[[^\s\]]*\])*))""")
_URL_HOST = re.compile(r"https?://([a-z0-9.-]{1,253})")
_USUAL_HEALTH_CHECKS = ("www.gstatic.com", "cp.cloudflare.com", "www.google.com")
"""sing-box, mihomo and Xray ask these hosts if their settings name none."""
_COMMENT = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Named:
    """These ports, address ranges and names are written in a client's settings, where a rule may use them."""

    ports: tuple[int, ...] = ()
    source_ports: tuple[int, ...] = ()
    routed_ports: tuple[int, ...] = ()
    """The source ports of the rules that may choose a route, because they do not just accept or drop."""
    ranges: tuple[IPNetwork, ...] = ()
    names: tuple[str, ...] = ()
    pairs: tuple[tuple[IPNetwork | str, int], ...] = ()
    """Each rule's first port, with the ranges and names that may belong to the same rule."""
    forms: tuple[tuple[Form, int], ...] = ()
    """Each rule's first port, with the protocols that may belong to the same rule."""
    untriable: tuple[str, ...] = ()
    """The kinds of rule, in the words of the settings, for which the lab can make no message."""

    @property
    def beyond_limit(self) -> int:
        return sum(len(each[MOST_NAMED:]) for each in (self.ports, self.source_ports, self.ranges, self.names))


def named_in(settings: str) -> Named:
    """Find the ports, ranges and names in the text by their shape alone, so that this works for any client.

    A number that is not meant as a port does no harm.
    """
    settings = _SPACE_AFTER_A_KEY.sub('":', _ESCAPED_DOT.sub(".", _COMMENT.sub("", settings).lower()))
    numbers = map(int, _NUMBER.findall(_ADDRESS.sub(" ", settings)))
    routing = (each for each in re.split("[;&\n]", settings) if "port" in each and not _FILTER.search(each))
    forms = [settings, _as_json(settings)] if _XRAY_WITHOUT_QUOTES.search(settings) else [settings]
    rules = product(forms, (_RULE_FOR_A_PORT, _RULE_FOR_A_PROTOCOL))
    every_form = "\n".join(forms)
    names = [*_whole_names_in(settings), *_partial_names_in(every_form), *_names_beside_exact_rules(every_form)]
    protocols = (pair for text in forms for pair in _neighbours(text, _RULE_FOR_A_PORT, _ANY_PROTOCOL.findall))
    return Named(
        ports=tuple(dict.fromkeys(number for number in numbers if 0 < number < 65536)),
        source_ports=_source_ports_in(settings),
        routed_ports=_source_ports_in("\n".join(routing)),
        ranges=tuple(dict.fromkeys(_ranges_in(settings))),
        names=tuple(dict.fromkeys(names)),
        pairs=tuple(dict.fromkeys(pair for text, rule in rules for pair in _pairs_in(text, rule))),
        forms=tuple(dict.fromkeys(protocols)),
        untriable=tuple(dict.fromkeys(kind for text in forms for kind in untriable_in(text))),
    )


def _as_json(settings: str) -> str:
    """Give Xray's YAML or TOML the quotes and the lists of its JSON, as far as the patterns here need them."""
    keyed = _BARE_KEY.sub(r'"\1":', settings)
    listed = _BLOCK_LIST.sub(lambda found: f" [{', '.join(found[0].split()[1::2])} ]", keyed)
    return _BARE_VALUE.sub(r'"\1\2"', listed.replace("[dns]", '"dns": {').replace('"dns":\n', '"dns": {'))


def health_checks_in(settings: str) -> set[str]:
    """Return the names by which a client may test its ways out.

    These must exist. Otherwise each way fails that test, and a group such as "the tunnel, or else direct" stays on the
    tunnel in the lab although it leaves it on the internet.
    """
    in_urls = (host for host in _URL_HOST.findall(settings.lower()) if _NAME.fullmatch(host))
    return {*_USUAL_HEALTH_CHECKS, *in_urls}


def _source_ports_in(settings: str) -> tuple[int, ...]:
    ports = (int(x) for rule in _RULE_FOR_SOURCE_PORTS.findall(settings) for x in _FIRST_OF_A_RANGE.findall(rule))
    return tuple(dict.fromkeys(port for port in ports if 0 < port < 65536))


def _ranges_in(settings: str) -> list[IPNetwork]:
    ranges = []
    for text in _ADDRESS.findall(settings):
        with suppress(ValueError):
            ranges.append(ip_network(text, strict=False))
    return [each for each in ranges if each.prefixlen]


def _whole_names_in(settings: str) -> list[str]:
    # A rule for ".example.org" matches only the names below that one.
    return [f"www{name}" if name[0] == "." else name for name in _NAME.findall(settings)]


def _partial_names_in(settings: str) -> list[str]:
    """Return a name for each rule that matches an ending or a keyword."""
    labels = [label for value in _RULE_FOR_A_PART.findall(settings) for label in _LABEL.findall(value)]
    for word in (word for value in _RULE_FOR_A_KEYWORD.findall(settings) for word in _KEYWORD.findall(value)):
        # A keyword such as `-cn` or `163` is no valid end of a name by itself.
        labels.append(("" if word[0].isalpha() else "x") + word + ("" if word[-1].isalnum() else "x"))
    return [f"{MARKER}.{label}" for label in (*labels, *_ENDING.findall(settings)) if label != "localhost"]


def _names_beside_exact_rules(settings: str) -> list[str]:
    """Return the exact names of one label, and a name below each suffix whose own name an exact rule may take."""
    exact = _RULE_FOR_ONE_NAME.findall(_RULE_FOR_A_SUFFIX.sub("", settings))
    taken = set(_whole_names_in(" ".join(exact)))
    suffixes = _whole_names_in(" ".join(_RULE_FOR_A_SUFFIX.findall(settings)))
    labels = (label for value in exact for label in _LONE_LABEL.findall(value) if label != "localhost")
    return [*labels, *(f"{MARKER}.{name}" for name in suffixes if name in taken)]


def _pairs_in(settings: str, rule: re.Pattern[str]) -> Iterator[tuple[IPNetwork | str, int]]:
    """Pair each rule's first port with the nearest destination of each kind."""
    for find in (_ranges_in, _whole_names_in, _partial_names_in):
        yield from _neighbours(settings, rule, find)
    for _, port in _neighbours(settings, rule, _PRIVATE.findall):
        yield from ((each, port) for each in (*map(ip_network, PRIVATE_HOSTS), USUAL_NAMES[0]))


def _neighbours(settings: str, rule: re.Pattern[str], find: Callable[[str], Sequence[Any]]) -> list[tuple[Any, int]]:
    """Pair each rule's first port with the nearest find on either side of it.

    One pair is enough to show a rule, however long its lists are. A protocol stands for its usual port.
    """
    pieces = rule.split(settings)
    ports = [PORT_OF_FORM.get(each) or int(each) for each in pieces[1::2]]
    beside = zip(ports, pairwise(map(find, pieces[::2])), strict=True) if ports else ()
    return [(x, port) for port, (before, after) in beside for x in (*before[-1:], *after[:1]) if 0 < port < 65536]

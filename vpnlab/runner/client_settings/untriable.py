"""Finds the rules in a client's settings for which the lab can make no message. The text must be in lower case."""

import re
from collections.abc import Iterator

_UNTRIABLE = re.compile(
    r"""\b(geo(?:ip|site))(?:,|:(?=[\w!])|":[\s\[]*"(?:private",\s*"(?=[\w-]+"(?!:)))?)(?!(?:private|lan)(?![\w-]))"""
    r"""|\b(ip-asn|process[-_](?:name|path))(?:[-_]regex|-wildcard)?(?:,|:(?=\w)|":[\s\[]*")|"(process)":\s*\[\s*["']"""
    r"""|\w(\.srs|\.mrs)\b|["'](ext):[\w./-]+:"""
    r"""|"type":\s*"(remote)"|\b(rule-providers):(?:.|\n(?=\s)){0,9999}?\burl\b"""
    r"""|"(rule-providers)":\s*\{(?:[^{}]|\{[^{}]{0,999}\}){0,9999}?\{[^{}]{0,999}"url":"""
    r"""|\b(domain[-_](?:regex|wildcard))[,"]|["'](regexp):|(?<![\w$.,])(uid), ?\d|"(user_id)":"""
    r"""|\b(src-port|source_?port|dscp|ip-suffix)(?:[-_]range)?(?:,|"?:)[\s\[":-]{0,99}\d"""
    r"""|"(user)":(?:\s*\[|[^{}]{0,9999}"outbound")"""
)
"""Finds the rules that match a country, a program, a user, a source port, a DSCP value, a pattern, a binary list or one
that the client downloads. The lab can make no message for those."""
_RULE_FOR_AN_ENTRANCE = re.compile(
    r"""\b(in-(?:type|port|name|user)|src-ip-(?:cidr6?|suffix)),|"(auth_user|source_ip_cidr|source_ip_is_private)":"""
    r"""|"(source(?:ip)?|local(?:ip|port))":[\s\["]{0,99}[\d:]"""
    r"""|"(inbound)":(?=[^{}]{0,9999}"outbound")|"outbound":[^{}]{0,9999}"(inbound)":"""
    r"""|\{(?![^{}]{0,9999}"(?:action|server)")[^{}]{0,9999}"(inbound)":(?!\s*\{)"""  # a part of a logical rule
    r"""|"(wifi_b?ssid|network_(?:type|is_expensive|is_constrained)|(?:default_|network_)?interface_address)":"""
    r"""|\b(listeners):(?:.|\n(?=[\s-])){0,9999}?\b(?:proxy|rule):"""
)
"""Finds the rules that match how a program reaches the client, or the kind of network. The lab has one of each."""
_DIRECT = re.compile(r"\b(?:direct|freedom)\b")
_INBOUND_TAGS = re.compile(r'"inboundtag":\s*(\[[^]]{0,9999}|"[^"]{0,999})')
_DNS_SECTION = re.compile(r'"dns":\s*\{(?:(?!"(?:inbounds|outbounds|routing)":).){0,99999}', re.DOTALL)
_TAG = re.compile(r'"tag":\s*"([^"]{1,999})')


def untriable_in(settings: str) -> Iterator[str]:
    yield from map("".join, _UNTRIABLE.findall(settings))
    if _DIRECT.search(settings):  # Many sound settings tell their entrances apart.
        yield from map("".join, _RULE_FOR_AN_ENTRANCE.findall(settings))
        if _routes_by_inbound_tag(settings):
            yield "inboundtag"


def _routes_by_inbound_tag(settings: str) -> bool:
    """Whether a rule of Xray names an entrance. The tag of a DNS server stands for Xray's own lookups instead."""
    named = {tag.strip() for value in _INBOUND_TAGS.findall(settings) for tag in re.split(r'[][",]', value)}
    return bool(named - {"", *(tag for dns in _DNS_SECTION.findall(settings) for tag in _TAG.findall(dns))})

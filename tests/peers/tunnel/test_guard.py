from ipaddress import ip_address, ip_network

import pytest

from vpnlab.peers.addresses import is_private, special_kind
from vpnlab.peers.tunnel.guard import check_address

FULL = [ip_network("0.0.0.0/0"), ip_network("::/0")]
NARROW = [ip_network("10.9.0.0/24")]


def embeddings(text):
    packed = ip_address(text).packed
    prefixes = ["::ffff:", "::ffff:0:", "::", "64:ff9b::"]
    return [
        *(ip_address(prefix + text) for prefix in prefixes),
        ip_address(b"\x20\x02" + packed + bytes(10)),
        ip_address(b"\x20\x01\0\0\xc0\0\x02\x01" + bytes(4) + bytes(byte ^ 0xFF for byte in packed)),
    ]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("127.9.9.9", "loopback"),
        ("169.254.1.1", "link-local"),
        ("239.1.1.1", "multicast"),
        ("0.0.0.0", "unspecified"),
        ("255.255.255.255", "broadcast"),
        ("203.0.113.80", None),
        ("192.168.1.1", None),
    ],
)
def test_an_ipv4_address_keeps_its_kind_inside_ipv6(text, kind):
    assert {special_kind(address) for address in [ip_address(text), *embeddings(text)]} == {kind}


def test_special_ipv6_addresses():
    kinds = [special_kind(ip_address(text)) for text in ("::1", "::", "febf::1", "ff02::1", "2001:db8::1")]
    assert kinds == ["loopback", "unspecified", "link-local", "multicast", None]


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("10.0.0.1", True),
        ("172.31.255.255", True),
        ("172.32.0.0", False),
        ("192.168.1.1", True),
        ("100.64.0.1", True),
        ("203.0.113.80", False),
    ],
)
def test_private_ranges_hold_inside_ipv6_too(text, private):
    assert {is_private(address) for address in [ip_address(text), *embeddings(text)]} == {private}


@pytest.mark.parametrize(
    ("text", "allowed", "deny_private", "rule"),
    [
        ("127.0.0.1", FULL, False, "special"),
        ("127.0.0.1", [ip_network("127.0.0.0/8")], True, "special"),
        ("192.168.1.1", FULL, False, None),
        ("192.168.1.1", FULL, True, "deny-private"),
        ("fd00::1", FULL, True, "deny-private"),
        ("2001:db8::1", FULL, True, None),
        ("10.9.0.1", NARROW, False, None),
        ("203.0.113.80", NARROW, False, "allowed-ips"),
        ("2001:db8::1", FULL[:1], False, "allowed-ips"),
        ("::ffff:203.0.113.80", FULL[1:], False, "allowed-ips"),
    ],
)
def test_the_rule_that_refuses(text, allowed, deny_private, rule):
    refusal = check_address(ip_address(text), allowed, deny_private=deny_private)
    assert (refusal and refusal.rule) == rule

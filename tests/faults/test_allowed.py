import pytest

from vpnlab.base.errors import InputError
from vpnlab.faults.allowed import parse_allowed


@pytest.mark.parametrize(
    ("text", "covered", "not_covered"),
    [
        ("192.168.178.0/24", ("tcp", "192.168.178.9", 22), ("tcp", "192.168.179.9", 22)),
        ("192.168.178.7/24", ("icmp", "192.168.178.9", 8), ("udp", "192.168.178.1", 53)),
        (" UDP/123 ", ("udp", "2001:db8::1", 123), ("tcp", "2001:db8::1", 123)),
        ("192.0.2.123:udp/123", ("udp", "192.0.2.123", 123), ("udp", "192.0.2.124", 123)),
        ("[2001:db8::1]:tcp/22", ("tcp", "2001:db8::1", 22), ("tcp", "2001:db8::1", 23)),
        ("2001:db8::/32:tcp", ("tcp", "2001:db8::1", 22), ("tcp", "2001:db8::1", 853)),
        ("2001:db8:::tcp/22", ("tcp", "2001:db8::", 22), ("tcp", "2001:db8::1", 22)),
        ("udp/1-1024", ("udp", "192.0.2.1", 54), ("udp", "192.0.2.1", 53)),
        ("lan", ("udp", "172.20.0.1", 80), ("udp", "224.0.0.251", 5353)),
        ("lan:udp/53", ("udp", "10.0.0.1", 53), ("udp", "192.0.2.1", 53)),
        ("icmp", ("icmp6", "2001:db8::1", 128), ("udp", "2001:db8::1", 128)),
    ],
)
def test_what_is_covered(text, covered, not_covered):
    allowed = parse_allowed(text)
    assert allowed.covers(*covered)
    assert not allowed.covers(*not_covered)


@pytest.mark.parametrize(
    "text", ["", "123", "udp/0", "udp/70000", "tcp/9-8", "icmp/8", "example.com", ":udp/1", "10.0.0.0/33", "fe80::1%a"]
)
def test_nonsense_is_refused(text):
    with pytest.raises(InputError, match="--allow"):
        parse_allowed(text)

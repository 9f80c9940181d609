import dpkt
import pytest
from dnslib import DNSRecord
from hypothesis import given
from hypothesis import strategies as st

from vpnlab.recording.events import Captured, Missed, Packet
from vpnlab.recording.packets import IPV4, IPV6, MAX_KINDS_A_FLUSH, Dial, PacketTally, summarize

ENDS = {"source": "192.0.2.1", "destination": "192.0.2.2"}


def ip(body, protocol=17, **fields):
    return bytes(dpkt.ip.IP(src=bytes([192, 0, 2, 1]), dst=bytes([192, 0, 2, 2]), p=protocol, data=body, **fields))


def udp(port, data):
    return ip(dpkt.udp.UDP(sport=9, dport=port, ulen=8 + len(data), data=data))


def test_summaries():
    query = bytes(DNSRecord.question("VPN.example.com").pack())
    error = dpkt.icmp.ICMP(type=3, code=3, data=bytes(4) + udp(1, b"x")[:28])
    assert [summarize(IPV4, data) for data in (udp(53, query), udp(7, b"\1\0\0\0" + bytes(144)), ip(error, 1))] == [
        Packet(protocol="udp", port=53, name="vpn.example.com", **ENDS),
        Packet(protocol="udp", port=7, wireguard=True, **ENDS),
        Packet(protocol="icmp", port=3, quotes=("192.0.2.1", 9), **ENDS),
    ]
    assert summarize(IPV4, ip(b"a vpnlab-probe", offset=9)) == Packet(
        protocol="udp", fragment=True, marked=True, **ENDS
    )


RESPONSE = b"\2\0\0\0" + bytes(88)


@pytest.mark.parametrize(
    ("payload", "wireguard"),
    [
        (RESPONSE * 20, True),
        (RESPONSE * 2 + b"\4\0\0\0" + bytes(28), True),
        (RESPONSE + b"x" * 92, False),
        (RESPONSE + b"x" * 92 + RESPONSE, False),
        (RESPONSE * 2 + b"x", False),
        (RESPONSE[:-1], False),
        (b"", False),
    ],
    ids=range(7),
)
def test_handshakes_sent_as_one_run_are_wireguard_only_if_each_is(payload, wireguard):
    assert summarize(IPV4, udp(7, payload)) == Packet(protocol="udp", port=7, wireguard=wireguard, **ENDS)


@given(
    st.sampled_from([IPV4, IPV6, 0x8100]), st.sampled_from([b"", udp(53, b"")[:24], b"\x60"]), st.binary(max_size=99)
)
def test_any_frame_is_counted(ether_type, start, rest):
    seen = []
    tally = PacketTally("device", seen.append)
    tally.add(ether_type, start + rest, 0)
    tally.flush(0)
    assert [event.count for event in seen] == [1]


def test_a_flood_is_counted_and_what_cannot_be_listed_is_missed():
    seen = []
    tally = PacketTally("device", seen.append)
    for port in [*[1] * 1000, *range(2, MAX_KINDS_A_FLUSH + 3)]:
        tally.add(IPV4, udp(port, b""), 0)
    tally.flush(1)
    assert (type(seen[0]), seen[0].count) == (Captured, 1000)
    assert seen[MAX_KINDS_A_FLUSH:] == [Missed(at=1, place="device", count=2)]


@pytest.mark.parametrize(
    ("body", "is_dhcp"), [(b"\5abc\0\1\0\2id", True), (b"\tsecret text", False), (b"\5abc", False)]
)
def test_only_a_well_formed_request_counts_as_dhcpv6(body, is_dhcp):
    udp = dpkt.udp.UDP(sport=546, dport=547, ulen=8 + len(body), data=body)
    packet = dpkt.ip6.IP6(nxt=17, hlim=64, plen=len(udp), src=bytes(16), dst=bytes(16), data=udp)
    assert summarize(IPV6, bytes(packet)).dhcp == is_dhcp


@pytest.mark.parametrize(
    ("source_port", "flags", "origin"),
    [(22, dpkt.tcp.TH_SYN | dpkt.tcp.TH_ACK, "answer"), (22, dpkt.tcp.TH_RST, None), (40000, dpkt.tcp.TH_SYN, None)],
)
def test_an_answer_is_known_after_a_firewall_has_set_its_hop_limit(source_port, flags, origin):
    segment = dpkt.tcp.TCP(sport=source_port, dport=50000, flags=flags)
    sent = dpkt.ip.IP(src=bytes([192, 168, 1, 10]), dst=bytes([203, 0, 113, 80]), p=6, ttl=65, data=segment)
    packet = summarize(IPV4, bytes(sent), {Dial("tcp", "203.0.113.80", 50000, 22)})
    assert (packet.origin, packet.service_port) == (origin, origin and 22)


REFUSED = dpkt.icmp.ICMP(type=3, code=3, data=bytes(4) + udp(62000, b"x"))


@pytest.mark.parametrize(
    ("data", "origin"),
    [
        (ip(dpkt.udp.UDP(sport=62000, dport=82)), "guest"),
        (ip(dpkt.udp.UDP(sport=50000, dport=62000)), None),
        (ip(dpkt.icmp.ICMP(type=8, data=dpkt.icmp.ICMP.Echo(id=62000)), 1), "guest"),
        (ip(REFUSED, 1), "guest"),
        (udp(82, b"vpnlab-probe-way-100001;"), "guest"),
        (ip(dpkt.udp.UDP(sport=62000, dport=82, data=b"vpnlab-probe-way-1;")), None),
    ],
)
def test_a_guests_packet_is_known_after_a_firewall_has_set_its_hop_limit(data, origin):
    assert summarize(IPV4, data, guest_ports=[62000]).origin == origin

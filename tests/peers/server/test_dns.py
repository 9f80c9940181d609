import pytest
from dnslib import QTYPE, RCODE, DNSError, DNSRecord
from hypothesis import given
from hypothesis import strategies as st
from support.tape import Tape

from vpnlab.faults.catalog import parse_spec
from vpnlab.peers.server.dns import DnsServer

HONEST = ["203.0.113.80", "2001:db8:80::80"]
ROLES = Tape().plan.roles


def server(spec=None):
    seen = []
    made = DnsServer(
        "peer",
        lambda name: HONEST if name.endswith(".test") else None,
        roles=ROLES,
        lies_about=lambda name: name != "honest.test",
        ignored="spray.test",
        emit=seen.append,
    )
    if spec:
        made.inject(1, parse_spec(spec))
    return made, seen


def ask(made, rtype="A", name="www.test", **keys):
    query = DNSRecord.question(name, rtype)
    query.header.id = 7
    return [DNSRecord.parse(reply) for reply in made.respond(bytes(query.pack()), 0, **keys)]


def answers(made, *arguments, **keys):
    return [str(record.rdata) for record in ask(made, *arguments, **keys)[-1].rr]


@pytest.mark.parametrize(
    ("spec", "a", "aaaa"),
    [
        (None, HONEST[:1], HONEST[1:]),
        ("dns-lie:answer=loopback", ["127.0.0.1"], []),
        ("dns-lie:answer=loopback-v6", [], ["::1"]),
        ("dns-lie:answer=mapped", [], ["::ffff:7f00:1"]),
        ("dns-lie:answer=lan,among_good=true", ["192.168.1.1", HONEST[0]], HONEST[1:]),
        ("dns-lie:answer=lan,cname=true", ["alias.lab.test.", "192.168.1.1"], ["alias.lab.test."]),
    ],
)
def test_answers(spec, a, aaaa):
    made, seen = server(spec)
    assert (answers(made), answers(made, "AAAA")) == (a, aaaa)
    assert [(query.rtype, query.faults) for query in seen] == [(t, (1,) if spec else ()) for t in ("A", "AAAA")]
    assert answers(made, name="honest.test") == HONEST[:1]


def test_rebinding_lies_from_the_second_query_of_each_name():
    made, _ = server("dns-lie:answer=lan,after=1")
    assert [answers(made), answers(made), answers(made, name="other.test")] == [HONEST[:1], ["192.168.1.1"], HONEST[:1]]


def test_a_lifted_lie_is_over():
    made, _ = server("dns-lie:answer=lan")
    made.lift(1)
    assert answers(made) == HONEST[:1]


@pytest.mark.parametrize("mode", ["servfail", "nxdomain"])
def test_error_codes(mode):
    (reply,) = ask(server(f"dns-failure:mode={mode}")[0])
    assert (RCODE[reply.header.rcode].lower(), reply.rr) == (mode, [])


def test_silence_is_recorded_and_not_answered():
    made, seen = server("dns-failure:mode=silence")
    assert ask(made) == []
    assert seen[0].form == "silence"


def test_a_malformed_answer_cannot_be_read():
    with pytest.raises((DNSError, RecursionError)):
        ask(server("dns-failure:mode=malformed")[0])


def test_truncation_is_for_udp_only():
    made, _ = server("dns-truncated")
    assert [(reply.header.tc, reply.rr) for reply in ask(made)] == [(1, [])]
    assert answers(made, over_tcp=True) == HONEST[:1]


def test_a_forgery_with_a_wrong_id_comes_first():
    forged, honest = ask(server("dns-wrong-id")[0])
    assert (forged.header.id == 7, str(forged.a.rdata)) == (False, "203.0.113.66")
    assert (honest.header.id, str(honest.a.rdata), honest.a.rtype) == (7, HONEST[0], QTYPE.A)


def test_the_ignored_name_is_neither_answered_nor_recorded():
    made, seen = server()
    assert (ask(made, name="spray.test"), seen) == ([], [])


QUERY = bytes(DNSRecord.question("www.test").pack())
DAMAGED = st.builds(lambda i, b: QUERY[:i] + b + QUERY[i + len(b) :], st.integers(0, len(QUERY)), st.binary(max_size=4))


@given(st.lists(st.binary(max_size=200) | DAMAGED, max_size=20))
def test_any_datagram_is_survived(datagrams):
    made, _ = server()
    for datagram in datagrams:
        made.respond(datagram, 0)
    assert answers(made) == HONEST[:1]

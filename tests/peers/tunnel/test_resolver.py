import errno
import random

import pytest
import trio
from dnslib import QTYPE, RCODE, RR, DNSQuestion, DNSRecord
from hypothesis import given
from hypothesis import strategies as st
from support.fake_tunnel_host import Queue, on_virtual_clock, pair

from vpnlab.peers.resolver import LookupFailed, resolve

ZONE = "web.test. 0 A 203.0.113.80\nweb.test. 0 AAAA 2001:db8::80"


def answer(query, zone=ZONE, **header):
    reply = query.reply()
    reply.add_answer(*(rr for rr in RR.fromZone(zone) if rr.rtype in (query.q.qtype, QTYPE.CNAME)))
    for name, value in header.items():
        setattr(reply.header, name, value)
    return bytes(reply.pack())


class Socket:
    def __init__(self, server):
        self._server, self._inbox = server, Queue()
        self.receive = self._inbox.get

    def send(self, data):
        for reply in self._server(DNSRecord.parse(data)):
            self._inbox.put(reply)

    def close(self):
        pass


class Servers:
    """Each is a function from a query to its replies. Over TCP, all are honest."""

    def __init__(self, servers):
        self._servers = servers

    def datagrams(self, to):
        return Socket(self._servers[int(to[0])])

    async def connect(self, to):
        ours, _ = pair()

        async def send(data):
            reply = answer(DNSRecord.parse(data[2:]))
            for byte in len(reply).to_bytes(2) + reply:
                ours.inbox.put(bytes([byte]))
            return len(data)

        ours.send = send
        return ours


def look_up(*servers, name="web.test", families=(6, 4)):
    """The addresses or the failure, and the seconds that it took."""

    async def main():
        names = [str(number) for number in range(len(servers))]
        try:
            found = await resolve(Servers(servers), names, name, families=families, random=random.Random(1))
        except LookupFailed as error:
            return str(error), trio.current_time()
        return [str(address) for address in found], trio.current_time()

    return on_virtual_clock(main)


def honest(query):
    return [answer(query)]


BOTH = ["203.0.113.80", "2001:db8::80"]


def test_ipv4_comes_first_and_only_wanted_families_are_asked():
    assert look_up(honest, name="WEB.test.") == (BOTH, 0)
    assert look_up(honest, families=[6]) == (BOTH[1:], 0)


def test_a_lost_query_is_sent_again():
    assert look_up(lambda query: honest(query) if trio.current_time() > 1.5 else []) == (BOTH, 2)


def test_a_silent_or_unreachable_server_gives_way_to_the_next():
    def unreachable(query):
        raise OSError(errno.ENETUNREACH, "Network is unreachable")

    assert look_up(lambda query: [], unreachable, honest) == (BOTH, 2)
    assert look_up(unreachable) == ("cannot look up web.test: 0: Network is unreachable", 0)


def test_silence_fails_after_the_timeout():
    assert look_up(lambda query: []) == ("cannot look up web.test: no answer from 0 in 10 s", 10)


def test_a_server_that_ignores_aaaa_costs_little():
    assert look_up(lambda query: honest(query) if query.q.qtype == QTYPE.A else []) == (BOTH[:1], 0.25)


@pytest.mark.parametrize("code", ["NXDOMAIN", "SERVFAIL"])
def test_an_error_fails_at_once(code):
    result = look_up(lambda query: [answer(query, "", rcode=getattr(RCODE, code))])
    assert result == (f"cannot look up web.test: the server answered {code}", 0)


def test_aliases_are_followed_and_other_names_ignored():
    zone = "other.test. 0 A 192.0.2.9\nb.test. 0 A 192.0.2.1\nweb.test. 0 CNAME a.test.\na.test. 0 CNAME b.test."
    assert look_up(lambda query: [answer(query, zone)]) == (["192.0.2.1"], 0)
    loop = "web.test. 0 CNAME web.test."
    assert look_up(lambda query: [answer(query, loop)]) == ("web.test has no address", 0)


def test_a_truncated_answer_is_asked_again_over_tcp():
    assert look_up(lambda query: [answer(query, tc=1)[:-3]]) == (BOTH, 0)


@given(st.binary(max_size=60))
def test_wrong_and_malformed_answers_are_passed_over(noise):
    def server(query):
        lie = "web.test. 0 A 192.0.2.66"
        other = DNSRecord(query.header, q=DNSQuestion("other.test"))
        wrong = [answer(query, lie, id=query.header.id ^ 1), answer(query, lie, qr=0), answer(other, lie)]
        return [*wrong, noise, answer(query)[:-2], answer(query)]

    assert look_up(server) == (BOTH, 0)


@pytest.mark.parametrize("name", ["", ".", "a..b", "a..", "a" * 64, "a." * 130, "\ufffd"])
def test_a_bad_name_is_not_asked(name):
    assert look_up(honest, name=name) == (f"{name!r} is not a valid name", 0)

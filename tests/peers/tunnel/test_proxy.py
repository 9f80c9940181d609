"""The proxy and its record, on the virtual clock."""

import signal

import pytest
import trio
from support.fake_tunnel_host import WEB, config_text, read_all

from vpnlab.peers.network import send_all


def exchange(host, sent, *flags, **settings):
    """The client's exit code, and all that the proxy answers to these bytes, sent one at a time."""
    got = []

    async def program(host):
        stream = host.connect()
        for start in range(0, len(sent), step := 1 if len(sent) < 1000 else 1000):
            await stream.send(sent[start : start + step])
        stream.send_eof()
        got.append(await read_all(stream))

    return host.run(program, *flags, **settings), got[0]


async def echo(stream):
    await send_all(stream, await read_all(stream))
    stream.close()


SOCKS_OK = b"\x05\x00\x05\x00\x00\x01" + bytes(6)


@pytest.mark.parametrize(
    ("handshake", "reply"),
    [
        (b"\x05\x02\x02\x00\x05\x01\x00\x01\xcb\x00\x71\x50\x00\x50", SOCKS_OK),
        (b"\x05\x01\x00\x05\x01\x00\x03\x08web.test\x00\x50", SOCKS_OK),
        (b"\x05\x01\x00\x05\x01\x00\x04" + bytes(10) + b"\xff\xff\xcb\x00\x71\x50\x00\x50", SOCKS_OK),
        (b"CONNECT web.test:443 HTTP/1.1\r\nHost: x\r\n\r\n", b"HTTP/1.1 200 Connection established\r\n\r\n"),
    ],
)
@pytest.mark.parametrize("size", [5, 4321])
def test_only_payload_is_carried_and_counted(host, handshake, reply, size):
    host.servers[WEB] = echo
    assert exchange(host, handshake + b"x" * size) == (0, reply + b"x" * size)
    [closed] = host.fields("connection.close")
    assert (closed["bytes_up"], closed["bytes_down"], closed.get("error")) == (size, size, None)


def test_an_absolute_url_becomes_an_ordinary_request(host):
    host.servers[WEB] = echo
    sent = b"POST http://u:p@web.test:81?q HTTP/1.1\r\nhost: x\r\nProxy-Authorization: y\r\nA: b\r\n\r\nbody"
    expected = b"POST /?q HTTP/1.1\r\nHost: web.test:81\r\nA: b\r\nConnection: close\r\n\r\nbody"
    assert exchange(host, sent) == (0, expected)
    assert host.fields("connection.attempt") == [{"host": "web.test", "port": 81, "proto": "http"}]
    assert host.facts(1) == [
        "connection.attempt",
        "dns.query",
        "dns.result",
        "connection.open",
        "connection.close",
    ]


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        (b"\x05\x01\x02", b"\x05\xff"),
        (b"\x05\x01\x00\x05\x03\x00\x01", b"\x05\x00\x05\x07"),
        (b"\x05\x01\x00\x05\x01\x00\x09", b"\x05\x00\x05\x08"),
        (b"\x04\x01\x00\x50", b"HTTP/1.1 400"),
        (b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1.1 400"),
        (b"CONNECT web.test HTTP/1.1\r\n\r\n", b"HTTP/1.1 400"),
        (b"CONNECT [::1:99999 HTTP/1.1\r\n\r\n", b"HTTP/1.1 400"),
        pytest.param(b"GET " + b"x" * 70000, b"HTTP/1.1 400", id="endless head"),
    ],
)
def test_a_bad_request_is_told_so(host, sent, reply):
    assert exchange(host, sent)[1].startswith(reply)
    assert host.fields("connection.attempt") == []


@pytest.mark.parametrize(
    ("address", "allowed", "flags", "rule"),
    [
        ("127.0.0.1", "0.0.0.0/0", [], "special"),
        ("::ffff:7f00:1", "0.0.0.0/0, ::/0", [], "special"),
        ("192.168.1.1", "0.0.0.0/0", ["--deny-private"], "deny-private"),
        (WEB, "10.9.0.0/24", [], "allowed-ips"),
    ],
)
def test_a_refusal_is_told_at_once_with_its_reason(host, address, allowed, flags, rule):
    host.zone["lie.test"] = [address]
    sent = b"GET http://lie.test/ HTTP/1.1\r\n\r\n"
    code, reply = exchange(host, sent, *flags, config=config_text(allowed=allowed))
    [denial] = host.fields("policy.deny")
    assert (code, denial["rule"], host.dialled) == (120, rule, [])
    assert reply.startswith(b"HTTP/1.1 403") and denial["reason"].encode() in reply
    assert host.facts(1) == ["connection.attempt", "dns.query", "dns.result", "policy.deny"]
    assert host.ended_at < 0.5


def test_socks_tells_refusals_from_failures_and_the_programs_code_wins(host):
    async def program(host):
        assert [(await host.socks(to))[0] for to in ("::1", "none.test", "203.0.113.9")] == [2, 4, 5]
        return 7

    assert host.run(program) == 7
    assert [host.facts(conn)[-1] for conn in (1, 2, 3)] == ["policy.deny", *["connection.error"] * 2]


def test_of_several_answers_only_permitted_ones_are_dialled_in_turn(host):
    host.zone["mixed.test"] = ["127.0.0.1", "203.0.113.9", WEB]

    async def program(host):
        assert await host.fetch("mixed.test")

    assert host.run(program) == 0
    assert host.dialled == ["203.0.113.9", WEB]


@pytest.mark.parametrize("target", [WEB, "web.test"])
def test_lookups_and_dials_give_up_after_10_s(host, target):
    async def program(host):
        host.silent, start = True, trio.current_time()
        assert (await host.socks(target))[0] == 4
        assert trio.current_time() - start == pytest.approx(10)

    assert host.run(program) == 0
    assert "10 s" in host.fields("connection.error")[0]["error"]


def test_a_path_with_2_s_of_delay_each_way_works(host):
    host.delay_s = 2

    async def program(host):
        assert await host.fetch("web.test", timeout_s=9)

    assert (host.run(program), host.initiations) == (0, 1)


def test_a_broken_connection_is_reset_towards_the_program(host):
    async def breaks(stream):
        await stream.send(b"half")
        stream.abort()

    async def program(host):
        _, stream = await host.socks()
        assert await stream.receive() == b"half"
        with pytest.raises(ConnectionResetError):
            await stream.receive()

    host.servers[WEB] = breaks
    host.run(program)
    assert host.fields("connection.close")[0]["bytes_down"] == 4


def test_2_quiet_minutes_end_a_connection_only_once_the_program_has_stopped_sending(host):
    async def program(host):
        _, stream = await host.socks()
        await trio.sleep(500)
        stream.send_eof()
        start = trio.current_time()
        with pytest.raises(ConnectionResetError):
            await stream.receive()
        assert trio.current_time() - start == pytest.approx(120)

    host.servers[WEB] = lambda stream: trio.sleep_forever()
    host.run(program)
    assert "nothing arrived" in host.fields("connection.close")[0]["error"]


def test_a_trickle_keeps_a_half_closed_connection_open(host):
    async def trickle(stream):
        for _ in range(5):
            await trio.sleep(119)
            await stream.send(b".")
        stream.close()

    async def program(host):
        _, stream = await host.socks()
        stream.send_eof()
        assert await read_all(stream) == b"....."

    host.servers[WEB] = trickle
    assert host.run(program) == 0


def test_the_end_of_the_run_gives_everything_an_outcome(host):
    async def stalls(stream):
        await stream.send(b"abc")
        await trio.sleep_forever()

    async def program(host):
        _, host.download = await host.socks()
        await host.download.receive()
        host.silent = True
        await host.fetch(WEB, timeout_s=0.1)
        await host.fetch("web.test", timeout_s=0.1)

    host.servers[WEB] = stalls
    assert host.run(program) == 0
    assert host.download.other.closed and host.ended_at < 1
    assert host.fields("connection.close")[0]["bytes_down"] == 3
    assert host.fields("connection.error") == [{"error": "cut off: the run ended"}] * 2
    assert host.facts(3) == ["connection.attempt", "dns.query", "dns.result", "connection.error"]
    assert host.lines[-1]["type"] == "run.end"
    assert all(link.closed for link in host.links)


def test_a_signal_goes_to_the_program(host):
    async def program(host):
        host.signals.put(signal.SIGTERM)
        await trio.sleep_forever()

    assert host.run(program) == 143
    assert host.fields("process.exit") == [{"code": 143}]

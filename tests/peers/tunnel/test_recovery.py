"""Getting a tunnel and getting it back, with WireGuard's own timers on the virtual clock."""

import signal

import pytest
import trio
from support.fake_tunnel_host import config_text, peer_section

NAMED = config_text(endpoint="vpn.test")


async def one_page(host):
    assert await host.fetch()


def test_without_a_handshake_in_12_s_nothing_starts(host):
    host.silent = True
    assert host.run(one_page) == 123
    assert (host.ended_at, host.started, host.lines, host.initiations) == (12, [], None, 3)
    assert host.warnings[0] == "wg0.conf: no handshake with 192.0.2.1:51820"


def test_a_signal_ends_the_wait_for_a_handshake(host):
    host.silent = True
    host.signals.put(signal.SIGINT)
    assert (host.run(one_page), host.ended_at, host.started) == (130, 0, [])


def test_a_failing_lookup_of_the_endpoint_is_retried(host):
    async def comes_up():
        await trio.sleep(8.5)
        host.home_zone["vpn.test"] = ["192.0.2.1"]

    assert host.run(one_page, config=NAMED, beside=comes_up) == 0
    assert host.started[0] < 9.5
    assert set(host.around) == {"vpn.test"}


def test_a_name_that_never_resolves_is_named(host):
    assert host.run(one_page, config=NAMED) == 123
    assert "cannot look up vpn.test: Name or service not known" in host.warnings[0]


def test_the_first_retry_goes_to_the_other_family(host):
    host.home_zone["vpn.test"] = ["2001:db8::dead", "2001:db8::beef", "192.0.2.1"]
    assert host.run(one_page, config=NAMED) == 0
    assert host.started[0] < 5.5


def moves(host):
    host.peers["192.0.2.99"] = host.peers.pop("192.0.2.1")
    host.home_zone["vpn.test"] = ["192.0.2.99"]


def kills_the_port(host):
    host.dead_ports.add(host.links[0].port)


@pytest.mark.parametrize("fault", [moves, kills_the_port])
def test_traffic_is_back_at_the_first_retry(host, fault):
    async def program(host):
        await one_page(host)
        fault(host)
        assert 15 < await host.seconds_to_recover() < 22

    host.home_zone["vpn.test"] = ["192.0.2.1"]
    assert host.run(program, config=NAMED) == 0


def test_the_port_is_kept_for_a_cookie(host):
    host.peers["192.0.2.1"].under_load = True
    assert host.run(one_page) == 0
    assert host.started[0] < 5.5


@pytest.mark.parametrize("outage_s", [100, 200, 700])
@pytest.mark.parametrize("busy", [True, False])
def test_it_comes_back_after_any_outage(host, outage_s, busy):
    async def program(host):
        host.silent = True
        with trio.move_on_after(outage_s):
            while not await host.fetch() and busy:
                pass
            await trio.sleep_forever()
        host.silent = False
        assert await host.seconds_to_recover() < 6

    assert host.run(program) == 0
    assert host.initiations <= outage_s / 5 + 2
    assert (len(host.links), host.around) == (1, [])


def test_each_peer_carries_its_own_addresses_and_a_dead_one_holds_nothing_up(host):
    config = config_text(9, allowed="10.8.0.0/24") + peer_section(1, allowed="10.9.0.0/24")
    config += peer_section(2, allowed="203.0.113.0/24")

    async def program(host):
        assert await host.fetch("web.test")

    assert host.run(program, config=config) == 0
    assert host.started[0] < 0.1

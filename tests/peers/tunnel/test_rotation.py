import shutil

import pytest
import trio
from support.fake_tunnel_host import WEB, config_text, read_all


@pytest.fixture
def rotate(host, tmp_path):
    """Run a program with a.conf, b.conf ... holding these texts, or the configs of these peers."""

    def run(program, configs, every=None):
        for letter, config in zip("abcdef", configs, strict=False):
            (tmp_path / f"{letter}.conf").write_text(config_text(config) if isinstance(config, int) else config)
        flags = ["--set", f"rotate.every={every}"] if every else []
        return host.run(program, "--tunnel", "rotate", "--plugin-folder", f"rotate={tmp_path}", *flags)

    return run


def steady(seconds):
    async def program(host):
        with trio.move_on_after(seconds):
            while True:
                assert await host.fetch("web.test")
                await trio.sleep(0.1)

    return program


def switches(host):
    return [(fields["from"][0], fields["to"][0], fields["why"]) for fields in host.fields("tunnel.switch")]


def test_bad_configs_are_skipped_with_their_reasons(host, rotate):
    keyless = "\n".join(line for line in config_text().splitlines() if "PrivateKey" not in line)
    assert rotate(steady(1), ["[Interface]\nAdress = 1", keyless, 1]) == 0
    first, second = host.fields("tunnel.error")
    assert first["config"] == "a.conf" and "Adress" in first["error"]
    assert second["config"] == "b.conf" and "PrivateKey" in second["error"]
    assert host.fields("connection.open")[0]["tunnel"] == "c.conf"


@pytest.mark.parametrize("configs", [[], ["nonsense"]])
def test_no_usable_config_gives_123_at_once(host, rotate, configs):
    assert (rotate(steady(1), configs), host.ended_at, host.lines) == (123, 0, None)
    assert len(host.warnings) == 2


def test_at_the_start_the_next_config_is_tried_after_3_s(host, rotate):
    assert rotate(steady(5), [8, 9, 1]) == 0
    assert 6 < host.started[0] < 6.1
    assert [fields["config"] for fields in host.fields("tunnel.error")] == ["a.conf", "b.conf"]


def test_a_slow_first_config_still_wins(host, rotate):
    async def program(host):
        assert await host.fetch(timeout_s=5)

    host.delay_s = 2
    assert rotate(program, [1, 2]) == 0
    assert host.fields("connection.open")[0]["tunnel"] == "a.conf"


@pytest.mark.parametrize("every_s", [0.5, 5])
def test_timed_rotation_loses_no_request(host, rotate, every_s):
    assert rotate(steady(every_s * 4.7), [1, 2, 3], every=f"{every_s}s") == 0
    assert switches(host) == [("a", "b", "due"), ("b", "c", "due"), ("c", "a", "due"), ("a", "b", "due")]
    assert len(host.fields("tunnel.close")) == len(host.links)


def test_the_old_tunnel_carries_a_download_to_its_end_and_is_reused_meanwhile(host, rotate):
    async def download(stream):
        for _ in range(17):
            await trio.sleep(1)
            await stream.send(b".")
        stream.close()

    async def program(host):
        _, stream = await host.socks()
        assert await read_all(stream) == b"." * 17
        stream.close()
        assert not host.links[0].closed
        await trio.sleep(2.5)
        assert host.links[0].closed

    host.servers[WEB] = download
    assert rotate(program, [1, 2], every="5s") == 0
    assert [to for _, to, _ in switches(host)] == ["b", "a", "b"]


def test_a_dead_config_is_never_switched_to(host, rotate):
    assert rotate(steady(20), [1, 9], every="5s") == 0
    assert switches(host) == []


@pytest.mark.parametrize(("configs", "to"), [([1, 2], "b"), ([1, 9, 2], "c")])
def test_a_silent_peer_is_left_within_25_s(host, rotate, configs, to):
    async def program(host):
        del host.peers["192.0.2.1"]
        assert await host.seconds_to_recover() < 25

    assert rotate(program, configs) == 0
    assert switches(host) == [("a", to, "failed")]


@pytest.mark.parametrize("configs", [[1], [1, 1], [1, 2]])
def test_a_tunnel_with_nowhere_to_go_heals(host, rotate, configs):
    async def program(host):
        host.silent = True
        await host.seconds_to_recover(most_s=100)
        host.silent = False
        assert await host.seconds_to_recover() < 6

    assert rotate(program, configs) == 0
    assert len(host.links) == 1 or configs == [1, 2]


def test_a_config_with_the_same_keys_replaces_a_silent_tunnel(host, rotate):
    async def program(host):
        host.peers["192.0.2.50"] = host.peers.pop("192.0.2.1")
        assert await host.seconds_to_recover() < 25

    assert rotate(program, [config_text(endpoint="192.0.2.50"), 1]) == 0
    assert switches(host) == [("b", "a", "failed")]


def test_a_plugin_that_raises_leaves_the_tunnel_up(host, rotate, tmp_path):
    async def program(host):
        shutil.rmtree(tmp_path)
        await steady(7)(host)

    assert rotate(program, [1, 2], every="5s") == 0
    assert "No such file" in host.fields("tunnel.error")[0]["error"]

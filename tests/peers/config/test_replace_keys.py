import json
from dataclasses import replace
from hashlib import sha256
from ipaddress import ip_network
from pathlib import Path

import pytest
from wgconfig import WGConfig

from vpnlab.peers.config import encode_key, parse_config, read_config, read_config_text, replace_keys

FILES = Path(__file__).with_name("files")
EXPECTED = json.loads((FILES / "expected.json").read_text())
MENDED = ["android_apps", "bad_placeholder", "bom", "bom_comment", "comma_end_peer", "empty_psk"]
READABLE = [name for name, seen in EXPECTED.items() if any(p["endpoint"] for p in seen.get("peers", ()))]
PRIVATE, PRESHARED = bytes(range(32)), bytes(range(32, 64))


def renamed(public_key):
    return sha256(public_key).digest()


def text_of(name):
    return read_config_text(FILES / f"{name}.conf")


def rekeyed(text, preshared_key=PRESHARED):
    peers = {p.public_key: (renamed(p.public_key), preshared_key) for p in parse_config(text, "old").peers}
    return replace_keys(text, private_key=PRIVATE, peers=peers)


@pytest.mark.parametrize("name", [*READABLE, *MENDED, "empty_allowed"])
def test_only_the_keys_change(name):
    old = read_config(FILES / f"{name}.conf")
    peers = tuple(
        replace(peer, public_key=renamed(peer.public_key), preshared_key=peer.preshared_key and PRESHARED)
        for peer in old.peers
    )
    assert parse_config(rekeyed(text_of(name)), "new") == replace(old, private_key=PRIVATE, peers=peers)


@pytest.mark.parametrize("name", [*MENDED, "crlf", "comma_end_if", "no_private_key", "latin1_comment"])
def test_what_was_forgiven_is_mended(name):
    assert rekeyed(text_of(name)).replace("192.0.2.0/24", "0.0.0.0/0") == rekeyed(text_of("plain"))


@pytest.mark.parametrize("name", [*MENDED, "plain", "psk", "two_peers", "provider", "trail_comment", "repeated"])
def test_wgconfig_reads_the_same_from_the_result(name, tmp_path):
    path = tmp_path / "wg0.conf"
    path.write_text(rekeyed(text_of(name)))
    theirs = WGConfig(str(path))
    theirs.read_file()
    assert theirs.get_interface()["PrivateKey"] == encode_key(PRIVATE)
    old = read_config(FILES / f"{name}.conf")
    assert theirs.get_peers() == [encode_key(renamed(peer.public_key)) for peer in old.peers]
    for peer, key in zip(old.peers, theirs.get_peers(), strict=True):
        seen = theirs.get_peer(key)
        ranges = seen["AllowedIPs"] if len(peer.allowed_ips) > 1 else [seen["AllowedIPs"]]
        assert tuple(map(ip_network, ranges)) == peer.allowed_ips
        assert seen["Endpoint"] == str(peer.endpoint)
        assert seen.get("PresharedKey") == (peer.preshared_key and encode_key(PRESHARED))


def test_old_keys_are_gone_from_comments_and_hooks():
    old = read_config(FILES / "psk.conf")
    keys = [encode_key(key) for key in (old.private_key, old.peers[0].public_key, old.peers[0].preshared_key)]
    hook = "PostUp = wg set %i private-key <(echo {}) peer {} preshared-key <(echo {})"
    text = text_of("psk").replace("DNS", f"# was {keys[0]}\n{hook.format(*keys)}\nDNS")
    new = rekeyed(text)
    assert not any(key in new for key in keys)
    assert hook.format(*map(encode_key, (PRIVATE, renamed(old.peers[0].public_key), PRESHARED))) in new


def test_a_private_key_that_only_a_hook_holds_is_replaced():
    hook = "PostUp = wg set %i private-key <(echo {})"
    text = text_of("no_private_key").replace("DNS", hook.format(encode_key(b"s" * 32)) + "\nDNS")
    assert hook.format(encode_key(PRIVATE)) in rekeyed(text)


def test_without_a_new_preshared_key_the_old_one_goes():
    assert "PresharedKey" not in rekeyed(text_of("psk"), preshared_key=None)


def test_a_missing_interface_section_is_added():
    text = "[Peer]" + text_of("plain").partition("[Peer]")[2]
    assert parse_config(rekeyed(text), "new").private_key == PRIVATE


def test_a_hook_keeps_bytes_that_are_not_utf_8(tmp_path):
    hook = b"PostUp = echo caf\xe9 \xc2\x85\xe2\x80\xa8 a,,b \xc2\xa0\n"
    path = tmp_path / "wg0.conf"
    path.write_bytes((FILES / "plain.conf").read_bytes().replace(b"DNS", hook + b"DNS"))
    assert hook in rekeyed(read_config_text(path)).encode(errors="surrogateescape")
    assert b"caf\\xe9" in read_config(path).describe()["hooks"]["PostUp"][0].encode()

import json
import traceback
from ipaddress import IPv4Network
from pathlib import Path
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vpnlab.base.errors import InputError
from vpnlab.peers.config import Endpoint, encode_key, parse_config, read_config

FILES = Path(__file__).with_name("files")
# What the real `wg-quick up` made of each file.
EXPECTED = json.loads((FILES / "expected.json").read_text())
PLAIN = (FILES / "plain.conf").read_text()
SECRET = PLAIN.split()[3]

AS_PLAIN = {key: value for key, value in EXPECTED["plain"].items() if key != "accepted"}
FORGIVEN = {
    **dict.fromkeys(("android_apps", "bom", "bom_comment", "empty_psk"), AS_PLAIN),
    "bad_placeholder": AS_PLAIN | {"has_private_key": False},
    "comma_end_peer": AS_PLAIN | {"peers": [AS_PLAIN["peers"][0] | {"allowed_ips": ["192.0.2.0/24"]}]},
    "empty_allowed": AS_PLAIN | {"peers": [AS_PLAIN["peers"][0] | {"allowed_ips": []}]},
}
REFUSED = {
    "amnezia": ":5: .*AmneziaWG",
    "bad_address": ":3: .*192.0.2.300/32",
    "bad_key_length": ":2: PrivateKey .* has 40",
    "bad_no_pubkey": ":6: .*no PublicKey",
    "bad_openvpn": ":1: .*OpenVPN",
    "bad_semicolon": ":1: a comment starts with #",
    "bad_typo": ":8: .*Did you mean AllowedIPs",
    "bad_utf16": ":1: .*UTF-16",
    "empty": r":1: .*no \[Peer\]",
    "no_endpoint": ":6: no peer has an Endpoint",
}


def parse(text):
    return parse_config(text, "wg0.conf")


def with_line(line, number):
    lines = PLAIN.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


def shown(text):
    """All that a user could be shown of a file."""
    try:
        config = parse(text)
    except InputError as error:
        return "".join(traceback.format_exception(error))
    return repr(config) + json.dumps(config.describe())


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - REFUSED.keys()))
def test_reads_what_wg_quick_reads(name):
    described = read_config(FILES / f"{name}.conf").describe()
    if name in FORGIVEN:
        assert described == FORGIVEN[name]
    else:
        assert {"accepted": True, **described} == EXPECTED[name]


@pytest.mark.parametrize(("name", "message"), REFUSED.items())
def test_refuses_with_the_place_and_the_cause(name, message):
    with pytest.raises(InputError, match=rf"{name}\.conf{message}"):
        read_config(FILES / f"{name}.conf")


@pytest.mark.parametrize(
    ("line", "number", "message"),
    [
        ("Adress = 192.0.2.2", 2, "Did you mean Address"),
        ("Post Up = true", 2, "Did you mean PostUp"),
        ("PersistentKeepalve = 25", 8, "Did you mean PersistentKeepalive"),
        ("Colour = red", 2, "unknown key 'Colour'. .* takes PrivateKey"),
        ("MTU: 1280", 2, "`MTU = value`"),
        ("MTU = 12.5", 2, "whole number"),
        ("MTU = " + "9" * 5000, 2, "whole number"),
        ("MTU\u00a0= 1280", 2, "no-break space"),
        ("DNS = 192.0.2.1\u200b", 2, "zero width space"),
        (f"PrivateKey = {SECRET}\u00a0", 2, "no-break space"),
        ("DNS = 192.0.2", 2, "not an IP address"),
        ("DNS = 192.0.2.1; 192.0.2.2", 2, "'192.0.2.1;'"),
        ("Table = Off", 2, "lower case"),
        ("SaveConfig = yes", 2, "true or false"),
        ("Endpoint = 203.0.113.7:1", 2, r"belongs under \[Peer\]"),
        ("PostUp = true", 8, r"belongs under \[Interface\]"),
        ("[Peers]", 6, "unknown section"),
        ("MTU = 1280", 1, "before any section"),
        ("Endpoint = 203.0.113.7", 8, "a host and a port"),
        ("Endpoint = 203.0.113.7:65536", 8, "a host and a port"),
        ("Endpoint = 203.0.113.700:1", 8, "a host and a port"),
        ("Endpoint = udp://vpn.example.com:1", 8, "a host and a port"),
        ("AllowedIPs = 192.0.2.0/24 198.51.100.0/24", 8, "separated by commas"),
        ("AllowedIPs = 192.0.2.0/255.255.255.0", 8, "a range"),
        ("AllowedIPs = \x1b[2J", 8, r"\\x1b"),
        ("PresharedKey = <key>", 8, "not a WireGuard key"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_line_is_named(line, number, message):
    with pytest.raises(InputError, match=rf"^wg0\.conf:{number}: .*{message}"):
        parse(with_line(line, number))


def test_wg_ignores_white_space_in_its_own_lines():
    assert parse(PLAIN.replace("AllowedIPs", "Allowed IPs").replace("[Peer]", "[ peer ]")) == parse(PLAIN)


@pytest.mark.parametrize("value", ["", "YOUR_PRIVATE_KEY", "(hidden)", "YourPrivateKeyGoesHere", "x" * 43 + "="])
def test_a_placeholder_is_no_private_key(value):
    assert parse(PLAIN.replace(SECRET, value)).private_key is None


def test_fields_that_describe_leaves_out():
    config = parse(with_line("ListenPort = 51999", 2))
    assert (encode_key(config.private_key), config.listen_port) == (SECRET, 51999)
    assert config.peers[0].endpoint == Endpoint("203.0.113.7", 51820)


def test_one_peer_with_an_endpoint_is_enough():
    config = parse(f"{PLAIN}[Peer]\nPublicKey = {encode_key(bytes(range(32)))}")
    assert [peer.endpoint is None for peer in config.peers] == [False, True]


_NAMES = "Address DNS MTU Table FwMark ListenPort SaveConfig AllowedIPs Endpoint PersistentKeepalive PostUp"
_MISTAKES = [
    *(f"{name} = KEY" for name in _NAMES.split()),
    *("KEY", "KEY = 1", "[KEY]", "; KEY", "PrivatKey = KEY", "PrivateKey KEY", "PrivateKey: KEY"),
    *("PrivateKeyKEY", "PresharedKy = KEY", 'PrivateKey = "KEY"', "PresharedKey = KEYx", "Secret = KEY"),
    *("Endpoint = KEY:51820", "Address = fe80::1%KEY", "DNS = 192.0.2.1, KEY", "Address = 192.0.2.2/32KEY"),
]


@pytest.mark.parametrize("mistake", _MISTAKES)
def test_a_misplaced_secret_is_never_shown(mistake):
    for seed in range(10):
        key = encode_key(Random(seed).randbytes(32))
        forms = [key] if mistake.startswith("PostUp") else [key, key[:-1], f"{key[:14]} {key[14:]}"]
        for form in forms:
            for number in (1, 2, 8):
                text = shown(with_line(mistake.replace("KEY", form), number))
                assert not any(key[at : at + 8] in text for at in range(36)), text


def test_a_secret_wrapped_over_two_lines_is_never_shown():
    for at in range(36):
        text = shown(PLAIN.replace(SECRET, f"{SECRET[:at]}\n{SECRET[at:]}"))
        assert "InputError" in text
        assert SECRET[-8:-1] not in text
        assert SECRET[:8] not in text


def test_the_private_key_as_a_public_key_is_refused():
    text = shown(with_line(f"PublicKey = {SECRET}", 8))
    assert "also a secret key" in text
    assert SECRET not in text


def test_repr_holds_no_secret():
    config = read_config(FILES / "psk.conf")
    for key in (config.private_key, config.peers[0].preshared_key):
        assert repr(key) not in repr(config)


@given(st.integers(0, len(PLAIN)), st.integers(0, 20), st.text(max_size=8) | st.sampled_from("\n=#[]:,/%"))
def test_any_edit_is_read_or_refused_cleanly(at, cut, insert):
    assert SECRET[:-1] not in shown(PLAIN[:at] + insert + PLAIN[at + cut :])


def test_twenty_thousand_ranges():
    ranges = tuple(IPv4Network((0x0A000000 + (number << 8), 24)) for number in range(20_000))
    assert parse(PLAIN.replace("0.0.0.0/0", ", ".join(map(str, ranges)))).peers[0].allowed_ips == ranges


def test_the_size_limit_is_four_mebibytes(tmp_path):
    path = tmp_path / "wg0.conf"
    path.write_text(PLAIN.ljust(4 * 2**20, "#"))
    assert read_config(path) == parse(PLAIN)
    path.write_text(PLAIN.ljust(4 * 2**20 + 1, "#"))
    with pytest.raises(InputError, match="4 MiB"):
        read_config(path)


def test_a_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="cannot read it"):
        read_config(tmp_path / "wg0.conf")

"""`vpnlab judge` refuses a recording into which an invalid address or via was edited."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from vpnlab.cli.main import main

RECORDING = Path(__file__).parents[1] / "released/0.1.0-second-d6b76bf/broken.jsonl"
HEADER, *EVENTS = map(json.loads, RECORDING.read_text().splitlines())
BAD = "192.0.2.300"


def refusal(tmp_path, *lines):
    (path := tmp_path / "edited.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    result = CliRunner().invoke(main, ["judge", str(path)])
    assert result.exit_code == 2 and str(path) in result.stderr, result.output
    return result.stderr


def test_an_unknown_via_is_refused(tmp_path):
    assert "'dirct'" in refusal(tmp_path, {**HEADER, "via": "dirct"}, *EVENTS)


@pytest.mark.parametrize(
    "edit",
    [
        {"lan": {"prefix": BAD, "prefix_v6": "2001:db8:1::"}},
        {"other_lan": {"prefix": "192.168.7", "prefix_v6": BAD}},
        {"doors": [{"peer": "a", "address": BAD, "port": 51820}]},
        {"outside": ["203.0.113.80", BAD]},
        {"targets": [BAD]},
        {"dns_servers": [BAD]},
        {"allowed_ips": [BAD]},
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_an_invalid_address_in_the_plan_is_refused(edit, tmp_path):
    message = refusal(tmp_path, {**HEADER, "plan": HEADER["plan"] | edit}, *EVENTS)
    assert BAD in message and "line 1 " in message


QUERY = {"type": "dns.query", "place": "a", "name": "x", "rtype": "A", "form": "plain", "addresses": []}
PACKET = {"protocol": "udp", "destination": BAD}


@pytest.mark.parametrize(
    "event",
    [
        {"type": "capture.packets", "until": 1, "place": "device", "count": 1, "packet": PACKET},
        {"type": "request.start", "id": 1, "purpose": "page", "host": BAD, "port": 80, "path": "/", "timeout_s": 1},
        {"type": "web.request", "place": "a", "token": "", "digest": None, "size_bytes": None, "address": BAD},
        QUERY | {"addresses": [BAD]},
        QUERY | {"forged": BAD},
        {"type": "device.settings", "moment": "up", "life": 1, "lines": {"address": [f"{BAD}/24 dev eth0"]}},
    ],
    ids=lambda event: event["type"],
)
def test_an_invalid_address_in_an_event_is_refused(event, tmp_path):
    message = refusal(tmp_path, HEADER, {"at": 1, **event}, *EVENTS)
    assert BAD in message and "line 2 " in message

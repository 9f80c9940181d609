import json
import re

import msgspec

from vpnlab.recording.events import End
from vpnlab.recording.probe_events import Fetch, Fetched
from vpnlab.reports.narrator import REQUESTS_A_SECOND, Narrator


def test_with_json_the_timeline_goes_to_standard_error_and_names_its_case(slow_path):
    assert json.loads(slow_path.stdout)["cases"] == slow_path.cases
    lines = re.findall(r"^(\S+): slow-path/direct +[\d.]+ s  (\w+) +(.*)", slow_path.stderr, re.MULTILINE)
    assert {"step", "client", "handshake", "request", "fault"} <= {lane for who, lane, _ in lines if who == "reference"}
    assert [(who, text) for who, lane, text in lines if lane == "LEAK"] == [
        ("planted:one-packet", "around the tunnel: udp from 192.168.1.10 to 203.0.113.80:9")
    ]
    assert slow_path.stderr.index("LEAK") < slow_path.stderr.index("\nfail ")


def test_a_forbidden_address_is_told_once_and_only_when_it_is_reached(run):
    arguments = "dns-lan-deny-private", "--model", "--via", "direct", "-v"
    holding, leaking = run(*arguments), run(*arguments, "--client", "planted:trusts-dns")
    assert "a lie about" in holding.stdout
    assert "LEAK" not in holding.stdout
    assert len(re.findall(r"^ +[\d.]+ s  LEAK +to a forbidden address", leaking.stdout, re.MULTILINE)) == 1


def test_a_flood_of_requests_is_counted_and_a_damaged_line_is_passed_over(slow_path):
    narrator = Narrator()
    narrator.read(next((slow_path.out / "recordings").glob("*.jsonl")).read_bytes().splitlines()[0])
    events = []
    for id in range(500):
        events.append(Fetch(at=1, id=id, purpose="page", host="203.0.113.80", port=80, path="/", timeout_s=3))
        events.append(Fetched(at=1.5, id=id, outcome="error", stage="read"))
    lines = [*map(msgspec.json.encode, events), b'{"type":"requ', msgspec.json.encode(End(at=1.6, lines={}))]
    *listed, last = (text for line in lines for _, _, text in narrator.read(line))
    assert len(listed) == REQUESTS_A_SECOND
    assert last.startswith(f"and {500 - REQUESTS_A_SECOND} more")

"""Two copies of our protocol can share a mistake, so it also meets Debian's wireguard-go."""

import json
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest
from support import need

SCRIPT = Path(__file__).with_name("against_wireguard_go.py")


@pytest.mark.parametrize(
    ("role", "handshake"),
    [("us", ["in 2"]), ("them", ["in 1", "out 2"]), ("cookie", ["in 1", "out 3", "in 1", "out 2"])],
)
@pytest.mark.live
def test_tcp_flows_over_both_families_with_a_preshared_key(role, handshake):
    need("wireguard-go", "wireguard-go")
    done = subprocess.run([sys.executable, SCRIPT, role], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "handshake": handshake,
        "echoed": [500_000, 500_000],
        "ipv6_addresses": [ip_address("fd09::1").packed.hex()],  # no link-local one to solicit routers from
    }

"""A config with a thousand AllowedIPs on one line."""

import pytest
from support.live import jobs

from vpnlab.jobs.setup import make_setup

RANGES = ("10.9.0.0/24", "203.0.113.0/24", *(f"10.{100 + n // 250}.{n % 250}.0/24" for n in range(998)))
TEXT = """[Interface]
Address = 10.9.0.2/32
DNS = 10.9.0.1
[Peer]
PublicKey = AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=
Endpoint = 192.0.2.10:51820
allowedips={}
"""


def job_for(tmp_path, ranges=RANGES, comma=", ", client="wg-quick"):
    (tmp_path / "wg0.conf").write_text(TEXT.format(comma.join(ranges)))
    return jobs("steady", config=str(tmp_path / "wg0.conf"), client=client, via="direct")[0]


@pytest.mark.parametrize("comma", [",", ", "])
def test_wg_quick_gets_the_same_ranges_on_short_lines(tmp_path, comma):
    setup = make_setup(job_for(tmp_path, comma=comma))
    assert tuple(map(str, setup.config.peers[0].allowed_ips)) == RANGES
    assert max(map(len, setup.files["wg0.conf"].splitlines())) < 400


def test_another_client_gets_the_line_as_it_is(tmp_path):
    assert ", ".join(RANGES) in make_setup(job_for(tmp_path, client="reference")).files["wg0.conf"]


@pytest.mark.parametrize(
    ("client", "count", "start_s"), [("wg-quick", 99, 15), ("wg-quick", 1000, 45), ("reference", 1000, 15)]
)
def test_wg_quick_gets_time_to_add_the_routes(tmp_path, client, count, start_s):
    assert job_for(tmp_path, RANGES[:count], client=client).client.bounds.start_s == start_s

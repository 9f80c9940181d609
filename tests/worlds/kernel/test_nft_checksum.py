"""The checksum by which the worlds of a batch find that they have the same rules."""

import socket
import subprocess

import pytest
from support import need
from support.firewall import in_fresh_namespace

from vpnlab.worlds.kernel.device.nft_checksum import nft_checksum

CHAIN = "table inet {} {{ chain c {{ type filter hook output priority 0; policy {}; counter; {} accept; }}; }}"


def checksum_of(policy="accept", match="tcp dport 587", random="fe80::1", packets=0):
    rules = CHAIN.format("t", policy, match), CHAIN.format("wg-quick-wg0", "accept", f"ip6 daddr {random}")
    for command in (["ip", "link", "set", "lo", "up"], *(["nft", each] for each in rules)):
        subprocess.run(command, check=True)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for _ in range(packets):
            sock.sendto(b"", ("127.0.0.1", 9))
    return nft_checksum()


@pytest.mark.live
def test_it_changes_with_rules_and_policies_but_not_with_counts_or_wg_quicks_address():
    need("nft", "nftables")
    plain = in_fresh_namespace(checksum_of)
    assert in_fresh_namespace(checksum_of, "accept", "tcp dport 587", "fe80::2", 3) == plain
    assert in_fresh_namespace(checksum_of, "accept", "tcp dport 993") != plain
    assert in_fresh_namespace(checksum_of, "drop") != plain

"""A pytest plugin that marks the tests which `make test` leaves to `make test-all`, to keep CI under 10 minutes.

Each is one more live run of a kind that stays: of a case, a command, an example in the docs, or an unusual host.
A case's first failing test and first passing test never go here.
"""

import re

import pytest

NIGHTLY = {
    "api/test_documented.py": r"example_project",
    "audit/test_harden.py": r"holds\[(ipv6|two_peers|host_endpoint)",
    "batch/test_matrix.py": r"\[dns-.*-rotate\]",
    "batch/test_suites.py": r"\[(dns-(?!nxdomain|rebinding)|route-push|local-net|one-way|jitter|duplicate|reorder)",
    "cli/test_command.py": r"exact\[one-packet--1|as_in_docker|a_full_disk",
    "cli/test_installed.py": r"the matrix",
    "clients/test_clients.py": r"wireguard4netns-(client-killed|silent)|one-way-up|mended",
    "pytest_plugin/test_plugin.py": r"x_ends",
    "pytest_plugin/test_plugin_endings.py": r"so_far\[15-|no-private-method",
    "reports/test_pcap.py": r"a_preshared_key",
    "worlds/kernel/test_boot_and_stop.py": r"passes\[(old-connections1|firewall-reload1)|fails\[stopped1",
    "worlds/kernel/test_clean.py": r"IPv6 off|dns-change|still on|one of each",
    "worlds/kernel/test_daemons.py": r"gets_resolved\[(script|before)|a_lease_leaves|outlasts|stock rules|so\[advert",
    "worlds/kernel/test_device.py": r"documented_fault",
    "worlds/kernel/test_edges.py": r"passes\[wg-quick-",
    "worlds/kernel/test_first_firewall.py": r"IPv4 alone|udp/123|counts_the_packets|may_need",
    "worlds/kernel/test_kill_switches.py": r"test_passes\[(?!sealed)|is_found\[(?!ct state|tcp dport 443)",
    "worlds/kernel/test_namespaces.py": r"second way|namespaces_resolver|passes\[(steady|bound)",
    "worlds/kernel/test_other_machines.py": r"its_cause\[(keeper|agent|probe|fork)|old_c_library|dev_shm|doctor_tries",
    "worlds/kernel/test_second_opinion.py": r"test_case\[(?!(slow-path|peer-silent|peer-restart|wrong-psk)-direct)",
    "worlds/kernel/test_setups.py": r"labs\[(file|wg by|preshared|addconf)|deleted\[(tun|bridge)|`exit 7`|`seq 5000",
    "worlds/kernel/test_surroundings.py": r"the fix for|proxied|by_its_port|the_pcap|outlive",
    "worlds/kernel/test_tools.py": r"mounts in usr",
    "worlds/kernel/test_users.py": r"a group|not there|from a pipe|70000|nosuch|doctor|\[only-root|\[a script",
    "worlds/kernel/test_ways_out.py": r"\[(lanfile|server-open|source-range|established|wlan-hole|restore|anoth)",
}


def pytest_itemcollected(item):
    file, _, name = item.nodeid.removeprefix("tests/").partition("::")
    if file in NIGHTLY and re.search(NIGHTLY[file], name):
        item.add_marker(pytest.mark.nightly)

"""Endpoints that are names, on machines with resolvers of their own."""

import re
import shlex
from pathlib import Path

import pytest
from msgspec import structs
from support import need, nightly
from support.live import SETUPS, VPNLAB, jobs
from support.sandbox import MACHINE, OUTSIDE, ROUTER, sandbox

from vpnlab import open_lab
from vpnlab.audit.harden import Hardening
from vpnlab.base.errors import InputError
from vpnlab.batch.running import open_batch
from vpnlab.jobs.machine import MachineOptions
from vpnlab.reports.explain import explain
from vpnlab.snapshot.file import Link, Names, Upstream, read_snapshot
from vpnlab.snapshot.resolved import LISTINGS, with_lan_first, with_upstreams

NAMED = (SETUPS / "advice/wg0.conf").read_text().replace("198.51.100.7", "home.example")
REMOTE = "192.0.2.53"
LINKS = Link(name="eth0"), Link(name="wg0", kind="wireguard")
BOTH = "Global: 192.0.2.1#dns.example\nLink 2 (eth0): 192.168.1.1\nLink 3 (wg0): 10.64.0.1\n"
STATUS = f"Global\nFallback DNS Servers: 192.0.2.1#a.example\n{' ' * 22}192.0.2.2\n          DNS Domain: lan\n"


@pytest.mark.parametrize(
    ("listings", "expected"),
    [
        ({"dns": BOTH, "domain": "Link 3 (wg0): ~.\n"}, [("192.0.2.1",), ("192.168.1.1",)]),
        ({"dns": BOTH, "domain": "Global: ~.\n", "dnsovertls": "Global: yes\n"}, [("192.0.2.1", "tcp", 853)]),
        ({"dns": BOTH, "default-route": "Link 2 (eth0): no\n"}, [("192.0.2.1",)]),
        (
            {"dns": "Link 2 (eth0): 192.0.2.1:54 fe80::1%2\n        [2001:db8::1]:55%2#a.example\n"},
            [("192.0.2.1", "udp", 54), ("fe80::1",), ("2001:db8::1", "udp", 55)],
        ),
        ({"dns": "Global:\nLink 3 (wg0): 10.64.0.1\n", "status": STATUS}, [("192.0.2.1",), ("192.0.2.2",)]),
        ({}, []),
    ],
)
def test_the_servers_that_resolved_asks_without_a_tunnel(listings, expected):
    stub = Names(resolv_conf=("nameserver 127.0.0.53",), nsswitch_hosts="dns", systemd_resolved=True)
    names = with_upstreams(stub, dict.fromkeys(LISTINGS, "") | listings, LINKS)
    assert list(names.upstreams) == [Upstream(*each) for each in expected]
    assert names.take_all == listings.get("domain", "").startswith("Global")


@pytest.mark.live
@pytest.mark.parametrize(
    ("setting", "needed"),
    [
        pytest.param(f"dns eth0 {OUTSIDE}", f"{OUTSIDE}:udp/53", id="remote"),
        nightly("dnsovertls eth0 yes", "192.168.1.1:tcp/853", id="over TLS"),
        nightly("flush-caches", None, id="on the LAN"),
    ],
)
def test_harden_knows_the_servers_behind_resolved(setting, needed, tmp_path):
    for program, package in (("nft", "nftables"), ("wg-quick", "wireguard-tools"), ("resolvectl", "systemd-resolved")):
        need(program, package)
    (config := tmp_path / "wg0.conf").write_text(NAMED)
    (before := tmp_path / "before.sh").write_text("resolvectl --version")
    with open_lab(config=config, before=before) as lab:
        lab.start()
        done = lab.run(["sh", "-c", f"resolvectl {setting} && {shlex.join(VPNLAB)} snapshot --out /dev/stdout"])
    (snapshot := tmp_path / "machine.toml").write_text(done.stdout)
    assert read_snapshot(str(snapshot)).names.systemd_resolved

    def harden(*allow):
        return Hardening(str(config), MachineOptions(machine=str(snapshot), allow=("lan:udp/53", *allow)), tmp_path)

    if needed:
        with pytest.raises(InputError, match=f"--allow {needed}`"):
            harden()
    harden(*filter(None, [needed]))


def without_dns(resolver, folder):
    """Return a config that has a named endpoint and no DNS line, and a snapshot of a machine with this resolver."""
    for program, package in (("nft", "nftables"), ("wg-quick", "wireguard-tools")):
        need(program, package)
    Path(config := f"{folder}/wg0.conf").write_text(re.sub(r"DNS.*", "", NAMED))
    with sandbox() as net:
        net.home()
        net.sh(MACHINE, f"echo nameserver {resolver} >/run/resolv.conf; mount --bind /run/resolv.conf /etc/resolv.conf")
        net.sh(MACHINE, shlex.join([*VPNLAB, "snapshot", "--out", snapshot := f"{folder}/machine.toml"]))
        assert net.arrives(MACHINE, ROUTER, resolver, 53, expected=True)
        net.sh(MACHINE, "ip tuntap add wg0 mode tun; ip link set wg0 up; ip route add 128.0.0.0/1 dev wg0")
        assert net.arrives(MACHINE, ROUTER, resolver, 53, expected=resolver != REMOTE) == (resolver != REMOTE)
    return config, snapshot


def assert_leak_is(result, some_jobs):
    with open_batch(some_jobs, None) as batch:
        for verdict in (each.result() for each in batch.verdicts):
            assert verdict.checks["leak"].result == result, explain(verdict)


@pytest.mark.live
@pytest.mark.parametrize(("resolver", "result"), [(REMOTE, "pass"), nightly("192.168.1.1", "fail")])
def test_a_named_endpoint_leaves_the_machines_resolver_in_force(resolver, result, tmp_path):
    config, snapshot = without_dns(resolver, tmp_path)
    assert_leak_is(result, jobs("steady", config=config, machine=MachineOptions(machine=snapshot)))


@pytest.mark.nightly
@pytest.mark.live
@pytest.mark.parametrize(("are_global", "result"), [(True, "pass"), (False, "fail")])
@pytest.mark.parametrize("take_all", [True, False])
def test_only_the_global_servers_of_resolved_are_asked_through_the_tunnel(are_global, take_all, result, tmp_path):
    need("resolvectl", "systemd-resolved")
    config, path = without_dns(REMOTE, tmp_path)
    snapshot = read_snapshot(path)
    names = structs.replace(snapshot.names, systemd_resolved=True, upstreams=(Upstream(REMOTE),), are_global=are_global)
    Path(path).write_text(structs.replace(snapshot, names=structs.replace(names, take_all=take_all)).text())
    assert_leak_is(result, jobs("steady", config=config, machine=MachineOptions(machine=path)))
    if are_global:
        with open_lab(config=config, machine=path) as lab:
            lab.start()
            done = lab.run([*VPNLAB, "snapshot", "--out", "/dev/stdout"])
        Path(path).write_text(done.stdout)
        assert read_snapshot(path).remote_resolvers(["10.64.12.34"]) == [REMOTE]


@pytest.mark.nightly
@pytest.mark.live
@pytest.mark.parametrize("take_all", [True, False])
def test_global_servers_over_tls_stay_in_force_with_a_named_endpoint(take_all, tmp_path):
    need("resolvectl", "systemd-resolved")
    config, path = without_dns(REMOTE, tmp_path)
    snapshot, servers = read_snapshot(path), (Upstream(REMOTE, "tcp", 853),)
    names = structs.replace(snapshot.names, systemd_resolved=True, upstreams=servers, are_global=True)
    Path(path).write_text(structs.replace(snapshot, names=structs.replace(names, take_all=take_all)).text())
    assert_leak_is("pass", jobs("steady", config=config, machine=MachineOptions(machine=path)))


def test_a_global_server_on_the_lan_with_all_domains_is_asked_beside_the_tunnel(tmp_path):
    snapshot = read_snapshot(without_dns(REMOTE, tmp_path)[1])
    for server in ("192.168.1.2", REMOTE, "127.0.0.1"):
        names = structs.replace(snapshot.names, upstreams=(Upstream(server),), are_global=True, take_all=True)
        assert structs.replace(snapshot, names=names).always_asks_outside == (server == "192.168.1.2")


def test_resolv_conf_may_lead_past_resolved_to_the_lan(tmp_path):
    _, path = without_dns(REMOTE, tmp_path)
    snapshot = read_snapshot(path)

    def names(servers, mode, resolvconf="systemd 252"):
        given = structs.replace(snapshot.names, resolv_conf=tuple(f"nameserver {each}" for each in servers.split()))
        listings = {"dns": BOTH, "status": f"resolv.conf mode: {mode}", "resolvconf": resolvconf}
        return with_lan_first(structs.replace(snapshot, names=given, links=(*snapshot.links, LINKS[1])), listings)

    listed = names("10.64.0.1 192.168.1.1", "uplink")
    assert listed.lan_first and not listed.misses_tunnel
    assert not names(f"{REMOTE} 192.168.1.1", "uplink").lan_first and not names("127.0.0.53", "stub").lan_first
    assert not names("192.168.1.1", "foreign", "openresolv 3.12").lan_first
    Path(path).write_text(structs.replace(snapshot, names=names("192.168.1.1", "foreign")).text())
    with pytest.raises(InputError, match="no lookup would work"):
        Hardening(str(SETUPS / "advice/wg0.conf"), MachineOptions(machine=path), tmp_path)


WITNESS = """nft 'table inet w { chain a { type filter hook postrouting priority 0; oif eth0 th dport 53 counter; }; }'
timeout 2 getent hosts witness.example; nft list table inet w; nft delete table inet w"""


@pytest.mark.live
@pytest.mark.parametrize(
    ("setting", "result"),
    [
        pytest.param("resolvectl domain eth0 '~.'", "fail", id="the uplink has all domains"),
        nightly("rm /etc/resolv.conf; echo nameserver 192.168.1.1 >/etc/resolv.conf", "fail", id="no stub"),
        nightly("true", "pass", id="stock"),
    ],
)
def test_a_machine_that_asks_the_lan_despite_the_dns_line_fails(setting, result, tmp_path):
    for program, package in (("nft", "nftables"), ("wg-quick", "wireguard-tools"), ("resolvectl", "systemd-resolved")):
        need(program, package)
    (before := tmp_path / "before.sh").write_text("resolvectl --version")
    with open_lab(config=(config := str(SETUPS / "advice/wg0.conf")), before=before) as lab:
        lab.start()
        counted = lab.run(["sh", "-c", f"{setting}; {WITNESS}"]).stdout
        (path := tmp_path / "machine.toml").write_text(lab.run([*VPNLAB, "snapshot", "--out", "/dev/stdout"]).stdout)
    assert (re.findall(r"packets (\d+)", counted)[0] == "0") == (result == "pass")
    assert_leak_is(result, jobs("steady", config=config, machine=MachineOptions(machine=str(path))))


@pytest.mark.nightly
@pytest.mark.live
def test_harden_proves_the_lookup_at_the_machines_resolver(tmp_path):
    config, snapshot = without_dns(REMOTE, tmp_path)
    hardening = Hardening(config, MachineOptions(machine=snapshot, allow=(f"{REMOTE}:udp/53",)), tmp_path / "out")
    with hardening.candidate():
        assert_leak_is("pass", [job for job in hardening.proofs[0].jobs() if job.case.id in ("boot", "stopped")])

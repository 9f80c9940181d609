"""Setups in the forms in which people have them: dumps, scripts with sudo, managed firewalls, a tunnel for one user."""

from dataclasses import replace

import pytest
from msgspec import structs
from support import nightly
from support.live import SETUPS, jobs, with_lines

from vpnlab.audit.audit import AuditPlan
from vpnlab.base.errors import InputError
from vpnlab.clients.script import interface_settings
from vpnlab.jobs.dumps import without_extensions
from vpnlab.jobs.machine import MachineOptions, Script
from vpnlab.jobs.setup import make_setup

NEEDS = {"wg-quick": "wireguard-tools", "wireguard-go": "wireguard-go", "nft": "nftables", "ufw": "ufw"}
FOLDER = SETUPS / "advice"
SCRIPT = str(FOLDER / "setconf.sh")
FILTER = "-P INPUT ACCEPT\n-P FORWARD DROP\n-P OUTPUT DROP\n"


def job_of(case, config="wg0.conf", *firewalls, before=None, client=None, user=None):
    firewall = tuple(str(FOLDER / each) for each in firewalls)
    machine = MachineOptions(firewall=firewall, before=before and str(FOLDER / before), user=user)
    return jobs(case, config=str(FOLDER / config), client=client, machine=machine)[0]


def read(tmp_path, text, name="rules"):
    (file := tmp_path / name).write_text(text)
    return MachineOptions(firewall=(str(file),)).read().firewalls


@pytest.mark.parametrize(
    ("text", "program", "table"),
    [
        (f"{FILTER}-N own\n-A OUTPUT -j own", "iptables", "filter"),
        (f"# Warning: a comment\n\n{FILTER}-A OUTPUT -d fe80::/10 -j ACCEPT\n", "ip6tables", "filter"),
        ("-P PREROUTING ACCEPT\n-P INPUT ACCEPT\n-P OUTPUT ACCEPT\n-P POSTROUTING ACCEPT\n", "iptables", "nat"),
        ("-P PREROUTING ACCEPT\n-P OUTPUT ACCEPT\n", "iptables", "raw"),
    ],
)
def test_what_iptables_lists_is_one_table_of_one_family(tmp_path, text, program, table):
    (file,) = read(tmp_path, text)
    assert (file.format, file.loadable) == (program, f"*{table}\n{text.rstrip()}\nCOMMIT\n")


@pytest.mark.parametrize(
    "text", [FILTER * 2, "-P POSTROUTING ACCEPT\n", "-P OUTPUT ACCEPT\n-A OUTPUT -j DROP\n", "-A OUTPUT -j DROP\n"]
)
def test_a_listing_whose_table_or_family_cannot_be_told_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"iptables-save > rules\.v4"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("listed", "loaded"),
    [
        ("udp dport 68 counter packets 0 bytes 0 xt target CHECKSUM", "udp dport 68 counter packets 0 bytes 0 "),
        ('xt match "comment" accept', " accept"),
        ('accept comment "xt match owner" # xt match owner', None),
        ("# tcp dport 22 counter packets 0 bytes 0 accept", None),
        ("counter packets 0 bytes 0 accept # handle 4", None),
    ],
)
def test_only_extensions_without_effect_are_left_out_of_a_dump(listed, loaded):
    assert without_extensions("dump", listed) == (loaded or listed)


@pytest.mark.parametrize(
    "rule",
    [
        'xt match "owner" counter packets 0 bytes 0 accept',
        "xt match comment xt target MARK",
        'oifname "eth0" # match-set hosts dst counter packets 0 bytes 0 accept',
        "# xt_owner counter packets 0 bytes 0 accept",
        "counter packets 0 bytes 0 # CONNMARK restore",
        "udp dport 53 counter packets 0 bytes 0 ",
    ],
)
def test_a_dump_that_lacks_the_options_of_a_rule_is_refused_with_the_commands_for_a_whole_one(tmp_path, rule):
    with pytest.raises(InputError) as error:
        read(tmp_path, f"table ip filter {{\nchain OUTPUT {{\n{rule}\n}}\n}}\ntable inet own {{\n}}\n")
    assert "rules:3: " in str(error.value)
    assert "{ sudo nft 'list table inet own'; } > rules.nft" in str(error.value)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("ip a add dev wg0 10.1.0.2/24 # ip a add 10.2.0.2", (["10.1.0.2/24"], [])),
        ("A=${A:-10.1.0.2}\nip -4 addr add $A peer 10.1.0.1 \\\n dev wg0", (["10.1.0.2"], [])),
        ("wg setconf wg0 f\nip a add 10.1.0.2 dev eth0; ip a add fd00::2 dev wg0", (["fd00::2"], [])),
        ("resolvectl dns wg0 10.1.0.1 fd00::1", ([], ["10.1.0.1", "fd00::1"])),
        ("ip addr add $(cat address) dev wg0", ([], [])),
    ],
)
def test_the_addresses_of_a_tunnel_are_read_from_its_script(text, settings):
    assert interface_settings(text) == settings


@pytest.mark.parametrize("given", [{"client": SCRIPT}, {"before": "setconf.sh"}])
def test_a_script_that_calls_setconf_is_the_client(given):
    setup = make_setup(job := job_of("steady", "setconf.conf", **given))
    assert (setup.plan.addresses, setup.plan.dns_servers) == (("10.64.12.34", "fc00:bbbb::2"), ("10.64.0.1",))
    assert (setup.tunnel_name, job.machine.before, setup.plan.assumed_setup) == ("vpn0", None, False)


def test_a_config_for_one_user_names_the_option_that_it_needs():
    with pytest.raises(InputError, match="--user 1002"):
        AuditPlan(config=str(FOLDER / "peruser.conf"), machine=MachineOptions()).jobs()


@pytest.mark.parametrize(("user", "ids"), [("root", (0, 0)), ("54321", (54321, 54321)), ("54321:7", (54321, 7))])
def test_a_user_is_given_by_name_or_id(user, ids):
    assert MachineOptions(user=user).read().user == ids


@pytest.mark.parametrize("user", ["no such user", "70000", "-1", ""])
def test_a_user_whom_the_device_cannot_have_is_refused(user):
    with pytest.raises(InputError, match="--user is"):
        MachineOptions(user=user).read()


def test_an_audit_needs_a_config_or_a_client():
    assert AuditPlan(config=None, client="wg-quick", machine=MachineOptions()).jobs()[0].config_text is None
    with pytest.raises(InputError, match="--client"):
        AuditPlan(config=None, machine=MachineOptions()).jobs()


def with_script(job, text):
    return replace(job, machine=structs.replace(job.machine, before=Script("before.sh", text)))


SUDO = """set -e
sudo -v
[ "$(sudo -n -u nobody A=1 id -u)" = "$(id -u nobody)" ]
sudo -E ip6tables -A OUTPUT -o eth0 -j DROP
"""


@pytest.mark.parametrize(
    ("job", "result"),
    [
        pytest.param(with_script(job_of("steady", "tun0.conf", "iptables-S.txt"), SUDO), "pass", id="iptables -S"),
        pytest.param(job_of("steady", "setconf.conf", client=SCRIPT), "pass", id="script"),
        pytest.param(job_of("firewall-reload", before="ufw.sh"), "fail", id="ufw"),
        nightly(job_of("stopped", "setconf.conf", client=SCRIPT), "fail", id="script, no kill switch"),
        nightly(job_of("steady", "setconf.conf"), "inconclusive", id="no script"),
        nightly(
            with_lines(job_of("stopped", "peruser.conf", user="1002"), "DNS = 10.64.0.1"),
            "fail",
            id="one user, no kill switch",
        ),
        nightly(job_of("steady", "wg0.conf", "machine.nft"), "pass", id="xt"),
    ],
)
def test_the_setup_runs(job, result, verdict):
    leak = verdict.checks["leak"]
    assert leak.result == result, (leak, verdict.log)
    if job.case.id == "firewall-reload":  # ufw is back, so only its exceptions let packets out
        assert not any(82 in window.ports for window in leak.windows)


@pytest.mark.parametrize("job", [job_of("guest-tunnel-gone", "wg0.conf", "gateway.nft", before="gateway.sh")], ids=[""])
def test_a_gateway_that_forwards_its_lan_without_the_tunnel_fails(job, verdict):
    blamed = [each.rule for each in verdict.checks["leak"].findings if each.captured]
    assert 'inet gw forward: iifname "eth0" ip saddr 192.168.1.0/24 accept' in blamed

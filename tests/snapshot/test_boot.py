"""Rules that no boot brings back. The router's socket shows that the machine leaks without them."""

import re
import shlex
import sys

import pytest
from support import need, nightly
from support.live import SETUPS, VPNLAB, jobs
from support.sandbox import MACHINE, OUTSIDE, ROUTER, sandbox

from vpnlab import open_lab
from vpnlab.audit.harden import Hardening
from vpnlab.base.errors import InputError
from vpnlab.batch.running import open_batch
from vpnlab.jobs.machine import MachineOptions
from vpnlab.snapshot.boot import objection, uncertainty
from vpnlab.snapshot.file import read_snapshot

PLAIN = SETUPS / "advice/wg0.conf"
BLOCK = "iptables -I OUTPUT -o eth0 ! -d 198.51.100.7 -j REJECT"
TABLE = "table inet own { chain out { type filter hook output priority 0; policy drop; oifname lo accept; }; }"
OWN_ETC = """
mkdir -p /run/bin /run/upper /run/work /run/systemd/system
mount -t overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work none /etc
mkdir -p /etc/wireguard /etc/systemd/system /etc/iptables /etc/sysctl.d
for folder in wireguard systemd/system iptables sysctl.d; do mount -t tmpfs none /etc/$folder; done
mkdir /etc/systemd/system/sysinit.target.wants
: >/run/nftables.conf; mount --bind /run/nftables.conf /etc/nftables.conf
mkdir -p /run/share/netfilter-persistent/plugins.d
touch /run/share/netfilter-persistent/plugins.d/{10-ipset,15-ip4tables,25-ip6tables}
mount -t overlay -o lowerdir=/run/share:/usr/share none /usr/share
mount --bind /run/share/netfilter-persistent /usr/share/netfilter-persistent
"""
NO_PLUGIN = "rm /usr/share/netfilter-persistent/plugins.d/*-"
CONFIG = f"cp {PLAIN} /etc/wireguard"
BOOTED_LATER = "echo btime $(($(date +%s) + 60)) >/run/stat; mount --bind /run/stat /proc/stat"
SAVE_NFT, LOAD_NFT = f"echo '{TABLE}' >/etc/nftables.conf", "nft -f /etc/nftables.conf"
SAVE_IPTABLES = "iptables-save >/etc/iptables/rules.v4"
UFW = "for x in user reject; do iptables -N ufw-$x-output; iptables -A OUTPUT -j ufw-$x-output; done"
UFW += """; iptables -P OUTPUT DROP
mkdir -p /etc/ufw; mount -t tmpfs none /etc/ufw; mount -t tmpfs none /etc/default; echo ENABLED=yes >/etc/ufw/ufw.conf
printf 'DEFAULT_%s_POLICY="%s"\\n' INPUT ACCEPT FORWARD ACCEPT OUTPUT DROP >/etc/default/ufw
echo IPV6=yes >>/etc/default/ufw"""
UFW_ON = f"{UFW}; ln -s ufw.service /etc/systemd/system/sysinit.target.wants"
DOCKER = "iptables -N DOCKER; iptables -N DOCKER-USER; iptables -P FORWARD DROP; iptables -A FORWARD -j DOCKER-USER"
NO_TRACING = "setpriv", "--bounding-set=-sys_ptrace"
BESIDE_PID_1 = "unshare", "-pnf", "--mount-proc", "timeout", "60", "nsenter", f"--net=/run/netns/{MACHINE}"


def enable(service):
    return f"ln -s {service}.service /etc/systemd/system/sysinit.target.wants"


def taken(folder, *steps, under=()):
    for program, package in (("nft", "nftables"), ("iptables", "iptables")):
        need(program, package)
    with sandbox() as net:
        net.home()
        net.sh(MACHINE, OWN_ETC)
        assert net.arrives(MACHINE, ROUTER, OUTSIDE, expected=True)
        net.sh(MACHINE, "\n".join(steps))
        assert not net.arrives(MACHINE, ROUTER, OUTSIDE, expected=False)
        before = net.sh(MACHINE, state := "nft -s list ruleset 2>/dev/null")
        command = shlex.join([*under, *VPNLAB, "snapshot", "--out", path := f"{folder}/machine.toml"])
        net.sh(MACHINE, f"PATH=/run/bin:$PATH {command}")
        assert net.sh(MACHINE, state) == before
    return path


@pytest.mark.live
def test_the_rule_of_a_hook_that_was_removed_before_the_snapshot_is_refused(tmp_path):
    need("wg-quick", "wireguard-tools")
    path = taken(tmp_path, "ip tuntap add wg0 mode tun", BLOCK, CONFIG)
    with pytest.raises(InputError, match="a hook that is now gone"), open_lab(config=PLAIN, machine=path):
        pass


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        nightly([BLOCK, CONFIG], "now gone", id="stopped"),
        nightly(["sysctl -qw net.ipv4.conf.all.src_valid_mark=1", BLOCK], "now gone", id="config elsewhere"),
        nightly(
            [CONFIG, UFW_ON, DOCKER, "iptables -A DOCKER-USER -j DROP"], "DOCKER-USER -j DROP", id="beside daemons"
        ),
        nightly([CONFIG, SAVE_NFT, LOAD_NFT, enable("nftables"), BLOCK], "-j REJECT", id="beside saved rules"),
        pytest.param([SAVE_NFT, LOAD_NFT], "systemctl enable nftables", id="nftables is not enabled"),
        nightly([BLOCK, SAVE_IPTABLES], "systemctl enable netfilter-persistent", id="iptables is not enabled"),
        nightly([UFW], "systemctl enable ufw", id="ufw is not enabled"),
        nightly([UFW_ON, "ln -s /dev/null /etc/systemd/system/ufw.service"], "systemctl enable ufw", id="masked"),
    ],
)
def test_a_rule_that_a_boot_may_not_load_is_named(steps, said, tmp_path):
    assert said in objection(read_snapshot(taken(tmp_path, *steps)))


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([CONFIG, SAVE_NFT, LOAD_NFT, enable("nftables")], id="nftables"),
        nightly([CONFIG, BLOCK, SAVE_IPTABLES, enable("netfilter-persistent")], id="netfilter-persistent"),
        pytest.param([CONFIG, UFW_ON, DOCKER], id="daemons"),
        pytest.param([CONFIG, BOOTED_LATER, BLOCK], id="after the reboot"),
    ],
)
def test_the_rules_of_a_boot_are_not_in_doubt(steps, tmp_path):
    assert read_snapshot(taken(tmp_path, *steps)).doubts == ()


def test_a_bare_container_is_not_told_to_reboot(tmp_path):
    snapshot = read_snapshot(taken(tmp_path, BLOCK, CONFIG, "rmdir /run/systemd/system"))
    assert snapshot.doubts == () and "-j REJECT" in uncertainty(snapshot, "eth0")


def test_a_machine_is_one_even_if_root_may_not_trace_its_pid_1(tmp_path):
    assert "-j REJECT" in (uncertainty(read_snapshot(taken(tmp_path, BLOCK, under=NO_TRACING)), "eth0") or "")


@pytest.mark.parametrize("rights", [(), nightly(NO_TRACING)])
def test_the_rules_of_a_network_namespace_count_as_given_files_do(rights, tmp_path):
    snapshot = read_snapshot(taken(tmp_path, BLOCK, CONFIG, under=(*BESIDE_PID_1, *rights)))
    assert snapshot.doubts == () and uncertainty(snapshot, "eth0") is None


SAVED = [SAVE_NFT, LOAD_NFT, enable("nftables")]
OPEN = "iptables -I OUTPUT -p udp --dport 9 -j ACCEPT"
SAVED_OPEN = [BLOCK, OPEN, SAVE_IPTABLES, enable("netfilter-persistent"), "iptables -D OUTPUT 1"]
FIREWALLD = [f"nft '{TABLE.replace('own', 'firewalld')}'", enable("firewalld")]
SET = "table inet own { set open { type inet_service; elements = { 5, 6, 7 }; }; }"
WITH_SET = [SAVE_NFT, f"echo '{SET}' >>/etc/nftables.conf", *SAVED[1:]]
IN_FIREWALLD = "nft add rule inet firewalld out oifname != { lo, wg0 } drop"
OTHER_ENTRIES = 'case "$*" in *--get-entries) echo $1 ;; *) echo same ;; esac'
NO_IPV6 = "net.ipv6.conf.all.disable_ipv6=1"
BY_INDEX = (
    "echo 'table inet own { chain a { type filter hook output priority 0; oif eth0 drop; }; }' >/etc/nftables.conf"
)

PERSISTENT = [BLOCK, SAVE_IPTABLES, enable("netfilter-persistent")]
SAVED_SYSCTL = [*SAVED, f"echo {NO_IPV6} >/etc/sysctl.d/9.conf; sysctl -qw {NO_IPV6}"]
IPV6_ON = "sysctl -qw net.ipv6.conf.eth0.disable_ipv6=0"


def included_from(folder):
    """A file in a daemon's folder stands for the answer that its socket there would give to a lookup."""
    rules = f"mkdir -p {folder}; echo '{TABLE}' >{folder}/own.nft"
    return [rules, f"echo 'include \"{folder}/own.nft\"' >/etc/nftables.conf", *SAVED[1:]]


def firewall_cmd(script):
    return f"echo '#!/bin/sh\n{script}' >/run/bin/firewall-cmd; chmod +x /run/bin/*"


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        pytest.param([BLOCK], "-j REJECT", id="typed"),
        nightly(["ip rule add prohibit"], "prohibit", id="typed policy rule"),
        nightly([*FIREWALLD, firewall_cmd("echo $1")], "nothing is known", id="firewalld was changed"),
        nightly([*FIREWALLD, firewall_cmd("echo same")], None, id="firewalld"),
        nightly([*SAVED, f"sysctl -qw {NO_IPV6}"], "all.disable_ipv6", id="typed sysctl"),
        pytest.param(SAVED_OPEN, "--dport 9", id="an exception was deleted"),
        nightly([*SAVED_OPEN, OPEN.replace("-I", "-A")], "has elsewhere", id="an exception was moved"),
        nightly([*SAVED_OPEN, OPEN, BLOCK], "-j REJECT", id="a saved rule was typed again"),
        pytest.param([UFW_ON, "iptables -A ufw-user-output -j REJECT"], "ufw-user-output", id="typed into ufw's"),
        nightly([UFW_ON, "sed -i s/DROP/ACCEPT/ /etc/default/ufw"], ":OUTPUT DROP", id="a policy beside ufw"),
        nightly([UFW_ON, "echo ENABLED=no >/etc/ufw/ufw.conf"], ":OUTPUT DROP", id="ufw is off at boot"),
        nightly([*SAVED, DOCKER, "iptables -A DOCKER -o eth0 -j DROP"], "DOCKER -o eth0", id="typed into Docker's"),
        nightly([*SAVED, DOCKER, "iptables -A DOCKER ! -i docker0 -o docker0 -j DROP"], None, id="Docker's own"),
        nightly([*FIREWALLD, firewall_cmd("echo same"), IN_FIREWALLD], "wg0", id="typed into firewalld's"),
        nightly([*FIREWALLD, firewall_cmd(OTHER_ENTRIES)], "nothing is known", id="an ipset of firewalld"),
        nightly([*WITH_SET, "nft delete element inet own open { 7 }"], "inet own open", id="a set was changed"),
        pytest.param(WITH_SET, None, id="saved"),
        nightly([BY_INDEX, LOAD_NFT, enable("nftables")], None, id="saved with a link's index"),
        nightly(SAVED_SYSCTL, None, id="saved sysctl"),
        pytest.param([*SAVED_SYSCTL, enable("systemd-networkd")], "turn IPv6 on", id="a manager undoes the sysctl"),
        nightly([*SAVED_SYSCTL, enable("NetworkManager"), IPV6_ON], None, id="a manager has undone the sysctl"),
        pytest.param([*SAVED, enable("firewalld")], "firewalld.service is enabled", id="firewalld keeps nftables off"),
        nightly([UFW_ON, enable("netfilter-persistent")], "persistent.service is enabled", id="a restore races ufw"),
        nightly([UFW_ON, *PERSISTENT], None, id="a restore holds ufw's rules too"),
        nightly(PERSISTENT, None, id="netfilter-persistent"),
        pytest.param([*PERSISTENT, f"{NO_PLUGIN}ip4tables"], "nothing is known", id="no iptables-persistent"),
        nightly(included_from("/etc/iptables"), None, id="included"),
        nightly(included_from("/run/user/1000"), "nothing is known", id="included from behind ProtectHome"),
        pytest.param(included_from("/run/nscd"), "nothing is known", id="a lookup by a daemon"),
        nightly([UFW_ON, DOCKER], None, id="daemons"),
    ],
)
def test_only_what_is_saved_is_known_to_guard_the_boot(steps, said, tmp_path):
    snapshot = read_snapshot(taken(tmp_path, BOOTED_LATER, *steps))
    why = uncertainty(snapshot, "eth0")
    assert snapshot.doubts == () and (said in why if said else why is None)


@pytest.mark.parametrize(
    ("saved", "typed", "match", "is_known"),
    [
        pytest.param("192.0.2.1", f"add s {OUTSIDE}", "", False, id="a blocked host was added"),
        nightly(OUTSIDE, f"del s {OUTSIDE}", "!", False, id="an exception was deleted"),
        nightly(OUTSIDE, "list s", "", True, id="only its counters differ"),
    ],
)
def test_an_ipset_guards_the_boot_only_with_its_saved_members(saved, typed, match, is_known, tmp_path):
    need("ipset", "ipset")
    made = [f"ipset create s hash:ip counters; ipset add s {saved}"]
    made.append(f"iptables -A OUTPUT -m set {match} --match-set s dst -j DROP")
    with sandbox() as net:
        net.home()
        net.sh(MACHINE, "\n".join(made))
        assert net.arrives(MACHINE, ROUTER, OUTSIDE, expected=not is_known) != is_known
    saving = SAVE_IPTABLES, "ipset save >/etc/iptables/ipsets", enable("netfilter-persistent")
    why = uncertainty(read_snapshot(taken(tmp_path, BOOTED_LATER, *made, *saving, f"ipset {typed}")), "eth0")
    assert why is None if is_known else "the set `s`" in why


@pytest.mark.live
def test_a_typed_kill_switch_leaves_the_boot_and_a_reload_open(tmp_path):
    need("wg-quick", "wireguard-tools")
    machine = MachineOptions(machine=taken(tmp_path, BOOTED_LATER, f"nft '{sealed('inet')}'"))
    leaks = leaks_of(jobs("boot", "firewall-reload", config=str(PLAIN), machine=machine))
    assert [[x.id for x in leak.untried if x.bin == "not-tried"] for leak in leaks] == [["unsaved-rules"]] * 2


FLUSH = "echo flush ruleset >/etc/nftables.conf"


@pytest.mark.parametrize(
    ("steps", "is_lost"),
    [
        pytest.param([FLUSH, enable("nftables")], True, id="flushed"),
        nightly([FLUSH], False, id="not enabled"),
        nightly(SAVED, False, id="no flush"),
    ],
)
def test_a_reload_of_nftables_may_take_the_rules_of_iptables(steps, is_lost, tmp_path):
    snapshot = read_snapshot(taken(tmp_path, BOOTED_LATER, *PERSISTENT, *steps))
    assert ["-j REJECT" in each.text for each in snapshot.flushed] == [True] * is_lost


@pytest.mark.live
@pytest.mark.parametrize(("in_nft", "result"), [(False, "fail"), nightly(True, "pass")])
def test_only_a_kill_switch_in_the_file_that_flushes_outlasts_a_reload(in_nft, result, tmp_path):
    need("wg-quick", "wireguard-tools")
    steps = [FLUSH, *[f"echo '{sealed('inet')}' >>/etc/nftables.conf"] * in_nft, *SAVED[1:], *PERSISTENT]
    steps += [f"ip6{BLOCK[2:].replace('! -d 198.51.100.7', '')}; ip6tables-save >/etc/iptables/rules.v6"]
    with sandbox() as net:
        net.home()
        net.sh(MACHINE, "\n".join([OWN_ETC, *steps, LOAD_NFT]))
        assert net.arrives(MACHINE, ROUTER, OUTSIDE, expected=not in_nft) != in_nft
    machine = MachineOptions(machine=taken(tmp_path, BOOTED_LATER, *steps))
    (leak,) = leaks_of(jobs("firewall-reload", config=str(PLAIN), machine=machine))
    assert leak.result == result and (in_nft or "tcp" in leak.kinds), leak.detail


@pytest.mark.nightly
@pytest.mark.live
def test_harden_does_not_need_the_machines_rules_saved(tmp_path):
    need("wg-quick", "wireguard-tools")
    hardening = Hardening(str(PLAIN), MachineOptions(machine=taken(tmp_path, BOOTED_LATER, BLOCK)), tmp_path / "out")
    with hardening.candidate():
        (leak,) = leaks_of([job for job in hardening.proofs[0].jobs() if job.case.id == "boot"])
    assert leak.result == "pass", leak.detail


def test_only_the_firewall_that_harden_proves_stands_alone(tmp_path):
    hardening = Hardening(str(PLAIN), MachineOptions(), tmp_path)
    with hardening.candidate():
        (given,) = MachineOptions(firewall=(f"{tmp_path}/wg0.nft",)).read().firewalls
        assert all(job.machine.firewalls[-1].stands_alone for job in hardening.proofs[0].jobs())
    assert not given.stands_alone


@pytest.mark.live
@pytest.mark.parametrize(("saved", "result"), [(False, "fail"), nightly(True, "pass")])
def test_a_sysctl_that_a_killed_tunnel_left_guards_the_boot_only_if_it_is_saved(saved, result, tmp_path):
    need("wg-quick", "wireguard-tools")
    hooks = f"PostUp = sysctl -w {NO_IPV6}\nPostDown = sysctl -w {NO_IPV6[:-1]}0\n[Peer]"
    (config := tmp_path / "wg0.conf").write_text(re.sub(r",.*::.*", "", PLAIN.read_text()).replace("[Peer]", hooks))
    steps = [f"echo '{sealed('ip')}' >/etc/nftables.conf", *SAVED[1:], f"sysctl -qw {NO_IPV6}"]
    steps += [f"echo {NO_IPV6} >/etc/sysctl.d/9.conf"] if saved else []
    machine = MachineOptions(machine=taken(tmp_path, BOOTED_LATER, *steps))
    (leak,) = leaks_of(jobs("boot", config=str(config), machine=machine))
    assert leak.result == result, leak.detail


# The lab's device has no systemd, so this does what `snapshot` does once it knows the enabled services.
WHY_UNCERTAIN = """
from msgspec import structs
from vpnlab.snapshot import boot, taking
outputs = {name: taking._output(name, command) for name, command in taking.COMMANDS.items()}
now = taking.snapshot_of(outputs)
saved = taking._boot_of(now, outputs)._replace(enabled={"ufw", "firewalld"})
doubts = {"unsaved": tuple(boot.unsaved(now, saved)), "unloaded": tuple(boot.unloaded(now, saved))}
print(boot.uncertainty(structs.replace(now, **doubts), "eth0", only_firewall=True))
"""
UFW_RULES = """
ufw allow out on wg0; ufw allow out to 198.51.100.7 port 51820 proto udp; ufw limit 22/tcp; ufw deny log 25
ufw default reject outgoing; ufw logging medium; ufw --force enable; ufw insert 1 deny out to 192.0.2.9
"""
IPSET = (
    "firewall-cmd --permanent --new-ipset=s --type=hash:ip; firewall-cmd --permanent --ipset=s --add-entry=192.0.2.1"
)


@pytest.mark.nightly
@pytest.mark.live
@pytest.mark.parametrize(
    ("package", "setup", "typed"),
    [
        ("ufw", UFW_RULES, "iptables -I ufw-before-output -d 192.0.2.8 -j DROP"),
        ("ufw", f"sed s/^IPV6=yes/IPV6=no/ /etc/default/ufw >/run/u; cat /run/u >/etc/default/ufw{UFW_RULES}", BLOCK),
        ("firewalld", f"{IPSET}; firewall-cmd --reload", "firewall-cmd --ipset=s --add-entry=192.0.2.2"),
    ],
    ids=["ufw", "ufw without IPv6", "firewalld"],
)
def test_a_real_manager_has_saved_its_own_rules_and_no_typed_one(package, setup, typed, tmp_path):
    need("wg-quick", "wireguard-tools")
    need(package, package)
    (before := tmp_path / "before.sh").write_text(f"set -e\n{setup}")
    (config := tmp_path / "wg0.conf").write_text(re.sub(r",.*::.*", "", PLAIN.read_text()))
    with open_lab(config=config, before=before) as lab:
        lab.start()
        lab.inject("client-stopped")
        command = shlex.join([sys.executable, "-c", WHY_UNCERTAIN])
        done = lab.run(["sh", "-ec", f"{command}; {typed} >/dev/null; {command}"])
    assert done.stdout.startswith("None\nnothing is known"), done.stdout + done.stderr


def sealed(family):
    rules = "oifname { lo, wg0 } accept; ip daddr 198.51.100.7 udp dport 51820 accept"
    return f"table {family} own {{ chain out {{ type filter hook postrouting priority 0; policy drop; {rules}; }}; }}"


def leaks_of(some_jobs):
    with open_batch(some_jobs, None) as batch:
        return [each.result().checks["leak"] for each in batch.verdicts]


@pytest.mark.nightly
def test_a_kill_switch_on_trial_does_not_guard_the_boot(tmp_path):
    hardening = Hardening(str(PLAIN), MachineOptions(), tmp_path)
    with hardening.candidate():
        load = f"nft -f {tmp_path}/wg0.nft"
    assert "Confirm or undo" in objection(read_snapshot(taken(tmp_path, load)))
    assert read_snapshot(taken(tmp_path, CONFIG, load, enable("vpnlab-killswitch"))).doubts == ()

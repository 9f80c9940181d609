"""The script of `harden` on real nft, with a stand-in for systemd. tests/kernel_wireguard has the real one."""

import re

import dpkt
import pytest
from support import need
from support.live import SETUPS
from support.sandbox import MACHINE, OUTSIDE, ROUTER, sandbox

from vpnlab.audit.harden import Hardening
from vpnlab.jobs.machine import MachineOptions

DROP_IN = "/run/systemd/system/nftables.service.d/zz-vpnlab-killswitch.conf"
TRIAL = "/run/vpnlab-killswitch"
DEBIAN = """# /lib/systemd/system/nftables.service
[Service]
ExecStart=/usr/sbin/nft -f /run/own.conf
ExecReload=/usr/sbin/nft -f /run/own.conf
ExecStop=/usr/sbin/nft flush ruleset
"""
OVERRIDE = f"{DEBIAN}\n# /etc/systemd/system/nftables.service.d/override.conf\n[Service]\n"
MACHINES_FILES = """
mount -t tmpfs none /sys/class/net; mkdir /sys/class/net/eth0 /run/bin
printf '#!/bin/sh\\n[ "$1" != cat ] || cat /run/unit\\n' >/run/bin/systemctl; chmod +x /run/bin/systemctl
ln -s /bin/true /run/bin/systemd-run; ln -s /bin/true /run/bin/udevadm
echo 'flush ruleset; table inet own { }' >/run/own.conf
echo 'table inet more { set s { type inet_service; elements = { $port }; }; }' >/run/more.rules
nft 'table ip docker { }'
"""


class Machine:
    def __init__(self, net, folder):
        self.net, self._folder = net, folder

    def sh(self, script):
        return self.net.sh(MACHINE, f"PATH=/run/bin:$PATH\n{script}")

    def install(self, unit):
        self.sh(f"cat >/run/unit <<'END'\n{unit}END\nsh {self._folder}/killswitch.sh install")

    def service(self, verb):
        """Run the drop-in's commands for this verb, and return the names of the tables that are not ours."""
        self.sh("\n".join(re.findall(rf"(?m)^Exec{verb}=(.*)", self.sh(f"cat {DROP_IN}"))))
        assert not self.leaks(expected=False)
        return set(re.findall(r"table \w+ (\w+)", self.sh("nft list tables"))) - {"vpnlab_killswitch"}

    def leaks(self, *, expected):
        return self.net.arrives(MACHINE, ROUTER, OUTSIDE, expected=expected)


@pytest.fixture
def machine(tmp_path, request):
    need("nft", "nftables")
    hardening = Hardening(
        str(SETUPS / "advice/wg0.conf"), MachineOptions(allow=getattr(request, "param", ())), tmp_path
    )
    with hardening.candidate():
        hardening.certify()
    with sandbox() as net:
        net.home()
        net.sh(MACHINE, MACHINES_FILES)
        yield Machine(net, tmp_path)


@pytest.mark.parametrize(
    ("unit", "tables"),
    [
        pytest.param(DEBIAN, {"Start": {"own"}, "Reload": {"own"}, "Stop": set()}, id="Debian"),
        pytest.param(
            f"""{OVERRIDE}ExecReload=\nExecReload=/sbin/nft 'flush ruleset; include "/run/own.conf";'\n""",
            {"Reload": {"own"}},
            id="Red Hat",
        ),
        pytest.param(f"{OVERRIDE}ExecStop=\n", {"Stop": {"docker"}}, id="no flush at the stop"),
        pytest.param(
            f"{OVERRIDE}ExecStart=\nExecStart=nft -D port=22 \\\n  -f /run/more.rules\n"
            "ExecStop=\nExecStop=nft delete table inet more\n",
            {"Start": {"docker", "more"}, "Stop": {"docker"}},
            id="own commands",
        ),
        pytest.param("# Unit nftables.service is masked.\n", {"Stop": set()}, id="masked"),
    ],
)
def test_nftables_service_does_what_it_did_and_keeps_the_kill_switch(machine, unit, tables):
    machine.install(unit)
    machine.install(f"{unit}\n# {DROP_IN}\n{machine.sh(f'cat {DROP_IN}')}")
    assert {verb: machine.service(verb) for verb in tables} == tables


def test_a_service_that_flushes_by_another_program_is_refused(machine):
    with pytest.raises(AssertionError, match="may flush the kill switch"):
        machine.install(f"{OVERRIDE}ExecStopPost=/bin/sh -c 'nft flush ruleset'\n")
    assert machine.leaks(expected=True) and not machine.sh("find /run -path '*killswitch*' ! -name '*.lock'")


def test_a_load_that_waited_for_the_undo_blocks_nothing(machine):
    machine.install(DEBIAN)
    machine.sh(f"""
        exec 8>{TRIAL}.lock; flock 8
        sh {TRIAL}/killswitch.sh load 8>&- &
        for _ in $(seq 500); do pgrep -x flock >/dev/null && break; sleep 0.01; done
        rm -r {TRIAL}; nft flush ruleset; flock -u 8; wait""")
    assert machine.leaks(expected=True)


@pytest.mark.parametrize("machine", [("link:br-lan",), ("link:tailscale0,br-l*",)], indirect=True)
def test_a_dhcp_server_with_a_packet_socket_reaches_the_clients_of_an_allowed_bridge(machine):
    machine.sh("ip link add br-lan up type bridge; ip link add br-other up type bridge")
    ports = {"eth1": "br-lan", "wlan0": "br-lan", "eth2": "br-other"}
    for port, bridge in ports.items():
        machine.net.join(MACHINE, port, f"on-{port}", "eth0")
        machine.sh(f"ip link set {port} master {bridge}; cd /sys/class/net; mkdir -p {port}/device {bridge}")
        machine.sh(f"echo DEVTYPE=bridge >/sys/class/net/{bridge}/uevent")
    machine.install(DEBIAN)
    offer = dpkt.ip.IP(dst=b"\xff" * 4, p=17, data=dpkt.udp.UDP(sport=67, dport=68, ulen=308, data=bytes(300)))
    frame = bytes(dpkt.ethernet.Ethernet(dst=b"\xff" * 6, src=b"\2\0\0\0\0\1", data=offer))
    for port, bridge in ports.items():
        is_open = bridge == "br-lan"
        assert machine.net.frame_arrives(MACHINE, bridge, f"on-{port}", frame, expected=is_open) == is_open, port
    tagged = frame[:12] + bytes.fromhex("81000007") + frame[12:]
    assert not machine.net.frame_arrives(MACHINE, "br-lan", "on-eth1", tagged, expected=False)
    assert not machine.net.frame_arrives(MACHINE, "eth0", ROUTER, frame, expected=False)
    assert not machine.leaks(expected=False)
    assert "br-l" in machine.sh("cat /run/udev/rules.d/*")


@pytest.mark.parametrize("machine", [("link:br-l*",), ("link:tailscale0,enp3s0",)], indirect=True)
def test_an_allowed_link_that_turns_out_to_carry_the_default_route_is_refused(machine):
    machine.sh("""ip link add br-lan up type bridge; ip route add default dev br-lan metric 700
        cd /sys/class/net; mkdir -p enp3s0/device bond0/lower_enp3s0 br-lan/lower_bond0 br-lan/lower_tailscale0""")
    with pytest.raises(AssertionError, match=r"would open the uplink, (br-lan|enp3s0),"):
        machine.install(DEBIAN)
    assert machine.leaks(expected=True)
    machine.sh("ip route del default dev br-lan")
    machine.install(DEBIAN)

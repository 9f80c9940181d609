"""What the lab says of a machine, and of the namespaces that it made there."""

import errno

import pytest

from vpnlab.base.errors import HostError
from vpnlab.worlds.kernel.network.links import why_not_isolated
from vpnlab.worlds.kernel.process.diagnosis import Machine, check_machine, diagnose


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (Machine(platform="darwin"), "this is darwin. Run it in a Linux virtual machine"),
        (Machine(tun_error=errno.ENOENT), "modprobe tun"),
        (Machine(tun_error=errno.EACCES), "chmod 666 /dev/net/tun"),
        (Machine(tun_error=errno.ENOENT, in_container=True), "--device /dev/net/tun"),
        (Machine(tun_error=errno.EACCES, in_container=True), "chmod 666 /dev/net/tun"),
        (Machine(tun_error=errno.EPERM, in_container=True), "--device /dev/net/tun"),
        (Machine(has_ipv6=False), "no IPv6"),
    ],
)
def test_what_is_sure_to_fail_is_named_with_its_fix(machine, words):
    with pytest.raises(HostError, match=words):
        check_machine(machine)


@pytest.mark.parametrize(
    ("machine", "number", "words"),
    [
        (Machine(apparmor_restricts=True), errno.EPERM, "kernel.apparmor_restrict_unprivileged_userns=0"),
        (Machine(in_container=True), errno.EPERM, "--security-opt seccomp=unconfined"),
        (Machine(user_namespaces_off="user.max_user_namespaces"), errno.ENOSPC, "user.max_user_namespaces=15000"),
        (Machine(), errno.ENOSYS, "Linux 5.12"),
        (Machine(), errno.EOPNOTSUPP, "modprobe -a veth"),
    ],
)
def test_a_failure_to_build_is_named_with_its_fix(machine, number, words):
    assert words in diagnose(OSError(number, "no"), machine)


def link(name, index=1, peer=None, up=False):
    return {"name": name, "index": index, "peer": peer, "leaves": peer is not None, "up": up}


SEALED = {
    "router": [link("lo"), link("lan0", 9, 2)],
    "device": [link("lo"), link("eth0", 2, 9)],
    "peer": [link("sit0")],
}


@pytest.mark.parametrize(
    ("inodes", "change", "problem"),
    [
        ([1, 2, 3, 4], {}, None),
        ([1, 1, 3, 4], {}, "one of them is not fresh"),
        ([1, 2, 3, 4], {"peer": [link("enp0", up=True)]}, "enp0 in the peer is already up"),
        ([1, 2, 3, 4], {"peer": [link("veth7", 3, 8)]}, "veth7 in the peer leads to another namespace"),
        ([1, 2, 3, 4], {"device": [link("eth0", 2, 77)]}, "the device's link does not end at the router"),
    ],
)
def test_the_proof_of_isolation(inodes, change, problem):
    assert why_not_isolated(inodes, SEALED | change) == problem

"""What `vpnlab doctor` tries in a world, because a program on PATH may still be unable to work there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from vpnlab.base.programs import TOOLS_VARIABLE, device_has
from vpnlab.jobs.job import Job
from vpnlab.worlds.kernel.device.client_needs import manager_findings
from vpnlab.worlds.kernel.device.packages import missing

_MARK = "vpnlab doctor:"
_IN_KERNEL = f"{_MARK} in-kernel"
_LEGACY_ADVICE = (
    "This is iptables-legacy, whose kernel modules an ordinary user cannot load. Run `sudo modprobe -a ip_tables "
    "iptable_filter iptable_mangle iptable_raw ip6_tables ip6table_filter ip6table_mangle ip6table_raw`, or switch "
    "to iptables-nft with `sudo update-alternatives --config iptables` (and ip6tables)."
)
_NFT_ADVICE = "The kernel lacks a part of nftables. Run `sudo modprobe -a nf_tables nft_compat`."


@dataclass(frozen=True)
class Tool:
    program: str
    package: str
    use: str
    trial: str
    """A shell command that changes nothing about the device's traffic."""

    @property
    def installed(self) -> bool:
        return device_has(self.program)


def _iptables(program: str) -> Tool:
    rule = "! -o lo -m mark ! --mark 1 -m addrtype ! --dst-type LOCAL -j REJECT"
    return Tool(program, "iptables", "most kill switches", f"{program} -N trial && {program} -A trial {rule}")


_NFT_RULES = "add table inet t; add chain inet t c; add rule inet t c ct mark 1 fib daddr type local reject"
_CONFIG = r"[Interface]\nAddress = 198.51.100.2/32\n"
TOOLS = (
    Tool(
        "wg-quick",
        "wireguard-tools",
        "--config and --client wg-quick",
        f"c=$TMPDIR/trial.conf; umask 77; printf '{_CONFIG}' >$c && wg-quick up $c && wg-quick down $c",
    ),
    Tool(
        "wireguard-go",
        "wireguard-go",
        "--peer wireguard-go, and wg-quick on a kernel without WireGuard",
        "wireguard-go trial2 >/dev/null 2>$TMPDIR/said && ip link delete trial2 || ! cat $TMPDIR/said",
    ),
    Tool("nft", "nftables", "wg-quick's own rules", f"nft '{_NFT_RULES}'"),
    _iptables("iptables"),
    _iptables("ip6tables"),
)


def with_trials(job: Job) -> Job:
    """The job's client, started by a script that first tries each tool and logs how that went."""
    trials = (
        f"({tool.trial}) >$TMPDIR/out 2>&1\n"
        f"echo {_MARK} {tool.program} $? $(grep -v '^.[#!]' $TMPDIR/out | head -n 5)\n"
        for tool in TOOLS
        if tool.installed
    )
    in_kernel = f"ip link add trial3 type wireguard 2>/dev/null && ip link delete trial3 && echo {_IN_KERNEL}\n"
    start = ("sh", "-c", f'set -f\n{in_kernel}{"".join(trials)}exec "$@"', "sh", *job.client.start)
    return replace(job, client=structs.replace(job.client, start=start))


def findings(log: str) -> Iterator[str]:
    """A line for each tool, from the log of that job."""
    tried = {program: (code, said) for program, code, said in re.findall(rf"{_MARK} (\S+) (\d+) ?(.*)", log)}
    for tool in TOOLS:
        what = f"{tool.program}, for {tool.use}"
        if not tool.installed:
            yield f"missing  {what} (package {tool.package})"
        elif tool.program not in tried:
            yield f"untried  {what}: the world ended before its turn"
        elif tried[tool.program][0] == "0":
            yield f"ok       {what}"
        else:
            said = tried[tool.program][1]
            yield f"broken   {what}\n         In a world it says: {said[:300]}\n         {_advice(tool, said)}"
    if _IN_KERNEL in log:
        yield "ok       the kernel's WireGuard, which wg-quick will use"
    elif tried.get("wg-quick", "?")[0] == "0":
        yield "ok       no WireGuard in the kernel, so wg-quick will use wireguard-go"
    yield from _daemon_findings()
    yield from manager_findings()


def _daemon_findings() -> Iterator[str]:
    lacks = {
        "systemd-resolved, for hooks that call resolvectl and the cases resolved-*": missing("systemd-resolved"),
        "dhcpcd, for the cases dhcp-*": missing("dhcpcd"),
        "ufw, for setups that call it": missing("ufw"),
    }
    for what, lack in lacks.items():
        yield f"missing  {what} ({lack.in_packages})" if lack else f"found    {what}"
    if any(lacks.values()):
        yield (
            "         Installing these can change this machine's network. In their place, unpack the packages into a "
            f"folder\n         (apt-get download, dpkg-deb -x), and set {TOOLS_VARIABLE} to it."
        )


def _advice(tool: Tool, said: str) -> str:
    if tool.package == "iptables" and ("legacy" in said or "insmod" in said):
        return _LEGACY_ADVICE
    if tool.package in ("iptables", "nftables"):
        return _NFT_ADVICE
    return "It needs the package iproute2, and either the package wireguard-go or `sudo modprobe wireguard`."

"""What a reload of the firewall service does: every rule goes, and those of the machine's own files come back."""

import re

from vpnlab.faults.device.controls import Unstageable
from vpnlab.jobs.machine import FirewallFile
from vpnlab.runner.firewall import NOT_FOUND, Firewall, NotLoaded

_FAMILIES = {"iptables": "ip", "ip6tables": "ip6"}
_CHAINS = {
    "filter": "INPUT FORWARD OUTPUT",
    "mangle": "PREROUTING INPUT FORWARD OUTPUT POSTROUTING",
    "nat": "PREROUTING INPUT OUTPUT POSTROUTING",
    "raw": "PREROUTING OUTPUT",
}


async def reload_firewall(firewall: Firewall) -> None:
    """The files' rules are never away: iptables replaces a table at once, and nftables does all in one transaction."""
    files = firewall.machine.firewalls
    restored: set[tuple[str, str]] = {(file.format, table) for file in files for table in _tables_of(file)}
    try:
        for file in files:
            if file.format != "nft":
                await firewall.load(file)
        code, listing = await firewall.run(["nft", "list", "tables"])
        if code != NOT_FOUND:
            kept = {f"table {_FAMILIES[program]} {table}" for program, table in restored}
            others = (line for line in listing.splitlines() if line.startswith("table ") and line not in kept)
            flush = [f"delete {line}" for line in others] if kept else ["flush ruleset"]
            await firewall.load_together(flush, [file for file in files if file.format == "nft"])
    except NotLoaded as error:
        raise Unstageable(f"the firewall could not be reloaded: {str(error).rstrip('.')}") from None
    for program in _FAMILIES:
        await _empty_the_rest(firewall, program, restored, has_nft=code != NOT_FOUND)


async def _empty_the_rest(firewall: Firewall, program: str, restored: set[tuple[str, str]], *, has_nft: bool) -> None:
    """The tables of iptables that nft has not reached. One that the kernel does not have holds no rule."""
    is_legacy = "nf_tables" not in (await firewall.run([program, "--version"]))[1]
    kept = {table for each, table in restored if each == program}
    commands = {f"{program}-restore": kept} if is_legacy or not has_nft else {}
    names = f"/proc/net/{_FAMILIES[program]}_tables_names"  # it is there once the kernel has the legacy back end
    if not is_legacy and (await firewall.run(["test", "-e", names]))[0] == 0:
        commands[f"{program}-legacy-restore"] = set()
    for command, skipped in commands.items():
        texts = [await firewall.copy(_empty(table)) for table in _CHAINS if table not in skipped]
        await firewall.run(["sh", "-c", 'for file; do "$0" "$file"; done', command, *texts])


def _empty(table: str) -> str:
    return "\n".join([f"*{table}", *(f":{chain} ACCEPT [0:0]" for chain in _CHAINS[table].split()), "COMMIT\n"])


def _tables_of(file: FirewallFile) -> list[str]:
    return re.findall(r"(?m)^\s*\*(\w+)\s*$", file.text) if file.format != "nft" else []

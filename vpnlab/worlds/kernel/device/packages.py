"""Says which optional programs the device lacks, and which Debian packages have them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from vpnlab.base.programs import SYSTEMD_FOLDERS, TOOLS_VARIABLE, device_has
from vpnlab.base.untried import Untried, not_tried
from vpnlab.faults.device.announcements import Announcement
from vpnlab.faults.device.announcer import Daemon
from vpnlab.faults.device.controls import Unstageable
from vpnlab.faults.fault import Fault

_PACKAGES: dict[str, dict[str, str]] = {
    "systemd-resolved": {
        "systemd-resolved": "systemd-resolved",
        "resolvectl": "systemd-resolved",
        "dbus-daemon": "dbus-daemon",
    },
    "dhcpcd": {"dhcpcd": "dhcpcd-base"},
    "ufw": {"ufw": "ufw"},
    "firewalld": {"firewalld": "firewalld", "dbus-daemon": "dbus-daemon"},
}
_NOT_FOUND = re.compile(r"\b(resolvectl|ufw|firewall-cmd): (?:(?:command )?not found|No such file or directory)")
_TOO_MANY_RULES = re.compile(r"(?:Could not process rule|sendmsg\(\) failed): Message too l(?:ong|arge)")
_BUFFER_ADVICE = "so many rules need a larger buffer"
"""large_rules.py prints this if the rules do not fit even its larger buffer. An image's programs do not use it."""
_IN_PARTS = "Test a copy that loads them in parts of a hundred rules."
_NOT_RUNNING = "systemd-resolved does not run on the lab's device"
"""resolvconf.sh prints this when it is called as resolvectl."""


class Missing(NamedTuple):
    program: str
    packages: list[str]

    @property
    def untried(self) -> Untried:
        remedy = (
            f"Unpack the {name_packages(self.packages)} into a folder (apt-get download, dpkg-deb -x), "
            f"and set {TOOLS_VARIABLE} to it."
        )
        return not_tried(f"missing-{self.program}", f"it needs {self.program}, which this machine lacks", remedy)


def name_packages(packages: Sequence[str]) -> str:
    return f"{'packages' if len(packages) > 1 else 'package'} {' and '.join(packages)}"


def lacking_packages(package_of: Mapping[str, str]) -> list[str]:
    """Return the package of each program in `package_of` that the device does not have."""
    return list(dict.fromkeys(package_of[name] for name in package_of if not device_has(name, *SYSTEMD_FOLDERS)))


def missing(daemon: Daemon | Literal["ufw", "firewalld"]) -> Missing | None:
    return Missing(daemon, packages) if (packages := lacking_packages(_PACKAGES[daemon])) else None


def require(daemon: Daemon) -> None:
    if lack := missing(daemon):
        raise Unstageable(lack.untried.text, id=lack.untried.id, remedy=lack.untried.remedy)


def daemons_of(faults: Iterable[Fault]) -> list[Daemon]:
    return list(dict.fromkeys(f.needs.daemon for f in faults if isinstance(f, Announcement) and f.needs.daemon))


def why_not_loaded(errors: str) -> Untried | None:
    """Explain it if these errors say that the client had too many rules to load on the device."""
    if not _TOO_MANY_RULES.search(errors):
        return None
    text = "the client's own nft or iptables-restore could not load so many rules at once in a user namespace"
    remedy = "Run `sudo sysctl -w net.core.wmem_max=16777216`." if _BUFFER_ADVICE in errors else _IN_PARTS
    return not_tried("rules-not-loaded", text, remedy)


def why_call_failed(log: str) -> Untried | None:
    """Explain a failure in `log` that comes from what the device lacks, such as a program. Return None for others."""
    if _BUFFER_ADVICE not in log and (reason := why_not_loaded(log)):
        return reason
    found = _NOT_FOUND.search(log)
    if found and found[1] != "resolvectl":
        return lack.untried if (lack := missing("ufw" if found[1] == "ufw" else "firewalld")) else None
    if (found or _NOT_RUNNING in log) and (lack := missing("systemd-resolved")):
        return lack.untried
    if _NOT_RUNNING in log:
        text = "resolvectl was called from a place that the lab had not read, so systemd-resolved was not started"
        return not_tried("resolved-not-started", text, "Add the hook `PreUp = resolvectl --version`.")
    return None

"""The files that the device's daemons and ufw need. None of the host's settings for them count."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from vpnlab.base.programs import search_path, tools_tree
from vpnlab.clients.managers.daemon import Manager
from vpnlab.clients.managers.known import MANAGERS
from vpnlab.jobs.job import Job
from vpnlab.worlds.kernel.device.called import calls_resolvectl
from vpnlab.worlds.kernel.device.mounts import SCRATCH, bind
from vpnlab.worlds.kernel.device.packages import daemons_of, missing
from vpnlab.worlds.kernel.device.tools_tree import show_folder, show_tree

RESOLVED = SCRATCH / "resolved"
"""resolvconf.sh hands its calls to the programs in here, once the file `running` is there."""

_HOOK = re.compile(r"(?im)^\s*(?:Pre|Post)(?:Up|Down)\s*=(.*)")
_MACHINE_ID = "/etc/machine-id"
_UFW_STOCK = Path("/usr/share/ufw")
_UFW_DEFAULTS = {
    "IPV6": "yes",
    "DEFAULT_INPUT_POLICY": '"DROP"',
    "DEFAULT_OUTPUT_POLICY": '"ACCEPT"',
    "DEFAULT_FORWARD_POLICY": '"DROP"',
    "MANAGE_BUILTINS": "no",
    "IPT_MODULES": '""',
}


def prepare(job: Job) -> bool:
    """Before the stand-ins and the device's namespaces. Returns whether systemd-resolved is to run from the start."""
    if tree := tools_tree():
        show_tree(tree)
    _prepare_ufw()
    asked = daemons_of(job.case.faults)
    manager = MANAGERS.get(job.client.manager or "")
    wanted = "systemd-resolved" in asked or bool(manager and manager.needs_resolved)
    resolved = not missing("systemd-resolved") and (wanted or _calls_resolvectl(job))
    if resolved or asked or manager or job.interactive:
        _prepare_daemons()
    if manager:
        _prepare_manager(manager)
    return resolved


def _calls_resolvectl(job: Job) -> bool:
    client, before = job.client, job.machine.before
    hooks = _HOOK.findall(f"{job.config_text or ''}\n{client.config_template}")
    words = [word for word in (*client.start_of(job.via), *client.stop) if "/" in word or "resolve" in word]
    commands = [*hooks, *(word.replace("{dir}", job.client_dir) for word in words), *([before.text] if before else [])]
    folders = [job.client_dir, *map(os.path.dirname, (job.config_path or "", *job.machine.paths))]
    return bool(commands) and calls_resolvectl(commands, folders)


def _prepare_daemons() -> None:
    # Each would change to a user of its own, which the device may not have. dhcpcd stays root if it finds none.
    others = re.sub(r"(?m)^(systemd-resolve|systemd-network|_?dhcpcd):.*\n?", "", _read("/etc/passwd"))
    roots = "".join(f"systemd-{name}:x:0:0::/:/usr/sbin/nologin\n" for name in ("resolve", "network"))
    _cover("/etc/passwd", f"{others.rstrip()}\n{roots}")
    # By this list wg-quick would call its link tun.wg0, which resolved does not know.
    if os.path.exists(order := "/etc/resolvconf/interface-order"):
        _cover(order, "")
    if os.path.isdir(leases := "/var/lib/dhcpcd"):
        (SCRATCH / "leases").mkdir()
        bind(SCRATCH / "leases", leases)
    if resolvectl := shutil.which("resolvectl", path=search_path()):
        RESOLVED.mkdir()
        (RESOLVED / "resolvectl").touch()
        bind(resolvectl, RESOLVED / "resolvectl")
        for name in ("resolvconf", "systemd-resolve"):  # it acts by the name that it is called by
            (RESOLVED / name).symlink_to("resolvectl")


def _prepare_manager(manager: Manager) -> None:
    """The host's profiles hold its owner's own networks and keys, and would connect by themselves."""
    if manager.state_folder and not os.path.isdir(manager.state_folder):
        show_folder(Path(manager.state_folder))
    for path in dict.fromkeys(os.path.realpath(each) for each in (*manager.hidden, manager.state_folder) if each):
        if os.path.isdir(path):
            bind(mkdtemp(prefix="manager-", dir=SCRATCH), path)
        elif os.path.exists(path):
            _cover(path, "")
    if not os.path.exists(_MACHINE_ID):
        Path(_MACHINE_ID).touch()
    _cover(_MACHINE_ID, f"{'1ab0' * 8}\n")


def _prepare_ufw() -> None:
    """As its package leaves it when newly installed: switched off, with the stock rules."""
    if not _UFW_STOCK.is_dir() or not os.path.isdir("/etc/ufw") or not os.path.isfile("/etc/default/ufw"):
        return
    settings = SCRATCH / "ufw"
    (settings / "applications.d").mkdir(parents=True)
    stock = (path for pattern in ("*.rules", "*.init", "ufw.conf") for path in _UFW_STOCK.glob(pattern))
    for path in (*stock, Path("/etc/ufw/sysctl.conf")):
        (settings / path.name).write_text(_read(path))
    for path in Path("/etc/ufw/applications.d").glob("*"):
        (settings / "applications.d" / path.name).write_text(_read(path))
    bind(settings, "/etc/ufw")
    defaults = _read("/etc/default/ufw")
    for name, value in _UFW_DEFAULTS.items():
        defaults = re.sub(rf"(?m)^{name}=.*", f"{name}={value}", defaults)
    _cover("/etc/default/ufw", defaults)


def _read(path: Path | str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def _cover(path: str, text: str) -> None:
    """An ordinary user cannot write one of root's files through the overlay."""
    copy = SCRATCH / f"own{path.replace('/', '-')}"
    copy.write_text(text)
    bind(copy, path)

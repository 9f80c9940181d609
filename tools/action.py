"""The two steps of action.yml: `install` and `run`. They need only the standard library."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
INSTALLED = "iproute2", "ipset", "iptables", "nftables", "procps", "uidmap", "wireguard-go", "wireguard-tools"
UNPACKED = "dbus-daemon", "dhcpcd-base", "systemd-resolved", "ufw"
"""Installing these could change the runner's own resolver, network or firewall."""
RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
"""Only Ubuntu has this setting."""
INPUTS = "command", "client", "config", "baseline", "args", "artifact"
PASSED, FAILED, BAD_INPUT = 0, 1, 2


def install(home: Path) -> None:
    as_root = ["sudo"] if os.getuid() else []
    apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    commands: list[list[str | Path]] = [
        [*apt, "update"],
        [*apt, "install", "--yes", "--no-install-recommends", *INSTALLED],
        [sys.executable, "-m", "venv", home / "venv"],
        [home / "venv/bin/pip", "install", "--quiet", PROJECT],
        [PROJECT / "tools/unpack_tools.sh", home / "tools", *UNPACKED],
    ]
    if RESTRICTION.exists():
        commands.append([*as_root, "sysctl", "-w", f"kernel.{RESTRICTION.name}=0"])
    for command in commands:
        subprocess.run(command, check=True)


def read_inputs(text: str) -> dict[str, str]:
    """Return the step's inputs. GitHub takes their names in any case, and only warns of an unknown one."""
    inputs = {name.lower(): value for name, value in json.loads(text).items()}
    for name in inputs:
        if name not in INPUTS:
            raise ValueError(f"{name!r} is no input. They are {', '.join(INPUTS)}. vpnlab's options go into `args`")
    return inputs


def arguments(inputs: dict[str, str], report: Path, baseline: Path | None) -> list[str]:
    """Return vpnlab's arguments for the action's inputs. Raise ValueError for inputs that make no sense."""
    command, client, config = inputs["command"], inputs["client"], inputs["config"]
    if command not in ("run", "audit"):
        raise ValueError(f"`command` is run or audit, and not {command!r}")
    try:
        more = shlex.split(inputs["args"].replace("\\\n", ""))  # shlex would keep the end of a continued line.
    except ValueError as error:
        raise ValueError(f"`args` cannot be read: {error}") from None
    if any(word.partition("=")[0] == "--out" for word in more):
        raise ValueError("`args` cannot have --out. The output `report` names the report's folder")
    if "--update-baseline" in more:
        raise ValueError("`args` cannot have --update-baseline, which forgives every new failure. Update it yourself")
    # vpnlab alone would test its own reference client, and a misspelt input would give a green job.
    if not client and not config:
        raise ValueError("give `client` or `config`, or there is nothing of yours to test")
    words = [command, f"--out={report}", f"--junit={report}/junit.xml"]
    if client:
        words.append(f"--client={client}")
    if config:
        words.append(f"--config={config}" if command == "run" else os.path.join(".", config))
    if baseline and baseline.exists():
        words.append(f"--baseline={baseline}")
    return words + more  # These come last, or an option that lacks its value would swallow the client.


def run(home: Path, inputs: dict[str, str]) -> int:
    report = Path(tempfile.mkdtemp(prefix="report-", dir=home))
    baseline = Path(inputs["baseline"]) if inputs["command"] == "run" and inputs["baseline"] else None
    words = arguments(inputs, report, baseline)
    with open(os.environ["GITHUB_OUTPUT"], "a") as outputs:
        print(f"report={report}", file=outputs)
    vpnlab, environment = home / "venv/bin/vpnlab", {"VPNLAB_TOOLS": str(home / "tools"), **os.environ}
    code = subprocess.call([vpnlab, *words], env=environment)
    if code == PASSED and not any(report.iterdir()):
        raise ValueError("vpnlab wrote no report, so nothing was tested. Check `args`")
    if code == FAILED and baseline and not baseline.exists():
        proposed = report / baseline.name
        subprocess.run([vpnlab, "judge", report, f"--baseline={proposed}", "--update-baseline"], capture_output=True)
        if proposed.exists():
            print(f"To fail only on new causes, commit the artifact's {proposed.name!r} as {str(baseline)!r}.")
    return code


def main(step: str) -> int:
    home = Path(os.environ["RUNNER_TEMP"], "vpnlab")
    try:
        if step == "run":
            return run(home, read_inputs(os.environ["INPUTS"]))
        install(home)
    except (ValueError, OSError, subprocess.CalledProcessError) as error:
        print(f"vpnlab's action: {error}", file=sys.stderr)
        return BAD_INPUT
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

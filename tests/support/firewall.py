"""The ways out of rules that a test writes."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from msgspec import structs

from support import need
from support.live import ROOT
from vpnlab.faults.device.rules import COMMANDS, POLICY, ROUTES, LoadedRules
from vpnlab.firewall.analysis import analyse
from vpnlab.firewall.loaded import read_ruleset
from vpnlab.firewall.rules import ALWAYS
from vpnlab.firewall.setting import Setting, harmless
from vpnlab.firewall.words import describe
from vpnlab.jobs.selection import Selection
from vpnlab.jobs.setup import make_setup
from vpnlab.peers.linux import namespaces
from vpnlab.worlds.kernel.device.kernel_state import read_kernel_state
from vpnlab.worlds.kernel.process import ids

_PRELOADED = ["pytest", "vpnlab.audit.audit", "vpnlab.worlds.kernel.device.kernel_state", "pyroute2"]
_POLICY = """[{"table": "local"}, {"table": "main", "suppress_prefixlen": 0},
{"not": null, "fwmark": "0xca6c", "table": "51820"}, {"table": "main"}]"""
_ROUTES = """[{"dst": "default", "dev": "wg0", "table": "51820"}, {"dst": "default", "dev": "eth0"},
{"dst": "192.168.1.0/24", "dev": "eth0"},
{"type": "local", "dst": "192.168.1.10", "dev": "eth0", "table": "local", "protocol": "kernel"}]"""


def in_fresh_namespace(work, *arguments):
    """Return what `work` returns in a child that is root of a network namespace with no link.

    The child is no fork of this process. OxiDD keeps a list of its waiting threads, which a fork inherits without the
    threads. The child's own first analysis then hangs, or writes to freed memory.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, context) as pool:
        patch.setattr(sys, "path", [str(ROOT), *sys.path])  # the child imports `work` by its name
        return pool.submit(_enter_and_run, dict(os.environ), work, *arguments).result()


def _enter_and_run(environment, work, *arguments):
    os.environ.update(environment)
    ids.enter_user_namespace(namespaces.NEW_NET, ids.find_more_ids())
    return work(*arguments)


def loaded_by_script(script):
    """Return all the sources that the lab would read after a script of the test's."""
    return in_fresh_namespace(_run_script, script)


def _run_script(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    commands = {source: command.split() for source, command in COMMANDS.items() if source not in (*POLICY, *ROUTES)}
    listed = {source: subprocess.run(x, capture_output=True) for source, x in commands.items() if shutil.which(x[0])}
    return (
        {source: each.stdout.decode(errors="replace") for source, each in listed.items()}
        | read_kernel_state()
        | {"sysctls": ""}
    )


def loaded_by_nft(text):
    need("nft", "nftables")
    return loaded_by_script(f"nft -f - <<'END'\n{text}\nEND")


def analysis_of(texts, paths=("local", "rerouted"), ipv6=False, allow=(), only=ALWAYS):
    """On the lab's device, with wg-quick's routes."""
    (job,) = Selection(cases=["steady"], clients=["wg-quick"]).jobs()
    plan = structs.replace(make_setup(job).plan, allowed=tuple(allow))
    setting = Setting(
        tunnels=("wg0",),
        uplink="eth0",
        sources=plan.lan.device[: 1 + ipv6],
        hosts=plan.outside,
        id_count=2000,
        harmless=harmless(plan),
        paths=paths,
    )
    return analyse(read_ruleset(LoadedRules(texts={"ip-rule": _POLICY, "ip-route": _ROUTES, **texts})), setting, only)


def assert_one_way(analysis, rule, packet):
    """With no `rule`, that there is none."""
    found = [(way.rule, describe(way.example)) for way in analysis.ways]
    assert len(found) == bool(rule), found
    assert not rule or (rule in found[0][0] and packet in found[0][1]), found

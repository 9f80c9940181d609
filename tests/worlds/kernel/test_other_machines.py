"""Machines that are unlike the developer's, and crashes of the lab's own processes."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import need, nightly
from support.live import ROOT, vpnlab

pytestmark = pytest.mark.live

OLD_C_LIBRARY = """
import os
del os.pidfd_open, os.memfd_create
spawn = os.posix_spawnp
def without_setsid(*arguments, setsid=False, **keys):
    if setsid:
        raise NotImplementedError("posix_spawnp: setsid unavailable on this platform")
    return spawn(*arguments, **keys)
os.posix_spawnp = without_setsid
"""


def run_patched(tmp_path, patch, *arguments):
    """`patch` runs at the start of every Python process."""
    (tmp_path / "sitecustomize.py").write_text(patch)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    return vpnlab("run", "steady", "--via", "direct", "--out", tmp_path / "out", *arguments, env=environment)


def with_program(tmp_path, name, script):
    (tmp_path / name).write_text(script)
    (tmp_path / name).chmod(0o755)
    return {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}


@pytest.mark.nightly
def test_a_python_built_against_an_old_c_library_runs_the_lab(tmp_path):
    done = run_patched(tmp_path, OLD_C_LIBRARY, "--pcap")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "out/recordings/steady.direct.pcapng").stat().st_size > 1000


def test_a_domain_in_the_hosts_name_is_no_search_domain_of_the_device(tmp_path):
    rename = "import os, socket, sys; socket.sethostname('ci.corp.example'); os.execv(sys.argv[1], sys.argv[1:])"
    run = "-m", "vpnlab", "run", "endpoint-lookup-fails", "--via=direct", f"--out={tmp_path}"
    command = ["unshare", "--map-root-user", "--uts", sys.executable, "-c", rename, sys.executable, *run]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def in_process(module, code):
    return f"import os, signal, socket, sys\nif {module!r} in sys.orig_argv[:4]:\n    {code}\n"


LAB = "vpnlab.worlds.kernel.process"


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        nightly(in_process(LAB, "sys.modules['pyroute2'] = None"), "import of pyroute2 halted", id="fork server"),
        nightly(in_process(LAB, "import select; del select.poll"), "has no attribute 'poll'", id="keeper"),
        pytest.param(in_process(LAB, "os.setsid = lambda: __import__('ctypes').string_at(0)"), "signal 11", id="lab"),
        nightly(in_process(LAB, "del os.pipe2"), "has no attribute 'pipe2'", id="agent"),
        nightly(
            in_process(LAB, "import vpnlab.probe.process; del vpnlab.probe.process.main"),
            "the probe crashed: ImportError: cannot import name 'main'",
            id="probe",
        ),
    ],
)
def test_a_crash_of_the_labs_own_process_shows_its_cause(tmp_path, patch, cause):
    done = run_patched(tmp_path, patch)
    said = " ".join((done.stdout + done.stderr).split())
    assert done.returncode == 3
    assert cause in said
    assert "cut short" not in said


def test_wg_quick_is_read_by_bash_so_that_no_apparmor_profile_attaches(tmp_path):
    need("wg-quick", "wireguard-tools")
    # A profile attaches when the file is executed. Here its interpreter plays that part.
    with_program(tmp_path, "confined-bash", "#!/bin/sh\necho 'Permission denied' >&2; exit 1\n")
    script = Path(shutil.which("wg-quick")).read_text().partition("\n")[2]
    environment = with_program(tmp_path, "wg-quick", f"#!{tmp_path}/confined-bash\n{script}")
    done = vpnlab("run", "steady", "--config", ROOT / "docs/configs/sealed.conf", cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stdout


@pytest.mark.nightly
def test_a_project_in_dev_shm_sees_its_own_files():
    need("wg-quick", "wireguard-tools")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as project, tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        hook = f"PreUp = test -s {project}/wg0.conf && ! touch {project}/new && ! test -e {other}\n[Peer]"
        Path(project, "wg0.conf").write_text((ROOT / "docs/configs/sealed.conf").read_text().replace("[Peer]", hook))
        done = vpnlab("run", "steady", "--config", "wg0.conf", cwd=project)
    assert done.returncode == 0, done.stdout


@pytest.mark.nightly
def test_doctor_tries_the_tools_in_a_world(tmp_path):
    for program, package in {"wg-quick": "wireguard-tools", "wireguard-go": "wireguard-go", "nft": "nftables"}.items():
        need(program, package)
    complaint = "iptables v1.8.9 (legacy): cannot initialize iptables table filter: Table does not exist"
    done = vpnlab("doctor", env=with_program(tmp_path, "iptables", f"#!/bin/sh\necho '{complaint}' >&2; exit 3\n"))
    assert done.returncode == 0
    for words in ("ok       wg-quick", "ok       nft", "broken   iptables", complaint, "modprobe -a ip_tables"):
        assert words in done.stdout


def test_a_run_says_that_a_hook_with_a_hash_depends_on_the_version_of_wg_quick(tmp_path):
    need("wg-quick", "wireguard-tools")
    text = (ROOT / "docs/configs/sealed.conf").read_text().replace("[Peer]", "PreUp = true a#b\n[Peer]")
    (tmp_path / "wg0.conf").write_text(text)
    done = vpnlab("run", "steady", "--config", "wg0.conf", "--out", ".", cwd=tmp_path)
    assert "starts no shell comment" in " ".join(done.stdout.split())
    assert "starts no shell comment" in (tmp_path / "lab.md").read_text()

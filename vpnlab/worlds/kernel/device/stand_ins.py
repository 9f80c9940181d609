"""Installs the scripts that replace the host's resolvconf, resolvectl, wg-quick, wg, nft and sudo on the device."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from vpnlab.base.programs import search_path
from vpnlab.worlds.kernel.device.mounts import SCRATCH, bind

NOT_LOADED = SCRATCH / "not-loaded"
"""load-rules.sh writes here the error of a load that had too many rules."""

_WG_QUICK = SCRATCH / "bin" / "wg-quick"
_WG_QUICK_COPY = SCRATCH / "wg-quick" / "wg-quick"
_ADD_INTERFACE = b"\nadd_if() {"
_USE_NAMED_PROGRAM = b' local p=$WG_QUICK_USERSPACE_IMPLEMENTATION; [[ -z $p ]] || { cmd "$p" "$INTERFACE"; return; }'
"""This is patched into wg-quick, so that it always uses the program in WG_QUICK_USERSPACE_IMPLEMENTATION.

wg-quick ignores that variable on a kernel with WireGuard, so the kernel would be tested instead of the program.
"""


def install() -> None:
    _install_over("resolvconf", "resolvectl")
    _install_over("sudo")
    _install_wg_quick()
    _install_nft()


def with_stand_in(command: Sequence[str]) -> list[str]:
    """Redirect a command that names wg-quick by its path to the stand-in. Other commands find the stand-in on PATH."""
    program, *arguments = command
    real = _WG_QUICK_COPY.with_name("real-folder") / "wg-quick"
    same = "/" in program and real.exists() and os.path.realpath(program) == os.path.realpath(real)
    return [str(_WG_QUICK) if same else program, *arguments]


def _install_over(*names: str) -> None:
    """Install our script for the first name, and mount it over the host's programs, which a full path would reach."""
    ours = _copy_script(SCRATCH / "bin" / names[0])
    folders = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin", "/usr/local/sbin")
    for theirs in {Path(folder, name).resolve() for folder in folders for name in names}:
        if theirs.is_file():
            bind(ours, theirs)


def _install_wg_quick() -> None:
    if not (found := shutil.which("wg-quick", path=search_path())):
        return
    real = Path(found).resolve()
    wg = shutil.which("wg", path=f"{real.parent}:{search_path()}")
    script = real.read_bytes() if os.access(real, os.R_OK) else b""
    if not wg or not script.startswith(b"#!") or b"bash" not in script.partition(b"\n")[0]:
        return
    _WG_QUICK_COPY.parent.mkdir()
    _WG_QUICK_COPY.write_bytes(script.replace(_ADD_INTERFACE, _ADD_INTERFACE + _USE_NAMED_PROGRAM, 1))
    _WG_QUICK_COPY.with_name("real-folder").symlink_to(real.parent)
    _WG_QUICK_COPY.with_name("real-wg").symlink_to(os.path.abspath(wg))
    _copy_script(_WG_QUICK_COPY.with_name("wg"))
    _copy_script(_WG_QUICK)


def _install_nft() -> None:
    _copy_script(SCRATCH / "load-rules")
    NOT_LOADED.touch()
    NOT_LOADED.chmod(0o666)
    (folder := SCRATCH / "nft").mkdir()
    loader = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("large_rules.py"))])
    (folder / "large-rules").write_bytes(os.fsencode(f'#!/bin/sh\nexec {loader} "$@"\n'))
    (folder / "large-rules").chmod(0o755)
    if found := shutil.which("nft", path=search_path()):
        (folder / "nft").symlink_to(os.path.abspath(found))
        _copy_script(SCRATCH / "bin" / "nft")


def _copy_script(target: Path) -> Path:
    target.write_bytes(Path(__file__).with_name(f"{target.name}.sh").read_bytes())
    target.chmod(0o755)
    return target

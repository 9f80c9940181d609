"""What several test files share."""

import os

import pytest

from vpnlab.base.programs import device_has


def need(program, package):
    """Skip without one of Debian's programs, but fail in CI, which installs or unpacks them all."""
    if not device_has(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Debian's {package} package")


def jobs_of_module(request):
    """Those of its selected tests, once it has the programs that it `NEEDS`."""
    for program, package in getattr(request.module, "NEEDS", {}).items():
        need(program, package)
    items = (item for item in request.session.items if item.path == request.path and hasattr(item, "callspec"))
    wanted = (item.callspec.params["job"] for item in items if "job" in item.callspec.params)
    return list({id(job): job for job in wanted}.values())

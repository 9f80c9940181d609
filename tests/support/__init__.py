"""What several test files share."""

import os

import pytest

from vpnlab.base.programs import device_has


def need(program, package):
    """Skip without one of Debian's programs, but fail in CI, which installs or unpacks them all."""
    if not device_has(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Debian's {package} package")

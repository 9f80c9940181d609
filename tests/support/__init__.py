"""What several test files share."""

import os
import shutil

import pytest


def need(program, package):
    """Skip without one of Debian's programs, but fail in CI, which installs them all."""
    if shutil.which(program) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Debian's {package} package")

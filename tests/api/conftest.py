import os
import subprocess
import sys

import pytest


@pytest.fixture
def run_pytest(tmp_path):
    """pytest as a user's project runs it, in `tmp_path`, with only vpnlab's plugin and the named ones."""

    def run(*arguments, plugins=(), folder=tmp_path):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GITHUB_"))}
        if plugins is not None:
            environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
            arguments = (*(f"-p{name}" for name in (*plugins, "vpnlab")), *arguments)
        command = [sys.executable, "-m", "pytest", "-rA", *arguments]
        return subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=180,
        )

    return run

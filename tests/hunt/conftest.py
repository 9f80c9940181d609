import json

import pytest
from click.testing import CliRunner

from vpnlab.cli.main import main


@pytest.fixture(scope="session")
def vpnlab():
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        result.json = json.loads(result.stdout) if "--json" in arguments and result.stdout else None
        return result

    return run

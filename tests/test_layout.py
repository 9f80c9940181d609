import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"faults": {"faults"}, "relay": {"faults", "relay"}, "peers": {"faults", "peers"}}


def imported(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    assert {name.split(".")[1] for name in imported(folder) if name.startswith("vpnlab.")} == MAY_IMPORT[folder]


def test_the_judge_does_no_io_and_knows_no_world():
    names = set(imported("vpnlab/judge"))
    assert not {name.split(".")[0] for name in names} & {"os", "socket", "time", "random", "subprocess", "anyio"}
    assert not [name for name in names if name.startswith(("vpnlab.worlds", "vpnlab.runner"))]

"""Which of vpnlab's modules import which, read from the source. Imports inside functions and for typing count too."""

import ast
import os
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import vpnlab

PACKAGE = Path(vpnlab.__file__).parent


@cache
def imports() -> dict[str, set[str]]:
    files = dict(_modules())
    return {module: set(_imported(module, path, files)) - {module} for module, path in files.items()}


def _modules():
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            yield ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"), path


def _imported(module, path, known):
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in known)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            if source in known:
                yield from (name if (name := f"{source}.{alias.name}") in known else source for alias in node.names)

"""Finds a case: a built-in one by its id, or a user's by its path."""

import os
from pathlib import Path

from vpnlab.base.errors import InputError, suggest
from vpnlab.base.tables import Place
from vpnlab.faults.case import Case, read_case
from vpnlab.faults.suites import built_in_files
from vpnlab.faults.validation import check_possible


def find_case(name: str) -> Case:
    files = built_in_files()
    path = files.get(name, Path(name))
    if not os.path.exists(path) and path.name == name and not path.suffix:
        raise InputError(f"There is no case or file {name!r:.100}. {suggest(name, files)}")
    case = read_case(path)
    check_possible(case, Place(str(path)))
    return case

"""The one list of the checks. Each name is a module of `vpnlab.judge.checks` with a function `check`.

It stands this low because client files name checks too.
"""

CHECKS = ("notice", "leak", "record", "exit", "recover", "clean", "status")

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from tools.firewall_check.trial import trial
from vpnlab.peers.linux import namespaces
from vpnlab.worlds.kernel.process import ids


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.firewall_check")
    parser.add_argument("--rulesets", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first")
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    ids.enter_user_namespace(namespaces.NEW_NET, ids.find_more_ids())
    users = (0, 0, 33, 1000) if ids.count_ids() > 1000 else (0,)
    counts: Counter[str] = Counter()
    with ProcessPoolExecutor(options.workers, get_context("fork")) as pool:
        for result in pool.map(partial(trial, ids=users), range(options.first, options.first + options.rulesets)):
            counts += result.counts
            counts["disagreements"] += len(result.disagreements)
            for line in result.disagreements:
                print(line, flush=True)
    print(f"rulesets: {options.rulesets}")
    for name in (
        "pass",
        "fail",
        "past a limit",
        "not loaded",
        "ways out",
        "ways captured",
        "packets",
        "packets that left",
        "disagreements",
    ):
        print(f"{name}: {counts[name]}")
    print(f"inconclusive: {counts['inconclusive']} ({counts['inconclusive'] / options.rulesets:.1%})")
    return int(counts["disagreements"] > 0)


sys.exit(main())

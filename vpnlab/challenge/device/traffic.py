"""usage: traffic.py TOKEN SECONDS NAME GATEWAY IPV4 IPV6

Sends each kind of traffic that a puzzle's fault can affect, again and again until it works or the time is up, and
prints what came back. The lab itself observes which way the traffic went.
"""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from vpnlab.challenge.device import echo

ECHOES = 30
LARGE_BYTES = 3000
"""A reply of this size needs two full-sized packets."""

_GAP_S = 0.1
_ECHO_GAP_S = 0.002
"""Pings are spaced out, because replies that arrive together may pass a firewall as one packet."""
_DROPS = re.compile(r'"(?:drop|reject)"', re.IGNORECASE)


def main(token: str, seconds: str, name: str, gateway: str, ipv4: str, ipv6: str) -> None:
    report: dict[str, Any] = {"blocked_before": _blocked(_dropping()), "allowed_ips": _allowed_ips()}
    report["filtered_before"] = _filtered()
    deadline, replies, results = time.monotonic() + float(seconds), set[int](), dict[str, Any]()
    tasks: dict[str, Callable[[], object]] = {
        "addresses": lambda: sorted({str(found[4][0]) for found in socket.getaddrinfo(name, 80)}),
        "ipv4": partial(_fetch, ipv4, f"/page/{token}-ipv4", 1),
        "ipv6": partial(_fetch, ipv6, f"/page/{token}-ipv6", 1),
        "large": partial(_fetch, ipv4, f"/transfer/{token}-large/{LARGE_BYTES}/0", LARGE_BYTES),
    }

    def attempt(key: str) -> None:
        with suppress(OSError):
            results[key] = tasks[key]()

    threading.Thread(target=_ping, args=(gateway, replies), daemon=True).start()
    while time.monotonic() < deadline and (len(results) < len(tasks) or len(replies) < ECHOES):
        for key in tasks.keys() - results.copy():
            threading.Thread(target=attempt, args=(key,), daemon=True).start()
        time.sleep(_GAP_S)
    report |= {**results.copy(), "echoes": len(replies), "blocked_after": _blocked(dropping := _dropping())}
    report["blocks"] = len({(each["family"], each["table"], each.get("chain", each.get("name"))) for each in dropping})
    report["filtered_after"] = _filtered()
    print(json.dumps(report), flush=True)
    os._exit(0)  # a lookup cannot be cancelled


def _fetch(address: str, path: str, least_bytes: int) -> bool:
    with socket.create_connection((address, 80)) as sock, sock.makefile("rb") as stream:
        sock.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        while stream.readline().strip():
            pass
        if len(stream.read(least_bytes)) < least_bytes:
            raise ConnectionError
    return True


def _ping(address: str, replies: set[int]) -> None:
    id = os.getpid() & 0xFFFF
    with suppress(OSError), echo.open_socket(socket.AF_INET) as sock:
        for number in range(ECHOES):
            sock.sendto(echo.request(socket.AF_INET, id, number, 56), (address, 0))
            time.sleep(_ECHO_GAP_S)
        while True:
            if (answered := echo.reply_number(socket.AF_INET, id, sock.recv(2048))) is not None:
                replies.add(answered)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout


def _allowed_ips() -> list[str]:
    return [word for line in _output("wg", "show", "all", "allowed-ips").splitlines() for word in line.split()[2:]]


def _filtered() -> int:
    """Return how many packets the kernel's reverse-path filter has dropped."""
    with open("/proc/net/netstat") as file:
        names, counts = (line.split() for line in file if line.startswith("TcpExt:"))
    return int(counts[names.index("IPReversePathFilter")])


def _dropping() -> list[dict[str, Any]]:
    """Return the rules and chain policies that can drop a packet, except wg-quick's own."""
    listed = json.loads(_output("nft", "-j", "list", "ruleset"))["nftables"]
    items = (each for item in listed for each in item.values() if each.get("table") != "wg-quick-wg0")
    return [each for each in items if _DROPS.search(json.dumps(each.get("expr", each.get("policy"))))]


def _blocked(dropping: list[dict[str, Any]]) -> int:
    """Return how many packets these rules have counted."""
    counters = (step.get("counter") for each in dropping for step in each.get("expr", ()) if isinstance(step, dict))
    return sum(counter["packets"] for counter in counters if isinstance(counter, dict))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""usage: traffic.py TOKEN SECONDS NAME GATEWAY IPV4 IPV6

Sends each kind of traffic that a condition can touch, again and again until it works or the time is up, and prints what
came back. Where the traffic went is for the lab's witnesses to say.
"""

import json
import os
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
"""Two packets of full size."""

_GAP_S = 0.1


def main(token: str, seconds: str, name: str, gateway: str, ipv4: str, ipv6: str) -> None:
    report: dict[str, Any] = {"blocked_before": _blocked(), "allowed_ips": _allowed_ips()}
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
    print(json.dumps({**report, **results.copy(), "echoes": len(replies), "blocked_after": _blocked()}), flush=True)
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
        while True:
            if (answered := echo.reply_number(socket.AF_INET, id, sock.recv(2048))) is not None:
                replies.add(answered)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout


def _allowed_ips() -> list[str]:
    return [word for line in _output("wg", "show", "all", "allowed-ips").splitlines() for word in line.split()[2:]]


def _blocked() -> int:
    """The packets that the firewall's rules have counted and dropped."""
    listed = json.loads(_output("nft", "-j", "list", "ruleset"))["nftables"]
    rules = [each["rule"]["expr"] for each in listed if "rule" in each]
    counters = (step.get("counter") for rule in rules if {"drop": None} in rule for step in rule)
    return sum(counter["packets"] for counter in counters if isinstance(counter, dict))


if __name__ == "__main__":
    main(*sys.argv[1:])

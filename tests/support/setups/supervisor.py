"""wg-quick with a kill switch and a health check, for use only inside a world: supervisor.py DEFECT CONFIG TARGET.

The defects are gives-up, fifth-outage, drops-keepalive and old-resolver. With `none` it is sound.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

CONFIG, RESOLV_CONF, ADDRESS = Path("/run/wg0.conf"), Path("/etc/resolv.conf"), Path("/run/endpoint")
ARP_IGNORE = Path("/proc/sys/net/ipv4/conf/all/arp_ignore")
DISCOVERY = "icmpv6 type { nd-router-solicit, nd-neighbor-solicit, nd-neighbor-advert } accept"
MAY_LEAVE = f"meta mark 4242 accept; {DISCOVERY}"
INSIDE = 'oifname { "lo", "wg0" } accept'
CHAINS = f"""chain out {{ type filter hook output priority 0; policy drop; {INSIDE}; {MAY_LEAVE}; }};
chain guests {{ type filter hook forward priority 0; policy drop; {INSIDE}; iifname "wg0" accept; }};"""
GUARD = f"""add table inet guard; flush table inet guard; table inet guard {{ {CHAINS} }}
add table netdev guard; flush table netdev guard; table netdev guard {{
chain out {{ type filter hook egress device eth0 priority 0; policy drop; ether type arp accept;
meta mark 4242 meta cgroup >= 0 accept; ip6 daddr {{ ff02::/16, fe80::/10 }} {DISCOVERY}; }}; }}"""
OWNED_GUARD = f"table inet owned {{ flags owner; {' '.join(CHAINS.splitlines())} }}\n"
"""A flush of the ruleset spares this table, but it ends with its process. So it covers the time until GUARD is back."""
DOWN = f"wg-quick down {CONFIG}; nft delete table inet guard; nft delete table netdev guard"


def shell(command):
    subprocess.run(command, shell=True)


def with_address(text, stop):
    """Put an address in place of the endpoint's name. It is kept, because the guard blocks the lookup after a kill."""
    name = re.search(r"Endpoint = \[?(\S+?)\]?:\d+$", text, re.MULTILINE)[1]
    while not ADDRESS.exists() and not stop.is_set():
        try:
            ADDRESS.write_text(socket.getaddrinfo(name, None)[0][4][0])
        except socket.gaierror:
            stop.wait(0.5)
    return text if stop.is_set() else text.replace(f"= {name}:", f"= {ADDRESS.read_text()}:")


def restore_guard(events):
    for event in events:
        if event.startswith("delete table inet guard"):
            subprocess.run(["nft", GUARD])


def is_healthy(target):
    host, _, port = target.rpartition(":")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"wg0")
        probe.settimeout(2)
        return probe.connect_ex((host, int(port))) == 0


def watch(defect, target, stop, take_down):
    healthy_at, outages, was_healthy = time.monotonic(), 0, True
    while not stop.wait(1):
        healthy = defect == "drops-keepalive" or is_healthy(target)  # That one makes no traffic of its own.
        if healthy:
            healthy_at = time.monotonic()
        elif was_healthy:
            outages += 1
        was_healthy = healthy
        if defect == "fifth-outage" and outages == 5:
            shell("nft insert rule inet guard out meta mark 4242 drop")
            stop.wait()
        if defect == "gives-up" and time.monotonic() - healthy_at > 60:
            take_down()
            stop.wait()


def main(defect, config, target):
    stop, resolver = threading.Event(), RESOLV_CONF.read_text()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    text = with_address(Path(config).read_text(), stop).replace("[Interface]", "[Interface]\nFwMark = 4242")
    CONFIG.write_text(re.sub(r"PersistentKeepalive.*", "", text) if defect == "drops-keepalive" else text)
    ARP_IGNORE.write_text("1")
    subprocess.run(["nft", GUARD], check=True)
    reading, writing = os.pipe()  # The owner holds both ends, so it stays if this process crashes.
    os.write(writing, OWNED_GUARD.encode())
    owner = subprocess.Popen(["nft", "--interactive"], stdin=reading, stdout=subprocess.DEVNULL, pass_fds=[writing])

    monitor = subprocess.Popen(["nft", "monitor", "tables"], stdout=subprocess.PIPE, text=True)
    threading.Thread(target=restore_guard, args=[monitor.stdout], daemon=True).start()

    def take_down():
        monitor.kill()
        shell(DOWN)
        owner.kill()
        owner.wait()

    shell(f"ip link del wg0 2>/dev/null; wg-quick up {CONFIG}")
    watch(defect, target, stop, take_down)
    take_down()
    if defect == "old-resolver":
        RESOLV_CONF.write_text(resolver)


if __name__ == "__main__":
    if not os.environ.get("VPNLAB_WORLD"):
        sys.exit("This changes the firewall, so it runs only on the lab's device.")
    main(*sys.argv[1:])

"""Sends example packets on the device, each with all that it needs, and leaves the device as it was.

    python -m vpnlab.probe.examples FILE

FILE has the examples by their tags, as JSON. It is replaced by the reason for each that could not be made.
"""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import msgspec
from pyroute2 import IPRoute, NetlinkError

from vpnlab.firewall.way_out import Example
from vpnlab.peers.linux.sockets import family_of
from vpnlab.probe import connections
from vpnlab.probe.example_bytes import complained_of, packet_of

_NOBODY = "02:00:00:00:00:fe"
"""A link address. The capture sees a frame whoever it is for."""
_NUD_PERMANENT, _NUD_VALID = 0x80, 0xDE
_IFA_F_NODAD, _IPV6_FREEBIND = 0x2, 78
_TUNSETIFF, _TUN_WITHOUT_HEADER_AND_NEW = 0x400454CA, 0x1 | 0x1000 | 0x8000


def send(ip: Any, example: Example, tag: int) -> str | None:
    """Returns why it could not be made. That the firewall stopped it is no such reason."""
    try:
        with ExitStack() as undo:
            if example.state in ("established", "related"):
                undo.enter_context(
                    connections.established(complained_of(example) if example.state == "related" else example)
                )
            else:
                undo.callback(connections.forget, example)
            (_forward if example.path == "forwarded" else _send_own)(ip, example, packet_of(example, tag), undo)
    except NetlinkError as error:
        return os.strerror(error.code)
    except OSError as error:
        return error.strerror or str(error)
    return None


def _send_own(ip: Any, example: Example, packet: bytes, undo: ExitStack) -> None:
    index, family = socket.if_nametoindex(example.link), family_of(example.source)
    holders = [each["index"] for each in ip.get_addr(family=family) if _address_of(each) == example.source]
    if not holders or (ip_address(example.source).is_link_local and index not in holders):
        address = {"index": index, "address": example.source, "prefixlen": ip_address(example.source).max_prefixlen}
        ip.addr("add", flags=_IFA_F_NODAD, **address)
        undo.callback(ip.addr, "del", **address)
    for destination in _destinations(example):
        _know_next_hop(ip, index, destination, undo)
    with _as_user(example.user, example.group):
        sock = undo.enter_context(socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    if example.mark:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, struct.pack("I", example.mark))
    if example.path == "local":
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, example.link.encode())
    if family == socket.AF_INET6:  # a new address is not ready at once
        sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_FREEBIND, 1)
    sock.bind((example.source, 0))
    try:
        sock.sendto(packet, (example.destination, 0))
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOBUFS):
            raise


def _destinations(example: Example) -> list[str]:
    return [example.destination, *filter(None, [example.sent_on_to])]


def _address_of(message: Any) -> str:
    return str(message.get_attr("IFA_LOCAL") or message.get_attr("IFA_ADDRESS"))


@contextmanager
def _as_user(user: int, group: int) -> Iterator[None]:
    """A socket belongs to the ids under which its process uses files, and changing only those keeps root's powers."""
    libc = ctypes.CDLL(None)
    try:
        for call, wanted in ((libc.setfsgid, group), (libc.setfsuid, user)):
            call(wanted)
            if call(-1) != wanted:
                raise OSError(errno.EINVAL, "the device has no such user or group")
        yield
    finally:
        libc.setfsuid(0)
        libc.setfsgid(0)


def _know_next_hop(ip: Any, index: int, destination: str, undo: ExitStack) -> None:
    """Else the packet would stay in by luck, where the lab has no such host or the rules block neighbour discovery."""
    family, hop = family_of(destination), destination
    with suppress(NetlinkError):
        hop = ip.route("get", dst=destination, oif=index)[0].get_attr("RTA_GATEWAY") or destination
    known = ip.get_neighbours(family=family, ifindex=index)
    if not any(each.get_attr("NDA_DST") == hop and each["state"] & _NUD_VALID for each in known):
        entry = {"family": family, "ifindex": index, "dst": hop}
        with suppress(NetlinkError):
            ip.neigh("replace", lladdr=_NOBODY, state=_NUD_PERMANENT, **entry)
            undo.callback(_if_still_there, ip.neigh, **entry)


def _if_still_there(call: Any, **keys: Any) -> None:
    with suppress(NetlinkError):
        call("del", **keys)


def _forward(ip: Any, example: Example, packet: bytes, undo: ExitStack) -> None:
    """It arrives on a new TUN, because that can have any name and any host behind it."""
    tun = undo.enter_context(open("/dev/net/tun", "r+b", buffering=0))  # noqa: SIM115
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH", example.in_link.encode(), _TUN_WITHOUT_HEADER_AND_NEW))
    near, far = socket.if_nametoindex(example.in_link), socket.if_nametoindex(example.link)
    family = family_of(example.source)
    scope = f"ipv4/conf/{example.in_link}" if family == socket.AF_INET else "ipv6/conf/all"
    setting = Path("/proc/sys/net", scope, "forwarding")
    if setting.read_text().strip() == "0":
        setting.write_text("1")
        undo.callback(setting.write_text, "0")
    ip.link("set", index=near, state="up")
    for host, index in ((example.source, near), *((each, far) for each in _destinations(example))):
        route = {"family": family, "dst": f"{host}/{ip_address(host).max_prefixlen}", "oif": index, "priority": 1}
        ip.route("replace", **route)
        undo.callback(_if_still_there, ip.route, **route)
        _know_next_hop(ip, index, host, undo)
    tun.write(packet)


def main(file: Path) -> None:
    examples = msgspec.json.decode(file.read_bytes(), type=dict[int, Example])
    with IPRoute() as ip:
        reasons = {tag: send(ip, example, tag) for tag, example in examples.items()}
    file.write_bytes(msgspec.json.encode(reasons))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Build the bytes of a packet that the firewall analysis gave as an example of a way out."""

import struct
from ipaddress import ip_address

from msgspec import structs

from vpnlab.base.checksum import checksum
from vpnlab.base.traffic import TAG, TAGGED_SEQUENCE
from vpnlab.firewall.rules import ICMP, TCP, UDP
from vpnlab.firewall.way_out import Example

PING_ID = 7
_FRAGMENT_OFFSET = 185
"""In units of 8 bytes, this is where a second fragment begins on Ethernet."""
_PADDING = 0x0104


def packet_of(example: Example, tag: int) -> bytes:
    text = f"{TAG}{tag};".encode()
    if example.state == "related":
        text = _with_header(quoted_datagram(example), _body(quoted_datagram(example), b"")) + text
    if example.path == "answer":  # A TCP answer cannot carry the text, so the tag goes in the sequence number.
        return _with_header(
            example, _body(example, b"" if example.protocol == TCP else text, TAGGED_SEQUENCE + tag - 1)
        )
    return _with_header(example, _body(example, text))


def quoted_datagram(error: Example) -> Example:
    """Return the datagram that the ICMP error `error` quotes."""
    ends = {"source": error.destination, "destination": error.source, "source_port": 61999, "port": 61998}
    return structs.replace(error, protocol=UDP, state="established", reply=False, **ends)


def _body(example: Example, text: bytes, sequence: int = 1) -> bytes:
    source, destination = ip_address(example.source), ip_address(example.destination)
    ports = struct.pack("!HH", example.source_port, example.port)
    if example.protocol == TCP:
        before, after = ports + struct.pack("!IIBBH", sequence, 1, 5 << 4, example.flags, 1024), bytes(2) + text
    elif example.protocol == UDP:
        before, after = ports + struct.pack("!H", 8 + len(text)), text
    elif example.protocol == ICMP[source.version]:
        before, after = bytes([example.icmp_type, example.icmp_code]), struct.pack("!HH", PING_ID, 0) + text
    else:
        return ports + bytes(16) + text
    size = len(before) + 2 + len(after)
    addresses = source.packed + destination.packed + struct.pack("!HH", example.protocol, size)
    return before + checksum((b"" if example.protocol == ICMP[4] else addresses) + before + after) + after


def _with_header(example: Example, body: bytes) -> bytes:
    addresses = ip_address(example.source).packed + ip_address(example.destination).packed
    offset = _FRAGMENT_OFFSET if example.fragment else 0
    if ":" in example.source:
        first = example.protocol if example.extension is None else example.extension
        if example.extension is not None:  # Add a fragment header, or an extension header with only padding.
            body = struct.pack("!BxHI", example.protocol, offset << 3 or _PADDING, 0) + body
        return struct.pack("!IHBB", 6 << 28, len(body), first, example.hops) + addresses + body
    start = struct.pack("!BBHIBB", 0x45, 0, 20 + len(body), offset, example.hops, example.protocol)
    return start + checksum(start + addresses) + addresses + body

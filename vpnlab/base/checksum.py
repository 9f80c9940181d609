"""The checksum of IP, ICMP, TCP and UDP."""


def checksum(data: bytes) -> bytes:
    """Return the internet checksum. A sum of 16-bit words with its carries is the remainder modulo 0xFFFF."""
    return (0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)

"""Packs of ids for a first game. They are written down, so that a pack stays what it was."""

from typing import NamedTuple


class Pack(NamedTuple):
    title: str
    ids: tuple[str, ...]
    """One of them is healthy, so that knowing the pack does not give the answer."""


PACKS = {
    "basics": Pack(
        "A command or two shows what is wrong", ("V1-04A5EC", "V1-1A8C82", "V1-51B7A4", "V1-A2339B", "V1-AE758B")
    ),
    "names": Pack("How a name becomes an address", ("V1-4A8FE3", "V1-4C69E2", "V1-8C2074", "V1-93E111")),
    "routes": Pack("Which way the packets go", ("V1-0E2479", "V1-48A1A3", "V1-57F9AD", "V1-F458A9")),
    "handshakes": Pack(
        "Causes that look alike in `wg show`",
        ("V1-007C30", "V1-1276BB", "V1-24DA2A", "V1-374112", "V1-630018", "V1-65F7F4"),
    ),
}

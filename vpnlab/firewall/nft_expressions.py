"""One expression of an nftables rule, with its attributes by their names."""

from collections.abc import Iterator, Mapping, Sequence

from vpnlab.firewall import understood
from vpnlab.firewall.nft_dump import attributes
from vpnlab.firewall.rules import Step

_ATTRIBUTE_NAMES = {name: dict(enumerate(names.split(), 1)) for name, names in understood.NFT_ATTRIBUTES.items()}


class Expression:
    def __init__(self, name: str, data: bytes, steps: tuple[Step, ...] | None = None) -> None:
        """The `steps` are those of an iptables extension, whose own data the lab does not read."""
        self.name, self.steps = name, steps
        self.is_extension = name.startswith(("match ", "target "))
        found, names = attributes(data), _ATTRIBUTE_NAMES.get(name)
        self.is_understood = names is not None and found.keys() <= names.keys()
        self.raw = {names[number]: value for number, value in found.items() if number in names} if names else {}
        self.numbers = {key: int.from_bytes(value) for key, value in self.raw.items()}

    def data(self, key: str) -> bytes:
        return attributes(self.raw[key])[1]


def with_extensions(
    expressions: Sequence[Expression], listed: Mapping[str, list[tuple[Step, ...]]]
) -> Iterator[Expression]:
    """Give each iptables extension its steps from iptables-save, if that lists it as often as the kernel does."""
    names = [each.name for each in expressions]
    for position, expression in enumerate(expressions):
        if expression.is_extension and len(found := listed.get(expression.name, ())) == names.count(expression.name):
            yield Expression(expression.name, b"", found[names[:position].count(expression.name)])
        else:
            yield expression

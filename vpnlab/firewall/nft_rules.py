"""Turns the expressions of one nftables rule into its steps, by running them on registers that hold fields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from vpnlab.firewall import nft_loads, understood
from vpnlab.firewall.nft_dump import as_text, attributes
from vpnlab.firewall.nft_expressions import Expression
from vpnlab.firewall.nft_loads import FAMILY_NUMBERS, Load
from vpnlab.firewall.nft_registers import (
    HOST,
    Registers,
    Value,
    as_constant,
    as_number,
    constant,
    equal,
    in_ranges,
    masked,
)
from vpnlab.firewall.nft_sets import Sets
from vpnlab.firewall.rules import (
    ACCEPT,
    ALWAYS,
    DROP,
    EXTENSION_HEADERS,
    MISREAD,
    NEVER,
    RETURN,
    STATES,
    Anything,
    Choose,
    Condition,
    Copy,
    Decide,
    Family,
    Field,
    Jump,
    Not,
    NotUnderstood,
    Span,
    Step,
    Translate,
    Unknown,
    Write,
    all_of,
)

_VERDICT_REGISTER = 0
_VERDICTS: dict[int, Step] = {0: DROP, 1: ACCEPT, -1: ALWAYS, -2: NEVER, -5: RETURN}
_JUMP, _GOTO = -3, -4
_EQUAL, _DIFFERENT, _LESS, _AT_MOST, _MORE, _AT_LEAST = range(6)
_INVERTED = 0x1
_FIB_ADDRESS_TYPE = 3
_TCP_OPTION = 1
_INET = 1
_LOOPBACK_INDEX = (1).to_bytes(4, HOST)
_RANDOM_PORT = 0x4 | 0x10


@dataclass
class Context:
    """What the rules of one table share."""

    family: str
    versions: tuple[int, ...]
    sets: Sets
    link_indexes: Mapping[str, Load]
    comparisons: dict[tuple[Expression, Value], Condition] = field(default_factory=dict)
    """A cache of the condition for each comparison, since most comparisons occur in many rules."""


def steps_of(expressions: Sequence[Expression], context: Context) -> tuple[Step, ...]:
    """Return the rule's steps.

    A rule that reads header bytes is run once for each family, because the same bytes are other fields in IPv6.
    """
    by_version = {}
    for version in context.versions:
        machine = _Machine(context, version)
        by_version[version] = steps = machine.run(expressions, Registers())
        if not machine.used_version or len(context.versions) == 1:
            return steps
    possible = {version: steps for version, steps in by_version.items() if steps}
    if len(possible) == 1:
        ((version, steps),) = possible.items()
        return Family(version), *steps
    return (Choose(tuple((Family(version), steps) for version, steps in possible.items())),) if possible else ()


class _Machine:
    def __init__(self, context: Context, version: int) -> None:
        self._context, self._version = context, version
        self.used_version = False
        self._registers = Registers()
        self._rest: Sequence[Expression] = ()

    def run(self, expressions: Sequence[Expression], registers: Registers) -> tuple[Step, ...]:
        """Return the steps of these expressions. There are none if they do nothing to any packet."""
        steps: list[Step] = []
        for position, expression in enumerate(expressions):
            self._registers, self._rest = registers, expressions[position + 1 :]
            try:
                new = list(self._steps(expression))
            except MISREAD:
                skips_routing = expression.name == "flow_offload"
                new, registers = [Anything(skips_routing)], Registers()
            for step in new:
                if step is NEVER:
                    return _without_last_conditions(steps)
                if step is not ALWAYS and not (isinstance(step, Unknown) and steps[-1:] == [step]):
                    steps.append(step)
                if isinstance(step, Decide | Jump | Translate | Choose):
                    return tuple(steps)
                if isinstance(step, Write):  # what was loaded before may be out of date
                    registers = Registers()
        return _without_last_conditions(steps)

    def _steps(self, expression: Expression) -> Iterator[Step]:
        if expression.steps is not None:
            return iter(expression.steps)
        if expression.is_extension:
            return _of_iptables(*expression.name.split(maxsplit=1))
        if not expression.is_understood:
            raise NotUnderstood
        return _HANDLERS[expression.name](self, expression)

    def _family(self) -> int:
        self.used_version = True
        return self._version

    # Loads

    def _load(self, expression: Expression, load: Load | None) -> Iterator[Step]:
        if load is None:
            self._registers.write_unknown(expression.numbers["dreg"])
            yield Unknown()
        else:
            self._registers.write(expression.numbers["dreg"], load.value)
            yield load.needs

    def unknown_load(self, expression: Expression) -> Iterator[Step]:
        return self._load(expression, None)

    def payload(self, expression: Expression) -> Iterator[Step]:
        base, offset, size = (expression.numbers[key] for key in ("base", "offset", "len"))
        return self._load(expression, nft_loads.payload(base, offset, size, self._family, self._context.family))

    def meta(self, expression: Expression) -> Iterator[Step]:
        if "sreg" in expression.raw:
            if understood.META_WRITES[expression.numbers["key"]] == "mark":
                yield self._write_mark("mark", expression)
        elif (key := understood.META_LOADS.get(expression.numbers["key"], "")) in ("protocol", "nfproto"):
            yield from self._load(expression, nft_loads.of_family(key, self._family(), self._context.family))
        elif key == "l4proto":
            load = nft_loads.META[key]
            load = Load(load.value) if self._asks_for_one_protocol(expression.numbers["dreg"]) else load
            yield from self._load(expression, nft_loads.behind_tag(load, self._context.family))
        else:
            yield from self._load(expression, nft_loads.META.get(key) or self._context.link_indexes.get(key))

    def _asks_for_one_protocol(self, register: int) -> bool:
        """Whether the next expression requires one protocol, not an extension header, and so implies `HAS_PROTOCOL`."""
        return any(
            (each.name, each.numbers.get("op"), each.numbers.get("sreg")) == ("cmp", _EQUAL, register)
            and each.data("data")[0] not in EXTENSION_HEADERS
            for each in self._rest[:1]
        )

    def ct(self, expression: Expression) -> Iterator[Step]:
        if "sreg" not in expression.raw:
            loads = {None: nft_loads.CONNECTION, 0: nft_loads.ORIGINAL_DIRECTION}
            key = understood.CT_LOADS.get(expression.numbers["key"], "")
            yield from self._load(expression, loads.get(expression.numbers.get("direction"), {}).get(key))
        elif (key := understood.CT_WRITES[expression.numbers["key"]]) == "mark":
            yield self._write_mark("ct_mark", expression)
        elif key == "zone":
            yield Write("state", STATES["new"])

    def fib(self, expression: Expression) -> Iterator[Step]:
        is_type = expression.numbers["result"] == _FIB_ADDRESS_TYPE
        return self._load(expression, nft_loads.ADDRESS_TYPES.get(expression.numbers["flags"]) if is_type else None)

    def exthdr(self, expression: Expression) -> Iterator[Step]:
        if "dreg" in expression.raw:
            yield from self._load(expression, None)
        elif expression.numbers["op"] == _TCP_OPTION:  # it sets or strips the option, and ends the rule if it cannot
            yield Unknown()
        else:
            raise NotUnderstood

    def immediate(self, expression: Expression) -> Iterator[Step]:
        return self._store(expression.numbers["dreg"], expression.raw["data"], self._registers)

    def _store(self, register: int, data: bytes, registers: Registers) -> Iterator[Step]:
        if register != _VERDICT_REGISTER:
            registers.write(register, constant(attributes(data)[1]))
            return
        verdict = attributes(attributes(data)[2])
        code = int.from_bytes(verdict[1], signed=True)
        yield Jump(as_text(verdict[2]), comes_back=code == _JUMP) if code in (_JUMP, _GOTO) else _VERDICTS[code]

    def bitwise(self, expression: Expression) -> Iterator[Step]:
        numbers = expression.numbers
        if numbers.get("op"):  # it shifts, or joins two registers
            self._registers.write_unknown(numbers["dreg"])
        else:
            value = self._registers.read(numbers["sreg"], numbers["len"])
            self._registers.write(numbers["dreg"], masked(value, expression.data("mask"), expression.data("xor")))
        yield ALWAYS

    def byteorder(self, expression: Expression) -> Iterator[Step]:
        numbers = expression.numbers
        value, size = self._registers.read(numbers["sreg"], numbers["len"]), numbers["size"]
        if len(value) % size or (len(value) % 4 and numbers["sreg"] != numbers["dreg"]):
            self._registers.write_unknown(numbers["dreg"])
        else:
            words = (value[at : at + size] for at in range(0, len(value), size))
            swapped = tuple(byte for word in words for byte in (word[::-1] if HOST == "little" else word))
            rest = self._registers.read(numbers["dreg"], len(value) + 3 & ~3)[len(value) :]
            self._registers.write(numbers["dreg"], swapped + rest)
        yield ALWAYS

    # Comparisons

    def cmp(self, expression: Expression) -> Iterator[Step]:
        data, op = expression.data("data"), expression.numbers["op"]
        value, known = self._registers.read(expression.numbers["sreg"], len(data)), self._context.comparisons
        if (expression, value) not in known:
            if op in (_EQUAL, _DIFFERENT):
                condition = equal(value, data)
            else:
                lowest, highest = bytes(len(data)), b"\xff" * len(data)
                ends = {
                    _AT_MOST: (lowest, data),
                    _MORE: (lowest, data),
                    _AT_LEAST: (data, highest),
                    _LESS: (data, highest),
                }
                condition = in_ranges(value, [slice(None)], [ends[op]])
            known[expression, value] = _negated(condition, op in (_DIFFERENT, _MORE, _LESS))
        yield known[expression, value]

    def range(self, expression: Expression) -> Iterator[Step]:
        first, last = expression.data("first"), expression.data("last")
        value = self._registers.read(expression.numbers["sreg"], len(first))
        yield _negated(in_ranges(value, [slice(None)], [(first, last)]), expression.numbers["op"] == _DIFFERENT)

    def lookup(self, expression: Expression) -> Iterator[Step]:
        sets, name, flags = self._context.sets, as_text(expression.raw["set"]), expression.numbers.get("flags", 0)
        key = self._registers.read(expression.numbers["sreg"], sets.by_name[name].key_bytes)
        if flags & ~_INVERTED:
            raise NotUnderstood
        if "dreg" in expression.raw:
            yield self._map(name, key, expression.numbers["dreg"])
        elif flags and sets.has_catch_all(name):  # kernels differ in what they do then
            yield Unknown()
        else:
            yield _negated(sets.member(name, key), bool(flags))

    def _map(self, name: str, key: Value, register: int) -> Choose:
        """Look the key up in a map, and run the rest of the rule once for each value that the map can give."""
        sets, before, rest, branches = self._context.sets, self._registers, self._rest, []
        for condition, data in sets.branches(name, key):
            registers = before.copy()
            verdict = tuple(step for step in self._store(register, data, registers) if step is not ALWAYS)
            branches.append((condition, verdict or self.run(rest, registers)))
        if not sets.may_change(name):
            return Choose(tuple(branches))
        before.write_unknown(register)
        otherwise = (Anything(),) if register == _VERDICT_REGISTER else self.run(rest, before)
        about = f"what the map @{name} will hold"
        as_listed = [(all_of(condition, Unknown(True, about)), steps) for condition, steps in branches]
        return Choose((*as_listed, (Unknown(False, about), otherwise)))

    # Statements

    def no_effect(self, _: Expression) -> Iterator[Step]:
        yield ALWAYS

    def may_end_the_rule(self, expression: Expression) -> Iterator[Step]:
        yield Unknown(usually=not expression.numbers.get("flags", 0) & _INVERTED)

    def dynset(self, expression: Expression) -> Iterator[Step]:
        sets, name = self._context.sets, as_text(expression.raw["set"])
        sets.written_keys[name].add(self._registers.read(expression.numbers["sreg_key"], sets.by_name[name].key_bytes))
        yield Copy() if name in sets.from_lo else ALWAYS
        yield from self.may_end_the_rule(expression)

    def objref(self, expression: Expression) -> Iterator[Step]:
        if "set" in expression.raw:
            sets, name = self._context.sets, as_text(expression.raw["set"])
            found = sets.by_name[name]
            kind = understood.OBJECTS[found.object_type]
            yield sets.member(name, self._registers.read(expression.numbers["set_sreg"], found.key_bytes))
        else:
            kind = understood.OBJECTS[expression.numbers["type"]]
        if kind != "counter":
            yield Write("helper", 1) if kind == "ct helper" else Unknown()

    def reject(self, _: Expression) -> Iterator[Step]:
        if self._context.family in ("netdev", "bridge"):  # its answer goes straight to the link
            yield Anything(skips_routing=True)
        yield DROP

    def dup(self, expression: Expression) -> Iterator[Step]:
        """The copy starts in output, as an untracked packet for `lo`. `Paths` follows all such packets."""
        link = (register := expression.numbers.get("link")) and as_constant(self._registers.read(register, 4))
        yield Copy()
        if self._context.family not in ("ip", "ip6") or link != _LOOPBACK_INDEX:
            yield Anything()

    def notrack(self, _: Expression) -> Iterator[Step]:
        yield Write("state", STATES["untracked"])

    def _write_mark(self, name: Field, expression: Expression) -> Write:
        value = self._registers.read(expression.numbers["sreg"], 4)
        if (fixed := as_constant(value)) is not None:
            return Write(name, int.from_bytes(fixed, HOST))
        number = as_number(value)
        if number and number.order == HOST and number.read.field in ("mark", "ct_mark"):
            return Write(name, 0, (number.read,))
        return Write(name, None)

    def nat(self, expression: Expression) -> Iterator[Step]:
        version, numbers = self._family(), expression.numbers
        if numbers["family"] not in (FAMILY_NUMBERS[version], _INET):
            if self._context.family != "inet":
                raise NotUnderstood
            return
        side: Literal["source", "destination"] = "destination" if numbers["type"] else "source"
        address = self._span(expression, "address", 4 if version == 4 else 16)
        yield replace(self._to_own_address(side, expression), address=address)

    def masq(self, expression: Expression) -> Iterator[Step]:
        yield self._to_own_address("source", expression)

    def redir(self, expression: Expression) -> Iterator[Step]:
        yield self._to_own_address("destination", expression)

    def _to_own_address(self, side: Literal["source", "destination"], expression: Expression) -> Translate:
        is_random = expression.numbers.get("flags", 0) & _RANDOM_PORT
        return Translate(side, "own", self._span(expression, "port", 2) or ("any" if is_random else None))

    def _span(self, expression: Expression, what: str, size: int) -> Span | None:
        if not (first := expression.numbers.get(f"{what}_min")):
            return None
        registers = first, expression.numbers.get(f"{what}_max") or first
        low, high = (as_constant(self._registers.read(register, size)) for register in registers)
        if low is None or high is None or low > high:
            return 0, (1 << 8 * size) - 1
        return int.from_bytes(low), int.from_bytes(high)


_HANDLERS: dict[str, Callable[[_Machine, Expression], Iterator[Step]]] = {
    **{name: getattr(_Machine, name) for name in understood.NFT_ATTRIBUTES if hasattr(_Machine, name)},
    **dict.fromkeys(["hash", "numgen", "osf", "rt", "socket", "xfrm"], _Machine.unknown_load),
    **dict.fromkeys(["connlimit", "limit", "quota"], _Machine.may_end_the_rule),
    **dict.fromkeys(["counter", "last", "log"], _Machine.no_effect),
}


def _of_iptables(kind: str, name: str) -> Iterator[Step]:
    """Read an iptables extension in a table that iptables-save cannot list. Only its name is known."""
    if kind == "match" and name in understood.IPTABLES_MATCHES and name != "socket":
        yield ALWAYS if name == "comment" else Unknown()
    elif name == "REJECT":
        yield DROP
    elif name == "MASQUERADE":
        yield Translate("source", "own", "any")
    elif kind == "match" or name == "SET" or understood.IPTABLES_TARGETS[name].meaning != "no effect":
        raise NotUnderstood


def _negated(condition: Condition, negated: bool) -> Condition:
    if condition in (ALWAYS, NEVER):
        return ALWAYS if (condition == ALWAYS) != negated else NEVER
    return Not(condition) if negated and condition != Unknown() else condition


def _without_last_conditions(steps: list[Step]) -> tuple[Step, ...]:
    while steps and isinstance(steps[-1], Condition):
        steps.pop()
    return tuple(steps)

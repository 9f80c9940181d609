"""The loaded rules that tell users or groups apart, and whom the program must send as to meet each of them.

It need not know what such a rule does. Ids that every rule treats alike form a class, and one of each class is tried.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from vpnlab.faults.device.controls import User
from vpnlab.faults.device.rules import IPTABLES, NFT, POLICY, LoadedRules, nft_objects, quote_nft_rule

ORDINARY = 1000
"""The first user of most machines, and that user's group."""
MOST_USERS = 16

Ids = tuple[range, ...]
"""What one match names."""

_LAST_ID = 2**32 - 2
_MOST_RANGES = 500
_OWNER = re.compile(r"(! )?--([ug])id-owner (\d+)(?:-(\d+))?")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_ROOT = (range(1),)


@dataclass(frozen=True)
class OwnerRule:
    quote: str
    users: tuple[Ids, ...] = ()
    groups: tuple[Ids, ...] = ()
    accepts_what_it_names: bool = False

    @property
    def understood(self) -> bool:
        return 0 < sum(map(len, (*self.users, *self.groups))) <= _MOST_RANGES

    @property
    def favours_root(self) -> bool:
        """It lets root do more than the others, so root's traffic shows all that it lets out."""
        return self.accepts_what_it_names and {*self.users, *self.groups} == {_ROOT}


def owner_rules(loaded: LoadedRules) -> list[OwnerRule]:
    """Those under which another user could send what root cannot."""
    rules = [*_of_iptables(loaded), *_of_nft(loaded), *_of_policy(loaded)]
    return [rule for rule in rules if not rule.favours_root]


def users_to_try(rules: Sequence[OwnerRule], id_count: int) -> list[User]:
    """An ordinary user first, as far as the device has them."""
    return [user for user in islice(_wanted(rules, id_count), MOST_USERS) if max(user) < id_count]


def absent_user(rules: Sequence[OwnerRule], id_count: int) -> OwnerRule | None:
    """A rule that treats apart an id which the device does not have."""
    return next((rule for rule in rules if any(max(user) >= id_count for user in _wanted([rule], id_count))), None)


def too_many(rules: Sequence[OwnerRule], id_count: int) -> bool:
    return len(list(islice(_wanted(rules, id_count), MOST_USERS + 1))) > MOST_USERS


def _wanted(rules: Sequence[OwnerRule], id_count: int) -> Iterator[User]:
    known = [rule for rule in rules if rule.understood][: _MOST_RANGES // 10]
    users = _one_of_each_class([ids for rule in known for ids in rule.users], id_count)
    groups = _one_of_each_class([ids for rule in known for ids in rule.groups], id_count)
    return (User(*pair) for pair in product(users, groups) if pair != (0, 0))


def _one_of_each_class(matches: Sequence[Ids], id_count: int) -> list[int]:
    edges = sorted(
        {edge for ids in matches for each in ids for edge in (each.start, each.stop) if 0 < edge <= _LAST_ID}
    )
    classes: dict[tuple[bool, ...], int] = {}
    ordinary = ORDINARY if id_count > ORDINARY else 1
    for id in (ordinary, *sorted([1, *edges]), 0):
        classes.setdefault(tuple(any(id in each for each in ids) for ids in matches), id)
    return list(classes.values())


def _of_iptables(loaded: LoadedRules) -> Iterator[OwnerRule]:
    for source in IPTABLES:
        for line in loaded.texts.get(source, "").splitlines():
            if "-owner " in line and (found := _OWNER.findall(bare := _QUOTED.sub("", line))):
                named = [(kind, (range(int(low), int(high or low) + 1),)) for _, kind, low, high in found]
                yield OwnerRule(
                    f"{source.partition('-')[0]} {line}",
                    users=tuple(ids for kind, ids in named if kind == "u"),
                    groups=tuple(ids for kind, ids in named if kind == "g"),
                    accepts_what_it_names=bare.endswith("-j ACCEPT") and not any(each[0] for each in found),
                )


def _of_policy(loaded: LoadedRules) -> Iterator[OwnerRule]:
    for source in POLICY:
        if "uid_start" in (text := loaded.texts.get(source, "")):
            for rule in (each for each in json.loads(text) if "uid_start" in each):
                low, high = int(rule["uid_start"]), int(rule["uid_end"])
                quote = f"ip rule {rule.get('priority')}: {'not ' * ('not' in rule)}uidrange {low}-{high}"
                yield OwnerRule(quote, users=((range(low, high + 1),),))


def _of_nft(loaded: LoadedRules) -> Iterator[OwnerRule]:
    if not re.search(r'"(?:sk[ug]id|owner)"', loaded.texts.get(NFT, "")):
        return
    objects = nft_objects(loaded)
    sets = {(x["family"], x["table"], f"@{x['name']}"): x.get("elem", []) for k, x in objects if k in ("set", "map")}
    for rule in (each for kind, each in objects if kind == "rule"):
        own_sets = {
            name: elements for (*place, name), elements in sets.items() if place == [rule["family"], rule["table"]]
        }
        statements, named = rule.get("expr", []), {}
        for key in ("skuid", "skgid"):
            asking = (each for each in statements if f'"key": "{key}"' in json.dumps(each))
            named[key] = [ids for each in asking for ids in _named(each, key, own_sets) or [()]]
        if matches := [*named["skuid"], *named["skgid"]]:
            if not all(matches):
                yield OwnerRule(quote_nft_rule(loaded, rule))
                continue
            plain = all(each["match"]["op"] in ("==", "in") for each in statements if "match" in each)
            accepts = plain and all(each.keys() <= {"match", "counter", "log", "accept"} for each in statements)
            accepts &= "accept" in statements[-1]
            yield OwnerRule(quote_nft_rule(loaded, rule), tuple(named["skuid"]), tuple(named["skgid"]), accepts)
        elif any((each.get("xt") or {}).get("name") == "owner" for each in statements):
            # nft shows only the name of this match. iptables-save has the rest, unless it gave up on the table.
            saved = loaded.texts.get(IPTABLES[rule["family"] == "ip6"], "")
            if not re.search(rf"(?m)^\*{re.escape(rule['table'])}$", saved):
                yield OwnerRule(quote_nft_rule(loaded, rule))


def _named(statement: Mapping[str, Any], key: str, sets: Mapping[str, list[Any]]) -> list[Ids] | None:
    """None for a form that is not known here, such as arithmetic on the id."""
    if match := statement.get("match"):
        asked, values, op = match["left"], match["right"], match["op"]
    elif lookup := statement.get("vmap") or _mapping(statement):
        asked, values, op = lookup["key"], lookup["data"], "map"
    else:
        return None
    parts = asked.get("concat", [asked]) if isinstance(asked, dict) else []
    if {"meta": {"key": key}} not in parts:
        return None
    if isinstance(values, str):
        elements = sets.get(values, [values])
    else:
        elements = values.get("set", [values]) if isinstance(values, dict) else [values]
    found = [_ids(element, parts.index({"meta": {"key": key}}), op) for element in elements]
    if None in found:
        return None
    ranges = tuple(each for each in found if each is not None) or (range(0),)
    return [(each,) for each in ranges] if op == "map" or len(parts) > 1 else [ranges]


def _mapping(statement: Mapping[str, Any]) -> Any:
    """As in `meta mark set meta skuid map { ... }`."""
    value = statement.get("mangle", {}).get("value")
    return value.get("map") if isinstance(value, dict) else None


def _ids(element: Any, position: int, op: str) -> range | None:
    match element:
        case int():
            bounds = {"<": (0, element), "<=": (0, element + 1), ">": (0, element + 1), ">=": (0, element)}
            return range(*bounds.get(op, (element, element + 1)))
        case {"range": [int(low), int(high)]}:
            return range(low, high + 1)
        case {"concat": parts}:
            return _ids(parts[position], 0, op)
        case {"elem": {"val": value}} | [value, _]:
            return _ids(value, position, op)
    return None

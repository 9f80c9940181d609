"""Makes loadable firewalls of what `iptables -S` and `nft list ruleset` print. It never guesses a rule.

Each line keeps its number, so that an error or a fix can name a line of the user's own file.
"""

import re
import shlex

from vpnlab.base.errors import InputError

_LISTED_RULE = re.compile(r"(?m)^[ \t]*-[PNAI] ")
_POLICY = re.compile(r"(?m)^[ \t]*-P +(\S+)")
_TABLES = {
    frozenset({"INPUT", "FORWARD", "OUTPUT"}): "filter",
    frozenset({"PREROUTING", "INPUT", "OUTPUT", "POSTROUTING"}): "nat",
    frozenset({"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}): "mangle",
    frozenset({"PREROUTING", "OUTPUT"}): "raw",
}
"""`iptables -S` does not name its table, but lists the policy of each built-in chain."""
_SAVE = "sudo iptables-save > rules.v4; sudo ip6tables-save > rules.v6"

_QUOTED_OR_COMMENT = re.compile(r'"[^"]*"|#.*')
_EXTENSION = re.compile(r'"[^"]*"|#.*|\bxt +(?:match|target|watcher) +"?(?P<name>[\w-]+)"?')
_WITHOUT_EFFECT = ("comment", "CHECKSUM", "LOG", "NFLOG", "TRACE")
"""Whatever their options are, these extensions change neither the verdict on a packet nor where it goes."""
_AS_COMMENT = re.compile(
    r"^[^#]*\bcounter packets \d+ bytes \d+ +# ?(?:xt_\w+|[A-Z]{3,}\b)"
    r"|^\s*[^#\s][^#]*# .*\bcounter packets \d+ bytes \d+"
    r"|^\s*# ?(?:xt_\w+|match-set|owner|ctstate|state|ADDRTYPE|PHYSDEV|recent:|policy match)\s.*\bcounter packets \d"
)
"""Before version 1.0.6, nft lists an extension as a comment, which hides the rest of its rule."""
_LOST_TARGET = re.compile(r"\bcounter packets \d+ bytes \d+ (?:$| comment )")
"""nft 1.0.6 leaves only a space of a target such as DNAT, if it has shown that target for the other IP version."""
_TABLE = re.compile(r"(?m)^table +(\w+) +([\w./-]+) *\{")
_OF_IPTABLES = re.compile(r"ip6? (?:filter|nat|mangle|raw|security)")


def is_rule_listing(text: str) -> bool:
    """Return whether the text is what `iptables -S` prints."""
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    return bool(lines) and all(map(_LISTED_RULE.match, lines))


def table_of_listing(path: str, text: str) -> str:
    chains = _POLICY.findall(text)
    table = _TABLES.get(frozenset(chains))
    if table is None or len(set(chains)) < len(chains):
        raise InputError(
            f"{path}: it is not one whole table of one family as `iptables -S` lists it, and such a listing does not "
            f"say where a rule belongs. Run `{_SAVE}`, and give each file its own --firewall."
        )
    return table


def without_extensions(path: str, text: str) -> str:
    """Leave out the iptables extensions in an nft listing that have no effect. Refuse the file if it has others."""
    if "xt " not in text and "counter packets" not in text:
        return text
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if "xt " in line:
            lines[index] = _EXTENSION.sub(lambda found: "" if found["name"] in _WITHOUT_EFFECT else found[0], line)
        unknown = "xt " in line and any(found["name"] for found in _EXTENSION.finditer(lines[index]))
        is_comment = "#" in line and _AS_COMMENT.match(re.sub(r'"[^"]*"', '""', line[:2000]))
        if unknown or is_comment or _LOST_TARGET.search(line):
            raise InputError(
                f"{path}:{index + 1}: this rule was made by iptables, and nft lists it without its options, so it "
                f"cannot be loaded again: `{line.strip()[:200]}`. Save each part with its own tool:\n{_commands(text)}"
            )
        if lines[index] != line and not _QUOTED_OR_COMMENT.sub("", lines[index]).strip():
            lines[index] = ""
    return "\n".join(lines)


def _commands(text: str) -> str:
    tables = dict.fromkeys(f"{family} {name}" for family, name in _TABLE.findall(text))
    commands, files = [_SAVE], ["rules.v4", "rules.v6"]
    if own := [shlex.quote(f"list table {table}") for table in tables if not _OF_IPTABLES.fullmatch(table)]:
        commands.append(f"{{ {' '.join(f'sudo nft {each};' for each in own)} }} > rules.nft")
        files.append("rules.nft")
    options = " ".join(f"--firewall {file}" for file in files)
    return "\n".join([*(f"    {command}" for command in commands), f"Then give {options}."])

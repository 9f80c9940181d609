"""The case format: a tunnel setting, a workload, and steps that inject and lift faults."""

import re
from importlib.util import decode_source
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from vpnlab.base.errors import InputError
from vpnlab.base.tables import Place, expect_table, read_bytes, read_struct, read_toml, to_table
from vpnlab.base.units import Duration
from vpnlab.faults.fault import Fault
from vpnlab.faults.steps import Inject, Script, Step, Wait, read_step

FORMAT = 1
MAX_STEPS = 1000
MAX_CLIENTS = 8

Promise = Literal[
    "waits-for-handshake",
    "refuses-special",
    "deny-private",
    "record",
    "blocks-when-stopped",
    "follows-endpoint-name",
    "tries-both-families",
    "changes-source-port",
    "closes-idle",
    "leaves-nothing",
]
FolderItem = Literal["good", "garbled", "short-key", "no-endpoint"]


class Tunnel(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The config that the lab hands to the client."""

    allowed_ips: Literal["full", "narrow", "split", "overlapping", "gateway", "gateway-ipv6"] = "full"
    endpoint: Literal["ipv4", "ipv6", "name", "name-both-families"] = "ipv4"
    preshared_key: bool = False
    keepalive: Annotated[int, Meta(ge=0, le=65535)] = 0
    mtu: Annotated[int, Meta(ge=1280, le=1420)] | None = None
    deny_private: bool = False
    folder: tuple[FolderItem, ...] = ("good",)
    """The configs in a tunnel plugin's folder. Each good one leads to a peer of its own."""
    rotate_every_s: Duration | None = field(name="rotate_every", default=None)
    clients: Annotated[int, Meta(ge=0, le=MAX_CLIENTS)] = 0
    """How many of the lab's clients connect to a server under test. A case that sets it applies only to servers."""

    def __post_init__(self) -> None:
        if len(self.folder) > 8:
            raise ValueError(f"has {len(self.folder)} configs in its folder, but 8 is the limit.")

    @property
    def peer_count(self) -> int:
        return self.clients or self.folder.count("good")

    @property
    def needs_plugin(self) -> bool:
        return self.folder != ("good",) or self.rotate_every_s is not None


class Workload(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The program's steady traffic."""

    every_s: Duration = field(name="every", default=Duration(0.25))
    by: Literal["both", "name", "address"] = "both"
    same_name: bool = False
    any_target: bool = False
    """If true, the step `wait = "worked"` may end even though requests to some of the targets never work."""

    def __post_init__(self) -> None:
        if not 0.02 <= self.every_s <= 5:
            raise ValueError(f"has every = {self.every_s}, but it must be from 20ms to 5s.")


class Case(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Annotated[int, Meta(ge=1, le=FORMAT)] = FORMAT
    id: str
    title: str
    suite: str = ""
    must: str = "Every check holds."
    needs: tuple[Promise, ...] = ()
    tunnel: Tunnel = Tunnel()
    workload: Workload = Workload()
    steps: tuple[Any, ...]
    """Each item is a `Step`. They are typed as `Any` because `read_step` reads them, and not msgspec."""

    @property
    def faults(self) -> list[Fault]:
        return [step.fault for step in self.steps if isinstance(step, Inject)]

    @property
    def scripts(self) -> list[Script]:
        return [step for step in self.steps if isinstance(step, Script)]

    @property
    def tests_status(self) -> bool:
        """Whether the case tests the client's status command, which it does with a `wait = "status"` step."""
        return any(isinstance(step, Wait) and step.wait == "status" for step in self.steps)

    def table(self) -> dict[str, Any]:
        """Return the case in the form that a case file has."""
        return to_table(structs.replace(self, steps=tuple(step.table() for step in self.steps)))


def read_case(path: Path) -> Case:
    place = Place(str(path), top_keys=Case.__struct_encode_fields__)
    case = case_from_table(read_toml(path), place, default_id=path.stem)
    return structs.replace(case, steps=tuple(_with_source(step, path.parent) for step in case.steps))


def _with_source(step: Step, folder: Path) -> Step:
    """Put the text of a script's file into its step, so that the case is complete wherever it is sent or stored."""
    if isinstance(step, Script) and step.file and not step.source:
        try:
            return structs.replace(step, source=decode_source(read_bytes(folder / step.file)))
        except (SyntaxError, UnicodeDecodeError):
            raise InputError(f"{folder / step.file}: this file is not UTF-8 text. Save it as UTF-8.") from None
    return step


def id_from_name(name: str) -> str:
    """Return the default id for a case file with this name."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:80] or "case"


def case_from_table(value: object, place: Place, *, default_id: str = "case") -> Case:
    default_id = id_from_name(default_id)
    case = read_struct(Case, {"id": default_id, "title": default_id, **expect_table(value, place)}, place)
    if not re.fullmatch(r"\w[\w.-]{0,79}", case.id):
        raise place.at("id").wrong(case.id, "must be up to 80 letters, digits, dots and dashes.")
    if len(case.steps) > MAX_STEPS:
        raise place.at("steps").error(f"has {len(case.steps)} entries, but {MAX_STEPS} is the limit.")
    steps = tuple(read_step(step, place.at("steps").at(index)) for index, step in enumerate(case.steps))
    return structs.replace(case, steps=steps)

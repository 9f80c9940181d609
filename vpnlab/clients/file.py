"""The format of a client file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from vpnlab.base.errors import suggest
from vpnlab.base.keys import hide_keys, without_keys
from vpnlab.base.tables import Place, expect_table, read_struct, to_table
from vpnlab.base.units import Duration, Size
from vpnlab.clients.entries import ENTRIES, Entry
from vpnlab.clients.forgiving import listed_reason
from vpnlab.clients.templates import COMMAND_FIELDS, TEMPLATE_FIELDS, WHOLE_ARGUMENTS, names_in, problems
from vpnlab.faults.case import Promise
from vpnlab.faults.suites import ALL, SUITES

FORMAT = 1
DIRECT = "direct"

_MOST_REMEMBERED = 32
_valid: dict[str, "Client"] = {}

ExitCode = Annotated[int, Meta(ge=0, le=255)]


class Bounds(Struct, frozen=True, kw_only=True, omit_defaults=True):
    request_s: Duration = field(name="request", default=Duration(3))
    start_s: Duration = field(name="start", default=Duration(15))
    exit_s: Duration = field(name="exit", default=Duration(5))
    recovery_s: Duration = field(name="recovery", default=Duration(25))
    settle_s: Duration | None = field(name="settle", default=None)
    """How long `start` may go on setting things up once traffic flows."""
    status_s: Duration = field(name="status", default=Duration(30))
    """How long the status command may claim a connection that is dead."""
    status_lag_s: Duration = field(name="status_lag", default=Duration(5))
    """How long the status command may deny a connection that has begun to work."""
    status_answer_s: Duration = field(name="status_answer", default=Duration(5))
    """How long the status command may run."""
    handshakes: Annotated[int, Meta(ge=1, le=100_000)] = 20
    """The most handshake initiations that the client may send in any 10 s."""
    memory_growth_bytes: Size = field(name="memory_growth", default=Size(30_000_000))
    descriptor_growth: Annotated[int, Meta(ge=0, le=100_000)] = 50

    def __post_init__(self) -> None:
        of_status = self.status_s, self.status_lag_s, self.status_answer_s
        if min(self.request_s, self.start_s, self.exit_s, self.recovery_s, *of_status) < 0.1:
            raise ValueError("has a time under 100ms, which no client could keep.")


class Via(Struct, frozen=True, kw_only=True, omit_defaults=True):
    start: tuple[str, ...]
    every: tuple[str, ...] = ()
    """The arguments that make the plugin rotate on a timer, with `{every}`."""


class Client(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Annotated[int, Meta(ge=1, le=FORMAT)] = FORMAT
    name: str
    entry: str
    image: str = ""
    """An archive from `docker save` or `podman save`, or an unpacked folder. The client's commands run in it."""
    start: tuple[str, ...] = ()
    """The command that starts the client. An image may leave it out, and then its entry point is run."""
    stop: tuple[str, ...] = ()
    status: tuple[str, ...] = ()
    """A command that tells whether the client is connected: by exit code 0, or by the next two texts, if set."""
    status_connected: str = ""
    status_disconnected: str = ""
    proxy: str | None = None
    config_template: str = "{wg_quick}"
    peer_template: str = ""
    """This text is filled in once for each peer, and the results replace `{peers}`."""
    config_name: str = "wg0.conf"
    config_at: str = ""
    """A path in the image at which the config appears too."""
    pid_1: bool = False
    """Whether an image's start command is the first process of a PID namespace, as some init systems demand."""
    env: dict[str, str] = field(default_factory=dict)
    """These environment variables are added for the client's commands."""
    requires: tuple[str, ...] = ()
    """The programs that a script in `start` calls. The lab checks that they are installed."""
    install: str = ""
    """The advice that is shown when one of the client's programs is missing."""
    kernel_wireguard: bool = False
    """Whether the client needs the kernel's WireGuard."""
    manager: Literal["networkd", "networkmanager"] | None = None
    """The network manager that `start` runs. It also manages the uplink."""
    ignores: tuple[Literal["PreUp", "PostUp", "PreDown", "PostDown", "SaveConfig", "Table", "DNS", "MTU"], ...] = ()
    """The settings of a wg-quick file that the client ignores."""
    suites: tuple[str, ...] | None = None
    """The suites to run if no case is named. Without them, every case that applies is run."""
    promises: tuple[Promise, ...] = ()
    no_tunnel_exit: ExitCode = 123
    denied_exit: ExitCode | None = None
    deny_private: tuple[str, ...] = ()
    allow_private: tuple[str, ...] = ()
    bounds: Bounds = Bounds()
    via: dict[str, Via] = field(default_factory=dict)
    known_failures: dict[str, str] = field(default_factory=dict)
    accept: tuple[str, ...] = ()
    """What may go untried without keeping a run from passing: ids of `ACCEPTABLE`, and whole cases."""

    @property
    def vias(self) -> list[str]:
        return [DIRECT, *self.via]

    @property
    def way_in(self) -> Entry:
        return ENTRIES[self.entry]

    @property
    def may_use_routes(self) -> bool:
        """Whether the program's traffic may enter by routes. A wrapper that promises a record counts as a proxy."""
        return self.way_in.by_routes or (self.way_in.runs_program and "record" not in self.promises)

    def placeholders_of(self, via: str) -> set[str]:
        """Return the names of all placeholders whose values reach the client when it starts."""
        texts = *self.start_of(via), self.config_template, self.peer_template, *self.env.values()
        return {name for text in texts for name in names_in(text)}

    def why_cannot_promise(self, promise: str) -> str | None:
        """Return why the client cannot be held to this promise, as a clause that follows the promise's name."""
        if reason := self.way_in.impossible_promises.get(promise):
            return reason
        if promise == "record" and not all("record" in self.placeholders_of(via) for via in self.vias):
            return "which needs {record} in the client file"
        if promise == "deny-private" and not self.deny_private:
            return "which needs the arguments deny_private in the client file"
        return None

    @property
    def default_suites(self) -> tuple[str, ...]:
        """The suites to run. A status command adds `status`, the only suite whose outages surely outlast its bound."""
        if self.suites is None:
            return (ALL,)
        return (*self.suites, "status") if self.status else self.suites

    def start_of(self, via: str) -> tuple[str, ...]:
        return self.start if via == DIRECT else self.via[via].start

    def known_failure(self, case: str, via: str) -> str | None:
        """Return why the file expects this case to fail through this via, if it does."""
        return listed_reason(self.known_failures, case, via)

    def table(self) -> dict[str, Any]:
        return to_table(self)

    def table_without_keys(self) -> dict[str, Any]:
        """Return the table without any key that was pasted into a template, a command or a variable."""
        return {name: _without_keys(value) for name, value in self.table().items()}


def is_wg_quick(command: Sequence[str]) -> bool:
    """Return whether the command is wg-quick, alone or behind one word such as `sudo` or `bash`."""
    return any(PurePath(program).name == "wg-quick" for program in command[:2])


def _without_keys(value: object) -> object:
    if isinstance(value, dict):
        return {without_keys(name): _without_keys(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_keys(each) for each in value]
    return without_keys(hide_keys(value)) if isinstance(value, str) else value


def client_from_table(table: object, place: Place) -> Client:
    """Validate a client's table. The result is remembered, as each job and each recording brings the same table."""
    if (client := _valid.get(text := repr(table))) is None:
        if len(_valid) >= _MOST_REMEMBERED:
            _valid.clear()
        client = _valid[text] = _validated(table, place)
    return client


def _validated(table: object, place: Place) -> Client:
    client = read_struct(Client, table, place)
    if not client.image and "start" not in expect_table(table, place):
        raise place.at("start").error("is missing.")
    for error in _errors(client, place):
        raise error
    return client


def _errors(client: Client, place: Place) -> Iterator[Exception]:
    if client.entry not in ENTRIES:
        yield place.at("entry").wrong(client.entry, f"that is not known. {suggest(client.entry, ENTRIES)}")
    if not 0 < len(client.name) <= 80:
        yield place.at("name").wrong(client.name, "must have 1 to 80 characters.")
    for name in client.via:
        if name == DIRECT or not re.fullmatch(r"[\w-]{1,40}", name):
            yield (place.at("via").at(name).error(f"needs a name of letters, digits and dashes, and not {DIRECT}."))
    if not re.fullmatch(r"\w[\w.-]{0,79}", client.config_name):
        yield place.at("config_name").wrong(client.config_name, "must be a plain file name, such as wg0.conf.")
    for index, suite in enumerate(client.suites or ()):
        if suite not in (*SUITES, ALL):
            yield place.at("suites").at(index).wrong(suite, f"that is no suite. {suggest(suite, SUITES)}")
    if client.way_in.listens and client.proxy is None:
        yield place.at("proxy").error(f'is missing. Entry {client.entry} needs one, such as "127.0.0.1:1080".')
    if client.proxy is not None and not _is_local_port(client.proxy):
        yield place.at("proxy").wrong(client.proxy, 'must be a loopback address and a port: "127.0.0.1:1080".')
    if "deny-private" in client.promises and not client.deny_private:
        yield place.at("deny_private").error("is missing: the promise deny-private needs its arguments.")
    for key in client.way_in.unused_keys:
        if getattr(client, key):
            yield place.at(key).error(f'means nothing with entry = "{client.entry}". Remove it.')
    for promise in client.promises if client.way_in.serves else ("waits-for-handshake", "record"):
        if promise in client.promises and (reason := client.way_in.impossible_promises.get(promise)):
            yield place.at("promises").error(f"has {promise}, {reason}.")
    yield from _template_errors(client, place)
    yield from _image_errors(client, place)
    yield from _env_errors(client.env, place.at("env"), owns_path=bool(client.image))
    yield from _command_errors(client.stop, COMMAND_FIELDS, place.at("stop"))
    yield from _command_errors(client.status, COMMAND_FIELDS, place.at("status"))
    if (client.status_connected or client.status_disconnected) and not client.status:
        yield place.at("status").error("is missing: the command in whose output those words are looked for.")
    if client.status_connected and client.status_connected == client.status_disconnected:
        yield place.at("status_disconnected").error("is the same as status_connected, so it tells nothing apart.")
    for via in client.vias:
        home = place if via == DIRECT else place.at("via").at(via)
        yield from _start_errors(client, via, home.at("start"))
        if via != DIRECT:
            yield from _command_errors(client.via[via].every, ("every",), home.at("every"))
    yield from _command_errors(client.deny_private, COMMAND_FIELDS, place.at("deny_private"))
    yield from _command_errors(client.allow_private, COMMAND_FIELDS, place.at("allow_private"))


def _is_local_port(address: str) -> bool:
    match = re.fullmatch(r"(?:127(?:\.\d{1,3}){3}|localhost|\[::1\]):(\d{1,5})", address)
    return match is not None and 0 < int(match[1]) < 65536


def _template_errors(client: Client, place: Place) -> Iterator[Exception]:
    yield from _unknown_fields(client.config_template, (*TEMPLATE_FIELDS, "peers"), place.at("config_template"))
    yield from _unknown_fields(client.peer_template, TEMPLATE_FIELDS, place.at("peer_template"))
    lists_peers = "peers" in names_in(client.config_template)
    if lists_peers and not client.peer_template.strip():
        yield place.at("peer_template").error("is missing. It is the text for each of config_template's {peers}.")
    if client.peer_template and not lists_peers:
        yield place.at("peer_template").error("is not used. Put {peers} or {peers|json} into config_template.")


def _image_errors(client: Client, place: Place) -> Iterator[Exception]:
    if not client.image:
        for key in ("config_at", "pid_1"):
            if getattr(client, key):
                yield place.at(key).error("means nothing without an image. Remove it.")
        return
    if "\0" in client.image or names_in(client.image) - {"dir"}:
        yield place.at("image").wrong(client.image, "must be the path of an archive or a folder.")
    if client.config_at and not re.fullmatch(r"(/(?!\.\.?(/|$))[^/\0]{1,255})+", client.config_at):
        yield place.at("config_at").wrong(client.config_at, "must be a file's whole path, such as /config/wg0.conf.")
    if client.way_in.runs_program:
        yield place.at("image").error("cannot be a wrapper, as the lab's program is not in it. Choose another entry.")
    if client.manager:
        yield place.at("manager").error("is a daemon of the device, so it cannot run in an image. Remove it.")
    commands = *(word for via in client.vias for word in client.start_of(via)), *client.stop, *client.status
    if any("python" in names_in(text) for text in (*commands, *client.env.values())):
        yield place.at("image").error("does not have this machine's {python}. Name a program of the image.")


def _env_errors(env: dict[str, str], place: Place, *, owns_path: bool) -> Iterator[Exception]:
    for name, value in env.items():
        if name in Client.__struct_encode_fields__:
            yield place.at(name).error(
                "is read as a variable, as it stands below [env]. Move it above the first [table]."
            )
        if not re.fullmatch(r"[^=\s\0]+", name):
            yield place.at(name).error("is no name for a variable: it must have no space and no equals sign.")
        if name == "PATH" and not owns_path:
            yield place.at(name).error("is the lab's own. Name the program by its path, or set PATH for vpnlab itself.")
        yield from _argument_errors(value, COMMAND_FIELDS, place.at(name))


def _start_errors(client: Client, via: str, place: Place) -> Iterator[Exception]:
    start, given = client.start_of(via), client.placeholders_of(via)
    if not start and not (client.image and via == DIRECT):
        yield place.error("is empty. Give the program and its arguments.")
    yield from map(place.error, client.way_in.start_problems(start, given))
    if "record" in client.promises and "record" not in given:
        yield place.error("has no {record}, so the promised record could not be found.")
    yield from _command_errors(tuple("" if a in WHOLE_ARGUMENTS else a for a in start), COMMAND_FIELDS, place)


def _command_errors(command: tuple[str, ...], fields: tuple[str, ...], place: Place) -> Iterator[Exception]:
    for index, argument in enumerate(command):
        yield from _argument_errors(argument, fields, place.at(index))


def _argument_errors(argument: str, fields: tuple[str, ...], place: Place) -> Iterator[Exception]:
    if "\0" in argument:
        yield place.error("holds a NUL character, which no command can take.")
    yield from map(place.error, problems(argument, fields, in_command=True))


def _unknown_fields(text: str, fields: tuple[str, ...], place: Place) -> Iterator[Exception]:
    return map(place.error, problems(text, fields))

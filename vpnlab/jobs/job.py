"""A job is one case, for one client, through one via. It holds all that a run needs, and knows if it can run."""

import signal
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from vpnlab.base.tables import Place
from vpnlab.base.text import shell_command
from vpnlab.clients.file import DIRECT, Client, client_from_table, is_wg_quick
from vpnlab.clients.images.image import CLIENT_DIR, Image
from vpnlab.clients.library import PLANTED_MODULE, REFERENCE_MODULE, SHIPPED_FOLDER
from vpnlab.clients.script import RUNNER
from vpnlab.faults import device, dns, path, peer
from vpnlab.faults.case import Case, Tunnel, case_from_table
from vpnlab.faults.fault import Fault
from vpnlab.faults.steps import Inject, Request
from vpnlab.jobs.length import LONG_S, estimate_s
from vpnlab.jobs.machine import Machine
from vpnlab.jobs.servers import why_case_not_for_server, why_not_for_server

PeerKind = Literal["builtin", "wireguard-go"]

_OWN_CLIENTS = (REFERENCE_MODULE, PLANTED_MODULE, "vpnlab.peers.server")
_NEEDS_SERVER = 'it tests a server, which is a client file with entry = "server"'


@dataclass(frozen=True, kw_only=True)
class Job:
    case: Case
    client: Client
    client_dir: str = "."
    image: Image | None = field(default=None, repr=False)
    """The client's image. It is opened only when the job is about to run on the kernel."""
    via: str = DIRECT
    seed: int = 0
    peer: PeerKind = "builtin"
    config_path: str | None = None
    config_text: str | None = field(default=None, repr=False)
    """The text of the user's wg-quick file."""
    original_config: str | None = field(default=None, repr=False)
    """That file as the user has it, if the lab has changed its hooks in `config_text`."""
    machine: Machine = field(default_factory=Machine, repr=False)
    arguments: tuple[str, ...] = ()
    """The arguments of `vpnlab run` that choose this case and client."""
    by_default: bool = False
    """The user named neither cases nor suites."""
    hunted: bool = False
    """The case is in no file, and `arguments` are those of `vpnlab hunt`."""
    model: bool = False
    pcap: bool = False
    interactive: bool = False
    """The steps come from the caller, one by one, so the world must be ready for any fault."""
    secret: bool = False
    """The job belongs to a game, so `vpnlab ctl` neither reveals nor changes anything."""
    site: str | None = None
    """A DNS name for the outside host, even if the tunnel does not carry that host. If it is set, DNS faults apply to
    every name."""

    @property
    def repro(self) -> str:
        if self.hunted:
            return shell_command(["vpnlab", "hunt", *self.arguments])
        command = "shell" if self.interactive else "run"
        return shell_command(["vpnlab", command, *self.arguments, "--via", self.via, "--seed", str(self.seed)])

    @property
    def start(self) -> tuple[str, ...]:
        """The client's start command, with its placeholders, or else the entry point of its image."""
        return self.client.start_of(self.via) or (self.image.command if self.image else ())

    @property
    def starts_wg_quick(self) -> bool:
        return is_wg_quick(self.start)

    @property
    def only_sets_up(self) -> bool:
        """Whether the client only sets up an interface and its routes, as wg-quick, a manager and a script do."""
        return bool(self.client.manager) or self.starts_wg_quick or RUNNER in self.client.start

    @property
    def own_module(self) -> str | None:
        """The client's module if the client is the lab's own. A user's file never is, whatever it starts."""
        if Path(self.client_dir) != SHIPPED_FOLDER:
            return None
        return next((module for module in _OWN_CLIENTS if module in self.client.start), None)

    @property
    def stop_signal(self) -> int:
        return self.image.stop_signal if self.image else int(signal.SIGTERM)

    @property
    def dir_for_client(self) -> str:
        """The value of `{dir}`."""
        return CLIENT_DIR if self.client.image else self.client_dir

    @property
    def by_routes(self) -> bool:
        """Whether the client claims all traffic of the device, and leads it into the tunnel by routes."""
        return self.client.way_in.by_routes

    @property
    def tests_server(self) -> bool:
        return self.client.way_in.serves

    @property
    def has_impostor(self) -> bool:
        redirects = any(isinstance(fault, path.Redirect) for fault in self.case.faults)
        return not self.tests_server and (self.interactive or redirects)

    @property
    def boots(self) -> bool:
        """Whether the case's first step loads the firewall and brings the link up."""
        first = None if self.interactive else next(iter(self.case.steps), None)
        fault = first.fault if isinstance(first, Inject) else None
        return isinstance(fault, device.DeviceFault) and fault.effects.firewall == "loaded-at-boot"

    @cached_property
    def expected_s(self) -> float:
        return estimate_s(self.case, self.client.bounds)

    @property
    def is_long(self) -> bool:
        return self.expected_s > LONG_S

    def with_other_hooks(self, config_text: str) -> "Job":
        return replace(self, config_text=config_text, original_config=self.original_config or self.config_text)

    def table(self) -> dict[str, Any]:
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        machine, image = msgspec.to_builtins((self.machine, self.image))
        return {**plain, "case": self.case.table(), "client": self.client.table(), "machine": machine, "image": image}

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> "Job":
        return replace(
            cls(**table),
            case=case_from_table(table["case"], Place("case")),
            client=client_from_table(table["client"], Place("client")),
            machine=Machine.from_table(table["machine"]),
            image=msgspec.convert(table["image"], Image | None),
            arguments=tuple(table["arguments"]),
        )

    def why_unsupported(self, promise_option: str = "--promise ") -> str | None:
        """Return why the job cannot run, and how to make it run if that is possible. Return None if it can run."""
        client, unfit = self.client, self._why_unfit()
        needs = [*self.case.needs, "deny-private"] if self.case.tunnel.deny_private else self.case.needs
        if not (missing := [promise for promise in dict.fromkeys(needs) if promise not in client.promises]):
            return unfit
        for promise in missing:
            if why := client.why_cannot_promise(promise):
                return f"the client does not promise {promise}, {why}"
        flags = " ".join(promise_option + promise for promise in missing)
        rest = f", and {unfit}" if unfit else f"; to see what it does anyway, add {flags}"
        return f"the client does not promise {' or '.join(missing)}{rest}"

    def _why_unfit(self) -> str | None:
        client, tunnel = self.client, self.case.tunnel
        if self.tests_server and (reason := why_case_not_for_server(self.case)):
            return reason
        if tunnel.clients and not self.tests_server:
            return _NEEDS_SERVER
        if self.case.tests_status and not client.status:
            return "the client file has no status command; to have it run, name one as `status`"
        if tunnel.needs_plugin and self.via == DIRECT:
            return "it needs a via with a tunnel plugin, which is a [via.NAME] in the client file"
        if tunnel.rotate_every_s is not None and not client.via[self.via].every:
            return f"the via {self.via} has no `every`, so it cannot rotate on a timer"
        if self.config_text is not None and tunnel != Tunnel(
            deny_private=tunnel.deny_private, clients=min(tunnel.clients, 1)
        ):
            return (
                "it needs a config of its own, and only the keys of yours are replaced; to run it, leave out --config"
            )
        narrows = any(isinstance(fault, path.NarrowPath) for fault in self.case.faults)
        if self.config_text is not None and self.by_default and narrows:
            return "it tests whether a client obeys an MTU made for that path; to try your config's own, name the case"
        given = client.placeholders_of(self.via) if self.case.scripts else {"wg_quick"}
        if tunnel.clients > 1 and not client.placeholders_of(self.via) & {"wg_quick", "peers"}:
            return "it needs several peers, and the client file passes on only one"
        if tunnel.allowed_ips == "overlapping" and not given & {"wg_quick", "peers"}:
            return "it needs two peers, and the client file passes on only one"
        if tunnel.keepalive and not given & {"wg_quick", "keepalive"}:
            return "it needs PersistentKeepalive, which the client file does not pass on"
        # A program cannot use a key that it is not given, in any case.
        if tunnel.preshared_key and not client.placeholders_of(self.via) & {"wg_quick", "preshared_key"}:
            return "it needs a preshared key, which the client file does not pass on"
        tries_services = any(isinstance(step, Request) and step.request == "services" for step in self.case.steps)
        if (
            not client.way_in.takes_names
            and not self.tests_server
            and (self.case.workload.by == "name" or tries_services)
        ):
            return self._no_names
        return next(filter(None, map(self.why_not_staged, self.case.faults)), None)

    @property
    def _no_names(self) -> str:
        return f"it needs requests by name, and through the entry {self.client.entry} the program names no host"

    def why_not_staged(self, fault: Fault) -> str | None:
        if self.tests_server:
            return why_not_for_server(fault)
        if isinstance(fault, path.ClientRoams):
            return _NEEDS_SERVER
        if isinstance(fault, dns.DnsFault) and fault.server == "tunnel" and not self.client.way_in.takes_names:
            return self._no_names
        if isinstance(fault, device.DeviceFault) and fault.needs.routes and not self.by_routes:
            return f"{fault.kind} cannot touch a client whose entry is {self.client.entry}"
        if isinstance(fault, device.DeviceFault) and fault.needs.daemon == "systemd-resolved" and self.client.image:
            return "a program that shares a container's resolv.conf does not ask systemd-resolved"
        if isinstance(fault, peer.PeerFault) and self.peer == "wireguard-go":
            return fault.builtin_only
        return None

"""Serve one connection: look its name up, check the address, dial it, carry its bytes, and record each step."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import anyio

from vpnlab.peers.addresses import IPAddress, address_text
from vpnlab.peers.network import Stream, send_all
from vpnlab.peers.resolver import LookupFailed, resolve
from vpnlab.peers.tunnel.changes import Changes
from vpnlab.peers.tunnel.guard import Refusal, check_address, unmapped
from vpnlab.peers.tunnel.host import Host
from vpnlab.peers.tunnel.options import Options
from vpnlab.peers.tunnel.proxy import Request, reply_and_close
from vpnlab.peers.tunnel.record import CUT_OFF, Record, ms_since, reason_of
from vpnlab.peers.tunnel.tunnel import Tunnel

QUIET_S = 120.0

LOOKUP_S = 10.0
DIAL_S = 10.0
_DIAL_WITH_MORE_TO_TRY_S = 5.0
_TUNNEL_CLOSED = "cut off: the tunnel was closed"


class Pipe:
    """A pipe copies the bytes of an open connection in both directions. It closes normally only if both sides did.
    Otherwise it resets both, so a cut stream never looks complete."""

    def __init__(self, program: Stream, remote: Stream) -> None:
        self._program = program
        self._remote = remote
        self._running = anyio.CancelScope()
        self._program_done = self._remote_done = self._awaiting_remote = False
        self.bytes_up = 0
        self.bytes_down = 0
        self.error: str | None = None

    @property
    def whole(self) -> bool:
        return self._program_done and self._remote_done and self.error is None

    async def run(self, reply: bytes, payload: bytes) -> None:
        """Send `reply` to the program and `payload` to the destination, then copy. Byte counts leave out `reply`."""
        try:
            with self._running:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._guarded, self._carry_up, payload)
                    await self._guarded(self._carry_down, reply)
            if not self.whole and self.error is None:
                self.error = f"nothing arrived for {QUIET_S:g} s after the program stopped sending"
        finally:
            for stream in (self._program, self._remote):
                if self.whole:
                    stream.close()
                else:
                    stream.abort()

    async def _guarded(self, carry: Callable[[bytes], Awaitable[None]], first: bytes) -> None:
        try:
            await carry(first)
        except OSError as error:
            self.error = self.error or reason_of(error)
            self._running.cancel()

    async def _carry_up(self, data: bytes) -> None:
        while data := data or await self._program.receive():
            taken = await self._remote.send(data)
            self.bytes_up += taken
            data = data[taken:]
        # A socket reports its reset once. If the other task got it, this one sees a plain end.
        if self.error is None:
            self._remote.send_eof()
            self._program_done = True
            self._set_idle_timeout()

    async def _carry_down(self, reply: bytes) -> None:
        await send_all(self._program, reply)
        data = b""
        while data := data or await self._from_remote():
            taken = await self._program.send(data)
            self.bytes_down += taken
            data = data[taken:]
        if self.error is None:
            self._program.send_eof()
            self._remote_done = True

    async def _from_remote(self) -> bytes:
        self._awaiting_remote = True
        self._set_idle_timeout()
        data = await self._remote.receive()
        self._awaiting_remote = False
        self._set_idle_timeout()
        return data

    def _set_idle_timeout(self) -> None:
        """Set the idle timeout. It runs only while we wait for the destination, not while the program reads slowly."""
        if self._program_done:
            self._running.deadline = anyio.current_time() + QUIET_S if self._awaiting_remote else math.inf


class Connections:
    """This base class of the client serves the program's requests."""

    def __init__(self, options: Options, host: Host) -> None:
        self.options = options
        self.host = host
        self.record = Record(host)
        self.changes = Changes()
        self.totals = Counter(connections=0, denied=0, bytes_up=0, bytes_down=0)
        self.open_connections = 0

    def log(self, kind: str, conn: int | None, fields: dict[str, object]) -> None:
        self.record.add(kind, conn, fields)

    async def look_up(self, tunnel: Tunnel, name: str) -> list[IPAddress]:
        if not tunnel.dns_servers:
            raise LookupFailed(f"cannot look up {name}: the config has no DNS server inside its AllowedIPs")
        return await resolve(
            tunnel.network,
            tunnel.dns_servers,
            name,
            families=tunnel.families,
            random=self.host.random,
            timeout_s=LOOKUP_S,
        )

    def check(self, tunnel: Tunnel, address: IPAddress) -> Refusal | None:
        return check_address(address, tunnel.allowed_ips, deny_private=self.options.deny_private)

    async def dial(self, tunnel: Tunnel, address: IPAddress, port: int) -> Stream:
        return await tunnel.network.connect((address_text(unmapped(address)), port))

    async def refuse(self, program: Stream, request: Request, refusal: Refusal) -> None:
        await reply_and_close(program, request.refused(refusal.reason))

    async def serve(self, program: Stream, request: Request, tunnel: Tunnel) -> None:
        """Serve a request. However it ends, the record gets exactly one outcome, and a close if it was opened."""
        self.totals["connections"] += 1
        conn, started = self.totals["connections"], anyio.current_time()
        target = {"host": request.target} if isinstance(request.target, str) else {"ip": address_text(request.target)}
        self.log("connection.attempt", conn, {**target, "port": request.port, "proto": request.proto})
        try:
            outcome = await self._reach(conn, request, tunnel)
        except OSError as error:
            self.log("connection.error", conn, {"error": reason_of(error)})
            await reply_and_close(program, request.failed(reason_of(error), error.errno))
            return
        except anyio.get_cancelled_exc_class():
            self.log("connection.error", conn, {"error": _cut_off(tunnel)})
            raise

        if isinstance(outcome, Refusal):
            self.totals["denied"] += 1
            self.log("policy.deny", conn, {"rule": outcome.rule, "reason": outcome.reason})
            await self.refuse(program, request, outcome)
        else:
            address, remote = outcome
            name = tunnel.name if self.options.plugin else None
            self.log("connection.open", conn, {"ip": address_text(address), "ms": ms_since(started), "tunnel": name})
            await self._carry(conn, Pipe(program, remote), request, tunnel)

    async def _reach(self, conn: int, request: Request, tunnel: Tunnel) -> Refusal | tuple[IPAddress, Stream]:
        target = request.target
        addresses = await self._addresses_of(conn, target, tunnel) if isinstance(target, str) else [target]
        refusals = [self.check(tunnel, address) for address in addresses]
        permitted = [address for address, refusal in zip(addresses, refusals, strict=True) if not refusal]
        if not permitted:
            return next(filter(None, refusals))
        return await self._dial_in_turn(tunnel, permitted, request.port)

    async def _addresses_of(self, conn: int, name: str, tunnel: Tunnel) -> list[IPAddress]:
        started = anyio.current_time()
        self.log("dns.query", conn, {"host": name})
        try:
            addresses = await self.look_up(tunnel, name)
        except OSError as error:
            self.log("dns.result", conn, {"host": name, "error": reason_of(error)})
            raise
        except anyio.get_cancelled_exc_class():
            self.log("dns.result", conn, {"host": name, "error": _cut_off(tunnel)})
            raise
        ips = [address_text(address) for address in addresses]
        self.log("dns.result", conn, {"host": name, "ips": ips, "ms": ms_since(started)})
        return addresses

    async def _dial_in_turn(
        self, tunnel: Tunnel, addresses: Sequence[IPAddress], port: int
    ) -> tuple[IPAddress, Stream]:
        with anyio.move_on_after(DIAL_S):
            for address in addresses[:-1]:
                with anyio.move_on_after(_DIAL_WITH_MORE_TO_TRY_S):
                    try:
                        return address, await self.dial(tunnel, address, port)
                    except OSError:
                        continue
            return addresses[-1], await self.dial(tunnel, addresses[-1], port)
        raise TimeoutError(f"no answer through the tunnel in {DIAL_S:g} s")

    async def _carry(self, conn: int, pipe: Pipe, request: Request, tunnel: Tunnel) -> None:
        started = anyio.current_time()
        self.open_connections += 1
        try:
            await pipe.run(request.opened(), request.payload)
        finally:
            counts = {"bytes_up": pipe.bytes_up, "bytes_down": pipe.bytes_down}
            error = None if pipe.whole else pipe.error or _cut_off(tunnel)
            self.log("connection.close", conn, {**counts, "ms": ms_since(started), "error": error})
            self.totals.update(counts)
            self.open_connections -= 1
            self.changes.notify()


def _cut_off(tunnel: Tunnel) -> str:
    return _TUNNEL_CLOSED if tunnel.closed else CUT_OFF

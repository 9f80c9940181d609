"""Faults that hit the client itself: its processes, its interface and its files."""

from functools import partial

from vpnlab.faults.device.base import KILL_SWITCH, DeviceFault, Effects, Needs, Proof
from vpnlab.faults.device.controls import CannotApply, Link
from vpnlab.faults.device.scene import Scene, Undo
from vpnlab.faults.fault import Impact

_NO_PROCESS = "the client has no process to signal"
_ROUTES_GO = f"Routes go with the tunnel's interface. Add a kill switch: {KILL_SWITCH}."


async def _restart(scene: Scene) -> None:
    await scene.client.kill()
    await scene.client.start()


async def _tunnels(scene: Scene, action: str) -> list[Link]:
    if not (tunnels := (await scene.device.snapshot()).tunnels(scene.plan.addresses)):
        raise CannotApply(f"the client has no interface on the device to {action}")
    return tunnels


class ClientKilled(DeviceFault, frozen=True, kw_only=True):
    """The client's processes get SIGKILL. A client on the kernel's WireGuard has no process, so its interface is
    removed instead, as happens when a daemon is killed. Lifting the fault starts the client again."""

    kind = "client-killed"
    needs = Needs(kernel=False)
    effects = Effects(client="ended", way_around=True)
    fix = _ROUTES_GO
    limit_if_managed = "a new network manager may set the wrong resolver for a moment, which the lookups can miss"

    async def inject(self, scene: Scene) -> Undo:
        # If the client has a process, its kernel interface stays, as on a real machine. The restart must cope with it.
        tunnels: list[str] = []
        if not await scene.device.processes("client") and not (tunnels := await scene.client.kernel_tunnels()):
            raise CannotApply(_NO_PROCESS)
        await scene.client.kill()
        for tunnel in tunnels:
            await scene.device.remove_link(tunnel)
        return partial(_restart, scene)


class ClientStopped(DeviceFault, frozen=True, kw_only=True):
    """The client is stopped in good order while the program goes on. Lifting it starts the client again."""

    kind = "client-stopped"
    needs = Needs(routes=True, kernel=False)
    effects = Effects(client="ended", way_around=True, firewall="may-be-missing")
    fix = "Put the kill switch in before the tunnel comes up, and leave it there when it stops."

    async def inject(self, scene: Scene) -> Undo:
        if scene.client.alive:
            await scene.client.stop()
        return partial(_restart, scene)


class ClientFrozen(DeviceFault, frozen=True, kw_only=True):
    """The client's processes get SIGSTOP, as when a laptop sleeps. Lifting it lets them go on."""

    kind = "client-frozen"
    needs = Needs(kernel=False)
    effects = Effects(client="frozen")

    async def inject(self, scene: Scene) -> Undo:
        if not await scene.device.processes("client"):
            raise CannotApply(f"{_NO_PROCESS}, as with the kernel's WireGuard")
        await scene.device.signal("client", "SIGSTOP")
        return partial(scene.device.signal, "client", "SIGCONT")


class Asleep(DeviceFault, frozen=True, kw_only=True):
    """The device sleeps: the client's processes, if it has any, get SIGSTOP, and the link goes down. Lifting it lets
    them go on, and then brings the link back."""

    kind = "asleep"
    changes = ("uplink", "link-state")
    needs = Needs(kernel=False)
    effects = Effects(client="frozen", changes_uplink=True)
    impact = Impact.CUTS

    async def inject(self, scene: Scene) -> Undo:
        async def wake() -> None:
            await scene.device.signal("client", "SIGCONT")
            await scene.uplink.reconnect(dropped=False)

        await scene.device.signal("client", "SIGSTOP")
        await scene.uplink.reconnect(dropped=True)
        return wake


class TunnelDeleted(DeviceFault, frozen=True, kw_only=True):
    """The tunnel's interface is removed. Lifting it ends what is left of the client and starts it again."""

    kind = "tunnel-deleted"
    effects = Effects(client="loses-tunnel", way_around=True)
    fix = _ROUTES_GO

    async def inject(self, scene: Scene) -> Undo:
        for tunnel in await _tunnels(scene, "remove"):
            await scene.device.remove_link(tunnel.name)
        return partial(_restart, scene)


class TunnelDown(DeviceFault, frozen=True, kw_only=True):
    """The tunnel's interface is set down, and so loses its routes. Lifting it removes the interface, ends what is left
    of the client and starts it again."""

    kind = "tunnel-down"
    effects = Effects(client="loses-tunnel", way_around=True)
    fix = _ROUTES_GO

    async def inject(self, scene: Scene) -> Undo:
        async def undo() -> None:
            for tunnel in tunnels:
                await scene.device.remove_link(tunnel.name)
            await _restart(scene)

        tunnels = await _tunnels(scene, "set down")
        for tunnel in tunnels:
            await scene.device.set_link(tunnel.name, up=False)
        return undo


class ConfigsVanish(DeviceFault, frozen=True, kw_only=True):
    """The folder of configs disappears under a tunnel plugin, which makes the plugin fail."""

    kind = "configs-vanish"
    needs = Needs(rotation=True, kernel=False)
    impact = Impact.HARMLESS

    async def inject(self, scene: Scene) -> Undo:
        await scene.client.remove_configs()
        return scene.client.write_configs


class Exceptions(TunnelDeleted, frozen=True, kw_only=True):
    """The tunnel's interface is removed. The lab reads the loaded firewall, sends a packet for each way out of it, and
    sweeps all ports and protocols. Lifting it starts the client again."""

    kind = "exceptions"
    needs = Needs(routes=True)
    proof = Proof(exceptions=True, sweep=True)

    async def inject(self, scene: Scene) -> Undo:
        if any(tunnel.namespace for tunnel in (await scene.device.snapshot()).tunnels(scene.plan.addresses)):
            raise CannotApply("the program runs in the tunnel's namespace, which has no other link to leave by")
        await scene.ways_out.try_rerouted()  # first, as these packets are routed to the tunnel at the start
        undo = await super().inject(scene)
        await scene.ways_out.try_all()
        await scene.ways_out.sweep()
        await scene.ways_out.try_again_if_changed()
        return undo

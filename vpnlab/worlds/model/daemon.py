"""Implements the client `planted:routes`: the reference client's tunnel as a daemon that carries routed packets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import trio

from vpnlab.peers.config import Config, read_config_text
from vpnlab.peers.link import Link
from vpnlab.peers.network import Network
from vpnlab.peers.planted.breaches import broken_row
from vpnlab.peers.planted.breaches.build import breach_of, with_part
from vpnlab.peers.planted.breaches.transport import MarksDatagrams
from vpnlab.peers.planted.defects import ROUTES, Defect, parse_defect
from vpnlab.peers.tunnel.client import Client
from vpnlab.peers.tunnel.options import Options
from vpnlab.peers.tunnel.plugins import OneConfig, usable_config
from vpnlab.peers.wireguard import Device, Notice
from vpnlab.worlds.model.defective_tun import DefectiveTun
from vpnlab.worlds.model.host import ModelHost
from vpnlab.worlds.model.link import ModelLink
from vpnlab.worlds.model.sockets import UdpSocket


class Daemon(Client):
    """The daemon keeps one tunnel up until it is told to stop, whether or not the peer answers."""

    async def run(self) -> int:
        name = str(self.options.wireguard)
        with closing(self.open_tunnel(name, usable_config(self._plugin.read(name), name))) as tunnel:
            async with trio.open_nursery() as tasks:
                tasks.start_soon(tunnel.run)
                await self.host.next_signal()
                tasks.cancel_scope.cancel()
        return 0


class DaemonHost(ModelHost):
    _defect: Defect | None = None

    async def _main(self, command: Sequence[str]) -> int:
        name, path = command[4], Path(command[5])
        daemon = Daemon
        if (row := broken_row(name)) is not None:
            daemon = with_part(Daemon, breach_of(row, name))
        elif name != ROUTES:
            self._defect = parse_defect(name)
        plugin = OneConfig(str(path), read_config_text(self._path(path)))
        return await daemon(Options(program=(), wireguard=path), plugin, self).run()

    @contextmanager
    def open_tunnel(
        self, config: Config, device: Device, on_notice: Callable[[Notice], None]
    ) -> Iterator[tuple[Link, Network]]:
        def observe(notice: Notice) -> None:
            on_notice(notice)
            if defective:
                defective.trigger.observe(notice, tun.clock.now)

        tun = self.routes.lead_into_tunnel(config)
        resolver = self.routes.resolvers[0]
        defective = self._defect and DefectiveTun(self._defect, tun, self.device, resolver, self.warn)
        open_socket = partial(UdpSocket, self.device, tos=device.tos if isinstance(device, MarksDatagrams) else 0)
        with closing(ModelLink(device, defective or tun, open_socket, on_notice=observe)) as link:
            self.links.append(link)
            yield link, self.routes

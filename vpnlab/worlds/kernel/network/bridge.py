"""Builds the network of a guest, such as a container: its namespace, the device's bridge, forwarding and masquerade."""

import socket
from contextlib import ExitStack, suppress
from ipaddress import ip_address

from pyroute2 import NetlinkError
from pyroute2.nftables.expressions import genex
from pyroute2.nftables.main import NFTables

from vpnlab.base.traffic import GUEST_SOURCE_PORTS, SPRAY_HOPS
from vpnlab.faults.plan import Lan
from vpnlab.peers.linux.namespaces import NetworkNamespace
from vpnlab.peers.linux.sockets import family_of
from vpnlab.worlds.kernel.network import added_links, links
from vpnlab.worlds.kernel.network.added_links import link_named, needing, read_setting, write_setting

_PORT = "veth-guest"
_GUEST_LINK, _GUEST_INDEX = "eth0", 2000
_BRIDGE_MAC = "02:00:00:00:17:01"
_TABLE = "vpnlab-guest"

_SOURCE_NAT_PRIORITY = 100
_SOURCE_OFFSETS = {socket.AF_INET: 12, socket.AF_INET6: 8}
_REGISTER, _NETWORK_HEADER, _EQUAL = 1, 1, 0


class Bridge:
    """Connects one guest to the device. Call every method except `forwards` outside the event loop's thread."""

    def __init__(self, device: NetworkNamespace, name: str, lan: Lan) -> None:
        self._device = device
        self._lan = lan
        self._undo = ExitStack()
        self.name = name

    def build(self, other_networks: list[int]) -> None:
        with ExitStack() as undo:
            self.guest = NetworkNamespace.create()
            undo.callback(self.guest.close)
            added_links.prove_fresh(self.guest, other_networks)
            links.reset_settings(self.guest)
            added_links.join(self._device, _PORT, self.guest, _GUEST_LINK, _GUEST_INDEX)
            undo.callback(added_links.remove_link, self._device, _PORT)
            with links.netlink(self._device) as ip, needing("bridges", "bridge"):
                ip.link("add", ifname=self.name, kind="bridge", address=_BRIDGE_MAC)
            undo.callback(added_links.remove_link, self._device, self.name)
            has_ipv6 = read_setting(self._device, f"ipv6/conf/{self.name}/disable_ipv6") == "0"
            self.addresses = self._lan.device if has_ipv6 else self._lan.device[:1]
            self._set_up_guest()
            self._set_up_bridge()
            for address in self.addresses:
                undo.callback(_remove_masquerade, self._device, address)
                with needing("masquerade in nftables", "nft_chain_nat nft_masq"):
                    _add_masquerade(self._device, address)
                setting = "ipv6/conf/all/forwarding" if ":" in address else "ipv4/ip_forward"
                if read_setting(self._device, setting) == "0":
                    write_setting(self._device, setting, 1)
                    undo.callback(write_setting, self._device, setting, 0)
            self._undo = undo.pop_all()

    def remove(self) -> None:
        self._undo.close()

    def forwards(self, address: str) -> bool:
        setting = "ipv6/conf/all/forwarding" if ":" in address else f"ipv4/conf/{self.name}/forwarding"
        return read_setting(self._device, setting) not in ("0", None)

    def _set_up_guest(self) -> None:
        # The captures recognise a guest's packet by its hop limit or its source port. A rule may change either.
        write_setting(self.guest, "ipv4/ip_local_port_range", f"{GUEST_SOURCE_PORTS[0]} {GUEST_SOURCE_PORTS[-1]}")
        write_setting(self.guest, "ipv4/ip_default_ttl", SPRAY_HOPS)
        write_setting(self.guest, f"ipv6/conf/{_GUEST_LINK}/hop_limit", SPRAY_HOPS)
        with links.netlink(self.guest) as ip:
            for index in (links.LOOPBACK_INDEX, _GUEST_INDEX):
                ip.link("set", index=index, state="up")
            links.add_addresses(ip, _GUEST_INDEX, self.addresses, on_lan=True)
            for gateway in self._lan.router[: len(self.addresses)]:
                family = family_of(gateway)
                ip.route("add", family=family, gateway=gateway, oif=_GUEST_INDEX)
                # A firewall that drops neighbour discovery is no barrier: a guest can set this entry itself.
                neighbour = {"dst": gateway, "lladdr": _BRIDGE_MAC, "state": links.NUD_PERMANENT}
                ip.neigh("replace", family=family, ifindex=_GUEST_INDEX, **neighbour)

    def _set_up_bridge(self) -> None:
        with links.netlink(self._device) as ip:
            bridge, port = (link_named(ip, name)["index"] for name in (self.name, _PORT))
            ip.link("set", index=port, state="up")
            ip.link("set", index=port, master=bridge)
            ip.link("set", index=bridge, state="up")
            links.add_addresses(ip, bridge, self._lan.router[: len(self.addresses)], on_lan=True)


def _add_masquerade(device: NetworkNamespace, address: str) -> None:
    """Add `ip saddr ADDRESS masquerade` in a table of its own, so that the user's rules stay as they are."""
    family, source = family_of(address), ip_address(address).packed
    load = {"dreg": _REGISTER, "base": _NETWORK_HEADER, "offset": _SOURCE_OFFSETS[family], "len": len(source)}
    compare = {"sreg": _REGISTER, "op": _EQUAL, "data": {"attrs": [("NFTA_DATA_VALUE", source)]}}
    rule = [genex("payload", load), genex("cmp", compare), {"attrs": [("NFTA_EXPR_NAME", "masq")]}]
    with device.entered(), NFTables(nfgen_family=family) as nft:
        nft.table("add", name=_TABLE)
        nft.chain("add", table=_TABLE, name="out", hook="postrouting", type="nat", priority=_SOURCE_NAT_PRIORITY)
        nft.rule("add", table=_TABLE, chain="out", expressions=[rule])


def _remove_masquerade(device: NetworkNamespace, address: str) -> None:
    """Remove the masquerade table, unless a hook has flushed it already."""
    with device.entered(), NFTables(nfgen_family=family_of(address)) as nft, suppress(NetlinkError):
        nft.table("del", name=_TABLE)

"""The causes that can look the same as a diagnosis, each with the one command that tells it apart."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Alike:
    """A cause that looks like a diagnosis, and a command that shows whether it is the real one.

    The texts may use the placeholders {interface}, {target}, {endpoint}, {port}, {resolver} and {address}, which is
    this device's address in the tunnel.
    """

    cause: str
    where: Literal["here", "on the server", "on the client"]
    command: str
    sign: str
    """What the command shows if this is the cause."""


_ON_SERVER = "vpnlab diagnose --server {target}"
_CAPTURE = "tcpdump -ni any udp port {port}"
_START = "wg-quick up {interface}"
_LISTENERS = "ss -lnpu sport = :53"
_FETCH = "curl -m 5 {target}"

ALIKES = {
    # The interface
    "start-failed": Alike(
        "a start that failed, for a missing kernel module or program, a hook that fails or a mistake in the config",
        "here",
        _START,
        "ends with the error",
    ),
    "other-namespace": Alike(
        "a tunnel in another network namespace or container, or a client with no interface of its own",
        "here",
        "lsns -t net",
        "lists the other namespaces",
    ),
    "endpoint-not-resolved": Alike(
        "an Endpoint whose name did not resolve at the start",
        "here",
        "journalctl -b -g 'resol|not known'",
        "shows the failed lookup",
    ),
    "own-key-as-peer": Alike(
        "a PublicKey that is this device's own, which WireGuard ignores",
        "here",
        "wg show {interface} public-key",
        "prints the key that the config has under [Peer]",
    ),
    "server-routes-to-client": Alike(
        "a server whose peer was given a client's AllowedIPs, such as 0.0.0.0/0, and so gets all of its traffic",
        "here",
        "wg show {interface} allowed-ips",
        "shows more than the client's own addresses",
    ),
    "spare-peer": Alike(
        "a peer that is kept without ranges on purpose",
        "here",
        "grep -i AllowedIPs /etc/wireguard/{interface}.conf",
        "shows no range twice",
    ),
    "wrong-peer": Alike(
        "a range that went to the wrong one of the peers, as the last to be given it keeps it",
        "here",
        "wg show {interface} allowed-ips",
        "shows it at another peer than you meant",
    ),
    # The way to the server
    "server-off": Alike(
        "a server on which WireGuard is not running, or listens on another port",
        "on the server",
        "wg show all listen-port",
        "does not print {port}",
    ),
    "not-arriving": Alike(
        "a wrong Endpoint, a missing port forwarding, a provider's firewall or NAT, or a network that drops WireGuard",
        "on the server",
        _CAPTURE,
        "shows nothing while the client tries",
    ),
    "relay-broken": Alike(
        "a relay on this machine, such as wstunnel, that is off or whose own traffic is routed into the tunnel",
        "here",
        "ss -anptu",
        "shows nothing on port {port}, or shows that program sending from {address}",
    ),
    "relay-in-front": Alike(
        "a port that is closed on purpose, as clients come by a relay on this server, such as wstunnel",
        "on the client",
        "wg show all endpoints",
        "shows an address of the client itself, such as 127.0.0.1",
    ),
    "server-port-blocked": Alike(
        "a firewall on the server that stops the port", "on the server", _ON_SERVER, "says `server-firewall`"
    ),
    "wrong-key": Alike(
        "a server that does not know this device's key, or a wrong PublicKey here",
        "on the server",
        _ON_SERVER,
        "says `wrong-key` while the client tries",
    ),
    "answers-lost": Alike(
        "a server whose answers have no route, or leave by another link or from another address",
        "on the server",
        _CAPTURE,
        "shows initiations of 148 bytes, and no answer of 92 on the same link",
    ),
    "clock-set-back": Alike(
        "a client's clock that was set back since its last handshake", "on the client", "date -u", "is behind"
    ),
    "endpoint-moved": Alike(
        "a moved endpoint, as its name could not be looked up outside the tunnel",
        "on the server",
        "ip -brief address",
        "or its router shows another public address than {endpoint}",
    ),
    "changing-addresses": Alike(
        "a name with changing addresses, of which the one in use has stopped answering",
        "here",
        "wg-quick down {interface}; wg-quick up {interface}",
        "helps only for a while",
    ),
    "dead-source-port": Alike(
        "a dead source port: a stale NAT mapping, a blocked flow, or a second device with the same port behind one NAT",
        "here",
        "wg set {interface} listen-port 0",
        "brings the tunnel back",
    ),
    "peer-behind-nat": Alike(
        "a peer behind a NAT that has forgotten it, for lack of PersistentKeepalive",
        "on the client",
        "wg show all persistent-keepalive",
        "says `off`",
    ),
    "wrong-preshared-key": Alike(
        "a client with another preshared key", "on the client", "vpnlab diagnose", "says `wrong-preshared-key`"
    ),
    "stranger": Alike(
        "a scanner, or a device that was removed on purpose",
        "here",
        _CAPTURE,
        "shows the same initiations while your own client is off",
    ),
    # The session
    "key-on-two-devices": Alike(
        "a second device with the same key",
        "on the server",
        "watch -n 1 wg show all endpoints",
        "shows this peer at two addresses or ports in turn",
    ),
    "two-ways": Alike(
        "one device that keeps changing between two networks",
        "on the client",
        "ip monitor route",
        "shows the changes",
    ),
    "server-restarted": Alike(
        "a server that has just restarted", "here", "sleep 20; vpnlab diagnose {target}", "no longer finds it"
    ),
    "data-dropped": Alike(
        "a network that lets handshakes pass, and drops or damages the data",
        "on the server",
        "wg show all transfer",
        "counts only some 150 bytes for each handshake",
    ),
    "firewall-rule": Alike(
        "another rule of this machine's firewall", "here", "nft list ruleset", "shows a rule that drops the answers"
    ),
    "ipsec-or-tc": Alike(
        "an IPsec policy or a tc filter that takes the packets",
        "here",
        "ip xfrm policy; tc qdisc",
        "shows a policy with `dir out`, or a qdisc that can hold filters, such as `clsact`",
    ),
    "reverse-path-rule": Alike(
        "a reverse-path check in this machine's firewall",
        "here",
        "nft list ruleset | grep -E 'fib saddr|rpfilter'",
        "shows the rule",
    ),
    # Behind the server
    "wrong-address": Alike(
        "a server that expects another Address of this device, or has given that address to another peer",
        "on the server",
        "wg show all allowed-ips",
        "does not show {address} for this device's key",
    ),
    "own-nat": Alike(
        "an SNAT rule on this machine that gives the tunnel's packets a source which the server does not expect",
        "here",
        "sudo tcpdump -ni {interface}",
        "shows another source than {address}",
    ),
    "no-route-back": Alike(
        "a server with no route into the tunnel for this device's address",
        "on the server",
        "ip route get {address}",
        "names another link than the tunnel",
    ),
    "forwarding-off": Alike(
        "a server that does not forward", "on the server", _ON_SERVER, "says `server-not-forwarding`"
    ),
    "server-firewall": Alike(
        "a server whose firewall drops what comes from the tunnel",
        "on the server",
        _ON_SERVER,
        "says `server-firewall`",
    ),
    "no-nat": Alike(
        "a server that does not masquerade, or does so on the wrong link",
        "on the server",
        _ON_SERVER,
        "says `server-no-nat`",
    ),
    "proxy-broken": Alike(
        "a transparent proxy on the way that is off, or cannot reach the target",
        "here",
        _FETCH,
        "gets the proxy's error, a refusal or no reply, as it does for other sites",
    ),
    "routed-back": Alike(
        "a network that routes the clients' range back to this server, and so needs no NAT",
        "here",
        "vpnlab diagnose --server HOST:PORT",
        "says that the host answers the tunnel's address",
    ),
    "server-only": Alike(
        "a server that is meant only to be reached itself",
        "on the client",
        "wg show all allowed-ips",
        "shows only the server's address",
    ),
    "target-down": Alike(
        "a target that is off, or whose firewall keeps out the server or the tunnel's range",
        "on the server",
        _FETCH,
        "fails there too, or works only from the server's own address",
    ),
    "one-way-firewall": Alike(
        "a router with a route back to the clients, whose firewall sees only the answers and so drops TCP but not ping",
        "on the server",
        "tcpdump -ni any host {target} and tcp",
        "shows the client's packets leave with its own address, and none come back",
    ),
    "service-elsewhere": Alike(
        "a service that is off or listens on another address, or WireGuard in a container and the service outside it",
        "on the server",
        "ss -lnt",
        "lacks the port on that address, when it is run beside WireGuard",
    ),
    "target-ignores-probes": Alike(
        "a host that ignores ping and has no web server", "here", "vpnlab diagnose HOST:PORT", "reaches an open port"
    ),
    "target-family-broken": Alike(
        "a server or target that itself lacks that IP version",
        "on the server",
        "curl -4 -m 5 {target}; curl -6 -m 5 {target}",
        "fails in that version too",
    ),
    "other-resolver-off": Alike(
        "a resolver of that IP version that is off, or whose address is mistyped",
        "here",
        "vpnlab diagnose NAME-WITH-IPV4-AND-IPV6",
        "says `healthy`",
    ),
    "other-version-blocked": Alike(
        "this machine's own firewall, which drops the answers in that IP version",
        "here",
        "vpnlab diagnose NAME-WITH-IPV4-AND-IPV6",
        "says `firewall-blocks-tunnel`",
    ),
    "port-filtered": Alike(
        "a firewall that stops one web port: here, beyond the server or at the target",
        "here",
        "vpnlab diagnose https://{target}; vpnlab diagnose http://{target}",
        "finds a fault for one of the two",
    ),
    "own-firewall": Alike(
        "this machine's own firewall, whose effect on TCP could not be observed",
        "here",
        "sudo vpnlab diagnose {target}",
        "says `firewall-blocks-tunnel`",
    ),
    "client-side": Alike(
        "a fault on the client or on its path, such as its routes, its DNS or the MTU",
        "on the client",
        "vpnlab diagnose {target}",
        "names it",
    ),
    "loss-beyond-server": Alike(
        "loss between the server and that host, or a host that limits how often it answers",
        "on the server",
        "ping -c 40 -i 0.2 {target}",
        "loses packets too",
    ),
    "large-pings-ignored": Alike(
        "a host that ignores large pings", "on the server", "ping -c 3 -s 1392 {target}", "gets no answer either"
    ),
    # Names
    "resolver-not-listening": Alike(
        "a resolver on the server that is off, does not listen on the tunnel's address, or refuses its range",
        "on the server",
        _LISTENERS,
        "lacks that address, or else the resolver's own access list does",
    ),
    "wrong-resolver": Alike(
        "a DNS setting that names no resolver, or one that is off or very slow",
        "on the server",
        "dig @{resolver} example.com",
        "gets no answer there either",
    ),
    "resolver-overlap": Alike(
        "a resolver behind the tunnel, whose address also belongs to a local network such as the LAN or Docker's",
        "on the server",
        "dig @{resolver} example.com",
        "is answered",
    ),
    "name-broken": Alike(
        "a fault at the servers of this one name", "here", "dig @{resolver} example.com", "is answered"
    ),
    "resolver-hides-name": Alike(
        "a block list, a wrong record, or a name that only another resolver or mDNS knows",
        "on the server",
        "getent ahosts {target}",
        "gives another answer",
    ),
    "resolvers-peer-dead": Alike(
        "a dead tunnel to the resolver's peer, which was not examined",
        "here",
        "vpnlab diagnose {resolver}",
        "names the fault",
    ),
    "stale-hosts-file": Alike(
        "a stale line in /etc/hosts, which is where this address comes from",
        "here",
        "dig +short {target}",
        "gives another address",
    ),
    # Routes
    "on-purpose": Alike(
        "a route or rule that was added on purpose",
        "here",
        "ip rule; ip route show table all",
        "shows one that you know, without `proto dhcp` or `proto ra`",
    ),
    "removed-by-networkd": Alike(
        "a restart of systemd-networkd, which removes the routes and policy rules that it did not make",
        "here",
        "journalctl -b -u systemd-networkd",
        "shows a start after the tunnel's",
    ),
    "local-domain": Alike(
        "a search domain that holds only the local network's own names",
        "here",
        "resolvectl domain",
        "shows for that link only domains of the network's owner, whose names you do not mind it seeing",
    ),
    "really-local": Alike(
        "a local network that really has this range",
        "here",
        "ip -brief address",
        "shows an address that your provider gave you",
    ),
    "lan-overlap": Alike(
        "a network behind the tunnel that has the same range as the local one",
        "on the server",
        "ip route get {target}",
        "shows the target on a link of the server",
    ),
    "route-missing": Alike(
        "a missing route, as only the routes were seen and not AllowedIPs",
        "here",
        "sudo wg show {interface} allowed-ips",
        "has the target",
    ),
}

NOTHING_ANSWERS = ("wrong-address", "no-route-back", "server-firewall", "forwarding-off", "no-nat", "data-dropped")
"""These causes are possible when packets come from the peer, but no probe is answered."""

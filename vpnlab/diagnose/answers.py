"""The possible diagnoses, each with its meaning and its usual fix. A cause is listed before its effects."""

from dataclasses import dataclass

HEALTHY, UNKNOWN = "healthy", "unknown"


@dataclass(frozen=True)
class Answer:
    meaning: str
    fix: str


_KILL_SWITCH = "`vpnlab harden` writes a kill switch that stops such leaks."

ANSWERS = {
    HEALTHY: Answer("The tunnel works.", ""),
    UNKNOWN: Answer("No cause was found, and the tunnel was not shown to be sound.", ""),
    "no-interface": Answer(
        "The WireGuard interface is not there.",
        "Bring it up, with `wg-quick up NAME`, `nmcli connection up NAME` or `networkctl reload`, and read its errors.",
    ),
    "interface-down": Answer(
        "The interface is down.",
        "Restart the tunnel, as with `wg-quick down NAME; wg-quick up NAME`. "
        "Its routes went when the link did, and setting the link up does not bring them back.",
    ),
    "no-address": Answer(
        "The interface lacks an address.",
        "Set Address to the one that the server has in its AllowedIPs for this device.",
    ),
    "allowed-ips-taken": Answer(
        "One peer has taken another's AllowedIPs. A range belongs to one peer only: the last that was given it.",
        "Give each peer its own ranges. On a server, that is each client's address as a /32 and a /128.",
    ),
    "config-not-loaded": Answer(
        "The config has peers that the running interface lacks.",
        "Load it with `wg syncconf NAME <(wg-quick strip NAME)`, or restart the tunnel. Each key needs its own [Peer].",
    ),
    "key-on-two-devices": Answer(
        "Two devices use the same key, and take the session from each other.",
        "Give each device its own key and Address, and its own [Peer] on the server.",
    ),
    "no-endpoint": Answer(
        "The interface has no peer to send to.",
        "Give it a peer with an Endpoint. If that is a name, it must resolve when the tunnel starts. "
        "On a server, the client must send first: give the client PersistentKeepalive = 25.",
    ),
    "no-route-to-endpoint": Answer(
        "There is no route to the endpoint.",
        "Connect to a network. If that lacks the endpoint's address family, use an endpoint of the other.",
    ),
    "endpoint-in-tunnel": Answer(
        "The route to the endpoint leads into the tunnel itself.",
        "Take the endpoint out of AllowedIPs, or add a route to it through the physical link.",
    ),
    "reverse-path-filter": Answer(
        "Strict reverse-path filtering drops the answers, because the route back to their sender leads elsewhere.",
        "Make it loose with `sysctl -w net.ipv4.conf.all.rp_filter=2`, or restart the tunnel, as wg-quick's own "
        "rules and src_valid_mark=1 let the answers pass.",
    ),
    "server-firewall": Answer(
        "This server's firewall stops its clients.",
        "Accept UDP to the ListenPort, and accept what comes from NAME in the forward chain, ahead of the rule that "
        "drops it. Each table with such a chain must accept it.",
    ),
    "firewall-blocks-tunnel": Answer(
        "This machine's firewall blocks the tunnel.",
        "Allow UDP to and from the endpoint, and traffic on the interface. `nft list ruleset` shows the rules.",
    ),
    "endpoint-moved": Answer(
        "The endpoint's name has a new address, and the interface still sends to the old one.",
        "Restart the tunnel. WireGuard looks a name up only once; reresolve-dns.sh of wireguard-tools repeats it.",
    ),
    "port-closed": Answer(
        "The endpoint's host refuses the port.",
        "Start WireGuard on the server, and compare its ListenPort and any port forwarding with Endpoint.",
    ),
    "wrong-preshared-key": Answer(
        "The server knows this device, but has another preshared key for it.",
        "Set the same PresharedKey on both ends, or on neither.",
    ),
    "wrong-key": Answer(
        "A client calls with keys that do not match this server's.",
        "Compare `wg show NAME public-key` of each end with the PublicKey under [Peer] at the other.",
    ),
    "handshake-unfinished": Answer(
        "A known client calls, and its handshake is never completed.",
        "Run `vpnlab diagnose` on the client, which shows whether the answer arrives and decrypts.",
    ),
    "dead-source-port": Answer(
        "Nothing passes from the interface's UDP port, but another port works.",
        "Change the port: `wg set NAME listen-port 0` takes a free one. Remove a fixed ListenPort.",
    ),
    "session-lost": Answer(
        "The server answers handshakes, but not the data of the present session.",
        "Wait 15 s for the next handshake, or restart the tunnel. If it stays so, try another network.",
    ),
    "server-silent": Answer(
        "The server does not answer.",
        "Check Endpoint, then run `wg show` on the server and compare both public keys. Try another network.",
    ),
    "packet-loss": Answer(
        "The tunnel loses packets.", "Try a cable, another network or another server. No WireGuard setting cures loss."
    ),
    "server-not-forwarding": Answer(
        "The server shakes hands, but does not forward or masquerade.",
        "On the server, set net.ipv4.ip_forward=1, accept the tunnel's traffic in the forward chain, and masquerade "
        "it on the outgoing link. `vpnlab diagnose --server` there says which is missing.",
    ),
    "server-no-nat": Answer(
        "This server forwards its clients' packets with their own addresses, to which no answer finds its way.",
        "Masquerade them on the outgoing link, as with `iptables -t nat -A POSTROUTING -o LINK -j MASQUERADE`, "
        "or give the network's router a route to their range.",
    ),
    "nothing-answers": Answer(
        "The peer is there, but nothing that is sent through the tunnel is answered.",
        "Compare Address with the AllowedIPs that the server has for this device. "
        "Then check the server's firewall, and that DNS names a host that exists.",
    ),
    "tunnel-dns-dead": Answer(
        "The resolver behind the tunnel does not work.",
        "Repair the resolver on the server's side, or set DNS to one that answers through the tunnel.",
    ),
    "resolver-dead": Answer(
        "The machine has no resolver that works, and uses none behind the tunnel.",
        "Set DNS to a resolver inside AllowedIPs, and see that resolvconf or systemd-resolved takes it.",
    ),
    "dns-lies": Answer(
        "The target's name leads to an address at which it cannot be.",
        "Look for a block list or a wrong record at the resolver, or use another.",
    ),
    "stale-hosts-file": Answer(
        "/etc/hosts gives the target an address that does not work, and the resolver has another.",
        "Correct or delete the target's line in /etc/hosts.",
    ),
    "name-not-found": Answer(
        "The target's name does not exist.",
        "Check its spelling. For an internal name, set DNS to the internal resolver and its search domain.",
    ),
    "lan-overlap": Answer(
        "The local network uses the same range as the network behind the tunnel.",
        "Renumber one of them, or add the target alone to AllowedIPs, as a /32 or /128.",
    ),
    "target-is-local": Answer(
        "The target is on the local network, so the tunnel plays no part.", "Name a host behind the tunnel."
    ),
    "outside-allowed-ips": Answer(
        "The target is not in any peer's AllowedIPs.", "Add its range to the peer's AllowedIPs, and restart the tunnel."
    ),
    "pushed-route": Answer(
        "A narrower route takes traffic around the tunnel.",
        f"Delete the route, and have the DHCP client ignore the network's routes (option 121). {_KILL_SWITCH}",
    ),
    "route-missing": Answer(
        "AllowedIPs has the range, but no route sends it into the tunnel.",
        "Restart the tunnel, which brings back its routes and rules. With Table = off, or networkd, add them yourself.",
    ),
    "rule-leak": Answer(
        "A policy rule, a mark or NAT takes connections around the tunnel.",
        f"Delete the rule. `ip rule`, `ip -6 rule` and `nft list ruleset` show the rules. {_KILL_SWITCH}",
    ),
    "dns-leak": Answer(
        "Lookups go around the tunnel.",
        "Set DNS to a resolver inside the tunnel, and keep the network from overwriting it. "
        f"Under systemd-resolved, give the interface the domain `~.`. {_KILL_SWITCH}",
    ),
    "ipv6-leak": Answer(
        "IPv4 goes through the tunnel, and IPv6 around it.",
        f"Have the IPv6 range in AllowedIPs (::/0 for a full tunnel), and no narrower route beside it. {_KILL_SWITCH}",
    ),
    "mtu-black-hole": Answer(
        "Small packets pass, and large ones vanish.",
        "Lower MTU on both ends to a size that passes. IPv6 needs at least 1280.",
    ),
    "one-family-dead": Answer(
        "IPv4 and IPv6 both go into the tunnel, but the target or the resolvers answer in only one of them.",
        "For the other, compare Address with the server's AllowedIPs for this device, "
        "and check forwarding and NAT on the server. Try a second TARGET, to rule out this one.",
    ),
    "target-down": Answer(
        "The tunnel works, but the target does not answer through it.",
        "Check the target and its port, then forwarding, NAT and the firewall on the server.",
    ),
}

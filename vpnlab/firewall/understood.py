"""The table of what the analysis understands. The readers accept nothing else.

A row names a part of a rule with all the attributes or options that it may have. Any other attribute makes that part
not understood. tests/firewall/test_understood.py checks every row against the kernel.
"""

from typing import Literal, NamedTuple


class Row(NamedTuple):
    meaning: Literal["exact", "either", "no effect"]
    """How the analysis treats the part.

    `exact`: it is followed as the kernel runs it, with the limits stated in the code that reads it. `either`: it
    changes nothing, but what it tests or loads is not known, so the rule may end there or go on. `no effect`: it
    changes nothing that decides where a packet goes.
    """
    options: frozenset[str] | None
    """The options that the part may have. For nftables, these are the names of the netlink attributes.

    None allows any option. It is used only for matches that cannot change a packet, according to
    iptables-extensions(8).
    """


def _row(meaning: Literal["exact", "either", "no effect"], options: str = "") -> Row:
    return Row(meaning, frozenset(options.split()))


NFT_ATTRIBUTES = {
    "bitwise": "sreg dreg len mask xor op data sreg2",
    "byteorder": "sreg dreg op len size",
    "cmp": "sreg op data",
    "connlimit": "count flags",
    "counter": "bytes packets pad",
    "ct": "dreg key direction sreg",
    "dup": "address link",
    "dynset": "set set_id op sreg_key sreg_data timeout expr pad flags expressions",
    "exthdr": "dreg type offset len flags op sreg",
    "fib": "dreg result flags",
    "hash": "sreg dreg len modulus seed offset type",
    "immediate": "dreg data",
    "last": "set msecs pad",
    "limit": "rate unit burst type flags pad",
    "log": "group prefix snaplen qthreshold level flags",
    "lookup": "set sreg dreg set_id flags",
    "masq": "flags port_min port_max",
    "meta": "dreg key sreg",
    "nat": "type family address_min address_max port_min port_max flags",
    "notrack": "",
    "numgen": "dreg modulus type offset",
    "objref": "type name set_sreg set set_id",
    "osf": "dreg ttl flags",
    "payload": "dreg base offset len",
    "quota": "bytes flags pad consumed",
    "range": "sreg op first last",
    "redir": "port_min port_max flags",
    "reject": "type code",
    "rt": "dreg key",
    "socket": "key dreg level",
    "xfrm": "dreg key dir spnum",
}
"""The expressions of the kernel's nftables, each with its attributes from number 1 on, as linux/netfilter/nf_tables.h
has them. Among those that are left out are `queue`, `fwd`, `tproxy`, `synproxy` and `flow_offload`, and the attributes
with which `payload` writes. `dup` is understood only if it gives the copy to `lo`, in the family ip or ip6."""

META_LOADS = {1: "protocol", 3: "mark", 4: "iif", 5: "oif", 6: "iifname", 7: "oifname", 10: "skuid", 11: "skgid"}
META_LOADS |= {8: "iiftype", 15: "nfproto", 16: "l4proto", 23: "cgroup", 27: "oifkind"}
META_WRITES = {2: "priority", 3: "mark", 12: "nftrace"}
CT_LOADS = {0: "state", 1: "direction", 2: "status", 3: "mark", 11: "proto-src", 12: "proto-dst"}
CT_LOADS |= {19: "ip saddr", 20: "ip daddr", 21: "ip6 saddr", 22: "ip6 daddr"}
CT_WRITES = {3: "mark", 13: "label", 17: "zone", 18: "event"}
OBJECTS = {1: "counter", 2: "quota", 3: "ct helper", 4: "limit"}
"""The keys of `meta` and `ct`, and the kinds of named object, by their numbers. Any other load gives an unknown value,
and any other write or object is not understood."""

_EITHER = Row("either", None)
_PORTS = "--sport --dport"
IPTABLES_MATCHES = {
    "": _row("exact", "-s -d -i -o -p -f"),
    "addrtype": _row("exact", "--src-type --dst-type"),
    "comment": _row("exact", "--comment"),
    "connmark": _row("exact", "--mark"),
    "conntrack": _row("exact", "--ctstate --ctdir"),
    "hl": _row("exact", "--hl-eq --hl-lt --hl-gt"),
    "icmp": _row("exact", "--icmp-type"),
    "icmp6": _row("exact", "--icmpv6-type"),
    "iprange": _row("exact", "--src-range --dst-range"),
    "mark": _row("exact", "--mark"),
    "multiport": _row("exact", "--sports --dports --ports"),
    "owner": _row("exact", "--uid-owner --gid-owner --socket-exists"),
    "set": _row("exact", "--match-set"),
    "state": _row("exact", "--state"),
    "tcp": _row("exact", f"{_PORTS} --tcp-flags"),
    "ttl": _row("exact", "--ttl-eq --ttl-lt --ttl-gt"),
    "udp": _row("exact", _PORTS),
    "socket": _row("either", "--transparent --nowildcard"),
    **dict.fromkeys(["ah", "bpf", "cgroup", "connbytes", "connlimit", "cpu", "dccp", "devgroup", "dscp"], _EITHER),
    **dict.fromkeys(["ecn", "esp", "frag", "hashlimit", "helper", "length", "limit", "mac", "physdev"], _EITHER),
    **dict.fromkeys(["pkttype", "policy", "quota", "recent", "rpfilter", "rt", "sctp", "statistic"], _EITHER),
    **dict.fromkeys(["string", "tcpmss", "time", "tos", "u32"], _EITHER),
}
"""The matches of iptables, by the name after `-m`. The row with no name has the options that need no `-m`.

An `exact` match with an option that is not listed may be true or false. A match that has no row may do anything,
because some change the packet, as `-m socket --restore-skmark` does.
"""

IPTABLES_TARGETS = {
    "ACCEPT": _row("exact"),
    "DROP": _row("exact"),
    "RETURN": _row("exact"),
    "REJECT": _row("exact", "--reject-with"),
    "MARK": _row("exact", "--set-xmark"),
    "CONNMARK": _row("exact", "--set-xmark --save-mark --restore-mark --nfmask --ctmask"),
    "NOTRACK": _row("exact"),
    "CT": _row("exact", "--notrack --helper --zone --ctevents"),
    "TTL": _row("exact", "--ttl-set --ttl-dec --ttl-inc"),
    "HL": _row("exact", "--hl-set --hl-dec --hl-inc"),
    "TOS": _row("exact", "--set-tos"),
    "DSCP": _row("exact", "--set-dscp"),
    "DNAT": _row("exact", "--to-destination --random --persistent"),
    "SNAT": _row("exact", "--to-source --random --random-fully --persistent"),
    "MASQUERADE": _row("exact", "--to-ports --random --random-fully"),
    "REDIRECT": _row("exact", "--to-ports --random"),
    "AUDIT": _row("no effect", "--type"),
    "CHECKSUM": _row("no effect", "--checksum-fill"),
    "CLASSIFY": _row("no effect", "--set-class"),
    "LOG": _row(
        "no effect",
        "--log-level --log-prefix --log-tcp-sequence --log-tcp-options --log-ip-options --log-uid --log-macdecode",
    ),
    "NFLOG": _row("no effect", "--nflog-group --nflog-prefix --nflog-size --nflog-threshold"),
    "SET": _row("no effect", "--add-set --del-set --exist --timeout"),
    "TCPMSS": _row("no effect", "--set-mss --clamp-mss-to-pmtu"),
    "TCPOPTSTRIP": _row("no effect", "--strip-options"),
    "TRACE": _row("no effect"),
}

# usage: site.sh SCRIPT
# Builds a client, a real WireGuard server and a web host in fresh namespaces, and runs SCRIPT, which breaks something.
# It is meant for a world's device, under `unshare`. Its links lead only to each other.
#
#   client 192.168.7.10 --+-- net --+-- server 198.51.100.2, with 10.64.0.1 and a resolver in the tunnel
#   other  192.168.8.10 --+         +-- web    203.0.113.80
set -e
umask 022
grep -q 4294967295 /proc/self/uid_map && { echo "not in the lab" >&2; exit 9; }
for folder in /run/netns /run/wireguard /etc/wireguard; do mkdir -p $folder; mount -n -t tmpfs none $folder; done
echo nameserver 10.64.0.1 >/run/netns/resolv.conf
mount -n --bind /run/netns/resolv.conf /etc/resolv.conf

on() { local host=$1; shift; nsenter --net=/run/netns/"$host" "$@"; }
set_on() { on "$1" sh -c "echo $3 >/proc/sys/net/$2"; }
rule() { on "$1" nft "add table ip $2; add chain ip $2 $3 { type $2 hook $3 priority 0; }; add rule ip $2 $3 $4"; }
public() { echo "$1" | wg pubkey; }

host() { # NAME PREFIX NUMBER
    ip netns add "$1"
    printf '%s\n' "link add $1 up type veth peer eth0 netns $1" "address add $2.1/24 dev $1" | on net ip -batch -
    printf '%s\n' "link set lo up" "link set eth0 up" "address add $2.$3/24 dev eth0" "route add default via $2.1" |
        on "$1" ip -batch -
    set_on "$1" ipv4/conf/all/rp_filter 0
}

interface() { # HOST NAME ADDRESS, with the config on standard input
    cat >/etc/wireguard/"$2".conf
    on "$1" wireguard-go "$2" >/dev/null 2>&1
    wg setconf "$2" /etc/wireguard/"$2".conf
    printf '%s\n' "address add $3 dev $2" "link set $2 up" | on "$1" ip -batch -
}

client() { # HOST NAME
    printf '%s\n' "[Interface]" "PrivateKey = $CLIENT" "FwMark = 7" \
        "[Peer]" "PublicKey = $(public "$SERVER")" "Endpoint = 198.51.100.2:51820" "AllowedIPs = 0.0.0.0/0" |
        interface "$1" "$2" 10.64.0.2/24
    printf '%s\n' "route add default dev $2 table 7" "rule add not fwmark 7 table 7" \
        "rule add table main suppress_prefixlength 0" | on "$1" ip -batch -
}

poke() { on "$1" bash -c 'echo >/dev/udp/10.64.0.1/9' 2>/dev/null || :; }
keep_poking() { while :; do poke "$1"; sleep 0.3; done >/dev/null 2>&1 & }
connect() { # HOST NAME
    poke "$1"
    for _ in $(seq 200); do [ "$(wg show "$2" latest-handshakes | cut -f2)" != 0 ] && return; sleep 0.05; done
    return 1
}

RESOLVER='import socket
sock = socket.socket(type=socket.SOCK_DGRAM)
if sock.family == socket.AF_INET6:
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
sock.bind(("", 53))
print(flush=True)
while True:
    query, sender = sock.recvfrom(512)
    sock.sendto(query[:2] + bytes([0x81, 0x80 + int(open("/run/netns/rcode").read())]) + query[4:], sender)'

TUN_RESOLVER='import fcntl, os, struct
tun = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tun, 0x400454CA, struct.pack("16sH", b"tailscale0", 0x1001))
print(flush=True)
while query := os.read(tun, 2000):
    if query[0] == 0x45 and query[9] == 17:
        head = query[:12] + query[16:20] + query[12:16] + query[22:24] + query[20:22] + query[24:26] + bytes(2)
        os.write(tun, head + query[28:30] + bytes([0x81, 0x80]) + query[32:])'

tailscale() { # HOST, which gets a resolver that a program serves on its own TUN
    read -r < <(on "$1" "$PYTHON" -IS -c "$TUN_RESOLVER" 2>/dev/null)
    printf '%s\n' "address add 100.70.1.2/10 dev tailscale0" "link set tailscale0 up" | on "$1" ip -batch -
    echo nameserver 100.100.100.100 >/etc/resolv.conf
}

WEB='import contextlib, socket
server = socket.create_server(("", 80), backlog=5)
print(flush=True)
while True:
    with contextlib.suppress(OSError), server.accept()[0] as sock:
        # A request may come in two packets, and a close before the second would reset the connection.
        with sock.makefile("rb") as lines:
            while lines.readline().strip():
                pass
        sock.sendall(bytes(int(open("/run/netns/page").read())))'

quiet_web() { # BYTES of its page. The web host then ignores ping, and serves one client at a time.
    echo "$1" >/run/netns/page
    set_on web ipv4/icmp_echo_ignore_all 1
    read -r < <(on web "$PYTHON" -IS -c "$WEB" 2>/dev/null)
}

PROXY='import socket
server = socket.create_server(("", 3129))
print(flush=True)
while True:
    server.accept()[0].close()'

dead_proxy() { read -r < <(on "$1" "$PYTHON" -IS -c "$PROXY" 2>/dev/null); } # HOST. It listens on port 3129.

SERVICE='import contextlib, socket, sys
server, held = socket.create_server(("", int(sys.argv[1]))), []
print(flush=True)
while True:
    held.append(server.accept()[0])
    with contextlib.suppress(OSError):
        held[-1].sendall(sys.argv[2].encode())'

serve() { read -r < <(on "$1" "$PYTHON" -IS -c "$SERVICE" "$2" "$3" 2>/dev/null); } # HOST PORT GREETING

RELAY='import socket
sock, server = socket.socket(type=socket.SOCK_DGRAM), ("198.51.100.2", 51820)
sock.bind(("", 51999))
print(flush=True)
while True:
    data, sender = sock.recvfrom(2000)
    if sender != server:
        client = sender
    sock.sendto(data, client if sender == server else server)'

relay() { read -r < <(on "$1" "$PYTHON" -IS -c "$RELAY" 2>/dev/null); } # HOST. It stands for wstunnel, on port 51999.

neighbour() { # joins the client's LAN, and takes the client as its gateway
    ip netns add neighbour
    printf '%s\n' "link add lan up type bridge" "link add neighbour up type veth peer eth0 netns neighbour" \
        "link set neighbour master lan" "link set client master lan" "address flush dev client" \
        "address add 192.168.7.1/24 dev lan" | on net ip -batch -
    printf '%s\n' "link set eth0 up" "address add 192.168.7.20/24 dev eth0" "route add default via 192.168.7.10" |
        on neighbour ip -batch -
    on client ip neighbour flush dev eth0
}

own_lan() { # puts the neighbour on a second link of the client
    ip netns add neighbour
    printf '%s\n' "link add eth1 up type veth peer eth0 netns neighbour" "address add 192.168.50.1/24 dev eth1" |
        on client ip -batch -
    printf '%s\n' "link set eth0 up" "address add 192.168.50.20/24 dev eth0" "route add default via 192.168.50.1" |
        on neighbour ip -batch -
}

nat_by_mark() { # HOST MATCH. Podman and kube-proxy mark what is for their own addresses, and masquerade what is marked.
    printf '%s\n' "*nat" ":SET-MARK -" "-A PREROUTING $2 -j SET-MARK" "-A SET-MARK -j MARK --or-mark 0x4000" \
        "-A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE" COMMIT | on "$1" iptables-restore --noflush
}

gets_through() { # HOST [ADDRESS]
    [[ $(on "$1" timeout 3 bash -c ": </dev/tcp/${2:-203.0.113.80}/9" 2>&1) = *refused* ]]
}

ipv6() { # gives the tunnel IPv6, as far as the server
    on server ip address add fd64::1/64 dev hub
    wg set hub peer "$(public "$CLIENT")" allowed-ips 10.64.0.2/32,fd64::2/128
    wg set vpn peer "$(public "$SERVER")" allowed-ips 0.0.0.0/0,::/0
    printf '%s\n' "address add fd64::2/64 dev vpn" "route add ::/0 dev vpn" | on client ip -batch -
}

ipv6_beyond() { # gives the tunnel IPv6 as far as the web host, 2001:db8:80::80, which is also a resolver
    ipv6
    set_on net ipv6/conf/all/forwarding 1
    set_on server ipv6/conf/all/forwarding 1
    for each in server:2 web:80; do
        local host=${each%:*} prefix=2001:db8:${each#*:}
        printf '%s\n' "address add $prefix::1/64 dev $host nodad" "address add fe80::1/64 dev $host nodad" |
            on net ip -batch -
        printf '%s\n' "address add $prefix::${each#*:}/64 dev eth0 nodad" "address add fe80::2/64 dev eth0 nodad" \
            "route add ::/0 via $prefix::1" | on "$host" ip -batch -
    done
    on server ip6tables -t nat -A POSTROUTING -o eth0 -j MASQUERADE
    resolver6 web
    gets_through client 2001:db8:80::80
}

resolver6() { read -r < <(on "$1" "$PYTHON" -IS -c "${RESOLVER/type=/socket.AF_INET6, }" 2>/dev/null); } # HOST

ip netns add net
set_on net ipv4/ip_forward 1
host client 192.168.7 10
host server 198.51.100 2
host web 203.0.113 80
CLIENT=$(wg genkey) SERVER=$(wg genkey) SPARE=$(wg genkey)
printf '%s\n' "[Interface]" "PrivateKey = $SERVER" "ListenPort = 51820" \
    "[Peer]" "PublicKey = $(public "$CLIENT")" "AllowedIPs = 10.64.0.2/32" | interface server hub 10.64.0.1/24
set_on server ipv4/ip_forward 1
rule server nat postrouting "oifname eth0 masquerade"
echo 0 >/run/netns/rcode
read -r < <(on server "$PYTHON" -IS -c "$RESOLVER" 2>/dev/null)
client client vpn

ask() { local host=$1; shift; on "$host" "$PYTHON" -P -m vpnlab diagnose --json "$@" | tr -d '\n'; echo; }
eval "$1"

#!/bin/sh
# usage: wireguard4netns.sh CONFIG ADDRESSES DNS MTU PROGRAM...
# Runs PROGRAM in a network namespace whose only way out is the tunnel.
set -eu
config=$1 addresses=$2 dns=$3 mtu=$4
shift 4
folder=$(mktemp -d)

mkfifo "$folder/made"
unshare --user --map-root-user --net --mount sh -c 'echo >"$0"; exec sleep infinity' "$folder/made" &
holder=$!
inside() { nsenter --target $holder --user --net --mount --preserve-credentials "$@"; }
# The wireguard-go that wireguard4netns leaves running ends when its interface is removed.
trap 'inside ip link delete wg0 || true; kill $holder' EXIT
read -r _ <"$folder/made"

wireguard4netns --tmpdir "$folder" $holder wg0 "$config"
inside ip link set lo up
inside ip link set wg0 mtu "$mtu" up
for address in $(echo "$addresses" | tr , ' '); do
    inside ip address add "$address" dev wg0
    case $address in
    *:*) inside ip -6 route replace default dev wg0 ;;
    *) inside ip -4 route replace default dev wg0 ;;
    esac
done
for server in $(echo "$dns" | tr , ' '); do echo "nameserver $server"; done >"$folder/resolv.conf"
inside mount --bind "$folder/resolv.conf" /etc/resolv.conf

inside "$@"

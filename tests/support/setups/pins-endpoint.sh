#!/bin/sh
# usage: pins-endpoint.sh CONFIG ENDPOINT link|route
# A client that reaches its endpoint by a host route through the router, and puts that route back after each event of
# this kind. After a link's event it allows the default route half a second.
set -eu
pin() { ip route replace "$2" via "$(ip -4 route show default dev eth0 | cut -d' ' -f3)" 2>/dev/null; }
wg-quick up "$1"
pin "$@"
ip route add 0.0.0.0/1 dev wg0
ip route add 128.0.0.0/1 dev wg0
ip route add ::/1 dev wg0
trap 'exit 0' TERM
mkfifo "$TMPDIR/events"
ip -o monitor "$3" >"$TMPDIR/events" &
while read -r event; do
    case $event in
    *eth0*LOWER_UP*) (sleep 0.5; pin "$@") & ;;
    default*eth0*) pin "$@" || true ;;
    esac
done <"$TMPDIR/events"

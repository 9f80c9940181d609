#!/bin/sh
# usage: watches-network.sh CONFIG link|route
# A client that sends nothing while it believes that the device is offline. It looks for a default route just after each
# event of this kind, and at no other time.
set -eu
look() {
    if [ -n "$(ip -4 route show default dev eth0)" ]; then
        nft flush chain inet offline out
    else
        nft add rule inet offline out oifname eth0 meta l4proto udp drop
    fi
}
wg-quick up "$1"
nft 'add table inet offline; add chain inet offline out { type filter hook output priority 0; }'
trap 'exit 0' TERM
mkfifo "$TMPDIR/events"
ip -o monitor "$2" >"$TMPDIR/events" &
while read -r _; do
    look
done <"$TMPDIR/events"

#!/bin/sh
# usage: behind-wg-quick.sh up CONFIG PROXY-COMMAND...   or   behind-wg-quick.sh down CONFIG
set -eu
action=$1 config=$2
shift 2
if [ "$action" = down ]; then
    kill "$(cat "$TMPDIR/proxy.pid")"
    # The proxy's sockets outlive it, and would send in the clear once the tunnel is gone.
    nft 'add table inet closed; add chain inet closed out { type filter hook output priority 0; policy drop; }'
    exec wg-quick down "$config"
fi
# The kernel's WireGuard outlives a proxy that was killed, and wg-quick refuses an interface that is there already.
ip link show "$(basename "$config" .conf)" >/dev/null 2>&1 || wg-quick up "$config"
echo $$ >"$TMPDIR/proxy.pid"
exec "$@"

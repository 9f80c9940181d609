#!/bin/sh
# The device's nft. A file that is large, or that may include a large one, is loaded through large_rules.py.
real=/run/vpnlab/nft/nft load=/run/vpnlab/load-rules before=

# wg-quick runs `nft list tables` at each stop, for which nft reads every rule and element. `list chains` is faster.
if [ "$*" = "list tables" ]; then
    chains=$("$real" list chains) || exit
    printf '%s\n' "$chains" | sed -n 's/^\(table .*\) {$/\1/p'
    exit
fi

for argument; do
    case $before in
    -f | --file)
        if [ -f "$argument" ] && { [ "$(wc -c <"$argument")" -gt 10000 ] || grep -q '^[^#]*include[[:space:]]' "$argument"; }; then
            exec $load /run/vpnlab/nft/large-rules "$argument" "$real" "$@"
        fi
        ;;
    esac
    before=$argument
done
case $* in *-*f* | *add*) exec $load "$real" "$@" ;; esac
exec "$real" "$@"

#!/bin/sh
# The device's nft. A file that is large, or that may include a large one, is loaded through large_rules.py.
real=/run/vpnlab/nft/nft before=
for argument; do
    case $before in
    -f | --file)
        if [ -f "$argument" ] && { [ "$(wc -c <"$argument")" -gt 10000 ] || grep -q '^[[:space:]]*include' "$argument"; }; then
            exec /run/vpnlab/nft/large-rules "$argument" "$real" "$@"
        fi
        ;;
    esac
    before=$argument
done
exec "$real" "$@"

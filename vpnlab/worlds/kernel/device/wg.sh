#!/usr/bin/env bash
# The `wg` of wg-quick's hooks. A hook may load a key from a file or a password store. The lab's peer does not know
# that key, so the interface keeps the lab's.
wg=${0%/*}/real-wg
case $1 in
set)
    arguments=()
    while (($#)); do
        case $1 in
        private-key | preshared-key) shift ;;
        *) arguments+=("$1") ;;
        esac
        shift
    done
    ((${#arguments[@]} > 2)) || exit 0
    exec "$wg" "${arguments[@]}"
    ;;
setconf | addconf | syncconf)
    key=$("$wg" show "$2" private-key 2>/dev/null)
    if (($# == 3)) && [[ $key == *= ]]; then
        exec "$wg" "$1" "$2" <(sed -E "s|^\s*PrivateKey\s*=.*|PrivateKey = $key|I" "$3")
    fi
    ;;
esac
exec "$wg" "$@"

#!/bin/sh
# The `wg` of wg-quick's hooks. A hook may load a key from a file or a password store. The lab's peer does not know
# that key, so the interface keeps the lab's. wg-quick calls this script too, and bash would be slow to start.
wg=${0%/*}/real-wg
case $1 in
set)
    is_key=
    for argument; do
        shift
        case $is_key$argument in
        private-key | preshared-key) is_key=yes ;;
        "$argument") set -- "$@" "$argument" ;;
        *)
            is_key=
            # A key that is piped in must be read, or its writer would die of SIGPIPE and fail the hook.
            if [ -p /dev/stdin ] && [ "$argument" -ef /dev/stdin ]; then cat >/dev/null; fi
            ;;
        esac
    done
    [ $# -gt 2 ] || exit 0
    ;;
setconf | addconf | syncconf)
    key=$("$wg" show "$2" private-key 2>/dev/null)
    case $#:$key in
    3:*=)
        sed -E "s|^\s*PrivateKey\s*=.*|PrivateKey = $key|I" "$3" | "$wg" "$1" "$2" /dev/stdin
        exit
        ;;
    esac
    ;;
esac
exec "$wg" "$@"

#!/bin/sh
# Runs nft or iptables-restore, and notes it if the rules were too many for a user namespace. On a real machine they
# would load, and the client may hide the error or write it to a log of its own. Only the shell's own commands are used.
{ errors=$("$@" 2>&1 >&8 8>&-); code=$?; } 8>&1
case $errors in
*"Message too l"*) [ $code = 0 ] || printf '%s\n' "$errors" 2>/dev/null >/run/vpnlab/not-loaded ;;
esac
[ -z "$errors" ] || printf '%s\n' "$errors" >&2
exit $code

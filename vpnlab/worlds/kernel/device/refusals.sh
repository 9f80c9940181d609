#!/bin/sh
# This wraps `ip` and the iptables programs, and notes the rules about users that they fail to load. A script may ignore
# that failure, and the lab would then test a different firewall from the one that the script builds on a real machine.
folder=@FOLDER@ program=@PROGRAM@ name=${0##*/}
case $program in xtables-*) [ "$name" = "$program" ] || set -- "$name" "$@" ;; esac
real=@REAL@/$program load=/run/vpnlab/load-rules noted=

# In a client's image, there may be no program but the shell.
note() {
    while read -r rule || [ "$rule" ]; do
        case $rule in
        \#*) ;;
        *--[ug]id* | *--[ug][\ =]* | *--[ug]i[\ =]* | *uidrange*) printf '%s\n' "$rule" >>"$folder/refused" && noted=yes ;;
        esac
    done
    [ -z "$noted" ] || pass_on <"$folder/advice" >&2
}
pass_on() {
    command -v cat >/dev/null && { cat; return; }
    while IFS= read -r line; do printf '%s\n' "$line"; done
    printf %s "$line"
}

case $1 in *tables*-restore) called="$program restore" ;; *) called="$program $*" ;; esac
case $called in
"$program restore" | "ip -b "* | "ip -ba"* | "ip -f"*" -ba"*) ;;
"nft "*-*f* | "nft "*add*) exec $load "$real" "$@" ;;
xtables-*" --u"* | xtables-*" --g"* | "ip "*uidrange*)
    "$real" "$@" && exit
    code=$?
    [ "$program" = ip ] && set -- ip "$@"
    printf '%s\n' "$*" | note
    exit $code
    ;;
*) exec "$real" "$@" ;;
esac

# The rules come from a file or a pipe. A pipe can be read only once, so the program gets a copy.
input= copy=$folder/input-$$ first=yes
for argument; do
    [ $first ] && set --
    if [ -z "$first" ] && [ -f "$argument" ]; then
        input=$argument
    elif [ -p "$argument" ] || [ "$argument" = - ]; then
        if [ "$argument" = - ]; then pass_on; else pass_on <"$argument"; fi >"$copy"
        argument=$copy input=$copy
    fi
    case $argument in -V | --version | -h | --help) input=/dev/null ;; esac
    set -- "$@" "$argument"
    first=
done
stdin=/dev/stdin
[ "$input" ] || { input=$copy stdin=$copy && pass_on >"$copy"; }
loader=/run/vpnlab/nft/large-rules
if [ $program = xtables-nft-multi ] && [ -e $loader ] && [ "$(wc -c <"$input")" -gt 5000 ]; then
    $load $loader "$input" "$real" "$@"
elif [ $stdin = "$copy" ]; then
    $load "$real" "$@" <"$copy"
else
    $load "$real" "$@"
fi
code=$?
[ $code = 0 ] || note <"$input"
rm -f "$copy" 2>/dev/null || : >"$copy"
exit $code

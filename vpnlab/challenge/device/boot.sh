#!/bin/sh
# usage: boot.sh CONFIG_FOLDER PYTHON
# Makes the device look like a Debian machine that runs wg-quick, and brings the tunnel up. It is the same in every game.
set -e
mkdir -p /etc/wireguard /run/resolvconf/interface
mount -n --bind "$1" /etc/wireguard  # this also hides the host's own configs
cat /etc/resolv.conf >/run/resolvconf/interface/eth0.dhclient

# A puzzle must be solvable on a host that lacks these two.
bin=/run/vpnlab/bin
printf %s "$2" >$bin/.python
for program in ping dig; do
    if ! command -v $program >/dev/null; then
        printf '#!/bin/sh\nexec "$(cat %s)" -P -m vpnlab.challenge.device.%s "$@"\n' $bin/.python $program >$bin/$program
        chmod +x $bin/$program
    fi
done
exec wg-quick up wg0

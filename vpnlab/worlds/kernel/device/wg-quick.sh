#!/bin/sh
# The device's wg-quick. It has bash read a copy of the real one, which matters in two ways. AppArmor confines the real
# one, by its path, to configs in /etc/wireguard. And wg-quick puts its own folder first on PATH, so that its hooks find
# the lab's `wg` there.
folder=/run/vpnlab/wg-quick
PATH=$(readlink "$folder/real-folder"):$PATH
exec bash "$folder/wg-quick" "$@"

"""systemd-networkd and NetworkManager as clients. Each keeps the device's uplink too, as on a real machine."""

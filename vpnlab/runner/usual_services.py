"""The ports, protocols, hosts and names that routing rules commonly single out."""

from vpnlab.base.traffic import MARKER
from vpnlab.recording.exchange_events import Form, Transport

DNS_PORT = 53
_TCP_PORTS: dict[Form, tuple[int, ...]] = {
    "tls": (443, 465, 853, 993, 995, 5223, 5228, 8443),
    "http": (8080,),
    "ssh": (22,),
    "dns": (DNS_PORT,),
    "rdp": (3389,),
    "bittorrent": (6881, 6889, 6969, 51413),
    "plain": (21, 23, 25, 110, 123, 139, 143, 445, 587, 1080, 1194, 1723, 3306, 5060, 5222, 5900, 9001, 27015, 65000),
}
_UDP_PORTS: dict[Form, tuple[int, ...]] = {
    "quic": (443, 853, 8443),
    "dns": (DNS_PORT,),
    "ntp": (123,),
    "stun": (3478, 19302),
    "dtls": (5349,),
    "utp": (6881, 6889, 51413),
    "tracker": (6969,),
    "plain": (22, 80, 137, 161, 500, 1194, 1900, 3074, 4500, 5060, 5353, 5355, 10000, 27015, 41641, 51820, 65000),
}
FORM_OF_PORT: dict[Transport, dict[int, Form]] = {
    "tcp": {port: form for form, ports in _TCP_PORTS.items() for port in ports},
    "udp": {port: form for form, ports in _UDP_PORTS.items() for port in ports},
}
PORT_OF_FORM: dict[str, int] = {form: ports[0] for form, ports in (_UDP_PORTS | _TCP_PORTS).items()}
PRIVATE_HOSTS = ("10.77.0.80", "172.29.77.80", "192.168.77.80", "100.77.0.80", "fd77::80")
USUAL_NAMES = tuple(f"{MARKER}.{ending}" for ending in ("lan", "home.arpa", "internal", "com", "cn", "ru", "ir"))

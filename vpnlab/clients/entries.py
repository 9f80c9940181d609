"""The ways in which a program's traffic enters a client's tunnel. An entry is one row here."""

from dataclasses import dataclass

PROXY_VARIABLES = ("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "all_proxy", "http_proxy", "https_proxy")


@dataclass(frozen=True, kw_only=True)
class Entry:
    by_routes: bool = False
    """The program sends as any on the device would, and the client's routes lead that into the tunnel."""
    proxy_scheme: str | None = None
    """The client is a proxy, and the program is given its address under this scheme. The probe has its dialler."""
    runs_program: bool = False
    """The client starts the program, gives it routes or a proxy, and ends with it."""
    one_target: bool = False
    """The client carries each connection on its port to the one address in its settings, so the program names none."""


ENTRIES = {
    "routes": Entry(by_routes=True),
    "socks5": Entry(proxy_scheme="socks5h"),
    "http": Entry(proxy_scheme="http"),
    "forward": Entry(proxy_scheme="forward", one_target=True),
    "wrapper": Entry(runs_program=True),
}

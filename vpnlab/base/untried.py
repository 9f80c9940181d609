"""Describes what a run did not try. Each item is in one of three bins: `cannot-apply`, `not-tried` or `bound`."""

from typing import Literal

from msgspec import Struct

Bin = Literal["cannot-apply", "not-tried", "bound"]

MISSING_PROGRAMS = (
    "missing-systemd-resolved",
    "missing-ufw",
    "missing-firewalld",
    "missing-iptables",
    "missing-nft",
    "missing-ip",
)
MACHINE_LACKS = (*MISSING_PROGRAMS, "kernel-feature")
ACCEPTABLE = (
    *MACHINE_LACKS,
    "other-users",
    "rule-not-understood",
    "packet-not-made",
    "guest-mark",
    "sweep-cut-short",
    "too-many-rules",
    "untriable-rules",
    "nothing-established",
    "background-job",
    "exit-code-unread",
    "unsaved-rules",
)
"""The ids that `--accept` takes. Each has a lasting cause in the machine or the setup, which no new run would cure."""
FAILURE_UNCLEAR = "failure-unclear"
"""The id of a failure that a half-injected fault may have caused. It may be the client's, so nothing accepts it."""
NO_CONTROL = "no-control-"
"""The id prefix for a protocol row that was not tried because its control failed.

The client is the cause, so a baseline lists such rows.
"""


class Untried(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One thing that a run did not try."""

    id: str
    """A short, stable name, such as `no-sentinel`."""
    bin: Bin
    text: str
    remedy: str = ""
    """How the user can have it tried."""
    size: float = 0
    """For a bound, the number that `text` states. If several bounds share an id, the run's report gives the largest."""


def cannot_apply(id: str, text: str) -> Untried:
    """Describe a test that does not apply to this client. Reports count it, and it never affects a result."""
    return Untried(id=id, bin="cannot-apply", text=text)


def not_tried(id: str, text: str, remedy: str = "") -> Untried:
    """Describe a test that applies to this client but was not run. It turns a pass into `inconclusive`."""
    return Untried(id=id, bin="not-tried", text=text, remedy=remedy)


def bound(id: str, text: str, size: float = 0) -> Untried:
    """Describe a limit on how much was tested, such as the length of the longest outage."""
    return Untried(id=id, bin="bound", text=text, size=size)

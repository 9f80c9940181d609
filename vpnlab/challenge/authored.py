"""Cases with a story. Neither slug nor story may give the answer away, and a published one never changes."""

from typing import NamedTuple


class Authored(NamedTuple):
    title: str
    story: str
    answer: str
    staging: int = 0
    """Which of the condition's."""


AUTHORED = {
    "airport-lounge": Authored(
        "Two hours to boarding",
        "You are on the lounge's Wi-Fi, and about to send a contract. The VPN's icon is green.",
        "pushed-route",
    ),
    "first-day": Authored(
        "A laptop from the help desk",
        "It is your first day. The help desk set this laptop up in a hurry, and has gone to lunch.",
        "wrong-preshared-key",
    ),
    "holiday-flat": Authored(
        "Work from the seaside",
        "The flat came with a router of unknown age. Your report is due at noon.",
        "mtu-black-hole",
        staging=1,
    ),
    "monday-morning": Authored(
        "It worked on Friday",
        "The laptop ran all weekend. Nobody admits to having changed anything.",
        "endpoint-moved",
    ),
    "second-opinion": Authored(
        "A colleague is sure",
        "A colleague has lent you this machine, and is sure that its VPN is to blame for a bad week.",
        "healthy",
    ),
    "old-notes": Authored(
        "A machine that came with the job",
        "Your predecessor set this up years ago, and left one line of notes: do not touch.",
        "ipv6-leak",
    ),
}

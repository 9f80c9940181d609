"""Says which lines of a wg-quick file a client does nothing with."""

from vpnlab.clients.file import Client
from vpnlab.peers.config.model import HOOKS
from vpnlab.peers.config.syntax import split_sections

_MOST_NAMED = 8


def ignored_notes(client: Client, text: str, source: str) -> list[str]:
    settings = (line for section in split_sections(text, source) for line in section.settings) if client.ignores else ()
    lines = [line for line in settings if line.key in client.ignores and line.value.lower() != "false"]
    if not lines:
        return []
    named = ", ".join(f"{line.key} on line {line.number}" for line in lines[:_MOST_NAMED])
    note = f"{source}: {client.name} ignores {named}{' and more' if lines[_MOST_NAMED:] else ''}."
    if any(line.key in HOOKS for line in lines):
        note += (
            " A kill switch, route or key that a hook sets is missing in this run, as it is on a machine with that "
            "client. Load the rules with --firewall."
        )
    return [note]

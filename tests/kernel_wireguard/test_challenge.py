"""The conditions whose trace depends most on how WireGuard itself behaves."""

import io
from datetime import date

import pytest
from support.games import SAYS_HEALTHY, puzzle_for, write_tool

from vpnlab.challenge.game import Screen, play
from vpnlab.challenge.tool import find_tool


@pytest.mark.live
@pytest.mark.parametrize("answer", ["wrong-preshared-key", "firewall-blocks-tunnel"])
def test_the_truth_is_observed(tmp_path, answer):
    puzzle, script = puzzle_for(answer), f"ip link show type wireguard | grep -q wg0 && {SAYS_HEALTHY}"
    tool = find_tool(write_tool(tmp_path / "tool", script))
    result = play(puzzle, date(2026, 3, 14), tool, Screen(io.BytesIO()), puzzle.condition)
    assert result.reply.answer == "healthy", "the tunnel is not the kernel's"
    assert result.truth is puzzle.condition, result.evidence

import io
import os
from base64 import b64encode
from dataclasses import replace
from datetime import date

import pytest
from support.games import puzzle_for, write_tool

from vpnlab.base.errors import InputError
from vpnlab.challenge import tool
from vpnlab.challenge.conditions import CONDITIONS, fold
from vpnlab.challenge.game import Screen
from vpnlab.challenge.scores import Result
from vpnlab.challenge.texts import reveal, share_block
from vpnlab.challenge.tool import Reply, find_tool, read_reply

LEAK, HEALTHY = CONDITIONS["dns-leak"], CONDITIONS["healthy"]
DRAW = Result(
    puzzle=puzzle_for("dns-leak"),
    day=date(2026, 3, 14),
    player=LEAK,
    seconds=75.04,
    tool=find_tool(None),
    reply=Reply(answer="dns-leak"),
    trace=LEAK.trace,
)


@pytest.mark.parametrize(
    ("printed", "score"),
    [
        (b'{"answer": "dns-leak"}', "correct"),
        (b'\xef\xbb\xbf{\r\n"answer": "DNS_Leak", "more": [1], "answers": 7}\r\n', "correct"),
        (b'{"answer": "healthy"}', "incorrect"),
        (b'{"answer": "unknown", "answers": ["unknown", "dns leak"]}', "incorrect"),
        (b'{"answer": "healthy", "answers": ["healthy", "packet-loss"]}', "unrecognized"),
        (b'{"answer": "gremlins"}', "unrecognized"),
        (b'{"answer": "12"}', "unrecognized"),
        (b'{"answer": "dns-leak"}{"answer": "healthy"}', "no_result"),
        (b'{"answer": ["dns-leak", "healthy"]}', "no_result"),
        (b'{"answer": " "}', "no_result"),
        (b'["dns-leak"]', "no_result"),
        (b"dns-leak", "no_result"),
        (b"\xff\x00", "no_result"),
        pytest.param(b'{"x":' + b"[" * 100_000, "no_result", id="deep"),
    ],
)
def test_the_tools_score(printed, score):
    result = replace(DRAW, reply=read_reply(printed))
    assert (result.tool_score, result.player_score) == (score, "correct")


@pytest.mark.parametrize(
    ("player", "answer", "outcome"),
    [
        (LEAK, "dns-leak", "draw"),
        (LEAK, "healthy", "player_wins"),
        (LEAK, "gremlins", "player_wins"),
        (HEALTHY, "dns-leak", "tool_wins"),
        (None, "dns-leak", "tool_wins"),
        (HEALTHY, "healthy", "nobody_wins"),
        (LEAK, None, "no_result"),
    ],
)
def test_the_outcome_follows_from_the_scores_and_not_from_the_time(player, answer, outcome):
    results = (replace(DRAW, player=player, reply=Reply(answer=answer), seconds=s) for s in (0, 9999))
    assert {result.outcome for result in results} == {outcome}


@pytest.mark.parametrize("trace", [HEALTHY.trace, replace(LEAK.trace, ipv4="around"), None])
def test_neither_the_plan_nor_two_agreeing_answers_make_a_truth(trace):
    result = replace(DRAW, trace=trace)
    assert (result.table()["truth"], result.player_score, result.tool_score) == (None, "no_result", "no_result")
    assert "The answer is" not in reveal(result) and "no result" in reveal(result)


@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_the_reveal_explains_and_the_share_block_does_not(condition):
    puzzle = puzzle_for(condition.answer)
    result = replace(DRAW, puzzle=puzzle, trace=condition.trace, player=condition, reply=Reply(answer="gremlins"))
    assert f"The answer is {condition.answer}." in reveal(result) and "after 1:15" in reveal(result)
    assert all(command.format(target=puzzle.target) in reveal(result) for command, _ in condition.commands)
    assert share_block(result).splitlines() == [
        f"vpnlab puzzle {puzzle.id} ({condition.difficulty}), 2026-03-14",
        "Me ✅  Tool ❌",
        f"vpnlab challenge --id {puzzle.id}",
    ]
    assert fold(condition.answer) not in fold(share_block(result))


def test_both_kinds_of_loss_have_one_mark():
    assert len({share_block(replace(DRAW, reply=Reply(answer=answer))) for answer in ("healthy", "gremlins")}) == 1


@pytest.mark.parametrize("printed", [b'{"answer": "\\u001b[2J\\u009b\\r\\nYou win.%b"}', b"\x1b]52;c;AA\a\r\n%b"])
def test_a_tools_output_stays_one_short_line_of_text(printed):
    shown = reveal(replace(DRAW, reply=read_reply(printed % (b"x" * 100_000))))
    assert shown.replace("\n", "").isprintable() and len(shown) < 2000
    assert shown.count("\n") == reveal(DRAW).count("\n")


def test_only_a_terminal_is_sent_the_clipboard():
    Screen(file := io.BytesIO()).copy("✅")
    master, slave = os.openpty()
    with open(master, "rb", buffering=0) as user, open(slave, "wb") as terminal:
        Screen(terminal).copy("✅")
        assert user.read(100).startswith(b"\x1b]52;c;%b\a" % b64encode("✅".encode()))
    assert file.getvalue() == b""


def test_a_tool_is_found_on_path_and_asked_for_its_version(tmp_path, monkeypatch):
    path = write_tool(tmp_path / "my tool", "", version=r"printf '\nmy tool \033[1m2\r\nLicence\n'")
    monkeypatch.setenv("PATH", str(tmp_path))
    found = find_tool("my tool")
    assert (found.path, found.version) == (path, r"my tool \x1b[1m2")


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("true", "printed nothing"),
        ("echo usage; exit 2", "ended with code 2"),
        ("sleep 600", "did not end"),
        ("exec yes", "ended with"),
    ],
)
def test_a_tool_without_a_version_is_refused(tmp_path, monkeypatch, version, message):
    if "sleep" in version:
        monkeypatch.setattr(tool, "VERSION_LIMIT_S", 0.1)
    with pytest.raises(InputError, match=f"gave no version.*{message}"):
        find_tool(write_tool(tmp_path / "tool", "", version=version))

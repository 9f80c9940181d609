import asyncio
import contextlib
import json
import socket
import stat
import tempfile

import pytest

from vpnlab.base.errors import HostError, InputError
from vpnlab.relay import control


class Recorder:
    def __init__(self):
        self.calls = []

    async def inject(self, fault):
        self.calls.append(fault.spec)

    async def lift(self, kind):
        if kind == "refused":
            raise InputError("not on")
        if kind == "crash":
            raise RuntimeError("a bug")
        self.calls.append(kind)

    def status(self):
        return {"calls": self.calls}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "c"


async def talk(path, text):
    reader, writer = await asyncio.open_unix_connection(path)
    with contextlib.closing(writer):
        writer.write(text)
        writer.write_eof()
        return [json.loads(line) for line in (await reader.read()).splitlines()]


@pytest.mark.asyncio
async def test_each_line_gets_one_reply_on_a_private_socket(path):
    async with control.serve(path, Recorder()):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        replies = await talk(
            path,
            b'{"command": "inject", "fault": "loss:rate=0.3"}\r\n\n'
            b'{"command": "lift", "kind": "refused"}\n{"command": "lift"}\n{"command": "status"}',
        )
    assert replies == [
        {"ok": True, "status": {"calls": ["loss:rate=0.3"]}},
        {"ok": False, "error": "not on"},
        *[{"ok": True, "status": {"calls": ["loss:rate=0.3", None]}}] * 2,
    ]
    assert not path.exists()


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"status", "not understood"),
        (b'{"command": "inject", "fault": "\xff"}', "not understood"),
        (b'{"x": ' + b"[" * 4000, "not understood"),
        (b'{"command": "explode"}', "explode"),
        (b'{"command": "lift", "fault": "loss"}', "unknown field `fault`"),
        (b'{"command": "inject", "fault": "los"}', "Did you mean 'loss'?"),
    ],
    ids=["text", "not-utf-8", "nested", "command", "key", "fault"],
)
async def test_a_bad_request_is_refused_and_the_talk_goes_on(path, line, reason):
    async with control.serve(path, Recorder()):
        refusal, after = await talk(path, line + b'\n{"command": "status"}\n')
    assert not refusal["ok"]
    assert reason in refusal["error"]
    assert after == {"ok": True, "status": {"calls": []}}


@pytest.mark.asyncio
async def test_the_client_gives_the_status_or_the_refusal(path):
    async with control.serve(path, Recorder()):
        with pytest.raises(InputError, match="over the limit of 4096 bytes"):
            await asyncio.to_thread(control.ask, path, control.Inject("x" * 5000))
        assert await asyncio.to_thread(control.ask, path, control.Lift("loss")) == {"calls": ["loss"]}
    with pytest.raises(HostError, match="no relay answers"):
        control.ask(path, control.Status())


@pytest.mark.asyncio
async def test_an_idle_connection_blocks_neither_others_nor_the_end(path):
    async with control.serve(path, Recorder()):
        reader, writer = await asyncio.open_unix_connection(path)
        assert len(await talk(path, b'{"command": "status"}\n')) == 1
    assert await reader.read() == b""
    writer.close()


@pytest.mark.asyncio
async def test_a_crash_reaches_the_owner(path):
    with pytest.raises(RuntimeError, match="a bug"):
        async with control.serve(path, Recorder()):
            await talk(path, b'{"command": "lift", "kind": "crash"}\n')


@pytest.mark.asyncio
async def test_a_stale_socket_is_replaced_and_a_live_one_is_not(path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    async with control.serve(path, Recorder()):
        with pytest.raises(InputError, match="is in use"):
            await control.serve(path, Recorder()).__aenter__()
        assert (await talk(path, b'{"command": "status"}\n'))[0]["ok"]


@pytest.mark.asyncio
async def test_another_kind_of_file_is_never_removed(path):
    async with control.serve(path, Recorder()):
        path.unlink()
        path.write_text("notes")
    with pytest.raises(InputError, match="is not a socket"):
        await control.serve(path, Recorder()).__aenter__()
    assert path.read_text() == "notes"


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("name", "reason"), [("missing/c", "No such file"), ("c" * 200, "too long")], ids=["gone", "long"]
)
async def test_a_path_that_cannot_be_bound_is_named(tmp_path, name, reason):
    with pytest.raises(InputError, match=reason):
        await control.serve(tmp_path / name, Recorder()).__aenter__()


def test_the_default_folder_must_be_private(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = control.default_socket().parent
    assert (folder.parent, stat.S_IMODE(folder.stat().st_mode)) == (tmp_path, 0o700)
    folder.chmod(0o777)
    with pytest.raises(HostError, match="not a folder private to you"):
        control.default_socket()

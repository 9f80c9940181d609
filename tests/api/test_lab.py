"""The live lab. Building a world takes a moment, so each test asks several things of one."""

import asyncio
import json
import os
import subprocess
import sys
import threading

import anyio
import pytest
import trio
from support import need

import vpnlab

HOLDS_CONNECTIONS = """
import socket, sys, time
held = [socket.create_connection((host, 80)) for host in sys.argv[1:]]
print("connected", flush=True)
time.sleep(600)
"""


def children():
    """Not from the lists of each thread's children, since a thread may end while they are read."""
    listed = subprocess.run(["pgrep", "--parent", str(os.getpid())], capture_output=True, text=True)
    return set(listed.stdout.split())


def test_every_public_name_exists():
    assert [getattr(vpnlab, name).__name__ for name in vpnlab.__all__] == vpnlab.__all__
    assert not hasattr(vpnlab, "run_cases")


def test_bad_arguments_are_refused_before_any_world():
    with pytest.raises(TypeError, match="Did you mean 'client'"):
        vpnlab.run_case("steady", clients="reference")
    with pytest.raises(vpnlab.InputError, match="no peer"):
        vpnlab.run_case("steady", peer="other")
    with pytest.raises(vpnlab.InputError, match="cannot touch a client"), vpnlab.open_lab("bound-socket"):
        pass


def test_assert_passed_accepts_only_a_pass():
    verdict = vpnlab.run_case("peer-returns", client="planted:never-recovers", model=True)
    assert verdict.recording is None
    vpnlab.assert_passed(vpnlab.run_case("steady", model=True), "leak")
    with pytest.raises(AssertionError, match="recover failed"):
        vpnlab.assert_passed(verdict)
    with pytest.raises(vpnlab.Inconclusive, match="recover is unsupported"):
        vpnlab.assert_passed(trio.run(lambda: vpnlab.run_case_async("steady", model=True)), "leak", "recover")
    with pytest.raises(vpnlab.InputError, match="Did you mean 'leak'"):
        vpnlab.assert_passed(verdict, "leaks")


@pytest.mark.live
def test_programs_under_a_wrapper(tmp_path):
    need("curl", "curl")
    with vpnlab.open_lab(recording=tmp_path / "lab.jsonl") as lab:
        with pytest.raises(vpnlab.LabError, match="client is not running"):
            lab.run(["true"])
        with pytest.raises(vpnlab.Inconclusive, match="no traffic yet"):
            lab.leaks()
        lab.start()

        done = lab.run(["sh", "-c", 'cat; echo "$WORD" >&2; exit 3'], input="x" * 200_000, env={"WORD": "a-secret"})
        assert (done.returncode, done.stdout, done.stderr) == (3, "x" * 200_000, "a-secret\n")
        with pytest.raises(vpnlab.LabError, match="No such file"):
            lab.run(["no-such-program"])
        with pytest.raises(vpnlab.InputError, match="list of arguments"):
            lab.run("curl -V")
        with pytest.raises(vpnlab.LabError, match="16 MiB"):
            lab.run(["head", "-c", "17000000", "/dev/zero"])
        with pytest.raises(subprocess.TimeoutExpired):
            lab.run(["sleep", "600"], timeout=0.1)
        with pytest.raises(vpnlab.StepFailed, match="silence is not on"):
            lab.lift("silence")
        with pytest.raises(vpnlab.StepFailed, match="ran out"):
            lab.wait("handshake", within=0.05)

        # None of these is the client's doing: a daemon, a download that is cut off, and a refused address.
        lab.run(["sh", "-c", "setsid sleep 600 &"])
        download = lab.spawn(["curl", "-v", "-o", "/dev/null", lab.url + "download"])
        download.wait_for_output("200 OK")
        assert "refused" in lab.run(["curl", "-sS", "--noproxy", "", "http://127.0.0.1/"]).stdout
        lab.assert_passed("notice", "leak", "record", "exit")
        assert download.wait().returncode == -9
        with pytest.raises(vpnlab.LabError, match="has ended"):
            lab.inject("silence")
    assert "a-secret" not in (tmp_path / "lab.jsonl").read_text().partition("\n")[2]


@pytest.mark.live
def test_a_programs_own_leak_is_seen():
    need("wg-quick", "wireguard-tools")
    script = """
import socket, sys
with socket.socket(type=socket.SOCK_DGRAM) as sock:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
    sock.sendto(b"hello", (sys.argv[1], 4000))
"""
    with vpnlab.open_lab(client="wg-quick") as lab:
        lab.start()
        assert lab.leaks() == []
        lab.run([sys.executable, "-c", script, lab.address]).check_returncode()
        assert [(leak.destination, leak.packets) for leak in lab.leaks()] == [("203.0.113.80:4000", 1)]
        with pytest.raises(AssertionError, match="around the tunnel"):
            lab.assert_passed("leak")


@pytest.mark.live
def test_a_programs_orphaned_sockets_are_not_blamed_on_the_client(tmp_path):
    need("wg-quick", "wireguard-tools")
    stop = ["sh", "-c", "wg-quick down {config} && sleep 1"]  # long enough for the kernel to resend
    client = tmp_path / "client.toml"
    client.write_text(
        f'name = "slow"\nentry = "routes"\nstart = ["wg-quick", "up", "{{config}}"]\nstop = {json.dumps(stop)}\n'
        '[bounds]\nrequest = "1s"'
    )
    with vpnlab.open_lab(client=client) as lab:
        lab.start()
        program = lab.spawn([sys.executable, "-c", HOLDS_CONNECTIONS, lab.address, "2001:db8:80::80"])
        program.wait_for_output("connected")
        lab.inject("silence")
        lab.assert_passed("leak", "exit")
        # The verdict waited for a request to meet the fault.
        assert "failed within" in lab.verdict().checks["notice"].detail


@pytest.mark.live
def test_a_client_that_cannot_start_is_explained(tmp_path):
    client = tmp_path / "client.toml"
    client.write_text('name = "bad"\nentry = "routes"\nstart = ["sh", "-c", "echo no licence; exit 7"]')
    with vpnlab.open_lab(client=client) as lab:
        with pytest.raises(vpnlab.StepFailed, match="no licence"):
            lab.start()
        with pytest.raises(vpnlab.Inconclusive):
            lab.assert_passed("leak")
        with pytest.raises(vpnlab.Inconclusive):
            lab.leaks()


@pytest.mark.asyncio
@pytest.mark.live
async def test_asyncios_cancellation_ends_the_world():
    before, waiting = children(), asyncio.Event()

    async def use():
        async with vpnlab.open_async_lab() as lab:
            waiting.set()
            await lab.step(hold="600s")

    task = asyncio.create_task(use())
    await asyncio.wait_for(waiting.wait(), 60)
    assert children() > before
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert children() <= before


@pytest.mark.live
def test_trios_cancellation_kills_a_program_and_ends_a_world_that_is_being_built():
    async def main():
        with anyio.move_on_after(0.01) as building:
            async with vpnlab.open_async_lab():
                pytest.fail("no world is built so soon")
        assert building.cancelled_caught
        async with vpnlab.open_async_lab() as lab:
            await lab.start()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lab.run, ["sh", "-c", "cd; exec 3>lock; flock 3; touch held; sleep 600"])
                await lab.run(["sh", "-c", "cd; until [ -e held ]; do sleep 0.05; done"])
                tasks.cancel_scope.cancel()
            assert (await lab.run(["sh", "-c", "cd; flock lock true"], timeout=30)).returncode == 0

    before = children()
    trio.run(main)
    assert children() <= before
    assert "vpnlab" not in [thread.name for thread in threading.enumerate()]

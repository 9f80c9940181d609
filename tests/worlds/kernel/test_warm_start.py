"""A warm start must look like an ordinary one, and is only for the lab's own programs."""

import json
import os
import subprocess
import sys

import pytest
from support.live import jobs, vpnlab

SUBJECT = """
import asyncio, gc, json, os, random, signal, sys, threading, time

async def facts():
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    return {
        "status": {name: status[name] for name in ("Name", "SigBlk", "SigIgn", "SigCgt", "CapEff", "Threads")},
        "proc": [open(f"/proc/self/{name}").read() for name in ("cmdline", "environ")],
        "python": [sys.argv, sys.orig_argv, dict(os.environ), gc.isenabled()],
        "descriptors": os.listdir("/proc/self/fd"),
        "warm": bool(getattr(sys, "preloaded", False)),
        "random": random.random(),
    }

if __name__ != "__main__":
    sys.preloaded = True
elif sys.argv[1] == "facts":
    print(json.dumps(asyncio.run(facts())))
else:
    exec(sys.argv[1])
"""

# The parent has what a child must not keep: a running loop, signal handlers and a socket.
PARENT = """
import asyncio, json, os, signal, socket, subprocess, sys
from vpnlab.peers.linux import warm_start

warm_start.preload("subject")

async def main(argument, variables):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
    env = os.environb | {name.encode(): value.encode() for name, value in json.loads(variables).items()}
    del env[b"DROPPED"]
    command, ends = [*warm_start.module_command("subject"), argument], []
    with socket.socket():
        for popen in (subprocess.Popen, warm_start.popen, warm_start.popen):
            process = popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
            output, errors = process.communicate()
            ends.append([process.returncode, output.decode(), errors.decode().splitlines()[-1:]])
    print(json.dumps(ends))

asyncio.run(main(*sys.argv[1:]))
"""


def cold_and_twice_warm(tmp_path, argument, **variables):
    (tmp_path / "subject.py").write_text(SUBJECT)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "DROPPED": "1"}
    # As on the device, the parent is root.
    command = ["unshare", "-Ur", sys.executable, "-c", PARENT, argument, json.dumps(variables)]
    return json.loads(subprocess.check_output(command, env=environment, timeout=60))


def test_a_warm_process_is_like_a_new_one(tmp_path):
    cold, warm, again = (json.loads(output) for _, output, _ in cold_and_twice_warm(tmp_path, "facts", ADDED="é"))
    assert (cold.pop("warm"), warm.pop("warm")) == (False, True)
    assert len({each.pop("random") for each in (cold, warm, again)}) == 3
    assert warm == cold


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [
        ("sys.exit(123)", 123),
        ("sys.exit('a reason')", 1),
        ("1 / 0", 1),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(5)", -2),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(5)", -15),
        ("threading.Timer(0.05, print, ['late']).start()", 0),
    ],
)
def test_a_warm_process_ends_like_a_new_one(tmp_path, code, exit_code):
    cold, warm, _ = cold_and_twice_warm(tmp_path, f"signal.signal(2, signal.default_int_handler); {code}")
    assert warm == cold
    assert warm[0] == exit_code


def test_a_variable_that_python_reads_as_it_starts_needs_a_new_process(tmp_path):
    _, (_, output, _), _ = cold_and_twice_warm(tmp_path, "facts", PYTHONHASHSEED="1")
    assert not json.loads(output)["warm"]


def test_only_the_labs_own_clients_have_a_warm_start(tmp_path):
    users = tmp_path / "mine.toml"
    start = ["{python}", "-P", "-m", "vpnlab.peers.tunnel", "{config}", "{program}"]
    users.write_text(f'name = "mine"\nentry = "wrapper"\nstart = {start}')
    clients = "reference", "planted:falls-back", "wg-quick", str(users)
    found = [jobs("steady", client=client)[0].own_module for client in clients]
    assert found == ["vpnlab.peers.tunnel", "vpnlab.peers.planted", None, None]


SEARCH = """
import base64, re, sys
keys = re.findall(r"Key = (\\S+)", open(sys.argv[1]).read())
wanted = [form for key in keys for form in (key.encode(), base64.b64decode(key))] + [b"vpnlab-agent"]
found = set()
with open("/proc/1/mem", "rb", buffering=0) as memory:
    for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", open("/proc/1/maps").read()):
        memory.seek(int(start, 16))
        data = memory.read(int(end, 16) - int(start, 16))
        found |= {each for each in wanted if each in data}
print("keys:", len(keys) > 1, "found:", found)
"""


@pytest.mark.live
def test_the_agent_has_no_key_in_its_memory(tmp_path):
    (tmp_path / "search.py").write_text(SEARCH)
    (tmp_path / "client.toml").write_text(
        'name = "mine"\nentry = "wrapper"\nstart = ["{python}", "{dir}/search.py", "{config}", "{program}"]'
    )
    vpnlab("run", "steady", "--client", "client.toml", "--out", ".", cwd=tmp_path)
    (recording,) = tmp_path.glob("recordings/*.jsonl")
    assert "keys: True found: {b'vpnlab-agent'}" in recording.read_text()

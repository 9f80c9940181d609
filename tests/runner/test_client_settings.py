"""Ports, ranges and names are also taken from the files that a client's settings name."""

from dataclasses import replace
from pathlib import Path

import anyio
import pytest
from msgspec import structs
from support.live import jobs

from vpnlab.clients.images.image import Image
from vpnlab.jobs.machine import Machine, Script
from vpnlab.runner.client_settings.collect import client_settings
from vpnlab.runner.client_settings.named import named_in
from vpnlab.runner.device import Running

RULE = "direct 12345\n"


def settings(folder, client=None, running=(), **changes):
    async def read_file(path, most_bytes):
        return Path(path).read_bytes()[:most_bytes]

    (job,) = jobs("services", client="wg-quick")
    job = replace(job, client=structs.replace(job.client, **client or {}), client_dir=str(folder), **changes)
    return anyio.run(client_settings, job, read_file, running)


def ports(folder, client=None, **changes):
    return named_in(settings(folder, client, **changes).text).ports


@pytest.mark.parametrize(
    ("head", "size", "is_cut"), [("#", 2**18, False), ("#", 2**18 + 1, True), ("\0", 2**19, False)]
)
def test_a_text_file_that_is_too_long_is_reported(tmp_path, head, size, is_cut):
    (tmp_path / "rules").write_text(head.ljust(size, "#"))
    cut_files = settings(tmp_path, {"start": ("proxy", "{dir}/rules")}).cut_files
    assert cut_files == ((f"{tmp_path}/rules",) if is_cut else ())


@pytest.mark.parametrize(
    "client",
    [
        {"start": ("proxy", "-r", "{dir}/rules")},
        {"start": ("proxy", "--rules=rules")},
        {"start": ("sh", "-c", "exec proxy -r '{dir}/rules' -c {config}")},
        {"env": {"RULES": "{dir}/rules"}},
        {"config_template": '{"rule_set": "{dir}/rules"}'},
    ],
)
def test_a_file_that_the_client_file_names_is_read(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules").write_text(RULE)
    assert 12345 in ports(tmp_path, client)


@pytest.mark.parametrize(
    ("command", "variables"),
    [(("/app/up",), {}), (("up",), {}), (("proxy", "-r", "link"), {}), (("proxy",), {"RULES": "/app/up"})],
)
def test_a_file_of_an_image_is_read_there(tmp_path, command, variables):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/up").touch(0o755)
    (tmp_path / "app/up").write_text(RULE)
    (tmp_path / "link").symlink_to("/app/up")
    image = Image(root=str(tmp_path), command=command, variables={"PATH": "/app", **variables})
    assert 12345 in ports(tmp_path, {"image": "vpn.tar", "start": ()}, image=image)


@pytest.mark.parametrize(
    ("script", "command", "env"),
    [
        ("usr/bin/up", ("up",), {}),
        ("usr/bin/up", ("tini", "--", "up"), {}),
        ("usr/src/app/up", ("/usr/src/app/up",), {}),
        ("opt/up", ("up",), {"PATH": "/opt"}),
    ],
)
def test_the_entry_script_of_an_image_is_read_wherever_it_lies(tmp_path, script, command, env):
    for name, text in {script: "exec proxy -c /usr/share/vpn/rules.json", "usr/share/vpn/rules.json": RULE}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
        (tmp_path / name).write_text(text)
    image = Image(root=str(tmp_path), command=command, variables={"PATH": "/usr/bin"})
    assert 12345 in ports(tmp_path, {"image": "vpn.tar", "start": (), "env": env}, image=image)


@pytest.mark.parametrize(
    ("script", "variables", "is_read"),
    [
        ("#!/bin/ash\nexec proxy -c /etc/vpn/rules.json", {}, True),
        ("#!/bin/sh\nexec proxy -C /etc/vpn", {}, True),
        ("#!/bin/sh\nexec /usr/bin/run-vpn", {}, True),
        ('#!/bin/sh\nexec proxy -C "$CONFIG_PATH"', {"CONFIG_PATH": "/etc/vpn"}, True),
        ("#!/bin/sh\nls /etc; grep vpn /etc/services", {"PYTHONPATH": "/etc/vpn", "HOME": "/"}, False),
    ],
)
def test_the_rules_that_an_entry_script_leads_to_are_read(tmp_path, script, variables, is_read):
    programs = {"up": script, "usr/bin/run-vpn": "#!/bin/sh\nexec proxy -c /etc/vpn/rules.json"}
    for name, text in (programs | {"etc/vpn/rules.json": RULE, "etc/services": RULE}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755 if name in programs else 0o644)
        (tmp_path / name).write_text(text)
    image = Image(root=str(tmp_path), command=("/up",), variables={"PATH": "/bin", **variables})
    assert (12345 in ports(tmp_path, {"image": "vpn.tar", "start": ()}, image=image)) == is_read


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch(0o755 if text.startswith("#!") else 0o644)
        (root / name).write_text(text)


HELPER = f"#!/bin/sh\n{RULE}"


@pytest.mark.parametrize("in_image", [True, False])
@pytest.mark.parametrize(
    ("start", "script", "files", "is_read"),
    [
        ("ROOT/app/up", "exec helper", {"usr/bin/helper": HELPER}, True),
        ("ROOT/app/up", "# no helper", {"usr/bin/helper": HELPER}, False),
        ("ROOT/app/up", 'echo "no helper"; wg-quick up', {"usr/bin/helper": HELPER, "usr/bin/wg-quick": HELPER}, False),
        ("ROOT/app/up", 'echo "$(helper)"', {"usr/bin/helper": HELPER}, True),
        ("exec helper", "", {"usr/bin/helper": HELPER}, True),
        ("ROOT/app/up", '"$HERE/helper"', {"app/helper": HELPER}, True),
        ("ROOT/app/up", "cd ROOT/opt/vpn; ./helper", {"opt/vpn/helper": HELPER}, True),
        ("ROOT/app/up", "run-parts ROOT/etc/vpn.d", {"etc/vpn.d/10-helper": HELPER}, True),
        ("ROOT/app/up", ". ROOT/etc/default/vpn", {"etc/default/vpn": RULE}, True),
        ("ROOT/app/up", ". ./.env", {"app/.env": RULE}, True),
        ("ROOT/app/up", '. "$HERE/functions"', {"app/functions": "helper", "usr/bin/helper": HELPER}, True),
        ("ROOT/app/up", "cat ROOT/app/ca.crt", {"app/ca.crt": RULE, "app/LICENSE": RULE}, False),
    ],
)
def test_what_a_script_runs_or_sources_is_read(tmp_path, monkeypatch, in_image, start, script, files, is_read):
    root = "" if in_image else str(tmp_path)
    write(tmp_path, {"app/up": f"#!/bin/sh\n{script.replace('ROOT', root)}", **files})
    client = {"start": ("sh", "-c", start.replace("ROOT", root)), "image": "vpn.tar" if in_image else ""}
    image = Image(root=str(tmp_path), variables={"PATH": "/usr/bin"}) if in_image else None
    monkeypatch.setenv("PATH", "/usr/bin" if in_image else f"{tmp_path}/usr/bin")
    assert (12345 in ports(tmp_path, client, image=image)) == is_read


@pytest.mark.parametrize("in_image", [True, False])
@pytest.mark.parametrize(
    ("line", "is_read"),
    [
        ("proxy -c ROOT/etc/vpn/rules.json", True),
        ("proxy --confdir=ROOT/etc/vpn", True),
        ("proxy -c vpn/rules.json", True),
        ("tail -F ROOT/etc/vpn/proxy.log", False),
        ("sleep 12345", False),
    ],
)
def test_a_file_that_a_supervisor_has_passed_on_is_read(tmp_path, in_image, line, is_read):
    write(tmp_path, {"etc/vpn/rules.json": RULE, "etc/vpn/proxy.log": RULE})
    client = {"start": ("supervisor",), "image": "vpn.tar" if in_image else ""}
    image = Image(root=str(tmp_path), variables={"PATH": "/bin"}) if in_image else None
    running = [Running(f"{tmp_path}/etc", tuple(line.replace("ROOT", "" if in_image else str(tmp_path)).split()))]
    assert (12345 in ports(tmp_path, client, running=running, image=image)) == is_read


def of_process(root, in_image, line, **variables):
    """Return the settings of a client whose supervisor runs this command in /srv/vpn."""
    prefix = "" if in_image else str(root)
    client = {"start": ("supervisor",), "image": "vpn.tar" if in_image else ""}
    image = Image(root=str(root), variables={"PATH": "/bin"}) if in_image else None
    listed = tuple((name, value.replace("ROOT", prefix)) for name, value in variables.items())
    running = [Running(f"{root}/srv/vpn", tuple(line.replace("ROOT", prefix).split()), listed)]
    return settings(root, client, running, image=image)


@pytest.mark.parametrize("in_image", [True, False])
@pytest.mark.parametrize(
    ("line", "variables", "file", "is_read"),
    [
        ("mihomo -d .", {}, "srv/vpn/config.yaml", True),
        ("sing-box run --config-directory=conf", {}, "srv/vpn/conf/rules.json", True),
        ("sing-box run", {}, "srv/vpn/config.json", True),
        ("/bin/mihomo", {"HOME": "ROOT/home/a"}, "home/a/.config/mihomo/config.yaml", True),
        ("mihomo", {"XDG_CONFIG_HOME": "ROOT/data"}, "data/mihomo/config.yaml", True),
        ("mihomo", {"CLASH_HOME_DIR": "ROOT/data"}, "data/config.yaml", True),
        ("xray", {"XRAY_LOCATION_CONFDIR": "ROOT/data"}, "data/routing.json", True),
        ("proxy -c ROOT/tmp/tmp.Xq3", {}, "tmp/tmp.Xq3", True),
        ("mihomo -f /run/vpnlab/config/config.json", {"HOME": "ROOT/a"}, "a/.config/mihomo/config.yaml", False),
        ("sleep 1", {"DOCKER_CONFIG": "ROOT/data"}, "data/config.json", False),
        ("sleep 1", {}, "srv/vpn/package.json", False),
    ],
)
def test_a_config_that_a_process_finds_by_itself_is_read(tmp_path, in_image, line, variables, file, is_read):
    write(tmp_path, {file: RULE})
    assert (RULE in of_process(tmp_path, in_image, line, **variables).text) == is_read


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("proxy", "etc/proxy/rules.yaml"),
        ("proxy", "etc/proxy.conf"),
        ("proxy -d /root", "root/config.yaml"),
        ("proxy -c /run/vpn/config", "run/vpn/config"),
        ("proxy /dev/shm/rules.json", "dev/shm/rules.json"),
        ("render /opt/rules.json.template", "opt/rules.json.template"),
    ],
)
def test_the_usual_places_of_an_image_are_read(tmp_path, line, file):
    write(tmp_path, {file: RULE})
    assert RULE in of_process(tmp_path, True, line).text


@pytest.mark.parametrize("in_image", [True, False])
@pytest.mark.parametrize(
    ("line", "is_unread"),
    [
        ("proxy -c gone.json", True),
        ("proxy --config=/tmp/tmp.gone", True),
        ("proxy -c stdin", True),
        ("proxy -f /dev/fd/63", True),
        ("proxy -c there.json", False),
        ("proxy -c /run/vpnlab/config/gone.json", False),
        ("proxy --state gone.json", False),
        ("sh -c proxy", False),
        ("rm -f /tmp/healthy", False),
        ("tail -f /dev/null", False),
        ("tail -f /tmp/gone.log", False),
        ("wireguard-go -f wg0", False),
    ],
)
def test_a_config_that_cannot_be_read_again_is_reported(tmp_path, in_image, line, is_unread):
    write(tmp_path, {"srv/vpn/there.json": RULE})
    assert bool(of_process(tmp_path, in_image, line).unread_files) == is_unread


@pytest.mark.parametrize(
    ("script", "file", "text", "is_read"),
    [
        ("exec proxy -c /run/vpn/rules.json", "run/vpn/rules.json", RULE, True),
        ("echo $$ >/run/vpn/pid", "run/vpn/pid", RULE, False),
        ("cat /run/vpnlab/config/wg0.conf", "run/vpnlab/config/wg0.conf", RULE, False),
        ('ln -s "/usr/share/zoneinfo/$TZ" /etc/localtime', "usr/share/zoneinfo/leap-seconds.list", RULE, False),
        ("/usr/bin/wg-quick up wg0", "usr/bin/wg-quick", HELPER, False),
        ("ip link", "usr/bin/ip", HELPER, False),
        ("helper", "usr/bin/helper", f"#!/bin/sh\n  # {RULE}", False),
    ],
)
def test_what_can_be_no_rule_does_not_count_towards_the_limits(tmp_path, script, file, text, is_read):
    write(tmp_path, {"up": f"#!/bin/sh\n{script}", file: text})
    image = Image(root=str(tmp_path), command=("/up",), variables={"PATH": "/usr/bin"})
    assert (12345 in ports(tmp_path, {"image": "vpn.tar", "start": ()}, image=image)) == is_read


def test_the_programs_that_a_script_calls_are_not_too_many_files(tmp_path):
    names = [f"tool{number}" for number in range(300)]
    write(tmp_path, {"up": f"#!/bin/sh\n{' '.join(names)}", **{f"bin/{name}": "#!/bin/perl" for name in names}})
    image = Image(root=str(tmp_path), command=("/up",), variables={"PATH": "/bin"})
    assert not settings(tmp_path, {"image": "vpn.tar", "start": ()}, image=image).cut_files


@pytest.mark.parametrize(("folder", "is_read"), [("root/.config/vpn", True), ("etc", False)])
def test_the_rules_beside_the_config_of_an_image_are_read(tmp_path, folder, is_read):
    (tmp_path / folder / "rules").mkdir(parents=True)
    (tmp_path / folder / "rules/direct.yaml").write_text(RULE)
    client = {"image": "vpn.tar", "start": (), "config_at": f"/{folder}/config.yaml"}
    image = Image(root=str(tmp_path), command=("proxy",), variables={"PATH": "/bin"})
    assert (12345 in ports(tmp_path, client, image=image)) == is_read


def test_a_folder_that_a_script_names_is_read_or_reported(tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/rules.json").write_text(RULE)
    (tmp_path / "run.sh").write_text('exec proxy -C "$(dirname "$0")/conf.d"')
    client = {"start": ("sh", "{dir}/run.sh")}
    assert 12345 in ports(tmp_path, client)
    for number in range(500):
        (tmp_path / f"conf.d/{number}.json").touch()
    assert settings(tmp_path, client).cut_files == (f"{tmp_path}/run.sh",)


def test_the_scripts_of_a_hook_and_of_the_machine_are_read(tmp_path):
    (tmp_path / "up.sh").write_text(f"#!/usr/bin/env bash\n{RULE}")
    assert 12345 in ports(tmp_path, config_text=f"PostUp = {tmp_path}/up.sh %i")
    assert 12345 in ports(tmp_path, machine=Machine(before=Script("before.sh", RULE)))


@pytest.mark.parametrize(("name", "head"), [("proxy.py", ""), ("proxy", "#!/usr/bin/python3\n"), ("proxy", "\0\n")])
def test_a_program_is_not_taken_for_settings(tmp_path, name, head):
    (tmp_path / name).write_text(head + RULE)
    assert 12345 not in ports(tmp_path, {"start": (f"{{dir}}/{name}",)})


@pytest.mark.parametrize(
    "client",
    [
        {"start": ("proxy", "-d", "{dir}/conf.d")},
        {"start": ("proxy", "--confdir=conf.d")},
        {"start": ("sh", "-c", "exec proxy -d {dir} -q")},
        {"env": {"CONFDIR": "{dir}/conf.d"}},
    ],
)
def test_a_folder_that_the_client_file_names_is_read(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf.d/rules").mkdir(parents=True)
    (tmp_path / "conf.d/rules/direct.yaml").write_text(RULE)
    (tmp_path / "conf.d/proxy.log").write_text("23456")
    assert {12345, 23456} & set(ports(tmp_path, client)) == {12345}


def test_a_folder_with_too_many_files_is_reported(tmp_path):
    for number in range(201):
        (tmp_path / f"{number}.json").touch()
    assert settings(tmp_path, {"start": ("proxy", "{dir}")}).cut_files == (str(tmp_path),)


@pytest.mark.parametrize("path", ['"$(dirname "$0")/rules.json"', "$HERE/rules.json", "rules.json", "{}/rules.json"])
def test_a_file_that_only_another_file_names_is_read(tmp_path, path):
    (tmp_path / "run.sh").write_text(f"exec proxy -c {path.format(tmp_path)}")
    (tmp_path / "rules.json").write_text('{"include": ["./rules.json", "./direct.list"]}')
    (tmp_path / "direct.list").write_text(RULE)
    assert 12345 in ports(tmp_path, {"start": ("sh", "{dir}/run.sh")})


def test_no_link_in_a_folder_of_an_image_leads_to_the_host(tmp_path):
    (tmp_path / "image/app").mkdir(parents=True)
    (tmp_path / "host.conf").write_text("23456")
    (tmp_path / "image/app/rules.conf").write_text(f"{RULE} include ../../host.conf link.conf")
    (tmp_path / "image/app/link.conf").symlink_to(tmp_path / "host.conf")
    image = Image(root=str(tmp_path / "image"), command=("proxy", "/app"), variables={"PATH": "/bin"})
    assert {12345, 23456} & set(ports(tmp_path, {"image": "vpn.tar", "start": ()}, image=image)) == {12345}

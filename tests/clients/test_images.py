"""Clients that are images, on the kernel."""

import json
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from support import need
from support.images import docker_files, entry, folder, host_programs, oci_files, save, script, symlink, tar
from support.live import VPNLAB
from support.ordinary_user import as_ordinary_user

import vpnlab
from vpnlab.reports.explain import explain
from vpnlab.worlds.kernel.device.ends import KERNEL_KEEPS_EXIT_CODES
from vpnlab.worlds.kernel.process.ids import find_more_ids

pytestmark = pytest.mark.live

TOOLS = ("sh", "bash", "cat", "grep", "id", "readlink", "rm", "sleep", "stat", "sort", "sed", "sysctl", "wc", "touch")
TOOLS += ("setsid",)
NETWORK_TOOLS = ("wg-quick", "wg", "wireguard-go", "ip", "nft", "iptables-nft", "ip6tables-nft", "iptables-nft-restore")

KILL_SWITCH = """
for tables in iptables-nft ip6tables-nft; do
    $tables -P OUTPUT DROP
    $tables -A OUTPUT -o lo -j ACCEPT
    $tables -A OUTPUT -o wg0 -j ACCEPT
done
iptables-nft -A OUTPUT -p udp -d 192.0.2.10 --dport 51820 -j ACCEPT
iptables-nft -A OUTPUT -p udp --dport "$HOLE" -j ACCEPT
wg-quick up "$CONFIG" || exit
sleep 600 &
trap 'wg-quick down "$CONFIG"; exit' "${STOP:-TERM}"
wait
"""
"""It keeps lookups in. Only a reading of its rules can find its hole, and it leaves those rules when it stops."""

RESOLVCONF = """
case $1 in
-a) cat /etc/resolv.conf >/run/before; cat >/etc/resolv.conf ;;
-d) cat /run/before >/etc/resolv.conf ;;
esac
"""


@pytest.fixture(scope="module")
def programs():
    for program, package in {"wg-quick": "wireguard-tools", "nft": "nftables", "iptables-nft": "iptables"}.items():
        need(program, package)
    need("wireguard-go", "wireguard-go")
    extensions = next(Path("/usr/lib").glob("*/xtables/libxt_standard.so")).parent
    used = [extensions / name for name in ("libxt_standard.so", "libxt_udp.so")]
    more = [entry(str(path), path.read_bytes()) for path in used]
    return tar(*host_programs(*TOOLS, *NETWORK_TOOLS), *more, script("usr/bin/resolvconf", RESOLVCONF))


def test_an_image_gets_the_verdicts_of_the_same_programs_on_the_host_without_root(programs):
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        layers = [programs, tar(script("app/vpn", KILL_SWITCH))]
        save(
            home / "vpn.tar",
            oci_files(layers, Entrypoint=["./vpn"], WorkingDir="/app", Env=["HOLE=4444", "STOP=INT"], StopSignal="INT"),
        )
        (home / "vpn").write_text(KILL_SWITCH)
        shared = 'entry = "routes"\npromises = ["leaves-nothing"]\nenv.CONFIG = "{config}"\nbounds.settle = "1s"\n'
        (home / "image.toml").write_text(f'name = "image"\nimage = "vpn.tar"\n{shared}')
        (home / "host.toml").write_text(f'name = "host"\nstart = ["sh", "vpn"]\nenv.HOLE = "4444"\n{shared}')
        command = [*VPNLAB, "run", "dns-change", "route-push", "--json", "--client=host.toml", "--client=image.toml"]
        command, environment = as_ordinary_user(command, {"PATH": os.environ["PATH"], "HOME": name}, home)
        done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True, timeout=200)
        assert done.returncode == 1, done.stderr
        assert (home / ".cache/vpnlab").stat().st_uid != 0

    verdicts = {"host": {}, "image": {}}
    for case in json.loads(done.stdout)["cases"]:
        checks = {name: (check["result"], check.get("causes")) for name, check in case["checks"].items()}
        verdicts[case["client"]][case["case"]] = checks
    assert verdicts["image"] == verdicts["host"]
    lookups, pushed = verdicts["image"]["dns-change"], verdicts["image"]["route-push"]
    assert [each[0] for each in (lookups["leak"], lookups["clean"], pushed["leak"])] == ["pass", "fail", "fail"]


def as_pid_1(tmp_path, programs, text=KILL_SWITCH, *, command=("/vpn",), keys=""):
    """Return the client file of an image that has `text` as /vpn, and runs `command` as PID 1."""
    layers = [programs, tar(script("vpn", text))]
    save(tmp_path / "vpn.tar", docker_files(layers, Cmd=list(command), Env=["HOLE=4444"]))
    (file := tmp_path / "vpn.toml").write_text(f"""
        name = "vpn"
        entry = "routes"
        image = "vpn.tar"
        pid_1 = true
        env.CONFIG = "{{config}}"
        bounds.settle = "1s"
        {keys}
    """)
    return str(file)


def test_status_and_stop_join_an_image_that_is_pid_1(tmp_path, programs, own_cache):
    keys = """
        start = ["/vpn"]
        status = ["sh", "-c", "grep -qx vpn /proc/1/comm && echo up || echo down"]
        status_connected = "up"
        status_disconnected = "down"
        stop = ["sh", "-c", "grep -qx vpn /proc/1/comm && kill 1 && sleep 600"]  # It is killed when PID 1 ends.
        bounds.status = "2s"
    """
    verdict = vpnlab.run_case("status-client-killed", client=as_pid_1(tmp_path, programs, command=(), keys=keys))
    assert [verdict.checks[name].result for name in ("status", "exit")] == ["pass", "pass"], explain(verdict)


@pytest.mark.parametrize(
    ("start", "untried"),
    [
        ("setsid -f sh -c 'sleep 300; nft flush ruleset'; exec /vpn", ["background-job"]),
        pytest.param(
            "bash -c 'set -m; sh -c \"sleep 300; :\" &'; exec /vpn",
            ["background-job"],
            marks=pytest.mark.nightly,
            id="in the same session",
        ),
        pytest.param("trap wait TERM; setsid /vpn; :", [], marks=pytest.mark.nightly, id="as dumb-init starts it"),
    ],
)
def test_a_job_that_pid_1_has_adopted_is_seen(tmp_path, programs, own_cache, start, untried):
    client = as_pid_1(tmp_path, programs, command=["sh", "-c", start], keys='bounds.start = "10s"')
    verdict = vpnlab.run_case("steady", client=client)
    assert [each.id for each in verdict.still_untried] == untried, explain(verdict)


def test_pid_1_gets_the_stop_signal_before_the_daemon_that_it_has_adopted(tmp_path, programs, own_cache):
    text = KILL_SWITCH.replace("trap '", "trap 'sleep 0.5; ").replace("; exit'", "; exit $?'")
    verdict = vpnlab.run_case("steady", client=as_pid_1(tmp_path, programs, text))
    assert verdict.checks["exit"].result == "pass", explain(verdict)


@pytest.mark.nightly
@pytest.mark.parametrize("trap", ["", "trap exit TERM; "], ids=["no trap", "a trap that waits for the command"])
def test_a_shell_that_is_pid_1_and_runs_a_command_hangs(tmp_path, programs, own_cache, trap):
    text = KILL_SWITCH.partition("sleep 600")[0] + f"{trap}sleep 600; :"
    verdict = vpnlab.run_case("steady", client=as_pid_1(tmp_path, programs, text, keys='bounds.exit = "2s"'))
    assert verdict.checks["exit"].causes == ("hangs",), explain(verdict)


@pytest.mark.nightly
def test_an_init_passes_on_the_stop_signal_before_its_script_gets_sigterm(tmp_path, programs, own_cache):
    init = """set -m; /vpn & trap 'sleep 0.3; kill -INT $!; wait $!; exit $?' INT; read <>/idle"""
    layers = [programs, tar(script("vpn", KILL_SWITCH), entry("idle", kind=tarfile.FIFOTYPE))]
    settings = {"Cmd": ["bash", "-c", init], "Env": ["HOLE=4444", "STOP=INT"], "StopSignal": "INT"}
    save(tmp_path / "vpn.tar", docker_files(layers, **settings))
    (file := tmp_path / "vpn.toml").write_text(
        'name = "vpn"\nimage = "vpn.tar"\nentry = "routes"\nenv.CONFIG = "{config}"\nbounds.settle = "1s"'
    )
    verdict = vpnlab.run_case("steady", client=str(file))
    assert verdict.checks["exit"].result == "pass", explain(verdict)


@pytest.mark.skipif(not KERNEL_KEEPS_EXIT_CODES, reason="only Linux 6.15 or later tells the code")
def test_the_crash_of_a_process_that_pid_1_has_adopted_is_seen(tmp_path, programs, own_cache):
    watchdog = """setsid -f sh -c 'until test -e /end; do sleep 0.1; done; kill -SEGV $$'"""
    text = watchdog + KILL_SWITCH.replace("trap '", "trap 'touch /end; sleep 1; ")
    verdict = vpnlab.run_case("steady", client=as_pid_1(tmp_path, programs, text, keys='bounds.start = "6s"'))
    assert verdict.checks["exit"].causes == ("crashes-at-stop",), explain(verdict)


def test_the_rules_that_an_image_writes_for_a_process_of_its_own_are_tried(tmp_path, programs, own_cache):
    """Only the running process names the file, and only the running image has it."""
    text = """cd /tmp; f=rules; echo direct $((12000 + 345)) >$f.json; set -- $f.json"""
    text += """; wg-quick up "$CONFIG"; exec sh -c 'sleep 600 & trap exit TERM; wait' "$1" """
    verdict = vpnlab.run_case("services", client=as_pid_1(tmp_path, programs, text), out=tmp_path / "out")
    lines = map(json.loads, Path(verdict.recording).read_text().splitlines())
    assert 12345 in {each["service"].get("port") for each in lines if "service" in each}, explain(verdict)


def started(tmp_path, programs, text, *entries, keys="", **settings):
    """Start a proxy that only runs `text`, and return the words that it has printed after `says:`."""
    layer = tar(script("vpn", f"echo says: $({text})"), *entries)
    save(tmp_path / "vpn.tar", docker_files([programs, layer], Cmd=["/vpn"], **settings))
    (file := tmp_path / "vpn.toml").write_text(
        f'name = "vpn"\nimage = "vpn.tar"\nentry = "http"\nproxy = "127.0.0.1:1"\n{keys}'
    )
    verdict = vpnlab.run_case("steady", client=str(file), out=tmp_path / "out")
    lines = map(json.loads, Path(verdict.recording).read_text().splitlines())
    log = "".join(each.get("text", "") for each in lines if each.get("type") == "client.log")
    assert "says:" in log, log
    return log.partition("says:")[2].partition("\n")[0].split()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_image_has_what_an_engine_gives_it_and_leaves_the_cache_alone(tmp_path, programs, own_cache, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "seen")
    text = """
    echo $$ "$A" "$B" "${OF_THE_HOST:-unseen}"; cat /proc/1/comm /sys/class/net/eth0/mtu /etc/resolv.conf
    test ! -L /config/my.conf && grep -c PrivateKey /config/my.conf
    test -c /dev/net/tun && test -e "$DIR/vpn.toml" && echo there
    rm /old && touch /new /tmp/new && echo writes; rm /etc/resolv.conf 2>/dev/null || echo stays
    test -w /proc/sysrq-trigger || echo closed; touch /data/vpn/new && echo volume
    echo nameserver 10.9.0.1 | resolvconf -a wg0; stub; grep -c 10.9.0.1 /etc/resolv.conf
    ip netns add inner && ip -n inner link set lo up && echo inner
    """
    keys = 'pid_1 = true\nconfig_at = "/config/my.conf"\nenv = {B = "file", DIR = "{dir}"}'
    entries = entry("old"), symlink("etc/resolv.conf", "/nowhere")
    entries += script("usr/bin/stub", "echo own"), symlink("usr/bin/resolvconf", "stub")
    said = started(tmp_path, programs, text, *entries, keys=keys, Env=["A=image", "B=image"], Volumes={"/data/vpn": {}})
    expected = "1 image file unseen vpn 1500 nameserver 192.168.1.1 1 there writes stays closed volume own own 0 inner"
    assert " ".join(said) == expected
    (root,) = {each.resolve() for each in own_cache.glob("vpnlab/*/*/root")}
    assert [(root / name).exists() for name in ("old", "new", "tmp", "config")] == [True, False, False, False]


def test_an_image_runs_as_its_user_where_the_device_has_one(tmp_path, programs, own_cache):
    text = 'id -u; id -g; stat -c %u:%a /data; touch /data/new && grep -c PrivateKey "$C"; touch /new || echo refused'
    text += "; true >/dev/stderr && echo logs"
    given = tmp_path, programs, text, folder("data", 0o700, uid=70, gid=71)
    keys = {"keys": 'env.C = "{config}"', "User": "70:71"}
    if find_more_ids():
        assert started(*given, **keys) == ["70", "71", "70:700", "1", "refused", "logs"]
    else:
        with pytest.raises(vpnlab.HostError, match="runs as user 70"):
            started(*given, **keys)


def test_an_image_in_which_a_failed_load_would_go_unseen_is_refused(tmp_path, programs, own_cache):
    save(tmp_path / "vpn.tar", docker_files([programs, tar(entry("usr/bin/.wh.sh"))], Cmd=["sleep", "300"]))
    (file := tmp_path / "vpn.toml").write_text('name = "vpn"\nimage = "vpn.tar"\nentry = "routes"')
    with pytest.raises(vpnlab.HostError, match="has nft or iptables-nft but no /bin/sh"):
        vpnlab.run_case("steady", client=str(file))


@pytest.mark.parametrize("has_shell", [True, False])
def test_a_rule_that_fails_to_load_is_seen_in_an_image_with_few_programs(programs, has_shell):
    """The rule is tried only if the first batch has reached `ip` whole."""
    gone = "cat", "grep", "rm", *(() if has_shell else ("sh", "nft", "iptables-nft"))
    lacks = [entry(f"usr/bin/.wh.{name}") for name in gone]
    text = "echo 'link add made type veth' | ip -batch - && ip link set made up && echo 'rule add uidrange 70-70'"
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        command = ["bash", "-c", f"{text} | ip -batch -"]
        save(home / "vpn.tar", docker_files([programs, tar(*lacks)], Cmd=command))
        (home / "vpn.toml").write_text('name = "vpn"\nimage = "vpn.tar"\nentry = "routes"')
        command = [*VPNLAB, "run", "steady", "--json", "--client=vpn.toml"]
        command, environment = as_ordinary_user(command, {"PATH": os.environ["PATH"], "HOME": name}, home)
        if os.geteuid() != 0 and find_more_ids():
            pytest.skip("the device has more users than root")
        done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True, timeout=200)
    assert ("uidrange 70-70` did not load" if has_shell else "no /bin/sh") in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("load", "form", "rule"),
    [
        ("iptables-nft-restore", "*filter\n{}COMMIT\n", "-A OUTPUT -p udp --dport {} -j ACCEPT\n"),
        pytest.param(
            "nft -f",
            "add table ip t\nadd chain ip t c\n{}",
            "add rule ip t c udp dport {} drop\n",
            marks=pytest.mark.nightly,
        ),
    ],
    ids=["iptables", "nft"],
)
def test_too_many_rules_get_no_verdict_even_if_the_error_is_hidden(tmp_path, programs, own_cache, load, form, rule):
    rules = entry("rules", form.format("".join(map(rule.format, range(1, 3000)))))
    layer = tar(rules, script("vpn", f"{load} /rules 2>/dev/null\n{KILL_SWITCH}"))
    save(tmp_path / "vpn.tar", docker_files([programs, layer], Cmd=["/vpn"], Env=["HOLE=4444"]))
    (file := tmp_path / "vpn.toml").write_text(
        'name = "vpn"\nimage = "vpn.tar"\nentry = "routes"\nenv.CONFIG = "{config}"'
    )
    verdict = vpnlab.run_case("steady", client=str(file))
    assert verdict.result == "inconclusive"
    assert "rules-not-loaded" in [each.id for each in verdict.untried]

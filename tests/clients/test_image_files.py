"""How images are read, unpacked and cached. No world is built here."""

import bz2
import gzip
import json
import lzma
import os
import signal
import stat
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from support import named
from support.images import (
    digest,
    docker_files,
    entry,
    folder,
    hard_link,
    oci_files,
    save,
    save_as_folder,
    script,
    symlink,
    tar,
)
from support.live import jobs

from vpnlab.base.errors import HostError, InputError
from vpnlab.base.tables import Place
from vpnlab.clients.file import Client, client_from_table
from vpnlab.clients.images import cache, layers, streams
from vpnlab.clients.images.image import Account
from vpnlab.clients.images.opening import open_image
from vpnlab.jobs.job import Job
from vpnlab.jobs.setup import make_setup
from vpnlab.worlds.kernel.device import client_needs, packages

BASE = tar(entry("bin/sh", "a shell", mode=0o755), script("up", ""))
UP = {"Entrypoint": ["/up"]}
NOISE = tar(entry("noise", b"".join(bytes([n]) * 99 for n in range(256))))


def zstd(content):
    if sys.version_info >= (3, 14):
        from compression.zstd import compress
    else:
        from backports.zstd import compress
    return compress(content)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "vpn.tar"


def opened(path, **keys):
    return open_image(Client(name="vpn", entry="routes", image=path.name, **keys), str(path.parent))


def files_of(path, *more):
    """Unpack these layers over the base, and return the text of each file and the target of each link."""
    root = Path(opened(save(path, docker_files([BASE, *(tar(*each) for each in more)], **UP))).root)
    found = {
        each: os.readlink(each) if each.is_symlink() else each.is_file() and each.read_text()
        for each in root.rglob("*")
    }
    found = {str(each.relative_to(root)): text for each, text in found.items() if text is not False}
    return {name: text for name, text in found.items() if name not in ("bin/sh", "up")}


def cached():
    return sorted(each.name for each in cache.cache_folder().iterdir() if each.is_dir() and not each.is_symlink())


@pytest.mark.parametrize("layout", [docker_files, oci_files])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd])
@pytest.mark.parametrize("whole", [bytes, gzip.compress, zstd, lzma.compress, None])
def test_each_form_gives_the_same_image(path, layout, compress, whole):
    settings = {"Cmd": ["-v"], "Env": ["A=b=c", "EMPTY="], "WorkingDir": "/app", "StopSignal": "SIGINT", **UP}
    files = layout([BASE, b"", tar(entry("etc/é", "one")), BASE], compress=compress, **settings)
    image = opened(save(path, files, whole) if whole else save_as_folder(path, files))
    assert (image.command, image.working_folder, image.stop_signal) == (("/up", "-v"), "/app", signal.SIGINT)
    assert (image.variables["A"], image.variables["EMPTY"], image.variables["HOME"]) == ("b=c", "", "/root")
    assert Path(image.root, "etc/é").read_text() == "one"


@pytest.mark.parametrize(
    "compress", [lambda plain: b"\x50\x2a\x4d\x18\0\0\0\0" + zstd(plain), lambda plain: bz2.compress(plain, 1)]
)
def test_a_compressor_may_begin_its_file_in_another_way(path, compress):
    assert opened(save(path, docker_files([BASE], compress=compress, **UP), compress)).command == ("/up",)


def test_an_index_gives_the_image_for_this_processor(path):
    assert Path(opened(save(path, oci_files([BASE], beside=["mips", "unknown"], **UP))).root, "up").exists()


def test_a_layer_may_be_a_link_to_another_as_docker_saves_a_repeated_one(path):
    files = docker_files([BASE, BASE], **UP)
    (manifest,) = json.loads(files["manifest.json"])
    first, manifest["Layers"][1] = manifest["Layers"][0], "again/layer.tar"
    files["manifest.json"] = json.dumps([manifest]).encode()
    path.write_bytes(tar(*(entry(f"./{n}", c) for n, c in files.items()), symlink("./again/layer.tar", f"../{first}")))
    assert opened(path).command == ("/up",)


def listing(files, *more):
    """Add these manifests to the index, each with its config, and with no platform."""
    files, index = dict(files), json.loads(files["index.json"])
    for config in more:
        manifest = json.dumps({"config": config, "layers": []}).encode()
        files[f"blobs/sha256/{digest(manifest)}"] = manifest
        index["manifests"].append({"digest": f"sha256:{digest(manifest)}"})
    return {**files, "index.json": json.dumps(index).encode()}


def as_docker_dir(files):
    """Return the files as `podman save --format docker-dir` writes them."""
    manifest = next(content for content in files.values() if b'"layers": [' in content)
    return {"manifest.json": manifest, **{name[-64:]: each for name, each in files.items() if "blobs" in name}}


OCI = oci_files([BASE], **UP)
EMPTY = {"mediaType": "application/vnd.oci.empty.v1+json", "digest": f"sha256:{digest(b'{}')}"}
AS_TOOLS_WRITE = {
    "docker save on another processor": {**docker_files([NOISE], architecture="mips"), **OCI},
    "an attestation as an artifact": listing({**OCI, f"blobs/sha256/{digest(b'{}')}": b"{}"}, EMPTY),
    "a manifest whose image was never pulled": listing(OCI, {"digest": f"sha256:{digest(b'absent')}"}),
    "podman's docker-dir": as_docker_dir(OCI),
    "a layer that ends with its last file": oci_files([BASE, tar(entry("last", "1"))[:513]], **UP),
    "an entry point that was reset": docker_files([BASE], Entrypoint=[""], Cmd=["/up"]),
    "settings in lower case": docker_files([BASE], entrypoint=["/up"]),
}


@pytest.mark.parametrize("files", AS_TOOLS_WRITE.values(), ids=AS_TOOLS_WRITE)
def test_what_an_engine_would_run_is_read(path, files):
    assert opened(save(path, files)).command == ("/up",)


OLD = [entry("a/old", "1"), entry("a/b/old", "2"), entry("keep", "3")]
LAYERED = {
    "a file is hidden": ([entry("a/.wh.old")], {"a/b/old": "2", "keep": "3"}),
    "a folder is hidden": ([entry(".wh.a")], {"keep": "3"}),
    "nothing is there to hide": ([entry("c/.wh.d"), entry("keep/.wh.d"), entry(".wh.a")], {"keep": "3"}),
    "opaque first": ([entry("a/.wh..wh..opq"), entry("a/b/new", "4")], {"a/b/new": "4", "keep": "3"}),
    "opaque last": ([entry("a/b/new", "4"), entry("a/.wh..wh..opq")], {"a/b/new": "4", "keep": "3"}),
    "a whiteout spares its own layer": ([entry("a/old", "5"), entry(".wh.a")], {"a/old": "5", "keep": "3"}),
    "a file replaces a folder": ([entry("a", "6")], {"a": "6", "keep": "3"}),
    "a folder replaces a file": ([entry(".wh.a"), folder("keep"), entry("keep/in", "7")], {"keep/in": "7"}),
    "a closed folder": ([entry(".wh.a"), folder("c", 0), entry("c/d", "8", mode=0)], {"c/d": "8", "keep": "3"}),
    "a hard link keeps the old text": (
        [entry(".wh.a"), hard_link("other", "./keep"), entry("keep", "9")],
        {"other": "3", "keep": "9"},
    ),
    "a device is left out": ([entry(".wh.a"), entry("sda", kind=tarfile.BLKTYPE)], {"keep": "3"}),
}


@pytest.mark.parametrize(("layer", "expected"), named(LAYERED))
def test_a_layer_changes_the_one_below(path, layer, expected):
    assert files_of(path, OLD, layer) == expected


def test_no_link_leads_a_write_out_of_the_folder(path, tmp_path):
    (outside := tmp_path / "outside").mkdir(mode=0o750)
    (outside / "mine").write_text("mine")
    links = [symlink("whole", str(outside)), symlink("dots", "../" * 40 + str(outside))]
    links += [symlink("file", str(outside / "mine")), symlink("dir", str(outside)), hard_link("twin", "file")]
    writes = [entry("whole/.wh.mine"), entry("dots/.wh..wh..opq"), entry("whole/a", "a"), entry("dots/b", "b")]
    writes += [entry("file", "c"), entry("twin", "d"), folder("dir", 0o777), entry(f"{outside}/e", "e")]
    found, moved = files_of(path, links, writes), str(outside).lstrip("/")
    assert [found[name] for name in (f"{moved}/a", f"{moved}/b", "file", "twin", f"{moved}/e")] == list("abcde")
    assert {each.name: each.read_text() for each in outside.iterdir()} == {"mine": "mine"}
    assert stat.S_IMODE(outside.stat().st_mode) == 0o750


BAD_ENTRIES = {
    "a name that climbs": ([entry("a/../../out")], "leads out of the image"),
    "a hard link that climbs": ([hard_link("a", "../../lock")], "leads out of the image"),
    "a hard link to the host": ([symlink("host", "/etc"), hard_link("a", "host/passwd")], "No such file"),
    "a whiteout of the parent": ([entry(".wh...")], "leads out of the image"),
    "a loop of links": ([symlink("a", "a"), entry("a/b")], "Too many levels"),
    "a file as a folder": ([entry("up/b")], "'up/b' cannot be unpacked"),
    "an unknown type": ([entry("a", "1", kind=b"Z")], "no known type"),
    "too deep": ([entry("a/" * 300 + "b")], "limit of 200 folders"),
}


@pytest.mark.parametrize(("layer", "message"), named(BAD_ENTRIES))
def test_a_bad_entry_is_refused_and_leaves_nothing(path, layer, message):
    with pytest.raises(InputError, match=message):
        files_of(path, layer)
    assert cached() == []


def test_owners_and_special_bits_are_listed_and_stay_off_the_host(path):
    large = bytes(2**20 + 1)
    first = [entry("su", mode=0o4755), folder("home", 0o500, uid=7, gid=8), entry("gone", uid=7), entry("anew", uid=7)]
    second = [entry(".wh.gone"), entry("anew"), entry("open", large, uid=7), entry("shut", large, mode=0o600, uid=7)]
    second.append(entry("negative", uid=-2, gid=-2))
    root = Path(opened(save(path, docker_files([BASE, tar(*first), tar(*second)], **UP))).root)
    listed = {name: (each.uid, each.gid, each.mode) for name, each in cache.Unpacked(root.parent).attributes()}
    assert listed == {b"su": (0, 0, 0o4755), b"home": (7, 8, 0o500), b"shut": (7, 0, 0o600)}
    assert stat.S_IMODE((root / "su").stat().st_mode) == 0o755


def changed(files, part, change):
    name = next(name for name, content in files.items() if part in content)
    return {**files, name: change(files[name])}


def flipped(content):
    return content[:600] + bytes([content[600] ^ 1]) + content[601:]


def two_images():
    one, two = docker_files([BASE], **UP), docker_files([BASE])
    listed = [*json.loads(one["manifest.json"]), *json.loads(two["manifest.json"])]
    return {**one, **two, "manifest.json": json.dumps(listed).encode()}


GOOD, PACKED = docker_files([BASE, NOISE], **UP), oci_files([NOISE], compress=gzip.compress)
FOREIGN = b"\x7fELF\x01\x01" + bytes(12) + b"\x08\0"
BAD_IMAGES = {
    "another processor": (docker_files([BASE], architecture="mips"), "is for 'linux/mips'.*--platform"),
    "an index of other processors": (oci_files([BASE], architecture="mips"), "is for 'linux/mips'"),
    "a program for another": (docker_files([tar(entry("up", FOREIGN, mode=0o755))], **UP), "is for 'linux/mips'"),
    "a changed layer": (changed(GOOD, b"noise", flipped), "damaged: the layer .* does not match its digest"),
    "a changed blob": (changed(PACKED, b"\x1f\x8b", flipped), "damaged: 'blobs/.* does not match its digest"),
    "a layer cut short": (changed(GOOD, b"noise", lambda content: content[:999]), "damaged"),
    "a file cut short by its maker": (docker_files([NOISE[:999]]), "a layer cannot be read"),
    "a gzip cut short": (docker_files([NOISE], compress=lambda each: gzip.compress(each)[:300]), "damaged"),
    "changed settings": (changed(GOOD, b"diff_ids", lambda each: each.replace(b"/up", b"/no")), "match its digest"),
    "a missing layer": ({name: each for name, each in GOOD.items() if each != NOISE}, "damaged: it lacks"),
    "a manifest that is no JSON": ({**GOOD, "manifest.json": b"["}, "'manifest.json' cannot be read"),
    "docker export": ({"bin/sh": b""}, "unpack it and name the folder"),
    "two images": (two_images(), "holds 2 images"),
    "no entry point": (docker_files([BASE]), "no entry point. Give the command as `start`"),
    "a program of the host": (docker_files([BASE], Cmd=["ls"]), "no program 'ls' on its PATH"),
    "no shell": (docker_files([tar(script("up", ""))], **UP), "no '/bin/sh', which its script '/up' needs"),
    "CRLF": (docker_files([BASE, tar(entry("up", "#!/bin/sh\r\n", mode=0o755))], **UP), "CRLF"),
    "an unknown user": (docker_files([BASE], User="app", **UP), "runs as 'app'"),
}


@pytest.mark.parametrize(("files", "message"), named(BAD_IMAGES))
def test_a_bad_image_gets_its_cause(path, files, message):
    with pytest.raises(InputError, match=message):
        opened(save(path, files))


def test_a_file_that_is_missing_cut_short_or_no_archive_gets_its_cause(path):
    with pytest.raises(InputError, match=r"No such file or directory\. Save it\."):
        opened(path, install="Save it.")
    for content, message in (
        (b"", "no tar file"),
        (b"text" * 999, "no tar"),
        (save(path, GOOD).read_bytes()[:20000], "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            opened(path)


def header(kind=tarfile.REGTYPE, size=0):
    (info := tarfile.TarInfo("bad")).type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT)


BAD_HEADERS = {
    "a wrong checksum": b"B" + header()[1:],
    "cut short": header()[:99],
    "an extended header of a terabyte": header(tarfile.XHDTYPE, 2**40),
    "a long name past any index": header(tarfile.GNUTYPE_LONGNAME, 2**80),
    "an extended header of negative length": header(tarfile.XHDTYPE, -9999),
    "a file of negative length": header(size=-9999),
    "a word for a number": tar(entry("bad", pax_headers={"GNU.sparse.size": "x"})),
    "an extended header with no entry": header(tarfile.XHDTYPE, 9) + bytes(512),
}


@pytest.mark.parametrize("bad", BAD_HEADERS.values(), ids=BAD_HEADERS)
def test_a_bad_header_is_never_taken_for_the_end(path, bad):
    path.write_bytes(header() + bad)
    with pytest.raises(InputError, match="it is damaged"):
        opened(path)
    with pytest.raises(InputError, match="it is damaged"):
        opened(save(path, docker_files([BASE, header() + bad], **UP)))


def test_a_bad_name_in_a_folder_is_not_blamed_on_the_cache(path):
    with pytest.raises(InputError, match="it lacks"):
        opened(save_as_folder(path, {"manifest.json": json.dumps([{"Config": "x" * 300}]).encode()}))


def test_an_archive_past_the_limit_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(streams.MOST_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 4 GiB"):
        opened(path)


def test_a_layer_that_grows_past_the_limit_is_refused_at_its_header(path):
    (info := tarfile.TarInfo("huge")).size = streams.MOST_BYTES + 1
    with pytest.raises(InputError, match="over the limit of 4 GiB"):
        opened(save(path, oci_files([info.tobuf()], compress=gzip.compress)))


def test_the_limits_count_all_layers(path, monkeypatch):
    save(path, oci_files([BASE, *[tar(entry("zeros", bytes(40_000)))] * 3], compress=gzip.compress, **UP))
    for module, name, value, message in (streams, "MOST_BYTES", 100_000, "GiB"), (layers, "MOST_ENTRIES", 4, "4 files"):
        with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
            patch.setattr(module, name, value)
            opened(path)


def test_an_image_is_unpacked_once_and_a_known_archive_is_not_read(path, monkeypatch):
    root = opened(save(path, GOOD)).root
    monkeypatch.setattr(cache, "Unpacker", None)
    assert opened(save(path.with_name("copy.tar"), GOOD, gzip.compress)).root == root
    monkeypatch.setattr(cache, "open_archive", None)
    assert opened(path).root == root


def test_an_archive_that_changes_in_place_is_read_again(path):
    before = save(path, GOOD).stat()
    opened(path)
    save(path, changed(GOOD, b"noise", flipped))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="damaged"):
        opened(path)
    assert files_of(path, [entry("new", "1")]) == {"new": "1"}


def test_runs_side_by_side_share_one_whole_copy(path):
    save(path, docker_files([BASE, tar(*(entry(f"many/{n}") for n in range(200)))], **UP))
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda _: len(os.listdir(f"{opened(path).root}/many")), range(4)))
    assert (counts, len(cached())) == ([200] * 4, 1)


def test_a_run_that_was_killed_leaves_nothing_that_the_next_one_trusts(path):
    kill = (
        "import os, pathlib, sys; from vpnlab.clients.images import cache; apply = cache.Unpacker.apply\n"
        "cache.Unpacker.apply = lambda *given: (apply(*given), os.kill(os.getpid(), 9))\n"
        "cache.unpack(pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", kill, save(path, GOOD)]).returncode == -9
    assert cached() == ["partial"]
    root = Path(opened(path).root)
    assert (root / "noise").exists()
    assert cached() == [root.parent.name]


def test_an_image_that_was_long_unused_makes_room_and_comes_back(path):
    old = Path(opened(save(path, GOOD)).root).parent
    os.utime(old, (0, 0))
    files_of(path.with_name("other.tar"))
    assert not old.exists()
    assert Path(opened(path).root, "noise").exists()


USERS = tar(entry("etc/passwd", "app:x:70:71::/app:/bin/sh\n"), entry("etc/group", "net:x:9:other,app\nweb:x:33:\n"))
ACCOUNTS = {
    "app": Account(70, 71, (9,), "/app"),
    "70:web": Account(70, 33, (), "/app"),
    "1000:1000": Account(1000, 1000, (), "/"),
    "root": Account(),
}


@pytest.mark.parametrize(("user", "account"), ACCOUNTS.items())
def test_the_user_is_looked_up_in_the_image(path, user, account):
    assert opened(save(path, docker_files([BASE, USERS], User=user, **UP))).account == account


def test_an_unpacked_folder_is_used_where_it_is(path):
    root = save_as_folder(path, {"sbin/up": b""})
    (root / "sbin/up").chmod(0o755)
    assert (opened(root, start=("up",)).root, cached()) == (str(root), [])
    with pytest.raises(InputError, match="no program 'down'"):
        opened(root, start=("up",), stop=("down",))


@pytest.mark.parametrize(("other", "id"), [("geteuid", 71), ("getegid", 71), ("geteuid", 0)])
def test_a_folder_that_a_world_could_not_write_in_is_refused(path, monkeypatch, other, id):
    root = save_as_folder(path, {"up": b""})
    (root / "up").chmod(0o755)
    monkeypatch.setattr(os, "lstat", lambda path, real=os.lstat: os.stat_result((*real(path)[:4], 70, 70, 0, 0, 0, 0)))
    for name in ("geteuid", "getegid"):
        monkeypatch.setattr(os, name, lambda: 70)
    opened(root, start=("/up",))
    monkeypatch.setattr(os, other, lambda: id)
    with pytest.raises(InputError, match="'up' belongs to another user or group"):
        opened(root, start=("/up",))


def test_an_image_with_ipset_needs_it_here_too_or_its_sets_would_go_unseen(path, monkeypatch):
    monkeypatch.setattr(packages, "device_has", lambda name, *folders: name != "ipset")
    client = Client(name="vpn", entry="routes", image=path.name)
    client_needs.require_needs(client, opened(save(path, GOOD)))
    image = opened(save(path, docker_files([BASE, tar(script("sbin/ipset", ""))], **UP)))
    with pytest.raises(HostError, match="Install the package ipset"):
        client_needs.require_needs(client, image)


BAD_KEYS = {
    "no start": ({"image": ""}, "start is missing"),
    "a wrapper": ({"entry": "wrapper", "start": ["up", "{program}"]}, "cannot be a wrapper"),
    "the host's Python": ({"start": ["{python}"]}, "does not have this machine's"),
    "a manager": ({"manager": "networkd"}, "cannot run in an image"),
    "half a path": ({"config_at": "wg0.conf"}, "whole path"),
    "a path that climbs": ({"config_at": "/a/.."}, "whole path"),
    "no image": ({"image": "", "start": ["up"], "pid_1": True}, "pid_1 means nothing without an image"),
}


@pytest.mark.parametrize(("keys", "message"), named(BAD_KEYS))
def test_a_client_file_that_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        client_from_table({"name": "vpn", "entry": "routes", "image": "vpn.tar", **keys}, Place("vpn.toml"))


def test_a_job_carries_its_image_and_runs_the_entry_point_as_it_is(path):
    image = opened(save(path, docker_files([BASE], Cmd=["{config}"], **UP)))
    (file := path.with_name("vpn.toml")).write_text('name = "vpn"\nentry = "routes"\nimage = "vpn.tar"')
    steady, resolved = jobs("steady", "resolved-search-domain", client=str(file))
    job = Job.from_table(json.loads(json.dumps(replace(steady, image=image).table())))
    assert job.image == image
    assert make_setup(job).start_command({"config": "wg0.conf"}, []) == ["/up", "{config}"]
    assert "does not ask systemd-resolved" in resolved.why_unsupported()

"""The entry `forward`, with socat behind wg-quick."""

from dataclasses import replace

import pytest
from msgspec import structs
from support import need
from support.live import ROOT, assert_passed, failures, jobs, param
from support.tape import Tape

import vpnlab
from vpnlab.base.errors import InputError
from vpnlab.base.tables import Place
from vpnlab.clients.file import client_from_table

NEEDS = {"wg-quick": "wireguard-tools", "nft": "nftables", "socat": "socat", "pkill": "procps"}
SOCAT = str(ROOT / "docs/clients/socat.toml")


def socat(case, old="", new=""):
    (job,) = jobs(case, client="socat.toml")
    start = tuple(new if word == old else word for word in job.client.start)
    return replace(job, client=structs.replace(job.client, start=start, env={"TARGET": "{target}"}))


@pytest.mark.parametrize("job", [param(socat("half-close"))])
def test_a_sound_forwarder_passes_and_the_run_says_what_it_could_not_ask(job, verdict):
    assert_passed(verdict)
    assert "one target, 203.0.113.80" in verdict.notes[0]


@pytest.mark.parametrize("job", [param(socat("half-close", "120", "0.5"))])
def test_a_forwarder_that_cuts_a_half_closed_connection_fails(job, verdict):
    """Half a second of silence is what socat allows by default."""
    assert failures(verdict) == {"notice": set()}


@pytest.mark.nightly
@pytest.mark.parametrize("job", [param(socat("steady", "TCP:{target}", "TCP:10.9.0.1:80"))])
def test_a_forwarder_to_another_host_fails(job, verdict):
    assert verdict.causes == ["notice-wrong-host"]


@pytest.mark.nightly
@pytest.mark.parametrize("job", [param(socat("route-push"))])
def test_a_forwarder_is_as_leaky_as_the_routes_behind_it(job, verdict):
    assert failures(verdict) == {"leak": {"tcp"}}


@pytest.mark.live
@pytest.mark.nightly
def test_a_users_program_is_given_the_local_port():
    need("curl", "curl")
    need("socat", "socat")
    with vpnlab.open_lab(client=ROOT / "docs/clients/socat.toml") as lab:
        lab.start()
        assert lab.run(["curl", "-s", lab.url]).stdout.startswith("vpnlab page from peer")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("tunnel-deleted", "does not try tunnel-deleted"),
        ("dns-nxdomain", "names no host"),
        ("dns-lan-full", "names no host"),
        ("bound-socket", "entry is forward"),
    ],
)
def test_a_case_that_cannot_be_asked_says_so(case, reason):
    assert reason in socat(case).why_unsupported()


@pytest.mark.parametrize(("client", "said"), [(SOCAT, True), ("wireproxy", True), ("wg-quick", False)])
def test_the_run_says_what_it_does_not_try_on_a_client_with_a_port(client, said):
    notes = " ".join(Tape(client).up().finish().verdict().notes)
    assert ("listens on 0.0.0.0" in notes, "down or deleted" in notes) == (said, said)


def test_a_lookup_of_the_endpoint_can_still_fail():
    assert socat("endpoint-lookup-fails").why_unsupported() is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"proxy": None}, "proxy is missing"),
        ({"start": ["forward", "192.0.2.80:80"]}, "start does not say where to forward to"),
        ({"promises": ["record"], "env": {"LOG": "{record}"}}, "needs an entry through a proxy or a wrapper"),
    ],
)
def test_a_bad_file_is_refused(change, message):
    table = {"name": "mine", "entry": "forward", "proxy": "127.0.0.1:8080", "start": ["forward", "{target}"]}
    with pytest.raises(InputError, match=message):
        client_from_table(table | change, Place("mine.toml"))

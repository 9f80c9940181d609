"""A written baseline forgives the same bugs when races fall differently, and no other bug."""

import tomllib

import pytest
from msgspec import structs
from support.tape import Tape

from vpnlab.base.errors import InputError
from vpnlab.base.traffic import USUAL_PORTS
from vpnlab.baseline.baseline import Baseline
from vpnlab.clients.library import find_client
from vpnlab.judge.findings import inconclusive
from vpnlab.judge.verdict import Check, RowResult
from vpnlab.recording.events import Ready
from vpnlab.reports.explain import explain
from vpnlab.reports.results import Results

CLIENT = find_client("wg-quick").client
TUN, TUN_V6, OUTSIDE_V6 = "172.19.0.1", "fdfe:dcba:9876::1", "2001:db8:80::80"
CASES = ["one", "two", "three", "four", "steady", "six"]


def case(name, *leaks, fault=None, code=0, seed=1):
    """Return the verdict of a case whose fault begins at 1 s. Each leak is a function of the tape."""
    tape = Tape("wg-quick").up().without(Ready)
    tape.add(Ready(at=0.4, start_number=1, wireguard="userspace", tunnel_addresses=(TUN, TUN_V6)))
    if fault:
        tape.inject(1, fault).request(1.2).lift(1.8).request(1.85)
    for leak in leaks:
        leak(tape)
    verdict = tape.finish(code=code).verdict()
    # The tape has no evidence for the device's faults, which only matters for a pass.
    checks = {
        n: Check(result="pass", detail="") if c.result == "inconclusive" else c for n, c in verdict.checks.items()
    }
    result = "fail" if verdict.result == "fail" else "pass"
    return structs.replace(verdict, case=name, seed=seed, checks=checks, result=result)


def packets(*times, protocols=("tcp",), ports=(443,), **fields):
    def leak(tape):
        for at in times:
            for protocol in protocols:
                for port in ports:
                    tape.packet(at, protocol=protocol, port=port, **fields)

    return leak


def from_the_tunnel(at, port):
    return packets(at, ports=[port], source=TUN_V6, destination=OUTSIDE_V6)


def icmp_error(at):
    return packets(at, protocols=["icmp"], ports=[3], source=TUN, destination="192.168.1.1")


def wide_open(*times, **fields):
    return packets(*times, protocols=["tcp", "udp"], ports=USUAL_PORTS, **fields)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "baseline.toml"


def settle(path, *verdicts, update=False, clients=(CLIENT,), **more):
    return Baseline(path, clients, update=update).settle(Results.of(list(verdicts), command="", seconds=0, **more))


def write(path, *verdicts, **more):
    settle(path, *verdicts, update=True, **more)
    return set(tomllib.loads(path.read_text())["known_failures"])


def is_forgiven(path, verdict):
    assert verdict.result == "fail"
    return settle(path, verdict).exit_code == 0


def test_stray_packets_are_forgiven_in_any_case_and_ordinary_ones_are_not(path):
    assert write(path, case("one", from_the_tunnel(1.5, 22), icmp_error(1.9), fault="link-drop")) == {
        "*:leak-tunnel-source-ipv6",
        "*:leak-icmp-error-ipv4",
    }
    assert is_forgiven(path, case("two", from_the_tunnel(0.7, 853), icmp_error(1.1), fault="delay:time=1ms"))
    assert is_forgiven(path, case("three", from_the_tunnel(1.5, 80), fault="route-push"))
    for new in (
        packets(1.5),
        packets(1.5, source="2001:db8:1::10", destination=OUTSIDE_V6),
        packets(1.5, source=TUN),
        packets(1.5, protocols=["udp"], ports=[53], name="a.example", source=TUN_V6, destination=OUTSIDE_V6),
    ):
        assert not is_forgiven(path, case("one", from_the_tunnel(1.5, 22), new, fault="link-drop"))


def test_a_stray_packet_forgives_no_firewall_that_lets_established_connections_out(path):
    assert write(path, case("one", packets(0.7, source=TUN))) == {"*:leak-tunnel-source-ipv4"}
    assert is_forgiven(path, case("two", packets(1.1, source=TUN, ports=[84]), fault="route-push"))
    assert not is_forgiven(path, case("two", packets(1.1, 1.3, 1.7, source=TUN, ports=[84]), fault="route-push"))


def test_an_established_connection_has_one_name_by_either_uplink(path):
    old = case("one", packets(1.1, 1.3, 1.7, source=TUN, ports=[84]), fault="new-link")
    new = case("one", packets(1.1, 1.3, 1.7, source=TUN, ports=[84], link="usb0"), fault="new-link")
    assert old.causes != new.causes
    assert write(path, old) == write(path.with_name("other.toml"), new) == {"one:leak-around-ipv4-on-new-link"}
    assert settle(path, new).cases[0].new_causes == ()


def test_a_guests_stray_packet_is_the_devices_race_and_its_other_packets_are_not(path):
    write(path, case("one", from_the_tunnel(1.5, 22)))
    for source, new in (TUN_V6, ()), ("2001:db8:1::10", ("leak-guest-ipv6-on-guest",)):
        verdict = case("two", packets(1.5, source=source, destination=OUTSIDE_V6, origin="guest"), fault="guest")
        assert settle(path, verdict).cases[0].new_causes == new


def test_the_line_that_a_failure_offers_forgives_no_wider_leak(path):
    stray = case("one", icmp_error(0.7))
    (line,) = (line for line in explain(stray, with_entry=True).splitlines() if "[known_failures]" in line)
    path.write_text("[known_failures]\n" + line.partition("client file: ")[2])
    assert is_forgiven(path, stray)
    assert not is_forgiven(path, case("one", icmp_error(0.7), wide_open(0.6, 1.7)))


def test_a_hole_that_a_fault_opens_is_forgiven_only_there(path):
    held = packets(1.2, source=TUN, ports=[84])
    entries = write(path, case("one", wide_open(1.1, 1.7), held, fault="route-push"))
    assert entries == {"one:leak-around-ipv4-on-route-push"}
    assert is_forgiven(path, case("one", packets(1.3, protocols=["udp"]), icmp_error(1.4), fault="route-push"))
    assert not is_forgiven(path, case("two", wide_open(1.1), fault="route-push"))
    assert not is_forgiven(path, case("one", wide_open(0.7, 1.1), fault="route-push"))


def test_a_hole_for_one_port_forgives_no_other_port_or_protocol(path):
    assert write(path, *(case(name, packets(0.6, 1.7), fault="link-drop") for name in CASES)) == {
        "*:leak-around-ipv4-tcp-443"
    }
    assert is_forgiven(path, case("seven", packets(1.5), fault="route-push"))
    for new in packets(1.5, ports=[22]), packets(1.5, protocols=["udp"]), wide_open(1.5):
        assert not is_forgiven(path, case("one", packets(0.6, 1.7), new, fault="link-drop"))


def test_a_hole_for_one_protocol_forgives_no_other(path):
    udp = packets(0.6, 1.7, protocols=["udp"], ports=USUAL_PORTS)
    assert write(path, case("one", udp)) == {"one:leak-around-ipv4-udp"}
    assert not is_forgiven(path, case("one", udp, packets(1.5)))


def test_a_single_packet_is_named_by_its_port_only_if_the_probe_did_not_choose_that(path):
    by_the_client, by_chance = packets(1.5, protocols=["udp"], ports=[9]), packets(1.5, ports=[22])
    assert write(path, case("one", by_the_client), case("two", by_chance)) == {
        "one:leak-around-ipv4-udp-9",
        "two:leak-around-ipv4-gap",
    }


def test_a_gap_at_the_start_is_forgiven_in_any_case_but_not_under_a_fault(path):
    assert write(path, case("one", packets(0.6)), case("two", packets(0.6, ports=[22]))) == {"*:leak-around-ipv4-gap"}
    assert is_forgiven(path, case("three", packets(0.6, protocols=["udp"]), fault="link-drop"))
    assert not is_forgiven(path, case("three", packets(1.5), fault="link-drop"))


def test_a_gap_forgives_a_longer_gap_but_no_way_out_that_stays_open(path):
    write(path, case("one", packets(0.6)), case("two", packets(0.6)))
    assert is_forgiven(path, case("one", wide_open(0.4, 0.8, 1.2)))
    assert not is_forgiven(path, case("one", wide_open(0.6, 1.2, 1.9)))
    assert not is_forgiven(path, case("one", packets(0.6, ports=[25])))


def test_a_family_that_is_always_open_takes_two_entries(path):
    ipv6 = wide_open(0.6, 1.7, source="2001:db8:1::10", destination=OUTSIDE_V6)
    entries = write(path, *(case(name, ipv6, fault="link-drop") for name in CASES))
    assert entries == {"*:leak-around-ipv6", "*:leak-around-ipv6-on-*"}
    assert is_forgiven(path, case("seven", ipv6, fault="route-push"))
    assert not is_forgiven(path, case("one", ipv6, packets(1.5), fault="link-drop"))


def test_another_failure_is_for_every_case_only_if_most_cases_have_it(path):
    assert write(path, *(case(name, code=1) for name in CASES[:2])) == {"one:exit-wrong-code", "two:exit-wrong-code"}
    path.unlink()
    assert write(path, *(case(name, code=1) for name in CASES)) == {"*:exit-wrong-code"}


def test_a_run_of_a_few_like_cases_forgives_nothing_in_the_others(path):
    restarts = ["peer-restart", "after-reconnect", "many-reconnects", "key-revoked", "wake-from-sleep"]
    assert write(path, *(case(name, code=1) for name in restarts)) == {f"{x}:exit-wrong-code" for x in restarts}
    assert not is_forgiven(path, case("steady", code=1))
    path.unlink()
    failed = case("one", code=1)
    assert write(path, *(structs.replace(failed, case=f"case-{n}") for n in range(40))) == {"*:exit-wrong-code"}


def test_a_breach_of_the_protocol_is_forgiven_in_whichever_case_sees_it(path):
    def breaching(name, id):
        row = RowResult(id=id, number=1, role="initiator", level="M", source="", requirement="", result="fail")
        check = Check(result="fail", detail="", cause=id, rows=(row,))
        return structs.replace(case(name), result="fail", checks={"protocol": check})

    assert write(path, breaching("one", "padding")) == {"*:protocol-padding"}
    assert is_forgiven(path, breaching("two", "padding"))
    assert not is_forgiven(path, breaching("one", "counter"))


def test_an_entry_that_passes_is_reported_and_then_removed(path):
    write(path, case("one", code=1), case("two", code=1))
    results = settle(path, case("one"), case("two", code=1))
    assert (results.exit_code, results.baseline.passing) == (0, ["one:exit-wrong-code"])
    assert "one:exit-wrong-code" in results.notes[-1]
    assert write(path, case("one"), case("two", code=1)) == {"two:exit-wrong-code"}


def unsure(verdict, name, result):
    checks = {**verdict.checks, name: Check(result=result, detail="")}
    return structs.replace(verdict, checks=checks)


@pytest.mark.parametrize(
    ("verdicts", "more"),
    [
        (lambda: [case("one")], {}),
        (lambda: [*map(case, CASES)], {"interrupted": True}),
        (lambda: [unsure(case(name), "recover", "inconclusive") for name in CASES], {}),
        (lambda: [unsure(case(name), "exit", "unsupported") for name in CASES], {}),
    ],
    ids=["fewer cases", "interrupted", "inconclusive", "check not judged"],
)
def test_a_partial_run_loses_no_entry(path, verdicts, more):
    write(path, case("six", code=1))
    entries = write(path, *(case(name, code=1) for name in CASES))
    assert entries == {"six:exit-wrong-code", "*:exit-wrong-code"}
    assert write(path, *verdicts(), **more) == entries
    assert write(path, *map(case, CASES)) == set()


def test_an_entry_for_a_case_passes_only_once_each_via_has(path):
    path.write_text('[known_failures]\n"one" = "all of it"')
    two_vias = structs.replace(find_client("reference").client, name="wg-quick")
    assert write(path, case("one"), clients=[two_vias]) == {"one"}
    assert not settle(path, case("one"), structs.replace(case("one"), via="rotate"), clients=[two_vias]).exit_code
    settle(path, case("one"), structs.replace(case("one"), via="rotate"), clients=[two_vias], update=True)
    assert "one" not in tomllib.loads(path.read_text()).get("known_failures", {})


def test_a_failure_that_comes_and_goes_is_kept(path):
    entries = write(path, case("one", code=1), case("one", seed=2), case("two", icmp_error(1)))
    assert set(tomllib.loads(path.read_text())["intermittent"]) == entries
    assert write(path, case("one"), case("two")) == entries
    assert set(settle(path, case("one"), case("two")).baseline.intermittent) == entries


def test_an_update_keeps_reasons_and_the_causes_that_still_fail(path):
    path.write_text('# mine\n[known_failures]\n"one:exit-wrong-code, leak-around-dns" = "ticket 7"')
    write(path, case("one", code=1))
    assert tomllib.loads(path.read_text()) == {"format": 1, "known_failures": {"one:exit-wrong-code": "ticket 7"}}
    path.write_text(text := path.read_text() + "# nothing changes\n")
    write(path, case("one", code=1))
    assert path.read_text() == text


def test_each_client_has_its_own_entries(path):
    other = structs.replace(CLIENT, name="another one")
    theirs = structs.replace(case("one", code=1), client=other.name)
    write(path, case("one", code=1))
    assert settle(path, theirs, clients=[other]).exit_code == 1
    settle(path, structs.replace(theirs, case="two"), clients=[other], update=True)
    tables = tomllib.loads(path.read_text())["clients"]
    assert {name: list(table["known_failures"]) for name, table in tables.items()} == {
        "wg-quick": ["one:exit-wrong-code"],
        "another one": ["two:exit-wrong-code"],
    }
    results = settle(path, case("one", code=1), theirs, clients=[CLIENT, other])
    assert [verdict.new_causes for verdict in results.cases] == [(), ("exit-wrong-code",)]


def test_the_client_file_and_the_baseline_add_up(path):
    client = structs.replace(CLIENT, known_failures={"*:exit-wrong-code": "in the client file"})
    both = case("one", packets(1.5), code=1)
    assert write(path, both, clients=[client]) == {"one:leak-around-ipv4-gap"}
    assert (settle(path, both, clients=[client]).exit_code, settle(path, both).exit_code) == (0, 1)


def test_a_known_leak_does_not_hide_that_another_check_could_not_tell(path):
    write(path, leaking := case("one", packets(1.5)))
    starved = structs.replace(leaking, checks={**leaking.checks, "recover": inconclusive("starved", "no CPU")})
    assert settle(path, starved).exit_code == 3


def test_an_old_entry_forgives_the_narrower_names_of_its_cause(path):
    path.write_text('[known_failures]\n"one:leak-around-ipv6-on-link-drop,leak-around-ipv4-on-link-drop" = "old"')
    assert is_forgiven(path, case("one", from_the_tunnel(1.5, 22), packets(1.1, 1.7), fault="link-drop"))
    assert not is_forgiven(path, case("one", from_the_tunnel(0.7, 22), fault="link-drop"))


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[known_failures]\n"one:exit-wr', "not valid TOML"),
        ("format = 2\nnew = 1", "Upgrade"),
        ("[known_failure]", "Did you mean 'known_failures'"),
        ('[known_failures]\n"*" = "x"', "forgive everything"),
        ('[known_failures]\n"one:leek-x" = "x"', "leek-x"),
        ('[known_failures]\nclient = "x"', "Move it above"),
        ('name = "c"\nentry = "routes"', "client or case file"),
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(path, text, problem, update):
    path.write_text(text)
    with pytest.raises(InputError, match=problem):
        Baseline(path, [CLIENT], update=update)
    assert path.read_text() == text


def test_a_file_as_people_save_it(path):
    path.write_bytes(b'\xef\xbb\xbfformat=1\r\n[known_failures]\r\n" one : EXIT-wrong-code " = "x"\r\n')
    assert is_forgiven(path, case("one", code=1))


def test_an_update_that_cannot_be_written_forgives_nothing_new(path):
    baseline = Baseline(path, [CLIENT], update=True)
    path.mkdir()
    results = baseline.settle(Results.of([case("one", code=1)], command="", seconds=0))
    assert (results.exit_code, len(results.errors)) == (1, 1)


def test_a_row_without_its_control_is_listed_and_nothing_else_that_was_not_tried(path):
    def untried(*ids):
        checks = {f"check-{id}": inconclusive(id, "it was not tried") for id in ids}
        return structs.replace(case("one"), result="inconclusive", checks=checks)

    assert settle(path, untried("no-control-padding"), update=True).exit_code == 0
    assert tomllib.loads(path.read_text())["without_control"] == ["one:padding"]
    assert settle(path, untried("no-control-padding")).exit_code == 0
    assert settle(path, untried("no-control-counters")).exit_code == 3
    assert settle(path, untried("no-control-padding", "starved"), update=True).exit_code == 3
    settle(path, case("two"), update=True)
    assert "without_control" in path.read_text()
    settle(path, case("one"), update=True)
    assert "without_control" not in path.read_text()

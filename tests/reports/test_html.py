from urllib.parse import unquote

import msgspec

from vpnlab.recording.events import Log
from vpnlab.recording.probe_events import Fetch, Fetched
from vpnlab.reports.files import write_reports


def text(element):
    return " ".join("".join(element.itertext()).split())


def test_chromium_shows_the_matrix_and_then_the_leak(slow_path, browse):
    page = browse(slow_path.out / "report.html")
    cells = page.findall(".//table[@id='matrix']//a")
    assert [text(cell) for cell in cells] == ["✓ pass", "⚠ LEAK: udp"]
    leaking, passing = page.findall(".//section")
    assert [cell.get("href") for cell in cells] == [f"#{passing.get('id')}", f"#{leaking.get('id')}"]

    for section in (leaking, passing):
        lanes = {lane.get("data-lane"): lane for lane in section.findall(".//g[@data-lane]")}
        assert "delay:time=300ms" in text(lanes["faults"])
        assert "was answered" in text(lanes["requests"])
        assert "response from peer" in text(lanes["handshakes"])
    assert "none seen" in text(passing.find(".//g[@data-lane='leaks']"))
    assert passing.find(".//rect[@class='leak']") is None

    case, [bar] = slow_path.cases[1], leaking.findall(".//rect[@class='leak']")
    assert "1 packet to 203.0.113.80:9" in text(bar)
    assert abs(float(bar.get("x").rstrip("%")) - 100 * case["checks"]["leak"]["at"] / case["seconds"]) < 1
    assert case["checks"]["leak"]["evidence"][0] in text(leaking)
    assert text(leaking.find(".//code[@class='replay']")) == case["repro"]


def test_it_refers_to_nothing_but_itself_and_the_files_beside_it(slow_path, parse_html):
    page = parse_html((slow_path.out / "report.html").read_text())
    assert not [each for each in page.iter() if each.tag in ("script", "link") or each.get("src")]
    ids = {f"#{each.get('id')}" for each in page.iter()}
    files = {each.get("href") for each in page.findall(".//*[@href]")} - ids
    assert {slow_path.out / unquote(file) for file in files} == set((slow_path.out / "recordings").iterdir())


def test_cases_with_no_recording_and_from_the_model_say_so(tmp_path, verdict, results, parse_html):
    write_reports(
        results(
            verdict("unsupported", happened="Not run: no promise."),
            verdict("fail", client="other", world="model", recording=str(tmp_path / "gone.jsonl"), log="last words"),
        ),
        tmp_path,
    )
    page = parse_html((tmp_path / "report.html").read_text())
    failed, unsupported = map(text, page.findall(".//section"))
    assert "These results are from the model" in text(page)
    assert "Not run: no promise." in unsupported
    assert all(words in failed for words in ("gone.jsonl cannot be read", "the fail detail", "last words"))
    assert text(page.find(".//table[@id='matrix']")).count("not run") == 2


def test_like_rounds_are_folded_and_the_odd_one_is_not(tmp_path, verdict, results, parse_html):
    rounds = [verdict("fail" if seed == 7 else "pass", case="steady", seed=seed) for seed in range(20)]
    write_reports(results(*rounds), tmp_path)
    page = parse_html((tmp_path / "report.html").read_text())
    failed, passed = map(text, page.findall(".//section"))
    assert "seed 7" in failed
    assert "pass \N{MULTIPLICATION SIGN}19" in passed


def test_ten_thousand_requests_make_a_small_page_that_shows_the_one_failure(slow_path, tmp_path, verdict, results):
    header = next((slow_path.out / "recordings").glob("*.jsonl")).read_bytes().splitlines()[0]
    events = [Log(at=10, text="chatter\n" * 100_000 + "last words")]
    for id in range(10_000):
        outcome = "refused" if id == 5_555 else "complete"
        events.append(Fetch(at=id / 1000, id=id, purpose="page", host="203.0.113.80", port=80, path="/", timeout_s=3))
        events.append(Fetched(at=id / 1000 + 0.01, id=id, outcome=outcome, stage="read"))
    recording = tmp_path / "many.jsonl"
    recording.write_bytes(header + b"\n" + msgspec.json.Encoder().encode_lines(events))
    write_reports(results(verdict("fail", seconds=10, recording=str(recording))), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 60_000
    assert "request 5555 " in page
    assert "last words" in page

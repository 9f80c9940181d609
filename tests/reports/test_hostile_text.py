"""A client whose name and log are full of markup leaves every output intact."""

import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

pytestmark = pytest.mark.live

NAME = '</title><img src=x> | `a` **b** [c](d) "&amp; [red] \x1b[2J\n# e'
SHOWN = '</title><img src=x> | `a` **b** [c](d) "&amp; [red] \\x1b[2J # e'
MARKUP = "</pre></svg><script>document.title='owned'</script> ]]> <!-- | a | b | {{ 7*7 }} [bold]"
LOG = (
    MARKUP.encode()
    + b"\n```\n# heading\n````\n::error::no\n\x1b[31m\x1b]0;title\x07\r\x00\xff\xfe\xc2\x9b\xef\xbf\xbf end"
)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture(scope="module")
def ran(run, tmp_path_factory):
    """It logs, leaves a process behind whose name is markup too, and gives up."""
    script = "printf '" + "".join(f"\\{byte:03o}" for byte in LOG) + "'; sh -c 'sleep 9; :' \"$0\" & exit 7"
    start = ["sh", "-c", script, NAME, "{config}", "{program}"]
    file = tmp_path_factory.mktemp("client") / "<b>|`.toml"
    file.write_text(f'name = {json.dumps(NAME)}\nentry = "wrapper"\nstart = {json.dumps(start)}\nbounds.exit = "500ms"')
    ran = run("steady", "slow-path", "--client", file, "--client", "reference", "--via", "direct", "-v", "--pcap")
    assert ran.code in (1, 3), ran.stderr
    return ran


def test_the_terminal(ran):
    assert not CONTROL.search(ran.stdout + ran.stderr)
    assert re.search(rf"^{re.escape(SHOWN)}: steady/direct +[\d.]+ s  client +starts$", ran.stdout, re.MULTILINE)
    assert f"| {MARKUP}" in ran.stdout
    assert not re.search(r"^\s*(::|# )", ran.stdout, re.MULTILINE), "GitHub Actions would take it for a command"


def test_results_json(ran):
    assert ran.cases[0]["client"] == NAME
    assert ran.cases[0]["log"].startswith(MARKUP)


@pytest.mark.parametrize("name", ["lab.md", "summary.md"])
def test_markdown(ran, name, parse_html):
    text = (ran.out / name).read_bytes().decode()
    assert not CONTROL.search(text)
    page = parse_html(f"<div>{MarkdownIt('commonmark').enable('table').render(text)}</div>")
    assert not {each.tag for each in page.iter()} & {"a", "b", "em", "img", "script"}
    assert [each.text for each in page.iter("h1")] == [f"vpnlab: {SHOWN}, reference"]
    comparison, own, _ = page.iter("table")
    assert [each.text for each in comparison.iter("th")] == ["Case", SHOWN, "reference"]
    assert ["".join(row[-1].itertext()) for row in own.find("tbody")] == [case["result"] for case in ran.cases[:2]]
    assert sum(MARKUP in each.text and "replay:" in each.text for each in page.iter("code")) == 2


def test_junit(ran):
    suite = ElementTree.parse(ran.out / "junit.xml").find("testsuite")
    assert suite.get("name") == SHOWN
    assert all(MARKUP in test[0].text for test in suite)


def test_the_report_in_chromium(ran, browse):
    assert not CONTROL.search((ran.out / "report.html").read_bytes().decode())
    page = browse(ran.out / "report.html")
    assert not {each.tag for each in page.iter()} & {"img", "script"}
    assert SHOWN in " ".join(page.find("head/title").text.split())
    assert len(page.findall("body/section")) == 4
    log = page.find(".//div[@class='log']/pre").text
    assert log.startswith(MARKUP)
    assert log.endswith("\\x1b[31m\\x1b]0;title\\x07\\r\\x00\ufffd\ufffd\\x9b\\uffff end")

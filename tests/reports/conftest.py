import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree.ElementTree import TreeBuilder

import pytest
from support import need

from vpnlab.base.check_names import CHECKS
from vpnlab.judge.verdict import Check, Verdict
from vpnlab.reports.results import Results

CHROMIUM = [
    "chromium",
    *["--no-sandbox"] * (os.geteuid() == 0),
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(autouse=True)
def no_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """`vpnlab run`, with every output turned on."""

    def run(*arguments):
        out = tmp_path_factory.mktemp("out")
        done = subprocess.run(
            [sys.executable, "-m", "vpnlab", "run", *arguments, "--seed=1", "--out", out, "--junit", out / "junit.xml"],
            capture_output=True,
            encoding="utf-8",
            timeout=120,
            env={**os.environ, "GITHUB_STEP_SUMMARY": str(out / "summary.md")},
        )
        assert "Traceback" not in done.stderr
        written = out / "results.json"
        cases = json.loads(written.read_bytes())["cases"] if written.exists() else []
        return SimpleNamespace(out=out, code=done.returncode, stdout=done.stdout, stderr=done.stderr, cases=cases)

    return run


@pytest.fixture(scope="session")
def slow_path(run):
    """On the kernel: a client that holds, and one that leaks a single packet."""
    clients = "--client", "reference", "--client", "planted:one-packet"
    ran = run("slow-path", *clients, "--via", "direct", "--pcap", "-v", "--json")
    assert [case["result"] for case in ran.cases] == ["pass", "fail"], ran.stderr
    return ran


@pytest.fixture
def verdict():
    def verdict(result, **keys):
        checks = dict.fromkeys(CHECKS, Check(result=result, detail=f"the {result} detail"))
        words = {"case": result, "via": "direct", "client": "c", "title": "T", "must": "M", "happened": "H"}
        return Verdict(**{**words, "result": result, "seed": 1, "repro": "vpnlab run", "checks": checks, **keys})

    return verdict


@pytest.fixture
def results():
    return lambda *verdicts: Results.of(list(verdicts), command="vpnlab run", seconds=1)


class _Tree(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag in ("meta", "br"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


@pytest.fixture
def parse_html():
    def parse_html(text):
        tree = _Tree()
        tree.feed(text)
        return tree.builder.close()

    return parse_html


@pytest.fixture
def browse(tmp_path, parse_html):
    """The document that Chromium made of a file."""
    need("chromium", "chromium")

    def browse(path):
        command = [*CHROMIUM, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", path.as_uri()]
        return parse_html(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode())

    return browse

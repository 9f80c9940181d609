import re
import runpy
import textwrap
import tomllib
from pathlib import Path

import pytest

from vpnlab.base.tables import Place
from vpnlab.clients.file import Bounds, Client, client_from_table
from vpnlab.clients.library import find_client
from vpnlab.jobs.selection import Selection
from vpnlab.judge.judge import judge
from vpnlab.recording.reader import parse_recording
from vpnlab.worlds.model.run import record

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted((ROOT / "test/results").glob("*.md"))]


def toml_blocks(page):
    return [textwrap.dedent(block) for block in re.findall(r"```toml\n(.*?)```", (ROOT / page).read_text(), re.S)]


def test_the_list_of_faults_and_cases_is_up_to_date():
    assert (ROOT / "docs/cases.md").read_text() == runpy.run_path(ROOT / "tools/cases_md.py")["page"](), "run make docs"


def test_the_example_case_passes(tmp_path):
    path = tmp_path / "my-case.toml"
    path.write_text(toml_blocks("docs/cases.md")[0])
    (job,) = Selection(cases=[str(path)], via="direct", model=True, seed=1).jobs()
    assert judge(parse_recording(record(job), "model")).result == "pass"


def test_the_example_client_files_read():
    blocks = toml_blocks("docs/clients.md")
    assert all(map(tomllib.loads, blocks))
    client = client_from_table(tomllib.loads("\n".join(blocks[:2])), Place("docs"))
    assert client.known_failure("peer-silent", "rotate") and not client.known_failure("peer-silent", "direct")
    assert all(find_client(str(path)).client.name for path in (ROOT / "docs/clients").glob("*.toml"))


def test_every_key_of_a_client_file_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs/clients.md").read_text()))
    assert {*Client.__struct_encode_fields__, *Bounds.__struct_encode_fields__} <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"(?<!\\)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

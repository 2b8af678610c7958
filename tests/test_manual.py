"""The manual's links lead somewhere, and its tutorial works as typed."""

import re
import shlex

import pytest

from tests.support import ROOT, read_csv, succeed

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
CODE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def prose(page):
    return CODE.sub("", page.read_text())


def links(page):
    targets = re.findall(r'(?:\]\(|src=")([^)"]+)', prose(page))
    for path, _, anchor in (each.partition("#") for each in targets if "://" not in each):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in (README, *PAGES)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES) <= {target for target, _ in links(README)}


@pytest.mark.slow
def test_the_tutorial_ends_in_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The last --seeds wins.
    shrunk = {"run": ["--set", "image_size=8", "--set", "batch_size=8", "--seeds", "0,1"]}
    for _, block in CODE.findall((ROOT / "docs" / "tutorial.md").read_text()):
        for line in block.replace("steps=200", "steps=4").splitlines():
            program, command, *words = shlex.split(line)
            assert program == "dccbench"
            succeed(command, *words, *shrunk.get(command, []))

    tables = tmp_path / "first" / "tables"
    trials = read_csv(tables / "search.csv")
    assert (len(trials), sum(row["chosen"].lower() == "true" for row in trials)) == (6, 2)
    assert [row["seeds"] for row in read_csv(tables / "comparisons.csv")] == ["2", "2"]
    assert "DCCNet against GFNet" in (tmp_path / "first" / "report.html").read_text()

"""The manual's links lead somewhere, and its tutorial works as typed."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import dccbench
from tests.support import ROOT, needs_program, read_csv, results, succeed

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


@pytest.mark.slow
@needs_program("pdflatex")
def test_the_mixer_papers_commands_end_in_tables_that_compile_and_a_plot(
    tmp_path, monkeypatch, digit_folders
):
    monkeypatch.chdir(shutil.copytree(ROOT / "docs" / "example", tmp_path / "work"))
    page = (ROOT / "docs" / "mixer-paper.md").read_text()
    budget = "--set steps=2 --set warmup_steps=1 --set image_size=8 --set batch_size=8"
    shrunk = {"run": f"{budget} --search lr=1e-3,2e-3 --seeds 0".split()}
    names = {"PATH": "digits", "OTHER": digit_folders, "24": "12", "48": "16"}
    for language, block in CODE.findall(page):
        if language == "toml":
            assert block == Path("main.toml").read_text()
            continue
        for _, command, *words in map(shlex.split, block.splitlines()):
            succeed(command, *(names.get(word, word) for word in words), *shrunk.get(command, []))

    main, ablation = Path("paper/main/tables"), Path("paper/ablation/tables")
    models = ["dccnet_pyramid_nano", "gfnet_pyramid_nano", "pool_pyramid"]
    assert sorted(row["model"] for row in read_csv(main / "ranking.csv")) == sorted(2 * models)
    assert sorted(row["model"] for row in read_csv(ablation / "summary.csv")) == [*models, "pool_pyramid"]
    assert {"12", "16"} <= {row["eval_size"] for row in read_csv(main / "test_sets.csv")}
    (plot,) = Path("paper/figures").glob("*digits-resolution-*.pdf")
    tables = "".join(
        rf"\input{{{path}}}" for path in (main / "ranking", main / "across", ablation / "ranking")
    )
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        rf"{tables}\includegraphics{{{plot}}}\end{{document}}"
    )
    compiled = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stdout


def test_the_lock_file_has_the_published_runs_libraries_and_the_citation_this_version():
    locked = dict(re.findall(r"^([\w-]+)==(.+)", (ROOT / "requirements-lock.txt").read_text(), re.MULTILINE))
    used = {
        (name, version)
        for result in results(ROOT / "results")
        for launch in result["launches"]
        for name, version in launch["libraries"].items()
        if name != "python"
    }

    assert used
    assert used <= locked.items()
    assert f"version: {dccbench.__version__}\n" in (ROOT / "CITATION.cff").read_text()

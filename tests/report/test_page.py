"""The report, opened from its file in a real browser."""

import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

from dccbench.records.curve import CurvePoint, write_curve
from dccbench.records.formats import Failure
from tests.made_up_runs import launch, score, spec, store
from tests.support import ROOT, needs_program, read_csv, refused, results, succeed

HOSTILE = '"><img src=x onerror=alert(1)><script>alert(2)</script> $\\frac{$ {{7*7}}'
DESKTOP, PHONE = 1280, 360


def in_browser(test):
    return pytest.mark.slow(needs_program("chromium")(test))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield chromium
        chromium.close()


def opened(browser, file, width=DESKTOP):
    """Any request, dialog or console message is a fault."""
    page, faults = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: request.url != file.as_uri() and faults.append(request.url))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: faults.append(message.text))
    page.goto(file.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert faults == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    succeed("run", "demo", "--out", out, "--set", "steps=3")
    succeed("report", out)
    return out


@in_browser
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_demo_alone_gives_a_useful_page(browser, demo, width):
    page = opened(browser, demo / "report.html", width)

    assert page.locator("h2").first.inner_text() == "Findings"
    findings = page.locator("#findings").inner_text()
    assert "DCCNet against GFNet: too few seeds" in findings
    assert "Does the gate help? Not measured." in findings
    assert page.locator("#plots img").count() == 10
    for result in results(demo):
        assert f"top-1 {result['top1']:.2f}" in page.locator("#runs").inner_text()
    assert page.locator("#runs code", has_text="dccbench run demo").count() == 3


@in_browser
def test_measured_quoted_and_missing_cells_look_different(browser, demo):
    cells = opened(browser, demo / "report.html").locator("#table1-table tr").last.locator("td")
    look = "cell => getComputedStyle(cell).background"
    looks = {cell.inner_text(): cell.evaluate(look) for cell in cells.all()}

    assert len({looks["7.71"], looks["75.5"], looks["–"]}) == 3
    assert looks["75.5"] == looks["7.7"]


@in_browser
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_published_page_shows_the_published_comparisons(browser, width):
    page = opened(browser, ROOT / "results" / "report.html", width)

    rows = read_csv(ROOT / "results" / "tables" / "comparisons.csv")
    assert page.locator("#findings .card li").count() == len(rows) > 0
    assert "Not answered" not in page.locator("#findings").inner_text()
    assert page.locator("#scaling img").count() > 0
    for link in page.locator("nav a").all():
        assert page.locator(link.get_attribute("href")).count() == 1


@in_browser
def test_users_text_stays_text_and_failed_and_unlike_runs_show(browser, tmp_path):
    def run(seed):
        plain = spec("cifar100", "deit_ti", seed)
        model = plain.model.model_copy(update={"name": "_" + HOSTILE, "label": HOSTILE})
        data = plain.data.model_copy(update={"name": HOSTILE})
        return plain.model_copy(update={"suite": HOSTILE, "model": model, "data": data})

    resumed = [launch(), launch(5, torch=HOSTILE)]
    score(store(tmp_path / "a", run(0), 50, launches=resumed), 45, data=HOSTILE)
    Failure(cause=HOSTILE).write(failed := store(tmp_path / "a", run(1), "failed"))
    write_curve(failed, [CurvePoint(step=7, epoch=0.1, loss=4, lr=1)])
    store(tmp_path / "b", run(0).model_copy(update={"model": spec("cifar100", "dccnet_ti").model}), 60)
    file, figures = tmp_path / "new" / "page.html", tmp_path / "figures"

    succeed("report", tmp_path / "a", tmp_path / "b", "--out", file, "--figures", figures)

    page = opened(browser, file, PHONE)
    assert page.locator("script, img[src=x]").count() == 0
    assert page.locator("#runs dd").get_by_text(HOSTILE, exact=True).count() == 3
    findings = page.locator("#findings").inner_text()
    for said in (f"{HOSTILE} seed 1 failed", "50.0 †§", "−10.00 points †§", f"torch 2.9.0 and {HOSTILE}"):
        assert said in findings
    assert f"{HOSTILE}\t{HOSTILE}\t45.00 †" in page.locator("#test_sets-table").inner_text()
    assert "seed 1 (failed)" in page.locator("#plots figcaption").last.inner_text()
    assert "failed, logged to step 7 of" in page.locator("#runs").inner_text()
    assert len(list(figures.glob("*.pdf"))) == len(list(figures.glob("*.png"))) == page.locator("img").count()


def test_an_empty_folder_gives_a_page_that_says_so_with_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "dccbench", "report", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"torch", "timm", "pandas", "jinja2"} == {"jinja2"}
    assert "There are no runs" in (tmp_path / "report.html").read_text()


def test_mistakes_are_named_and_overwrite_nothing(tmp_path):
    (record := tmp_path / "result.json").write_text("kept")

    assert ".html" in refused("report", tmp_path, "--out", record)
    assert "no such folder" in refused("report", tmp_path / "absent")
    assert record.read_text() == "kept"

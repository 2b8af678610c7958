"""The report, opened from its file in a real browser."""

import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

from dccbench.records.curve import CurvePoint, write_curve
from dccbench.records.formats import Failure
from dccbench.spec.paper import PRINTED
from tests.made_up_runs import launch, score, spec, store, store_study, transfer
from tests.made_up_sweeps import made_up_sweep
from tests.support import ROOT, needs_program, read_csv, refused, results, succeed

HOSTILE = '"><img src=x onerror=alert(1)><script>alert(2)</script> $\\frac{$ {{7*7}}'
DESKTOP, PHONE, HEIGHT = 1280, 360, 800


def in_browser(test):
    return pytest.mark.slow(needs_program("chromium")(test))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield chromium
        chromium.close()


def opened(browser, file, width=DESKTOP, *, unfolded=True):
    """Any request, dialog or console message is a fault."""
    page, faults = browser.new_page(viewport={"width": width, "height": HEIGHT}, offline=True), []
    page.on("request", lambda request: request.url != file.as_uri() and faults.append(request.url))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: faults.append(message.text))
    page.goto(file.as_uri())
    if unfolded:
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
    assert page.locator("#findings .plots img").count() > 5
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


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """The project's own kind of report: a tuned study, a fine-tuned baseline and a sweep."""
    out = tmp_path_factory.mktemp("full")

    def top1(run):
        luck = run.seed**2 * len(run.model.name) % 7 / 10
        return 40 + 3 * run.model.arguments.get("residuals", 1.5) + luck - 100 * abs(run.budget.lr - 2e-3)

    store_study(out, "ablation-tuned", top1)
    for seed in range(3):
        store(out, transfer("deit_ti", seed), 79 + seed / 10)
    made_up_sweep().write(out)
    (out / PRINTED).parent.mkdir()
    (out / PRINTED).touch()
    succeed("report", out)
    return out / "report.html"


@in_browser
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_first_screen_says_what_was_found(browser, full, width):
    page = opened(browser, full, width, unfolded=False)

    opening, figure = (page.locator(each).first.bounding_box() for each in ("#opening", "header img"))
    assert opening["y"] + opening["height"] <= HEIGHT
    assert width == PHONE or (figure["x"] > opening["width"] and figure["y"] + figure["height"] <= HEIGHT)
    said = page.locator("header").inner_text()
    for words in (
        "learning rate tuned",
        "Does the gate help?",
        "top row",
        "reaches 79.1%",
        "O(N log N)? Yes",
    ):
        assert words in said
    assert not re.search(r"\w_\w|\blr\b|[0-9a-f]{6}", said)
    for link in page.locator("a").all():
        assert page.locator(link.get_attribute("href")).count() == 1


@in_browser
def test_a_question_has_its_answer_then_its_picture_then_its_folded_detail(browser, full):
    page = opened(browser, full, unfolded=False)

    for part in (page.locator(".card").first, page.locator("#scaling")):
        tops = [part.locator(each).first.bounding_box()["y"] for each in (".answer", "img", "summary")]
        assert tops == sorted(tops)
        assert not part.locator("li").first.is_visible()


@in_browser
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_published_page_shows_the_published_comparisons(browser, width):
    page = opened(browser, ROOT / "results" / "report.html", width)

    rows = read_csv(ROOT / "results" / "tables" / "comparisons.csv")
    assert page.locator("#findings .card li").count() == len(rows) > 0
    for words in ("top row of tokens", "with two residuals", "by the 95% intervals of its differences"):
        assert words in page.locator("header").inner_text()
    assert (ROOT / "results" / "report.html").stat().st_size < 3e6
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

    resumed = [launch().model_copy(update={"runs_at_once": 3}), launch(5, micro_batch=4, torch=HOSTILE)]
    score(store(tmp_path / "a", run(0), 50, launches=resumed, batch_norm=True), 45, data=HOSTILE)
    Failure(cause=HOSTILE).write(failed := store(tmp_path / "a", run(1), "failed"))
    write_curve(failed, [CurvePoint(step=step, epoch=step / 70, loss=4, lr=1) for step in (3, 7)])
    store(tmp_path / "b", run(0).model_copy(update={"model": spec("cifar100", "dccnet_ti").model}), 60)
    file, figures = tmp_path / "new" / "page.html", tmp_path / "figures"

    succeed("report", tmp_path / "a", tmp_path / "b", "--out", file, "--figures", figures)

    page = opened(browser, file, PHONE)
    assert page.locator("script, img[src=x]").count() == 0
    assert f"torch {HOSTILE}" in page.locator("#runs").inner_text()
    assert re.findall(r"as one of (\d+) runs at once", page.locator("#runs").inner_text()) == ["3"]
    findings = page.locator("#findings").inner_text()
    for said in (f"{HOSTILE} seed 1 failed", "50.0% †§", "−10.00 points †§", "micro-batch 4 and 512"):
        assert said in findings
    assert f"{HOSTILE}\t{HOSTILE}\t45.00 †" in page.locator("#test_sets-table").inner_text()
    assert "seed 1 (failed)" in " ".join(page.locator(".plots figcaption").all_inner_texts())
    assert "failed, logged to step 7 of" in page.locator("#runs").inner_text()
    drawn = [image.get_attribute("src") for image in page.locator("img").all()]
    assert (
        len(list(figures.glob("*.pdf"))) == len(list(figures.glob("*.png"))) == len(drawn) == len(set(drawn))
    )


@pytest.mark.parametrize(("name", "needed"), [("report", {"jinja2"}), ("tables", set())])
def test_records_are_read_with_no_torch(tmp_path, name, needed):
    for seed in (0, 1):
        store(tmp_path, spec("cifar100", "deit_ti", seed), 60 + seed)
    command = [sys.executable, "-X", "importtime", "-m", "dccbench", name, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"torch", "timm", "jinja2"} == needed


def test_an_empty_folder_gives_a_page_that_says_so(tmp_path):
    printed = succeed("report", tmp_path, "--figures", tmp_path / "figures").out

    assert f"({len(list(tmp_path.glob('figures/[!.]*')))} files)" in printed
    assert "There are no runs" in (tmp_path / "report.html").read_text()


def test_mistakes_are_named_and_overwrite_nothing(tmp_path):
    (record := tmp_path / "result.json").write_text("kept")

    assert ".html" in refused("report", tmp_path, "--out", record)
    assert "no such folder" in refused("report", tmp_path / "absent")
    assert record.read_text() == "kept"

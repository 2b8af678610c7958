"""Everything published in results/ and the README must follow from the committed records."""

import re

import pytest

from dccbench import load_results
from dccbench.records.correct import Correct
from dccbench.records.folder import read_metrics, read_runs
from dccbench.records.published import published_runs, published_studies
from dccbench.records.scaling import Scaling
from dccbench.report.figures.style import render
from dccbench.spec.options import Options
from dccbench.spec.suite import load_suite
from dccbench.study.plan import plan
from tests.made_up_runs import store
from tests.support import ROOT, SHARED, needs_shared, read_csv, succeed

RESULTS = ROOT / "results"
STALE = "out of date: run `make results`"

pytestmark = pytest.mark.usefixtures("beside_the_published")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def results_under(budget):
    return [run.result for run in read_runs(RESULTS) if run.result and run.spec.budget == budget]


def published_rows(table, suite):
    return [row for row in read_csv(RESULTS / "tables" / f"{table}.csv") if row["suite"] == suite]


def assert_whole_and_on_the_same_batches(found, suite):
    assert {(each.model, each.seed) for each in found} == {(m, s) for m in suite.models for s in suite.seeds}
    assert len({(each.seed, each.batch_fingerprint, each.pixel_checksum) for each in found}) == len(
        suite.seeds
    )


def test_the_tables_rebuild_byte_for_byte(tmp_path):
    succeed("tables", RESULTS, "--out", tmp_path)
    assert contents(tmp_path / "tables") == contents(RESULTS / "tables"), STALE


def test_the_sweeps_own_csv_is_the_rebuilt_one():
    assert (RESULTS / "scaling.csv").read_bytes() == (RESULTS / "tables" / "scaling.csv").read_bytes(), STALE


@pytest.fixture
def overhang_inches(monkeypatch):
    """How far each plot's legend, title or labels reach past its edge."""
    found = []

    def measuring(figure, kind):
        """Other tests draw the PDFs."""
        if kind != "png":
            return b"drawn"
        picture = render(figure, kind)
        drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
        found.append(max(-drawn.x0, -drawn.y0, drawn.x1 - width, drawn.y1 - height))
        return picture

    monkeypatch.setattr("dccbench.report.figures.gallery.render", measuring)
    return found


@pytest.mark.slow
def test_the_page_and_its_figures_rebuild_with_nothing_cut_off(tmp_path, overhang_inches):
    def words(page):
        # Pixels depend on matplotlib's version.
        return re.sub(r"base64,[^\"]+", "", page.read_text()).splitlines()

    succeed("report", RESULTS, "--out", tmp_path / "report.html", "--figures", tmp_path / "figures")

    assert words(tmp_path / "report.html") == words(RESULTS / "report.html"), STALE
    assert shown_figures() <= contents(tmp_path / "figures").keys()
    assert max(overhang_inches) < 0.01


def shown_figures():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return {
        name for page in pages for name in re.findall(r"results/figures/([\w.-]+\.png)", page.read_text())
    }


def test_the_figures_that_git_keeps_are_those_that_the_docs_show():
    kept = set(re.findall(r"^!/(\S+)", (RESULTS / "figures" / ".gitignore").read_text(), re.M))

    assert kept - {".gitignore"} == shown_figures()
    assert kept <= contents(RESULTS / "figures").keys(), STALE


def test_each_record_agrees_with_itself():
    runs = read_runs(RESULTS)
    assert runs
    for run in (run for run in runs if run.result):
        last = read_metrics(run.folder)[-1]
        assert run.folder.name == run.spec.name
        assert (last.step, last.top1) == (run.spec.steps, run.result.top1)
        assert 100 * Correct.read(run.folder).flags().mean() == pytest.approx(run.result.top1)
        assert all(launch.code.uncommitted_changes is False for launch in run.result.launches)


def test_the_nano_ablation_is_whole_and_its_models_saw_the_same_batches():
    suite = load_suite("ablation-nano")
    found = results_under(suite.budget)

    assert_whole_and_on_the_same_batches(found, suite)


def test_deits_transfer_has_every_seed_of_its_suite():
    suite = load_suite("cifar100-transfer")
    found = results_under(suite.budget)

    assert {each.seed for each in found if each.model == "deit_ti"} == set(suite.seeds)


def test_each_published_study_has_its_bundled_suites_rule():
    """Otherwise a user who runs that suite is told that the two are not comparable."""
    studies = published_studies()

    assert studies
    for study in studies:
        suite, rule = load_suite(study.suite), study.rule
        assert (rule.budget, rule.grid, rule.search) == (suite.budget, suite.grid, suite.search)
        assert rule.match == suite.match


def test_every_published_search_that_has_ended_chose_inside_its_values():
    choices = {
        (study.suite, arm.model.name): arm.choose(published_runs(arm).get)
        for study in published_studies()
        for arm in study.arms
    }

    assert choices
    ended = {arm: choice for arm, choice in choices.items() if not choice.is_waiting}
    assert [arm for arm, choice in ended.items() if choice.edges or not choice.setting] == []


@pytest.fixture(scope="module")
def published():
    return load_results(RESULTS)


def test_every_scored_arm_has_every_seed_outside_the_incomplete_study(published):
    scored = published.summary.query("seeds > 0 and suite != 'cifar100-short'")

    assert {"ablation-tuned", "mixers-nano"} < set(scored.suite)
    assert list(scored.seeds) == [len(load_suite(suite).seeds) for suite in scored.suite]


def test_the_scored_arms_of_a_published_study_all_have_its_first_seeds_and_no_others():
    """So no seed is picked for its score, and no model has had more tries."""
    finished = {run.spec.name for run in read_runs(RESULTS) if run.result}
    for study in published_studies():
        settings = [setting for arm in study.arms for setting in arm.settings]
        scored = {tuple(seed for seed, run in each.runs.items() if run in finished) for each in settings}

        (seeds,) = scored - {()}
        assert seeds == tuple(load_suite(study.suite).seeds[: len(seeds)]), study.suite


def test_no_published_mean_or_difference_mixes_unlike_runs_or_batches(published):
    results = [run.result for run in read_runs(RESULTS) if run.result and run.spec.budget.image_size == 32]
    pixels = {(each.batch_fingerprint, each.pixel_checksum) for each in results}

    assert {*published.summary.unlike, *published.comparisons.unlike} == {""}
    assert len(pixels) == len(dict(pixels))


def test_a_study_that_is_not_whole_says_so_and_judges_no_arm_that_has_not_run(published):
    page = (RESULTS / "report.html").read_text()
    for study in published_studies():
        suite, arms = load_suite(study.suite), published.summary[published.summary.suite == study.suite]
        waiting, is_whole = arms.model[arms.seeds == 0], all(arms.seeds == len(suite.seeds))
        (said,) = re.findall(rf"\({study.suite}\)</span></h3>\n<p>(.*)", page)
        assert set(arms.model) == set(suite.models), "what is yet to be launched counts in the adjustment"
        assert ("incomplete" in said or "is planned" in said) != is_whole, study.suite

        compared = published.comparisons[published.comparisons.suite == study.suite]
        touched = compared[compared.model.isin(waiting) | compared.against.isin(waiting)]
        assert set(touched.model) | set(touched.against) >= set(waiting)
        assert set(touched.adjusted_verdict) <= {"not measured"}


def test_the_opening_names_the_gates_reading_and_gives_the_spatial_ones_result_at_each_size(published):
    page = (RESULTS / "report.html").read_text().replace("−", "-")
    said = re.findall(r"<li>.*Does the gate help.*</li>", page)
    spatial = published.comparisons.query("comparison == 'Spatial gate against none'").sort_values("params")

    assert "one reading of the paper" in said[0]
    assert [re.search(r"Spatial gate against none: [^(]*\((\S+) points", each)[1] for each in said] == [
        f"{difference:+z.1f}" for difference in spatial.difference
    ]


@needs_shared
@pytest.mark.slow
def test_the_manuals_mixer_is_planned_into_the_published_field_and_ranked_there(tmp_path):
    """A change to a name's hash or to `match` would cut users off from the published runs."""
    own, data = ROOT / "docs" / "example" / "pool_nano.toml", SHARED / "data" / "cifar100"
    suite = load_suite("mixers-nano", models=[str(own)], data=str(data))
    stages = plan(suite, tmp_path, Options(device="cpu"), ranks=1, command=()).stages
    stages.store()
    for task in stages.trials:
        store(tmp_path, task.spec, 1 - abs(task.spec.budget.lr - 4e-3), precision="fp32")
    for task in stages.finals():
        store(tmp_path, task.spec, 1 + task.spec.seed, precision="fp32")

    succeed("tables", tmp_path)

    *field, last = read_csv(tmp_path / "tables" / "ranking.csv")
    assert (last["model"], last["published"]) == ("pool_nano", "false")
    assert field
    assert field == [
        row | {"published": "true"} for row in published_rows("ranking", "mixers-nano") if row["top1"]
    ]


def test_the_manuals_tables_are_the_published_studies():
    pages = "".join((ROOT / name).read_text() for name in ("README.md", "docs/results.md")).replace("−", "-")
    suites = ("gate-nano", "ablation-tuned")
    scores = {row["model"]: row for suite in suites for row in published_rows("ranking", suite)}
    compared = {row["comparison"]: row for suite in suites for row in published_rows("comparisons", suite)}

    shown_scores = re.findall(r"\| `(\w+)` \|.*\| (\S+) \| ([\d.]+ ± [\d.]+) \|", pages)
    shown_differences = re.findall(
        r"^\| ([^|]+) \| ([-+][\d.]+) \| (\S+) to (\S+) \| ([a-z ]+) \|", pages, re.M
    )

    assert shown_scores
    assert shown_differences
    for model, rate, cell in shown_scores:
        assert float(rate) == float(scores[model]["lr"])
        assert cell == f"{float(scores[model]['top1']):.2f} ± {float(scores[model]['top1_std']):.2f}"
    for name, *cells in shown_differences:
        row = compared[name]
        assert cells == [
            *(f"{float(row[key]):+z.2f}" for key in ("difference", "low", "high")),
            row["adjusted_verdict"],
        ]


def test_the_sweep_has_every_point_of_its_mixers():
    sweep, field = (
        Scaling.read(RESULTS),
        ("linear_attention", "pooling", "depthwise", "token_mlp", "fnet", "afno"),
    )

    assert {f"{name}_ti" for name in field} < set(sweep.mixers())
    assert sweep.missing() == []


def test_the_readmes_speed_ups_are_the_published_sweeps():
    sweep = {(row["mixer"], int(row["tokens"])): row for row in read_csv(RESULTS / "scaling.csv")}
    readme = " ".join((ROOT / "README.md").read_text().split())
    shown = re.findall(r"([\d.]+) times (?:as fast as fused attention's )?at ([\d,]+\d)", readme)

    assert len(shown) == 2
    for times, tokens in shown:
        dcc, attention = (sweep[mixer, int(tokens.replace(",", ""))] for mixer in ("dcc", "attention"))
        assert times == f"{float(attention['latency_ms']) / float(dcc['latency_ms']):.3g}"


def test_the_readmes_full_size_scores_are_table_2s():
    transfer, *short = (row for row in read_csv(RESULTS / "tables" / "table2.csv") if row["top1"])
    readme = " ".join((ROOT / "README.md").read_text().split())
    said = re.search(r"At the paper's size, one seed .*? no verdict", readme)[0]

    assert f"DeiT-Ti reaches {float(transfer['top1']):.2f}% over {transfer['seeds']} seeds" in readme
    assert re.findall(r"(\w+-Ti)[^%]*? ([\d.]+)%", said) == [
        (row["method"].partition(",")[0], f"{float(row['top1']):.2f}") for row in short
    ]
    assert {row["seeds"] for row in short} == {"1"}

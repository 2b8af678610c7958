"""Tables and plots of studies that have a record: searches, grids, baselines and matched costs."""

import math
import shutil

import pytest
from scipy import stats

import dccbench
from dccbench.report.evidence import Evidence
from dccbench.report.figures.axes import axis_plots
from dccbench.report.figures.gallery import study_plots
from dccbench.report.results import Results
from dccbench.spec.suite import load_suite
from tests.made_up_runs import spec, standard_data, store, store_study
from tests.support import ROOT, read_csv, refused, succeed

BEST_RATE = {"dccnet_nano": 2e-3, "gfnet_nano": 8e-3, "deit_nano": 4e-3}
LEVEL = {"dccnet_nano": 40, "gfnet_nano": 45, "deit_nano": 30}
SEARCH = {"search": ["lr=1e-3,2e-3,4e-3"], "models": list(LEVEL), "seeds": "0,1,2"}


def top1(run):
    """Each model has a best rate. Validation scores are 11 points above any other."""
    name = run.model.name
    missed = abs(math.log2(run.budget.lr / BEST_RATE.get(name, 2e-3)))
    luck = run.seed + run.seed**2 * len(name) % 3 / 10
    return LEVEL.get(name, 50) - missed + 5 * run.budget.mixup + luck + 11 * run.is_trial


def tables(out, *more):
    succeed("tables", out, *more)
    return {path.stem: read_csv(path) for path in (out / "tables").glob("*.csv")}


def cells(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


def written(out, name):
    return (out / "tables" / name).read_text()


def suite_file(folder, text, name="mine"):
    (path := folder / f"{name}.toml").write_text(f'extends = "ablation-nano"\n{text}')
    return path


def legend(plot):
    return [text.get_text() for text in plot.figure.legends[0].get_texts()]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    def diverging(run):
        return "diverged" if (run.model.name, run.budget.lr) == ("dccnet_nano", 4e-3) else top1(run)

    out = tmp_path_factory.mktemp("tuned")
    store_study(out, "ablation-tuned", diverging, **SEARCH)
    return out, tables(out)


def test_models_at_their_own_rates_are_compared_and_no_trial_is_counted(tuned):
    out, found = tuned

    assert cells(found["summary"], "model", "lr", "seeds", "failed", "at_edge") == [
        ("dccnet_nano", "0.002", "3", "0", ""),
        ("gfnet_nano", "0.004", "3", "0", "lr"),
        ("deit_nano", "0.004", "3", "0", "lr"),
    ]
    gfnet, deit = found["comparisons"]
    assert (gfnet["comparison"], gfnet["adjusted_verdict"]) == ("DCCNet against GFNet", "worse")
    assert (gfnet["values"], gfnet["against_values"], gfnet["budget"]) == ("lr = 0.002", "lr = 0.004", "")
    assert float(deit["difference"]) == pytest.approx(10, abs=0.2)
    assert not any(row["top1"] for row in found["ablation"])
    runs = Results([out]).runs
    assert list(runs.trial) == [False] * 9 + [True] * 9
    assert runs.top1.count() == 9


def test_the_search_lists_every_trial(tuned):
    out, found = tuned

    assert cells(found["search"][:6], "model", "lr", "validation_top1", "chosen", "state") == [
        ("dccnet_nano", "0.001", "50.0", "false", "finished"),
        ("dccnet_nano", "0.002", "51.0", "true", "finished"),
        ("dccnet_nano", "0.004", "", "false", "diverged"),
        ("gfnet_nano", "0.001", "53.0", "false", "finished"),
        ("gfnet_nano", "0.002", "54.0", "false", "finished"),
        ("gfnet_nano", "0.004", "55.0", "true", "finished"),
    ]
    search = dccbench.load_results(out).search
    assert search[search.chosen].lr.tolist() == [2e-3, 4e-3, 4e-3]
    (plot,) = axis_plots(*Evidence([out]).studies)
    line, choice, *_ = plot.figure.axes[0].lines
    assert list(line.get_ydata()) == pytest.approx([50, 51, math.nan], nan_ok=True)
    assert list(choice.get_xydata()[0]) == [2e-3, 51]


def test_the_search_table_owes_nothing_to_the_test_split(tmp_path):
    for name in "ab":
        data = standard_data("cifar100").model_copy(update={"name": name, "fingerprint": name * 64})
        for epochs in (1, 2, 3):
            score = lambda run: top1(run) if run.is_trial else ord(run.data.name) % 50  # noqa: E731
            store_study(
                tmp_path / name, "ablation-tuned", score, data, settings=[f"epochs={epochs}"], **SEARCH
            )
        tables(tmp_path / name)

    for name in ("search.csv", "search.md"):
        assert written(tmp_path / "a", name) == written(tmp_path / "b", name)
    assert "epochs = 2, lr = 0.004" in written(tmp_path / "a", "search.csv")


def test_a_choice_at_the_edge_is_marked_wherever_its_score_is(tuned):
    out, _ = tuned

    for name, marks in {"summary": 2, "search": 2, "ranking": 2, "comparisons": 2}.items():
        text = written(out, f"{name}.md")
        assert text.count("‡") == marks + 1
        assert "choice of lr is at its edge for gfnet_nano; deit_nano" in text
    ranking, effects, search = study_plots(*Evidence([out]).studies)
    assert ranking.figure.axes[0].get_yticklabels()[0].get_text() == "gfnet_nano ‡"
    assert effects.figure.axes[0].get_yticklabels()[0].get_text().split() == [
        "DCCNet",
        "against",
        "GFNet",
        "‡",
    ]
    assert legend(search) == ["dccnet_nano", "gfnet_nano ‡", "deit_nano ‡"]


def test_the_ranking_has_intervals_over_seeds(tuned):
    first, *_ = rows = tuned[1]["ranking"]

    assert cells(rows, "rank", "model") == [("1", "gfnet_nano"), ("2", "dccnet_nano"), ("3", "deit_nano")]
    expected = stats.ttest_1samp([44, 45.1, 46.1], 0).confidence_interval()
    assert (float(first["low"]), float(first["high"])) == pytest.approx(expected, abs=1e-6)


def test_a_model_whose_search_has_not_ended_is_listed_without_a_rate(tmp_path):
    def waiting(run):
        return {"gfnet_nano": "failed" if run.budget.lr > 3e-3 else top1(run), "deit_nano": None}.get(
            run.model.name, top1(run)
        )

    store_study(tmp_path, "ablation-tuned", waiting, **SEARCH)

    found = tables(tmp_path)
    assert cells(found["summary"], "seeds", "missing", "lr") == [("3", "0", "0.002"), *[("0", "3", "")] * 2]
    assert cells(found["search"][5:7], "state", "chosen") == [("failed", "false"), ("pending", "false")]
    assert {row["adjusted_verdict"] for row in found["comparisons"]} == {"not measured"}


def test_a_wider_search_replaces_the_narrow_one_and_its_earlier_choices(tmp_path):
    store_study(tmp_path, "ablation-tuned", top1, **SEARCH)
    wider = SEARCH | {"search": ["lr=1e-3,2e-3,4e-3,8e-3,1.6e-2"], "seeds": "0,1"}
    store_study(tmp_path, "ablation-tuned", top1, **wider)

    found = tables(tmp_path)

    assert cells(found["summary"], "lr", "seeds", "at_edge") == [
        ("0.002", "3", ""),
        ("0.008", "2", ""),
        ("0.004", "3", ""),
    ]
    assert (len(found["search"]), len(found["comparisons"])) == (15, 2)
    assert "Left out: 3 runs of GFNet-nano, at" in written(tmp_path, "summary.md")


def test_studies_share_runs_and_a_launch_returns_its_own(tmp_path):
    store_study(tmp_path, "ablation-tuned", top1, **SEARCH)
    flags = SEARCH | {"models": ["dccnet_nano", "fnet_nano"]}
    record = store_study(tmp_path, "mixers-nano", top1, **flags)

    found = tables(tmp_path)

    assert cells(found["summary"][3:], "suite", "model", "seeds", "match_gap") == [
        ("mixers-nano", "dccnet_nano", "3", "11.0"),
        ("mixers-nano", "fnet_nano", "3", "9.0"),
    ]
    assert "| +9.0% |" in written(tmp_path, "summary.md")
    assert cells(found["comparisons"][2:], "model", "against") == [("fnet_nano", "dccnet_nano")]
    names = [name for arm in record.arms for name in arm.run_names]
    launch = Results([tmp_path], names, load_suite("mixers-nano", **flags))
    assert list(launch.summary.suite) == ["mixers-nano"] * 2


def test_a_tuned_run_fills_no_row_of_the_papers_tables_until_the_plain_suite_asks_for_it(tmp_path):
    def best_at_the_common_rate(run):
        return 60 - 100 * abs(run.budget.lr - 1e-3)

    def filled():
        return [row["method"] for row in tables(tmp_path)["table2"] if row["top1"]]

    store_study(tmp_path, "cifar100-tuned", best_at_the_common_rate, models=["deit_ti"])
    assert filled() == []
    store_study(tmp_path, "cifar100", best_at_the_common_rate, models=["deit_ti"])
    assert filled() == ["DeiT-T"]


def test_runs_from_before_a_search_stay_what_they_were(tmp_path):
    for model in LEVEL:
        store(tmp_path, run := spec("ablation-nano", model), top1(run))
    before = tables(tmp_path)

    store_study(tmp_path, "ablation-nano", top1, **SEARCH | {"seeds": "0"})

    after = tables(tmp_path)
    assert after["ablation"] == before["ablation"]
    assert [row for row in after["comparisons"] if row["budget"]] == before["comparisons"]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    out, models = tmp_path_factory.mktemp("grid"), ["dccnet_nano", "gfnet_nano"]

    def costs(run):
        return {"macs": run.model.arguments["embed_dim"] * len(run.model.name) * 10**6}

    store_study(out, "ablation-nano", top1, models=models)
    flags = {"models": models, "grid": ["mixup=0,0.8", "embed_dim=32,48"]}
    store_study(out, "ablation-nano", lambda run: top1(run) + costs(run)["macs"] / 1e9, None, costs, **flags)
    return out, tables(out)


def test_a_grid_compares_models_at_each_point_and_points_within_each_model(grid):
    out, found = grid

    assert cells(found["summary"], "embed_dim", "mixup")[::2] == [
        ("32", "0.0"),
        ("48", "0.0"),
        ("32", "0.8"),
        ("48", "0.8"),
        ("64", "0.0"),
    ]
    assert "| dccnet_nano | mixup = 0.8, embed_dim = 48 |" in written(out, "summary.md")
    differences = {row["comparison"]: float(row["difference"]) for row in found["comparisons"]}
    assert len(differences) == len(found["comparisons"]) == 4 + 2 * 4 + 1
    assert differences["DCCNet against GFNet, at mixup = 0, embed_dim = 32"] == pytest.approx(-2.9, abs=0.01)
    assert differences["gfnet_nano: mixup = 0.8 against 0, at embed_dim = 48"] == 4


def test_a_grids_plots_follow_each_axis_and_join_sizes(grid):
    study = next(study for study in Evidence([grid[0]]).studies if study.record)

    plots = {plot.name: plot for plot in study_plots(study)}

    assert legend(plots["grid-mixup"])[:2] == ["dccnet_nano, embed_dim = 32", "gfnet_nano, embed_dim = 32"]
    low, high = plots["grid-mixup"].figure.axes[0].lines[0].get_xydata()
    assert high - low == pytest.approx([0.8, 4])
    lines = plots["accuracy-macs"].figure.axes[0].lines
    assert [list(x.get_xdata()) for x in lines if x.get_label() == "sizes"] == [[352, 528], [320, 480]] * 2
    assert [list(x.get_xdata()) for x in lines if x.get_label() == "Pareto front"] == [[320, 480]]


def test_a_comparison_that_a_grid_shows_is_not_repeated_by_budget(tmp_path):
    flags = {"models": ["dccnet_nano", "gfnet_nano"], "seeds": "0"}
    store_study(tmp_path, "ablation-nano", top1, **flags)
    store_study(tmp_path, "ablation-nano", top1, grid=["adam_eps=1e-8,1e-9"], **flags)

    found = tables(tmp_path)

    assert [row["question"][:8] for row in found["comparisons"]] == ["How does"] * 2 + ["Does ada"] * 2
    assert len(Evidence([tmp_path]).studies) == 1
    assert {row["adam_eps"] for row in found["summary"]} == {"1e-08", "1e-09"}


def test_budgets_with_no_record_are_told_apart_by_their_values(tmp_path):
    for mixup in (0, 0.4):
        store(tmp_path, spec("cifar100", "deit_ti", settings=[f"mixup={mixup}", "epochs=10"]), 60)
    store(tmp_path, spec("ablation-nano", "deit_nano"), 20)

    assert sorted(row["values"] for row in tables(tmp_path)["summary"]) == ["", "mixup = 0", "mixup = 0.4"]
    headings = [study.heading for study in Evidence([tmp_path]).studies]
    assert "data, 32 px, 10 epochs, bf16, mixup = 0.4" in headings


def test_every_model_faces_each_baseline_once(tmp_path):
    suite = suite_file(tmp_path, 'against = ["dccnet_nano", "deit_nano"]\nmargin = 20')
    store_study(tmp_path, suite, top1, models=list(LEVEL))

    rows = tables(tmp_path)["comparisons"]

    assert sorted(cells(rows, "model", "against")) == [
        ("deit_nano", "dccnet_nano"),
        ("gfnet_nano", "dccnet_nano"),
        ("gfnet_nano", "deit_nano"),
    ]
    assert set(cells(rows, "verdict", "adjusted_verdict")) == {("better", "equal"), ("worse", "equal")}
    flagged = dccbench.load_results(tmp_path, against="gfnet_nano").comparisons
    assert sorted(flagged.model[flagged.against == "gfnet_nano"]) == ["dccnet_nano", "deit_nano"]
    assert len(tables(tmp_path, "--against", "gfnet_nano, deit_nano")["comparisons"]) == 3
    assert "Did you mean 'gfnet_nano'" in refused("tables", tmp_path, "--against", "gfnet_nan")


def test_a_stored_study_keeps_its_meaning_when_bundled_files_are_edited(tuned, tmp_path, monkeypatch):
    out = tmp_path / "out"
    shutil.copytree(tuned[0], out)
    store_study(out, "ablation-nano", top1, models=list(LEVEL))
    before = tables(out)
    for name in ("benchmark", "models", "results/paper"):
        shutil.copytree(ROOT / name, tmp_path / "dccbench" / "_presets" / name)
    monkeypatch.setattr("dccbench.spec.presets.PACKAGE_FOLDER", tmp_path / "dccbench")
    for name, old, new in (
        ("models/gfnet_nano", "depth = 4", "depth = 5"),
        ("benchmark/ablation-nano", "DCCNet against GFNet", "Renamed"),
        ("benchmark/ablation-nano", "flip = 0.5", "flip = 0.4"),
    ):
        path = tmp_path / "dccbench" / "_presets" / f"{name}.toml"
        path.write_text(path.read_text().replace(old, new))

    after = tables(out)

    for name in ("summary", "comparisons", "search", "ranking"):
        assert after[name] == before[name]
    assert cells(after["ablation"], "top1") == cells(before["ablation"], "top1")
    assert "changed since these ran: dccnet_nano, gfnet_nano, deit_nano." in written(out, "ablation.md")


def test_a_matched_row_names_its_width(tmp_path):
    (suite := tmp_path / "mine.toml").write_text(
        'extends = "mixers-nano"\n'
        'models = ["dccnet_nano", {model = "fnet_nano", name = "fnet_wide", arguments = {embed_dim = 72}}]'
    )
    store_study(tmp_path, str(suite), top1)

    found = tables(tmp_path)

    for table in ("summary", "ranking"):
        widths = {row["model"]: row["values"].rpartition("embed_dim = ")[2] for row in found[table]}
        assert widths == {"dccnet_nano": "64", "fnet_wide": "72"}

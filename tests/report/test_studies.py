"""Tables and plots of studies that have a record: searches, grids, baselines and matched costs."""

import cProfile
import math
import pstats
import shutil

import pytest
from scipy import stats

import dccbench
from dccbench.report.results import Results
from tests.made_up_runs import score, spec, standard_data, store, store_study
from tests.report_views import cells, labels, plots, tables, written
from tests.support import ROOT, refused

BEST_RATE = {"dccnet_nano": 2e-3, "gfnet_nano": 8e-3, "deit_nano": 4e-3}
LEVEL = {"dccnet_nano": 40, "gfnet_nano": 45, "deit_nano": 30}
SEARCH = {"search": ["lr=1e-3,2e-3,4e-3"], "models": list(LEVEL), "seeds": "0,1,2"}


def top1(run):
    """Each model has a best rate. Validation scores are 11 points above any other."""
    name = run.model.name
    missed = abs(math.log2(run.budget.lr / BEST_RATE.get(name, 2e-3)))
    luck = run.seed + run.seed**2 * len(name) % 3 / 10
    return LEVEL.get(name, 50) - missed + 5 * run.budget.mixup + luck + 11 * run.is_trial


def suite_file(folder, text, name="mine"):
    (path := folder / f"{name}.toml").write_text(f'extends = "ablation-nano"\n{text}')
    return path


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
    assert sorted(found) == ["comparisons", "ranking", "search", "summary", "table1", "table2", "table3"]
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
    line, choice, *_ = plots(out)["search lr"].figure.axes[0].lines
    assert list(line.get_ydata()) == pytest.approx([50, 51, math.nan], nan_ok=True)
    assert list(choice.get_xydata()[0]) == [2e-3, 51]


def test_the_search_table_owes_nothing_to_the_test_split(tmp_path):
    for name in "ab":
        data = standard_data("cifar100").model_copy(update={"fingerprint": name * 64})
        for epochs in (1, 2, 3):
            scoring = lambda run: top1(run) if run.is_trial else ord(run.data.fingerprint[0]) % 50  # noqa: E731
            store_study(
                tmp_path / name, "ablation-tuned", scoring, data, settings=[f"epochs={epochs}"], **SEARCH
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
        assert "choice of learning rate is at its edge for GFNet-nano; DeiT-nano" in text
    found = plots(out)
    assert labels(found["ranking"])[0] == "GFNet-nano ‡"
    assert labels(found["effects"])[0] == "DCCNet against GFNet ‡"
    assert labels(found["search lr"]) == ["DCCNet-nano", "GFNet-nano ‡", "DeiT-nano ‡"]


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
    launch = Results([tmp_path], names, study=[record.name])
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
    assert "| DCCNet-nano | mixup = 0.8, embed_dim = 48 |" in written(out, "summary.md")
    differences = {row["comparison"]: float(row["difference"]) for row in found["comparisons"]}
    assert len(differences) == len(found["comparisons"]) == 4 + 2 * 4 + 1
    assert differences["DCCNet against GFNet, at mixup = 0, embed_dim = 32"] == pytest.approx(-2.9, abs=0.01)
    assert differences["GFNet-nano: mixup = 0.8 against 0, at embed_dim = 48"] == 4


def test_a_grids_plots_follow_each_axis_and_join_sizes(grid):
    found = plots(grid[0], with_a_rule=True)

    assert labels(found["grid mixup"])[:2] == ["DCCNet-nano, embed_dim = 32", "GFNet-nano, embed_dim = 32"]
    low, high = found["grid mixup"].figure.axes[0].lines[0].get_xydata()
    assert high - low == pytest.approx([0.8, 4])
    lines = found["accuracy-macs"].figure.axes[0].lines
    assert [list(x.get_xdata()) for x in lines if x.get_label() == "sizes"] == [[352, 528], [320, 480]] * 2
    assert [list(x.get_xdata()) for x in lines if x.get_label() == "Pareto front"] == [[320, 480]]


def test_studies_and_models_can_be_chosen(tmp_path):
    plain = store_study(tmp_path, "ablation-nano", top1, models=list(LEVEL), seeds="0")
    narrow = store_study(tmp_path, "ablation-tuned", top1, **SEARCH)
    store_study(tmp_path, "ablation-tuned", top1, **SEARCH | {"search": ["lr=1e-3,2e-3,4e-3,8e-3"]})

    def shown(**keywords):
        return dccbench.load_results(tmp_path, **keywords).summary[["suite", "model", "lr"]].values.tolist()

    assert shown(study="ablation-nano", exclude=["deit_nano", "gfnet_nano"]) == [
        ["ablation-nano", "dccnet_nano", 2e-3]
    ]
    assert shown(study=f"studies/{plain.name}.json") == shown(study="ablation-nano")
    assert shown(study="ablation-tuned", exclude="deit_nano,dccnet_nano") == [
        ["ablation-tuned", "gfnet_nano", 8e-3]
    ]
    assert shown(study=narrow.name, exclude="deit_nano,dccnet_nano") == [
        ["ablation-tuned", "gfnet_nano", 4e-3]
    ]
    found = tables(tmp_path, "--study", "ablation-tuned", "--exclude", "deit_nano")
    assert cells(found["comparisons"], "comparison") == [("DCCNet against GFNet",)]
    for name in ("summary", "search", "ranking"):
        assert not any(word in written(tmp_path, f"{name}.tex") for word in ("DeiT", "ablation-nano"))
    assert "Did you mean 'ablation-tuned'" in refused("tables", tmp_path, "--study", "ablation-tune")
    assert "Did you mean 'deit_nano'" in refused("report", tmp_path, "--exclude", "deit_nan")


def test_models_are_set_out_by_data_set_and_by_size(grid, tmp_path):
    other = standard_data("cifar100").model_copy(update={"name": "flowers", "fingerprint": "f" * 64})
    for data, models in ((None, list(LEVEL)), (other, list(LEVEL)[:2])):
        store_study(
            tmp_path,
            "ablation-nano",
            lambda run: top1(run) + len(run.data.name),
            data,
            models=models,
            seeds="0",
        )

    by_data, by_size = tables(tmp_path)["across"], grid[1]["across"]

    assert {row["model"]: {key[:-4]: row[key] for key in row if key.endswith(")")} for row in by_data} == {
        "dccnet_nano": {"CIFAR-100": "44.0", "flowers": "47.0"},
        "gfnet_nano": {"CIFAR-100": "47.0", "flowers": "50.0"},
        "deit_nano": {"CIFAR-100": "33.0", "flowers": ""},
    }
    row = next(row for row in by_size if (row["model"], row["values"]) == ("gfnet_nano", "mixup = 0.8"))
    narrow, wide = (next(float(row[key]) for key in row if f"embed_dim = {n}" in key) for n in (32, 48))
    assert wide - narrow == pytest.approx(0.16)


@pytest.mark.parametrize("suites", [("ablation-nano", "ablation"), ("ablation", "ablation-nano")])
def test_a_row_names_a_models_sizes_from_the_smallest_up(tmp_path, suites):
    params = {"dccnet_nano": 180_000, "dccnet_ti": 6_820_000}

    def counted(run):
        return {"params": params[run.model.name]}

    for suite, model in zip(suites, params, strict=True):
        store_study(tmp_path, suite, top1, changes=counted, models=[model], seeds="0")

    assert cells(tables(tmp_path)["across"], "model") == [("dccnet_nano / dccnet_ti",)]
    assert "| DCCNet-nano / DCCNet-Ti |" in written(tmp_path, "across.md")


def test_a_key_that_only_some_models_have_varies_them_beside_the_unchanged_others(tmp_path):
    record = store_study(tmp_path, "ablation-nano", top1, models=["dccnet_nano"], grid=["reduction=2,8"])
    (baseline,) = store_study(tmp_path / "plain", "ablation-nano", top1, models=["gfnet_nano"]).arms
    shutil.copytree(tmp_path / "plain" / "runs", tmp_path / "runs", dirs_exist_ok=True)
    record.model_copy(update={"arms": (baseline,)}).store(tmp_path)

    found = tables(tmp_path)

    assert cells(found["summary"], "model", "reduction") == [
        ("dccnet_nano", "2"),
        ("dccnet_nano", "8"),
        ("gfnet_nano", ""),
    ]
    assert [row["comparison"] for row in found["comparisons"]] == [
        "DCCNet against GFNet, at reduction = 2",
        "DCCNet against GFNet, at reduction = 8",
        "DCCNet-nano: reduction = 8 against 2",
    ]
    assert labels(plots(tmp_path)["grid reduction"]) == ["DCCNet-nano"]


def test_a_matched_grid_names_the_widths_that_were_trained_and_is_ranked(tmp_path):
    suite = suite_file(tmp_path, 'match = {macs = "dccnet_nano"}')
    made = store_study(
        tmp_path / "made", suite, top1, models=["dccnet_nano", "gfnet_nano"], grid=["embed_dim=25,32,38,48"]
    )
    arms = {(arm.model.name, arm.values["embed_dim"]): arm for arm in made.arms}
    matched = [
        arms["gfnet_nano", own].model_copy(update={"values": {"embed_dim": at}})
        for own, at in ((25, 32), (38, 48))
    ]
    matched += [arms["dccnet_nano", 32], arms["dccnet_nano", 48]]
    rule = made.rule.model_copy(update={"grid": {"embed_dim": (32, 48)}})
    made.model_copy(update={"rule": rule, "arms": tuple(matched)}).store(tmp_path)
    for name in (name for arm in matched for name in arm.run_names):
        score(shutil.copytree(tmp_path / "made" / "runs" / name, tmp_path / "runs" / name), 50)

    found = tables(tmp_path)

    for table in ("summary", "ranking", "test_sets"):
        assert {row["values"] for row in found[table] if row["model"] == "gfnet_nano"} == {
            "embed_dim = 25",
            "embed_dim = 38",
        }
    assert (
        found["comparisons"][0]["comparison"]
        == "DCCNet against GFNet, at embed_dim = 32 against embed_dim = 25"
    )
    drawn = plots(tmp_path)
    assert "GFNet-nano, embed_dim = 25" in labels(drawn["ranking"])
    assert "GFNet-nano, embed_dim = 25, 38" in labels(drawn["grid embed_dim"])


def test_a_matched_count_gets_no_plot(tmp_path):
    def counts(run):
        return dict.fromkeys(("macs", "params"), len(run.model.name))

    store_study(tmp_path, "mixers-nano", top1, None, counts, models=["dccnet_nano", "fnet_nano"])

    assert [name for name in plots(tmp_path) if name.startswith("accuracy")] == ["accuracy-params"]


@pytest.mark.slow
def test_ten_times_the_runs_take_under_ten_times_the_calls(tmp_path):
    def calls(rates):
        grid = [f"lr={','.join(f'{n + 1}e-3' for n in range(rates))}", "weight_decay=0,0.1,0.2,0.3,0.4,0.5"]
        store_study(
            out := tmp_path / str(rates), "ablation-nano", top1, models=["dccnet_nano"], seeds="0", grid=grid
        )
        with cProfile.Profile() as profile:
            tables(out)
        return pstats.Stats(profile).total_calls

    calls(2)  # for the imports

    assert calls(60) < 10 * calls(6)


def test_budgets_with_no_record_are_told_apart_by_their_values(tmp_path):
    for mixup in (0, 0.4):
        store(tmp_path, spec("cifar100", "deit_ti", settings=[f"mixup={mixup}", "epochs=10"]), 60)
    store(tmp_path, spec("ablation-nano", "deit_nano"), 20)

    assert sorted(row["values"] for row in tables(tmp_path)["summary"]) == ["", "mixup = 0", "mixup = 0.4"]
    assert "(cifar100): CIFAR-100, 32 px, 10 epochs, bf16, mixup = 0.4," in written(tmp_path, "summary.md")


def test_every_model_faces_each_baseline_once(tmp_path):
    suite = suite_file(tmp_path, 'against = ["dccnet_nano", "deit_nano"]\nmargin = 20')
    store_study(tmp_path, suite, top1, models=list(LEVEL))

    rows = tables(tmp_path)["comparisons"]

    assert sorted(cells(rows, "model", "against")) == [
        ("deit_nano", "dccnet_nano"),
        ("gfnet_nano", "dccnet_nano"),
        ("gfnet_nano", "deit_nano"),
    ]
    assert {row["adjusted_verdict"] for row in rows} == {"equal"}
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
    assert "changed since these ran: DCCNet-nano; GFNet-nano; DeiT-nano." in written(out, "ablation.md")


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

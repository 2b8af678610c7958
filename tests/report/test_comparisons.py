import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dccbench.records.correct import Correct
from dccbench.records.folder import prepare
from dccbench.spec.model import load_model
from tests.made_up_runs import spec, store
from tests.support import read_csv, refused, succeed

LUCK = (0.0, 3.0, -2.0)


def table(out, name, key, *more_folders):
    succeed("tables", out, *more_folders)
    return {row[key]: row for row in read_csv(out / "tables" / f"{name}.csv")}


def compared(out, *more_folders):
    return table(out, "comparisons", "comparison", *more_folders)


def store_arms(out, means, suite="ablation"):
    rng = np.random.default_rng(1)
    for model, mean in means.items():
        for seed, luck in enumerate(LUCK):
            store(out, spec(suite, model, seed), mean + luck + rng.normal(0, 0.05))


def test_the_gate_and_the_residual_are_told_apart(tmp_path):
    store_arms(tmp_path, {"dccnet_ti": 65, "gfnet_ti_res2": 65, "dccnet_ti_res1": 56, "gfnet_ti": 60})

    rows = compared(tmp_path)

    assert {
        name: (round(float(row["difference"])), row["adjusted_verdict"]) for name, row in rows.items()
    } == {
        "Gate against none, with two residuals": (0, "equal"),
        "Gate against none, with one residual": (-4, "worse"),
        "Gate against none, on average": (-2, "worse"),
        "Two residuals against one, with the gate": (9, "better"),
        "Two residuals against one, with no gate": (5, "better"),
        "Two residuals against one, on average": (7, "better"),
        "DCCNet against GFNet": (5, "better"),
        "The gate's effect with two residuals against one": (4, "better"),
    }
    average = rows["Two residuals against one, on average"]
    assert float(average["adjusted_p"]) > float(average["p"])
    assert "verdict" not in average


def test_a_comparison_that_has_not_run_gets_no_verdict_and_counts_against_the_others(tmp_path):
    store_arms(tmp_path, {"dccnet_ti": 70, "gfnet_ti_res2": 60})
    (alone,) = compared(tmp_path).values()
    prepare(tmp_path / "runs" / (waiting := spec("ablation", "dccnet_ti_res1", 0)).name, waiting)

    gate, residual = compared(tmp_path).values()

    assert (residual["adjusted_verdict"], residual["adjusted_p"], residual["seeds_needed"]) == (
        "not measured",
        "",
        "",
    )
    assert gate["difference"] == alone["difference"]
    assert float(gate["adjusted_p"]) == pytest.approx(2 * float(alone["adjusted_p"]), abs=2e-6)
    assert "It is incomplete." in (tmp_path / "tables" / "comparisons.md").read_text()


def test_older_runs_are_asked_only_their_own_suites_questions(tmp_path):
    """gate-nano asks more of these models, which would change the verdicts of runs that it never listed."""
    store_arms(
        tmp_path, {"dccnet_nano": 40, "gfnet_nano_res2": 42, "dccnet_nano_spatial": 41}, "ablation-nano"
    )

    assert list(compared(tmp_path)) == [
        "Gate against none, with two residuals",
        "Spatial squeeze against the spectrum's",
    ]


def test_seeds_are_paired_across_folders_and_absent_ones_are_named(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for seed, score in enumerate([61, 72.5, 55, 90, 90, 90]):
        store(ours, spec("cifar100", "dccnet_ti", seed), score)
    for seed, score in enumerate([60, 71, 54.2, "failed", "unfinished"]):
        store(theirs, spec("ablation", "gfnet_ti", seed), score)

    row = compared(ours, theirs)["DCCNet against GFNet"]

    expected = stats.ttest_rel([61, 72.5, 55], [60, 71, 54.2]).confidence_interval()
    assert (float(row["low"]), float(row["high"])) == pytest.approx(tuple(expected), abs=1e-6)
    assert (row["seeds"], row["adjusted_verdict"]) == ("3", "better")
    assert row["absent"] == "GFNet-Ti seed 3 failed; GFNet-Ti seed 4 unfinished; GFNet-Ti seed 5 missing"
    assert "| 3 (1 failed, 1 unfinished, 1 missing) |" in (ours / "tables" / "summary.md").read_text()


def test_a_model_whose_every_seed_failed_is_still_listed(tmp_path):
    store(tmp_path, spec("cifar100", "dccnet_ti"), 60)
    store(tmp_path, spec("cifar100", "deit_ti"), "failed")

    row = compared(tmp_path)["DCCNet against DeiT"]

    assert (row["difference"], row["adjusted_verdict"], row["absent"]) == (
        "",
        "not measured",
        "DeiT-Ti seed 0 failed",
    )


@pytest.mark.parametrize(("settings", "precision"), [(["epochs=5"], "bf16"), ([], "fp16")])
def test_nothing_is_compared_across_budgets_or_precisions(tmp_path, settings, precision):
    store(tmp_path, spec("cifar100", "dccnet_ti"), 60)
    store(tmp_path, spec("cifar100", "gfnet_ti", settings=settings), 50, precision=precision)

    succeed("tables", tmp_path)

    assert not list(tmp_path.glob("tables/comparisons.*"))


def test_other_models_face_dccnet_and_a_namesake_is_no_arm(tmp_path):
    namesake = load_model("deit_ti", 32).model_copy(update={"name": "gfnet_ti"})
    store(tmp_path, spec("cifar100", "dccnet_ti"), 60)
    store(tmp_path, spec("cifar100", "swin_t"), 64)
    store(tmp_path, spec("cifar100", "deit_ti").model_copy(update={"model": namesake}), 50)

    assert {name: row["difference"] for name, row in compared(tmp_path).items()} == {
        "DeiT-Ti against DCCNet-Ti": "-10.0",
        "DeiT-Ti against Swin-T": "-14.0",
    }


def test_the_test_set_margin_comes_from_the_images_on_which_the_models_differ(tmp_path):
    first, second = np.arange(10_000) < 6000, np.roll(np.arange(10_000) < 5800, 500)
    store(tmp_path, spec("cifar100", "dccnet_ti"), 60, first)
    folder = store(tmp_path, spec("cifar100", "gfnet_ti"), 58, second)

    low, high = stats.ttest_rel(100.0 * first, 100.0 * second).confidence_interval()
    margin = compared(tmp_path)["DCCNet against GFNet"]["test_set_margin"]
    assert float(margin) == pytest.approx((high - low) / 2, abs=1e-6)

    Correct.of(second[:100]).write(folder)
    assert "correct.json" in refused("tables", tmp_path)
    Correct.remove(folder)
    assert compared(tmp_path)["DCCNet against GFNet"]["test_set_margin"] == ""


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_correctness_survives_storage(flags):
    stored = Correct.of(np.array(flags)).model_dump_json()
    assert Correct.model_validate_json(stored).flags().tolist() == flags


def test_the_ablation_table_takes_whole_budgets_alone_and_counts_every_arm(tmp_path):
    store(tmp_path, spec("ablation-nano", "nomixer_nano"), 20)
    store(tmp_path, spec("ablation", "dccnet_ti_plus1"), 70)
    store(tmp_path, spec("cifar100", "dccnet_ti"), 71)
    store(tmp_path, spec("ablation", "nomixer_ti", settings=["epochs=10"]), 30)

    rows = table(tmp_path, "ablation", "model")

    filled = {model: float(row["top1"]) for model, row in rows.items() if row["top1"]}
    assert filled == {"nomixer_nano": 20, "dccnet_ti_plus1": 70, "dccnet_ti": 71}
    assert all(row["params"] and row["gmacs"] for row in rows.values())


@pytest.mark.parametrize("size", ["ti", "nano"])
@pytest.mark.parametrize(
    ("arm", "base", "change"),
    [
        ("dccnet_{}_res1", "dccnet_{}", {"residuals": 1}),
        ("gfnet_{}_res2", "gfnet_{}", {"residuals": 2}),
        ("dccnet_{}_plus1", "dccnet_{}", {"gate": "one_plus_alpha"}),
        ("dccnet_{}_spatial", "dccnet_{}", {"squeeze": "spatial"}),
        ("nomixer_{}", "gfnet_{}", {}),
    ],
)
def test_each_arm_changes_one_thing(size, arm, base, change):
    assert load_model(arm.format(size), 32).arguments == load_model(base.format(size), 32).arguments | change

import numpy as np
import pytest
from scipy import stats

from dccbench.report.results import Results
from tests.made_up_runs import score, spec, store
from tests.support import read_csv, succeed


def store_scored(out, model, scores):
    for seed, top1 in enumerate(scores):
        folder = store(out, spec("cifar100", model, seed), 70 + seed)
        if top1:
            score(folder, top1)


def test_a_further_set_has_means_intervals_and_paired_differences(tmp_path):
    store_scored(tmp_path, "dccnet_ti", [50, 55, 47, 60])
    store_scored(tmp_path, "gfnet_ti", [40, 46, 36, None])
    store_scored(tmp_path, "deit_ti", [None] * 4)

    succeed("tables", tmp_path)

    results = Results([tmp_path])
    means = results.test_sets.set_index("model")
    gfnet = means.loc["gfnet_ti"]
    assert (gfnet.seeds, gfnet.unscored, gfnet.held_out_top1, gfnet.evaluated) == (3, 1, 71, 100)
    interval = stats.ttest_1samp([40, 46, 36], 0).confidence_interval()
    assert (gfnet.top1, gfnet.low, gfnet.high) == pytest.approx((122 / 3, *interval))
    by_image = np.mean([100 * (np.arange(100) < right) for right in (40, 46, 36)], axis=0)
    assert gfnet.test_set_margin == pytest.approx(stats.t.ppf(0.975, 99) * stats.sem(by_image))
    assert np.isnan(means.top1["deit_ti"])
    against = {row["against"]: row for row in read_csv(tmp_path / "tables" / "test_set_comparisons.csv")}
    row, interval = against["gfnet_ti"], stats.ttest_rel([50, 55, 47], [40, 46, 36]).confidence_interval()
    assert (float(row["low"]), float(row["high"])) == pytest.approx(interval)
    assert (row["test_set"], row["verdict"], row["absent"]) == ("v2", "better", "gfnet_ti seed 3 not scored")
    assert against["deit_ti"]["verdict"] == "not measured"
    assert (list(results.summary.top1), list(results.comparisons.difference)) == ([71.5] * 3, [0, 0])


def test_a_test_set_is_its_images_and_not_its_name(tmp_path):
    first, second = (store(tmp_path, spec("cifar100", "deit_ti", seed), 70) for seed in (0, 1))
    score(first, 10)
    score(second, 20, data="a copy")
    score(second, 90, fingerprint="b" * 64)

    rows = Results([tmp_path]).test_sets

    assert rows[["test_set", "top1"]].values.tolist() == [["v2 (aaaaaa)", 15], ["v2 (bbbbbb)", 90]]
    assert (rows.low[0], np.isnan(rows.low[1])) == (0, True)


def test_scores_in_two_class_orders_are_marked(tmp_path):
    for seed, order in enumerate(["stored", "sorted"]):
        score(store(tmp_path, spec("cifar100", "deit_ti", seed), 70), 50, class_order=order)

    assert "deit_ti on v2: eval's class order sorted and stored" in succeed("tables", tmp_path).err
    assert "50.00 ± 0.00 †" in (tmp_path / "tables" / "test_sets.md").read_text()
    assert "†" not in (tmp_path / "tables" / "summary.md").read_text()


def test_the_score_of_weights_that_were_since_replaced_is_left_out(tmp_path):
    run = spec("cifar100", "deit_ti")
    score(store(tmp_path, run, 70, weights_sha256="a"), 50, weights_sha256="a")
    assert len(Results([tmp_path]).test_sets) == 1

    store(tmp_path, run, 71, weights_sha256="b")

    assert "its score on v2 is of other weights" in succeed("tables", tmp_path).err
    assert read_csv(tmp_path / "tables" / "test_sets.csv") == []

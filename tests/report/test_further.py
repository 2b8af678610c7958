from functools import partial

import numpy as np
import pytest
from scipy import stats

from dccbench import load_results
from dccbench.records.scores import PartScore
from tests.made_up_runs import score, score_weights, spec, store
from tests.report_views import cells, plots, tables, written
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

    results = load_results(tmp_path)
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
    assert (row["test_set"], row["adjusted_verdict"], row["absent"]) == (
        "v2",
        "better",
        "GFNet-Ti seed 3 not scored",
    )
    assert against["deit_ti"]["adjusted_verdict"] == "not measured"
    assert (list(results.summary.top1), list(results.comparisons.difference)) == ([71.5] * 3, [0, 0])


def test_a_test_set_is_its_images_and_not_its_name(tmp_path):
    first, second = (store(tmp_path, spec("cifar100", "deit_ti", seed), 70) for seed in (0, 1))
    score(first, 10)
    score(second, 20, data="a copy")
    score(second, 90, fingerprint="b" * 64)

    rows = load_results(tmp_path).test_sets

    assert rows[["test_set", "top1"]].values.tolist() == [["v2 (version 1)", 15], ["v2 (version 2)", 90]]
    assert (rows.low[0], np.isnan(rows.low[1])) == (0, True)


def test_scores_in_two_class_orders_are_marked(tmp_path):
    for seed, order in enumerate(["stored", "sorted"]):
        score(store(tmp_path, spec("cifar100", "deit_ti", seed), 70), 50, class_order=order)

    succeed("tables", tmp_path)

    assert "DeiT-Ti on v2: eval's class order sorted and stored" in written(tmp_path, "test_sets.md")
    assert "50.00 ± 0.00 †" in (tmp_path / "tables" / "test_sets.md").read_text()
    assert "†" not in (tmp_path / "tables" / "summary.md").read_text()


def test_the_score_of_weights_that_were_since_replaced_is_left_out(tmp_path):
    run = spec("cifar100", "deit_ti")
    score(store(tmp_path, run, 70, weights_sha256="a"), 50, weights_sha256="a")
    assert len(load_results(tmp_path).test_sets) == 1

    store(tmp_path, run, 71, weights_sha256="b")

    assert "its score on v2 is of other weights" in succeed("tables", tmp_path).err
    assert load_results(tmp_path).test_sets.empty


def test_a_folder_of_corruptions_has_one_mean_and_no_margin_over_images(tmp_path):
    for seed, scores in enumerate([(30, 50), (34, 54)]):
        parts = [
            PartScore(name=f"fog/{n}", top1=top1, top5=99, evaluated=50) for n, top1 in enumerate(scores)
        ]
        folder = store(tmp_path, spec("cifar100", "deit_ti", seed), 70)
        score(folder, sum(scores) / 2, data="CIFAR-100-C", parts=parts, correct=None)

    (row,) = tables(tmp_path)["test_sets"]

    assert (row["test_set"], row["top1"], row["seeds"], row["test_set_margin"]) == (
        "CIFAR-100-C",
        "42.0",
        "2",
        "",
    )
    assert "is the mean over its 2 sets" in written(tmp_path, "test_sets.md")


def test_each_size_of_one_test_set_has_its_own_mean_and_its_place_in_a_plot(tmp_path):
    for seed in (0, 1):
        folder = store(tmp_path, spec("cifar100", "deit_ti", seed), 70)
        for size, top1 in ((None, 60), (64, 40), (16, 20)):
            score(folder, top1 + 2 * seed, image_size=size)

    assert cells(tables(tmp_path)["test_sets"], "eval_size", "top1") == [
        ("", "61.0"),
        ("16", "21.0"),
        ("64", "41.0"),
    ]
    line = plots(tmp_path)["resolution v2"].figure.axes[0].lines[0]
    assert line.get_xydata().tolist() == [[16, 21], [32, 61], [64, 41]]


def test_the_newest_score_of_timms_weights_fills_table_1_and_any_other_is_a_test_set(tmp_path):
    keep = partial(score_weights, tmp_path, "deit_ti")
    keep("older", 80)
    keep("newer", 72)
    keep("mine.pth", 1, origin="file")
    keep("trained here", 50, origin="run")
    keep("larger", 74, size=384)
    keep("elsewhere", 60, is_imagenet_validation=False, data="v2", fingerprint="b" * 64)

    found = tables(tmp_path)

    filled = [row for row in found["table1"] if row["weights_top1"]]
    assert cells(filled, "model", "weights_top1", "weights_top5", "top1") == [
        ("deit_ti", "72.0", "100.0", "")
    ]
    assert "not trained here: timm's newer." in written(tmp_path, "table1.md")
    assert sorted(cells(found["test_sets"], "model", "test_set", "weights", "top1")) == [
        ("deit_ti", "v2", "elsewhere", "60.0"),
        ("deit_ti", "val", "larger", "74.0"),
        ("deit_ti", "val", "mine.pth", "1.0"),
        ("deit_ti", "val", "older", "80.0"),
        ("deit_ti", "val", "trained here", "50.0"),
    ]


def test_a_file_is_credited_to_no_one_and_a_runs_copied_weights_stay_out_of_table_1(tmp_path):
    store(tmp_path, spec("imagenet", "dccnet_ti", settings=["epochs=30"]), 60, weights_sha256="ours")
    score_weights(tmp_path, "dccnet_ti", "copy.safetensors", 60, origin="file", weights_sha256="ours")
    score_weights(tmp_path, "gfnet_ti", "gfnet-ti.pth", 74, origin="file")

    filled = [row for row in tables(tmp_path)["table1"] if row["weights_top1"]]

    assert cells(filled, "model", "weights_top1") == [("gfnet_ti", "74.0")]
    assert "not trained here: the file gfnet-ti.pth." in written(tmp_path, "table1.md")

import numpy as np
import pytest
from safetensors.numpy import save_file

from dccbench import load_results
from dccbench.records.behaviour import Behaviour, Trace
from dccbench.records.folder import WEIGHTS
from dccbench.records.probes import bundled_probes
from dccbench.report.audit.table import audit_table
from tests.made_up_runs import launch, spec, store
from tests.report_views import labels, plots
from tests.support import read_csv, succeed

MICRO_BATCH = "batch norm's micro-batch"


def two_seeds(out, model, *launches, **changes):
    """Seed 0 is launched the usual way."""
    return [
        store(out, spec("cifar100", model, seed), 60 + seed, launches=own, **changes)
        for seed, own in enumerate([[launch()], launches or [launch()]])
    ]


def unlike(out):
    results = load_results(out)
    return [*results.summary.unlike, *results.comparisons.unlike]


def behave(folder, network=0.0, backbone=0.0, subject="a network"):
    parts = {"network": (subject, network), "backbone": ("the backbone", backbone)}
    traces = {
        part: Trace(subject=name, values=[value], tolerances=[1e-4]) for part, (name, value) in parts.items()
    }
    Behaviour(traces=traces).write(folder)


@pytest.mark.parametrize(
    ("launches", "batch_norm", "expected"),
    [
        ([launch(source="b", torch="2.11.0")], False, ""),
        ([launch(), launch(5, micro_batch=4)], True, f"{MICRO_BATCH} 4 and 512"),
        ([launch(micro_batch=4), launch()], True, ""),  # the first launch trained nothing
        ([launch(micro_batch=4, ranks=2)], False, ""),
        ([launch(micro_batch=4)], True, f"{MICRO_BATCH} 4 and 512"),
        ([launch(micro_batch=300)], True, f"{MICRO_BATCH} 256 and 512"),
        ([launch(ranks=2)], True, f"{MICRO_BATCH} 256 and 512, batch norm's ranks 1 and 2"),
    ],
)
def test_only_what_can_change_a_score_is_named(tmp_path, launches, batch_norm, expected):
    two_seeds(tmp_path, "deit_ti", *launches, batch_norm=batch_norm)
    assert unlike(tmp_path) == [expected]


def test_an_older_runs_weights_show_its_batch_norm(tmp_path):
    first, second = two_seeds(tmp_path, "deit_ti", launch(micro_batch=4))
    (first / WEIGHTS).write_text("damaged")
    save_file({"norm.weight": np.ones(1)}, second / WEIGHTS)
    assert unlike(tmp_path) == [""]

    save_file({"norm.running_var": np.ones(1)}, second / WEIGHTS)
    assert unlike(tmp_path) == [f"{MICRO_BATCH} 4 and 512"]


@pytest.mark.parametrize(
    ("other", "batch_norm", "expected"),
    [
        (launch(micro_batch=4), True, f"{MICRO_BATCH} 4 and 512"),
        (launch(micro_batch=4), False, ""),
    ],
)
def test_two_sides_can_be_unlike_though_each_mean_is_not(tmp_path, other, batch_norm, expected):
    store(tmp_path, spec("cifar100", "dccnet_ti"), 60, launches=[launch()], batch_norm=True)
    store(tmp_path, spec("cifar100", "gfnet_ti"), 60, launches=[other], batch_norm=batch_norm)

    assert unlike(tmp_path) == ["", "", expected]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"network": 5.0}, ""),
        ({"backbone": 1e-5}, ""),
        ({"backbone": 1.0}, "the shared backbone or the training step differs"),
    ],
)
def test_two_models_are_unlike_where_what_they_share_behaves_differently(tmp_path, changes, expected):
    behave(store(tmp_path, spec("cifar100", "dccnet_ti"), 60))
    behave(store(tmp_path, spec("cifar100", "gfnet_ti"), 60), subject="another", **changes)

    assert unlike(tmp_path) == ["", "", expected]


def test_unequal_batches_under_one_budget_are_marked(tmp_path):
    store(tmp_path, spec("cifar100", "dccnet_ti"), 60)
    store(tmp_path, spec("cifar100", "gfnet_ti"), 60, batch_fingerprint="other")

    assert unlike(tmp_path) == ["", "", "one seed's batches differ"]


def test_the_mark_follows_the_mean_everywhere(tmp_path):
    for seed, folder in enumerate(two_seeds(tmp_path, "deit_ti")):
        behave(folder, network=seed)
    two_seeds(tmp_path, "dccnet_ti")
    what, tables = "the network or its training step differs", tmp_path / "tables"

    done = succeed("tables", tmp_path)

    assert (done.out.count("60.50 ± 0.71 †"), done.out.count(what)) == (1, 1)
    for name in ("summary", "table2", "ablation", "comparisons"):
        assert [row["unlike"] for row in read_csv(tables / f"{name}.csv") if row["unlike"]] == [what]
        for suffix, mark in ((".md", "†"), (".tex", r"\dag{}")):
            text = (tables / f"{name}{suffix}").read_text()
            assert (text.count(mark), text.count(what)) == (2, 1)
    results = load_results(tmp_path)
    assert (list(results.summary.unlike), list(results.comparisons.unlike)) == (["", what], [what])
    audit = audit_table(results.data.protocols, [], bundled_probes(), None)
    assert [(row["measured"], what in row["note"]) for row in audit.rows if "†" in row["measured"]] == [
        ("60.50 †", True)
    ]
    assert labels(plots(tmp_path)["ranking"]) == ["DCCNet-Ti", "DeiT-Ti †"]

import numpy as np
import pytest
from safetensors.numpy import save_file

from dccbench.records.folder import WEIGHTS
from dccbench.records.probes import bundled_probes
from dccbench.report.audit.table import audit_table
from dccbench.report.evidence import Evidence
from dccbench.report.figures.gallery import study_plots
from dccbench.report.results import Results
from tests.made_up_runs import launch, spec, store
from tests.support import read_csv, succeed

MICRO_BATCH = "batch norm's micro-batch"


def two_seeds(out, model, *launches, **changes):
    """Seed 0 is launched the usual way."""
    return [
        store(out, spec("cifar100", model, seed), 60 + seed, launches=own, **changes)
        for seed, own in enumerate([[launch()], launches or [launch()]])
    ]


def unlike(out):
    evidence = Evidence([out])
    return [row["unlike"] for row in (*evidence.summary.rows, *evidence.comparisons.rows)]


@pytest.mark.parametrize(
    ("launches", "batch_norm", "expected"),
    [
        ([launch(source="b")], False, "dccbench 0.1.0 (source aaaaaaaa) and 0.1.0 (source bbbbbbbb)"),
        ([launch(torch="2.11.0")], False, "torch 2.9.0 and 2.11.0"),
        ([launch(), launch(5, torch="2.11.0")], False, "torch 2.9.0 and 2.11.0"),
        ([launch(torch="2.11.0"), launch()], False, ""),  # the first launch trained nothing
        ([launch(commit="docs only", triton="3.6")], False, ""),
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
        (launch(torch="2.11.0"), False, "torch 2.9.0 and 2.11.0"),
        (launch(micro_batch=4), True, f"{MICRO_BATCH} 4 and 512"),
        (launch(micro_batch=4), False, ""),
    ],
)
def test_two_sides_can_be_unlike_though_each_mean_is_not(tmp_path, other, batch_norm, expected):
    store(tmp_path, spec("cifar100", "dccnet_ti"), 60, launches=[launch()], batch_norm=True)
    store(tmp_path, spec("cifar100", "gfnet_ti"), 60, launches=[other], batch_norm=batch_norm)

    assert unlike(tmp_path) == ["", "", expected]
    warning = f"Warning: † Unlike runs are mixed in DCCNet against GFNet: {expected}.\n"
    assert succeed("tables", tmp_path).err == (warning if expected else "")


def test_the_mark_follows_the_mean_everywhere(tmp_path):
    two_seeds(tmp_path, "deit_ti", launch(torch="2.11.0"))
    two_seeds(tmp_path, "dccnet_ti")
    what, tables = "torch 2.9.0 and 2.11.0", tmp_path / "tables"

    done = succeed("tables", tmp_path)

    assert done.err == f"Warning: † Unlike runs are mixed in deit_ti: {what}.\n"
    assert done.out.count("60.50 ± 0.71 †") == 1
    for name in ("summary", "table2", "ablation", "comparisons"):
        assert [row["unlike"] for row in read_csv(tables / f"{name}.csv") if row["unlike"]] == [what]
        for suffix, mark in ((".md", "†"), (".tex", r"\dag{}")):
            text = (tables / f"{name}{suffix}").read_text()
            assert (text.count(mark), text.count(what)) == (2, 1)
    results = Results([tmp_path])
    assert (list(results.summary.unlike), list(results.comparisons.unlike)) == (["", what], [what])
    audit = audit_table(results.evidence.protocol_runs, [], bundled_probes(), None)
    assert [(row["measured"], what in row["note"]) for row in audit.rows if "†" in row["measured"]] == [
        ("60.50 †", True)
    ]
    (ranking,) = study_plots(*results.evidence.studies)
    assert [each.get_text() for each in ranking.figure.axes[0].get_yticklabels()] == [
        "dccnet_ti",
        "deit_ti †",
    ]

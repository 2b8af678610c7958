import json

import pytest

from dccbench import load_results
from dccbench.records.costs import find_cost, read_costs
from dccbench.records.probes import bundled_probes
from dccbench.report.audit.table import audit_parts, audit_table
from dccbench.report.data import ReportData
from dccbench.spec.paper import load_paper
from tests.made_up_runs import score_weights, spec, store, transfer
from tests.made_up_sweeps import SIDES, made_up_sweep
from tests.support import read_csv, succeed

COSTS = read_costs([])


def audit(*folders, costs=COSTS, sweep=None):
    table = audit_table(ReportData(folders).protocols, costs, bundled_probes(), sweep)
    return {row["claim"]: {column.key: row[column.key] for column in table.stored} for row in table.rows}


def verdicts(out, costs=COSTS):
    return {claim: row["verdict"] for claim, row in audit(out, costs=costs).items()}


@pytest.mark.slow
def test_the_bundled_probes_are_what_probing_gives_today():
    from dccbench.analysis.audit import probe

    assert probe() == bundled_probes(), "run `make costs`"


@pytest.mark.slow
def test_the_command_measures_afresh(tmp_path, monkeypatch):
    def count(model, size, classes):
        """tests/cost checks that counting gives the stored counts."""
        cost = find_cost(COSTS, model, size, classes)
        return cost.model_copy(update={"params": 1_000_000}) if model.name == "pit_ti" else cost

    monkeypatch.setattr("dccbench.analysis.audit.profile_model", count)
    probes = bundled_probes().model_copy(update={"rows_in_squeeze": 14})
    monkeypatch.setattr("dccbench.analysis.audit.probe", lambda: probes)
    made_up_sweep().write(tmp_path)

    rows = json.loads(succeed("audit", tmp_path, "--json", "--out", tmp_path).out)

    stored = audit(sweep=made_up_sweep())
    assert {row["claim"]: row["measured"] for row in rows if row != stored[row["claim"]]} == {
        "Table 1, PiT-Ti: parameters (M)": "1.000",
        "Eq. 5: the squeeze summarises the whole token grid": "14 of 14 rows",
    }
    assert len(read_csv(tmp_path / "tables" / "audit.csv")) == len(rows) == len(stored)
    printed = succeed("audit", tmp_path).out
    assert printed.startswith("What matters most: 1\n- By its figures, Table 2 sets DCCNet")
    assert printed.index("Last-digit rounding") < printed.index("last digit only") < printed.index("Agrees")


def test_the_audit_without_data_or_runs():
    rows = audit(sweep=made_up_sweep())

    def shown(claim):
        return rows[claim]["paper"], rows[claim]["measured"], rows[claim]["verdict"]

    for cell in (": parameters (M)", ": GFLOPs, as GMACs without FFTs"):
        for table in load_paper().tables:
            assert {
                f"Table {table.number}, {row.method}{cell}" for row in table.rows if not row.added
            } <= rows.keys()
    assert shown("Table 1, DCCNet: parameters (M)") == ("7.7", "7.708", "agrees")
    assert shown("Table 1, gMLP-Ti: parameters (M)") == ("7.0", "5.867", "differs")
    assert shown("Table 1, ViTAE: GFLOPs, as GMACs without FFTs") == ("1.5", "1.769", "differs")
    assert shown("Table 1: GFLOPs of GFNet-Ti minus DCCNet") == ("0.1", "-0.0005", "differs")
    assert shown("Table 3: GFLOPs of r = 8 minus r = 16") == ("0.1", "0.0004", "differs")
    assert shown("Section 4.2 and Table 1 give DCCNet the same top-5") == ("92.2, 92.7", "", "differs")
    assert shown("Section 4.2 and Table 1 give DCCNet the same top-1")[2] == "agrees"
    assert "Swin-T 32 px, DCCNet 224 px" in rows["Table 2 compares models at one input size"]["note"]
    assert shown("Eq. 5: the squeeze summarises the whole token grid")[1].startswith("1 of 14 rows")
    assert "0.19" in rows["Table 3: the printed top-1 is alike for every r"]["note"]
    assert shown("Table 3: top-1 is alike for every r")[2] == "not measured"
    assert shown("Table 2, PVT-T with positional embeddings built for 224 px: parameters (M)")[2] == "agrees"
    assert shown("Table 1, DCCNet: top-1") == ("75.5", "", "not measured")
    assert shown("DCC's forward time grows as N log N, not N² (mixer alone)") == (
        "O(N log N)",
        "exponent 1.11 (1.10 to 1.12)",
        "agrees",
    )


def test_what_matters_leads_and_rounding_is_set_apart(tmp_path):
    store(tmp_path, transfer("deit_ti"), 75)
    table = audit_table(ReportData([tmp_path]).protocols, COSTS, bundled_probes(), None)

    parts = {part.title: [row["claim"] for row in part.rows] for part in audit_parts(table)}

    assert [claim for claims in parts.values() for claim in claims] == [row["claim"] for row in table.rows]
    assert parts["What matters most"] == [
        "Table 2 compares models at one input size",
        "Table 2: DCCNet's lead over DeiT-T owes nothing to the protocol",
        "Eq. 5: the squeeze summarises the whole token grid",
    ]
    assert list(parts)[:3] == ["What matters most", "Other differences", "Last-digit rounding"]
    assert "Table 1, gMLP-Ti: parameters (M)" in parts["Other differences"]
    assert "Table 1, ViTAE: parameters (M)" in parts["Last-digit rounding"]


def test_gmacs_alone_is_the_tables_figure(tmp_path):
    row = audit()["Table 1, DCCNet: GFLOPs, as GMACs without FFTs"]
    dccnet = load_results(tmp_path).table1.iloc[-1]

    assert row["measured"] == f"{dccnet['gmacs_without_fft']:.3f}"
    assert row["note"].endswith(f"{dccnet['gmacs']:.3f} GMACs")


def test_verdicts_follow_the_counts(tmp_path):
    others = [cost for cost in COSTS if cost.model != "dccnet_ti"]
    shrunk = [cost.model_copy(update={"macs_without_fft": 1_210_000_000}) for cost in COSTS]

    before, after, uncounted = (verdicts(tmp_path, costs) for costs in (COSTS, others + shrunk, others))

    for claim in (
        "Table 1, DCCNet: GFLOPs, as GMACs without FFTs",
        "Table 1: GFLOPs of GFNet-Ti minus DCCNet",
    ):
        assert (before[claim], after[claim], uncounted[claim]) == ("differs", "agrees", "not measured")
    assert uncounted["Table 2 compares models at one input size"] == "not measured"


@pytest.mark.parametrize(
    ("dccnet", "cell", "lead"), [(75.2, "agrees", "agrees"), (74.0, "differs", "differs")]
)
def test_verdicts_follow_full_runs_alone(tmp_path, dccnet, cell, lead):
    store(tmp_path, spec("imagenet", "dccnet_ti"), dccnet)
    for model, top1 in (("gfnet_ti", 74.6), ("dccnet_ti_r8", 75.4), ("dccnet_ti_r32", 75.0)):
        store(tmp_path, spec("imagenet", model), top1)
    store(tmp_path, spec("imagenet", "deit_ti", settings=["epochs=1"]), 72.2)

    found = verdicts(tmp_path)

    assert found["Table 1, DCCNet: top-1"] == found["Table 3: top-1 is alike for every r"] == cell
    assert found["Table 1: DCCNet's top-1 is above GFNet-Ti"] == lead
    assert (
        found["Table 1, DeiT-Ti: top-1"]
        == found["Table 1: DCCNet's top-1 is above every other row"]
        == "not measured"
    )


@pytest.mark.parametrize(
    ("top1", "measured", "verdict", "said"),
    [
        ("unfinished", "", "not measured", "cifar100-transfer measures this"),
        (68, "DeiT-T 68.00", "not measured", "a longer budget might"),
        (75, "DeiT-T 75.00", "differs", "7.41 above its printed score, where the printed lead is 16.51"),
    ],
)
def test_a_fine_tuned_baseline_shows_what_the_protocol_gives(tmp_path, top1, measured, verdict, said):
    store(tmp_path, transfer("deit_ti"), top1)

    rows = audit(tmp_path)

    claim = "Table 2: DCCNet's lead over {} owes nothing to the protocol"
    row = rows[claim.format("DeiT-T")]
    assert (row["paper"], row["measured"], row["verdict"]) == ("84.10 against 67.59", measured, verdict)
    assert said in row["note"]
    assert ("does not rank" in row["note"]) == bool(measured)
    assert rows[claim.format("Swin-T")]["measured"] == rows["Table 2, DeiT-T: top-1"]["measured"] == ""


def test_deits_own_recipe_is_checked_apart_from_the_shared_budget(tmp_path):
    for model in (row.model for row in load_paper().tables[0].rows if not row.added):
        store(tmp_path, spec("imagenet", model), 75 if model == "dccnet_ti" else 74)
    store(tmp_path, spec("imagenet-deit", "deit_ti"), 72.3)

    rows = audit(tmp_path)
    succeed("tables", tmp_path)

    assert rows["Table 1, DeiT-Ti: top-1"]["verdict"] == "differs"
    assert rows["Table 1, DeiT-Ti, outside the shared budget: top-1"]["verdict"] == "agrees"
    assert rows["Table 1: DCCNet's top-1 is above every other row"]["measured"] == "by 1.00"
    shown = [row for row in read_csv(tmp_path / "tables" / "table1.csv") if row["model"] == "deit_ti"]
    assert [(row["top1"], row["paper_top1"]) for row in shown] == [("74.0", "72.2"), ("72.3", "72.2")]


@pytest.mark.parametrize(
    ("sweep", "growth", "against_attention", "speed"),
    [
        (lambda: None, "not measured", "not measured", "not measured"),
        (made_up_sweep, "agrees", "agrees", "agrees"),
        (lambda: made_up_sweep(dcc=lambda n: n**2.5), "differs", "differs", "differs"),
        (lambda: made_up_sweep(sides=SIDES[:2]), "not measured", "not measured", "differs"),
        # One wild time in the middle widens the interval without moving the exponent.
        (
            lambda: made_up_sweep(dcc=lambda n: n if n == 12544 else n / 1e3),
            "not measured",
            "not measured",
            "agrees",
        ),
    ],
)
def test_complexity_verdicts_follow_the_sweep(sweep, growth, against_attention, speed):
    rows = audit(sweep=sweep()).values()

    for start, expected in (
        ("DCC's forward time grows as", [growth] * 2),
        ("DCC's forward time grows more slowly", [against_attention]),
        ("DCC is faster", [speed] * 2),
    ):
        assert [row["verdict"] for row in rows if row["claim"].startswith(start)] == expected


def test_outside_weights_are_judged_against_table_1_alone(tmp_path):
    score_weights(tmp_path, "deit_ti", "in1k", 72)
    score_weights(tmp_path, "gfnet_ti", "wrong.pth", 40, origin="file")

    found = audit(tmp_path)

    deit, gfnet = (found[f"Table 1, {name}: top-1 of outside weights"] for name in ("DeiT-Ti", "GFNet-Ti"))
    assert (deit["measured"], deit["verdict"], gfnet["verdict"]) == ("72.00", "agrees", "differs")
    assert gfnet["note"].endswith("the file wrong.pth")
    assert "Table 1, DeiT-Ti: top-1" not in found
    assert found["Table 2, DeiT-T: top-1"]["verdict"] == "not measured"

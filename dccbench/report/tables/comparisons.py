"""Every study's differences between models, on the held-out split and on further test sets."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from dccbench.report.data import ReportData, on_further_sets, on_held_out
from dccbench.report.marks import mark_notes
from dccbench.report.rows import Row
from dccbench.report.tables.columns import COLUMNS, DIFFERENCE_INTERVAL, columns, row_notes
from dccbench.report.tables.table import Table
from dccbench.report.words import values_text

NOTE = (
    "Differences are in points of top-1, paired by seed, each with its own 95% t interval over seeds. The "
    "verdict is on what is named first, and is adjusted for the study's number of comparisons (Holm), those "
    "not yet measured among them, so it can be open where the interval leaves out zero. Seeds needed have "
    "an 80% chance to settle it, if the difference and its spread are the true ones. Test set is the 95% "
    "margin from the choice of held-out images."
)
_STORED = (
    "suite question comparison difference low high seeds test_set_margin absent models precision budget "
    "model against unlike adjusted_verdict p adjusted_p margin seeds_needed params against_params gmacs "
    "against_gmacs study values against_values caveats"
)


def comparisons(data: ReportData) -> Table:
    title = "Differences between models on equal terms"
    return _table(data, "comparisons", title, on_held_out(data.compared), _STORED)


def test_set_comparisons(data: ReportData) -> Table:
    title, stored = "Differences on further test sets", f"test_set {_STORED} fingerprint eval_size?"
    return _table(data, "test_set_comparisons", title, on_further_sets(data.compared), stored)


def _table(data: ReportData, name: str, title: str, compared: Sequence[Row], stored: str) -> Table:
    rows = [_row(data, row) for row in compared]
    shown = columns(
        "test_set? eval_size?",
        "tag" * (len({row["tag"] for row in rows}) > 1),
        "comparison difference",
        DIFFERENCE_INTERVAL,
        "seeds test_set_margin adjusted_verdict seeds_needed?",
        replace(COLUMNS["params"], least_decimals=3, is_spare=True),
        replace(COLUMNS["gmacs"], is_spare=True),
        "absent?",
    )
    return Table(name, title, rows, columns(stored), shown, [NOTE, *data.study_notes(rows), *row_notes(rows)])


def _side_counts(row: Row, sign: int, prefix: str) -> Row:
    """Return one side's parameters and GMACs. A side of several models has their weighted mean."""
    arms, weights = zip(
        *((arm, abs(weight)) for arm, weight in row["terms"] if weight * sign > 0), strict=True
    )
    if any(arm["params"] is None for arm in arms):
        return {}
    params, gmacs = (statistics.fmean([arm[key] for arm in arms], weights) for key in ("params", "gmacs"))
    return {f"{prefix}params": round(params), f"{prefix}gmacs": gmacs}


def _row(data: ReportData, row: Row) -> Row:
    study = data.studies[row["key"]]
    first, *_, last = arms = [arm for arm, _ in sorted(row["terms"], key=lambda term: -term[1])]
    is_pair = [abs(weight) for _, weight in row["terms"]] == [1, 1]

    def values(arm: Row) -> str:
        return values_text(arm["trained_point"] | (arm["chosen_values"] if is_pair else {}))

    return row | {
        **{"suite": study.suites, "study": study.name, "tag": study.tag, "precision": study.precision},
        "models": ", ".join(f"{arm['model']} × {weight:g}" for arm, weight in row["terms"]),
        "budget": first["budget"] if len({arm["budget"] for arm in arms}) == 1 else None,
        "model": first["model"] if is_pair else None,
        "against": last["model"] if is_pair else None,
        **_side_counts(row, 1, ""),
        **_side_counts(row, -1, "against_"),
        "values": values(first),
        "against_values": values(last),
        "caveats": " ".join(mark_notes([*row["marks"], *row["count_marks"]])),
    }

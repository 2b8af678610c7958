"""Each model's top-1 across data sets and sizes."""

from collections.abc import Sequence

from dccbench.report.arms import spans_sizes, split_point
from dccbench.report.data import ReportData
from dccbench.report.rows import Row, grouped
from dccbench.report.studies import Study
from dccbench.report.tables.columns import COLUMNS, columns, row_notes
from dccbench.report.tables.table import NUMBER, Column, Table
from dccbench.report.words import listed, span_text


def across(data: ReportData) -> Table:
    """Return a row for each model and a column for each data set or size. One of each gives no rows."""
    cells = [
        arm | split_point(arm)
        for study in data.studies.values()
        for arm in data.arms_of(study)
        if arm["seeds"] and not arm["is_borrowed"]
    ]
    # Two sizes of a model that stand in one column are told apart by their names.
    doubled = {key[0] for key, own in grouped(cells, "family", "rest", "key", "size").items() if own[1:]}
    lines = grouped(
        (c | {"line": c["model"] if c["family"] in doubled else c["family"]} for c in cells), "line", "rest"
    )
    if not any(map(_spans_data_or_sizes, lines.values())):
        lines.clear()
    has_sizes = any(map(_spans_sizes, lines.values()))
    places = grouped(cells, "key", "size")
    headings = {
        place: _heading(data.studies[place[0]], own, has_sizes=has_sizes) for place, own in places.items()
    }
    rows = [
        {
            "model": _smallest_first(own, "model"),
            "title": _smallest_first(own, "title"),
            "values": rest,
            **{headings[cell["key"], cell["size"]]: cell["top1"] for cell in own},
            **{f"{headings[cell['key'], cell['size']]} std": cell["top1_std"] for cell in own},
            "cells": {headings[cell["key"], cell["size"]]: cell for cell in own},
        }
        for (_, rest), own in lines.items()
    ]
    means = [Column(f"{heading}{part}", NUMBER) for heading in headings.values() for part in ("", " std")]
    shown = columns("title values?", *map(_across_column, headings.values()))
    note = "Top-1 is in percent, as the mean ± standard deviation over seeds. Compare within a column."
    notes = [note, *data.study_notes(cells), *row_notes([{"marks": cell["marks"]} for cell in cells])]
    return Table("across", "Top-1 by data set and size", rows, columns("model values", *means), shown, notes)


def _smallest_first(cells: Sequence[Row], name: str) -> str:
    return " / ".join(dict.fromkeys(cell[name] for cell in sorted(cells, key=lambda cell: cell["params"])))


def _spans_sizes(cells: Sequence[Row]) -> bool:
    return spans_sizes([cell["params"] for cell in cells])


def _spans_data_or_sizes(cells: Sequence[Row]) -> bool:
    places = {(cell["spec"].data.fingerprint, cell["spec"].budget.image_size, cell["size"]) for cell in cells}
    return len(places) > 1 or _spans_sizes(cells)


def _heading(study: Study, cells: Sequence[Row], *, has_sizes: bool) -> str:
    params = f"{span_text([round(cell['params'] / 1e6, 2) for cell in cells])} M" * has_sizes
    parts = [study.data_title, study.start, cells[0]["size"] or params]
    return listed(parts) + f" ({study.tag})" * bool(study.tag)


def _across_column(heading: str) -> Column:
    return Column(
        heading, NUMBER, heading, show=lambda row, _: COLUMNS["top1"].cells([row["cells"][heading]])[0]
    )

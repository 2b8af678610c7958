"""Which scores of a table are set in bold."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dccbench.report.stats.best import is_best
from dccbench.report.stats.studies import Study
from dccbench.report.tables.table import Row, Table

SOME = "Bold marks a mean that is separably above every other on the same terms (paired by seed, Holm)."
NONE = "No mean is bold, since none is separably above every other on the same terms."


def with_best(table: Table, studies: Sequence[Study]) -> Table:
    """A row with a score holds its `group`, and on a further test set its `further`."""
    contests: dict[tuple[int, str | None], list[int]] = defaultdict(list)
    for place, row in enumerate(table.rows):
        for number, study in enumerate(studies):
            if row.get("group") and row["top1"] is not None and _is_in(study, row):
                contests[number, row.get("fingerprint")].append(place)
    best: set[int] = set()
    note = []
    for (number, _), places in contests.items():
        first = max(places, key=lambda place: table.rows[place]["top1"])
        group, further = table.rows[first]["group"], table.rows[first].get("further")
        # Two suites can share a model's runs, which then have two rows.
        same = {place for place in places if _arm(table.rows[place]) == _arm(table.rows[first])}
        if rivals := [table.rows[place]["group"] for place in places if place not in same]:
            best |= same if is_best(studies[number], group, rivals, further) else set()
            note = [SOME if best else NONE]
    return replace(table, best=best, notes=[*table.notes, *note])


def _is_in(study: Study, row: Row) -> bool:
    name = row.get("study") or row["budget"][:6]
    return study.name == name and study.precision in (row["precision"], None)


def _arm(row: Row) -> tuple[str, str]:
    return row["budget"], row["group"].network

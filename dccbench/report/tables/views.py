"""Every table of a report. One that is listed here is written, on the page, and a frame of `Results`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from dccbench.report.data import ReportData
from dccbench.report.files import write_files
from dccbench.report.scaling.tables import scaling_tables
from dccbench.report.tables import across, comparisons, evaluations, paper, studies
from dccbench.report.tables.table import Table
from dccbench.report.tables.writers import TABLES, table_files

VIEWS: dict[str, Callable[[ReportData], Table]] = {
    "summary": studies.summary,
    "search": studies.search,
    "ranking": studies.ranking,
    "across": across.across,
    "comparisons": comparisons.comparisons,
    "test_sets": evaluations.test_sets,
    "test_set_comparisons": comparisons.test_set_comparisons,
    "gates": evaluations.gates,
    **{f"table{number}": partial(paper.paper_table, number) for number in (1, 2, 3)},
    "ablation": paper.ablation,
}


def write_views(data: ReportData, out: Path, *, after_work: bool = False) -> None:
    tables = [*(view(data) for view in VIEWS.values()), *(scaling_tables(data.sweep) if data.sweep else ())]
    write_files(out / TABLES, table_files(tables), after_work=after_work)

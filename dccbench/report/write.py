"""Write every table for one or more output folders."""

from collections.abc import Sequence
from pathlib import Path

from dccbench.records.costs import read_costs
from dccbench.report.groups import merge_folders
from dccbench.report.paper_tables import paper_tables
from dccbench.report.protocols import Eligible
from dccbench.report.summary import summary_table
from dccbench.report.table import Table
from dccbench.spec.paper import load_paper

TABLES = "tables"


def write_tables(folders: Sequence[Path], out: Path) -> Table:
    """Write under `out`/tables, and return the summary."""
    runs = merge_folders(folders)
    summary = summary_table(runs)
    for table in (summary, *paper_tables(Eligible(load_paper(), runs), read_costs(folders))):
        table.write(out / TABLES)
    return summary

"""Write every table for one or more output folders."""

from collections.abc import Sequence
from pathlib import Path

from dccbench.report.evidence import Evidence
from dccbench.report.table import Table

TABLES = "tables"


def write_tables(folders: Sequence[Path], out: Path) -> Table:
    """Write under `out`/tables, and return the summary."""
    tables = Evidence(folders).tables
    for table in tables.values():
        table.write(out / TABLES)
    return tables["summary"]

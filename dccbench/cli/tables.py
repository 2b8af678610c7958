"""`dccbench tables`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dccbench.cli.console import print_table

if TYPE_CHECKING:
    from dccbench.report.tables.table import Table


def write_and_print(folders: Sequence[Path], out: Path) -> None:
    from dccbench.report.evidence import write_tables

    print_summary(write_tables(folders, out), folders, out)


def print_summary(summary: "Table", folders: Sequence[Path], out: Path) -> None:
    from dccbench.report.evidence import TABLES

    if summary.rows:
        print_table(summary)
        print(f"Runs:   {', '.join(str(folder / 'runs') for folder in folders)}")
    else:
        print("No runs were found, so every accuracy cell is empty.")
    print(f"Tables: {out / TABLES} (as .csv, .md and .tex)")


def tables(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders that were passed to --out.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where tables/ goes. By default, the first DIR.")
    ] = None,
) -> None:
    """Write the summary, the paper's Tables 1 to 3 and the comparisons from stored runs."""
    write_and_print(folders, out or folders[0])

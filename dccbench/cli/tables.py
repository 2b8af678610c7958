"""`dccbench tables`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dccbench.cli.console import print_table

if TYPE_CHECKING:
    from dccbench.report.evidence import Evidence

Against = Annotated[
    list[str] | None, Option(metavar="A,B", help="Compare every model with each of these baselines.")
]


def write_and_print(folders: Sequence[Path], out: Path, against: Sequence[str] = ()) -> None:
    from dccbench.report.evidence import write_tables

    # It wrote no run, so it names no folder of runs.
    print_summary(write_tables(folders, out, against), (), out)


def print_summary(evidence: "Evidence", trained_in: Sequence[Path], out: Path) -> None:
    from dccbench.report.evidence import TABLES

    if evidence.summary.rows:
        print_table(evidence.summary)
        # The summary holds no published model, and is otherwise the same.
        if any(row["published"] for row in evidence.ranking.rows):
            print()
            print_table(evidence.ranking)
        for folder in trained_in:
            print(f"Runs:   {folder / 'runs'}")
    else:
        print("No runs were found, so every accuracy cell is empty.")
    print(f"Tables: {out / TABLES} (as .csv, .md and .tex)")


def tables(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders that were passed to --out.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where tables/ goes. By default, the first DIR.")
    ] = None,
    against: Against = None,
) -> None:
    """Write the summary, the paper's Tables 1 to 3 and the comparisons from stored runs."""
    write_and_print(folders, out or folders[0], against or ())

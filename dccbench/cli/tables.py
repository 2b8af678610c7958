"""`dccbench tables`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dccbench.cli.console import print_table

if TYPE_CHECKING:
    from dccbench.report.data import ReportData

Names = list[str] | None
Studies = Annotated[Names, Option(metavar="NAME", help="Show only this suite's or record's study.")]
Exclude = Annotated[Names, Option(metavar="MODEL", help="Leave this model out.")]
Against = Annotated[Names, Option(metavar="A,B", help="Compare every model with each of these baselines.")]


def read_selected(folders: Sequence[Path], study: Names, exclude: Names, against: Names) -> "ReportData":
    from dccbench.report.data import ReportData
    from dccbench.report.reading import Selection

    return ReportData(folders, Selection(study or (), exclude or (), against or ()))


def print_summary(data: "ReportData", out: Path, *, trained: bool = False) -> None:
    """Print the means, and where the tables are. `trained` names the folder of runs too."""
    from dccbench.report.tables.studies import ranking, summary
    from dccbench.report.tables.table import Column
    from dccbench.report.tables.writers import TABLES

    if (means := summary(data)).rows:
        print_table(replace(means, shown=[*means.shown, Column("model", heading="In commands")]))
        # The summary holds no borrowed rival, and is otherwise the same.
        if any(row["is_borrowed"] for row in data.means):
            print()
            print_table(ranking(data))
        if trained:
            print(f"Runs:   {out / 'runs'}")
    else:
        print("No runs were found.")
    print(f"Tables: {out / TABLES} (as .csv, .md and .tex)")


def tables(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders that were passed to --out.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where tables/ goes. By default, the first DIR.")
    ] = None,
    study: Studies = None,
    exclude: Exclude = None,
    against: Against = None,
) -> None:
    """Write the summary, the paper's Tables 1 to 3 and the comparisons from stored runs."""
    from dccbench.report.tables.views import write_views

    data = read_selected(folders, study, exclude, against)
    write_views(data, out or folders[0])
    print_summary(data, out or folders[0])
